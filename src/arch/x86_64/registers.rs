//! The general registers, by their DWARF numbers. Any of them may be unknown.

use super::syscall::Syscall;
use gimli::{Register, X86_64};

pub const FP: Register = X86_64::RBP;
pub const SP: Register = X86_64::RSP;
/// DWARF's return address column, which we use for the program counter.
pub const PC: Register = X86_64::RA;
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
/// The same registers as a mask for perf_event, which has the flags and the segments between rip
/// and r8.
pub const PERF_REGISTERS: u64 = 0xff_01ff;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Registers {
    values: [u64; REGISTER_COUNT],
    known: u32,
}

impl Registers {
    /// Only the program counter and the stack pointer.
    pub fn at(pc: u64, sp: u64) -> Registers {
        let mut registers = Registers::default();
        registers.set(PC, Some(pc));
        registers.set(SP, Some(sp));
        registers
    }

    /// What `/proc` tells of a blocked thread. The arguments matter: `vfork` keeps its return
    /// address in one.
    pub fn of_blocked(pc: u64, sp: u64, call: Option<&Syscall>) -> Registers {
        let mut registers = Registers::at(pc, sp);
        let argument_registers = [
            X86_64::RDI,
            X86_64::RSI,
            X86_64::RDX,
            X86_64::R10,
            X86_64::R8,
            X86_64::R9,
        ];
        for (register, &value) in argument_registers
            .into_iter()
            .zip(call.iter().flat_map(|call| &call.args))
        {
            registers.set(register, Some(value));
        }
        registers
    }

    pub fn of_stopped(r: &libc::user_regs_struct) -> Registers {
        let values = [
            r.rax, r.rdx, r.rcx, r.rbx, r.rsi, r.rdi, r.rbp, r.rsp, r.r8, r.r9, r.r10, r.r11,
            r.r12, r.r13, r.r14, r.r15, r.rip,
        ];
        Registers {
            values,
            known: (1 << REGISTER_COUNT) - 1,
        }
    }

    /// The registers that the kernel saved in the signal frame at `sp`, as seen from the signal
    /// trampoline.
    pub fn of_signal_frame<E>(
        sp: u64,
        mut read: impl FnMut(u64) -> Result<u64, E>,
    ) -> Result<Registers, E> {
        /// Where `uc_mcontext` starts in `ucontext_t`, and the DWARF numbers of its first words.
        const CONTEXT: u64 = 40;
        const ORDER: [u16; REGISTER_COUNT] =
            [8, 9, 10, 11, 12, 13, 14, 15, 5, 4, 6, 3, 1, 0, 2, 7, 16];
        let mut registers = Registers::default();
        for (slot, number) in (0..).zip(ORDER) {
            registers.set(
                Register(number),
                Some(read(sp.wrapping_add(CONTEXT + 8 * slot))?),
            );
        }
        Ok(registers)
    }

    /// From the words that perf_event gives for [`PERF_REGISTERS`].
    pub fn of_perf_sample(mut next: impl FnMut() -> Option<u64>) -> Option<Registers> {
        const ORDER: [u16; REGISTER_COUNT] =
            [0, 3, 2, 1, 4, 5, 6, 7, 16, 8, 9, 10, 11, 12, 13, 14, 15];
        let mut registers = Registers::default();
        for number in ORDER {
            registers.set(Register(number), Some(next()?));
        }
        Some(registers)
    }

    pub fn get(&self, register: Register) -> Option<u64> {
        let value = self.values.get(usize::from(register.0))?;
        (self.known >> register.0 & 1 == 1).then_some(*value)
    }

    pub fn set(&mut self, register: Register, value: Option<u64>) {
        if let Some(slot) = self.values.get_mut(usize::from(register.0)) {
            *slot = value.unwrap_or(0);
            self.known = self.known & !(1 << register.0) | u32::from(value.is_some()) << register.0;
        }
    }

    pub fn with_fp(mut self, fp: Option<u64>) -> Registers {
        self.set(FP, fp);
        self
    }

    pub fn pc(&self) -> u64 {
        self.values[usize::from(PC.0)]
    }

    pub fn sp(&self) -> u64 {
        self.values[usize::from(SP.0)]
    }
}

/// The registers that no unwind rule restores. They are known only where a thread was interrupted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct OtherRegisters {
    pub flags: u64,
    pub thread_pointer: u64,
    vectors: Option<[u128; VECTOR_COUNT]>,
}

const VECTOR_COUNT: usize = 16;
/// How many bytes of the layout of `FXSAVE` reach to the end of the vector registers, and where
/// those start.
pub const VECTOR_STATE_SIZE: usize = VECTORS_AT + 16 * VECTOR_COUNT;
const VECTORS_AT: usize = 160;
/// Where a signal frame has the pointer to that state, as seen from the signal trampoline.
pub const SIGNAL_FRAME_VECTOR_STATE: u64 = 224;

impl OtherRegisters {
    pub fn of_stopped(r: &libc::user_regs_struct) -> OtherRegisters {
        OtherRegisters {
            flags: r.eflags,
            thread_pointer: r.fs_base,
            vectors: None,
        }
    }

    /// From the layout of `FXSAVE`, with which that of `XSAVE` starts.
    pub fn set_vectors(&mut self, state: &[u8]) {
        let vectors = state
            .get(VECTORS_AT..)
            .and_then(|rest| rest.as_chunks().0.first_chunk());
        self.vectors = vectors.map(|vectors| vectors.map(u128::from_le_bytes));
    }

    pub fn vector(&self, register: Register) -> Option<u128> {
        self.vectors?
            .get(usize::from(register.0.checked_sub(X86_64::XMM0.0)?))
            .copied()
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
    let numbers = [0, 3, 2, 1].into_iter().chain(4..REGISTER_COUNT);
    let others = [
        ("eflags", other.map(|other| other.flags)),
        ("fs_base", other.map(|other| other.thread_pointer)),
    ];
    numbers
        .map(|number| (NAMES[number], general.get(Register(number as u16))))
        .chain(others)
        .collect()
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
        r15 r14 r13 r12 rbp rbx r11 r10 r9 r8 rax rcx rdx rsi rdi orig_rax rip cs eflags rsp ss fs_base gs_base
        ds es fs gs
    ))
}

/// Whether one register holds a copy of another at the call that `code` ends with. `code` starts at
/// an instruction.
pub fn holds_copy_at_call(code: &[u8], one: Register, other: Register) -> bool {
    use iced_x86::{FlowControl, Mnemonic, OpAccess, OpKind, Register as R};
    const BY_NUMBER: [R; 16] = [
        R::RAX,
        R::RDX,
        R::RCX,
        R::RBX,
        R::RSI,
        R::RDI,
        R::RBP,
        R::RSP,
        R::R8,
        R::R9,
        R::R10,
        R::R11,
        R::R12,
        R::R13,
        R::R14,
        R::R15,
    ];
    let [Some(&one), Some(&other)] =
        [one, other].map(|register| BY_NUMBER.get(usize::from(register.0)))
    else {
        return false;
    };
    let (mut facts, mut is_copy) = (iced_x86::InstructionInfoFactory::new(), false);
    for instruction in iced_x86::Decoder::new(64, code, iced_x86::DecoderOptions::NONE) {
        if instruction.next_ip() == code.len() as u64 {
            return is_copy && (instruction.is_call_near() || instruction.is_call_near_indirect());
        }
        let operands = [instruction.op0_register(), instruction.op1_register()];
        let moves_one_to_other = instruction.mnemonic() == Mnemonic::Mov
            && [instruction.op0_kind(), instruction.op1_kind()] == [OpKind::Register; 2]
            && operands[0].size() >= 4
            && [[one, other], [other, one]].contains(&operands.map(R::full_register));
        let writes_either = facts
            .info(&instruction)
            .used_registers()
            .iter()
            .any(|used| {
                [one, other].contains(&used.register().full_register())
                    && !matches!(used.access(), OpAccess::Read | OpAccess::CondRead)
            });
        let goes_on = matches!(
            instruction.flow_control(),
            FlowControl::Next | FlowControl::ConditionalBranch
        );
        is_copy = moves_one_to_other || (is_copy && goes_on && !writes_either);
    }
    false
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_lasts_until_either_register_changes() {
        let (copy, increment, call): (&[u8], &[u8], &[u8]) =
            (&[0x89, 0xfb], &[0xff, 0xc7], &[0xe8, 0, 0, 0, 0]);
        let holds = |code: &[&[u8]]| holds_copy_at_call(&code.concat(), X86_64::RBX, X86_64::RDI);
        assert!(holds(&[increment, copy, call]));
        assert!(!holds(&[copy, increment, call]) && !holds(&[copy, call, call]) && !holds(&[call]));
    }
}
