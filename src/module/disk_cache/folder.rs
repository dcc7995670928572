//! The cache's directory: whether it can be trusted, and how much may be written to it.

use crate::{sys, text};
use log::debug;
use std::cmp::Reverse;
use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::SystemTime;

/// A run first removes the files that were used longest ago, until the rest take no more than this.
const MAX_KEPT: u64 = 512 << 20;
/// The most that one run adds, and that one file holds.
const MAX_ADDED: u64 = 256 << 20;
/// The target may need the disk too, so this much of it is always left free.
const LEFT_FREE: u64 = 2 << 30;
/// Only files with this extension are ever removed. Another format has to get another one.
const EXTENSION: &str = "parts";
const WRITABLE_BY_OTHERS: u32 = 0o022;

pub struct Folder {
    path: PathBuf,
    directory: File,
    /// How many bytes this run may still add.
    room: AtomicU64,
}

impl Folder {
    pub fn open() -> io::Result<Folder> {
        let caches = sys::own::cache_directory();
        if caches.is_relative() {
            return Err(io::Error::other("there is no home directory"));
        }
        let path = caches.join("rstack");

        check_owners(&path)?;
        (DirBuilder::new().recursive(true).mode(0o700)).create(&path)?;
        // Someone else may have been quicker to make it.
        check_owners(&path)?;
        let directory = File::open(&path)?;
        if directory.metadata()?.mode() & WRITABLE_BY_OTHERS != 0 {
            return Err(distrust(&path, "others may write to it"));
        }

        trim(&path)?;
        Ok(Folder {
            path,
            directory,
            room: MAX_ADDED.into(),
        })
    }

    /// Opens a file for reading and appending, and marks it as used. It is created if there is room.
    pub fn open_file(&self, name: &str) -> io::Result<(PathBuf, File)> {
        let path = self.path.join(name).with_extension(EXTENSION);
        let room = self.take_room(0, 0);
        let opened = File::options()
            .read(true)
            .append(true)
            .create(room.is_ok())
            .mode(0o600)
            .open(&path);
        let file = opened.map_err(|error| room.err().map_or(error, io::Error::other))?;
        file.set_modified(SystemTime::now())?;
        Ok((path, file))
    }

    /// Allows so many bytes to be added to a file of this length, or says why not.
    pub fn take_room(&self, length: u64, added: u64) -> Result<(), &'static str> {
        // Such files count against our cgroup, which may be the target's too.
        if sys::fs::is_in_memory(&self.directory) {
            return Err("its directory is in memory");
        }
        // A write beyond that would end us.
        if sys::own::has_file_size_limit() {
            return Err("the size of files is limited");
        }
        if sys::fs::free_space(&self.directory).unwrap_or(0) < LEFT_FREE + added {
            return Err("the disk has too little space");
        }
        if length + added > MAX_ADDED {
            return Err("the file would be too large");
        }

        let order = Ordering::Relaxed;
        let taken = (self.room).fetch_update(order, order, |room| room.checked_sub(added));
        taken
            .map(drop)
            .or(Err("this run has added all that it may"))
    }
}

/// Under `sudo`, the home directory can be another user's, who could then forge our names.
fn check_owners(path: &Path) -> io::Result<()> {
    for step in path.ancestors() {
        let link_and_target = [step.symlink_metadata(), step.metadata()];
        let mut owners = link_and_target.iter().flatten().map(MetadataExt::uid);
        if owners.any(|owner| owner != 0 && owner != sys::own::uid()) {
            return Err(distrust(step, "it is another user's"));
        }
    }
    Ok(())
}

fn distrust(path: &Path, why: &str) -> io::Error {
    io::Error::other(format!("{}: {why}", text::from_path(path)))
}

fn trim(folder: &Path) -> io::Result<()> {
    let mut files = Vec::new();
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        // Another run may have removed it meanwhile.
        if path.extension() == Some(EXTENSION.as_ref())
            && let Ok(metadata) = path.metadata()
        {
            files.push((Reverse(metadata.modified()?), metadata.len(), path));
        }
    }
    files.sort();

    let mut total = 0;
    for (_, size, path) in files {
        if total + size > MAX_KEPT {
            remove(&path, "the cache is full");
        } else {
            total += size;
        }
    }
    Ok(())
}

pub fn remove(path: &Path, why: &str) {
    debug!("removing {}: {why}", text::from_path(path));
    if let Err(error) = fs::remove_file(path) {
        debug!("cannot remove it: {error}");
    }
}
