//! The entries of a module's DWARF by name, as far as its units have been read.

use crate::elf::Reader;
use gimli::{DebugInfoOffset, UnitOffset};
use rustc_hash::FxHashMap;
use std::borrow::Borrow;
use std::hash::{Hash, Hasher};

/// The most entries of one name that are kept. A type is defined anew in each unit that uses it.
const MAX_NAMESAKES: usize = 256;

/// What a name is looked up as.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum NameKind {
    /// A global or a static.
    Variable,
    /// An `extern` declaration of a variable.
    Declaration,
    /// The definition of a struct, class or union.
    Type,
    /// A base type, an enumeration, or a `typedef` that is in no class.
    OtherType,
    /// A vtable of Rust's. All of them have the name `{vtable}`.
    Vtable,
}

#[derive(Clone, Copy)]
pub enum InfoFile {
    Main,
    /// The file into which `dwz` has moved what several modules have in common.
    Supplement,
}

/// Names a unit without keeping it in memory.
#[derive(Clone, Copy)]
pub struct UnitId {
    pub file: InfoFile,
    pub start: DebugInfoOffset,
}

#[derive(Clone, Copy)]
pub struct DieId {
    pub unit: UnitId,
    pub offset: UnitOffset,
}

/// A name that stays in the module's file, and that a map can look up by its bytes.
#[derive(PartialEq, Eq)]
struct Name(Reader);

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
    /// The units that are not in the index yet. They are listed by the first search.
    pub unread: Option<std::vec::IntoIter<UnitId>>,
    names: FxHashMap<NameKind, FxHashMap<Name, Vec<DieId>>>,
}

impl Index {
    /// The entries with this name, in the order in which they were inserted.
    pub fn get(&self, kind: NameKind, name: &[u8]) -> &[DieId] {
        let namesakes = self.names.get(&kind).and_then(|names| names.get(name));
        namesakes.map_or(&[], Vec::as_slice)
    }

    #[allow(
        clippy::mutable_key_type,
        reason = "only the count of references can change"
    )]
    pub fn insert(&mut self, kind: NameKind, name: Reader, id: DieId) {
        let names = self.names.entry(kind).or_default();
        let namesakes = names.entry(Name(name)).or_default();
        if namesakes.len() < MAX_NAMESAKES || kind == NameKind::Vtable {
            namesakes.push(id);
        }
    }
}
