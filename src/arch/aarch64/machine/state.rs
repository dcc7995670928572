//! The registers and memory of a [`Machine`], any byte of which may be unknown.

use crate::arch::aarch64::instruction::SP;
use crate::arch::aarch64::{CALLEE_SAVED, Registers};
use crate::arch::common::overlay::{Flags, Overlay, WORD, Word};

/// x0 to x30, and sp.
const GENERAL: usize = 32;
/// A function gets two more in registers, but those of locks have few.
const ARGUMENTS: usize = 6;
/// Compilers copy small structures through the first few vector registers.
const VECTORS: usize = 4;

/// What has happened since an exclusive load, which a store then makes into an atomic update.
#[derive(Clone, Copy)]
pub(super) struct Exclusive {
    pub loaded_into: Option<u16>,
    /// The register that has the loaded value plus a number, and that number.
    pub sum: Option<(u16, Option<i64>)>,
    /// The registers that have something else which depends on the loaded value.
    pub derived: u32,
    pub has_branched: bool,
}

/// A thread as it would be after some instructions. What it writes stays in here.
#[derive(Clone, Default)]
pub struct Machine {
    pub pc: u64,
    pub(super) general: [Word; GENERAL],
    pub(super) vectors: [[Word; 2]; VECTORS],
    pub(super) flags: Option<Flags>,
    pub(super) exclusive: Option<Exclusive>,
    pub(super) memory: Overlay,
}

impl Machine {
    pub fn new(registers: &Registers) -> Machine {
        let value = |number| Word::of(registers.get(gimli::Register(number as u16)));
        Machine {
            pc: registers.pc(),
            general: std::array::from_fn(value),
            ..Machine::default()
        }
    }

    /// Goes to a landing pad, as an unwinder does that has only cleanups to run there.
    pub fn land(&mut self, pad: u64, exception: u64) {
        self.pc = pad;
        self.general[0] = Word::of(Some(exception));
        self.general[1] = Word::of(Some(0));
    }

    pub fn sp(&self) -> Option<u64> {
        self.general[usize::from(SP)].number(WORD)
    }

    /// What a function would get that was called now.
    pub fn arguments(&self) -> [Option<u64>; ARGUMENTS] {
        std::array::from_fn(|index| self.general[index].number(WORD))
    }

    /// Enters a function. Its `ret` leaves [`Machine::pc`] for the caller to set.
    pub fn enter(&mut self, function: u64) {
        self.pc = function;
    }

    /// Forgets the registers that a call may change.
    pub fn skip_call(&mut self) {
        for (number, word) in (0..SP).zip(&mut self.general) {
            if !CALLEE_SAVED.contains(&gimli::Register(number)) {
                *word = Word::default();
            }
        }
        self.vectors = Default::default();
        self.flags = None;
        self.exclusive = None;
    }

    /// Forgets the words in which these bytes lie.
    pub fn forget_memory(&mut self, address: u64, length: u64) {
        self.memory.forget(address, length);
    }

    /// The register with this number, where 31 is the stack pointer.
    pub(super) fn register(&self, number: u16) -> Word {
        self.general[usize::from(number) % GENERAL]
    }

    /// The same, where 31 is the zero register.
    pub(super) fn register_or_zero(&self, number: u16) -> Word {
        match number {
            SP => Word::of(Some(0)),
            _ => self.register(number),
        }
    }

    pub(super) fn set_register(&mut self, number: u16, value: Word) {
        self.general[usize::from(number) % GENERAL] = value;
    }
}
