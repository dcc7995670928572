//! What is at an address in a process, kept right while libraries come and go.

use super::catalog::Lease;
use super::locate::{self, Witness};
use super::{Catalog, Module};
use crate::elf::Svma;
use crate::target::Process;
use crate::target::maps::{self, Mapping};
use rustc_hash::{FxHashMap, FxHashSet};
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// Reading the mappings may take one part in this many of our time.
const REFRESH_SHARE: u32 = 10;
/// The longest wait before code in a file that holds no module is looked at again.
const MAX_RETRY_DELAY: Duration = Duration::from_secs(5);
/// The most witnesses that are copied along with each stack.
const MAX_VOLATILE: usize = 16;

/// A module at its place in a process.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Placed {
    pub module: Arc<Module>,
    pub bias: u64,
}

impl Placed {
    pub fn svma(&self, address: u64) -> Svma {
        Svma(address.wrapping_sub(self.bias))
    }

    pub fn address(&self, svma: Svma) -> u64 {
        svma.0.wrapping_add(self.bias)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Site {
    Module(Placed),
    /// Executable memory that belongs to no ELF image, as a JIT compiler makes.
    Generated,
    NotCode,
}

struct Tenant {
    _lease: Lease,
    witness: Witness,
    /// It arrived after we did, so it may well leave again.
    volatile: bool,
}

pub struct AddressSpace {
    process: Arc<Process>,
    catalog: Arc<Catalog>,
    mappings: Vec<Mapping>,
    /// For each mapping: whether it has been looked at, and the module found there.
    owners: Vec<Option<Option<Placed>>>,
    /// The mapping of the last address that was asked for. Most frames are in the same one as their
    /// callee.
    latest: usize,
    /// Sorted, like `mappings`.
    first_mappings: Vec<Mapping>,
    tenants: FxHashMap<Placed, Tenant>,
    next_refresh: Instant,
    /// Code was found in a file that holds no module. Either a JIT compiler maps it, or it was
    /// being replaced.
    is_doubtful: bool,
    next_retry: Instant,
    retry_delay: Duration,
}

impl AddressSpace {
    pub fn new(process: Arc<Process>, catalog: Arc<Catalog>) -> AddressSpace {
        let mappings = process.mappings().unwrap_or_default();
        AddressSpace {
            process,
            catalog,
            owners: vec![None; mappings.len()],
            first_mappings: mappings
                .iter()
                .filter(|mapping| mapping.file.is_some())
                .cloned()
                .collect(),
            mappings,
            latest: 0,
            tenants: FxHashMap::default(),
            next_refresh: Instant::now(),
            is_doubtful: false,
            next_retry: Instant::now(),
            retry_delay: Duration::ZERO,
        }
    }

    pub fn process(&self) -> &Arc<Process> {
        &self.process
    }

    pub fn mapping(&self, address: u64) -> Option<&Mapping> {
        maps::position(&self.mappings, address).map(|index| &self.mappings[index])
    }

    pub fn site(&mut self, address: u64) -> Site {
        let latest = self
            .mappings
            .get(self.latest)
            .filter(|mapping| mapping.range.contains(&address))
            .map(|_| self.latest);
        match latest
            .or_else(|| maps::position(&self.mappings, address))
            .filter(|&index| self.mappings[index].executable)
        {
            Some(index) => {
                self.latest = index;
                let owner = self.owner(index);
                self.is_doubtful |= owner.is_none()
                    && self.mappings[index].file.is_some()
                    && self.process.can_run();
                owner.map_or(Site::Generated, Site::Module)
            }
            None => Site::NotCode,
        }
    }

    /// The module that has code or a global variable at `address`.
    pub fn module_at(&mut self, address: u64) -> Option<Placed> {
        let placed = self.owner(maps::position(&self.mappings, address)?)?;
        let mut loads = placed
            .module
            .elf
            .segments
            .iter()
            .filter(|segment| segment.is_load());
        loads
            .any(|segment| segment.addresses().contains(&placed.svma(address).0))
            .then_some(placed)
    }

    /// The modules that have code, in the order of their addresses.
    pub fn modules(&mut self) -> Vec<Placed> {
        let has_code =
            |&index: &usize| self.mappings[index].executable && self.mappings[index].file.is_some();
        let indexes: Vec<usize> = (0..self.mappings.len()).filter(has_code).collect();
        let mut modules: Vec<Placed> = indexes
            .into_iter()
            .filter_map(|index| self.owner(index))
            .collect();
        modules.dedup();
        modules
    }

    fn owner(&mut self, index: usize) -> Option<Placed> {
        if self.owners[index].is_none() {
            self.owners[index] = Some(self.place(index));
        }
        self.owners[index].clone().flatten()
    }

    fn place(&mut self, index: usize) -> Option<Placed> {
        let loaded = locate::find(&self.process, &self.mappings, index)?;
        let lease = self.catalog.lease(&loaded, &self.process)?;
        (self.next_retry, self.retry_delay) = (Instant::now(), Duration::ZERO);
        let placed = Placed {
            module: Arc::clone(lease.module()),
            bias: loaded.bias,
        };
        let at_first = maps::position(&self.first_mappings, loaded.header.range.start);
        let volatile = loaded.header.file.is_some()
            && at_first.is_none_or(|index| self.first_mappings[index] != *loaded.header);
        self.tenants.insert(
            placed.clone(),
            Tenant {
                _lease: lease,
                witness: loaded.witness,
                volatile,
            },
        );
        Some(placed)
    }

    /// Where the witnesses of libraries that come and go are. Copied with a stack, they date from
    /// the same instant.
    pub fn volatile_witnesses(&self) -> impl Iterator<Item = Range<u64>> {
        self.tenants
            .values()
            .filter(|tenant| tenant.volatile)
            .take(MAX_VOLATILE)
            .map(|tenant| range_of(&tenant.witness))
    }

    /// Whether these modules were really in their places. `copied` gives bytes that were copied
    /// with the stack.
    ///
    /// A module that has left, by `dlclose` or `exec`, is forgotten, and the mappings are read
    /// again.
    pub fn confirm<'a>(
        &mut self,
        modules: &[Placed],
        copied: impl Fn(Range<u64>) -> Option<&'a [u8]>,
    ) -> bool {
        if self.takes_second_look() {
            return false;
        }
        // Of a library that we have only just met, nothing was copied. It may be newer than the
        // stack.
        let is_of = |witness: &Range<u64>, placed| {
            self.tenants
                .get(placed)
                .is_some_and(|tenant| range_of(&tenant.witness) == *witness)
        };
        if self.volatile_witnesses().any(|witness| {
            modules.iter().any(|placed| is_of(&witness, placed)) && copied(witness).is_none()
        }) {
            return false;
        }
        self.are_there(modules, copied)
    }

    /// Reads the mappings again if a walk has met doubtful code, less and less often. Returns
    /// whether it did.
    pub fn takes_second_look(&mut self) -> bool {
        let is_due = std::mem::take(&mut self.is_doubtful) && Instant::now() >= self.next_retry;
        if is_due {
            self.refresh();
            self.next_retry = Instant::now() + self.retry_delay;
            self.retry_delay =
                (2 * self.retry_delay + Duration::from_micros(50)).min(MAX_RETRY_DELAY);
        }
        is_due
    }

    /// Whether a module is in its place at this moment.
    pub fn is_loaded(&mut self, placed: &Placed) -> bool {
        self.are_there(std::slice::from_ref(placed), |_| None)
    }

    fn are_there<'a>(
        &mut self,
        modules: &[Placed],
        copied: impl Fn(Range<u64>) -> Option<&'a [u8]>,
    ) -> bool {
        let witness = |placed| self.tenants.get(placed).map(|tenant| &tenant.witness);
        let unread: Vec<Range<u64>> = modules
            .iter()
            .filter_map(witness)
            .map(range_of)
            .filter(|range| copied(range.clone()).is_none())
            .collect();
        let mut now = vec![
            0;
            unread
                .iter()
                .map(|range| (range.end - range.start) as usize)
                .sum()
        ];
        let length = self.process.read_all(&unread, &mut now);
        let mut now = &now[..length];
        let mut is_there = |witness: &Witness| match copied(range_of(witness)) {
            Some(then) => then == witness.bytes,
            None => now.split_off(..witness.bytes.len()) == Some(&witness.bytes),
        };
        let Some(gone) = modules
            .iter()
            .find(|placed| !witness(placed).is_some_and(&mut is_there))
        else {
            return true;
        };
        self.owners
            .iter_mut()
            .filter(|owner| owner.iter().flatten().any(|placed| placed == gone))
            .for_each(|owner| *owner = None);
        // Should it come back to the same place, it is no longer one of the settled ones.
        self.first_mappings
            .retain(|mapping| mapping.path != gone.module.path);
        self.refresh();
        false
    }

    /// Reads the mappings again, unless that was done very recently. Returns whether `address` has
    /// a new mapping.
    pub fn has_changed_at(&mut self, address: u64) -> bool {
        if Instant::now() < self.next_refresh {
            return false;
        }
        let before = self.mapping(address).cloned();
        self.refresh();
        self.mapping(address) != before.as_ref()
    }

    fn refresh(&mut self) {
        let (start, cpu_before) = (Instant::now(), crate::sys::clock::own_thread());
        let Ok(mappings) = self.process.mappings() else {
            return;
        };
        let kept = |new: &Mapping| {
            let index = maps::position(&self.mappings, new.range.start)
                .filter(|&old| self.mappings[old] == *new)?;
            // A file that was half loaded when we first looked gets another chance.
            self.owners[index]
                .clone()
                .filter(|owner| owner.is_some() || new.file.is_none())
        };
        self.owners = mappings.iter().map(kept).collect();
        self.mappings = mappings;
        let present: FxHashSet<&Placed> = self.owners.iter().flatten().flatten().collect();
        self.tenants.retain(|placed, _| present.contains(placed));
        self.next_refresh = start + (crate::sys::clock::own_thread() - cpu_before) * REFRESH_SHARE;
    }
}

fn range_of(witness: &Witness) -> Range<u64> {
    witness.address..witness.address.saturating_add(witness.bytes.len() as u64)
}
