//! Values that may be known only in part, and the memory that a [machine](crate::arch::machine) has
//! written.

use crate::arch::WORD_SIZE;

pub const WORD: usize = WORD_SIZE as usize;

/// Gives the word at an aligned address, as it was when the machine started.
pub type Load<'a> = &'a mut dyn FnMut(u64) -> Option<u64>;

/// Up to eight bytes.
#[derive(Clone, Copy, Default)]
pub struct Word {
    bits: u64,
    /// Has the bits of the known bytes set.
    known: u64,
}

/// The bits of the lowest `size` bytes.
pub fn mask(size: usize) -> u64 {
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
    pub fn with(self, offset: usize, size: usize, part: Word) -> Word {
        let shift = 8 * offset;
        let place = mask(size) << shift;
        Word {
            bits: self.bits & !place | part.bits << shift & place,
            known: self.known & !place | part.known << shift & place,
        }
    }

    pub fn without_low_bytes(self, count: usize) -> Word {
        Word {
            bits: self.bits >> (8 * count),
            known: self.known >> (8 * count),
        }
    }
}

/// What the last comparison or arithmetic has found.
#[derive(Clone, Copy)]
pub struct Flags {
    pub zero: bool,
    pub sign: bool,
    pub carry: bool,
    pub overflow: bool,
}

/// What has been written, on top of the memory that a [`Load`] gives.
#[derive(Clone, Default)]
pub struct Overlay {
    /// Aligned words, with their addresses.
    written: Vec<(u64, Word)>,
}

impl Overlay {
    /// Forgets the words in which these bytes lie.
    pub fn forget(&mut self, address: u64, length: u64) {
        let first = address - address % WORD_SIZE;
        for word in (first..address.saturating_add(length)).step_by(WORD) {
            self.set_word(word, Word::default());
        }
    }

    /// Bytes that lie across two aligned words are unknown.
    pub fn read(&self, address: u64, load: Load) -> Word {
        let offset = address % WORD_SIZE;
        self.word(address - offset, load)
            .without_low_bytes(offset as usize)
    }

    pub fn write(&mut self, address: u64, size: usize, value: Word, load: Load) {
        let offset = address % WORD_SIZE;
        if offset as usize + size > WORD {
            return self.forget(address, size as u64);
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
