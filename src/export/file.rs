//! Writing an export whole or not at all: a temporary file is filled, and then renamed.

use crate::{Error, Result, stdout, text};
use std::fs::{self, File, OpenOptions};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use tempfile::NamedTempFile;

pub fn is_stdout(path: &Path) -> bool {
    path.as_os_str() == "-"
}

/// Checks that a file could be written, and changes nothing.
pub fn check(path: &Path) -> Result<()> {
    if is_stdout(path) || is_special(path) {
        return Ok(());
    }

    let replacement = Replacement::create(path).map_err(failed(path))?;
    replacement.temporary.close().map_err(failed(path))
}

pub fn write(path: &Path, contents: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
    if is_stdout(path) {
        return stdout::print(contents).map(drop);
    }
    write_file(path, contents).map_err(failed(path))
}

fn write_file(
    path: &Path,
    contents: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> io::Result<()> {
    let fill = |file: &File| {
        let mut out = BufWriter::new(file);
        contents(&mut out)?;
        out.flush()
    };
    if is_special(path) {
        return fill(&OpenOptions::new().append(true).open(path)?);
    }

    let Replacement { temporary, target } = Replacement::create(path)?;
    fill(temporary.as_file())?;
    temporary.persist(target)?;
    Ok(())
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

/// A new file beside the one that it is to replace. It is removed when it is dropped.
struct Replacement {
    temporary: NamedTempFile,
    /// The file that the user's path leads to, so that a symbolic link stays one.
    target: PathBuf,
}

impl Replacement {
    fn create(path: &Path) -> io::Result<Replacement> {
        check_replaceable(path)?;
        let target = path.canonicalize().unwrap_or_else(|_| path.to_owned());
        let directory = reachable(target.parent().unwrap_or(Path::new("")));

        // `tempfile_in` would make the file private, and put its random name in the errors.
        let temporary = tempfile::Builder::new()
            .prefix(&format!(".rtop-{}-", std::process::id()))
            .make_in(directory, |path| File::create_new(path))?;

        if let Ok(existing) = fs::metadata(&target)
            && let Err(error) = temporary.as_file().set_permissions(existing.permissions())
        {
            log::debug!(
                "cannot keep the permissions of {}: {error}",
                text::from_path(path)
            );
        }
        Ok(Replacement { temporary, target })
    }
}

/// A rename would replace even a file that we may not write, so the path is first opened. It may be
/// missing, if it can be the name of a file.
fn check_replaceable(path: &Path) -> io::Result<()> {
    let can_name_file =
        path.file_name().is_some() && !path.as_os_str().as_encoded_bytes().ends_with(b"/");
    match OpenOptions::new().append(true).open(path) {
        Ok(_) => Ok(()),
        Err(error) if error.kind() == io::ErrorKind::NotFound && can_name_file => Ok(()),
        Err(error) => Err(error),
    }
}

/// `tempfile` puts the path of the working directory before a relative one. That fails if we may
/// not search that directory's parents, as after `sudo -u`. The link in `/proc` needs no such
/// right.
pub fn reachable(directory: &Path) -> PathBuf {
    let working_directory = Path::new("/proc/self/cwd");
    if directory.is_relative() && working_directory.exists() {
        working_directory.join(directory)
    } else {
        directory.to_owned()
    }
}
