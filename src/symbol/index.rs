//! The entries of a module's DWARF by name, as far as its units have been read.

use gimli::{DebugInfoOffset, UnitOffset};
use rustc_hash::FxHashMap;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Sort {
    /// A global or a static.
    Variable,
    /// An `extern` declaration.
    Declaration,
    Type,
}

/// A unit, by whether it is in the `dwz` file and by its offset.
pub type UnitId = (bool, DebugInfoOffset);

pub type EntryId = (UnitId, UnitOffset);

#[derive(Default)]
pub struct Index {
    /// `None` before the first search.
    pub unread: Option<std::vec::IntoIter<UnitId>>,
    pub names: FxHashMap<(Sort, &'static [u8]), Vec<EntryId>>,
}
