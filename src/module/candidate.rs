//! A file that is tried for a module or for its debug information. Each try leaves a line in the
//! log, which is how a user learns why a module has no names.

use crate::elf::Elf;
use crate::sys::fs::{open_regular, open_regular_in};
use crate::{sys, text};
use std::fmt::{self, Display};
use std::fs::File;
use std::path::{Component, Path, PathBuf};

/// How many of the last parts of a path are looked for in a directory.
const MAX_TAIL_PARTS: usize = 32;

pub struct Candidate<'a> {
    /// The directory that stands for `/` in the path, if that is not our own root.
    root: Option<&'a Path>,
    path: PathBuf,
}

impl<'a> Candidate<'a> {
    pub fn at(path: PathBuf) -> Candidate<'a> {
        Candidate { root: None, path }
    }

    pub fn in_root(root: &'a Path, path: PathBuf) -> Candidate<'a> {
        Candidate {
            root: Some(root),
            path,
        }
    }

    pub fn open(&self) -> Option<File> {
        let opened = match self.root {
            Some(root) => open_regular_in(root, &self.path),
            None => open_regular(&self.path),
        };
        opened
            .inspect_err(|error| self.log_rejection(sys::reason(error)))
            .ok()
    }

    pub fn open_elf(&self) -> Option<Elf> {
        self.parse(&self.open()?)
    }

    /// `file` is what [`Candidate::open`] gave.
    pub fn parse(&self, file: &File) -> Option<Elf> {
        Elf::open(file)
            .inspect_err(|why| self.log_rejection(why))
            .ok()
    }

    pub fn log_rejection(&self, why: impl Display) {
        log::debug!("not using {self}: {why}");
    }

    /// The path to tell the user. What lies in the target's root is told by the path that the
    /// target knows.
    pub fn shown_path(&self) -> PathBuf {
        match self.root {
            Some(root) if !root.starts_with("/proc") => below(root, &self.path),
            _ => self.path.clone(),
        }
    }
}

impl Display for Candidate<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.root {
            Some(root) => f.write_str(&text::from_path(&below(root, &self.path))),
            None => f.write_str(&text::from_path(&self.path)),
        }
    }
}

/// Joins two paths, also if the second is absolute.
pub fn below(directory: &Path, path: &Path) -> PathBuf {
    directory.join(path.strip_prefix("/").unwrap_or(path))
}

/// The ways in which a path ends, the longest first: `a/b/c`, `b/c` and `c`. One of them leads to
/// the file from wherever its tree has moved.
pub fn tails(path: &Path) -> Vec<PathBuf> {
    let is_name = |part: &Component| matches!(part, Component::Normal(_));
    let names = path.components().rev().take_while(is_name);
    let mut names: Vec<Component> = names.take(MAX_TAIL_PARTS).collect();
    names.reverse();

    let tail = |start: usize| PathBuf::from_iter(&names[start..]);
    (0..names.len()).map(tail).collect()
}
