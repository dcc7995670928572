//! Charging the time that threads wait for a lock to the stack of the thread that holds it.
//!
//! A stack is blamed only if the lock named its thread at the instant of that stack. A lock can change hands many
//! times within one tick, so a tick that catches no holder passes its time on to the next holder caught.

use crate::profile::Id;
use crate::sys::Tid;
use crate::wait::{Kind, OwnerField, Wait};
use std::collections::BTreeMap;

/// The most locks whose holders are followed at once. Each lengthens every stop a little.
const MAX_WATCHED: usize = 16;
/// A lock is watched for this long after its last waiter, in microseconds.
const LINGER: u64 = 2_000_000;

pub struct Contended {
    pub pid: Tid,
    pub field: Option<OwnerField>,
    kind: Kind,
    waiters: u64,
    /// The time of a holder that cannot be told is listed under this thread.
    last_waiter: Id,
    last_waited: u64,
    owed: u64,
}

/// What a tick saw of a lock's holder.
pub enum Sighting {
    /// Threads, each with its stack.
    Caught(Vec<(Id, Id)>),
    Missed,
    /// It is no thread that we follow.
    Foreign,
}

pub struct Charge {
    pub object: Id,
    pub thread: Id,
    /// `None` for a holder that is not known.
    pub stack: Option<Id>,
    pub time: u64,
}

#[derive(Default)]
pub struct Blame {
    locks: BTreeMap<Id, Contended>,
    watched: Vec<(Tid, u64)>,
}

impl Blame {
    pub fn add_waiter(&mut self, object: Id, pid: Tid, thread: Id, wait: &Wait, waited: u64) {
        let new = Contended {
            pid,
            field: None,
            kind: wait.object.kind,
            waiters: 0,
            last_waiter: thread,
            last_waited: 0,
            owed: 0,
        };
        let lock = self.locks.entry(object).or_insert(new);
        (lock.waiters, lock.owed, lock.last_waiter, lock.field) =
            (lock.waiters + 1, lock.owed + waited, thread, wait.owner_field.or(lock.field));
    }

    pub fn remove_waiter(&mut self, object: Id) {
        self.locks.entry(object).and_modify(|lock| lock.waiters -= 1);
    }

    /// Accounts for the `elapsed` time up to `now`.
    pub fn tick(
        &mut self,
        now: u64,
        elapsed: u64,
        mut sight: impl FnMut(&Contended, OwnerField) -> Sighting,
    ) -> Vec<Charge> {
        let mut charges = Vec::new();
        self.locks.retain(|&object, lock| {
            lock.owed += lock.waiters * elapsed;
            if lock.waiters > 0 {
                lock.last_waited = now;
            }
            let stays = now - lock.last_waited < LINGER;
            let holders =
                match lock.field.filter(|_| lock.owed > 0).map_or(Sighting::Foreign, |field| sight(lock, field)) {
                    Sighting::Caught(holders) => {
                        holders.into_iter().map(|(thread, stack)| (thread, Some(stack))).collect()
                    }
                    // An rwlock that names nobody is held by readers, for whom its next writer must not pay.
                    Sighting::Missed
                        if stays && lock.kind == Kind::Mutex && lock.owed < lock.waiters.max(1) * 5 * LINGER =>
                    {
                        Vec::new()
                    }
                    _ => vec![(lock.last_waiter, None)],
                };
            for (left, (thread, stack)) in (1..=holders.len() as u64).rev().zip(holders) {
                let time = lock.owed / left;
                lock.owed -= time;
                charges.extend((time > 0).then_some(Charge { object, thread, stack, time }));
            }
            stays
        });
        charges
    }

    /// What is still owed when the run ends.
    pub fn close(&mut self) -> Vec<Charge> {
        let owing = std::mem::take(&mut self.locks).into_iter().filter(|(_, lock)| lock.owed > 0);
        owing.map(|(object, lock)| Charge { object, thread: lock.last_waiter, stack: None, time: lock.owed }).collect()
    }

    /// The owner fields to watch, by pid, if they are not the same as last time.
    pub fn new_watch_list(&mut self) -> Option<Vec<(Tid, u64)>> {
        let mut locks: Vec<(&Contended, OwnerField)> =
            self.locks.values().filter_map(|lock| Some((lock, lock.field?))).collect();
        locks.sort_by_key(|(lock, _)| std::cmp::Reverse((lock.owed, lock.waiters, lock.last_waited)));
        let mut list: Vec<(Tid, u64)> =
            locks.iter().take(MAX_WATCHED).map(|(lock, field)| (lock.pid, field.0)).collect();
        list.sort_unstable();
        (list != self.watched).then(|| {
            self.watched.clone_from(&list);
            list
        })
    }
}
