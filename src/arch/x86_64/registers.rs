//! The numbers of the registers, and reading them from each source that tells them.

use super::WORD_SIZE;
use super::syscall::Syscall;
pub use crate::arch::registers::{OtherRegisters, Registers};
use gimli::{Register, RegisterRule, X86_64};

pub const FP: Register = X86_64::RBP;
pub const SP: Register = X86_64::RSP;
/// DWARF's return address column, which we use for the program counter.
pub const PC: Register = X86_64::RA;
/// The register in which a call leaves its return address. Here that goes on the stack.
pub const LINK: Option<Register> = None;
/// The vector registers whose lower word keeps its value across a call.
pub const CALLEE_SAVED_VECTORS: [Register; 0] = [];
/// Registers that keep their value across a call unless a rule says where they were saved.
pub const CALLEE_SAVED: [Register; 6] = [
    X86_64::RBX,
    FP,
    X86_64::R12,
    X86_64::R13,
    X86_64::R14,
    X86_64::R15,
];
pub const REGISTER_COUNT: usize = 17;

/// The general registers as a mask for perf_event. It has two runs, since the kernel numbers the
/// flags and the segments between rip and r8.
pub const PERF_REGISTERS: u64 = PERF_RAX_TO_RIP | PERF_R8_TO_R15;
const PERF_RAX_TO_RIP: u64 = 0x1ff;
const PERF_R8_TO_R15: u64 = 0xff << 16;

/// The order in which a perf sample has the registers.
#[rustfmt::skip]
const PERF_ORDER: [Register; REGISTER_COUNT] = [
    X86_64::RAX, X86_64::RBX, X86_64::RCX, X86_64::RDX, X86_64::RSI, X86_64::RDI, FP, SP, PC,
    X86_64::R8, X86_64::R9, X86_64::R10, X86_64::R11,
    X86_64::R12, X86_64::R13, X86_64::R14, X86_64::R15,
];

/// The order in which `uc_mcontext` has the registers, and where that starts in `ucontext_t`.
#[rustfmt::skip]
const MCONTEXT_ORDER: [Register; REGISTER_COUNT] = [
    X86_64::R8, X86_64::R9, X86_64::R10, X86_64::R11,
    X86_64::R12, X86_64::R13, X86_64::R14, X86_64::R15,
    X86_64::RDI, X86_64::RSI, FP, X86_64::RBX, X86_64::RDX, X86_64::RAX, X86_64::RCX, SP, PC,
];
const MCONTEXT_OFFSET: u64 = 40;

const SYSCALL_ARGUMENTS: [Register; 6] = [
    X86_64::RDI,
    X86_64::RSI,
    X86_64::RDX,
    X86_64::R10,
    X86_64::R8,
    X86_64::R9,
];

impl Registers {
    /// What `/proc` tells of a blocked thread. The arguments matter: `vfork` keeps its return
    /// address in one.
    pub fn of_blocked(pc: u64, sp: u64, call: Option<&Syscall>) -> Registers {
        let mut registers = Registers::at(pc, sp);
        if let Some(call) = call {
            for (register, value) in SYSCALL_ARGUMENTS.into_iter().zip(call.args) {
                registers.set(register, Some(value));
            }
        }
        registers
    }

    pub fn of_stopped(saved: &libc::user_regs_struct) -> Registers {
        let values = [
            saved.rax, saved.rdx, saved.rcx, saved.rbx, saved.rsi, saved.rdi, saved.rbp, saved.rsp,
            saved.r8, saved.r9, saved.r10, saved.r11, saved.r12, saved.r13, saved.r14, saved.r15,
            saved.rip,
        ];
        Registers::all(values)
    }

    /// The registers that the kernel saved in the signal frame at `sp`, as seen from the signal
    /// trampoline.
    pub fn of_signal_frame<E>(
        sp: u64,
        mut read: impl FnMut(u64) -> Result<u64, E>,
    ) -> Result<Registers, E> {
        let mut registers = Registers::default();
        for (slot, register) in (0..).zip(MCONTEXT_ORDER) {
            let value = read(sp.wrapping_add(MCONTEXT_OFFSET + WORD_SIZE * slot))?;
            registers.set(register, Some(value));
        }
        Ok(registers)
    }

    /// From the words that perf_event gives for [`PERF_REGISTERS`].
    pub fn of_perf_sample(mut next: impl FnMut() -> Option<u64>) -> Option<Registers> {
        let mut registers = Registers::default();
        for register in PERF_ORDER {
            registers.set(register, Some(next()?));
        }
        Some(registers)
    }

    /// The system call of this number that has just ended with these registers, and its result.
    pub fn ended_syscall(&self, number: i64) -> (Syscall, i64) {
        let value = |register| self.get(register).unwrap_or(0);
        let args = SYSCALL_ARGUMENTS.map(value);
        (Syscall { number, args }, value(X86_64::RAX) as i64)
    }
}

pub const FIRST_VECTOR: Register = X86_64::XMM0;
pub const VECTOR_COUNT: usize = 16;
/// Where the vector registers start in the layout of `FXSAVE`, with which that of `XSAVE` starts.
pub const VECTORS_AT: usize = 160;
/// How many bytes of that layout reach to the end of the vector registers.
pub const VECTOR_STATE_SIZE: usize = VECTORS_AT + size_of::<[u128; VECTOR_COUNT]>();
/// Where a signal frame has the pointer to that state, as seen from the signal trampoline.
const SIGNAL_FRAME_VECTOR_STATE: u64 = 224;

/// The address of the vector state in the signal frame at `sp`.
pub fn signal_frame_vector_state(sp: u64, mut word: impl FnMut(u64) -> Option<u64>) -> Option<u64> {
    word(sp.wrapping_add(SIGNAL_FRAME_VECTOR_STATE))
}

/// Makes unwind rules say under [`PC`] where the return address is. Here they do so already.
pub fn add_rule_for_pc(_: &mut Vec<(Register, RegisterRule<usize>)>, _column: Register) {}

impl OtherRegisters {
    pub fn of_stopped(saved: &libc::user_regs_struct) -> OtherRegisters {
        OtherRegisters {
            flags: saved.eflags,
            thread_pointer: saved.fs_base,
            vectors: None,
        }
    }
}

/// The registers that are shown to people, by gdb's names and in its order.
pub fn named_registers(
    general: &Registers,
    other: Option<&OtherRegisters>,
) -> Vec<(&'static str, Option<u64>)> {
    const NAMES: [&str; REGISTER_COUNT] = [
        "rax", "rdx", "rcx", "rbx", "rsi", "rdi", "rbp", "rsp", "r8", "r9", "r10", "r11", "r12",
        "r13", "r14", "r15", "rip",
    ];
    // gdb starts with rax, rbx, rcx and rdx, and then follows DWARF's order.
    let numbers = [0, 3, 2, 1].into_iter().chain(4..REGISTER_COUNT);

    let mut named = Vec::new();
    for number in numbers {
        named.push((NAMES[number], general.get(Register(number as u16))));
    }
    named.push(("eflags", other.map(|other| other.flags)));
    named.push(("fs_base", other.map(|other| other.thread_pointer)));
    named
}

/// The registers from their bytes in a core file.
pub fn saved_registers(bytes: &[u8]) -> Option<libc::user_regs_struct> {
    let words: &[[u8; 8]; 27] = bytes.as_chunks().0.first_chunk()?;

    macro_rules! in_order {
        ($($name:ident)*) => {{
            let [$($name),*] = words.map(u64::from_le_bytes);
            libc::user_regs_struct { $($name),* }
        }};
    }
    Some(in_order!(
        r15 r14 r13 r12 rbp rbx r11 r10 r9 r8 rax rcx rdx rsi rdi orig_rax rip cs eflags rsp ss
        fs_base gs_base ds es fs gs
    ))
}
