//! The directory that keeps the last few recordings, so that a run can be exported after the fact.

use super::Writer;
use crate::sys::Tid;
use crate::{Error, Result, text};
use std::fs::{self, DirBuilder, File};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

/// How many recordings are kept, including the new one.
const KEPT: usize = 5;
/// The limit for one recording, and also for all the finished ones together.
const MAX_SIZE: u64 = 256 << 20;
/// A name begins with the time in milliseconds, padded to this width so that names sort by it.
const TIME_DIGITS: usize = 13;

/// Starts a new recording in the store.
pub fn create(pid: Tid) -> Result<Writer> {
    Writer::create(&new_path(pid)?, MAX_SIZE)
}

/// Notes that the latest recording was saved elsewhere. The run goes on if that fails.
pub fn link(saved: &Path, pid: Tid) {
    if let Err(error) = try_link(saved, pid) {
        log::debug!(
            "{} is not noted as the latest recording: {error}",
            text::from_path(saved)
        );
    }
}

fn try_link(saved: &Path, pid: Tid) -> Result<()> {
    let link = new_path(pid)?;
    let saved = saved
        .canonicalize()
        .map_err(Error::io("cannot resolve its path"))?;
    if !saved.is_file() {
        return Err(Error::Other("it is not a regular file".into()));
    }
    std::os::unix::fs::symlink(saved, link).map_err(Error::io("cannot link to it"))
}

/// The path of the latest recording, wherever it was saved.
pub fn latest() -> Result<PathBuf> {
    let directory = directory()?;
    let Some(latest) = recordings(&directory).into_iter().next() else {
        return Err(Error::Other(format!(
            "there is no recording in {}; make one with rtop --attach PID",
            text::from_path(&directory)
        )));
    };
    Ok(fs::read_link(&latest).unwrap_or(latest))
}

/// The directory that rtop keeps its files in.
pub fn directory() -> Result<PathBuf> {
    if let Some(state) = std::env::var_os("XDG_STATE_HOME").map(PathBuf::from)
        && state.is_absolute()
    {
        return Ok(state.join("rtop"));
    }

    match std::env::home_dir() {
        Some(home) => Ok(home.join(".local/state/rtop")),
        None => Err(Error::Other(
            "neither XDG_STATE_HOME nor HOME is set".into(),
        )),
    }
}

/// Makes room, and returns the path for a new recording.
pub fn new_path(pid: Tid) -> Result<PathBuf> {
    let directory = directory()?;
    let failed = Error::io(format!("cannot create {}", text::from_path(&directory)));
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(&directory)
        .map_err(failed)?;
    remove_old(&directory);

    let now = SystemTime::UNIX_EPOCH
        .elapsed()
        .unwrap_or_default()
        .as_millis();
    let own_pid = std::process::id();
    Ok(directory.join(format!("{now:0TIME_DIGITS$}-{pid}-{own_pid}.rtop")))
}

/// Whether [`new_path`] could have given this name.
fn is_ours(name: &str) -> bool {
    let Some(stem) = name.strip_suffix(".rtop") else {
        return false;
    };
    stem.len() > TIME_DIGITS + 1
        && stem
            .bytes()
            .all(|byte| byte.is_ascii_digit() || byte == b'-')
}

/// The newest comes first. Only names that we give are listed, so nothing else is ever removed.
fn recordings(directory: &Path) -> Vec<PathBuf> {
    let entries = match fs::read_dir(directory) {
        Ok(entries) => entries,
        Err(error) => {
            log::debug!("cannot list {}: {error}", text::from_path(directory));
            return Vec::new();
        }
    };

    let mut paths: Vec<PathBuf> = entries
        .flatten()
        .filter(|entry| entry.file_name().to_str().is_some_and(is_ours))
        .map(|entry| entry.path())
        .collect();
    paths.sort();
    paths.reverse();
    paths
}

fn remove_old(directory: &Path) {
    let mut size = 0;
    for (index, path) in recordings(directory).iter().enumerate() {
        // Another run may have just removed it.
        let Ok(metadata) = path.symlink_metadata() else {
            continue;
        };
        size += metadata.len();

        let has_room = index + 1 < KEPT && size <= MAX_SIZE;
        if has_room || (metadata.is_file() && is_being_written(path)) {
            continue;
        }
        if let Err(error) = fs::remove_file(path) {
            log::debug!("cannot remove {}: {error}", text::from_path(path));
        }
    }
}

/// A [`Writer`] keeps its file locked.
fn is_being_written(path: &Path) -> bool {
    File::open(path).is_ok_and(|file| file.try_lock_shared().is_err())
}
