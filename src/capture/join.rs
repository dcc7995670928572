//! Unwinding a perf sample whose stack goes on beyond the copy.
//!
//! Go code always keeps frame pointers, so the chain of them that the kernel followed at the sample
//! has the rest. For other code the rest is read from the live thread, which has moved on
//! meanwhile. It is joined on only if the outermost return addresses of the copy are still in their
//! places, and the walk then reaches the root. Even so the thread may have left and come back by
//! another way, so the first joined frame is marked as a guess unless the same frames were there
//! before the sample too.

use crate::arch::{self, RED_ZONE};
use crate::model::{MILLISECOND, Nanos};
use crate::module::AddressSpace;
use crate::perf::RawSample;
use crate::sys::page_size;
use crate::sys::{self, Tid};
use crate::target::Process;
use crate::unwind::{End, Frame, LateUnwinder, Memory, Stack};
use std::cell::RefCell;
use std::sync::Arc;

/// The first read of the rest is so long, and each further one four times as long, up to a total.
const FIRST_READ: u64 = 32 << 10;
const MAX_READ: u64 = 64 << 20;
const MAX_PIECES: usize = 24;
const SAVED_REGISTERS: u64 = 256;
/// A first joined frame that is further than this from the copy is on another stack.
const LARGEST_USUAL_FRAME: u64 = 256 << 10;
/// How many of the copy's outermost return addresses are compared with the live stack.
const CHECKED_FRAMES: usize = 8;
/// A copy with no return address in it, as within a huge frame, is trusted only if the rest was
/// read this soon.
const FRESH: Nanos = 2 * MILLISECOND;

/// What the earlier joins of one thread found.
#[derive(Default)]
pub(super) struct Joins {
    /// The address and stack pointer of each frame of the last stack that was joined.
    last: Vec<(u64, u64)>,
    /// Every read since this time has found its outer frames.
    unchanged_since: Nanos,
    /// Two joins have found different callers at the same depth, so an agreement may be luck.
    varies: bool,
    is_doubtful: bool,
}

impl Joins {
    /// Whether the last stack was cut or guessed where another sample might do better.
    pub fn is_doubtful(&self) -> bool {
        self.is_doubtful
    }

    pub fn unwind(
        &mut self,
        sample: &RawSample,
        tid: Tid,
        late: &mut LateUnwinder,
        space: &mut AddressSpace,
    ) -> Stack {
        self.is_doubtful = false;
        let Some(registers) = sample.registers else {
            return Stack::missing(End::InKernel);
        };

        let mut sampled = late.unwind(registers, sample, space);
        if sampled.end == End::Root
            || sampled.frames.is_empty()
            || late.follow_go(&mut sampled, &sample.callchain, space)
        {
            return sampled;
        }

        let process = Arc::clone(space.process());
        let memory = Extended {
            sample,
            live: LiveStack::new(&process, tid),
        };
        let joined = late.unwind(registers, &memory, space);
        let Some(read_at) = memory.live.first_read() else {
            return sampled;
        };

        self.is_doubtful = true;
        self.check(joined, sample, &process, read_at)
            .unwrap_or(sampled)
    }

    /// The joined stack, if it can be believed or is at least a fair guess.
    fn check(
        &mut self,
        mut joined: Stack,
        sample: &RawSample,
        process: &Process,
        read_at: Nanos,
    ) -> Option<Stack> {
        let copied = sample.copied();
        let is_copied = |frame: &&Frame| (copied.start..=copied.end).contains(&frame.sp);
        let (top, rest) = joined
            .frames
            .split_at(joined.frames.iter().take_while(is_copied).count());
        let first_joined = rest.first().filter(|_| joined.end == End::Root)?;

        let returns = top
            .iter()
            .rev()
            .filter(|frame| frame.is_return_address)
            .take(CHECKED_FRAMES);
        let slots: Vec<u64> = returns
            .map(|frame| arch::return_address_slot(frame.sp))
            .collect();
        if slots
            .iter()
            .any(|&slot| process.read_array(slot).map(u64::from_le_bytes) != sample.word(slot))
        {
            return None;
        }

        // What a thread has left behind on another stack stays intact, and so proves nothing.
        let goes_straight_on = first_joined.sp.wrapping_sub(copied.end) < LARGEST_USUAL_FRAME;
        let has_evidence = (goes_straight_on && !slots.is_empty()) || read_at < sample.at + FRESH;
        let was_there = self.was_there_before(rest, sample.at, read_at);

        let boundary = top.len();
        self.last = joined
            .frames
            .iter()
            .map(|frame| (frame.address, frame.sp))
            .collect();
        self.is_doubtful = !(was_there && has_evidence);
        joined.frames[boundary].guessed |= self.is_doubtful;
        (goes_straight_on || has_evidence || was_there).then_some(joined)
    }

    fn was_there_before(&mut self, rest: &[Frame], sampled_at: Nanos, read_at: Nanos) -> bool {
        let from_root = rest.iter().rev().map(|frame| (frame.address, frame.sp));
        let same = from_root
            .zip(self.last.iter().rev())
            .take_while(|(now, then)| now == *then)
            .count();

        // Frames near the copy may have been those of another depth. A difference further out is
        // another caller.
        self.varies |= same + CHECKED_FRAMES < rest.len().min(self.last.len());
        if same < rest.len() {
            self.unchanged_since = read_at;
        }
        !self.varies && self.unchanged_since < sampled_at
    }
}

/// A sample, and the live thread for what the sample lacks.
struct Extended<'a> {
    sample: &'a RawSample,
    live: LiveStack<'a>,
}

impl Memory for Extended<'_> {
    fn word(&self, address: u64) -> Option<u64> {
        // The red zone is not in the sample, and has long been written over.
        let sp = self.sample.copied().start;
        let is_red_zone = (sp.saturating_sub(RED_ZONE)..sp).contains(&address);
        self.sample
            .word(address)
            .or_else(|| (!is_red_zone).then(|| self.live.word(address))?)
    }
}

/// A thread's memory, read in a few large pieces as a walk asks for it.
struct LiveStack<'a> {
    process: &'a Process,
    tid: Tid,
    pieces: RefCell<Vec<Piece>>,
}

struct Piece {
    start: u64,
    bytes: Vec<u8>,
    read_at: Nanos,
}

impl<'a> LiveStack<'a> {
    fn new(process: &'a Process, tid: Tid) -> LiveStack<'a> {
        LiveStack {
            process,
            tid,
            pieces: RefCell::default(),
        }
    }

    /// When it first gave anything.
    fn first_read(&self) -> Option<Nanos> {
        self.pieces
            .borrow()
            .iter()
            .find(|piece| !piece.bytes.is_empty())
            .map(|piece| piece.read_at)
    }

    fn word(&self, address: u64) -> Option<u64> {
        let in_piece = |piece: &Piece| {
            let offset = address.checked_sub(piece.start)? as usize;
            Some(u64::from_le_bytes(
                *piece.bytes.get(offset..)?.first_chunk()?,
            ))
        };
        let mut pieces = self.pieces.borrow_mut();
        if let Some(word) = pieces.iter().find_map(in_piece) {
            return Some(word);
        }

        let read: u64 = pieces.iter().map(|piece| piece.bytes.len() as u64).sum();
        if read + FIRST_READ > MAX_READ || pieces.len() >= MAX_PIECES {
            return None;
        }

        // A frame's saved registers are read after its return address, and lie below it.
        let start = address
            .saturating_sub(SAVED_REGISTERS)
            .max(address & !(page_size() - 1));
        let mut bytes = vec![0; (3 * read).clamp(FIRST_READ, MAX_READ - read) as usize];
        let range = start..start.saturating_add(bytes.len() as u64);
        let length = self
            .process
            .read_ranges(self.tid, &[range], &mut bytes)
            .unwrap_or(0);
        bytes.truncate(length);

        pieces.push(Piece {
            start,
            bytes,
            read_at: sys::clock::now(),
        });
        pieces.last().and_then(in_piece)
    }
}
