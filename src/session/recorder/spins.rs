//! Which lock the threads in each stack spin for.

use crate::inspect::wait::{Kind, Object};
use crate::model::{Nanos, ObjectId, SECOND, StackId};
use crate::sys::Tid;
use rustc_hash::FxHashMap;

/// Samples keep their registers and bytes for this long after the last that was spinning.
const LINGER: Nanos = 2 * SECOND;

#[derive(Default)]
pub struct Spins {
    /// The lock of the latest sample that has told one, with its process and its id.
    locks: FxHashMap<StackId, (Tid, ObjectId, Object)>,
    last_seen: Option<Nanos>,
}

impl Spins {
    pub fn add_sample(&mut self, now: Nanos) {
        self.last_seen = Some(now);
    }

    pub fn is_recent(&self, now: Nanos) -> bool {
        self.last_seen.is_some_and(|seen| now < seen + LINGER)
    }

    pub fn set_lock(&mut self, stack: StackId, pid: Tid, id: ObjectId, lock: Object) {
        self.locks.insert(stack, (pid, id, lock));
    }

    /// The object of a thread that spins in this stack and in this way, with its process.
    pub fn object_of(&self, stack: StackId, kind: Kind) -> (Tid, Object) {
        let Some((pid, id, lock)) = self.locks.get(&stack) else {
            return (0, Object::of_kind(kind));
        };
        let object = Object {
            kind,
            lock: Some(*id),
            ..lock.clone()
        };
        (*pid, object)
    }
}
