//! Recognising short, fixed pieces of machine code: calls, signal trampolines, thread entries and
//! PLT stubs.

use super::{Registers, WORD_SIZE};
use iced_x86::{
    Decoder, DecoderOptions, FlowControl, Formatter, Instruction, Mnemonic, OpAccess, OpKind,
    Register,
};
use std::ops::Range;

pub use crate::arch::common::flow::Callee;

/// The longest call instruction that compilers emit, in bytes.
pub const LONGEST_CALL: usize = 8;
/// How many bytes [`is_thread_entry`] needs.
pub const THREAD_ENTRY_LENGTH: usize = 48;
/// How many bytes [`ends_with_clone`] needs.
pub const CLONE_CALL_LENGTH: usize = 7;

/// How far into a signal trampoline a thread is looked for. Unwind data covers the rest of it.
pub const TRAMPOLINE_OFFSETS: [u64; 1] = [0];

const PLT_STUB_SIZE: usize = 16;
const PACKED_PLT_STUB_SIZE: usize = 8;

/// Compilers make no atomic update by calling a helper here.
pub fn atomic_in_helper(_: &[u8]) -> Option<u64> {
    None
}

pub(super) fn decoder(code: &[u8], address: u64) -> Decoder<'_> {
    Decoder::with_ip(u64::BITS, code, address, DecoderOptions::NONE)
}

/// The instruction at the start of `code`, which is at `address`.
pub(super) fn decode(code: &[u8], address: u64) -> Option<Instruction> {
    let instruction = decoder(code, address).decode();
    (!instruction.is_invalid()).then_some(instruction)
}

fn instructions(code: &[u8], address: u64) -> impl Iterator<Item = Instruction> {
    let all = decoder(code, address).into_iter();
    all.take_while(|instruction| !instruction.is_invalid())
}

/// The first operand, if it is a register.
pub(super) fn first_register(instruction: &Instruction) -> Option<Register> {
    let is_register = instruction.op_count() > 0 && instruction.op0_kind() == OpKind::Register;
    is_register.then(|| instruction.op0_register())
}

pub(super) fn is_write(access: OpAccess) -> bool {
    !matches!(
        access,
        OpAccess::None | OpAccess::Read | OpAccess::CondRead | OpAccess::NoMemAccess
    )
}

pub(super) fn is_call(instruction: &Instruction) -> bool {
    instruction.is_call_near() || instruction.is_call_near_indirect()
}

fn is_branch(instruction: &Instruction) -> bool {
    instruction.flow_control() != FlowControl::Next
}

/// Whether code that follows a call looks like padding or the start of another function.
pub(super) fn starts_function(code: &[u8]) -> bool {
    decode(code, 0).is_none_or(|first| match first.mnemonic() {
        Mnemonic::Int3 | Mnemonic::Endbr64 => true,
        Mnemonic::Nop => first.len() > 1,
        Mnemonic::Push => first.op0_kind() == OpKind::Register,
        _ => false,
    })
}

/// Each instruction's addresses, its text as `objdump` writes it, and where it jumps or calls to.
pub fn disassemble(
    code: &[u8],
    address: u64,
) -> impl Iterator<Item = (Range<u64>, String, Option<u64>)> {
    let mut formatter = iced_x86::GasFormatter::new();
    let options = formatter.options_mut();
    options.set_uppercase_hex(false);
    options.set_branch_leading_zeros(false);
    options.set_first_operand_char_index(7);

    instructions(code, address).map(move |instruction| {
        let addresses = instruction.ip()..instruction.next_ip().max(instruction.ip());
        let mut text = String::new();
        formatter.format(&instruction, &mut text);
        let target = match callee(&instruction) {
            Callee::Direct(target) => Some(target),
            Callee::Slot(_) | Callee::Computed => None,
        };
        (addresses, text, target)
    })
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
        (call.len() == length && is_call(&call)).then(|| callee(&call))
    })
}

/// Whether `code` starts with the `rt_sigreturn` call that a signal handler returns into.
pub fn is_signal_trampoline(code: &[u8]) -> bool {
    const NUMBER: u8 = libc::SYS_rt_sigreturn as u8;
    /// `mov rax,NUMBER; syscall`
    const BY_RAX: [u8; 9] = [0x48, 0xc7, 0xc0, NUMBER, 0, 0, 0, 0x0f, 0x05];
    /// `mov eax,NUMBER; syscall`
    const BY_EAX: [u8; 7] = [0xb8, NUMBER, 0, 0, 0, 0x0f, 0x05];

    code.starts_with(&BY_RAX) || code.starts_with(&BY_EAX)
}

/// Whether the bytes before a return address are a thread's first code: by the ABI it clears rbp,
/// then makes a call.
pub fn is_thread_entry(code: &[u8], return_address: u64) -> bool {
    (0..code.len()).any(|start| is_whole_thread_entry(&code[start..], return_address))
}

/// As [`is_thread_entry`], for code that starts with the instruction that clears rbp.
fn is_whole_thread_entry(code: &[u8], return_address: u64) -> bool {
    let mut rest = instructions(code, return_address.wrapping_sub(code.len() as u64));
    if !rest.next().is_some_and(|first| clears_fp(&first)) {
        return false;
    }

    // Ordinary code clears rbp too, as a counter. Only an entry goes on to pop from, or align, a
    // fresh stack.
    let mut has_fresh_stack = false;
    for instruction in rest {
        if is_branch(&instruction) {
            return has_fresh_stack && instruction.next_ip() == return_address;
        }
        has_fresh_stack |= match instruction.mnemonic() {
            Mnemonic::Pop => true,
            Mnemonic::And => instruction.op0_register() == Register::RSP,
            _ => false,
        };
    }
    false
}

fn clears_fp(instruction: &Instruction) -> bool {
    instruction.mnemonic() == Mnemonic::Xor
        && instruction.op0_register().full_register() == Register::RBP
        && instruction.op0_register() == instruction.op1_register()
}

/// Whether `code` ends with a `clone` or `clone3` system call. The C library has no unwind data for
/// the spot after it, since both the parent and the new thread pass there.
pub fn ends_with_clone(code: &[u8]) -> bool {
    // mov eax,NUMBER; syscall
    let [.., 0xb8, a, b, c, d, 0x0f, 0x05] = *code else {
        return false;
    };
    let number = i64::from(u32::from_le_bytes([a, b, c, d]));
    [libc::SYS_clone, libc::SYS_clone3].contains(&number)
}

/// Whether a thread that has just come out of `clone` is the new one, and not its parent.
pub fn is_new_thread(registers: &Registers) -> bool {
    registers.get(gimli::X86_64::RAX) == Some(0)
}

/// The addresses that the instructions in `code` read, write or take, in their order.
pub fn data_addresses(code: &[u8], address: u64) -> Vec<u64> {
    let relative = instructions(code, address).filter(Instruction::is_ip_rel_memory_operand);
    relative.map(|it| it.ip_rel_memory_address()).collect()
}

/// The GOT entry that the PLT stub at the start of `code` jumps through.
pub fn stub_slot(code: &[u8], address: u64) -> Option<u64> {
    let jump = instructions(code, address).take(3).find(is_branch)?;
    match callee(&jump) {
        Callee::Slot(slot) if jump.is_jmp_near_indirect() => Some(slot),
        _ => None,
    }
}

/// Where the stubs may be in the PLT section with this name and these contents, by their offsets.
pub fn stubs(section: &[u8], plt: &[u8]) -> Vec<Range<usize>> {
    let size = stub_size(section, plt);
    Vec::from_iter((0..plt.len() / size).map(|index| index * size..(index + 1) * size))
}

fn stub_size(section: &[u8], plt: &[u8]) -> usize {
    /// The `nop` that fills a packed stub up, after its jump.
    const FILLER: [u8; 2] = [0x66, 0x90];

    // GNU ld packs the stubs of .plt.got, unless they start with `endbr64`.
    let first_stub = plt.get(..PACKED_PLT_STUB_SIZE);
    if section == b".plt.got" && first_stub.is_some_and(|stub| stub.ends_with(&FILLER)) {
        PACKED_PLT_STUB_SIZE
    } else {
        PLT_STUB_SIZE
    }
}

/// How many bytes lie above the stack pointer and below the return address, `offset` bytes into a
/// PLT.
///
/// lld writes no unwind data for the PLT. Lazy binding pushes two words on the way to the resolver:
/// the header pushes one or both, and the stub pushes the other.
pub fn plt_depth(plt: &[u8], offset: usize) -> u64 {
    const PUSHED_FOR_RESOLVER: u64 = 2;

    let first_jump = instructions(plt, 0).find(is_branch);
    let header = &plt[..first_jump.map_or(0, |jump| jump.next_ip() as usize)];
    let offset = offset.min(plt.len());

    let words = if offset < header.len() && count_pushes(header) > 0 {
        let pushed_by_stub = PUSHED_FOR_RESOLVER.saturating_sub(count_pushes(header));
        pushed_by_stub + count_pushes(&plt[..offset])
    } else {
        let stub_start = offset - offset % PLT_STUB_SIZE;
        count_pushes(&plt[stub_start..offset])
    };
    WORD_SIZE * words
}

fn count_pushes(code: &[u8]) -> u64 {
    let is_push = |instruction: &Instruction| instruction.mnemonic() == Mnemonic::Push;
    instructions(code, 0).filter(is_push).count() as u64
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
