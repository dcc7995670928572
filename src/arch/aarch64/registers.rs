//! The numbers of the registers, and reading them from each source that tells them.

use super::WORD_SIZE;
use super::syscall::Syscall;
pub use crate::arch::registers::{OtherRegisters, Registers};
use gimli::{AArch64, Register, RegisterRule};

pub const FP: Register = AArch64::X29;
pub const LR: Register = AArch64::X30;
pub const SP: Register = AArch64::SP;
pub const PC: Register = AArch64::PC;
/// The register in which a call leaves its return address.
pub const LINK: Option<Register> = Some(LR);
/// Registers that keep their value across a call unless a rule says where they were saved.
#[rustfmt::skip]
pub const CALLEE_SAVED: [Register; 11] = [
    AArch64::X19, AArch64::X20, AArch64::X21, AArch64::X22, AArch64::X23,
    AArch64::X24, AArch64::X25, AArch64::X26, AArch64::X27, AArch64::X28, FP,
];
/// The vector registers whose lower word keeps its value across a call.
#[rustfmt::skip]
pub const CALLEE_SAVED_VECTORS: [Register; 8] = [
    AArch64::V8, AArch64::V9, AArch64::V10, AArch64::V11,
    AArch64::V12, AArch64::V13, AArch64::V14, AArch64::V15,
];
/// x0 to x30, sp and pc. ptrace, perf_event, cores and signal frames all have them in this order.
pub const REGISTER_COUNT: usize = 33;

/// The general registers as a mask for perf_event.
pub const PERF_REGISTERS: u64 = (1 << REGISTER_COUNT) - 1;

/// Offsets in the kernel's `struct rt_sigframe`, at which the signal trampoline's stack pointer is.
pub(super) mod sigframe {
    pub const STACK_FLAGS: usize = 152;
    pub const MASK: usize = 168;
    pub const REGISTERS: usize = 312;
    /// `__reserved`, which has a list of records. Each starts with its kind and its size.
    pub const RECORDS: usize = 592;
    pub const FPSIMD_MAGIC: u32 = 0x4650_8001;
    /// The offset of `vregs` in the record of that kind.
    pub const FPSIMD_VECTORS: usize = 16;
}

impl Registers {
    /// What `/proc` tells of a blocked thread. The link register is not among it.
    pub fn of_blocked(pc: u64, sp: u64, call: Option<&Syscall>) -> Registers {
        let mut registers = Registers::at(pc, sp);
        for (number, &value) in (0..).zip(call.iter().flat_map(|call| &call.args)) {
            registers.set(Register(number), Some(value));
        }
        registers
    }

    pub fn of_stopped(saved: &libc::user_regs_struct) -> Registers {
        let mut values = [0; REGISTER_COUNT];
        let [general @ .., sp, pc] = &mut values;
        (*general, *sp, *pc) = (saved.regs, saved.sp, saved.pc);
        Registers::all(values)
    }

    /// The registers that the kernel saved in the signal frame at `sp`, as seen from the signal
    /// trampoline.
    pub fn of_signal_frame<E>(
        sp: u64,
        mut read: impl FnMut(u64) -> Result<u64, E>,
    ) -> Result<Registers, E> {
        let first = sp.wrapping_add(sigframe::REGISTERS as u64);
        let mut values = [0; REGISTER_COUNT];
        for (slot, value) in (0..).zip(&mut values) {
            *value = read(first.wrapping_add(WORD_SIZE * slot))?;
        }
        Ok(Registers::all(values))
    }

    /// From the words that perf_event gives for [`PERF_REGISTERS`].
    pub fn of_perf_sample(mut next: impl FnMut() -> Option<u64>) -> Option<Registers> {
        let mut values = [0; REGISTER_COUNT];
        for value in &mut values {
            *value = next()?;
        }
        Some(Registers::all(values))
    }

    /// The system call of this number that has just ended with these registers, and its result. The
    /// result has taken the place of the first argument, which is given as [`Syscall::LOST`].
    pub fn ended_syscall(&self, number: i64) -> (Syscall, i64) {
        let mut args = std::array::from_fn(|index| self.get(Register(index as u16)).unwrap_or(0));
        let result = std::mem::replace(&mut args[0], Syscall::LOST);
        (Syscall { number, args }, result as i64)
    }
}

/// Makes unwind rules say under [`PC`] where the return address is. They say it under `column`, which
/// is the link register with few exceptions.
///
/// A leaf function has no rule for that register, since the address is still in it. Only a rule that
/// calls it undefined marks the root of a stack.
pub fn add_rule_for_pc(rules: &mut Vec<(Register, RegisterRule<usize>)>, column: Register) {
    let position = rules.iter().position(|&(register, _)| register == column);
    let rule = match position.map(|index| rules.swap_remove(index).1) {
        None | Some(RegisterRule::SameValue) => RegisterRule::Register(column),
        Some(rule) => rule,
    };

    rules.retain(|&(register, _)| register != PC);
    rules.push((PC, rule));
}

pub const FIRST_VECTOR: Register = AArch64::V0;
pub const VECTOR_COUNT: usize = 32;
/// The vector state starts with v0 to v31.
pub const VECTORS_AT: usize = 0;
pub const VECTOR_STATE_SIZE: usize = size_of::<[u128; VECTOR_COUNT]>();

/// The address of the vector state in the signal frame at `sp`. The kernel writes its record first.
pub fn signal_frame_vector_state(sp: u64, mut word: impl FnMut(u64) -> Option<u64>) -> Option<u64> {
    let record = sp.wrapping_add(sigframe::RECORDS as u64);
    let is_there = word(record)? as u32 == sigframe::FPSIMD_MAGIC;
    is_there.then_some(record.wrapping_add(sigframe::FPSIMD_VECTORS as u64))
}

impl OtherRegisters {
    /// The thread pointer is not among these, and so is 0 until it has been set.
    pub fn of_stopped(saved: &libc::user_regs_struct) -> OtherRegisters {
        OtherRegisters {
            flags: saved.pstate,
            ..OtherRegisters::default()
        }
    }
}

/// The registers that are shown to people, by gdb's names and in its order.
pub fn named_registers(
    general: &Registers,
    other: Option<&OtherRegisters>,
) -> Vec<(&'static str, Option<u64>)> {
    const NAMES: [&str; REGISTER_COUNT] = [
        "x0", "x1", "x2", "x3", "x4", "x5", "x6", "x7", "x8", "x9", "x10", "x11", "x12", "x13",
        "x14", "x15", "x16", "x17", "x18", "x19", "x20", "x21", "x22", "x23", "x24", "x25", "x26",
        "x27", "x28", "x29", "x30", "sp", "pc",
    ];

    let mut named = Vec::new();
    for (number, name) in (0..).zip(NAMES) {
        named.push((name, general.get(Register(number))));
    }
    let thread_pointer = other.map(|other| other.thread_pointer);
    named.push(("cpsr", other.map(|other| other.flags)));
    named.push(("tpidr", thread_pointer.filter(|&pointer| pointer != 0)));
    named
}

/// The registers from their bytes in a core file.
pub fn saved_registers(bytes: &[u8]) -> Option<libc::user_regs_struct> {
    let words: &[[u8; 8]; REGISTER_COUNT + 1] = bytes.as_chunks().0.first_chunk()?;
    let [regs @ .., sp, pc, pstate] = words.map(u64::from_le_bytes);
    Some(libc::user_regs_struct {
        regs,
        sp,
        pc,
        pstate,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rule_for_pc(mut rules: Vec<(Register, RegisterRule<usize>)>) -> RegisterRule<usize> {
        add_rule_for_pc(&mut rules, LR);
        let [(PC, rule)] = &rules[..] else {
            panic!("{rules:?}");
        };
        rule.clone()
    }

    #[test]
    fn only_an_undefined_link_register_marks_the_root() {
        assert_eq!(rule_for_pc(Vec::new()), RegisterRule::Register(LR));
        for rule in [RegisterRule::Undefined, RegisterRule::Offset(-8)] {
            assert_eq!(rule_for_pc(vec![(LR, rule.clone())]), rule);
        }
    }
}
