//! Holders that a lock does not record, and that are known by their guards.

use super::{Kind, Object};
use crate::sys::Tid;
use crate::unwind::Frame;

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
    /// The index of the frame that is to release it, and what in that frame says so.
    pub frame: usize,
    pub sign: Sign,
}

impl Guard {
    /// The guards of the calls that an interpreter runs in these frames. A lock that it takes twice
    /// has one.
    pub fn in_scripts(frames: &[Frame]) -> Vec<Guard> {
        let mut guards: Vec<Guard> = Vec::new();
        for (index, frame) in frames.iter().enumerate() {
            for (call, script) in frame.script().iter().enumerate() {
                guards.extend(script.locks.iter().map(|&lock| Guard {
                    lock,
                    is_shared: false,
                    may_be_lent: false,
                    frame: index,
                    sign: Sign::With { call },
                }));
            }
        }
        guards.sort_by_key(|guard| guard.lock);
        guards.dedup_by_key(|guard| guard.lock);
        guards
    }

    pub fn holds(&self, lock: &Object) -> bool {
        lock.address == Some(self.lock) && (lock.kind == Kind::Rwlock || !self.may_be_lent)
    }
}

/// What has told of a guard.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sign {
    Code(Route),
    /// A `with` block in the call that has this index in the frame's script.
    With {
        call: usize,
    },
}

/// Which machine code of a frame has told of a guard.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Route {
    /// The code that would run if its call failed with a panic or an exception. The compiler has
    /// made that to drop exactly the guards that are alive.
    Cleanup,
    /// The code that it will run next.
    Onwards,
}
