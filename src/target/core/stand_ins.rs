//! The files on this machine that may be those which a core's process had mapped.

use crate::sys::fs::{open_regular, open_regular_in};
use std::fs::File;
use std::path::{Path, PathBuf};

pub struct StandIns {
    /// The program's path as the core names it.
    named_program: Option<PathBuf>,
    /// The file that the user gave for the program.
    given_program: Option<PathBuf>,
    sysroot: Option<PathBuf>,
}

impl StandIns {
    pub fn new(
        named_program: Option<&Path>,
        given_program: Option<&Path>,
        sysroot: Option<&Path>,
    ) -> StandIns {
        StandIns {
            named_program: named_program.map(Path::to_owned),
            given_program: given_program.map(Path::to_owned),
            sysroot: sysroot.map(Path::to_owned),
        }
    }

    pub fn given_program(&self) -> Option<&Path> {
        self.given_program.as_deref()
    }

    /// The files that may be the one that the process had at `path`, the likeliest first. Each is
    /// opened only when the iterator reaches it.
    pub fn open(&self, path: &Path) -> impl Iterator<Item = (PathBuf, File)> {
        let is_program = self.named_program.as_deref() == Some(path);
        let given = if is_program {
            self.given_program.as_deref()
        } else {
            None
        };

        let given = given.into_iter().filter_map(open_plain);
        let in_sysroot = self
            .sysroot
            .iter()
            .filter_map(move |root| open_in(root, path));
        let in_our_root = std::iter::once(path).filter_map(open_plain);
        given.chain(in_sysroot).chain(in_our_root)
    }
}

fn open_plain(path: &Path) -> Option<(PathBuf, File)> {
    let file = open_regular(path)
        .inspect_err(|error| log::debug!("cannot open {}: {error}", path.display()))
        .ok()?;
    Some((path.to_owned(), file))
}

fn open_in(root: &Path, path: &Path) -> Option<(PathBuf, File)> {
    let whole_path = root.join(path.strip_prefix("/").unwrap_or(path));
    let file = open_regular_in(root, path)
        .inspect_err(|error| log::debug!("cannot open {}: {error}", whole_path.display()))
        .ok()?;
    Some((whole_path, file))
}
