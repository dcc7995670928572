//! The entries of a module's DWARF by name, as far as its units have been read.

use crate::elf::Reader;
use gimli::{DebugInfoOffset, UnitOffset};
use rustc_hash::FxHashMap;
use std::borrow::Borrow;
use std::hash::{Hash, Hasher};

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

/// A name that stays in the module's file, and that a map can look up by its bytes.
#[derive(PartialEq, Eq)]
pub struct Name(pub Reader);

impl Borrow<[u8]> for Name {
    fn borrow(&self) -> &[u8] {
        &self.0
    }
}

impl Hash for Name {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.bytes().hash(state);
    }
}

#[derive(Default)]
pub struct Index {
    /// `None` before the first search.
    pub unread: Option<std::vec::IntoIter<UnitId>>,
    pub names: FxHashMap<Sort, FxHashMap<Name, Vec<EntryId>>>,
}
