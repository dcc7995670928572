//! Writing an export whole or not at all.

use crate::{Error, Result, stdout, text};
use std::fs::{self, File, OpenOptions};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

pub fn is_stdout(path: &Path) -> bool {
    path.as_os_str() == "-"
}

fn failed(path: &Path) -> impl FnOnce(io::Error) -> Error {
    Error::io(format!("cannot write {}", text::from_path(path)))
}

/// A device or a pipe is written to as it is. Renaming over it would replace it.
fn is_special(path: &Path) -> bool {
    path.starts_with("/dev/fd")
        || path == Path::new("/dev/stdout")
        || fs::metadata(path).is_ok_and(|metadata| !metadata.is_file() && !metadata.is_dir())
}

/// A new file beside the one that `path` leads to, its path, and that one's.
fn temporary_for(path: &Path) -> io::Result<(File, PathBuf, PathBuf)> {
    match OpenOptions::new().append(true).open(path) {
        Err(error)
            if error.kind() != io::ErrorKind::NotFound
                || path.file_name().is_none()
                || path.as_os_str().as_encoded_bytes().ends_with(b"/") =>
        {
            return Err(error);
        }
        _ => {}
    }
    let target = path.canonicalize().unwrap_or_else(|_| path.to_owned());
    let temporary = target.with_file_name(format!(
        ".rtop-{}-{:08x}",
        std::process::id(),
        fastrand::u32(..)
    ));
    let file = File::create_new(&temporary)?;
    if let Ok(existing) = fs::metadata(&target) {
        let _ = file.set_permissions(existing.permissions());
    }
    Ok((file, temporary, target))
}

/// Checks that a file could be written, and changes nothing.
pub fn check(path: &Path) -> Result<()> {
    if is_stdout(path) || is_special(path) {
        return Ok(());
    }
    temporary_for(path)
        .and_then(|(_, temporary, _)| fs::remove_file(temporary))
        .map_err(failed(path))
}

pub fn write(path: &Path, contents: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
    if is_stdout(path) {
        return stdout::print(contents).map(drop);
    }
    let fill = |file: File| {
        let mut out = BufWriter::new(file);
        contents(&mut out).and_then(|()| out.flush())
    };
    if is_special(path) {
        return OpenOptions::new()
            .append(true)
            .open(path)
            .and_then(fill)
            .map_err(failed(path));
    }
    let (file, temporary, target) = temporary_for(path).map_err(failed(path))?;
    let written = fill(file).and_then(|()| fs::rename(&temporary, target));
    written
        .inspect_err(|_| drop(fs::remove_file(&temporary)))
        .map_err(failed(path))
}
