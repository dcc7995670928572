//! What is at an address in a process, kept right while libraries come and go.

use super::catalog::Lease;
use super::locate::{self, Fingerprint};
use super::second_mapping::SecondMapping;
use super::{Catalog, Placed, Site};
use crate::sys::clock;
use crate::target::Process;
use crate::target::maps::{self, Mapping};
use rustc_hash::{FxHashMap, FxHashSet};
use std::cell::LazyCell;
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// Reading the mappings may take one part in this many of our time.
const REFRESH_SHARE: u32 = 10;
/// The wait before unexplained code is looked at again doubles and grows by the first of these each
/// time, up to the second.
const RETRY_DELAY_STEP: Duration = Duration::from_micros(50);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(5);
/// The most fingerprints that are copied along with each stack.
const MAX_VOLATILE: usize = 16;

/// The module that a mapping belongs to.
#[derive(Clone)]
enum Owner {
    NotLookedUp,
    NoModule,
    Module(Placed),
}

impl Owner {
    fn placed(&self) -> Option<&Placed> {
        match self {
            Owner::Module(placed) => Some(placed),
            Owner::NotLookedUp | Owner::NoModule => None,
        }
    }
}

/// What is kept of a module for as long as it is in its place.
struct ModuleState {
    lease: Lease,
    fingerprint: Fingerprint,
    /// It arrived after we did, so it may well leave again.
    is_volatile: bool,
    /// Only some of its code is in this place.
    is_second_mapping: bool,
}

/// Code in a file that holds no module. Either a JIT compiler maps it, or the file was being
/// replaced when we looked. Only the second goes away, so we look again less and less often.
struct UnexplainedCode {
    was_met: bool,
    next_retry: Instant,
    retry_delay: Duration,
}

/// The mappings of one process, and the modules in them, which are loaded on first use.
pub struct AddressSpace {
    process: Arc<Process>,
    catalog: Arc<Catalog>,
    /// Sorted by address.
    mappings: Vec<Mapping>,
    /// Why `mappings` is empty, if they could never be read.
    maps_error: Option<io::Error>,
    /// One for each mapping.
    owners: Vec<Owner>,
    /// The mapping of the last address that was asked for. Most frames are in the same one as their
    /// callee.
    latest: usize,
    /// The mappings of files that were there when we arrived, sorted.
    first_mappings: Vec<Mapping>,
    states: FxHashMap<Placed, ModuleState>,
    next_refresh: Instant,
    unexplained: UnexplainedCode,
}

impl AddressSpace {
    /// If the mappings cannot be read, it has none and keeps the error: see
    /// [`AddressSpace::maps_error`].
    pub fn new(process: Arc<Process>, catalog: Arc<Catalog>) -> AddressSpace {
        let (mappings, maps_error) = match process.mappings() {
            Ok(mappings) => (mappings, None),
            Err(error) => {
                log::debug!("cannot read the mappings of {}: {error}", process.pid());
                (Vec::new(), Some(error))
            }
        };

        let of_files = mappings.iter().filter(|mapping| mapping.file.is_some());
        AddressSpace {
            process,
            catalog,
            owners: vec![Owner::NotLookedUp; mappings.len()],
            first_mappings: of_files.cloned().collect(),
            mappings,
            maps_error,
            latest: 0,
            states: FxHashMap::default(),
            next_refresh: Instant::now(),
            unexplained: UnexplainedCode {
                was_met: false,
                next_retry: Instant::now(),
                retry_delay: Duration::ZERO,
            },
        }
    }

    pub fn process(&self) -> &Arc<Process> {
        &self.process
    }

    /// The latest failure to read the mappings, unless any read has succeeded.
    pub fn maps_error(&self) -> Option<&io::Error> {
        self.maps_error.as_ref()
    }

    pub fn mapping(&self, address: u64) -> Option<&Mapping> {
        maps::position(&self.mappings, address).map(|index| &self.mappings[index])
    }

    pub fn site(&mut self, address: u64) -> Site {
        let index = match self.mappings.get(self.latest) {
            Some(latest) if latest.range.contains(&address) => Some(self.latest),
            _ => maps::position(&self.mappings, address),
        };
        let Some(index) = index.filter(|&index| self.mappings[index].executable) else {
            return Site::NotCode;
        };
        self.latest = index;

        if let Some(placed) = self.owner(index) {
            return Site::Module(placed);
        }
        if self.mappings[index].file.is_some() && self.process.can_run() {
            self.unexplained.was_met = true;
        }
        Site::Generated
    }

    /// The module that has code or a global variable at `address`.
    pub fn module_at(&mut self, address: u64) -> Option<Placed> {
        let placed = self.owner(maps::position(&self.mappings, address)?)?;

        let svma = placed.svma(address);
        let mut segments = placed.module.elf.segments.iter();
        let is_in_segment =
            segments.any(|segment| segment.is_load() && segment.addresses().contains(&svma.0));
        is_in_segment.then_some(placed)
    }

    /// The main program, as opposed to its libraries. If the loader was started with the program as its
    /// argument, the kernel knows only the loader.
    pub fn program(&mut self) -> Option<Placed> {
        let started = self.module_at(self.process.entry()?)?;
        if !started.module.is_loader() {
            return Some(started);
        }

        let is_program = |it: &Placed| it.module.elf.is_program();
        self.modules()
            .into_iter()
            .find(is_program)
            .or(Some(started))
    }

    /// The dynamic loader, which the kernel names in the auxiliary vector unless the loader is what it
    /// has started. A static program has none.
    pub fn loader(&mut self) -> io::Result<Option<Placed>> {
        let process = Arc::clone(&self.process);
        let vector = process.read_thread_file(process.live_thread(), "auxv")?;
        let base = crate::target::auxv::value(&vector, libc::AT_BASE);
        let started = process.entry().and_then(|entry| self.module_at(entry));
        let named = base.and_then(|base| self.module_at(base));
        Ok(named.or(started.filter(|it| it.module.is_loader())))
    }

    /// The modules that have code and come from files, in the order of their addresses.
    pub fn modules(&mut self) -> Vec<Placed> {
        let process = Arc::clone(&self.process);
        let entry = LazyCell::new(|| process.entry());

        let mut modules = Vec::new();
        for index in 0..self.mappings.len() {
            if self.may_be_code_of_file(index, || *entry)
                && let Some(placed) = self.owner(index)
                && !placed.module.name.starts_with('[')
                && self
                    .states
                    .get(&placed)
                    .is_some_and(|it| !it.is_second_mapping)
            {
                modules.push(placed);
            }
        }

        modules.dedup();
        modules
    }

    /// Code that a program has moved to anonymous memory still lies beside the rest of its file, or
    /// else has the entry point.
    fn may_be_code_of_file(&self, index: usize, entry: impl Fn() -> Option<u64>) -> bool {
        let mapping = &self.mappings[index];
        let has_entry = || entry().is_some_and(|entry| mapping.range.contains(&entry));
        let mut neighbours = self.mappings[index.saturating_sub(1)..].iter().take(3);
        // The vDSO lies beside the loader, and a look at it would bring its page into the process.
        let is_kernels = mapping.file.is_none() && mapping.is_special();
        mapping.executable && !is_kernels && (neighbours.any(|it| it.file.is_some()) || has_entry())
    }

    fn owner(&mut self, index: usize) -> Option<Placed> {
        if let Owner::NotLookedUp = self.owners[index] {
            self.owners[index] = self.load(index).map_or(Owner::NoModule, Owner::Module);
        }
        self.owners[index].placed().cloned()
    }

    /// Finds and loads the module that a mapping belongs to.
    fn load(&mut self, index: usize) -> Option<Placed> {
        let mapping = &self.mappings[index];
        let (bias, state) = match locate::find(&self.process, &self.mappings, index) {
            Some(loaded) => {
                let state = ModuleState {
                    lease: self.catalog.lease(&loaded, &self.process)?,
                    is_volatile: self.has_arrived_late(loaded.header),
                    is_second_mapping: false,
                    fingerprint: loaded.fingerprint,
                };
                (loaded.bias, state)
            }
            None => {
                let second = SecondMapping::find(&self.process, mapping, &self.mappings)?;
                let lease = self.catalog.lease(&second.original, &self.process);
                let state = ModuleState {
                    lease: lease.filter(|it| second.agrees_with(&it.module().elf))?,
                    is_volatile: self.has_arrived_late(mapping),
                    is_second_mapping: true,
                    fingerprint: second.fingerprint,
                };
                (second.bias, state)
            }
        };

        // The process is loading libraries, so unexplained code is worth another look soon.
        self.unexplained.next_retry = Instant::now();
        self.unexplained.retry_delay = Duration::ZERO;

        let module = Arc::clone(state.lease.module());
        let placed = Placed { module, bias };
        self.states.insert(placed.clone(), state);
        Some(placed)
    }

    fn has_arrived_late(&self, mapping: &Mapping) -> bool {
        let was_there_at_first = maps::position(&self.first_mappings, mapping.range.start)
            .is_some_and(|index| self.first_mappings[index] == *mapping);
        mapping.file.is_some() && !was_there_at_first
    }

    /// Where the fingerprints of libraries that come and go are. Copied with a stack, they date
    /// from the same instant.
    pub fn volatile_fingerprints(&self) -> impl Iterator<Item = Range<u64>> {
        let volatile = self.states.values().filter(|state| state.is_volatile);
        volatile
            .take(MAX_VOLATILE)
            .map(|state| state.fingerprint.range())
    }

    fn fingerprint(&self, placed: &Placed) -> Option<&Fingerprint> {
        self.states.get(placed).map(|state| &state.fingerprint)
    }

    /// Whether these modules were in their places when a stack was copied. `copied` gives the bytes
    /// that were copied with it.
    ///
    /// A module that has left, by `dlclose` or `exec`, is forgotten, and the mappings are read
    /// again.
    pub fn were_loaded<'a>(
        &mut self,
        modules: &[Placed],
        copied: impl Fn(Range<u64>) -> Option<&'a [u8]>,
    ) -> bool {
        // Of a library that we have only just met, nothing was copied. It may be newer than the
        // stack.
        for range in self.volatile_fingerprints() {
            let mut used = modules.iter().filter_map(|placed| self.fingerprint(placed));
            if used.any(|fingerprint| fingerprint.range() == range) && copied(range).is_none() {
                return false;
            }
        }

        let gone = self.first_missing(modules, copied);
        gone.inspect(|gone| self.forget(gone)).is_none()
    }

    /// Whether a module is in its place at this moment. If not, it is forgotten.
    pub fn is_loaded(&mut self, placed: &Placed) -> bool {
        let gone = self.first_missing(std::slice::from_ref(placed), |_| None);
        gone.inspect(|gone| self.forget(gone)).is_none()
    }

    /// Whether a module has left its place while the process lives on. If so, it is forgotten.
    ///
    /// A process that has exited has unloaded nothing, and its modules could not be found again.
    /// `witness` is an address that can be read until then. It is read last, since the process may
    /// exit at any moment.
    pub fn has_left(&mut self, placed: &Placed, witness: u64) -> bool {
        let missing = self.first_missing(std::slice::from_ref(placed), |_| None);
        let has_left = missing.is_some() && self.process.read_array::<1>(witness).is_some();
        if has_left {
            self.forget(placed);
        }
        has_left
    }

    fn forget(&mut self, gone: &Placed) {
        log::trace!(
            "{} is no longer at its place in {}",
            gone.module.name,
            self.process.pid()
        );

        for owner in &mut self.owners {
            if owner.placed() == Some(gone) {
                *owner = Owner::NotLookedUp;
            }
        }
        // Should it come back to the same place, it must count as volatile.
        self.first_mappings
            .retain(|mapping| mapping.path != gone.module.path);
        self.refresh();
    }

    /// The first module whose fingerprint is not there. Those that were not `copied` are read now,
    /// all with one system call.
    fn first_missing<'a, 'm>(
        &self,
        modules: &'m [Placed],
        copied: impl Fn(Range<u64>) -> Option<&'a [u8]>,
    ) -> Option<&'m Placed> {
        let unread: Vec<Range<u64>> = modules
            .iter()
            .filter_map(|placed| self.fingerprint(placed))
            .map(Fingerprint::range)
            .filter(|range| copied(range.clone()).is_none())
            .collect();
        let size: u64 = unread.iter().map(|range| range.end - range.start).sum();
        let mut buffer = vec![0; size as usize];
        let length = self.process.read_all(&unread, &mut buffer);

        let mut read_now = &buffer[..length];
        for placed in modules {
            let Some(fingerprint) = self.fingerprint(placed) else {
                return Some(placed);
            };
            let found = match copied(fingerprint.range()) {
                Some(bytes) => Some(bytes),
                None => read_now.split_off(..fingerprint.bytes.len()),
            };
            if found != Some(&fingerprint.bytes) {
                return Some(placed);
            }
        }
        None
    }

    /// Reads the mappings again if a walk has met code in a file that holds no module, and another
    /// look is due. Returns whether it did.
    pub fn refresh_for_unexplained_code(&mut self) -> bool {
        let was_met = std::mem::take(&mut self.unexplained.was_met);
        if !was_met || Instant::now() < self.unexplained.next_retry {
            return false;
        }

        self.refresh();
        let delay = self.unexplained.retry_delay;
        self.unexplained.next_retry = Instant::now() + delay;
        self.unexplained.retry_delay = (2 * delay + RETRY_DELAY_STEP).min(MAX_RETRY_DELAY);
        true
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

    /// Reads the mappings again. If they cannot be read, the old ones stay: they serve for the last samples of a
    /// process that has exited.
    pub fn refresh(&mut self) {
        let start = Instant::now();
        let cpu_before = clock::own_thread();
        let mappings = match self.process.mappings() {
            Ok(mappings) => mappings,
            Err(error) => {
                log::trace!(
                    "cannot read the mappings of {} again: {error}",
                    self.process.pid()
                );
                if self.maps_error.is_some() {
                    self.maps_error = Some(error);
                }
                return;
            }
        };

        // The list ends early if the process has exited as it was read.
        if self.maps_error.is_none() && !self.process.find_live_thread() {
            return;
        }

        self.owners = mappings.iter().map(|new| self.known_owner(new)).collect();
        self.mappings = mappings;
        self.maps_error = None;

        let present: FxHashSet<&Placed> = self.owners.iter().filter_map(Owner::placed).collect();
        self.states.retain(|placed, _| present.contains(placed));

        self.next_refresh = start + (clock::own_thread() - cpu_before) * REFRESH_SHARE;
    }

    /// What is still known of a mapping that has just been read again.
    fn known_owner(&self, new: &Mapping) -> Owner {
        let index = maps::position(&self.mappings, new.range.start);
        let Some(index) = index.filter(|&index| self.mappings[index] == *new) else {
            return Owner::NotLookedUp;
        };

        match &self.owners[index] {
            // A file that was half loaded when we first looked gets another chance.
            Owner::NoModule if new.file.is_some() => Owner::NotLookedUp,
            owner => owner.clone(),
        }
    }
}
