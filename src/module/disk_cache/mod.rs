//! Keeps on disk what has been expanded of a large file's compressed DWARF, for later runs.
//!
//! A compressed section can only be expanded from its start, which takes seconds in a large program.
//! The next dump of a process usually needs the same few parts of it.
//!
//! The cache never fails a run. Whatever is wrong with it, the part is simply expanded again.

mod folder;
pub mod parts;

use super::Module;
use crate::elf::{Elf, Stamp};
use crate::text;
use bytes::Bytes;
use folder::Folder;
use log::debug;
use parts::Parts;
use std::fs::File;
use std::io;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

/// A build id can be of any length, and a file's name cannot.
const MAX_ID_BYTES: usize = 32;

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

/// The cache's file for one file with DWARF.
struct Entry {
    folder: Arc<Folder>,
    path: PathBuf,
    file: File,
    /// Those that it had when it was opened.
    parts: Parts,
    is_removed: AtomicBool,
}

impl Entry {
    /// Anyone can forge a build id, so the name also has what only the kernel can give to a file.
    fn open(folder: &Arc<Folder>, elf: &Elf, stamp: Stamp) -> io::Result<Entry> {
        let id = elf.build_id().unwrap_or_default();
        let id = text::hex(&id[..id.len().min(MAX_ID_BYTES)]);
        let (path, file) = folder.open_file(&format!("{id}-{stamp}"))?;

        let (parts, is_whole) = Parts::list(elf.map_alongside(&file)?);
        debug!("{} has {} parts", text::from_path(&path), parts.count());
        let entry = Entry {
            folder: Arc::clone(folder),
            path,
            file,
            parts,
            is_removed: AtomicBool::new(false),
        };
        if !is_whole {
            entry.remove("its last part is cut short");
        }
        Ok(entry)
    }

    fn get(&self, name: &str) -> Option<Bytes> {
        let part = self.parts.get(name)?;
        if part.is_none() {
            self.remove("a part fails its checksum");
        }
        part
    }

    fn add(&self, name: &str, part: &[u8]) {
        if self.is_removed.load(Ordering::Relaxed) || !self.folder.take_room(part.len()) {
            return;
        }
        if let Err(error) = parts::append(&self.file, name, part) {
            self.remove(&error.to_string());
        }
    }

    /// Makes the next run begin the file anew. Others may have it mapped, so it is not truncated.
    fn remove(&self, why: &str) {
        if !self.is_removed.swap(true, Ordering::Relaxed) {
            folder::remove(&self.path, why);
        }
    }
}
