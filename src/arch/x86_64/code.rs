//! Recognising short, fixed pieces of machine code: calls, signal trampolines, thread entries and
//! PLT stubs.

use iced_x86::{
    Decoder, DecoderOptions, FlowControl, Formatter, Instruction, Mnemonic, OpKind, Register,
};

/// The longest call instruction that compilers emit, in bytes.
pub const LONGEST_CALL: usize = 8;

pub(super) fn decode(code: &[u8], address: u64) -> Option<Instruction> {
    let instruction = Decoder::with_ip(64, code, address, DecoderOptions::NONE).decode();
    (!instruction.is_invalid()).then_some(instruction)
}

fn instructions(code: &[u8], address: u64) -> impl Iterator<Item = Instruction> {
    Decoder::with_ip(64, code, address, DecoderOptions::NONE)
        .into_iter()
        .take_while(|i| !i.is_invalid())
}

/// Each instruction's addresses, its text as `objdump` writes it, and where it jumps or calls to.
pub fn disassemble(
    code: &[u8],
    address: u64,
) -> impl Iterator<Item = (std::ops::Range<u64>, String, Option<u64>)> {
    let mut formatter = iced_x86::GasFormatter::new();
    let options = formatter.options_mut();
    options.set_uppercase_hex(false);
    options.set_branch_leading_zeros(false);
    options.set_first_operand_char_index(7);
    instructions(code, address).map(move |instruction| {
        let mut text = String::new();
        formatter.format(&instruction, &mut text);
        let target = if let Callee::Direct(target) = callee(&instruction) {
            Some(target)
        } else {
            None
        };
        (
            instruction.ip()..instruction.next_ip().max(instruction.ip()),
            text,
            target,
        )
    })
}

/// Where a call or a jump goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Callee {
    Direct(u64),
    /// Through the pointer at this address, as with a GOT entry.
    Slot(u64),
    Computed,
}

fn callee(instruction: &Instruction) -> Callee {
    if instruction.op0_kind() == OpKind::NearBranch64 {
        Callee::Direct(instruction.near_branch64())
    } else if instruction.is_ip_rel_memory_operand() {
        Callee::Slot(instruction.ip_rel_memory_address())
    } else {
        Callee::Computed
    }
}

/// The call that ends exactly at `return_address`, given the bytes before that address.
pub fn call_before(code: &[u8], return_address: u64) -> Option<Callee> {
    // Code cannot be decoded backwards, so each length is tried, the two that name their target
    // first.
    [5, 6, 2, 3, 7, 4, 8].into_iter().find_map(|length| {
        let start = code.len().checked_sub(length)?;
        let call = decode(&code[start..], return_address.wrapping_sub(length as u64))?;
        (call.len() == length && (call.is_call_near() || call.is_call_near_indirect()))
            .then(|| callee(&call))
    })
}

/// Whether `code` starts with the `rt_sigreturn` call that a signal handler returns into.
pub fn is_signal_trampoline(code: &[u8]) -> bool {
    code.starts_with(&[0x48, 0xc7, 0xc0, 15, 0, 0, 0, 0x0f, 0x05])
        || code.starts_with(&[0xb8, 15, 0, 0, 0, 0x0f, 0x05])
}

/// Whether the bytes before a return address are a thread's first code: by the ABI it clears rbp,
/// then makes a call.
pub fn is_thread_entry(code: &[u8], return_address: u64) -> bool {
    (0..code.len()).any(|start| {
        let mut rest = instructions(
            &code[start..],
            return_address.wrapping_sub((code.len() - start) as u64),
        );
        let clears_fp = rest.next().is_some_and(|i| {
            i.mnemonic() == Mnemonic::Xor
                && i.op0_register().full_register() == Register::RBP
                && i.op0_register() == i.op1_register()
        });
        // Ordinary code clears rbp too, as a counter. Only an entry goes on to pop from, or align,
        // a fresh stack.
        let mut fresh_stack = false;
        let first_branch = rest.find(|i| {
            fresh_stack |= i.mnemonic() == Mnemonic::Pop
                || (i.mnemonic() == Mnemonic::And && i.op0_register() == Register::RSP);
            i.flow_control() != FlowControl::Next
        });
        clears_fp && fresh_stack && first_branch.is_some_and(|i| i.next_ip() == return_address)
    })
}

/// How many bytes [`is_new_thread`] needs.
pub const CLONE_CALL_LENGTH: usize = 7;

/// Whether a thread with these registers, right after this code, has only just been made by
/// `clone`. The C library has no unwind data for that spot, since the parent passes it too.
pub fn is_new_thread(code_before: &[u8], registers: &super::Registers) -> bool {
    let [.., 0xb8, a, b, c, d, 0x0f, 0x05] = *code_before else {
        return false;
    };
    let number = i64::from(u32::from_le_bytes([a, b, c, d]));
    [libc::SYS_clone, libc::SYS_clone3].contains(&number)
        && registers.get(gimli::X86_64::RAX) == Some(0)
}

/// The GOT entry that the PLT stub at the start of `code` jumps through.
pub fn stub_slot(code: &[u8], address: u64) -> Option<u64> {
    let jump = instructions(code, address)
        .take(3)
        .find(|i| i.flow_control() != FlowControl::Next)?;
    match callee(&jump) {
        Callee::Slot(slot) if jump.is_jmp_near_indirect() => Some(slot),
        _ => None,
    }
}

/// How many bytes lie above the stack pointer and below the return address, `offset` bytes into a
/// PLT.
///
/// lld writes no unwind data for the PLT. Lazy binding pushes two words on the way to the resolver:
/// the header pushes one or both, and the stub pushes the other.
pub fn plt_depth(plt: &[u8], offset: usize) -> u64 {
    let pushes = |code: &[u8]| {
        instructions(code, 0)
            .filter(|i| i.mnemonic() == Mnemonic::Push)
            .count() as u64
    };
    let first_jump = instructions(plt, 0).find(|i| i.flow_control() != FlowControl::Next);
    let header = &plt[..first_jump.map_or(0, |jump| jump.next_ip() as usize)];
    let offset = offset.min(plt.len());
    if offset < header.len() && pushes(header) > 0 {
        8 * (2_u64.saturating_sub(pushes(header)) + pushes(&plt[..offset]))
    } else {
        8 * pushes(&plt[offset & !15..offset])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn calls_are_found_from_their_return_address() {
        assert_eq!(
            call_before(&[0x90, 0xe8, 0x10, 0, 0, 0], 0x1000),
            Some(Callee::Direct(0x1010))
        );
        assert_eq!(
            call_before(&[0x90, 0xff, 0x15, 0x20, 0, 0, 0], 0x1000),
            Some(Callee::Slot(0x1020))
        );
        assert_eq!(
            call_before(&[0x90, 0x90, 0x41, 0xff, 0xd1], 0x1000),
            Some(Callee::Computed)
        );
        assert_eq!(call_before(&[0x90, 0x90, 0x90, 0x0f, 0x05], 0x1000), None);
    }

    #[test]
    fn a_cleared_counter_is_not_a_thread_entry() {
        // xor ebp,ebp; pop rdi; call r9
        assert!(is_thread_entry(
            &[0x90, 0x31, 0xed, 0x5f, 0x41, 0xff, 0xd1],
            0x1000
        ));
        // xor ebp,ebp; mov edi,eax; call r9
        assert!(!is_thread_entry(
            &[0x31, 0xed, 0x89, 0xc7, 0x41, 0xff, 0xd1],
            0x1000
        ));
    }
}
