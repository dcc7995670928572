//! The cache's file for one file with DWARF, which other runs may be using too.

use super::folder::{self, Folder};
use super::parts::{self, Parts};
use crate::elf::{Elf, Stamp};
use crate::text;
use bytes::Bytes;
use log::debug;
use std::fs::File;
use std::io;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

/// A build id can be of any length, and a file's name cannot.
const MAX_ID_BYTES: usize = 32;

pub struct Entry {
    folder: Arc<Folder>,
    path: PathBuf,
    file: File,
    /// Those that it had when it was opened.
    parts: Parts,
    /// Its length as far as we know. `None` once we have stopped adding to it.
    length: Mutex<Option<u64>>,
}

impl Entry {
    /// Anyone can forge a build id, so the name has the file's stamp too.
    pub fn open(folder: &Arc<Folder>, elf: &Elf, stamp: Stamp) -> io::Result<Entry> {
        let id = elf.build_id().unwrap_or_default();
        let id = text::hex(&id[..id.len().min(MAX_ID_BYTES)]);
        let (path, file) = folder.open_file(&format!("{id}-{stamp}"))?;

        let bytes = elf.map_alongside(&file)?;
        let length = bytes.len() as u64;
        let (parts, is_whole) = Parts::list(bytes);
        debug!("{} has {} parts", text::from_path(&path), parts.count());

        let entry = Entry {
            folder: Arc::clone(folder),
            path,
            file,
            parts,
            length: Mutex::new(Some(length)),
        };
        // The last part may also be one that another run is still writing.
        if !is_whole && entry.exclusively(length, || ()).is_some() {
            entry.remove("its last part is cut short");
        }
        Ok(entry)
    }

    pub fn get(&self, name: &str) -> Option<Bytes> {
        let part = self.parts.get(name)?;
        if part.is_none() {
            self.remove("a part fails its checksum");
        }
        part
    }

    /// Of several runs that lack the same parts, only the first to add one goes on adding.
    pub fn add(&self, name: &str, part: &[u8]) {
        let mut known_length = crate::lock(&self.length);
        let Some(length) = *known_length else {
            return;
        };
        let added = parts::stored_size(name, part);
        if let Err(why) = self.folder.take_room(length, added) {
            return debug!("not adding {name} to the cache: {why}");
        }

        *known_length = None;
        match self.exclusively(length, || parts::append(&self.file, name, part)) {
            Some(Ok(())) => *known_length = Some(length + added),
            Some(Err(error)) => folder::remove(&self.path, &error.to_string()),
            None => debug!("another run is adding to {}", text::from_path(&self.path)),
        }
    }

    /// Does `work` unless another run is writing to the file, or has changed its length. It never waits.
    fn exclusively<T>(&self, length: u64, work: impl FnOnce() -> T) -> Option<T> {
        self.file.try_lock().ok()?;
        let is_unchanged = self.file.metadata().is_ok_and(|it| it.len() == length);
        let result = is_unchanged.then(work);

        if let Err(error) = self.file.unlock() {
            debug!("cannot unlock {}: {error}", text::from_path(&self.path));
        }
        result
    }

    /// Makes the next run begin the file anew. Others may have it mapped, so it is not truncated.
    fn remove(&self, why: &str) {
        *crate::lock(&self.length) = None;
        folder::remove(&self.path, why);
    }
}
