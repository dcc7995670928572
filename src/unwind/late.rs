//! Unwinding a stack that something else copied a few milliseconds ago: the kernel for an event, or
//! the heap agent.

use super::{End, Memory, Options, Stack, Unwinder};
use crate::arch::Registers;
use crate::module::{AddressSpace, Placed, Site};
use crate::sys::Tid;
use rustc_hash::FxHashSet;

#[derive(Default)]
pub struct LateUnwinder {
    unwinder: Unwinder,
    /// The modules that have been found in their places, by process, since [`LateUnwinder::begin`].
    confirmed: FxHashSet<(Tid, Placed)>,
}

impl LateUnwinder {
    /// Starts on a batch of copies.
    pub fn begin(&mut self) {
        self.confirmed.clear();
    }

    /// Completes a stack that is cut in Go code, from the return addresses that frame pointers led
    /// to at the same instant. Returns whether they reach the root through Go code alone.
    pub fn follow_go(
        &mut self,
        stack: &mut Stack,
        callchain: &[u64],
        space: &mut AddressSpace,
    ) -> bool {
        let Some(last) = stack.frames.last().filter(|frame| frame.is_return_address) else {
            return false;
        };
        // In a recursion, the chain has the same address several times.
        let repeats = stack
            .frames
            .iter()
            .filter(|frame| frame.address == last.address)
            .count();
        let mut places = callchain
            .iter()
            .enumerate()
            .filter(|&(_, &address)| address == last.address);
        let Some((index, _)) = places.nth(repeats - 1) else {
            return false;
        };

        let Some(rest) = self.unwinder.go_frames(&callchain[index..], space) else {
            return false;
        };
        stack.frames.extend(rest.into_iter().skip(1));
        stack.end = End::Root;
        true
    }

    pub fn unwind(
        &mut self,
        registers: Registers,
        copied: &impl Memory,
        space: &mut AddressSpace,
    ) -> Stack {
        let pid = space.process().pid();
        for _ in 0..3 {
            let mut stack = self
                .unwinder
                .unwind(registers, copied, space, Options::default());
            let stray = match stack.end {
                _ if space.site(registers.pc()) == Site::NotCode => Some(registers.pc()),
                End::BadReturnAddress(address) => Some(address),
                _ => None,
            };
            let unconfirmed: Vec<Placed> = stack
                .modules()
                .into_iter()
                .filter(|placed| !self.confirmed.contains(&(pid, placed.clone())))
                .collect();
            // A process that has exited has changed nothing since its last samples.
            let is_current = unconfirmed.iter().all(|placed| {
                space.process().read_array::<1>(registers.sp()).is_none() || space.is_loaded(placed)
            });
            if is_current
                && !space.takes_second_look()
                && !stray.is_some_and(|address| space.has_changed_at(address))
            {
                self.confirmed
                    .extend(unconfirmed.into_iter().map(|placed| (pid, placed)));
                // The code has left its place since, or the whole process has.
                let is_nameless = stack.end != End::Root
                    && stack.frames.first().is_some_and(|top| top.placed.is_none());
                if is_nameless && space.process().read_array::<1>(registers.pc()).is_none() {
                    let is_alive = space.process().find_live_thread();
                    return Stack::missing(if is_alive {
                        End::CodeChanged
                    } else {
                        End::Exited
                    });
                } else if is_nameless && stray == Some(registers.pc()) {
                    return Stack::missing(End::CodeChanged);
                }
                if let End::Unreadable(_) = stack.end {
                    stack.end = End::CopyLimit;
                }
                return stack;
            }
        }
        Stack::missing(End::CodeChanged)
    }
}
