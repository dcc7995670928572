//! Finding a register's lost value in another register that it was copied to.

use super::code::{decoder, is_call};
use iced_x86::{
    FlowControl, Instruction, InstructionInfoFactory, Mnemonic, OpAccess, OpKind, Register,
};

/// The decoder's registers, by their DWARF numbers.
#[rustfmt::skip]
const BY_DWARF_NUMBER: [Register; 16] = [
    Register::RAX, Register::RDX, Register::RCX, Register::RBX,
    Register::RSI, Register::RDI, Register::RBP, Register::RSP,
    Register::R8, Register::R9, Register::R10, Register::R11,
    Register::R12, Register::R13, Register::R14, Register::R15,
];

/// Whether one register holds a copy of another at the call that `code` ends with. `code` starts at
/// an instruction.
pub fn holds_copy_at_call(code: &[u8], one: gimli::Register, other: gimli::Register) -> bool {
    let convert = |register: gimli::Register| BY_DWARF_NUMBER.get(usize::from(register.0));
    let (Some(&one), Some(&other)) = (convert(one), convert(other)) else {
        return false;
    };

    let mut info = InstructionInfoFactory::new();
    let mut is_copy = false;
    for instruction in decoder(code, 0) {
        if instruction.next_ip() == code.len() as u64 {
            return is_copy && is_call(&instruction);
        }

        let falls_through = matches!(
            instruction.flow_control(),
            FlowControl::Next | FlowControl::ConditionalBranch
        );
        if copies_between(&instruction, one, other) {
            is_copy = true;
        } else if !falls_through || writes_any(&instruction, [one, other], &mut info) {
            is_copy = false;
        }
    }
    false
}

/// Whether the instruction copies at least 32 bits from one register to the other, either way.
fn copies_between(instruction: &Instruction, one: Register, other: Register) -> bool {
    let operands = [instruction.op0_register(), instruction.op1_register()];
    instruction.mnemonic() == Mnemonic::Mov
        && [instruction.op0_kind(), instruction.op1_kind()] == [OpKind::Register; 2]
        && operands[0].size() >= size_of::<u32>()
        && [[one, other], [other, one]].contains(&operands.map(Register::full_register))
}

fn writes_any(
    instruction: &Instruction,
    registers: [Register; 2],
    info: &mut InstructionInfoFactory,
) -> bool {
    info.info(instruction).used_registers().iter().any(|used| {
        registers.contains(&used.register().full_register())
            && !matches!(used.access(), OpAccess::Read | OpAccess::CondRead)
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use gimli::X86_64;

    /// `mov ebx,edi`
    const COPY: &[u8] = &[0x89, 0xfb];
    /// `inc edi`
    const INCREMENT: &[u8] = &[0xff, 0xc7];
    const CALL: &[u8] = &[0xe8, 0, 0, 0, 0];

    #[test]
    fn a_copy_lasts_until_either_register_changes() {
        let holds = |code: &[&[u8]]| holds_copy_at_call(&code.concat(), X86_64::RBX, X86_64::RDI);

        assert!(holds(&[INCREMENT, COPY, CALL]));
        assert!(!holds(&[COPY, INCREMENT, CALL]));
        assert!(!holds(&[COPY, CALL, CALL]));
        assert!(!holds(&[CALL]));
    }
}
