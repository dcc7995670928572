//! Finding a part of a stopped thread's stack that is proved to be unused.
//!
//! The memory below the stack pointer is no such part. The thread may run on a coroutine's stack or
//! on an alternate one, which can end anywhere, and can even be an array in a frame of its own
//! stack.
//!
//! So we look from the *far end* of the thread's own stack: its lowest addresses, which it uses
//! last. A function's frame that is live, whether it runs or is suspended, has the stack pointer or
//! a return address below it. Hence nothing is live in the run of zeros at the far end, as far as
//! that run lies below the stack pointer. The signal frame goes at the top of the part of that run
//! which we examine.

use crate::arch::{RED_ZONE, frame};
use crate::sys::{self, Tid, page_size, ptrace};
use crate::target::maps::{self, Mapping};
use crate::target::{Process, stack};
use std::io;
use std::ops::Range;

/// What must be free below the frame: for our code, and for a signal handler that runs as the
/// thread comes back.
pub const HEADROOM: u64 = 16 << 10;
/// What is left alone below the lowest word in use. It covers a red zone.
const MARGIN: u64 = 1 << 10;
/// How much of a stack is examined, and how large a guard at its far end may be.
const MAX_EXAMINED: u64 = 256 << 10;
const MAX_GUARD: u64 = 16 << 20;
/// A frame is followed by its checksum, which shows later that the program has not used its place
/// since.
const CHECKSUM_SIZE: usize = size_of::<u32>();
const WORD_SIZE: usize = size_of::<u64>();

/// Where a signal frame can go.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FrameSlot {
    pub address: u64,
}

/// The far end of a thread's own stack: its lowest addresses, which it uses last.
struct FarEnd {
    /// The part that is mapped, or the first [`MAX_EXAMINED`] bytes of it.
    mapped: Range<u64>,
    /// The lowest address that the stack can grow to.
    limit: u64,
}

impl FrameSlot {
    /// A slot for a frame of `size` bytes, in a stopped thread with this stack pointer. `None` if
    /// its stack is not known, or has no room.
    pub fn find(process: &Process, tid: Tid, sp: u64, size: usize) -> Option<FrameSlot> {
        let end = match stack::recorded(process, tid) {
            Some(stack) => FarEnd::of_thread(process, stack)?,
            None if tid == process.pid() => FarEnd::of_main(process)?,
            None => return None,
        };

        let mut bytes = vec![0; (end.mapped.end - end.mapped.start) as usize];
        let length = process.read(end.mapped.start, &mut bytes);
        slot_in(&end, &bytes[..length], sp, size)
    }

    /// Writes the frame, and its checksum after it.
    pub fn write(self, tid: Tid, frame: &[u8]) -> io::Result<()> {
        let bytes = [frame, &checksum(frame)].concat();
        let Err(error) = sys::memory::write(tid, self.address, &bytes) else {
            return Ok(());
        };

        // The slot may lie below what the main stack has mapped so far. A write by ptrace makes the
        // stack grow.
        log::debug!("growing the stack of thread {tid}, since a write to it failed: {error}");
        ptrace::write_word(tid, self.address, 0)?;
        sys::memory::write(tid, self.address, &bytes)
    }
}

impl FarEnd {
    /// The far end of a stack of fixed size, whose bounds the thread library has recorded.
    fn of_thread(process: &Process, stack: Range<u64>) -> Option<FarEnd> {
        let is_readable = |address: u64| process.read_array::<1>(address).is_some();

        // A runtime may add a guard of its own, of a kind that the list of mappings does not show.
        // So the end of the guard is found by reading.
        let first_page = stack.start.next_multiple_of(page_size());
        let search_end = stack.end.min(stack.start + MAX_GUARD);
        let first_readable_page = (first_page..search_end)
            .step_by(page_size() as usize)
            .find(|&page| is_readable(page))?;

        // A stack that the program supplied need not start at a page, and may have live frames in
        // that first piece.
        let start = if is_readable(stack.start) {
            stack.start.next_multiple_of(WORD_SIZE as u64)
        } else {
            first_readable_page
        };
        Some(FarEnd {
            mapped: start..stack.end.min(start + MAX_EXAMINED),
            limit: start,
        })
    }

    /// The far end of the main thread's stack, which the kernel grows on demand.
    fn of_main(process: &Process) -> Option<FarEnd> {
        /// The kernel keeps a stack this far from the mapping below it.
        const STACK_GUARD_GAP: u64 = 1 << 20;

        let mappings = process
            .mappings()
            .inspect_err(|error| log::debug!("cannot look for the main stack: {error}"))
            .ok()?;
        let is_named_stack = |mapping: &&Mapping| mapping.path.as_os_str() == "[stack]";
        let top = mappings.iter().find(is_named_stack)?;

        // A guard page within the stack splits its mapping, and only the top piece has the name.
        let mut lowest = top;
        while let Some(index) = maps::position(&mappings, lowest.range.start.wrapping_sub(1)) {
            lowest = &mappings[index];
        }
        let start = lowest.range.start;

        let below = mappings
            .iter()
            .take_while(|mapping| mapping.range.end <= start)
            .last();
        let limit_by_neighbour = below.map_or(0, |mapping| mapping.range.end + STACK_GUARD_GAP);
        let limit_by_rlimit = process
            .stack_limit()
            .map_or(0, |size| top.range.end.saturating_sub(size));

        // The lowest piece may be another mapping that merely touches the stack.
        let is_within_rlimit = lowest == top || start >= limit_by_rlimit;
        if !lowest.writable || lowest.file.is_some() || !is_within_rlimit {
            return None;
        }

        Some(FarEnd {
            mapped: start..top.range.end.min(start + MAX_EXAMINED),
            limit: limit_by_neighbour.max(limit_by_rlimit).min(start),
        })
    }
}

/// The highest slot that lies below everything in use. `bytes` are those at the start of
/// `end.mapped`.
fn slot_in(end: &FarEnd, bytes: &[u8], sp: u64, frame_size: usize) -> Option<FrameSlot> {
    let size = (frame_size + CHECKSUM_SIZE) as u64;
    let zeros = leading_zero_bytes(bytes);
    let first_used = end.mapped.start + zeros as u64;

    // A live frame may still be all zeros, so the slot must be below the stack pointer too. A stack
    // pointer below this stack is on another one, and sets no bound.
    let ceiling = if sp >= end.limit {
        sp.saturating_sub(RED_ZONE)
    } else {
        u64::MAX
    };

    // The first thing in use may be a frame that we wrote earlier. Unless its slot is used again,
    // each attach shortens the run of zeros.
    let is_reusable = starts_with_intact_frame(&bytes[zeros..], frame_size)
        && frame::align_down(first_used) == first_used
        && first_used + size <= ceiling;
    let address = if is_reusable {
        first_used
    } else {
        let highest = first_used.min(ceiling).checked_sub(MARGIN + size)?;
        frame::align_down(highest)
    };

    let room_below = address.checked_sub(end.limit)?;
    (room_below >= HEADROOM).then_some(FrameSlot { address })
}

/// The length of the run of zeros at the start, counting whole words only.
fn leading_zero_bytes(bytes: &[u8]) -> usize {
    let (words, _) = bytes.as_chunks::<WORD_SIZE>();
    let zero_words = words.iter().take_while(|&&word| word == [0; WORD_SIZE]);
    zero_words.count() * WORD_SIZE
}

fn starts_with_intact_frame(bytes: &[u8], size: usize) -> bool {
    let Some((frame, rest)) = bytes.split_at_checked(size) else {
        return false;
    };
    rest.starts_with(&checksum(frame))
}

fn checksum(frame: &[u8]) -> [u8; CHECKSUM_SIZE] {
    crc32fast::hash(frame).to_ne_bytes()
}

#[cfg(test)]
mod tests {
    use super::*;

    const START: u64 = 0x10_0000;
    const LENGTH: usize = 64 << 10;
    const FRAME: usize = 3000;
    const FIXED: FarEnd = FarEnd {
        mapped: START..START + LENGTH as u64,
        limit: START,
    };
    const ELSEWHERE: u64 = 0x5000;

    fn used_from(offset: usize) -> Vec<u8> {
        let mut bytes = vec![0; LENGTH];
        bytes[offset] = 1;
        bytes
    }

    #[test]
    fn the_frame_lies_below_all_that_was_ever_used_and_below_the_stack_pointer() {
        let below_data = slot_in(&FIXED, &used_from(40_000), ELSEWHERE, FRAME).unwrap();
        assert!(below_data.address + FRAME as u64 + RED_ZONE < START + 40_000);

        let below_sp = slot_in(&FIXED, &used_from(40_000), START + 30_000, FRAME).unwrap();
        assert!(below_sp.address + FRAME as u64 + RED_ZONE < START + 30_000);
    }

    #[test]
    fn a_stack_without_room_has_no_place_unless_it_can_grow() {
        assert_eq!(slot_in(&FIXED, &used_from(8000), ELSEWHERE, FRAME), None);
        assert_eq!(
            slot_in(&FIXED, &used_from(40_000), START + 8000, FRAME),
            None
        );

        let growing = FarEnd {
            limit: START / 2,
            ..FIXED
        };
        assert!(
            slot_in(&growing, &used_from(0), ELSEWHERE, FRAME)
                .unwrap()
                .address
                < START
        );
    }

    #[test]
    fn an_earlier_frame_is_replaced_only_if_it_is_intact_and_not_in_use() {
        let mut bytes = used_from(40_000);
        let first = slot_in(&FIXED, &bytes, ELSEWHERE, FRAME).unwrap();
        let offset = (first.address - START) as usize;
        bytes[offset..][..FRAME].fill(7);
        bytes[offset + FRAME..][..CHECKSUM_SIZE]
            .copy_from_slice(&crc32fast::hash(&[7; FRAME]).to_ne_bytes());
        let is_below =
            |slot: Option<FrameSlot>| slot.unwrap().address + (FRAME as u64) < first.address;

        assert_eq!(slot_in(&FIXED, &bytes, ELSEWHERE, FRAME), Some(first));
        assert!(is_below(slot_in(&FIXED, &bytes, first.address + 8, FRAME)));

        bytes[offset + FRAME - 1] = 8;
        assert!(is_below(slot_in(&FIXED, &bytes, ELSEWHERE, FRAME)));
    }
}
