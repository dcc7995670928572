//! The shape of a stack frame at one instruction, worked out from the function's own code.
//!
//! Every path from the function's entry is followed. A fact holds only if all paths agree on it, so
//! pushed arguments and shrink-wrapping come out right, while `alloca` and a realigned stack give
//! "unknown".

use super::WORD_SIZE;
use super::code::{decode, first_register, is_write, starts_function};
use crate::arch::common::paths::{Facts, Paths, same};
use iced_x86::{FlowControl, Instruction, InstructionInfoFactory, Mnemonic, OpKind, Register};
use std::ops::Range;

/// The frame at one instruction. Distances are in bytes below the return address, and `None` means
/// that one is unknown.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Layout {
    /// Where the stack pointer is.
    pub sp: Option<i64>,
    /// Where rbp points, if it is this function's frame pointer.
    pub fp: Option<i64>,
    /// Where the caller's rbp was pushed.
    pub saved_fp: Option<i64>,
    /// Whether rbp still holds the caller's value.
    pub fp_untouched: bool,
    /// Where r11 points. Compilers keep the end of a stack-probing loop there.
    probe_end: Option<i64>,
    /// Whether the last instruction compared rsp with r11.
    probe_compared: bool,
}

impl Facts for Layout {
    fn common(self, other: Layout) -> Layout {
        Layout {
            sp: same(self.sp, other.sp),
            fp: same(self.fp, other.fp),
            saved_fp: same(self.saved_fp, other.saved_fp),
            fp_untouched: self.fp_untouched && other.fp_untouched,
            probe_end: same(self.probe_end, other.probe_end),
            probe_compared: self.probe_compared && other.probe_compared,
        }
    }
}

impl Layout {
    pub(super) fn at_entry() -> Layout {
        Layout {
            sp: Some(0),
            fp_untouched: true,
            ..Layout::default()
        }
    }

    fn position(&self, register: Register) -> Option<i64> {
        match register {
            Register::RSP => self.sp,
            Register::RBP => self.fp,
            Register::R11 => self.probe_end,
            _ => None,
        }
    }

    /// Where the instruction makes `register` point, if that is a known place in the frame.
    fn result(&self, instruction: &Instruction, register: Register) -> Option<i64> {
        if first_register(instruction) != Some(register) || !register.is_gpr64() {
            return None;
        }

        let constant = || instruction.try_immediate(1).ok().map(|value| value as i64);
        match instruction.mnemonic() {
            Mnemonic::Mov if instruction.op1_kind() == OpKind::Register => {
                self.position(instruction.op1_register())
            }
            Mnemonic::Sub => self.position(register)?.checked_add(constant()?),
            Mnemonic::Add => self.position(register)?.checked_sub(constant()?),
            Mnemonic::Lea if instruction.memory_index() == Register::None => {
                let base = self.position(instruction.memory_base())?;
                base.checked_sub(instruction.memory_displacement64() as i64)
            }
            _ => None,
        }
    }

    /// The layout once the instruction has run. A call has returned by then.
    pub(super) fn after(
        self,
        instruction: &Instruction,
        info: &mut InstructionInfoFactory,
    ) -> Layout {
        let mut next = self;
        next.probe_compared = compares_sp_with_probe_end(instruction);
        if instruction.mnemonic() == Mnemonic::Call {
            next.probe_end = None;
            return next;
        }

        for used in info.info(instruction).used_registers() {
            if is_write(used.access()) {
                let register = used.register().full_register();
                next.set_position(register, self.result(instruction, register));
            }
        }

        next.apply_stack_operation(&self, instruction);
        next
    }

    fn set_position(&mut self, register: Register, position: Option<i64>) {
        match register {
            Register::RSP => self.sp = position,
            Register::RBP => {
                self.fp = position;
                self.fp_untouched = false;
            }
            Register::R11 => self.probe_end = position,
            _ => {}
        }
    }

    /// Takes in a `push`, a `pop` or a `leave`, which move the stack pointer without naming it.
    fn apply_stack_operation(&mut self, before: &Layout, instruction: &Instruction) {
        let operand = first_register(instruction);
        let is_of_fp = operand == Some(Register::RBP);
        let increment = i64::from(instruction.stack_pointer_increment());
        let moved_sp = before.sp.and_then(|sp| sp.checked_sub(increment));

        match instruction.mnemonic() {
            Mnemonic::Push | Mnemonic::Pushfq => {
                self.sp = moved_sp;
                if is_of_fp && before.fp_untouched && before.saved_fp.is_none() {
                    self.saved_fp = moved_sp;
                }
            }
            Mnemonic::Pop | Mnemonic::Popfq if operand != Some(Register::RSP) => {
                self.sp = moved_sp;
                if is_of_fp && before.sp.is_some() && before.sp == before.saved_fp {
                    self.fp_untouched = true;
                    self.saved_fp = None;
                }
            }
            Mnemonic::Leave => {
                self.sp = before.fp.and_then(|fp| fp.checked_sub(WORD_SIZE as i64));
                self.fp_untouched = before.fp.is_some() && before.fp == before.saved_fp;
                self.saved_fp = None;
            }
            _ => {}
        }
    }
}

fn compares_sp_with_probe_end(instruction: &Instruction) -> bool {
    instruction.mnemonic() == Mnemonic::Cmp
        && matches!(
            (first_register(instruction), instruction.op1_register()),
            (Some(Register::RSP), Register::R11) | (Some(Register::R11), Register::RSP)
        )
}

/// The layout of one function at each of its instructions.
pub type FunctionLayout = Paths<Layout>;

impl FunctionLayout {
    /// `code` gives the bytes from an address on. `None` means that the function is too large.
    pub fn analyse<'a>(
        function: Range<u64>,
        code: impl Fn(u64) -> &'a [u8],
    ) -> Option<FunctionLayout> {
        let mut info = InstructionInfoFactory::new();
        let mut visit = |paths: &mut FunctionLayout, address, before: Layout| {
            if let Some(instruction) = decode(code(address), address) {
                let after = before.after(&instruction, &mut info);
                paths.add_successors(&instruction, [before, after], &function, &code);
            }
        };
        let mut paths = FunctionLayout::default();
        paths.follow(function.start, Layout::at_entry(), &mut visit)?;

        let shallowest_call = paths.least_call(|layout| layout.sp);
        let mut address = function.start;
        while address < function.end {
            let Some(instruction) = decode(code(address), address) else {
                break;
            };
            let is_padding = matches!(instruction.mnemonic(), Mnemonic::Nop | Mnemonic::Int3);
            if !is_padding && paths.at(address, false).is_none() {
                let Some(body) = paths.of_body(shallowest_call) else {
                    break;
                };
                paths.follow(address, body, &mut visit)?;
            }
            address = address.checked_add(instruction.len() as u64)?;
        }
        Some(paths)
    }

    /// Leads to the instructions that can run after this one.
    fn add_successors<'a>(
        &mut self,
        instruction: &Instruction,
        [before, mut after]: [Layout; 2],
        function: &Range<u64>,
        code: impl Fn(u64) -> &'a [u8],
    ) {
        let has_frame = before.sp != Some(0);
        let flow = instruction.flow_control();
        let mnemonic = instruction.mnemonic();
        let next = instruction.next_ip();

        // A jump out of the function is a tail call, unless the frame is still up: then it leads to
        // a cold part.
        if let FlowControl::UnconditionalBranch | FlowControl::ConditionalBranch = flow {
            let target = instruction.near_branch_target();
            if target != function.start && (has_frame || function.contains(&target)) {
                self.lead_to(target, after);
            }
        }

        let falls_through = match flow {
            FlowControl::Next | FlowControl::XbeginXabortXend => mnemonic != Mnemonic::Hlt,
            FlowControl::ConditionalBranch => {
                // A stack-probing loop is left when rsp has reached r11.
                if before.probe_compared && mnemonic == Mnemonic::Jne {
                    after.sp = before.probe_end;
                }
                true
            }
            FlowControl::Call | FlowControl::IndirectCall => {
                self.note_call(next, after);
                // Nothing marks the end of a cold part, and the next function's may follow a
                // `noreturn` call.
                function.contains(&instruction.ip()) || !starts_function(code(next))
            }
            FlowControl::IndirectBranch if has_frame => {
                self.note_switch(before);
                false
            }
            _ => false,
        };
        if falls_through && (next != function.end || mnemonic == Mnemonic::Syscall) {
            self.lead_to(next, after);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn in_last_call(code: &[u8]) -> Layout {
        let end = code.len() as u64;
        let layout = FunctionLayout::analyse(0..end, |address| {
            code.get(address as usize..).unwrap_or(&[])
        });
        layout.unwrap().at(end, true).unwrap()
    }

    /// `push rbp; mov rbp,rsp; sub rsp,32`
    const PROLOGUE: [u8; 8] = [0x55, 0x48, 0x89, 0xe5, 0x48, 0x83, 0xec, 0x20];
    /// `call rax`
    const CALL: [u8; 2] = [0xff, 0xd0];

    #[test]
    fn pushed_arguments_count() {
        let layout = in_last_call(&[&PROLOGUE[..], &[0x50, 0x50], &CALL].concat());
        assert_eq!(
            (layout.sp, layout.fp, layout.saved_fp),
            (Some(56), Some(8), Some(8))
        );
    }

    #[test]
    fn alloca_on_one_path_makes_the_depth_unknown() {
        // je +3; sub rsp,rax
        let layout = in_last_call(&[&PROLOGUE[..], &[0x74, 3, 0x48, 0x29, 0xc4], &CALL].concat());
        assert_eq!((layout.sp, layout.fp), (None, Some(8)));
    }

    #[test]
    fn a_probing_loop_ends_at_its_mark() {
        // lea r11,[rsp-0x8000]; again: sub rsp,0x1000; cmp rsp,r11; jne again
        let probe = [
            0x4c, 0x8d, 0x9c, 0x24, 0, 0x80, 0xff, 0xff, 0x48, 0x81, 0xec, 0, 0x10, 0, 0, 0x4c,
            0x39, 0xdc, 0x75, 0xf4,
        ];
        assert_eq!(
            in_last_call(&[&PROLOGUE[..], &probe, &CALL].concat()).sp,
            Some(40 + 0x8000)
        );
    }
}
