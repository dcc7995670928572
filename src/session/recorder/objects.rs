//! Numbering the things that threads wait for, with a record for each new one.

use crate::inspect::wait::Object;
use crate::model::record::{Record, State};
use crate::model::{Id, ObjectId};
use crate::sys::Tid;
use rustc_hash::FxHashMap;

/// Beyond this many locks, and as many other things waited for, new ones are known by their kind
/// alone.
const MAX_OBJECTS: usize = 20_000;
/// The names of so many locks are searched for, each with so many tries.
const MAX_SEARCHES: usize = 256;
const MAX_TRIES: u32 = 4;

#[derive(PartialEq, Eq, Hash)]
struct ObjectKey {
    /// The same address in two processes is two locks. It is 0 for an object without an address.
    pid: Tid,
    object: Object,
}

#[derive(Default)]
pub struct Objects {
    ids: FxHashMap<ObjectKey, ObjectId>,
    /// For each object that counts as a lock, itself or the known lock that is spun for.
    locks: FxHashMap<ObjectId, ObjectId>,
    searches: FxHashMap<ObjectId, NameSearch>,
}

/// The search for the name of a lock that has only an address.
#[derive(Default)]
struct NameSearch {
    name: Option<String>,
    tries: u32,
}

impl Objects {
    pub fn id_of(&mut self, pid: Tid, object: &Object, records: &mut Vec<Record>) -> ObjectId {
        let mut key = ObjectKey {
            pid: if object.address.is_some() { pid } else { 0 },
            object: object.clone(),
        };

        let is_lock = object.kind.is_lock();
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
            if let Some(lock) = key.object.lock.or(is_lock.then_some(next)) {
                self.locks.insert(next, lock);
            }
            records.push(Record::Object(key.object.clone()));
            next
        })
    }

    /// The name that `find` gives a lock, now or earlier. Without a copy of a waiter's stack, only a
    /// long wait can tell, so that is tried once.
    pub fn late_name(
        &mut self,
        lock: ObjectId,
        has_copy: bool,
        find: impl FnOnce() -> Option<String>,
        records: &mut Vec<Record>,
    ) -> Option<String> {
        if self.searches.len() >= MAX_SEARCHES && !self.searches.contains_key(&lock) {
            return None;
        }

        let search = self.searches.entry(lock).or_default();
        let allowed = if has_copy { MAX_TRIES } else { 1 };
        if search.name.is_none() && search.tries < allowed {
            search.tries += 1;
            search.name = find();
            let named = |name| Record::Named { object: lock, name };
            records.extend(search.name.clone().map(named));
        }
        search.name.clone()
    }

    /// The lock that a thread in this state waits or spins for.
    pub fn lock_of(&self, state: State) -> Option<ObjectId> {
        self.locks.get(&state.object()?).copied()
    }
}
