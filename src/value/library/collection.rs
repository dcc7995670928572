//! Containers whose elements do not lie side by side, and are gone through one by one.

use super::{Decoded, size_of_type};
use crate::symbol::types::{Type, Types};
use crate::value::ValueReader;
use crate::value::data::Value;
use crate::value::error::Missing;
use std::cmp::Ordering;
use std::rc::Rc;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Sort {
    Sequence,
    Set,
    Map,
}

pub struct Entry {
    /// Only a map's has one.
    pub key: Option<Value>,
    pub value: Value,
}

impl Entry {
    /// What a map or a set is searched by.
    pub fn searched(&self) -> &Value {
        self.key.as_ref().unwrap_or(&self.value)
    }
}

/// How the wanted key compares with that of an entry.
pub type Compare<'c> = &'c dyn Fn(&mut ValueReader, &Value) -> Result<Ordering, Missing>;

/// A way through one container. An error means that the container is corrupt, or is being changed.
pub(super) trait Walk {
    fn next(&mut self, reader: &mut ValueReader) -> Result<Option<Entry>, Missing>;

    /// Passes over so many entries, if that takes no reading.
    fn jump(&mut self, _count: u64) -> bool {
        false
    }

    /// Finds an entry of a sorted tree, from its root.
    fn descend(&self, _: &mut ValueReader, _: Compare) -> Result<Option<Entry>, Missing> {
        Err(Missing::Unavailable)
    }
}

pub struct Collection {
    pub sort: Sort,
    /// `None` for a list that keeps no count.
    pub count: Option<u64>,
    /// It is a tree whose keys ascend, if they are numbers or text.
    pub is_ascending: bool,
    pub entries: Entries,
}

impl Collection {
    pub(super) fn new(sort: Sort, count: Option<u64>, walk: impl Walk + 'static) -> Collection {
        Collection {
            sort,
            count,
            is_ascending: false,
            entries: Entries {
                walk: Box::new(walk),
                left: count,
            },
        }
    }
}

/// The entries that are left of a container, held against its count.
pub struct Entries {
    walk: Box<dyn Walk>,
    left: Option<u64>,
}

impl Entries {
    pub fn next(&mut self, reader: &mut ValueReader) -> Result<Option<Entry>, Missing> {
        let entry = self.walk.next(reader)?;
        if let Some(left) = &mut self.left {
            if entry.is_some() != (*left > 0) {
                return Err(Missing::Unavailable);
            }
            *left = left.saturating_sub(1);
        }
        Ok(entry)
    }

    /// Passes over so many entries at once, if the container allows that.
    pub fn jump(&mut self, count: u64) -> bool {
        let has_jumped = self.left.is_some_and(|left| count <= left) && self.walk.jump(count);
        if has_jumped {
            self.left = self.left.map(|left| left - count);
        }
        has_jumped
    }

    /// The collection must be ascending.
    pub fn descend(
        &self,
        reader: &mut ValueReader,
        compare: Compare,
    ) -> Result<Option<Entry>, Missing> {
        self.walk.descend(reader, compare)
    }
}

/// Where a node or a slot has its entry.
#[derive(Clone)]
pub(super) struct Payload {
    pub key: Option<(Rc<Type>, u64)>,
    pub value: (Rc<Type>, u64),
}

impl Payload {
    pub fn of_element(element: Rc<Type>, offset: u64) -> Payload {
        Payload {
            key: None,
            value: (element, offset),
        }
    }

    /// A C++ pair, whose definition the debug information may lack. `place` gives its offset for its
    /// alignment.
    pub fn of_pair(
        types: &mut Types,
        [key, value]: [Rc<Type>; 2],
        place: impl Fn(u64) -> u64,
    ) -> Decoded<Payload> {
        let alignment = types.alignment(&value);
        let start = place(alignment.max(types.alignment(&key)));
        let offset = size_of_type(&key)?
            .checked_next_multiple_of(alignment)
            .unwrap_or(0);
        Ok(Payload {
            key: Some((key, start)),
            value: (value, start.wrapping_add(offset)),
        })
    }

    pub fn at(&self, node: u64) -> Entry {
        let part = |(ty, offset): &(Rc<Type>, u64)| Value::at(ty, node.wrapping_add(*offset));
        Entry {
            key: self.key.as_ref().map(part),
            value: part(&self.value),
        }
    }
}
