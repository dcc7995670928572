//! The registers and memory of a [`Machine`], any byte of which may be unknown.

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
pub(super) const WORD: usize = WORD_SIZE as usize;

/// Gives the word at an aligned address, as it was when the machine started.
pub type Load<'a> = &'a mut dyn FnMut(u64) -> Option<u64>;

/// Up to eight bytes.
#[derive(Clone, Copy, Default)]
pub(super) struct Word {
    bits: u64,
    /// Has the bits of the known bytes set.
    known: u64,
}

/// The bits of the lowest `size` bytes.
pub(super) fn mask(size: usize) -> u64 {
    u64::MAX >> (8 * (WORD - size.clamp(1, WORD)))
}

impl Word {
    pub fn of(value: Option<u64>) -> Word {
        Word {
            bits: value.unwrap_or(0),
            known: if value.is_some() { u64::MAX } else { 0 },
        }
    }

    /// The number in the lowest `size` bytes, if they are all known.
    pub fn number(self, size: usize) -> Option<u64> {
        (self.known & mask(size) == mask(size)).then_some(self.bits & mask(size))
    }

    pub fn zero_extended(self, size: usize) -> Word {
        Word::of(Some(0)).with(0, size, self)
    }

    /// This word with the lowest `size` bytes of `part` put in at a byte offset.
    fn with(self, offset: usize, size: usize, part: Word) -> Word {
        let shift = 8 * offset;
        let place = mask(size) << shift;
        Word {
            bits: self.bits & !place | part.bits << shift & place,
            known: self.known & !place | part.known << shift & place,
        }
    }

    fn without_low_bytes(self, count: usize) -> Word {
        Word {
            bits: self.bits >> (8 * count),
            known: self.known >> (8 * count),
        }
    }
}

/// What the last comparison or arithmetic has found.
#[derive(Clone, Copy)]
pub(super) struct Flags {
    pub zero: bool,
    pub sign: bool,
    pub carry: bool,
    pub overflow: bool,
}

/// A thread as it would be after some instructions. What it writes stays in here.
#[derive(Clone, Default)]
pub struct Machine {
    pub pc: u64,
    general: [Word; GENERAL.len()],
    pub(super) vectors: [[Word; 2]; VECTORS],
    pub(super) flags: Option<Flags>,
    /// Aligned words, with their addresses.
    written: Vec<(u64, Word)>,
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
        let first = address - address % WORD_SIZE;
        for word in (first..address.saturating_add(length)).step_by(WORD) {
            self.set_word(word, Word::default());
        }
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

    /// Bytes that lie across two aligned words are unknown.
    pub(super) fn read(&self, address: u64, load: Load) -> Word {
        let offset = address % WORD_SIZE;
        self.word(address - offset, load)
            .without_low_bytes(offset as usize)
    }

    pub(super) fn write(&mut self, address: u64, size: usize, value: Word, load: Load) {
        let offset = address % WORD_SIZE;
        if offset as usize + size > WORD {
            return self.forget_memory(address, size as u64);
        }

        let start = address - offset;
        let word = match size {
            WORD => value,
            _ => self.word(start, load).with(offset as usize, size, value),
        };
        self.set_word(start, word);
    }

    fn word(&self, address: u64, load: Load) -> Word {
        match self.written.iter().rfind(|&&(at, _)| at == address) {
            Some(&(_, word)) => word,
            None => Word::of(load(address)),
        }
    }

    fn set_word(&mut self, address: u64, value: Word) {
        match self.written.iter_mut().rfind(|(at, _)| *at == address) {
            Some((_, word)) => *word = value,
            None => self.written.push((address, value)),
        }
    }
}

fn offset_in_whole(register: Register) -> usize {
    use Register::{AH, BH, CH, DH};
    matches!(register, AH | BH | CH | DH).into()
}
