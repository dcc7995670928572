//! Remembering freed blocks, and finding double frees and frees by the wrong family. A doubt means
//! no report.

use super::Site;
use super::by_address::ByAddress;
use super::functions::Family;
use super::ledger::{Block, Ledger};
use super::sites::Caller;
use crate::model::heap::{Misuse, MisuseKind};
use crate::module::{Module, ModuleCache, Placed};
use crate::sys::Tid;
use rustc_hash::{FxHashMap, FxHashSet};
use std::ops::Range;
use std::sync::Arc;

/// At least this many of the latest frees are remembered, and at most twice as many.
const REMEMBERED: usize = 1_000_000;
const MAX_REPORTS: usize = 100;

#[derive(Clone, Copy)]
struct Freed {
    /// `None` for a block from before the attach.
    block: Option<Block>,
    site: Option<Site>,
}

/// The latest free of each address that has not been allocated since.
#[derive(Default)]
pub struct Graveyard([ByAddress<Freed>; 2]);

impl Graveyard {
    pub fn add(&mut self, address: u64, block: Option<Block>, site: Option<Site>) {
        if self.0[0].len() >= REMEMBERED {
            self.0 = [ByAddress::default(), std::mem::take(&mut self.0[0])];
        }
        self.0[0].insert(address, Freed { block, site });
    }

    pub fn reuse(&mut self, address: u64) {
        self.0
            .iter_mut()
            .for_each(|freed| _ = freed.remove(address));
    }

    pub fn ranges(&self) -> impl Iterator<Item = Range<u64>> {
        self.0
            .iter()
            .flat_map(ByAddress::iter)
            .filter_map(|(start, freed)| Some(start..start.checked_add(freed.block?.size)?))
    }
}

/// A call that frees a block.
pub struct Release {
    pub address: u64,
    pub site: Site,
    pub family: Option<Family>,
}

#[derive(Default)]
pub struct Checker {
    /// The outermost `new` or `delete` that each thread is in, with its argument.
    intents: FxHashMap<Tid, (Family, u64)>,
    hides_operators: ModuleCache<bool>,
    reported: FxHashSet<(Option<u32>, u32)>,
}

impl Checker {
    pub fn intend(&mut self, tid: Tid, family: Family, argument: u64) {
        let intent = self.intents.entry(tid).or_insert((family, argument));
        // `new[]` goes on to `new` with the same size, and `delete[]` to `delete` with the same
        // block.
        if intent.1 != argument && argument > 1 {
            *intent = (family, argument);
        }
    }

    /// The family of an allocation that came through a hook of the family `hooked`.
    pub fn allocating(&mut self, tid: Tid, hooked: Family, caller: &Caller) -> Option<Family> {
        match (self.intents.remove(&tid), hooked) {
            (Some((family, _)), _) if caller.is_new || hooked != Family::Malloc => Some(family),
            (None, Family::Malloc) if caller.is_new || self.is_doubtful(caller) => None,
            (None, _) => Some(hooked),
            _ => None,
        }
    }

    pub fn freeing(
        &mut self,
        tid: Tid,
        hooked: Family,
        address: u64,
        caller: &Caller,
    ) -> Option<Family> {
        match self
            .intents
            .remove(&tid)
            .filter(|&(_, intended)| intended == address)
        {
            Some((family, _)) => Some(family),
            None => (hooked != Family::Malloc || !self.is_doubtful(caller)).then_some(hooked),
        }
    }

    /// Whether a `malloc` or `free` from there may be a `new` or `delete` that is linked in, and so
    /// has no hook.
    fn is_doubtful(&mut self, caller: &Caller) -> bool {
        let Some(Placed { module, .. }) = &caller.module else {
            return true;
        };
        *self
            .hides_operators
            .get_or_insert_with(module, || hides_operators(module))
    }

    /// Each pair of stacks is reported once.
    pub fn check(
        &mut self,
        release: &Release,
        ledger: &Ledger,
        graveyard: &Graveyard,
    ) -> Option<Misuse<Site>> {
        let Release {
            address,
            site,
            family,
        } = *release;
        let freed = graveyard.0.iter().find_map(|freed| freed.get(address));
        let live = ledger
            .blocks
            .get(address)
            .or_else(|| beside_cookie(address, family?, ledger).filter(|_| freed.is_none()));
        let (kind, block, first_free) = match (live, freed) {
            (Some(block), _) => {
                let (allocator, releaser) = block.family.zip(family).filter(|(a, b)| a != b)?;
                let kind = MisuseKind::Mismatch {
                    allocated_with: allocator.names()[0].into(),
                    freed_with: releaser.names()[1].into(),
                };
                (kind, Some(*block), None)
            }
            (None, Some(freed)) => (MisuseKind::DoubleFree, freed.block, freed.site),
            (None, None) => return None,
        };
        let allocated = block.map(|block| ledger.sites[block.site as usize]);
        let is_new = self.reported.len() < MAX_REPORTS
            && self
                .reported
                .insert((allocated.map(|site| site.stack), site.stack));
        is_new.then(|| Misuse {
            kind,
            address,
            size: block.map(|block| block.size),
            allocated,
            first_free,
            free: site,
        })
    }
}

/// An array of objects with destructors starts with its length, so the wrong `delete` frees a
/// little beside the block.
fn beside_cookie(address: u64, family: Family, ledger: &Ledger) -> Option<&Block> {
    let block_at = |start: u64| ledger.blocks.get(start);
    match family {
        Family::NewArray => {
            block_at(address.wrapping_add(8)).filter(|block| address % 16 == 8 && block.size >= 16)
        }
        _ => [8, 16].into_iter().find_map(|cookie| {
            block_at(address.wrapping_sub(cookie))
                .filter(|block| block.family == Some(Family::NewArray) && block.size > cookie)
        }),
    }
}

/// A module that defines the operators, or that handles exceptions and imports none.
fn hides_operators(module: &Arc<Module>) -> bool {
    let names = module.elf.dynamic_table(object::elf::DT_STRTAB);
    let names = crate::elf::clipped(
        names,
        0,
        module.elf.dynamic(object::elf::DT_STRSZ).unwrap_or(0),
    );
    let mentions = |name: &[u8]| names.windows(name.len()).any(|window| window == name);
    let is_libc = mentions(b"\0gnu_get_libc_version\0");
    let imports = [&b"_ZdlPv"[..], b"_ZdaPv", b"_Znwm", b"_Znam"]
        .into_iter()
        .any(mentions);
    // A PLT stub has the name of what it imports.
    let defines = ["_Znwm", "_ZdlPv"].into_iter().any(|name| match imports {
        true => super::exports::find(
            &Placed {
                module: Arc::clone(module),
                bias: 0,
            },
            name,
        )
        .is_some(),
        false => module.symbols().has(name),
    });
    !is_libc && (defines || (!imports && module.elf.section(".gcc_except_table").is_some()))
}
