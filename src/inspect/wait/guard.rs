//! Holders that a lock does not record, and that are known by their guards.

use super::{Kind, Object};
use crate::sys::Tid;

/// The threads whose guards say that they hold a lock which records no holder.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Likely {
    /// There is one at least, and more only if they read.
    pub holders: Vec<(Tid, Guard)>,
    /// Whether they hold an rwlock for reading.
    pub are_readers: bool,
}

/// A thread's claim to a lock. It may as well be to a counter that its code treats like one, so it
/// means something only for an address that is known to be a lock's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Guard {
    pub lock: u64,
    /// If the lock is an rwlock, it is held for reading.
    pub is_shared: bool,
    /// If the lock is a mutex, it may be the one that a condition variable has unlocked.
    pub(in crate::inspect) may_be_lent: bool,
    /// The index of the frame that is to release it, and the code of that frame that says so.
    pub frame: usize,
    pub route: Route,
}

impl Guard {
    pub fn holds(&self, lock: &Object) -> bool {
        lock.address == Some(self.lock) && (lock.kind == Kind::Rwlock || !self.may_be_lent)
    }
}

/// Which code of a frame has told of a guard.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Route {
    /// The code that would run if its call failed with a panic or an exception. The compiler has
    /// made that to drop exactly the guards that are alive.
    Cleanup,
    /// The code that it will run next.
    Onwards,
}
