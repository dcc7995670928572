//! The source files that debug information names: where the user says they are, and their text.

use super::candidate::tails;
use crate::text::{self, printable};
use rustc_hash::FxHashMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

/// The most bytes that are read of a file.
pub(super) const MAX_SOURCE: u64 = 16 << 20;
/// A line is cut to this many columns.
const MAX_LINE_WIDTH: usize = 200;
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
    pub(super) fn candidates(&self, path: &Path) -> Vec<PathBuf> {
        if let Some(from) = &self.from {
            // The paths of source files have lost a leading `./`.
            let from = from.strip_prefix(".").unwrap_or(from);
            let rest = path.strip_prefix(from).ok().filter(|it| it.is_relative());
            return Vec::from_iter(rest.map(|rest| self.directory.join(rest)));
        }

        let tails = tails(path).into_iter();
        tails.map(|tail| self.directory.join(tail)).collect()
    }
}

/// The texts of source files that lie in a module's debug information, by path.
pub type Embedded = FxHashMap<String, Vec<u8>>;

/// What each module has embedded, by its path and build id. The UI asks at every refresh, and a
/// recording's module is opened anew each time.
#[derive(Default)]
pub struct EmbeddedCache(pub(super) Mutex<FxHashMap<Build, Arc<Embedded>>>);

type Build = (PathBuf, String);

/// The lines of a file with these contents, safe to print.
pub fn lines_of(bytes: &[u8]) -> Vec<String> {
    let bytes = &bytes[..bytes.len().min(MAX_SOURCE as usize)];
    let source = text::from_bytes(bytes.strip_prefix(BYTE_ORDER_MARK).unwrap_or(bytes));

    let shown = |line: &str| {
        let line = line.replace('\t', "    ");
        text::fit(&printable(&line), MAX_LINE_WIDTH).into_owned()
    };
    source.lines().map(shown).collect()
}
