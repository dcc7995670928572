//! Loads, stores and atomic updates.

use super::state::Exclusive;
use super::{Execution, Step, Update, signed};
use crate::arch::aarch64::instruction::{general, size_of_register};
use crate::arch::common::overlay::{WORD, Word};
use yaxpeax_arm::armv8::a64::{Opcode, Operand};

/// No instruction that is not followed exactly writes more bytes than this.
const LARGEST_STORE: u64 = 64;

impl Execution<'_> {
    pub(super) fn access_memory(&mut self) -> Step {
        use Opcode::*;

        let address = self.address();
        if let Some(update) = self.atomic_update() {
            self.forget_results();
            if let Some(address) = address {
                self.machine
                    .forget_memory(address, self.size_in_bits() as u64);
            }
            // An exclusive store is taken to succeed, so that its loop is passed once.
            if self.machine.exclusive.take().is_some() {
                self.set(0, Word::of(Some(0)));
            }
            return Step::Atomic { address, update };
        }

        let moved_base = self
            .instruction
            .access()
            .filter(|it| it.increment != 0)
            .map(|access| {
                let base = self.machine.register(access.base).number(WORD);
                (
                    access.base,
                    base.map(|it| it.wrapping_add_signed(access.increment)),
                )
            });

        match self.instruction.opcode {
            LDXR | LDAXR | LDXRB | LDAXRB | LDXRH | LDAXRH => self.load_exclusively(),
            LDR | LDUR | LDAR | LDAPR | LDAPUR => self.load_register(0, address, self.size()),
            LDRB | LDURB | LDARB | LDAPRB | LDAPURB => self.load_register(0, address, 1),
            LDRH | LDURH | LDARH | LDAPRH | LDAPURH => self.load_register(0, address, 2),
            LDRSB | LDURSB => self.load_signed(address, 1),
            LDRSH | LDURSH => self.load_signed(address, 2),
            LDRSW | LDURSW => self.load_signed(address, 4),
            STR | STUR | STLR | STLUR => self.store_register(0, address, self.size()),
            STRB | STURB | STLRB | STLURB => self.store_register(0, address, 1),
            STRH | STURH | STLRH | STLURH => self.store_register(0, address, 2),
            LDP | LDNP | STP | STNP => self.move_pair(address),
            PRFM | PRFUM => {}
            _ => {
                if let Some(address) = address.filter(|_| self.instruction.is_plain_store()) {
                    self.machine.forget_memory(address, LARGEST_STORE);
                }
                self.forget_results();
            }
        }

        if let Some((base, value)) = moved_base {
            self.machine.set_register(base, Word::of(value));
        }
        Step::Plain
    }

    /// The address of the operand that is in memory.
    fn address(&self) -> Option<u64> {
        let base = |number| self.machine.register(number).number(WORD);
        if let Some(access) = self.instruction.access() {
            return Some(base(access.base)?.wrapping_add_signed(access.offset));
        }

        match self.instruction.operands[1] {
            Operand::RegRegOffset(first, index, size, style, amount) => {
                Some(base(first)?.wrapping_add(self.shifted(index, size, style, amount)?))
            }
            _ => self.instruction.target(),
        }
    }

    /// The size in bytes that an atomic instruction has in its top two bits.
    fn size_in_bits(&self) -> usize {
        1 << (self.instruction.bits >> 30)
    }

    fn atomic_update(&mut self) -> Option<Update> {
        use Opcode::*;

        let size = self.size_in_bits();
        let value = |index| self.get(index).number(size);
        let update = match self.instruction.opcode {
            STXR | STLXR | STXRB | STLXRB | STXRH | STLXRH => return Some(self.exclusive_update()),
            SWP(_) | SWPB(_) | SWPH(_) => Update::Swap(value(0)),
            CAS(_) | CASB(_) | CASH(_) => Update::CompareAndSwap(value(1)),
            LDADD(_) | LDADDB(_) | LDADDH(_) => Update::Add(value(0).map(|it| signed(it, size))),
            CASP(_) | STXP | STLXP => Update::Other,
            _ if self.instruction.is_atomic_exchange() => Update::Other,
            _ => return None,
        };
        self.machine.exclusive = None;
        Some(update)
    }

    /// What an exclusive store comes to, together with the instructions since its load.
    fn exclusive_update(&self) -> Update {
        let Some(exclusive) = self.machine.exclusive else {
            return Update::Other;
        };
        let stored = general(self.instruction.operands[1]);
        let value = self.get(1).number(self.size_in_bits());

        match exclusive.sum {
            Some((register, addend)) if stored == Some(register) => Update::Add(addend),
            _ if stored.is_some_and(|it| exclusive.derived >> it & 1 == 1) => Update::Other,
            _ if exclusive.has_branched => Update::CompareAndSwap(value),
            _ => Update::Swap(value),
        }
    }

    /// Another thread may change the word at any time, so its value is unknown.
    fn load_exclusively(&mut self) {
        self.forget_results();
        self.machine.exclusive = Some(Exclusive {
            loaded_into: general(self.instruction.operands[0]),
            sum: None,
            derived: 0,
            has_branched: false,
        });
    }

    /// Notes what an instruction that is about to run makes of an exclusively loaded value.
    pub(super) fn follow_loaded_value(&mut self) {
        let Some(mut exclusive) = self.machine.exclusive else {
            return;
        };
        let [to, first, second, _] = self.instruction.operands;
        let second = match second {
            Operand::RegShift(.., number) => Some(number),
            _ => general(second),
        };
        let Some(to) = general(to).filter(|_| exclusive.loaded_into.is_some()) else {
            return;
        };

        let is_first = general(first) == exclusive.loaded_into;
        let other = self.number(if is_first { 2 } else { 1 });
        let other = other.map(|number| signed(number, self.size()));
        match self.instruction.opcode {
            _ if !is_first && second != exclusive.loaded_into => return,
            Opcode::ADD => exclusive.sum = Some((to, other)),
            Opcode::SUB if is_first => exclusive.sum = Some((to, other.map(i64::wrapping_neg))),
            _ => exclusive.derived |= 1 << to,
        }
        self.machine.exclusive = Some(exclusive);
    }

    fn read(&mut self, address: Option<u64>) -> Word {
        let read = |address| self.machine.memory.read(address, self.load);
        address.map(read).unwrap_or_default()
    }

    /// A write to an address that is not known is taken to miss all that is known.
    fn write(&mut self, address: Option<u64>, size: usize, value: Word) {
        if let Some(address) = address {
            self.machine.memory.write(address, size, value, self.load);
        }
    }

    fn load_register(&mut self, index: usize, address: Option<u64>, size: usize) {
        let low = self.read(address).zero_extended(size.min(WORD));
        let Operand::SIMDRegister(_, number) = self.instruction.operands[index] else {
            return self.set(index, low);
        };

        let high = match size > WORD {
            true => self.read(after(address, WORD)),
            false => Word::of(Some(0)),
        };
        if let Some(vector) = self.machine.vectors.get_mut(usize::from(number)) {
            *vector = [low, high];
        }
    }

    fn load_signed(&mut self, address: Option<u64>, size: usize) {
        let value = self.read(address).number(size);
        self.set(0, Word::of(value.map(|it| signed(it, size) as u64)));
    }

    fn store_register(&mut self, index: usize, address: Option<u64>, size: usize) {
        let Operand::SIMDRegister(_, number) = self.instruction.operands[index] else {
            return self.write(address, size, self.get(index));
        };

        let vector = self.machine.vectors.get(usize::from(number));
        let [low, high] = vector.copied().unwrap_or_default();
        self.write(address, size.min(WORD), low);
        if size > WORD {
            self.write(after(address, WORD), WORD, high);
        }
    }

    fn move_pair(&mut self, address: Option<u64>) {
        let size = size_of_register(self.instruction.operands[0]).unwrap_or(WORD);
        for (index, address) in [address, after(address, size)].into_iter().enumerate() {
            match self.instruction.is_plain_store() {
                true => self.store_register(index, address, size),
                false => self.load_register(index, address, size),
            }
        }
    }
}

fn after(address: Option<u64>, size: usize) -> Option<u64> {
    address.map(|address| address.wrapping_add(size as u64))
}
