//! The directory that keeps the last few recordings, so that a run can be exported after the fact.

use super::Writer;
use crate::sys::Tid;
use crate::{Error, Result, text};
use std::fs::{self, DirBuilder, File};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

const KEPT: usize = 5;
/// For one recording, and for all the finished ones together.
const MAX_SIZE: u64 = 256 << 20;

fn directory() -> Result<PathBuf> {
    let given = std::env::var_os("XDG_STATE_HOME")
        .map(PathBuf::from)
        .filter(|path| path.is_absolute());
    let state = given.or_else(|| Some(std::env::home_dir()?.join(".local/state")));
    Ok(state
        .ok_or(Error::Other(
            "neither XDG_STATE_HOME nor HOME is set".into(),
        ))?
        .join("rtop"))
}

/// Newest first. Only names that we give are listed, so nothing else is ever removed.
fn recordings(directory: &Path) -> Vec<PathBuf> {
    let is_ours = |name: &str| {
        name.strip_suffix(".rtop").is_some_and(|stem| {
            stem.len() > 14
                && stem
                    .bytes()
                    .all(|byte| byte.is_ascii_digit() || byte == b'-')
        })
    };
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    let mut paths: Vec<PathBuf> = entries
        .filter(|entry| entry.file_name().to_str().is_some_and(is_ours))
        .map(|entry| entry.path())
        .collect();
    paths.sort_by(|a, b| b.cmp(a));
    paths
}

/// Makes room, and returns the path for a new recording.
fn new_path(pid: Tid) -> Result<PathBuf> {
    let directory = directory()?;
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(&directory)
        .map_err(Error::io(format!(
            "cannot create {}",
            text::from_path(&directory)
        )))?;
    let mut size = 0;
    for (index, path) in recordings(&directory).iter().enumerate() {
        let Ok(metadata) = path.symlink_metadata() else {
            continue;
        };
        size += metadata.len();
        let is_in_use = || {
            metadata.is_file() && File::open(path).is_ok_and(|file| file.try_lock_shared().is_err())
        };
        if (index + 1 >= KEPT || size > MAX_SIZE) && !is_in_use() {
            let _ = fs::remove_file(path);
        }
    }
    let now = SystemTime::UNIX_EPOCH
        .elapsed()
        .unwrap_or_default()
        .as_millis();
    Ok(directory.join(format!("{now:013}-{pid}-{}.rtop", std::process::id())))
}

pub fn create(pid: Tid) -> Result<Writer> {
    Writer::create(&new_path(pid)?, MAX_SIZE)
}

/// Notes that the latest recording was saved elsewhere.
pub fn link(saved: &Path, pid: Tid) {
    if let (Some(saved), Ok(path)) = (
        saved.canonicalize().ok().filter(|saved| saved.is_file()),
        new_path(pid),
    ) {
        let _ = std::os::unix::fs::symlink(saved, path);
    }
}

pub fn latest() -> Result<PathBuf> {
    let directory = directory()?;
    let none = || {
        Error::Other(format!(
            "there is no recording in {}; make one with rtop --attach PID",
            text::from_path(&directory)
        ))
    };
    let latest = recordings(&directory).into_iter().next().ok_or_else(none)?;
    Ok(fs::read_link(&latest).unwrap_or(latest))
}
