//! Finding a part of a stopped thread's stack that is proved to be unused.
//!
//! The memory below the stack pointer is no such part. The thread may run on a coroutine's stack or
//! on an alternate one, which can end anywhere, and can even be an array in a frame of its own
//! stack.
//!
//! So we look from the far end of the thread's own stack. A frame that is live, whether it runs or
//! is suspended, has the stack pointer or a return address below it. Hence nothing is live in the
//! run of zeros at the far end.

use crate::arch::{RED_ZONE, frame};
use crate::sys::page_size;
use crate::sys::{self, Tid, ptrace};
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

/// Where a signal frame can go.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FramePlace {
    pub address: u64,
}

/// The far end of a thread's own stack.
struct FarEnd {
    /// The part that is mapped, or the first [`MAX_EXAMINED`] bytes of it.
    mapped: Range<u64>,
    /// The lowest address that the stack can grow to.
    limit: u64,
}

impl FramePlace {
    pub fn find(
        process: &Process,
        tid: Tid,
        registers: &libc::user_regs_struct,
        size: usize,
    ) -> Option<FramePlace> {
        let end = match stack::recorded(process, tid) {
            Some(stack) => FarEnd::of_thread(process, stack)?,
            None if tid == process.pid() => FarEnd::of_main(process, &process.mappings().ok()?)?,
            None => return None,
        };

        let mut bytes = vec![0; (end.mapped.end - end.mapped.start) as usize];
        let length = process.read(end.mapped.start, &mut bytes);
        place_in(&end, &bytes[..length], registers.rsp, size)
    }

    pub fn write(self, tid: Tid, frame: &[u8]) -> io::Result<()> {
        let bytes = [frame, &crc32fast::hash(frame).to_ne_bytes()].concat();

        sys::memory::write(tid, self.address, &bytes).or_else(|_| {
            ptrace::write_word(tid, self.address, 0)?;
            sys::memory::write(tid, self.address, &bytes)
        })
    }
}

impl FarEnd {
    /// A runtime may add a guard of its own, and of a kind that the list of mappings does not show.
    /// So it is found by reading.
    fn of_thread(process: &Process, stack: Range<u64>) -> Option<FarEnd> {
        let candidates =
            stack.start.next_multiple_of(page_size())..stack.end.min(stack.start + MAX_GUARD);
        let start = candidates
            .step_by(page_size() as usize)
            .find(|&page| process.read_array::<1>(page).is_some())?;

        // A stack that the program supplied need not start at a page, and may have live frames in
        // that first piece.
        let start = if process.read_array::<1>(stack.start).is_some() {
            stack.start.next_multiple_of(8)
        } else {
            start
        };
        Some(FarEnd {
            mapped: start..stack.end.min(start + MAX_EXAMINED),
            limit: start,
        })
    }

    fn of_main(process: &Process, mappings: &[Mapping]) -> Option<FarEnd> {
        /// The kernel's `stack_guard_gap`.
        const GAP: u64 = 1 << 20;

        // A guard page within the stack splits its mapping, and only the top piece has the name.
        let top = mappings
            .iter()
            .find(|mapping| mapping.path.as_os_str() == "[stack]")?;
        let mut lowest = top;
        while let Some(index) = maps::position(mappings, lowest.range.start.wrapping_sub(1)) {
            lowest = &mappings[index];
        }
        let start = lowest.range.start;

        let below = mappings
            .iter()
            .take_while(|mapping| mapping.range.end <= start)
            .last();
        let by_neighbour = below.map_or(0, |mapping| mapping.range.end + GAP);
        let by_rlimit = process
            .stack_limit()
            .map_or(0, |size| top.range.end.saturating_sub(size));
        let limit = by_neighbour.max(by_rlimit).min(start);
        let is_stack =
            lowest.writable && lowest.file.is_none() && (lowest == top || start >= by_rlimit);
        is_stack.then(|| FarEnd {
            mapped: start..top.range.end.min(start + MAX_EXAMINED),
            limit,
        })
    }
}

/// `bytes` are those at the start of `end.mapped`.
fn place_in(end: &FarEnd, bytes: &[u8], sp: u64, frame_size: usize) -> Option<FramePlace> {
    let size = (frame_size + CHECKSUM_SIZE) as u64;
    let zeros = bytes
        .as_chunks::<8>()
        .0
        .iter()
        .take_while(|&&word| word == [0; 8])
        .count()
        * 8;
    let first_used = end.mapped.start + zeros as u64;
    let ceiling = if sp >= end.limit {
        sp.saturating_sub(RED_ZONE)
    } else {
        u64::MAX
    };

    // Without using an earlier frame's place again, each attach would shorten the run of zeros.
    let is_reusable = starts_with_intact_frame(&bytes[zeros..], frame_size)
        && frame::align_down(first_used) == first_used
        && first_used + size <= ceiling;
    let address = if is_reusable {
        first_used
    } else {
        frame::align_down(first_used.min(ceiling).checked_sub(MARGIN + size)?)
    };

    (address.checked_sub(end.limit)? >= HEADROOM).then_some(FramePlace { address })
}

fn starts_with_intact_frame(bytes: &[u8], size: usize) -> bool {
    let Some((frame, rest)) = bytes.split_at_checked(size) else {
        return false;
    };
    rest.first_chunk() == Some(&crc32fast::hash(frame).to_ne_bytes())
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
        let below_data = place_in(&FIXED, &used_from(40_000), ELSEWHERE, FRAME).unwrap();
        assert!(below_data.address + FRAME as u64 + RED_ZONE < START + 40_000);

        let below_sp = place_in(&FIXED, &used_from(40_000), START + 30_000, FRAME).unwrap();
        assert!(below_sp.address + FRAME as u64 + RED_ZONE < START + 30_000);
    }

    #[test]
    fn a_stack_without_room_has_no_place_unless_it_can_grow() {
        assert_eq!(place_in(&FIXED, &used_from(8000), ELSEWHERE, FRAME), None);
        assert_eq!(
            place_in(&FIXED, &used_from(40_000), START + 8000, FRAME),
            None
        );

        let growing = FarEnd {
            limit: START / 2,
            ..FIXED
        };
        assert!(
            place_in(&growing, &used_from(0), ELSEWHERE, FRAME)
                .unwrap()
                .address
                < START
        );
    }

    #[test]
    fn an_earlier_frame_is_replaced_only_if_it_is_intact_and_not_in_use() {
        let mut bytes = used_from(40_000);
        let first = place_in(&FIXED, &bytes, ELSEWHERE, FRAME).unwrap();
        let offset = (first.address - START) as usize;
        bytes[offset..][..FRAME].fill(7);
        bytes[offset + FRAME..][..CHECKSUM_SIZE]
            .copy_from_slice(&crc32fast::hash(&[7; FRAME]).to_ne_bytes());
        let is_below =
            |place: Option<FramePlace>| place.unwrap().address + (FRAME as u64) < first.address;

        assert_eq!(place_in(&FIXED, &bytes, ELSEWHERE, FRAME), Some(first));
        assert!(is_below(place_in(&FIXED, &bytes, first.address + 8, FRAME)));

        bytes[offset + FRAME - 1] = 8;
        assert!(is_below(place_in(&FIXED, &bytes, ELSEWHERE, FRAME)));
    }
}
