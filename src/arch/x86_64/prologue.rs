//! The shape of a stack frame at one instruction, worked out from the function's own code.
//!
//! Every path from the function's entry is followed. A fact holds only if all paths agree on it, so
//! pushed arguments and shrink-wrapping come out right, while `alloca` and a realigned stack give
//! "unknown".

use super::code::decode;
use iced_x86::{
    FlowControl, Instruction, InstructionInfoFactory, Mnemonic, OpAccess, OpKind, Register,
};
use rustc_hash::FxHashMap;
use std::ops::Range;

/// The most instructions that one analysis visits.
const MAX_STEPS: usize = 400_000;

/// Distances are in bytes below the return address.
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

impl Layout {
    pub(super) fn at_entry() -> Layout {
        Layout {
            sp: Some(0),
            fp_untouched: true,
            ..Layout::default()
        }
    }

    fn common(self, other: Layout) -> Layout {
        let same = |a: Option<i64>, b| a.filter(|_| a == b);
        Layout {
            sp: same(self.sp, other.sp),
            fp: same(self.fp, other.fp),
            saved_fp: same(self.saved_fp, other.saved_fp),
            fp_untouched: self.fp_untouched && other.fp_untouched,
            probe_end: same(self.probe_end, other.probe_end),
            probe_compared: self.probe_compared && other.probe_compared,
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

    /// Where the instruction makes its first operand point, if that is a known place in the frame.
    fn result(&self, i: &Instruction) -> Option<i64> {
        let constant = || i.try_immediate(1).ok().map(|value| value as i64);
        match i.mnemonic() {
            Mnemonic::Mov if i.op1_kind() == OpKind::Register => self.position(i.op1_register()),
            Mnemonic::Sub => self.position(i.op0_register())?.checked_add(constant()?),
            Mnemonic::Add => self.position(i.op0_register())?.checked_sub(constant()?),
            Mnemonic::Lea if i.memory_index() == Register::None => self
                .position(i.memory_base())?
                .checked_sub(i.memory_displacement64() as i64),
            _ => None,
        }
        .filter(|_| i.op0_register().is_gpr64())
    }

    /// The layout once `i` has run. A call has returned by then.
    pub(super) fn after(self, i: &Instruction, info: &mut InstructionInfoFactory) -> Layout {
        let operand =
            (i.op_count() > 0 && i.op0_kind() == OpKind::Register).then(|| i.op0_register());
        let mut next = self;
        next.probe_compared = i.mnemonic() == Mnemonic::Cmp
            && matches!(
                (operand, i.op1_register()),
                (Some(Register::RSP), Register::R11) | (Some(Register::R11), Register::RSP)
            );
        if i.mnemonic() == Mnemonic::Call {
            return Layout {
                probe_end: None,
                ..next
            };
        }
        let written = info.info(i).used_registers().iter().filter(|used| {
            !matches!(
                used.access(),
                OpAccess::None | OpAccess::Read | OpAccess::CondRead | OpAccess::NoMemAccess
            )
        });
        for register in written.map(|used| used.register().full_register()) {
            let value = self.result(i).filter(|_| operand == Some(register));
            match register {
                Register::RSP => next.sp = value,
                Register::RBP => (next.fp, next.fp_untouched) = (value, false),
                Register::R11 => next.probe_end = value,
                _ => {}
            }
        }
        let moved = self
            .sp
            .and_then(|sp| sp.checked_sub(i.stack_pointer_increment().into()));
        match i.mnemonic() {
            Mnemonic::Push | Mnemonic::Pushfq => {
                next.sp = moved;
                if operand == Some(Register::RBP) && self.fp_untouched && self.saved_fp.is_none() {
                    next.saved_fp = moved;
                }
            }
            Mnemonic::Pop | Mnemonic::Popfq if operand != Some(Register::RSP) => {
                next.sp = moved;
                if operand == Some(Register::RBP) && self.sp.is_some() && self.sp == self.saved_fp {
                    (next.fp_untouched, next.saved_fp) = (true, None);
                }
            }
            Mnemonic::Leave => {
                next.sp = self.fp.and_then(|fp| fp.checked_sub(8));
                (next.fp_untouched, next.saved_fp) =
                    (self.fp.is_some() && self.fp == self.saved_fp, None);
            }
            _ => {}
        }
        next
    }
}

/// The layout of one function at each of its instructions.
pub struct FunctionLayout {
    before: FxHashMap<u64, Layout>,
    /// By return address. The next instruction's layout will not do: after a `noreturn` call it is
    /// unrelated code.
    in_call: FxHashMap<u64, Layout>,
}

impl FunctionLayout {
    /// `code` gives the bytes from an address on. `None` means that the function is too large.
    pub fn analyse<'a>(
        function: Range<u64>,
        code: impl Fn(u64) -> &'a [u8],
    ) -> Option<FunctionLayout> {
        let mut walk = Walk {
            layout: FunctionLayout {
                before: FxHashMap::default(),
                in_call: FxHashMap::default(),
            },
            function: function.clone(),
            code,
            info: InstructionInfoFactory::new(),
            steps: 0,
            at_switch: None,
        };
        walk.follow(function.start, Layout::at_entry())?;
        // No direct jump leads to the cases of a switch or to a landing pad. They run in the
        // function's body.
        let shallowest_call = walk
            .layout
            .in_call
            .values()
            .copied()
            .min_by_key(|layout| layout.sp);
        let mut address = function.start;
        while address < function.end {
            let Some(instruction) = decode((walk.code)(address), address) else {
                break;
            };
            let padding = matches!(instruction.mnemonic(), Mnemonic::Nop | Mnemonic::Int3);
            if !padding && !walk.layout.before.contains_key(&address) {
                let Some(body) = walk.at_switch.or(shallowest_call) else {
                    break;
                };
                walk.follow(address, body)?;
            }
            address = address.checked_add(instruction.len() as u64)?;
        }
        Some(walk.layout)
    }

    pub fn at(&self, address: u64, is_return_address: bool) -> Option<Layout> {
        if is_return_address {
            &self.in_call
        } else {
            &self.before
        }
        .get(&address)
        .copied()
    }
}

struct Walk<F> {
    layout: FunctionLayout,
    function: Range<u64>,
    code: F,
    info: InstructionInfoFactory,
    steps: usize,
    /// What the indirect jumps inside the frame have in common.
    at_switch: Option<Layout>,
}

impl<'a, F: Fn(u64) -> &'a [u8]> Walk<F> {
    fn follow(&mut self, start: u64, layout: Layout) -> Option<()> {
        let mut work = vec![(start, layout)];
        while let Some((address, arriving)) = work.pop() {
            let known = self.layout.before.get(&address).copied();
            let layout = known.map_or(arriving, |known| known.common(arriving));
            if known == Some(layout) {
                continue;
            }
            self.steps += 1;
            if self.steps > MAX_STEPS {
                return None;
            }
            self.layout.before.insert(address, layout);
            let Some(i) = decode((self.code)(address), address) else {
                continue;
            };
            let mut after = layout.after(&i, &mut self.info);
            let in_frame = layout.sp != Some(0);
            let flow = i.flow_control();
            // A jump out of the function is a tail call, unless the frame is still up: then it
            // leads to a cold part.
            if matches!(
                flow,
                FlowControl::UnconditionalBranch | FlowControl::ConditionalBranch
            ) {
                let target = i.near_branch_target();
                if target != self.function.start && (in_frame || self.function.contains(&target)) {
                    work.push((target, after));
                }
            }
            let goes_on = match flow {
                FlowControl::Next | FlowControl::XbeginXabortXend => i.mnemonic() != Mnemonic::Hlt,
                FlowControl::ConditionalBranch => {
                    if layout.probe_compared && i.mnemonic() == Mnemonic::Jne {
                        after.sp = layout.probe_end;
                    }
                    true
                }
                FlowControl::Call | FlowControl::IndirectCall => {
                    self.layout.in_call.insert(i.next_ip(), after);
                    // Nothing marks the end of a cold part, and the next function's may follow a
                    // `noreturn` call.
                    self.function.contains(&address) || !starts_function((self.code)(i.next_ip()))
                }
                FlowControl::IndirectBranch if in_frame => {
                    self.at_switch =
                        Some(self.at_switch.map_or(layout, |other| other.common(layout)));
                    false
                }
                _ => false,
            };
            if goes_on && (i.next_ip() != self.function.end || i.mnemonic() == Mnemonic::Syscall) {
                work.push((i.next_ip(), after));
            }
        }
        Some(())
    }
}

/// Whether code that follows a call looks like padding or the start of another function.
pub(super) fn starts_function(code: &[u8]) -> bool {
    decode(code, 0).is_none_or(|i| match i.mnemonic() {
        Mnemonic::Int3 | Mnemonic::Endbr64 => true,
        Mnemonic::Nop => i.len() > 1,
        Mnemonic::Push => i.op0_kind() == OpKind::Register,
        _ => false,
    })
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

    const PROLOGUE: [u8; 8] = [0x55, 0x48, 0x89, 0xe5, 0x48, 0x83, 0xec, 0x20]; // push rbp; mov rbp,rsp; sub rsp,32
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
