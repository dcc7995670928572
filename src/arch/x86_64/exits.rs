//! Where the calls of a function begin and end.
//!
//! A breakpoint in the middle of an instruction, or in data, would corrupt the program. So a place is
//! given only if the whole function decodes, and every jump within it meets an instruction.

use super::code::{decode, decoder, is_call, is_write};
use crate::arch::common::body::{self, Control, Onward};
use gimli::X86_64;
use iced_x86::{
    Code, EncodingKind, FlowControl, Instruction, InstructionInfoFactory, Mnemonic, OpKind,
    Register,
};
use std::collections::BTreeMap;

pub use crate::arch::common::flow::{CallSite, TailCalls};

/// The `int3` with which a uprobe replaces the start of an instruction.
pub const BREAKPOINT: [u8; 1] = [0xcc];
/// The register in which Go's code keeps its goroutine.
pub const GOROUTINE: gimli::Register = X86_64::R14;
/// Go's check of the stack's size is within so many instructions.
const GO_PROLOGUE_LENGTH: usize = 6;
const CALL_LENGTH: usize = 5;
/// A cheaper place for a trap is looked for among so many instructions.
const MAX_PASSED_OVER: usize = 8;

/// The instructions of a function, in all its parts.
pub type Body = body::Body<Instruction>;

impl Body {
    /// Each part is an address and the code there. `None` if that is not all plain code.
    pub fn read<'a>(parts: impl IntoIterator<Item = (u64, &'a [u8])>) -> Option<Body> {
        let mut body = Self(BTreeMap::new());
        for (address, code) in parts {
            for instruction in decoder(code, address) {
                if instruction.is_invalid() {
                    return None;
                }
                body.0.insert(instruction.ip(), instruction);
            }
        }

        let is_sound = !body
            .jump_targets()
            .any(|target| body.is_mid_instruction(target));
        is_sound.then_some(body)
    }

    fn is_mid_instruction(&self, address: u64) -> bool {
        let before = self.0.range(..address).next_back();
        before.is_some_and(|(_, instruction)| instruction.next_ip() > address)
    }

    /// An instruction that [`is_emulated`], and that every call passes once, right after `point` and with the
    /// same stack pointer.
    pub fn cheaper_point(&self, point: u64) -> Option<u64> {
        let mut factory = InstructionInfoFactory::new();
        for (&address, instruction) in self.0.range(point..).take(MAX_PASSED_OVER) {
            if self.jumps_to(address..=address) {
                return None;
            }
            if emulates(instruction) {
                return Some(address);
            }

            let info = factory.info(instruction);
            let mut used = info.used_registers().iter();
            let moves_sp = used
                .any(|it| it.register().full_register() == Register::RSP && is_write(it.access()));
            // A call that faults here, as Go's do on nil, has to be counted too.
            let can_fault = !info.used_memory().is_empty()
                || matches!(instruction.mnemonic(), Mnemonic::Div | Mnemonic::Idiv);
            if moves_sp || can_fault || instruction.flow_control() != FlowControl::Next {
                return None;
            }
        }
        None
    }

    /// The call that returns to this address, if there is one and an instruction begins there.
    pub fn call_before(&self, address: u64) -> Option<CallSite> {
        let (_, call) = self.0.range(..address).next_back()?;
        let is_there = is_call(call) && call.next_ip() == address && self.0.contains_key(&address);
        is_there.then(|| CallSite {
            address: call.ip(),
            is_computed: call.is_call_near_indirect() && !call.is_ip_rel_memory_operand(),
        })
    }
}

impl Control for Instruction {
    fn jump_target(&self) -> Option<u64> {
        let is_jump = self.op0_kind() == OpKind::NearBranch64 && !self.is_call_near();
        is_jump.then(|| self.near_branch64())
    }

    fn onward(&self) -> Onward {
        use FlowControl::*;

        match self.flow_control() {
            Call | IndirectCall => Onward::AfterCall(self.next_ip()),
            Return => Onward::Return,
            IndirectBranch if self.is_ip_rel_memory_operand() => Onward::ThroughSlot,
            IndirectBranch => Onward::Computed,
            UnconditionalBranch | Exception | Interrupt => Onward::Nowhere,
            _ => Onward::Next(self.next_ip()),
        }
    }

    fn is_plain_call(&self) -> bool {
        is_call(self)
    }

    fn is_plain_return(&self) -> bool {
        self.mnemonic() == Mnemonic::Ret
    }

    /// It may if it takes an address within itself, as of a table among its code.
    fn may_have_data(body: &Body, entries: &[u64]) -> bool {
        let operands = body.0.values().filter(|it| it.is_ip_rel_memory_operand());
        let mut addresses = operands.map(Instruction::ip_rel_memory_address);
        addresses.any(|it| {
            !entries.contains(&it) && (body.0.contains_key(&it) || body.is_mid_instruction(it))
        })
    }
}

/// Whether the kernel itself does the work of the instruction that `code` starts with, at a uprobe. It
/// runs any other in a single step, which costs several times as much.
pub fn is_emulated(code: &[u8]) -> bool {
    decode(code, 0).is_some_and(|it| emulates(&it))
}

fn emulates(instruction: &Instruction) -> bool {
    instruction.code() == Code::Push_r64
        || instruction.is_jcc_short_or_near()
        || instruction.is_jmp_short_or_near()
        || instruction.is_call_near()
}

/// The address of the first instruction that is emulated, or else of the first that is not.
pub fn trial_point(code: &[u8], address: u64, is_emulated: bool) -> Option<u64> {
    let start = entry_point(code, address);
    let mut instructions = decoder(code, address).into_iter();
    let found = instructions.find(|it| it.ip() >= start && emulates(it) == is_emulated);
    found.map(|it| it.ip())
}

/// The first instruction of a function that suits a trap. The stack is there as the call has left it.
pub fn entry_point(code: &[u8], address: u64) -> u64 {
    // Kernels refuse these, or could turn a `nop` into a system call that a filter forbids.
    let is_passed_over = |it: &Instruction| {
        let is_unsuitable = matches!(it.mnemonic(), Mnemonic::Endbr64 | Mnemonic::Nop)
            || it.encoding() != EncodingKind::Legacy
            || it.has_lock_prefix();
        is_unsuitable && it.flow_control() == FlowControl::Next
    };

    let mut instructions = decoder(code, address).into_iter();
    let first = instructions.find(|it| !is_passed_over(it));
    first.map_or(address, |it| it.ip())
}

/// A Go function starts over once its stack has been grown, so its calls begin after the check for that.
pub fn after_go_prologue(code: &[u8], address: u64) -> Option<u64> {
    const STACK_GUARD: u64 = 16;
    let is_check = |it: &Instruction| {
        it.mnemonic() == Mnemonic::Cmp
            && it.memory_base() == Register::R14
            && it.memory_displacement64() == STACK_GUARD
    };

    let mut prologue = decoder(code, address).into_iter().take(GO_PROLOGUE_LENGTH);
    prologue.find(is_check)?;
    let branch = prologue
        .next()
        .filter(|it| it.mnemonic() == Mnemonic::Jbe)?;
    Some(branch.next_ip())
}

/// The callee and the end of whatever looks like a direct call. See [`Body::call_before`].
pub fn possible_calls(code: &[u8], address: u64) -> impl Iterator<Item = (u64, u64)> {
    memchr::memchr_iter(0xe8, code).filter_map(move |offset| {
        let distance = i32::from_le_bytes(*code.get(offset + 1..)?.first_chunk()?);
        let end = address.wrapping_add((offset + CALL_LENGTH) as u64);
        Some((end.wrapping_add_signed(distance.into()), end))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_table_after_the_code_gets_no_trap() {
        // xor eax,eax; ret; and data that reads as two more
        let body = Body::read([(0x100, &[0x31, 0xc0, 0xc3, 0xc3, 0xc3][..])]).unwrap();
        assert_eq!(body.sure_returns(&[0x100]), [0x102]);

        // mov eax,[rip+5]; a call that never comes back; and the data that it has read
        let code = [
            0x8b, 0x05, 5, 0, 0, 0, 0xe8, 0, 1, 0, 0, 0xc3, 0x90, 0x90, 0x90,
        ];
        assert!(
            Body::read([(0, &code[..])])
                .unwrap()
                .sure_returns(&[0])
                .is_empty()
        );
    }

    #[test]
    fn code_that_jumps_into_an_instruction_is_not_trusted() {
        // jmp +1; mov al,0xc3; ret
        assert!(Body::read([(0, &[0xeb, 0x01, 0xb0, 0xc3, 0xc3][..])]).is_none());
    }

    #[test]
    fn jumps_out_of_a_function_are_tail_calls() {
        for (code, expected) in [
            (&[0x74, 0x00, 0xc3][..], TailCalls::None),
            (&[0x74, 0x40, 0xc3], TailCalls::Certain),
            (&[0xff, 0xe0], TailCalls::Possible),
            (&[0xff, 0x25, 0, 0, 0, 0], TailCalls::Certain),
        ] {
            let body = Body::read([(0, code)]).unwrap();
            assert_eq!(body.tail_calls(), expected, "{code:x?}");
        }
    }

    #[test]
    fn an_entry_is_moved_only_past_what_cannot_fault() {
        // mov rax,rdi or mov rax,[rdi]; push rbx; ret
        for (operands, expected) in [(0xc7, Some(3)), (0x07, None)] {
            let code = [0x48, 0x8b, operands, 0x53, 0xc3];
            assert_eq!(
                Body::read([(0, &code[..])]).unwrap().cheaper_point(0),
                expected
            );
        }
    }

    #[test]
    fn a_call_begins_at_the_first_instruction_that_every_kernel_can_probe() {
        // endbr64; a nop of five bytes; vzeroupper; push rbp
        let code = [
            0xf3, 0x0f, 0x1e, 0xfa, 0x0f, 0x1f, 0x44, 0, 0, 0xc5, 0xf8, 0x77, 0x55,
        ];
        assert_eq!(entry_point(&code, 0), 12);
    }
}
