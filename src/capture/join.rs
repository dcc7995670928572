//! Unwinding a perf sample whose stack goes on beyond the copy.
//!
//! Go code always keeps frame pointers, so the chain of them that the kernel followed at the sample
//! has the rest: see [`runtime::go`]. For other code the rest is read from the live thread, which
//! has moved on meanwhile. It is joined on only if the outermost return addresses of the copy are
//! still in their places, and the walk then reaches the root. Even so the thread may have left and
//! come back by another way, so the first joined frame is marked as a guess unless the same frames
//! were there before the sample too.

use crate::arch::{self, RED_ZONE};
use crate::model::{MILLISECOND, Nanos};
use crate::module::AddressSpace;
use crate::perf::RawSample;
use crate::runtime;
use crate::sys::{self, Tid, page_size};
use crate::target::Process;
use crate::unwind::{End, Frame, LateUnwinder, Memory, Stack};
use std::cell::RefCell;
use std::sync::Arc;

/// The length of the first read of the rest. Each further one makes the total four times as large,
/// up to a limit.
const FIRST_READ: u64 = 32 << 10;
const MAX_READ: u64 = 64 << 20;
const MAX_PIECES: usize = 24;
/// How far below the first word that is asked for a read starts.
const SAVED_REGISTERS: u64 = 256;
/// A first joined frame that is further than this from the copy is on another stack.
const LARGEST_USUAL_FRAME: u64 = 256 << 10;
/// How many of the copy's outermost return addresses are compared with the live stack.
const CHECKED_FRAMES: usize = 8;
/// A copy with no return address in it, as within a huge frame, is trusted only if the rest was
/// read this soon.
const FRESH: Nanos = 2 * MILLISECOND;

#[derive(Clone, Copy, PartialEq, Eq)]
struct FramePosition {
    address: u64,
    sp: u64,
}

impl FramePosition {
    fn of(frame: &Frame) -> FramePosition {
        FramePosition {
            address: frame.address,
            sp: frame.sp,
        }
    }
}

/// What the earlier joins of one thread found.
#[derive(Default)]
pub(super) struct Joins {
    /// The frames of the last stack that was joined.
    last: Vec<FramePosition>,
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

    /// The stack of a sample of this thread, with as much joined on as can be believed.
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
        if sampled.end == End::Root || sampled.frames.is_empty() {
            return sampled;
        }
        if runtime::go::complete_stack(&mut sampled, &sample.callchain, late.unchecked(), space) {
            return sampled;
        }
        if runtime::go::is_being_moved(&sampled) && sys::clock::now() > sample.at + FRESH {
            return sampled;
        }

        let process = Arc::clone(space.process());
        let memory = SampleAndLive {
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
        if joined.end != End::Root {
            return None;
        }

        let copied = sample.copied();
        let is_copied = |frame: &&Frame| (copied.start..=copied.end).contains(&frame.sp);
        let boundary = joined.frames.iter().take_while(is_copied).count();
        let (top, rest) = joined.frames.split_at(boundary);
        let first_joined = rest.first()?;

        let slots = outermost_return_slots(top, sample);
        let is_unchanged = |&slot: &u64| process.read_word(slot) == sample.word(slot);
        if !slots.iter().all(is_unchanged) {
            return None;
        }

        // What a thread has left behind on another stack stays intact, and so proves nothing.
        let is_same_stack = first_joined.sp.wrapping_sub(copied.end) < LARGEST_USUAL_FRAME;
        let has_evidence = (is_same_stack && !slots.is_empty()) || read_at < sample.at + FRESH;
        let was_there = self.was_there_before(rest, sample.at, read_at);

        self.last = joined.frames.iter().map(FramePosition::of).collect();
        self.is_doubtful = !(was_there && has_evidence);
        joined.frames[boundary].guessed |= self.is_doubtful;
        (is_same_stack || has_evidence || was_there).then_some(joined)
    }

    /// Whether the frames of `rest` were already on the stack when the sample was taken.
    fn was_there_before(&mut self, rest: &[Frame], sampled_at: Nanos, read_at: Nanos) -> bool {
        let from_root = rest.iter().rev().map(FramePosition::of);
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

/// Where the last few return addresses of these frames are stored.
fn outermost_return_slots(frames: &[Frame], sample: &RawSample) -> Vec<u64> {
    let pairs = frames.array_windows().rev();
    let in_calls = pairs.filter(|[_, caller]| caller.is_return_address);
    in_calls
        .take(CHECKED_FRAMES)
        .filter_map(|[callee, caller]| {
            arch::find_return_address(callee.sp..caller.sp, caller.address, sample)
        })
        .collect()
}

/// A sample, and the live thread for what the sample lacks.
struct SampleAndLive<'a> {
    sample: &'a RawSample,
    live: LiveStack<'a>,
}

impl Memory for SampleAndLive<'_> {
    fn word(&self, address: u64) -> Option<u64> {
        if let Some(word) = self.sample.word(address) {
            return Some(word);
        }

        // The red zone is not in the sample, and has long been written over.
        let sp = self.sample.copied().start;
        if (sp.saturating_sub(RED_ZONE)..sp).contains(&address) {
            return None;
        }
        self.live.word(address)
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

impl Piece {
    fn word(&self, address: u64) -> Option<u64> {
        crate::arch::word_in_copy(&self.bytes, self.start, address)
    }
}

impl<'a> LiveStack<'a> {
    fn new(process: &'a Process, tid: Tid) -> LiveStack<'a> {
        LiveStack {
            process,
            tid,
            pieces: RefCell::default(),
        }
    }

    /// The time of the first read that gave anything.
    fn first_read(&self) -> Option<Nanos> {
        let pieces = self.pieces.borrow();
        let first = pieces.iter().find(|piece| !piece.bytes.is_empty())?;
        Some(first.read_at)
    }

    fn word(&self, address: u64) -> Option<u64> {
        let mut pieces = self.pieces.borrow_mut();
        if let Some(word) = pieces.iter().find_map(|piece| piece.word(address)) {
            return Some(word);
        }

        let total: u64 = pieces.iter().map(|piece| piece.bytes.len() as u64).sum();
        if total + FIRST_READ > MAX_READ || pieces.len() >= MAX_PIECES {
            return None;
        }

        // A frame's saved registers are read after its return address, and lie below it.
        let page = address & !(page_size() - 1);
        let start = address.saturating_sub(SAVED_REGISTERS).max(page);
        let piece = self.read_piece(start, (3 * total).clamp(FIRST_READ, MAX_READ - total));

        let word = piece.word(address);
        pieces.push(piece);
        word
    }

    fn read_piece(&self, start: u64, length: u64) -> Piece {
        let mut bytes = vec![0; length as usize];
        let range = start..start.saturating_add(length);
        match self.process.read_ranges(self.tid, &[range], &mut bytes) {
            Ok(copied) => bytes.truncate(copied),
            Err(error) => {
                log::trace!(
                    "cannot read the rest of the stack of thread {}: {error}",
                    self.tid
                );
                bytes.clear();
            }
        }

        Piece {
            start,
            bytes,
            read_at: sys::clock::now(),
        }
    }
}
