//! How much stack a thread uses, and how much each of its frames does.

use crate::arch::RED_ZONE;
use crate::target::maps::Mapping;
use crate::target::stack::{StackSource, ThreadStack};
use crate::unwind::{End, Frame};

/// From this share on, in percent, a stack is near overflow.
const NEAR: u64 = 80;
/// The most that a thread's descriptor and thread-locals are expected to take at the top of its
/// stack.
const MAX_ABOVE_ROOT: u64 = 1 << 20;

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Usage {
    /// From the top of the thread's own stack to its innermost frame there.
    pub used: u64,
    /// `None` if the stack has no bounds that we can see.
    pub size: Option<u64>,
    pub has_overflowed: bool,
    /// By frame, with the return address. `None` where the caller's frame is unknown or on another
    /// stack.
    pub frames: Vec<Option<u64>>,
}

impl Usage {
    /// `own_stack` gives the thread's stack if an address lies in it. `limit` is how far the main
    /// thread's stack may grow, and `fault` the address that the thread crashed on.
    pub fn of(
        frames: &[Frame],
        end: End,
        mappings: &[Mapping],
        own_stack: impl Fn(u64) -> Option<ThreadStack>,
        limit: Option<u64>,
        fault: Option<u64>,
    ) -> Option<Usage> {
        let outermost = frames.last()?;
        let stack = own_stack(outermost.sp);

        // A stack pointer that has run off its stack lies in a guard or in a gap, and belongs to
        // what is above.
        let mapping_of = |frame: &Frame| {
            let above = mappings.partition_point(|mapping| mapping.range.end <= frame.sp);
            (above..mappings.len())
                .take(2)
                .find(|&index| mappings[index].writable)
        };
        // An alternate signal stack can share a mapping with the thread's own.
        let ends_other_stack = |frame: &Frame| {
            frame.is_signal
                && stack
                    .as_ref()
                    .is_some_and(|it| !it.range.contains(&frame.sp))
        };
        let size_of = |pair: &[Frame]| {
            let is_one_stack =
                mapping_of(&pair[0]) == mapping_of(&pair[1]) && !ends_other_stack(&pair[0]);
            pair[1].sp.checked_sub(pair[0].sp).filter(|_| is_one_stack)
        };
        let sizes: Vec<Option<u64>> = frames.windows(2).map(size_of).chain([None]).collect();
        let innermost = &frames[sizes[..frames.len() - 1]
            .iter()
            .rposition(Option::is_none)
            .map_or(0, |other| other + 1)];
        let has_run_out = |stack: &ThreadStack| {
            fault.is_some_and(|fault| {
                (innermost.sp.saturating_sub(RED_ZONE)..stack.range.start).contains(&fault)
            })
        };

        let is_stack_alone = |stack: &ThreadStack| {
            let is_at_top = end != End::Root || stack.range.end - outermost.sp <= MAX_ABOVE_ROOT;
            stack.source != StackSource::GuardedMapping || is_at_top
        };
        let stack = stack.filter(is_stack_alone);
        let size = stack.as_ref().and_then(|stack| {
            let length = stack.range.end - stack.range.start;
            match stack.source {
                StackSource::Main => limit.or(has_run_out(stack).then_some(length)),
                _ => Some(length),
            }
        });

        let used = stack.as_ref().map_or(outermost.sp, |stack| stack.range.end) - innermost.sp;
        let has_overflowed =
            size.is_some_and(|size| used > size) || stack.as_ref().is_some_and(has_run_out);
        Some(Usage {
            used,
            size,
            has_overflowed,
            frames: sizes,
        })
    }

    pub fn is_near_overflow(&self) -> Option<bool> {
        Some(u128::from(self.used) * 100 >= u128::from(self.size?) * u128::from(NEAR))
    }
}
