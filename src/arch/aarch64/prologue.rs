//! The shape of a stack frame at one instruction, worked out from the function's own code.
//!
//! Every path from the function's entry is followed. A fact holds only if all paths agree on it, so
//! shrink-wrapping comes out right, while `alloca` and a realigned stack give "unknown".

use super::instruction::{Flow, Instruction, SIZE, SP, X29, X30, constant, decode, whole};
use crate::arch::common::paths::{Facts, Paths, same};
use std::ops::Range;
use yaxpeax_arm::armv8::a64::{Opcode, Operand, SizeCode};

/// The code of the condition "not equal".
const NOT_EQUAL: u8 = 1;

/// The frame at one instruction. Distances are in bytes below the caller's stack pointer, and `None`
/// means that one is unknown.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Layout {
    /// Where the stack pointer is.
    pub sp: Option<i64>,
    /// Where x29 points, if it is this function's frame pointer.
    pub fp: Option<i64>,
    pub caller_fp: Kept,
    pub return_address: Kept,
    /// The latest other register to get a value that the stack pointer may be worked out from.
    scratch: Option<(u16, Value)>,
    /// Whether the stack pointer has been compared with that register, as in a stack-probing loop.
    is_probing: bool,
}

/// Where the value is that a register had at the function's entry.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Kept {
    pub in_register: bool,
    pub slot: Option<i64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Value {
    Constant(i64),
    Depth(i64),
}

impl Kept {
    const UNTOUCHED: Kept = Kept {
        in_register: true,
        slot: None,
    };

    fn common(self, other: Kept) -> Kept {
        Kept {
            in_register: self.in_register && other.in_register,
            slot: same(self.slot, other.slot),
        }
    }
}

impl Facts for Layout {
    fn common(self, other: Layout) -> Layout {
        Layout {
            sp: same(self.sp, other.sp),
            fp: same(self.fp, other.fp),
            caller_fp: self.caller_fp.common(other.caller_fp),
            return_address: self.return_address.common(other.return_address),
            scratch: same(self.scratch, other.scratch),
            is_probing: self.is_probing && other.is_probing,
        }
    }
}

impl Layout {
    pub(super) fn at_entry() -> Layout {
        Layout {
            sp: Some(0),
            caller_fp: Kept::UNTOUCHED,
            return_address: Kept::UNTOUCHED,
            ..Layout::default()
        }
    }

    fn value(&self, register: u16) -> Option<Value> {
        match register {
            SP => self.sp.map(Value::Depth),
            X29 => self.fp.map(Value::Depth),
            _ => Some(self.scratch.filter(|&(held, _)| held == register)?.1),
        }
    }

    fn depth(&self, register: u16) -> Option<i64> {
        match self.value(register)? {
            Value::Depth(depth) => Some(depth),
            Value::Constant(_) => None,
        }
    }

    fn number(&self, operand: Operand) -> Option<i64> {
        match operand {
            Operand::RegShift(_, 0, SizeCode::X, register) => match self.value(register)? {
                Value::Constant(number) => Some(number),
                Value::Depth(_) => None,
            },
            _ => constant(operand).map(|number| number as i64),
        }
    }

    /// What the instruction puts into `register`, if that is a constant or a known place in the frame.
    fn result(&self, instruction: &Instruction, register: u16) -> Option<Value> {
        if let Some(access) = instruction.access().filter(|it| it.base == register) {
            let depth = self.depth(register).filter(|_| access.increment != 0)?;
            return depth.checked_sub(access.increment).map(Value::Depth);
        }

        let [to, first, second, _] = instruction.operands;
        whole(to)?;
        if let Some((_, from)) = instruction.copy() {
            return self.value(from);
        }
        let source = || self.depth(whole(first)?);
        match (instruction.opcode, first) {
            (Opcode::SUB, _) => source()?
                .checked_add(self.number(second)?)
                .map(Value::Depth),
            (Opcode::ADD, _) => source()?
                .checked_sub(self.number(second)?)
                .map(Value::Depth),
            (Opcode::MOVZ, _) => self.number(first).map(Value::Constant),
            (Opcode::MOVK, Operand::ImmShift(_, shift)) => match self.value(register)? {
                Value::Constant(old) => {
                    let kept = old & !0xffff_i64.checked_shl(shift.into())?;
                    Some(Value::Constant(kept | self.number(first)?))
                }
                Value::Depth(_) => None,
            },
            _ => None,
        }
    }

    /// The place in the frame that the instruction stores this register to, or loads it from.
    pub(super) fn slot_of(&self, instruction: &Instruction, register: u16) -> Option<i64> {
        use Opcode::{LDP, LDR, LDUR, STP, STR, STUR};

        let access = instruction.access()?;
        let moved = match instruction.opcode {
            LDP | STP => &instruction.operands[..2],
            LDR | LDUR | STR | STUR => &instruction.operands[..1],
            _ => return None,
        };
        let index = moved.iter().position(|&it| whole(it) == Some(register))?;
        (self.depth(access.base)?).checked_sub(access.offset + 8 * index as i64)
    }

    fn kept_after(&self, kept: Kept, instruction: &Instruction, register: u16) -> Kept {
        let slot = self.slot_of(instruction, register);
        if instruction.writes(register) {
            let in_register = slot.is_some() && slot == kept.slot;
            // Once it is restored, the slot is about to be given up.
            let slot = kept.slot.filter(|_| !in_register);
            Kept { in_register, slot }
        } else if kept.in_register && slot.is_some() {
            Kept { slot, ..kept }
        } else {
            kept
        }
    }

    /// The layout once the instruction has run. A call has returned by then.
    pub(super) fn after(self, instruction: &Instruction) -> Layout {
        let mut next = Layout {
            caller_fp: self.kept_after(self.caller_fp, instruction, X29),
            return_address: self.kept_after(self.return_address, instruction, X30),
            ..self
        };

        let written = instruction.written();
        for register in (0..=SP).filter(|register| written >> register & 1 == 1) {
            next.set(register, self.result(instruction, register));
        }
        if instruction.is_call() {
            next.scratch = None;
        }

        next.is_probing = match (instruction.opcode, instruction.operands) {
            (
                Opcode::SUBS,
                [
                    _,
                    Operand::RegisterOrSP(_, SP),
                    Operand::RegShift(_, 0, _, end),
                    _,
                ],
            ) => self.scratch.is_some_and(|(register, _)| register == end),
            _ => self.is_probing && instruction.accesses_memory(),
        };
        next
    }

    fn set(&mut self, register: u16, value: Option<Value>) {
        let depth = match value {
            Some(Value::Depth(depth)) => Some(depth),
            _ => None,
        };
        match (register, value) {
            (SP, _) => self.sp = depth,
            (X29, _) => self.fp = depth,
            (_, Some(value)) => self.scratch = Some((register, value)),
            (_, None) => self.scratch = self.scratch.filter(|&(held, _)| held != register),
        }
    }

    /// The layout after a conditional branch that is not taken. A stack-probing loop is left when the
    /// stack pointer has reached the register that it is compared with.
    fn falling_through(self, branch: &Instruction) -> Layout {
        let mut after = self.after(branch);
        if let (true, Some((end, _))) = (self.is_probing, self.scratch)
            && branch.opcode == Opcode::Bcc(NOT_EQUAL)
        {
            after.sp = self.depth(end);
        }
        after
    }
}

/// The layout of one function at each of its instructions.
pub type FunctionLayout = Paths<Layout>;

impl FunctionLayout {
    /// `code` gives the bytes from an address on. `None` means that the function is too large.
    pub fn analyse<'a>(
        function: Range<u64>,
        code: impl Fn(u64) -> &'a [u8],
    ) -> Option<FunctionLayout> {
        let visit = |paths: &mut FunctionLayout, address, layout| {
            if let Some(instruction) = decode(code(address), address) {
                paths.add_successors(&instruction, layout, &function);
            }
        };
        let mut paths = FunctionLayout::default();
        if !function.is_empty() {
            paths.follow(function.start, Layout::at_entry(), visit)?;
        }

        let shallowest_call = paths.least_call(|layout| (layout.sp, layout.fp));
        for address in function.clone().step_by(SIZE as usize) {
            let Some(instruction) = decode(code(address), address) else {
                break;
            };
            if !instruction.is_hint() && paths.at(address, false).is_none() {
                let Some(body) = paths.of_body(shallowest_call) else {
                    break;
                };
                paths.follow(address, body, visit)?;
            }
        }
        Some(paths)
    }

    /// Leads to the instructions of the function that can run after this one.
    fn add_successors(&mut self, instruction: &Instruction, before: Layout, function: &Range<u64>) {
        let after = before.after(instruction);
        let next = instruction.next();

        let (jump, straight) = match instruction.flow() {
            Flow::Next => (None, Some(after)),
            Flow::Branch(target) => (Some(target), Some(before.falling_through(instruction))),
            Flow::Jump(target) if target != function.start => (Some(target), None),
            Flow::Call(_) | Flow::CallBy(_) => {
                self.note_call(next, after);
                (None, Some(after))
            }
            Flow::JumpBy(_) if before.sp != Some(0) => return self.note_switch(before),
            _ => return,
        };

        if let Some(target) = jump.filter(|target| function.contains(target)) {
            self.lead_to(target, after);
        }
        if let Some(layout) = straight.filter(|_| function.contains(&next)) {
            self.lead_to(next, layout);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::arch::aarch64::instruction::{RET, assemble};

    const CALL: u32 = 0x9400_0100;
    /// `stp x29, x30, [sp, #-32]!; mov x29, sp`
    const ENTER: [u32; 2] = [0xa9be_7bfd, 0x9100_03fd];

    fn layout_in_last_call(words: &[u32]) -> Layout {
        let code = assemble(&[words, &[CALL, RET]].concat());
        let layouts = FunctionLayout::analyse(0..code.len() as u64, |at| &code[at as usize..]);
        let return_address = code.len() as u64 - SIZE;
        layouts.unwrap().at(return_address, true).unwrap()
    }

    #[test]
    fn a_frame_record_is_found_at_either_end_of_the_frame() {
        let by_gcc = layout_in_last_call(&ENTER);
        assert_eq!((by_gcc.sp, by_gcc.fp), (Some(32), Some(32)));
        assert_eq!(by_gcc.return_address.slot, Some(24));

        // sub sp, sp, #64; stp x29, x30, [sp, #48]; add x29, sp, #48
        let by_llvm = layout_in_last_call(&[0xd101_03ff, 0xa903_7bfd, 0x9100_c3fd]);
        assert_eq!((by_llvm.sp, by_llvm.fp), (Some(64), Some(16)));
        assert_eq!(by_llvm.caller_fp.slot, Some(16));
        assert!(!by_llvm.return_address.in_register);
    }

    #[test]
    fn a_large_frame_has_a_size_and_a_varying_one_has_none() {
        // mov x12, #0x2010; sub sp, sp, x12
        let large = layout_in_last_call(&[ENTER[0], ENTER[1], 0xd284_020c, 0xcb2c_63ff]);
        assert_eq!(large.sp, Some(0x2030));

        let varying = layout_in_last_call(&[ENTER[0], ENTER[1], 0xcb2c_63ff]);
        assert_eq!((varying.sp, varying.fp), (None, Some(32)));
    }

    #[test]
    fn a_probing_loop_ends_where_it_is_told_to() {
        // sub x9, sp, #0x10000; sub sp, sp, #0x1000; cmp sp, x9; str xzr, [sp]; b.ne .-12
        let probing = [
            0xd140_43e9,
            0xd140_07ff,
            0xeb29_63ff,
            0xf900_03ff,
            0x54ff_ffa1,
        ];
        let layout = layout_in_last_call(&[&ENTER[..], &probing].concat());
        assert_eq!(layout.sp, Some(0x10020));
    }
}
