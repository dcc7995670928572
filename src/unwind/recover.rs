//! Every register that can be known in each frame of a stack. A walk keeps only those that the next
//! step needs.

use super::plan::Method;
use super::{Frame, Memory, Unwinder, full};
use crate::arch::{FP, Registers};
use gimli::CfaRule;

#[derive(Clone, Copy, Debug)]
pub struct Recovered {
    pub registers: Registers,
    /// The canonical frame address: the stack pointer before the call that made the frame.
    pub cfa: Option<u64>,
}

impl Unwinder {
    /// One entry for each of `frames`, which were unwound from `registers` and `memory`.
    ///
    /// Registers are carried across a frame only by unwind rules that lead to the very caller that
    /// the walk found.
    pub fn recover(
        &mut self,
        frames: &[Frame],
        mut registers: Registers,
        memory: &impl Memory,
    ) -> Vec<Recovered> {
        let recover = |(index, frame): (usize, &Frame)| {
            let next = frames.get(index + 1);
            let mut own = registers;
            let caller = self.step_in_full(frame, next, &mut own, memory);
            let caller = caller.filter(|caller| {
                next.is_none_or(|next| (caller.pc(), caller.sp()) == (next.address, next.sp))
            });
            if let Some(next) = next {
                registers = caller.unwrap_or_else(|| Registers::at(next.address, next.sp));
            }
            Recovered {
                registers: own,
                cfa: caller.map(|caller| caller.sp()),
            }
        };
        frames.iter().enumerate().map(recover).collect()
    }

    fn step_in_full(
        &mut self,
        frame: &Frame,
        next: Option<&Frame>,
        registers: &mut Registers,
        memory: &impl Memory,
    ) -> Option<Registers> {
        let placed = frame.placed.as_ref()?;
        match &self
            .plans(&placed.module)
            .plan(placed.svma(frame.address), frame.is_return_address)
            .method
        {
            Method::Signal => {
                Registers::of_signal_frame(frame.sp, |address| memory.read(address)).ok()
            }
            Method::Cfi { row, .. } => {
                // The walk has worked out a frame pointer that it was not given, and the caller's
                // place tells which.
                if let (
                    CfaRule::RegisterAndOffset {
                        register: FP,
                        offset,
                    },
                    None,
                ) = (&row.cfa, registers.get(FP))
                {
                    registers.set(
                        FP,
                        next.and_then(|next| next.sp.checked_add_signed(offset.checked_neg()?)),
                    );
                }
                full::step(row, registers, memory).ok()
            }
            _ => None,
        }
    }

    /// Whether the frame is laid out as it is at `other`, an address in the same function.
    pub fn has_layout_of(&mut self, frame: &Frame, other: u64) -> bool {
        let Some(placed) = frame.placed.as_ref() else {
            return false;
        };
        let cfi = &self.plans(&placed.module).cfi;
        let rule = |address| cfi.row(placed.svma(address)).map(|row| row.cfa);
        rule(frame.instruction()) == rule(other)
    }
}
