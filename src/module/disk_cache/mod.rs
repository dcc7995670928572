//! Keeps on disk what has been expanded of a large file's compressed DWARF, for later runs.
//!
//! A compressed section can only be expanded from its start, which takes seconds in a large program.
//! The next dump of a process usually needs the same few parts of it.
//!
//! The cache never fails a run. Whatever is wrong with it, the part is simply expanded again.

mod entry;
mod folder;
pub mod parts;

use super::Module;
use crate::elf::Elf;
use bytes::Bytes;
use entry::Entry;
use folder::Folder;
use log::debug;
use std::sync::{Arc, OnceLock};

/// The cache of one run. Nothing on disk is touched until a file needs it.
#[derive(Default)]
pub struct DiskCache(OnceLock<Option<Arc<Folder>>>);

impl DiskCache {
    fn folder(&self) -> Option<&Arc<Folder>> {
        let open = || {
            let opened = Folder::open().map(Arc::new);
            opened
                .inspect_err(|error| debug!("not using the cache: {error}"))
                .ok()
        };
        self.0.get_or_init(open).as_ref()
    }
}

impl Module {
    /// What is kept of one of the files that have this module's DWARF.
    pub fn expansions_of(&self, elf: &Elf) -> Expansions {
        let open = || {
            let stamp = elf.stamp?;
            let folder = self.search.disk_cache.as_ref()?.folder()?;
            Entry::open(folder, elf, stamp)
                .inspect_err(|error| debug!("not using the cache for {}: {error}", self.name))
                .ok()
        };
        Expansions(open().map(Arc::new))
    }
}

/// The expanded parts of one file. The default keeps none.
#[derive(Clone, Default)]
pub struct Expansions(Option<Arc<Entry>>);

impl Expansions {
    pub fn are_kept(&self) -> bool {
        self.0.is_some()
    }

    /// The part that an earlier run has kept under `name`, or else the result of `expand`.
    pub fn get_or<E>(
        &self,
        name: &str,
        expand: impl FnOnce() -> Result<Bytes, E>,
    ) -> Result<Bytes, E> {
        let Some(entry) = &self.0 else {
            return expand();
        };
        if let Some(kept) = entry.get(name) {
            return Ok(kept);
        }

        let expanded = expand()?;
        entry.add(name, &expanded);
        Ok(expanded)
    }
}
