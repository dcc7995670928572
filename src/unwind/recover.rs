//! Every register that can be known in each frame of a stack. A walk keeps only those that the next
//! step needs.

use super::plan::Method;
use super::{Frame, Memory, Unwinder, full};
use crate::arch::{CALLEE_SAVED_VECTORS, FP, LINK, PC, Registers};
use gimli::{Register, RegisterRule};

/// What is known of the registers in one frame.
#[derive(Clone, Copy, Debug)]
pub struct Recovered {
    pub registers: Registers,
    /// The canonical frame address: the stack pointer before the call that made the frame.
    pub cfa: Option<u64>,
    vectors: VectorPlaces,
}

/// Where the value is that a vector register has in a frame.
#[derive(Clone, Copy, Debug)]
pub enum VectorPlace {
    InRegister,
    /// The signal frame at this stack pointer has it.
    InSignalFrame(u64),
    /// A function that the frame has called has saved its lower word at this address.
    OnStack(u64),
}

/// One for each of [`CALLEE_SAVED_VECTORS`].
type VectorPlaces = [Option<VectorPlace>; CALLEE_SAVED_VECTORS.len()];

impl Recovered {
    /// `None` unless calls preserve the register, and unwind rules tell where it is.
    pub fn preserved_vector(&self, register: Register) -> Option<VectorPlace> {
        let index = CALLEE_SAVED_VECTORS.iter().position(|it| *it == register)?;
        self.vectors[index]
    }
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
        let mut recovered = Vec::with_capacity(frames.len());
        let mut vectors = CALLEE_SAVED_VECTORS.map(|_| Some(VectorPlace::InRegister));
        for (index, frame) in frames.iter().enumerate() {
            let next = frames.get(index + 1);
            let is_next = |caller: &Registers| {
                next.is_none_or(|next| caller.pc() == next.address && caller.sp() == next.sp)
            };
            let caller = self
                .step_in_full(frame, next, &mut registers, memory)
                .filter(is_next);

            let cfa = caller.map(|caller| caller.sp());
            recovered.push(Recovered {
                registers,
                cfa,
                vectors,
            });
            for (place, register) in vectors.iter_mut().zip(CALLEE_SAVED_VECTORS) {
                *place = cfa.and_then(|cfa| self.vector_in_caller(frame, cfa, register, *place));
            }
            if let Some(next) = next {
                registers = caller.unwrap_or_else(|| Registers::at(next.address, next.sp));
            }
        }
        recovered
    }

    /// The caller's registers, if the frame has exact rules. This also adds the frame pointer and the
    /// link register to the frame's own `registers`, if `next` tells them.
    fn step_in_full(
        &mut self,
        frame: &Frame,
        next: Option<&Frame>,
        registers: &mut Registers,
        memory: &impl Memory,
    ) -> Option<Registers> {
        let placed = frame.placed.as_ref()?;
        let plan = self
            .plans
            .at(placed, frame.address, frame.is_return_address);

        match &plan.method {
            Method::Signal => {
                Registers::of_signal_frame(frame.sp, |address| memory.read(address)).ok()
            }
            Method::Cfi { row, .. } => {
                // The walk has worked out a frame pointer that it was not given, and the caller's
                // stack pointer tells which.
                if registers.get(FP).is_none()
                    && let Some(offset) = row.cfa_offset_from_fp()
                {
                    let fp =
                        next.and_then(|next| next.sp.checked_add_signed(offset.checked_neg()?));
                    registers.set(FP, fp);
                }
                // So it has with the return address of a leaf function.
                if let Some(link) = LINK
                    && registers.get(link).is_none()
                    && row.rule(PC) == Some(&RegisterRule::Register(link))
                {
                    registers.set(link, next.map(|next| next.address));
                }
                full::step(row, registers, memory).ok()
            }
            _ => None,
        }
    }

    /// Where the caller's value of a vector register is, if the frame's own is at `own`.
    fn vector_in_caller(
        &mut self,
        frame: &Frame,
        cfa: u64,
        register: Register,
        own: Option<VectorPlace>,
    ) -> Option<VectorPlace> {
        let placed = frame.placed.as_ref()?;
        let plan = self
            .plans
            .at(placed, frame.address, frame.is_return_address);

        match &plan.method {
            Method::Signal => Some(VectorPlace::InSignalFrame(frame.sp)),
            Method::Cfi { row, .. } => match row.rule(register) {
                None | Some(RegisterRule::SameValue) => own,
                // A rule may outlast the epilogue that has put the value back.
                Some(&RegisterRule::Offset(offset)) => match cfa.wrapping_add_signed(offset) {
                    slot if slot < frame.sp => own,
                    slot => Some(VectorPlace::OnStack(slot)),
                },
                Some(_) => None,
            },
            _ => None,
        }
    }

    /// Whether the frame is laid out as it is at `other`, an address in the same function.
    pub fn has_layout_of(&mut self, frame: &Frame, other: u64) -> bool {
        let Some(placed) = frame.placed.as_ref() else {
            return false;
        };

        let cfi = self.plans.cfi(&placed.module);
        let cfa_rule = |address| cfi.row(placed.svma(address)).map(|row| row.cfa);
        cfa_rule(frame.instruction()) == cfa_rule(other)
    }
}
