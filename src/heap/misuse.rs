//! Remembering freed blocks, and finding double frees and frees by the wrong family. A doubt means
//! no report.

use super::by_address::ByAddress;
use super::channel::HookCall;
use super::hookable::Family;
use super::ledger::{Block, Ledger};
use super::sites::Caller;
use super::{Site, exports};
use crate::model::misuse::{Misuse, MisuseKind};
use crate::module::{Module, ModuleCache};
use crate::sys::Tid;
use object::elf::{DT_STRSZ, DT_STRTAB};
use rustc_hash::{FxHashMap, FxHashSet};
use std::ops::Range;

/// At least this many of the latest frees are remembered, and at most twice as many.
const REMEMBERED: usize = 1_000_000;
pub const MAX_REPORTS: usize = 100;

/// The symbol of every form of `new` and `delete` starts with one of these.
const OPERATOR_STEMS: [&str; 4] = ["_ZdlPv", "_ZdaPv", "_Znwm", "_Znam"];
/// A module that brings its own operators has one of these.
const PLAIN_OPERATORS: [&str; 2] = ["_Znwm", "_ZdlPv"];

#[derive(Clone, Copy)]
pub struct Freed {
    /// `None` for a block from before the attach.
    pub block: Option<Block>,
    /// `None` unless frees are checked, since they have no stacks then.
    pub site: Option<Site>,
}

/// The latest free of each address that has not been allocated since. The oldest are forgotten, a
/// generation at a time.
#[derive(Default)]
pub struct RecentFrees {
    newer: ByAddress<Freed>,
    older: ByAddress<Freed>,
}

impl RecentFrees {
    pub fn add(&mut self, address: u64, block: Option<Block>, site: Option<Site>) {
        if self.newer.len() >= REMEMBERED {
            self.older = std::mem::take(&mut self.newer);
        }
        self.newer.insert(address, Freed { block, site });
    }

    /// Forgets an address that is in use again.
    pub fn forget(&mut self, address: u64) {
        self.newer.remove(address);
        self.older.remove(address);
    }

    pub fn get(&self, address: u64) -> Option<&Freed> {
        self.newer.get(address).or_else(|| self.older.get(address))
    }

    /// The memory of the freed blocks whose sizes are known.
    pub fn ranges(&self) -> impl Iterator<Item = Range<u64>> {
        let all = self.newer.iter().chain(self.older.iter());
        all.filter_map(|(start, freed)| Some(start..start.checked_add(freed.block?.size)?))
    }
}

/// A call that frees a block.
#[derive(Clone, Copy)]
pub struct Free {
    pub address: u64,
    pub site: Site,
    /// `None` if it cannot be told.
    pub family: Option<Family>,
}

/// A `new` or `delete` that a thread has entered, and that will call `malloc` or `free`.
#[derive(Clone, Copy)]
struct Intent {
    family: Family,
    /// The size for a `new`, and the block for a `delete`.
    argument: u64,
}

#[derive(Default)]
pub struct Checker {
    /// The outermost operator that each thread is in.
    intents: FxHashMap<Tid, Intent>,
    hides_operators: ModuleCache<bool>,
    /// The same by the number of a stack that has called from there.
    callers: Vec<Option<bool>>,
    /// The numbers of the allocating and the freeing stack of each report so far.
    reported: FxHashSet<(Option<u32>, u32)>,
}

impl Checker {
    pub fn note_intent(&mut self, call: &HookCall) {
        let new = Intent {
            family: call.family(),
            argument: call.address,
        };
        let outermost = self.intents.entry(call.tid).or_insert(new);

        // `new[]` goes on to `new` with the same size, or with 1 in place of 0, and `delete[]` to
        // `delete` with the same block. Any other argument belongs to a new call.
        if new.argument != outermost.argument && new.argument > 1 {
            *outermost = new;
        }
    }

    /// The family that the program has allocated with. `None` if that cannot be told.
    pub fn family_of_allocation(&mut self, call: &HookCall, caller: &Caller) -> Option<Family> {
        let hooked = call.family();
        let is_malloc = hooked == Family::Malloc;

        match self.intents.remove(&call.tid) {
            Some(intent) if caller.is_new || !is_malloc => Some(intent.family),
            Some(_) => None,
            None if is_malloc && (caller.is_new || self.may_be_operator(caller)) => None,
            None => Some(hooked),
        }
    }

    /// The family that the program frees with. `None` if that cannot be told.
    pub fn family_of_free(&mut self, call: &HookCall, caller: &Caller) -> Option<Family> {
        let hooked = call.family();
        match self.intents.remove(&call.tid) {
            Some(intent) if intent.argument == call.address => Some(intent.family),
            _ if hooked == Family::Malloc && self.may_be_operator(caller) => None,
            _ => Some(hooked),
        }
    }

    /// Whether a `malloc` or `free` from there may be a `new` or `delete` that is linked in, and so
    /// has no hook.
    fn may_be_operator(&mut self, caller: &Caller) -> bool {
        let index = caller.stack as usize;
        if self.callers.len() <= index {
            self.callers.resize(index + 1, None);
        }

        *self.callers[index].get_or_insert_with(|| {
            caller.module.upgrade().is_none_or(|module| {
                let hides = || hides_operators(&module);
                *self.hides_operators.get_or_insert_with(&module, hides)
            })
        })
    }

    /// Checks a free before the ledger takes it in. Each pair of stacks is reported once.
    pub fn check(
        &mut self,
        free: Free,
        ledger: &Ledger,
        recent: &RecentFrees,
    ) -> Option<Misuse<Site>> {
        let misuse = find_misuse(free, ledger, recent)?;
        let stacks = (misuse.allocated.map(|site| site.stack), free.site.stack);
        let is_new = self.reported.len() < MAX_REPORTS && self.reported.insert(stacks);
        is_new.then_some(misuse)
    }
}

fn find_misuse(free: Free, ledger: &Ledger, recent: &RecentFrees) -> Option<Misuse<Site>> {
    let misuse = |kind, block: Option<Block>, first_free| Misuse {
        kind,
        address: free.address,
        size: block.map(|block| block.size),
        allocated: block.map(|block| ledger.site(block.site)),
        first_free,
        free: Some(free.site),
        writer: None,
    };

    let block = if let Some(block) = ledger.blocks.get(free.address) {
        block
    } else if let Some(freed) = recent.get(free.address) {
        return Some(misuse(MisuseKind::DoubleFree, freed.block, freed.site));
    } else {
        block_beside_cookie(free.address, free.family?, ledger)?
    };

    let allocated_with = block.family?;
    let freed_with = free.family?;
    if allocated_with == freed_with {
        return None;
    }
    let kind = MisuseKind::Mismatch {
        allocated_with: allocated_with.allocator_name().into(),
        freed_with: freed_with.deallocator_name().into(),
    };
    Some(misuse(kind, Some(*block), None))
}

/// The block that a free of this family may have been meant for. An array of objects with
/// destructors starts with a *cookie* of 8 or 16 bytes that holds its length, so the wrong `delete`
/// frees a little beside the block.
fn block_beside_cookie(address: u64, family: Family, ledger: &Ledger) -> Option<&Block> {
    // `delete[]` has stepped back over a cookie that is not there.
    if family == Family::NewArray {
        let block = ledger.blocks.get(address.wrapping_add(8))?;
        return (address % 16 == 8 && block.size >= 16).then_some(block);
    }

    // `delete` or `free` has not stepped back over one that is.
    [8, 16].into_iter().find_map(|cookie| {
        let block = ledger.blocks.get(address.wrapping_sub(cookie))?;
        (block.family == Some(Family::NewArray) && block.size > cookie).then_some(block)
    })
}

/// Whether a module may have `new` and `delete` linked in: it defines them, or it handles
/// exceptions and imports neither.
fn hides_operators(module: &Module) -> bool {
    let elf = &module.elf;
    let size = elf.dynamic(DT_STRSZ).unwrap_or(0);
    let names = crate::elf::clipped(elf.dynamic_table(DT_STRTAB), 0, size);
    let mentions = |name: &str| {
        let mut windows = names.windows(name.len());
        windows.any(|window| window == name.as_bytes())
    };

    let is_libc = mentions("\0gnu_get_libc_version\0");
    let has_dynamic_operators = OPERATOR_STEMS.into_iter().any(mentions);

    // A PLT stub has the name of what it imports, so the full symbol table would mislead here.
    let defines = |name| {
        if has_dynamic_operators {
            exports::stated_range(elf, name).is_some()
        } else {
            module.symbols().has(name)
        }
    };
    let defines_operators = PLAIN_OPERATORS.into_iter().any(defines);
    let handles_exceptions = || elf.section(".gcc_except_table").is_some();

    !is_libc && (defines_operators || (!has_dynamic_operators && handles_exceptions()))
}
