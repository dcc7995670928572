//! Containers that are cheap to clone, for the parts of a profile that never change once added.
//!
//! Items are kept in chunks. A full chunk is immutable, and clones share it. Only the last chunk,
//! which is still filling, is copied. Adding an item takes no lock and no atomic operation.

use crate::model::Id;
use rustc_hash::FxHashMap;
use std::cmp::Ordering;
use std::collections::VecDeque;
use std::hash::Hash;
use std::marker::PhantomData;
use std::ops::{Deref, Index};
use std::sync::Arc;

/// A table's chunks are small, because its items own strings that a clone has to allocate.
const TABLE_CHUNK: usize = 256;
const QUEUE_CHUNK: usize = 2048;

/// A table that never loses an item.
#[derive(Clone)]
pub struct SharedTable<I, T> {
    full: Vec<Arc<[T]>>,
    filling: Vec<T>,
    id: PhantomData<I>,
}

impl<I, T> Default for SharedTable<I, T> {
    fn default() -> Self {
        SharedTable {
            full: Vec::new(),
            filling: Vec::new(),
            id: PhantomData,
        }
    }
}

impl<I: Id, T> SharedTable<I, T> {
    pub fn len(&self) -> usize {
        self.full.len() * TABLE_CHUNK + self.filling.len()
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub fn has(&self, id: I) -> bool {
        id.index() < self.len()
    }

    pub fn ids(&self) -> impl Iterator<Item = I> + use<I, T> {
        (0..self.len()).map(I::from_index)
    }

    pub fn iter(&self) -> impl Iterator<Item = &T> {
        self.full
            .iter()
            .flat_map(|chunk| chunk.iter())
            .chain(&self.filling)
    }

    /// Each item with its id.
    pub fn entries(&self) -> impl Iterator<Item = (I, &T)> {
        self.ids().zip(self.iter())
    }

    pub(super) fn push(&mut self, item: T) -> I {
        let id = I::from_index(self.len());
        self.filling.push(item);
        if self.filling.len() == TABLE_CHUNK {
            self.full.push(self.filling.drain(..).collect());
        }
        id
    }

    /// It copies the item's chunk if a clone of the table shares that.
    pub(super) fn get_mut(&mut self, id: I) -> Option<&mut T>
    where
        T: Clone,
    {
        let (chunk, index) = (id.index() / TABLE_CHUNK, id.index() % TABLE_CHUNK);
        match chunk.cmp(&self.full.len()) {
            Ordering::Less => Arc::make_mut(&mut self.full[chunk]).get_mut(index),
            Ordering::Equal => self.filling.get_mut(index),
            Ordering::Greater => None,
        }
    }
}

impl<I: Id, T> Index<I> for SharedTable<I, T> {
    type Output = T;

    fn index(&self, id: I) -> &T {
        let index = id.index();
        match self.full.get(index / TABLE_CHUNK) {
            Some(chunk) => &chunk[index % TABLE_CHUNK],
            None => &self.filling[index - self.full.len() * TABLE_CHUNK],
        }
    }
}

/// A [`SharedTable`] that holds each value once.
pub struct Interner<I, T> {
    table: SharedTable<I, T>,
    /// The id of each value. A clone starts without these, since most clones are only read, and
    /// rebuilds them if it is ever added to.
    ids: FxHashMap<T, I>,
}

impl<I, T> Default for Interner<I, T> {
    fn default() -> Self {
        Interner {
            table: SharedTable::default(),
            ids: FxHashMap::default(),
        }
    }
}

impl<I: Clone, T: Clone> Clone for Interner<I, T> {
    fn clone(&self) -> Self {
        Interner {
            table: self.table.clone(),
            ids: FxHashMap::default(),
        }
    }
}

impl<I, T> Deref for Interner<I, T> {
    type Target = SharedTable<I, T>;

    fn deref(&self) -> &Self::Target {
        &self.table
    }
}

impl<I: Id, T: Clone + Eq + Hash> Interner<I, T> {
    /// Returns the id of a value, which is added if it is new.
    pub(super) fn intern(&mut self, value: T) -> I {
        if self.ids.is_empty() {
            self.ids = self.table.iter().cloned().zip(self.table.ids()).collect();
        }
        *self
            .ids
            .entry(value)
            .or_insert_with_key(|value| self.table.push(value.clone()))
    }
}

/// A queue that grows at its back and is dropped from its front.
#[derive(Clone)]
pub(super) struct SharedQueue<T> {
    full: VecDeque<Arc<[T]>>,
    filling: Vec<T>,
    /// How many items at the start of the first chunk are no longer in the queue.
    dropped: usize,
}

impl<T> Default for SharedQueue<T> {
    fn default() -> Self {
        SharedQueue {
            full: VecDeque::new(),
            filling: Vec::new(),
            dropped: 0,
        }
    }
}

impl<T> SharedQueue<T> {
    pub fn len(&self) -> usize {
        self.full.len() * QUEUE_CHUNK + self.filling.len() - self.dropped
    }

    pub fn iter(&self) -> impl Iterator<Item = &T> {
        let full = self.full.iter().flat_map(|chunk| chunk.iter());
        full.chain(&self.filling).skip(self.dropped)
    }

    pub fn front(&self) -> Option<&T> {
        match self.full.front() {
            Some(chunk) => chunk.get(self.dropped),
            None => self.filling.get(self.dropped),
        }
    }

    /// The queue must not be empty.
    pub fn drop_front(&mut self) {
        self.dropped += 1;
        if self.dropped == QUEUE_CHUNK {
            self.full.pop_front();
            self.dropped = 0;
        }
    }

    pub fn push_back(&mut self, item: T) {
        self.filling.push(item);
        if self.filling.len() == QUEUE_CHUNK {
            self.full.push_back(self.filling.drain(..).collect());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::FileId;

    #[test]
    fn a_clone_shares_full_chunks_and_then_goes_its_own_way() {
        let mut original = Interner::<FileId, u32>::default();
        for value in 0..1000 {
            assert_eq!(original.intern(value), FileId(value));
        }

        let mut clone = original.clone();
        assert!(std::ptr::eq(&original[FileId(300)], &clone[FileId(300)]));
        assert_eq!(original.intern(5000), FileId(1000));
        assert!(clone.iter().copied().eq(0..1000));

        assert_eq!(clone.intern(999), FileId(999));
        assert_eq!(clone.intern(6000), FileId(1000));
        assert_eq!([original[FileId(1000)], clone[FileId(1000)]], [5000, 6000]);
    }

    #[test]
    fn a_queue_behaves_as_a_plain_one() {
        for most in [0, 10, QUEUE_CHUNK, 2 * QUEUE_CHUNK + 1] {
            let mut queue = SharedQueue::default();
            let mut plain = VecDeque::new();
            for item in 0..5 * QUEUE_CHUNK + 7 {
                queue.push_back(item);
                plain.push_back(item);
                if plain.len() > most {
                    queue.drop_front();
                    plain.pop_front();
                }
                assert_eq!(queue.len(), plain.len());
                assert_eq!(queue.front(), plain.front());
            }
            assert!(queue.iter().eq(&plain));
        }
    }
}
