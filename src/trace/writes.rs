//! Counting the writes to a variable. The processor reports each after the instruction that has made it.

use super::ledger::{Key, Ledger, Reader};
use super::sites::{code_of, function_around};
use crate::arch::{Registers, stores};
use crate::model::probe::Store;
use crate::module::{AddressSpace, Placed};
use crate::perf::Hit;
use crate::sys::Tid;
use rustc_hash::{FxHashMap, FxHashSet};

const MAX_REMEMBERED: usize = 1 << 16;
const SEVERAL: &str = "more than one thread has written it with plain stores";

#[derive(Default)]
pub struct Writes {
    /// The kind of the instruction that ends at an address.
    stores: FxHashMap<(Placed, u64), Option<Store>>,
    /// The registers at each thread's last write, and the traps that it has met. One instruction can meet
    /// several.
    last: FxHashMap<Tid, (Registers, Vec<u64>)>,
    /// The registers of each thread that was amid a `rep` instruction at its last hit.
    in_string: FxHashMap<Tid, Registers>,
    /// The first threads that have written with a plain store. Short-lived ones may share a row.
    plain_writers: FxHashSet<Tid>,
}

impl Writes {
    fn is_new_write(&mut self, hit: &Hit, registers: Registers) -> bool {
        if self.last.len() >= MAX_REMEMBERED {
            self.last.clear();
            self.in_string.clear();
        }
        let (last, traps) = self.last.entry(hit.tid).or_default();
        let is_new = *last != registers || traps.contains(&hit.sample.address);
        if is_new {
            *last = registers;
            traps.clear();
        }
        traps.push(hit.sample.address);
        is_new
    }

    /// The kind of the writing instruction, and whether it has ended.
    fn explain(
        &mut self,
        registers: &Registers,
        space: &mut AddressSpace,
    ) -> (Option<Store>, bool) {
        let Some(placed) = space.module_at(registers.pc()) else {
            return (None, true);
        };
        let (module, pc) = (&placed.module, placed.svma(registers.pc()));

        let before = *self
            .stores
            .entry((placed.clone(), pc.0))
            .or_insert_with(|| {
                let start = function_around(module, pc.0.wrapping_sub(1))?.start;
                stores::last_store(code_of(module, &(start..pc.0)))
            });
        match before {
            None if stores::is_amid_string_store(module.elf.bytes_at(pc), registers) => {
                (Some(Store::Plain), false)
            }
            _ => (before, true),
        }
    }
}

impl Reader for Writes {
    fn read(&mut self, hit: Hit, ledger: &mut Ledger) {
        let registers = hit.sample.registers.unwrap_or_default();
        if !self.is_new_write(&hit, registers) {
            return;
        }

        let (store, has_ended) = self.explain(&registers, &mut ledger.space);
        let earlier = match has_ended {
            true => self.in_string.remove(&hit.tid),
            false => self.in_string.insert(hit.tid, registers),
        };
        if earlier.is_some_and(|it| stores::is_same_string_store(&it, &registers)) {
            return;
        }

        let mut stack = ledger.stacks.unwind(&hit.sample, &mut ledger.space);
        if let Some(innermost) = stack.frames.first_mut() {
            innermost.is_return_address = has_ended;
        }
        let key = Key {
            tid: hit.tid,
            stack: ledger.stacks.key_of(stack),
            label: store.map_or("", Store::label),
        };
        ledger.tally(key).count += 1;

        let writers = &mut self.plain_writers;
        if store == Some(Store::Plain)
            && writers.len() < 2
            && writers.insert(hit.tid)
            && writers.len() == 2
        {
            ledger.remark(SEVERAL);
        }
    }
}
