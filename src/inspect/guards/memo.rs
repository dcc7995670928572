//! What following some code has come to, for when a thread is found in the same state again. Threads
//! that contend for a lock come back to the same few places all the time.

use super::paths::{Effects, Locks};
use crate::arch::Registers;
use crate::arch::machine::Load;
use crate::module::ModuleId;
use rustc_hash::FxHashMap;

/// The memo is emptied at this size.
const MAX_ENTRIES: usize = 1024;

/// The module, the address at which the code starts, and the stack pointer there.
pub type Key = (ModuleId, u64, u64);

/// The effects, and all that they depend on.
pub struct Outcome {
    pub registers: Registers,
    /// The words that were read, by address.
    pub loads: FxHashMap<u64, Option<u64>>,
    pub effects: Effects,
    pub locks: Locks,
}

#[derive(Default)]
pub struct Memo(FxHashMap<Key, Outcome>);

impl Memo {
    /// The last outcome, if the registers and the memory are as they were.
    pub fn get(&self, key: Key, registers: &Registers, load: Load) -> Option<&Outcome> {
        let outcome = self.0.get(&key).filter(|it| it.registers == *registers)?;
        let mut loads = outcome.loads.iter();
        loads
            .all(|(&address, &word)| load(address) == word)
            .then_some(outcome)
    }

    pub fn insert(&mut self, key: Key, outcome: Outcome) {
        if self.0.len() >= MAX_ENTRIES {
            self.0.clear();
        }
        self.0.insert(key, outcome);
    }
}
