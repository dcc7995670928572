//! Finding and reading the source files that debug information names.

use crate::sys::fs::open_regular;
use crate::text::{self, printable};
use std::io::Read;
use std::path::{Component, Path, PathBuf};

/// The most bytes that are read of a file.
const MAX_SOURCE: u64 = 16 << 20;
/// A line is cut to this many columns.
const MAX_LINE_WIDTH: usize = 200;
/// How many of the last parts of a path are looked for in a directory.
const MAX_PARTS: usize = 32;
const BYTE_ORDER_MARK: &[u8] = b"\xef\xbb\xbf";

/// One `--source-path`.
#[derive(Clone)]
pub struct SourcePath {
    /// The directory at the time of the build for which `directory` stands. Without it, any that
    /// fits does.
    pub from: Option<PathBuf>,
    pub directory: PathBuf,
}

impl SourcePath {
    /// Where a file may be, the likeliest place first.
    fn candidates(&self, path: &Path) -> Vec<PathBuf> {
        if let Some(from) = &self.from {
            let rest = path.strip_prefix(from).ok();
            return Vec::from_iter(rest.map(|rest| self.directory.join(rest)));
        }

        let is_name = |part: &Component| matches!(part, Component::Normal(_));
        let names = path.components().rev().take_while(is_name);
        let mut names: Vec<Component> = names.take(MAX_PARTS).collect();
        names.reverse();

        let tail = |start: usize| PathBuf::from_iter(&names[start..]);
        let tails = (0..names.len()).map(tail);
        tails.map(|tail| self.directory.join(tail)).collect()
    }
}

/// The lines of a source file, safe to print. There are none if it cannot be found.
pub fn read_lines(path: &str, search: &[SourcePath]) -> Vec<String> {
    let path = Path::new(path);
    let elsewhere = search.iter().flat_map(|place| place.candidates(path));
    let Some(bytes) = elsewhere.chain([path.to_owned()]).find_map(read) else {
        return Vec::new();
    };

    let source = text::from_bytes(bytes.strip_prefix(BYTE_ORDER_MARK).unwrap_or(&bytes));
    let shown = |line: &str| {
        let line = line.replace('\t', "    ");
        text::fit(&printable(&line), MAX_LINE_WIDTH).into_owned()
    };
    source.lines().map(shown).collect()
}

fn read(path: PathBuf) -> Option<Vec<u8>> {
    let mut bytes = Vec::new();
    let read = open_regular(&path).and_then(|file| file.take(MAX_SOURCE).read_to_end(&mut bytes));
    if let Err(error) = read {
        let path = text::from_path(&path);
        log::debug!("cannot read the source file {}: {error}", printable(&path));
        return None;
    }
    Some(bytes)
}
