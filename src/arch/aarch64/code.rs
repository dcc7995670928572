//! Recognising short, fixed pieces of machine code: calls, signal trampolines, thread entries and
//! PLT stubs.

use super::Registers;
use super::instruction::{
    Flow, Instruction, SIZE, SP, SVC, X29, X30, constant, decode, general, instructions, whole,
};
use super::syscall::NUMBER;
use std::ops::Range;
use yaxpeax_arm::armv8::a64::Opcode;

pub use crate::arch::common::flow::Callee;

/// The longest call that compilers emit, in bytes. One through the GOT takes three instructions, and
/// others may be scheduled between them.
pub const LONGEST_CALL: usize = 64;
/// How many bytes [`is_thread_entry`] needs.
pub const THREAD_ENTRY_LENGTH: usize = 48;
/// How many bytes [`ends_with_clone`] needs.
pub const CLONE_CALL_LENGTH: usize = 8;
/// How far into a signal trampoline a thread is looked for. The vDSO's has no unwind data.
pub const TRAMPOLINE_OFFSETS: [u64; 2] = [0, SIZE];

/// A stub may have a `bti` before its four instructions, and an `autia1716` among them.
const LONGEST_STUB: usize = 6;
/// The registers that a stub may change.
const STUB_REGISTERS: [u16; 2] = [16, 17];

/// `mov x8, #number`. The same with w8 lacks only the top bit.
const fn loading_number(number: i64) -> u32 {
    0xd280_0000 | (number as u32) << 5 | NUMBER as u32
}

/// Whether `code` starts with the two instructions that make this system call.
fn starts_with_call(code: &[u8], number: i64) -> bool {
    let Some(words) = code.as_chunks().0.first_chunk() else {
        return false;
    };
    let [first, second] = words.map(u32::from_le_bytes);
    first | 1 << 31 == loading_number(number) && second == SVC
}

/// Each instruction's addresses, its text, and where it jumps or calls to.
pub fn disassemble(
    code: &[u8],
    address: u64,
) -> impl Iterator<Item = (Range<u64>, String, Option<u64>)> {
    instructions(code, address).map(|instruction| {
        let addresses = instruction.address..instruction.next().max(instruction.address);
        let target = match instruction.flow() {
            Flow::Branch(target) | Flow::Jump(target) | Flow::Call(target) => Some(target),
            _ => None,
        };

        let text = instruction.to_string();
        let text = match text.split_once(' ') {
            Some((mnemonic, operands)) => format!("{mnemonic:6} {operands}"),
            None => text,
        };
        (addresses, text, target)
    })
}

/// The address of the word that `page` and `load`, an `adrp` and an `ldr`, put into this register.
fn slot_loaded(register: u16, page: &Instruction, load: &Instruction) -> Option<u64> {
    let access = load.access().filter(|_| load.opcode == Opcode::LDR)?;
    let fits = page.opcode == Opcode::ADRP
        && general(page.operands[0]) == Some(access.base)
        && whole(load.operands[0]) == Some(register);
    Some(page.target()?.wrapping_add_signed(access.offset)).filter(|_| fits)
}

/// The GOT entry that this register was loaded from, by the instructions before a call, the last first.
fn slot_called_through(register: u16, backwards: impl Iterator<Item = Instruction>) -> Option<u64> {
    let mut straight = backwards.take_while(|it| it.flow() == Flow::Next);
    let load = straight.find(|it| it.writes(register))?;
    let base = load.access()?.base;
    slot_loaded(register, &straight.find(|it| it.writes(base))?, &load)
}

/// The call that ends exactly at `return_address`, given the bytes before that address.
pub fn call_before(code: &[u8], return_address: u64) -> Option<Callee> {
    if !return_address.is_multiple_of(SIZE) {
        return None;
    }
    let code = &code[code.len() % SIZE as usize..];
    let mut backwards = instructions(code, return_address.wrapping_sub(code.len() as u64)).rev();

    match backwards.next()?.flow() {
        Flow::Call(target) => Some(Callee::Direct(target)),
        Flow::CallBy(register) => {
            let nearby = backwards.take(LONGEST_CALL / SIZE as usize - 1);
            let slot = slot_called_through(register, nearby);
            Some(slot.map_or(Callee::Computed, Callee::Slot))
        }
        _ => None,
    }
}

/// Compilers make an atomic update by calling a helper, which first asks whether the processor has
/// a single instruction for it. If `code` starts with such a helper, this is that instruction's offset.
pub fn atomic_in_helper(code: &[u8]) -> Option<u64> {
    let mut body = instructions(code, 0).take(5).skip_while(|it| it.is_hint());
    let asks = [Opcode::ADRP, Opcode::LDRB, Opcode::CBZ]
        .into_iter()
        .all(|opcode| {
            let is_it =
                |it: Instruction| it.opcode == opcode && general(it.operands[0]) == Some(16);
            body.next().is_some_and(is_it)
        });
    Some(body.next().filter(|_| asks)?.address)
}

/// A way from one function into another.
pub enum Transfer {
    Call {
        return_address: u64,
        callee: Callee,
    },
    /// A jump that leaves the function.
    Jump(u64),
}

/// The calls in the code of a function, and the jumps out of it.
pub fn transfers(code: &[u8], address: u64) -> impl Iterator<Item = Transfer> {
    instructions(code, address).filter_map(move |instruction| match instruction.flow() {
        Flow::Jump(target) | Flow::Branch(target) => {
            let leaves = target.wrapping_sub(address) >= code.len() as u64;
            leaves.then_some(Transfer::Jump(target))
        }
        Flow::Call(_) | Flow::CallBy(_) => {
            let return_address = instruction.next();
            let before = code.get(..return_address.wrapping_sub(address) as usize)?;
            Some(Transfer::Call {
                return_address,
                callee: call_before(before, return_address)?,
            })
        }
        _ => None,
    })
}

/// Whether `code` starts with the `rt_sigreturn` call that a signal handler returns into.
pub fn is_signal_trampoline(code: &[u8]) -> bool {
    starts_with_call(code, libc::SYS_rt_sigreturn)
}

/// Whether the bytes before a return address are a thread's first code: by the ABI it clears the frame
/// pointer, then makes a call.
pub fn is_thread_entry(code: &[u8], return_address: u64) -> bool {
    let code = &code[code.len() % SIZE as usize..];
    let mut backwards = instructions(code, return_address.wrapping_sub(code.len() as u64)).rev();
    if !backwards.next().is_some_and(|last| last.is_call()) {
        return false;
    }
    let straight = Vec::from_iter(backwards.take_while(|it| it.flow() == Flow::Next));

    // Ordinary code may clear x29 too, as a counter. Only an entry also clears the link register, or
    // takes what it needs off a fresh stack.
    let pops = |it: &Instruction| it.opcode == Opcode::LDP && it.writes(SP);
    straight.iter().any(|it| clears(it, X29))
        && straight.iter().any(|it| clears(it, X30) || pops(it))
}

fn clears(instruction: &Instruction, register: u16) -> bool {
    instruction.opcode == Opcode::MOVZ
        && instruction.writes(register)
        && constant(instruction.operands[1]) == Some(0)
}

/// Whether `code` ends with a `clone` or `clone3` system call. Both the parent and the new thread pass
/// the spot after it, and the unwind data is about the parent.
pub fn ends_with_clone(code: &[u8]) -> bool {
    code.last_chunk::<CLONE_CALL_LENGTH>().is_some_and(|code| {
        starts_with_call(code, libc::SYS_clone) || starts_with_call(code, libc::SYS_clone3)
    })
}

/// Whether a thread that has just come out of `clone` is the new one, and not its parent.
pub fn is_new_thread(registers: &Registers) -> bool {
    registers.get(gimli::AArch64::X0) == Some(0)
}

/// The addresses that the instructions in `code` read, write or take, in their order. Each comes from
/// an `adrp` and the instruction after it.
pub fn data_addresses(code: &[u8], address: u64) -> Vec<u64> {
    let all = Vec::from_iter(instructions(code, address));
    let of_pair = |[page, user]: &[Instruction; 2]| {
        let base = general(page.operands[0]).filter(|_| page.opcode == Opcode::ADRP)?;
        let offset = match (user.opcode, user.access()) {
            (Opcode::ADD, _) if general(user.operands[1]) == Some(base) => {
                constant(user.operands[2])?
            }
            (_, Some(access)) if access.base == base => access.offset as u64,
            _ => return None,
        };
        Some(page.target()?.wrapping_add(offset))
    };
    all.array_windows().filter_map(of_pair).collect()
}

/// The GOT entry that the PLT stub at the start of `code` jumps through, and the stub's size.
fn read_stub(code: &[u8], address: u64) -> Option<(u64, usize)> {
    let all = instructions(code, address).take(LONGEST_STUB);
    let mut working = all.filter(|it| !it.is_hint());
    let (page, load) = (working.next()?, working.next()?);

    let jump = working.find(|it| it.flow() != Flow::Next)?;
    let Flow::JumpBy(register) = jump.flow() else {
        return None;
    };
    let slot = slot_loaded(register, &page, &load)?;
    let size = jump.next().wrapping_sub(address) as usize;
    STUB_REGISTERS.contains(&register).then_some((slot, size))
}

/// The GOT entry that the PLT stub at the start of `code` jumps through.
pub fn stub_slot(code: &[u8], address: u64) -> Option<u64> {
    read_stub(code, address).map(|(slot, _)| slot)
}

/// Where the stubs may be in a PLT section with these contents, by their offsets. Their size depends
/// on the linker, and on the kinds of branch protection.
pub fn stubs(_section: &[u8], plt: &[u8]) -> Vec<Range<usize>> {
    const NOP: u32 = 0xd503_201f;

    let mut stubs = Vec::new();
    let mut offset = 0;
    while let Some(first) = decode(&plt[offset..], 0) {
        let stub = read_stub(&plt[offset..], 0).filter(|_| first.bits != NOP);
        stubs.extend(stub.map(|(_, size)| offset..offset + size));
        offset += stub.map_or(SIZE as usize, |(_, size)| size);
    }
    stubs
}

/// How far the stack pointer is below the caller's, `offset` bytes into a PLT.
///
/// Linkers write no unwind data for it. Its header pushes two registers on the way to the resolver.
pub fn plt_depth(plt: &[u8], offset: usize) -> u64 {
    let before = &plt[..offset.min(plt.len())];
    let backwards = instructions(before, 0).rev().take(2 * LONGEST_STUB);
    let straight = backwards.take_while(|it| it.flow() == Flow::Next);

    let pushes = straight.filter_map(|it| it.access().filter(|access| access.base == SP));
    pushes
        .map(|push| push.increment.min(0).unsigned_abs())
        .sum()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::arch::aarch64::instruction::assemble;

    const BTI: u32 = 0xd503_245f;
    const NOP: u32 = 0xd503_201f;
    /// `adrp x16, .+0x1000; ldr x17, [x16, #8]; add x16, x16, #8; br x17`
    const STUB: [u32; 4] = [0xb000_0010, 0xf940_0611, 0x9100_2210, 0xd61f_0220];

    #[test]
    fn calls_are_found_from_their_return_address() {
        const BLR_X17: u32 = 0xd63f_0220;
        let call = |words: &[u32]| call_before(&assemble(words), 0x1010);

        assert_eq!(call(&[NOP, 0x9400_0004]), Some(Callee::Direct(0x101c)));
        assert_eq!(
            call(&[STUB[0], STUB[1], BLR_X17]),
            Some(Callee::Slot(0x2008))
        );
        assert_eq!(call(&[NOP, NOP, BLR_X17]), Some(Callee::Computed));
        assert_eq!(call(&[NOP, SVC]), None);
    }

    #[test]
    fn an_atomic_helper_is_known_by_its_question() {
        // adrp x16; ldrb w16, [x16]; cbz w16; swpl w0, w0, [x1]
        let helper = [0x9000_0010, 0x3940_0210, 0x3400_0070, 0xb860_8020];
        let offset = |words: &[u32]| atomic_in_helper(&assemble(words));

        assert_eq!(offset(&helper), Some(12));
        assert_eq!(offset(&[&[BTI][..], &helper].concat()), Some(16));
        assert_eq!(offset(&STUB), None);
    }

    #[test]
    fn stubs_are_found_with_and_without_branch_protection() {
        const PUSH: u32 = 0xa9bf_7bf0;
        let plt = assemble(&[&[PUSH][..], &STUB, &[NOP; 3], &STUB, &[BTI], &STUB, &[NOP]].concat());

        assert_eq!(stubs(b".plt", &plt), [4..20, 32..48, 48..68]);
        assert_eq!(stub_slot(&plt[48..], 0x1030), Some(0x2008));
        assert_eq!(
            [0, 4, 16, 36].map(|offset| plt_depth(&plt, offset)),
            [0, 16, 16, 0]
        );
    }
}
