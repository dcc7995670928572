//! The registers and memory of a [`Machine`], any byte of which may be unknown.

use crate::arch::common::overlay::{Flags, Overlay, WORD, Word};
use crate::arch::x86_64::{CALLEE_SAVED, Registers, WORD_SIZE};
use gimli::X86_64;
use iced_x86::Register;

/// The general registers in the order in which instructions number them.
#[rustfmt::skip]
const GENERAL: [gimli::Register; 16] = [
    X86_64::RAX, X86_64::RCX, X86_64::RDX, X86_64::RBX,
    X86_64::RSP, X86_64::RBP, X86_64::RSI, X86_64::RDI,
    X86_64::R8, X86_64::R9, X86_64::R10, X86_64::R11,
    X86_64::R12, X86_64::R13, X86_64::R14, X86_64::R15,
];
const ARGUMENTS: [Register; 6] = {
    use Register::*;
    [RDI, RSI, RDX, RCX, R8, R9]
};
/// Compilers copy small structures through the first few vector registers.
const VECTORS: usize = 4;

/// A thread as it would be after some instructions. What it writes stays in here.
#[derive(Clone, Default)]
pub struct Machine {
    pub pc: u64,
    general: [Word; GENERAL.len()],
    pub(super) vectors: [[Word; 2]; VECTORS],
    pub(super) flags: Option<Flags>,
    pub(super) memory: Overlay,
}

impl Machine {
    pub fn new(registers: &Registers) -> Machine {
        Machine {
            pc: registers.pc(),
            general: GENERAL.map(|register| Word::of(registers.get(register))),
            ..Machine::default()
        }
    }

    /// Goes to a landing pad, as an unwinder does that has only cleanups to run there.
    pub fn land(&mut self, pad: u64, exception: u64) {
        self.pc = pad;
        self.set_register(Register::RAX, Word::of(Some(exception)));
        self.set_register(Register::RDX, Word::of(Some(0)));
    }

    pub fn sp(&self) -> Option<u64> {
        self.register(Register::RSP).number(WORD)
    }

    /// What a function would get that was called now.
    pub fn arguments(&self) -> [Option<u64>; ARGUMENTS.len()] {
        ARGUMENTS.map(|register| self.register(register).number(WORD))
    }

    /// Enters a function. Its `ret` leaves [`Machine::pc`] for the caller to set.
    pub fn enter(&mut self, function: u64) {
        self.move_sp(WORD_SIZE.wrapping_neg());
        self.pc = function;
    }

    /// Forgets the registers that a call may change.
    pub fn skip_call(&mut self) {
        for (word, register) in self.general.iter_mut().zip(GENERAL) {
            if register != X86_64::RSP && !CALLEE_SAVED.contains(&register) {
                *word = Word::default();
            }
        }
        self.vectors = Default::default();
        self.flags = None;
    }

    /// Forgets the words in which these bytes lie.
    pub fn forget_memory(&mut self, address: u64, length: u64) {
        self.memory.forget(address, length);
    }

    pub(super) fn move_sp(&mut self, distance: u64) -> Option<u64> {
        let sp = self.sp().map(|sp| sp.wrapping_add(distance));
        self.set_register(Register::RSP, Word::of(sp));
        sp
    }

    pub(super) fn register(&self, register: Register) -> Word {
        if !register.is_gpr() {
            return Word::default();
        }
        let whole = self.general[register.full_register().number()];
        whole.without_low_bytes(offset_in_whole(register))
    }

    pub(super) fn set_register(&mut self, register: Register, value: Word) {
        if register.is_vector_register()
            && let Some(vector) = self.vectors.get_mut(register.number())
        {
            *vector = Default::default();
        }
        if !register.is_gpr() {
            return;
        }

        let whole = &mut self.general[register.full_register().number()];
        *whole = if register.is_gpr32() {
            value.zero_extended(register.size())
        } else {
            whole.with(offset_in_whole(register), register.size(), value)
        };
    }
}

fn offset_in_whole(register: Register) -> usize {
    use Register::{AH, BH, CH, DH};
    matches!(register, AH | BH | CH | DH).into()
}
