//! Which calls lead to a leaf function, by the code alone.
//!
//! Calls are followed through stubs and the GOT, and through functions that end by jumping to another.

use super::CodeMap;
use super::plan::Plans;
use crate::arch::code::{self, Callee, Transfer};
use crate::elf::{Svma, clipped};
use crate::module::{Placed, Site};
use rustc_hash::FxHashMap;

/// How many jumps from one function to the next are followed, and to how many functions in all.
const MAX_JUMPS: usize = 2;
const MAX_FUNCTIONS: usize = 16;
/// A larger function is not read.
const MAX_SIZE: u64 = 1 << 20;

#[derive(Clone, PartialEq, Eq)]
pub struct Function {
    pub placed: Placed,
    start: Svma,
    size: u64,
}

impl Function {
    pub fn address(&self) -> u64 {
        self.placed.address(self.start)
    }

    fn transfers(&self) -> impl Iterator<Item = Transfer> {
        let size = if self.size > MAX_SIZE { 0 } else { self.size };
        let bytes = clipped(self.placed.module.elf.bytes_at(self.start), 0, size);
        code::transfers(bytes, self.address())
    }
}

/// Reads the code of one process. All addresses are those in the process.
pub struct CallReader<'a, C> {
    pub plans: &'a mut Plans,
    pub code: &'a mut C,
}

impl<C: CodeMap> CallReader<'_, C> {
    pub fn function_at(&mut self, address: u64) -> Option<Function> {
        let Site::Module(placed) = self.code.site(address) else {
            return None;
        };
        let range = self.plans.function(&placed.module, placed.svma(address))?;
        Some(Function {
            placed,
            start: Svma(range.start),
            size: range.end.checked_sub(range.start)?,
        })
    }

    /// What the call before a return address names.
    pub fn callee_before(&mut self, return_address: u64) -> Option<Callee> {
        let Site::Module(placed) = self.code.site(return_address.wrapping_sub(1)) else {
            return None;
        };
        let address = placed.svma(return_address);
        let before = placed.module.elf.bytes_before(address, code::LONGEST_CALL);
        code::call_before(before, return_address)
    }

    /// The functions that may be running in the frame that a call has made.
    pub fn functions_behind(&mut self, callee: Callee) -> Vec<Function> {
        let mut found = Vec::from_iter(self.destination(callee));
        let mut first_unread = 0;

        for _ in 0..MAX_JUMPS {
            let unread = found[first_unread..].to_vec();
            first_unread = found.len();
            for transfer in unread.iter().flat_map(Function::transfers) {
                if let Transfer::Jump(target) = transfer
                    && found.len() < MAX_FUNCTIONS
                    && let Some(next) = self.destination(Callee::Direct(target))
                    && !found.contains(&next)
                {
                    found.push(next);
                }
            }
        }
        found
    }

    fn destination(&mut self, callee: Callee) -> Option<Function> {
        let address = match callee {
            Callee::Direct(address) => match self.slot_of_stub(address) {
                Some(slot) => self.code.slot(slot)?,
                None => address,
            },
            Callee::Slot(slot) => self.code.slot(slot)?,
            Callee::Computed => return None,
        };
        self.function_at(address)
    }

    fn slot_of_stub(&mut self, address: u64) -> Option<u64> {
        let Site::Module(placed) = self.code.site(address) else {
            return None;
        };
        code::stub_slot(placed.module.elf.bytes_at(placed.svma(address)), address)
    }

    /// The return addresses of the calls in `caller` that can lead to `leaf`. If any is known to, the
    /// calls through a register follow, since the leaf's address may have been kept in one.
    pub fn calls_of(&mut self, leaf: &Function, caller: &Function) -> Vec<u64> {
        let Placed { module, .. } = &caller.placed;
        let key = (caller.start, leaf.placed.module.id, leaf.start);
        if let Some(known) = self.plans.leaf_calls(module).get(&key) {
            return Vec::from_iter(known.iter().map(|&it| caller.placed.address(it)));
        }

        let mut leads_there = FxHashMap::default();
        let mut found = Vec::new();
        for transfer in caller.transfers() {
            if let Transfer::Call {
                return_address,
                callee,
            } = transfer
                && *leads_there
                    .entry(callee)
                    .or_insert_with(|| self.functions_behind(callee).contains(leaf))
            {
                found.push(return_address);
            }
        }

        // A function that has no such call may get one, when the loader binds an entry of the GOT.
        if !found.is_empty() {
            found.extend(caller.transfers().filter_map(|transfer| match transfer {
                Transfer::Call {
                    return_address,
                    callee: Callee::Computed,
                } => Some(return_address),
                _ => None,
            }));

            let stated = found.iter().map(|&it| caller.placed.svma(it));
            self.plans.leaf_calls(module).insert(key, stated.collect());
        }
        found
    }
}
