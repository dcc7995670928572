//! Unwinding a stack that something else copied a few milliseconds ago: the kernel for an event, or
//! the heap agent.

use super::{CopyAge, End, Memory, Options, Stack, StaleCheck, Unwinder};
use crate::arch::Registers;
use crate::module::{AddressSpace, Placed};
use crate::sys::Tid;
use crate::target::Process;
use rustc_hash::FxHashSet;

/// How often one copy is unwound, each time with newer mappings, before it is given up.
const MAX_WALKS: usize = 3;

#[derive(Default)]
pub struct LateUnwinder {
    unwinder: Unwinder,
    /// The modules that have been found in their places, by process, since [`LateUnwinder::begin`].
    confirmed: FxHashSet<(Tid, Placed)>,
}

impl LateUnwinder {
    /// Starts on a batch of copies. Each module is checked once for a batch.
    pub fn begin(&mut self) {
        self.confirmed.clear();
    }

    /// The unwinder underneath, which does not check that modules are still in their places.
    pub fn unchecked(&mut self) -> &mut Unwinder {
        &mut self.unwinder
    }

    /// The stack has no frames if its code has changed since it was copied.
    pub fn unwind(
        &mut self,
        registers: Registers,
        copied: &impl Memory,
        space: &mut AddressSpace,
    ) -> Stack {
        for _ in 0..MAX_WALKS {
            let mut stack = self
                .unwinder
                .unwind(registers, copied, space, Options::default());
            let check = StaleCheck::of(&stack, space);
            if !self.confirm(&stack, &check, registers.sp(), space) {
                continue;
            }

            if let Some(why) = why_code_is_lost(&stack, &check, space.process()) {
                return Stack::missing(why);
            }
            if let End::Unreadable(_) = stack.end {
                stack.end = End::CopyLimit;
            }
            return stack;
        }
        Stack::missing(End::CodeChanged)
    }

    /// Returns whether the stack is not stale, and remembers its modules if so.
    fn confirm(
        &mut self,
        stack: &Stack,
        check: &StaleCheck,
        sp: u64,
        space: &mut AddressSpace,
    ) -> bool {
        let pid = space.process().pid();
        let mut unconfirmed = stack.modules();
        unconfirmed.retain(|placed| !self.confirmed.contains(&(pid, placed.clone())));

        let are_in_place =
            |space: &mut AddressSpace| !unconfirmed.iter().any(|placed| space.has_left(placed, sp));
        if check.is_stale(CopyAge::Late, space, are_in_place) {
            return false;
        }

        self.confirmed
            .extend(unconfirmed.into_iter().map(|placed| (pid, placed)));
        true
    }
}

/// Why a stack is cut with its innermost frame in no module, if the reason is that the code has
/// left its place since the copy, or is out of our reach.
fn why_code_is_lost(stack: &Stack, check: &StaleCheck, process: &Process) -> Option<End> {
    let innermost = stack.frames.first()?;
    if stack.end == End::Root || innermost.placed.is_some() {
        return None;
    }

    if stack.end == End::NotPermitted {
        return Some(End::NotPermitted);
    }
    if !is_readable(process, innermost.address) {
        let is_alive = process.find_live_thread();
        return Some(if is_alive {
            End::CodeChanged
        } else {
            End::Exited
        });
    }
    (check.stray_address == Some(innermost.address)).then_some(End::CodeChanged)
}

fn is_readable(process: &Process, address: u64) -> bool {
    process.read_array::<1>(address).is_some()
}
