//! Unwinding a stack that something else copied a few milliseconds ago: the kernel for an event, or the heap agent.

use super::{End, Memory, Options, Stack, Unwinder};
use crate::arch::Registers;
use crate::module::{AddressSpace, Placed, Site};
use rustc_hash::FxHashSet;

#[derive(Default)]
pub struct LateUnwinder {
    unwinder: Unwinder,
    /// The modules that have been found in their places since [`LateUnwinder::begin`].
    confirmed: FxHashSet<Placed>,
}

impl LateUnwinder {
    /// Starts on a batch of copies.
    pub fn begin(&mut self) {
        self.confirmed.clear();
    }

    pub fn unwind(&mut self, registers: Registers, copied: &impl Memory, space: &mut AddressSpace) -> Stack {
        for _ in 0..3 {
            let mut stack = self.unwinder.unwind(registers, copied, space, Options::default());
            let stray = match stack.end {
                _ if space.site(registers.pc()) == Site::NotCode => Some(registers.pc()),
                End::BadReturnAddress(address) => Some(address),
                _ => None,
            };
            let unconfirmed: Vec<Placed> =
                stack.modules().into_iter().filter(|placed| !self.confirmed.contains(placed)).collect();
            // A process that has exited has changed nothing since its last samples.
            let is_current = unconfirmed
                .iter()
                .all(|&placed| space.process().read_array::<1>(registers.sp()).is_none() || space.is_loaded(placed));
            if is_current && !space.takes_second_look() && !stray.is_some_and(|address| space.has_changed_at(address)) {
                self.confirmed.extend(unconfirmed);
                if let End::Unreadable(_) = stack.end {
                    stack.end = End::CopyLimit;
                }
                return stack;
            }
        }
        Stack::missing(End::CodeChanged)
    }
}
