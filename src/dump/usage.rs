//! How much stack a thread uses, and how much each of its frames does.

use crate::arch::RED_ZONE;
use crate::target::maps::{self, Mapping};
use crate::unwind::{End, Frame};

/// From this share on, in percent, a stack is near overflow.
const NEAR: u64 = 80;
/// The largest guard below a thread's stack, and the most that its descriptor and thread-locals take at the top.
const MAX_GUARD: u64 = 1 << 20;
const MAX_ABOVE_ROOT: u64 = 1 << 20;

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Usage {
    /// From the top of the thread's own stack to its innermost frame there.
    pub used: u64,
    /// `None` if the stack has no bounds that we can see.
    pub size: Option<u64>,
    pub has_overflowed: bool,
    /// By frame, with the return address. `None` where the caller's frame is unknown or on another stack.
    pub frames: Vec<Option<u64>>,
}

impl Usage {
    /// `limit` is how far the main thread's stack may grow, and `fault` the address that the thread crashed on.
    pub fn of(
        frames: &[Frame],
        end: End,
        mappings: &[Mapping],
        limit: Option<u64>,
        fault: Option<u64>,
    ) -> Option<Usage> {
        // A stack pointer that has run off its stack lies in a guard or in a gap, and belongs to what is above.
        let stack_of = |frame: &Frame| {
            let above = mappings.partition_point(|mapping| mapping.range.end <= frame.sp);
            (above..mappings.len()).take(2).find(|&index| mappings[index].writable)
        };
        let size_of =
            |pair: &[Frame]| pair[1].sp.checked_sub(pair[0].sp).filter(|_| stack_of(&pair[0]) == stack_of(&pair[1]));
        let sizes: Vec<Option<u64>> = frames.windows(2).map(size_of).chain([None]).collect();
        let outermost = frames.last()?;
        let innermost =
            &frames[sizes[..frames.len() - 1].iter().rposition(Option::is_none).map_or(0, |other| other + 1)];
        let has_run_out = |stack: &Mapping| {
            fault.is_some_and(|fault| (innermost.sp.saturating_sub(RED_ZONE)..stack.range.start).contains(&fault))
        };
        let bounds = maps::position(mappings, outermost.sp).and_then(|index| {
            let (stack, below) = (&mappings[index], index.checked_sub(1).map(|below| &mappings[below]));
            let length = |mapping: &Mapping| mapping.range.end - mapping.range.start;
            let is_guard = |below: &Mapping| {
                below.range.end == stack.range.start
                    && !below.writable
                    && below.file.is_none()
                    && length(below) <= MAX_GUARD
            };
            let is_at_top = end != End::Root || stack.range.end - outermost.sp <= MAX_ABOVE_ROOT;
            match stack.path.as_os_str() == "[stack]" {
                true => Some((stack, limit.or(has_run_out(stack).then(|| length(stack))))),
                false => (below.is_some_and(is_guard) && is_at_top).then(|| (stack, Some(length(stack)))),
            }
        });
        let used = bounds.map_or(outermost.sp, |(stack, _)| stack.range.end) - innermost.sp;
        let size = bounds.and_then(|(_, size)| size);
        let has_overflowed =
            size.is_some_and(|size| used > size) || bounds.is_some_and(|(stack, _)| has_run_out(stack));
        Some(Usage { used, size, has_overflowed, frames: sizes })
    }

    pub fn is_near_overflow(&self) -> Option<bool> {
        Some(u128::from(self.used) * 100 >= u128::from(self.size?) * u128::from(NEAR))
    }
}
