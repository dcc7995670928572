//! Numbering the things that threads wait for, with a record for each new one.

use crate::inspect::wait::Object;
use crate::model::record::{Record, State};
use crate::model::{Id, ObjectId};
use crate::sys::Tid;
use rustc_hash::{FxHashMap, FxHashSet};

/// Beyond this many locks, and as many other things waited for, new ones are known by their kind
/// alone.
const MAX_OBJECTS: usize = 20_000;

#[derive(PartialEq, Eq, Hash)]
struct ObjectKey {
    /// The same address in two processes is two locks. It is 0 for an object without an address.
    pid: Tid,
    object: Object,
}

#[derive(Default)]
pub struct Objects {
    ids: FxHashMap<ObjectKey, ObjectId>,
    locks: FxHashSet<ObjectId>,
}

impl Objects {
    pub fn id_of(&mut self, pid: Tid, object: &Object, records: &mut Vec<Record>) -> ObjectId {
        let mut key = ObjectKey {
            pid: if object.address.is_some() { pid } else { 0 },
            object: object.clone(),
        };

        let is_lock = object.kind.is_lock() && !object.kind.is_spinning();
        let count_of_its_sort = if is_lock {
            self.locks.len()
        } else {
            self.ids.len() - self.locks.len()
        };
        if count_of_its_sort >= MAX_OBJECTS && !self.ids.contains_key(&key) {
            key.pid = 0;
            key.object = Object::of_kind(object.kind);
        }

        let next = ObjectId::from_index(self.ids.len());
        *self.ids.entry(key).or_insert_with_key(|key| {
            if is_lock {
                self.locks.insert(next);
            }
            records.push(Record::Object(key.object.clone()));
            next
        })
    }

    /// The lock that a thread in this state is blocked on.
    pub fn lock_of(&self, state: State) -> Option<ObjectId> {
        state.object().filter(|object| self.locks.contains(object))
    }
}
