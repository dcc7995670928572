//! How much stack a thread uses, and how much each of its frames does.

use crate::arch::RED_ZONE;
use crate::target::maps::Mapping;
use crate::target::stack::{StackSource, ThreadStack};
use crate::unwind::{End, Frame};

/// From this share on, a stack is near overflow.
const NEAR_OVERFLOW_PERCENT: u64 = 80;
/// The most that a thread's descriptor and thread-locals are expected to take at the top of its
/// stack.
const MAX_ABOVE_ROOT: u64 = 1 << 20;

/// One thread's use of its stack, in bytes.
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
        let sizes = frame_sizes(frames, mappings, stack.as_ref());

        // Frames inside the outermost change of stacks are on another one, such as a signal stack.
        let last_change = sizes[..frames.len() - 1].iter().rposition(Option::is_none);
        let innermost = &frames[last_change.map_or(0, |index| index + 1)];

        let Some(stack) = stack.filter(|stack| has_true_bounds(stack, outermost, end)) else {
            return Some(Usage {
                used: outermost.sp - innermost.sp,
                size: None,
                has_overflowed: false,
                frames: sizes,
            });
        };

        let beyond_end = innermost.sp.saturating_sub(RED_ZONE)..stack.range.start;
        let has_run_out = fault.is_some_and(|fault| beyond_end.contains(&fault));
        let length = stack.range.end - stack.range.start;
        let size = match stack.source {
            // The main stack grows, so its length is its size only once it could grow no more.
            StackSource::Main => limit.or(has_run_out.then_some(length)),
            _ => Some(length),
        };

        let used = stack.range.end - innermost.sp;
        Some(Usage {
            used,
            size,
            has_overflowed: has_run_out || size.is_some_and(|size| used > size),
            frames: sizes,
        })
    }

    /// `None` if the size of the stack is unknown.
    pub fn is_near_overflow(&self) -> Option<bool> {
        let threshold = u128::from(self.size?) * u128::from(NEAR_OVERFLOW_PERCENT);
        Some(u128::from(self.used) * 100 >= threshold)
    }
}

/// See [`Usage::frames`]. There must be at least one frame.
fn frame_sizes(
    frames: &[Frame],
    mappings: &[Mapping],
    own_stack: Option<&ThreadStack>,
) -> Vec<Option<u64>> {
    let mut sizes = Vec::with_capacity(frames.len());
    for (frame, caller) in frames.iter().zip(&frames[1..]) {
        // An alternate signal stack can share a mapping with the thread's own.
        let is_off_own_stack = own_stack.is_some_and(|stack| !stack.range.contains(&frame.sp));
        let changes_stack = (frame.is_signal && is_off_own_stack)
            || stack_mapping(mappings, frame.sp) != stack_mapping(mappings, caller.sp);

        if changes_stack {
            sizes.push(None);
        } else {
            sizes.push(caller.sp.checked_sub(frame.sp));
        }
    }

    // The outermost frame has no caller.
    sizes.push(None);
    sizes
}

/// The index of the mapping that a stack pointer belongs to. One that has run off its stack lies in
/// a guard or in a gap, and belongs to the mapping above.
fn stack_mapping(mappings: &[Mapping], sp: u64) -> Option<usize> {
    let first = mappings.partition_point(|mapping| mapping.range.end <= sp);
    let mut candidates = (first..mappings.len()).take(2);
    candidates.find(|&index| mappings[index].writable)
}

/// A mapping with a guard below it is only presumed to be a stack. If the root frame is far from
/// its top, the mapping holds other things too, and its bounds are not those of the stack.
fn has_true_bounds(stack: &ThreadStack, outermost: &Frame, end: End) -> bool {
    let is_at_top = end != End::Root || stack.range.end - outermost.sp <= MAX_ABOVE_ROOT;
    stack.source != StackSource::GuardedMapping || is_at_top
}
