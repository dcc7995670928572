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
/// The most that one run adds.
const MAX_ADDED: u64 = 256 << 20;
/// The target may need the disk too, so this much of it is always left free.
const LEFT_FREE: u64 = 2 << 30;
/// Only files with this extension are ever removed. Another format has to get another one.
const EXTENSION: &str = "parts";
const WRITABLE_BY_OTHERS: u32 = 0o022;

pub struct Folder {
    path: PathBuf,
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

        trim(&path, MAX_KEPT)?;
        let room = room_in(&directory);
        debug!("the cache may grow by {}", text::size(room as f64));
        Ok(Folder {
            path,
            room: room.into(),
        })
    }

    /// Opens a file for reading and appending, and marks it as used. It is created if there is room.
    pub fn open_file(&self, name: &str) -> io::Result<(PathBuf, File)> {
        let path = self.path.join(name).with_extension(EXTENSION);
        let file = File::options()
            .read(true)
            .append(true)
            .create(self.room.load(Ordering::Relaxed) > 0)
            .mode(0o600)
            .open(&path)?;
        file.set_modified(SystemTime::now())?;
        Ok((path, file))
    }

    /// Returns whether so many bytes may be added.
    pub fn take_room(&self, bytes: usize) -> bool {
        let take = |room: u64| room.checked_sub(bytes as u64);
        let order = Ordering::Relaxed;
        self.room.fetch_update(order, order, take).is_ok()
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

/// Files in memory count against our cgroup, which may be the target's too. A write beyond the limit
/// on a file's size would end us.
fn room_in(directory: &File) -> u64 {
    if sys::fs::is_in_memory(directory) || sys::own::has_file_size_limit() {
        return 0;
    }
    let free = sys::fs::free_space(directory).unwrap_or(0);
    free.saturating_sub(LEFT_FREE).min(MAX_ADDED)
}

fn trim(folder: &Path, most_bytes: u64) -> io::Result<()> {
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
        total += size;
        if total > most_bytes {
            remove(&path, "the cache is full");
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
