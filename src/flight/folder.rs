//! The directory of incidents. Each is two files, which appear whole and only their owner can read.

use super::incident::Incident;
use crate::text;
use regex::Regex;
use std::fs::{self, DirBuilder};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::time::Duration;
use tempfile::NamedTempFile;

const PARTIAL_PREFIX: &str = ".rtop-partial-";
/// A partial file of this age was left by an rtop that was killed.
const ABANDONED_AFTER: Duration = Duration::from_secs(600);

/// The names that we give, such as `20270131T140509.120Z-stall.rtop`. No other file is ever removed.
static OUR_NAME: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"^[0-9]{8}T[0-9]{6}\.[0-9]{3}Z-[a-z]+\.rtop$").expect("the pattern is valid")
});

/// The oldest incidents are removed to keep within these.
#[derive(Clone, Copy)]
pub struct Limits {
    pub count: usize,
    pub bytes: u64,
}

pub struct Folder {
    path: PathBuf,
    limits: Limits,
}

impl Folder {
    pub fn new(path: PathBuf, limits: Limits) -> Folder {
        Folder { path, limits }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Makes the directory if there is none, and checks that we can write to it.
    pub fn prepare(&self) -> io::Result<()> {
        let mut builder = DirBuilder::new();
        builder.recursive(true).mode(0o700).create(&self.path)?;
        partial_file(&self.path, &[]).map(drop)
    }

    /// Writes both files or neither, and returns the path of the report. Nothing is removed unless that
    /// has succeeded.
    pub(super) fn add(&self, code: &str, unix_ms: u64, incident: &Incident) -> io::Result<PathBuf> {
        let bytes = incident.recording.len() + incident.report.len();
        if bytes as u64 > self.limits.bytes {
            let size = text::size(bytes as f64);
            return Err(io::Error::other(format!(
                "it has {size}, over --max-incident-bytes"
            )));
        }

        self.prepare()?;
        let recording = partial_file(&self.path, &incident.recording)?;
        let report = partial_file(&self.path, &incident.report)?;

        let recording_path = self.persist_under_free_name(recording, code, unix_ms)?;
        let report_path = recording_path.with_extension("txt");
        if let Err(failure) = report.persist(&report_path) {
            remove(&recording_path);
            return Err(failure.error);
        }
        self.remove_old(&recording_path);
        Ok(report_path)
    }

    /// Another rtop may share the directory.
    fn persist_under_free_name(
        &self,
        mut file: NamedTempFile,
        code: &str,
        mut unix_ms: u64,
    ) -> io::Result<PathBuf> {
        loop {
            let seconds = text::utc(unix_ms).replace(['-', ':', 'Z'], "");
            let name = format!("{seconds}.{:03}Z-{code}.rtop", unix_ms % 1000);
            let path = self.path.join(name);

            match file.persist_noclobber(&path) {
                Ok(_) => return Ok(path),
                Err(failure) if failure.error.kind() == io::ErrorKind::AlreadyExists => {
                    file = failure.file;
                    unix_ms += 1;
                }
                Err(failure) => return Err(failure.error),
            }
        }
    }

    /// The one that is `new` stays even if the system's clock has been set back.
    fn remove_old(&self, new: &Path) {
        let mut recordings = Vec::new();
        for entry in fs::read_dir(&self.path).into_iter().flatten().flatten() {
            let name = entry.file_name();
            let name = name.to_str().unwrap_or_default();
            let age = || entry.metadata().ok()?.modified().ok()?.elapsed().ok();

            if OUR_NAME.is_match(name) {
                recordings.push(entry.path());
            } else if name.starts_with(PARTIAL_PREFIX) && age() > Some(ABANDONED_AFTER) {
                remove(&entry.path());
            }
        }
        recordings.sort_by(|one, other| (other == new, other).cmp(&(one == new, one)));

        let mut bytes = 0;
        for (index, recording) in recordings.into_iter().enumerate() {
            let files = [recording.with_extension("txt"), recording];
            let sizes = files.iter().filter_map(|file| file.symlink_metadata().ok());
            bytes += sizes.map(|metadata| metadata.len()).sum::<u64>();
            if index >= self.limits.count || bytes > self.limits.bytes {
                files.iter().for_each(|file| remove(file));
            }
        }
    }
}

fn remove(path: &Path) {
    if let Err(error) = fs::remove_file(path) {
        log::debug!("cannot remove {}: {error}", text::from_path(path));
    }
}

/// A private file with these bytes on its disk. It is removed when it is dropped.
fn partial_file(directory: &Path, bytes: &[u8]) -> io::Result<NamedTempFile> {
    let open = |path: &Path| {
        fs::File::options()
            .write(true)
            .create_new(true)
            .mode(0o600)
            .open(path)
    };
    let directory = crate::export::file::reachable(directory);
    let file = tempfile::Builder::new()
        .prefix(PARTIAL_PREFIX)
        .make_in(directory, open)?;

    file.as_file().write_all(bytes)?;
    file.as_file().sync_all()?;
    Ok(file)
}

/// Replaces a regular file, or makes one. A symbolic link to it stays one.
pub fn replace_privately(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let path = path.canonicalize().unwrap_or_else(|_| path.to_owned());
    if path.metadata().is_ok_and(|metadata| !metadata.is_file()) {
        return Err(io::Error::other("it is not a regular file"));
    }

    let file = partial_file(path.parent().unwrap_or(Path::new("")), bytes)?;
    file.persist(path)
        .map(drop)
        .map_err(|failure| failure.error)
}
