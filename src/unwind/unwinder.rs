//! The unwinder as its users see it. It keeps what it has learnt of each module between walks.

use super::plan::{Method, Plans};
use super::walk::{Options, Walk};
use super::{CodeMap, End, Frame, Memory, Stack, fast, morestack};
use crate::arch::Registers;
use crate::module::Placed;

#[derive(Default)]
pub struct Unwinder {
    pub(super) plans: Plans,
    cache: fast::Cache,
}

/// What the code says of a return address that was not found by a walk.
#[derive(Clone, Copy, Debug)]
pub struct ReturnSite {
    /// It can be a true return address.
    pub is_plausible: bool,
    /// A stack ends with its function.
    pub is_root: bool,
}

impl Unwinder {
    /// The stack of a thread that was interrupted with these registers.
    pub fn unwind(
        &mut self,
        registers: Registers,
        memory: &impl Memory,
        code: &mut impl CodeMap,
        options: Options,
    ) -> Stack {
        let walk = Walk::new(&mut self.plans, &mut self.cache, memory, code, options);
        let mut stack = walk.run(registers);

        if let Some(growth) = morestack::Growth::of(&stack, memory, code) {
            let walk = Walk::new(&mut self.plans, &mut self.cache, memory, code, options);
            let rest = walk.run(growth.caller);
            growth.join(&mut stack, rest);
        }

        if stack.end != End::Root
            && let Some(why) = code.why_empty()
        {
            stack.end = why;
        }
        stack
    }

    /// The frame pointer of a frame whose unwind rule rests on it, from its stack pointer and the
    /// function's code.
    pub fn frame_pointer_from_code(&mut self, frame: &Frame) -> Option<u64> {
        self.plans.frame_pointer_from_code(frame)
    }

    pub fn return_site(&mut self, placed: &Placed, return_address: u64) -> ReturnSite {
        let plan = self.plans.at(placed, return_address, true);
        ReturnSite {
            is_plausible: plan.is_plausible,
            is_root: matches!(plan.method, Method::Root),
        }
    }
}
