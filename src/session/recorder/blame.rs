//! Charging the time that threads wait for a lock to the stack of the thread that holds it.
//!
//! A stack is blamed only if the lock named its thread at the instant of that stack. Each such
//! sighting weighs as much as the waiting that the looks have seen since the last one, and the
//! sightings share the waiting that was measured.

use super::account::{Limits, Pool};
use crate::inspect::wait::{Kind, OwnerField, Wait};
use crate::model::{MICROSECOND, Nanos, ObjectId, SECOND, StackId};
use crate::sys::Tid;
use std::collections::BTreeMap;

/// The most locks whose holders are followed at once. Each lengthens every read a little.
const MAX_WATCHED: usize = 16;
/// A lock is watched for this long after its last waiter.
const LINGER: Nanos = 2 * SECOND;
/// A mutex whose holder is not caught for this long is given up on.
const PATIENCE: Nanos = 10 * SECOND;

/// A thread and its stack. `None` stands for a holder that is not known.
type Holder = Option<(Tid, StackId)>;

#[derive(Default)]
pub struct Contended {
    pub pid: Tid,
    field: Option<OwnerField>,
    is_mutex: bool,
    /// How many threads the looks find waiting, and the most since that was last reported.
    waiters: u32,
    most_waiters: u32,
    /// The time of a holder that cannot be told is listed under this thread.
    last_waiter: Tid,
    last_waited: Nanos,
    /// The waiting that the looks have seen since the last sighting.
    unsighted: Nanos,
    /// How many threads are in episodes of waiting for it, and how much too long those have been
    /// counted.
    episodes: u64,
    overcounted: Nanos,
    measured: Pool<Holder>,
}

/// What a tick saw of a lock's holder.
pub enum Sighting {
    /// Threads, each with its stack.
    Caught(Vec<(Tid, StackId)>),
    Missed,
    /// It is no thread that we follow.
    Foreign,
}

pub struct Charge {
    pub lock: ObjectId,
    pub pid: Tid,
    pub tid: Tid,
    /// `None` for a holder that is not known.
    pub stack: Option<StackId>,
    pub microseconds: u64,
}

#[derive(Default)]
pub struct Blame {
    locks: BTreeMap<ObjectId, Contended>,
    watched: Vec<(Tid, u64)>,
}

impl Blame {
    /// Takes in that a look has found a thread waiting.
    pub fn add_waiter(&mut self, lock: ObjectId, pid: Tid, tid: Tid, wait: &Wait) {
        let lock = self.locks.entry(lock).or_default();
        lock.pid = pid;
        lock.field = wait.owner_field.or(lock.field);
        lock.is_mutex = wait.object.kind == Kind::Mutex;
        lock.last_waiter = tid;
        lock.waiters += 1;
    }

    pub fn remove_waiter(&mut self, lock: ObjectId) {
        self.locks.entry(lock).and_modify(|lock| lock.waiters -= 1);
    }

    /// Takes in waiting that has been measured.
    pub fn add_time(&mut self, lock: ObjectId, tid: Tid, length: Nanos) {
        let lock = self.locks.entry(lock).or_default();
        lock.last_waiter = tid;
        lock.measured.add_time(length, 0);
    }

    /// Takes in an episode of waiting that began `ago`, and goes on with the clock.
    pub fn enter(&mut self, lock: ObjectId, tid: Tid, ago: Nanos) {
        self.add_time(lock, tid, ago);
        self.locks.entry(lock).and_modify(|lock| lock.episodes += 1);
    }

    pub fn leave(&mut self, lock: ObjectId, ago: Nanos) {
        self.locks.entry(lock).and_modify(|lock| {
            lock.episodes -= 1;
            lock.overcounted += ago;
        });
    }

    /// Lets the episodes go on. It comes before all else of a tick.
    pub fn pass_time(&mut self, elapsed: Nanos) {
        self.locks
            .values_mut()
            .for_each(|lock| lock.measured.add_time(lock.episodes * elapsed, 0));
    }

    /// Takes in what a tick has seen of the holders, for the `elapsed` time up to `now`.
    pub fn sight(
        &mut self,
        now: Nanos,
        elapsed: Nanos,
        mut sight: impl FnMut(&Contended, OwnerField) -> Sighting,
    ) {
        for lock in self.locks.values_mut() {
            lock.unsighted += u64::from(lock.waiters) * elapsed;
            lock.most_waiters = lock.most_waiters.max(lock.waiters);
            if lock.waiters > 0 {
                lock.last_waited = now;
            }
            if lock.unsighted == 0 {
                continue;
            }

            let may_wait =
                lock.is_mutex && lock.unsighted < u64::from(lock.waiters.max(1)) * PATIENCE;
            let holders: Vec<Holder> = match lock
                .field
                .map_or(Sighting::Foreign, |field| sight(lock, field))
            {
                Sighting::Caught(holders) => holders.into_iter().map(Some).collect(),
                // An rwlock that names nobody is held by readers, for whom its next writer must not
                // pay.
                Sighting::Missed if may_wait => continue,
                _ => vec![None],
            };
            let weight = std::mem::take(&mut lock.unsighted) / holders.len() as u64;
            holders.into_iter().for_each(|holder| {
                lock.measured
                    .add_sample(holder, now, weight.div_ceil(MICROSECOND))
            });
        }
    }

    /// Shares out the waiting that has been measured. Unless it `is_final`, time without a sighting
    /// waits for one.
    pub fn settle(&mut self, now: Nanos, is_final: bool) -> Vec<Charge> {
        let mut charges = Vec::new();
        self.locks.retain(|&id, lock| {
            let stays = !is_final
                && (lock.waiters > 0 || lock.episodes > 0 || now < lock.last_waited + LINGER);
            lock.overcounted -= lock.measured.take_time(lock.overcounted);

            // While a holder is still being looked for, the time is not for the last one that was
            // caught.
            if stays && lock.unsighted > 0 && !lock.measured.has_samples() {
                return true;
            }
            let limits = Limits {
                per_sample: None,
                carried: if stays { PATIENCE } else { 0 },
            };
            charges.extend(lock.measured.settle(limits, &[]).into_iter().map(|share| {
                let (tid, stack) = share.place.flatten().unzip();
                let microseconds = (share.length + MICROSECOND / 2) / MICROSECOND;
                Charge {
                    lock: id,
                    pid: lock.pid,
                    tid: tid.unwrap_or(lock.last_waiter),
                    stack,
                    microseconds,
                }
            }));
            stays
        });
        charges.retain(|charge| charge.microseconds > 0);
        charges
    }

    /// The most threads that have waited for each lock at once, since the last call.
    pub fn take_peaks(&mut self) -> impl Iterator<Item = (ObjectId, u32)> {
        let peaks = self
            .locks
            .iter_mut()
            .map(|(&id, lock)| (id, std::mem::take(&mut lock.most_waiters)));
        peaks.filter(|&(_, most)| most > 1)
    }

    /// The owner fields to watch, by pid, if they are not the same as last time.
    pub fn new_watch_list(&mut self) -> Option<Vec<(Tid, u64)>> {
        let mut locks: Vec<(&Contended, OwnerField)> = self
            .locks
            .values()
            .filter_map(|lock| Some((lock, lock.field?)))
            .collect();
        locks.sort_by_key(|(lock, _)| {
            std::cmp::Reverse((lock.unsighted, lock.waiters, lock.last_waited))
        });

        let mut list: Vec<(Tid, u64)> = locks
            .iter()
            .take(MAX_WATCHED)
            .map(|(lock, field)| (lock.pid, field.0))
            .collect();
        list.sort_unstable();
        (list != self.watched).then(|| {
            self.watched.clone_from(&list);
            list
        })
    }
}
