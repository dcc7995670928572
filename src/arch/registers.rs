//! The registers of one frame, by their DWARF numbers. Each back end adds the ways to read them.

use crate::arch::{FIRST_VECTOR, FP, PC, REGISTER_COUNT, SP, VECTOR_COUNT, VECTORS_AT};
use gimli::Register;

/// The general registers. Any of them may be unknown.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Registers {
    /// The value of an unknown register is 0.
    values: [u64; REGISTER_COUNT],
    /// Has a bit set for each register that is known.
    known: u64,
}

impl Default for Registers {
    fn default() -> Registers {
        Registers {
            values: [0; REGISTER_COUNT],
            known: 0,
        }
    }
}

impl Registers {
    pub(super) fn all(values: [u64; REGISTER_COUNT]) -> Registers {
        Registers {
            values,
            known: (1 << REGISTER_COUNT) - 1,
        }
    }

    /// Only the program counter and the stack pointer.
    pub fn at(pc: u64, sp: u64) -> Registers {
        let mut registers = Registers::default();
        registers.set(PC, Some(pc));
        registers.set(SP, Some(sp));
        registers
    }

    pub fn get(&self, register: Register) -> Option<u64> {
        let value = self.values.get(usize::from(register.0))?;
        let is_known = self.known & (1 << register.0) != 0;
        is_known.then_some(*value)
    }

    /// `None` makes the register unknown. A register that is not a general one is ignored.
    pub fn set(&mut self, register: Register, value: Option<u64>) {
        let Some(slot) = self.values.get_mut(usize::from(register.0)) else {
            return;
        };

        *slot = value.unwrap_or(0);
        match value {
            Some(_) => self.known |= 1 << register.0,
            None => self.known &= !(1 << register.0),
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
    pub(super) vectors: Option<[u128; VECTOR_COUNT]>,
}

impl OtherRegisters {
    /// From the vector state as the kernel saves it.
    pub fn set_vectors(&mut self, state: &[u8]) {
        let vectors = state
            .get(VECTORS_AT..)
            .and_then(|rest| rest.as_chunks().0.first_chunk());
        self.vectors = vectors.map(|vectors| vectors.map(u128::from_le_bytes));
    }

    pub fn vector(&self, register: Register) -> Option<u128> {
        let index = register.0.checked_sub(FIRST_VECTOR.0)?;
        self.vectors?.get(usize::from(index)).copied()
    }
}
