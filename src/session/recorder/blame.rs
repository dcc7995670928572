//! Charging the time that threads wait for a lock to the stack of the thread that holds it.
//!
//! A stack is blamed only if the lock named its thread at the instant of that stack. Each such
//! sighting weighs as much as the waiting that the looks have seen since the last one, and the
//! sightings share the waiting that was measured.

use super::account::{Limits, Pool, Settlement};
use super::clock::round_to_micros;
use crate::inspect::wait::{Kind, OwnerField, Wait};
use crate::model::{MICROSECOND, Micros, Nanos, ObjectId, SECOND, StackId};
use crate::session::WatchList;
use crate::sys::Tid;
use std::cmp::Reverse;
use std::collections::BTreeMap;

/// The most locks whose holders are followed at once. Each lengthens every read a little.
const MAX_WATCHED: usize = 16;
/// A lock is watched for this long after its last waiter.
const LINGER: Nanos = 2 * SECOND;
/// If a mutex's holder is not caught for this long, the time goes to an unknown holder.
const PATIENCE: Nanos = 10 * SECOND;

/// A thread that held a lock, and where it was.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct HolderStack {
    pub tid: Tid,
    pub stack: StackId,
}

/// What a tick saw of a lock's holder.
pub enum Sighting {
    /// One holder at least. A lock can change hands within a tick.
    Caught(Vec<HolderStack>),
    Missed,
    /// The holder is no thread that we follow, or the lock does not record it.
    NotFollowed,
}

/// Time for which other threads waited for a lock that this one held.
pub struct Charge {
    pub lock: ObjectId,
    pub pid: Tid,
    pub tid: Tid,
    /// `None` for a holder that is not known. The thread is then the last waiter.
    pub stack: Option<StackId>,
    pub length: Micros,
}

/// The locks that threads wait for, or have lately waited for.
#[derive(Default)]
pub struct Blame {
    locks: BTreeMap<ObjectId, ContendedLock>,
    watched: WatchList,
}

impl Blame {
    /// Notes that a look has found a thread waiting.
    pub fn add_waiter(&mut self, lock: ObjectId, pid: Tid, tid: Tid, wait: &Wait) {
        let lock = self.locks.entry(lock).or_default();
        lock.pid = pid;
        lock.owner_field = wait.owner_field.or(lock.owner_field);
        lock.is_mutex = wait.object.kind == Kind::Mutex;
        lock.last_waiter = tid;
        lock.waiters += 1;
    }

    pub fn remove_waiter(&mut self, lock: ObjectId) {
        if let Some(lock) = self.locks.get_mut(&lock) {
            lock.waiters -= 1;
        }
    }

    /// Adds waiting that has been measured.
    pub fn add_time(&mut self, lock: ObjectId, tid: Tid, length: Nanos) {
        let lock = self.locks.entry(lock).or_default();
        lock.last_waiter = tid;
        lock.measured.add_time(length, 0);
    }

    /// Adds an episode of waiting that began `ago`, and goes on with the clock.
    pub fn enter_episode(&mut self, lock: ObjectId, tid: Tid, ago: Nanos) {
        self.add_time(lock, tid, ago);
        if let Some(lock) = self.locks.get_mut(&lock) {
            lock.episodes += 1;
        }
    }

    /// Notes that an episode of waiting ended `ago`.
    pub fn leave_episode(&mut self, lock: ObjectId, ago: Nanos) {
        if let Some(lock) = self.locks.get_mut(&lock) {
            lock.episodes -= 1;
            lock.overcounted += ago;
        }
    }

    /// Adds the time of the episodes that go on. It must come before all else of a tick.
    pub fn pass_time(&mut self, elapsed: Nanos) {
        for lock in self.locks.values_mut() {
            lock.measured.add_time(lock.episodes * elapsed, 0);
        }
    }

    /// Adds what a tick has seen of the holders, for the `elapsed` time up to `now`.
    /// `find_holders` is asked about each lock that needs a sighting, by its pid and owner field.
    pub fn add_sightings(
        &mut self,
        now: Nanos,
        elapsed: Nanos,
        mut find_holders: impl FnMut(Tid, OwnerField) -> Sighting,
    ) {
        for lock in self.locks.values_mut() {
            lock.count_waiters(now, elapsed);
            if lock.since_sighting == 0 {
                continue;
            }

            let sighting = match lock.owner_field {
                Some(field) => find_holders(lock.pid, field),
                None => Sighting::NotFollowed,
            };
            match sighting {
                Sighting::Caught(holders) => {
                    lock.add_holders(holders.into_iter().map(Some), now);
                }
                Sighting::Missed if lock.can_wait_for_sighting() => {}
                Sighting::Missed | Sighting::NotFollowed => {
                    lock.add_holders(std::iter::once(None), now);
                }
            }
        }
    }

    /// Shares out the waiting that has been measured, and drops the locks that have become quiet.
    /// Until the final settlement, time without a sighting waits for one.
    pub fn settle(&mut self, now: Nanos, settlement: Settlement) -> Vec<Charge> {
        let mut charges = Vec::new();
        self.locks.retain(|&id, lock| {
            let stays = settlement == Settlement::Interim && lock.is_active(now);
            lock.overcounted -= lock.measured.take_time(lock.overcounted);

            // While a holder is still being looked for, the time is not for the last one that was
            // caught.
            if stays && lock.since_sighting > 0 && !lock.measured.has_samples() {
                return true;
            }
            let carried = if stays { PATIENCE } else { 0 };
            lock.charge_holders(id, carried, &mut charges);
            stays
        });
        charges
    }

    /// The most threads that have waited for each lock at once since the last call, where that is
    /// more than one.
    pub fn take_peaks(&mut self) -> impl Iterator<Item = (ObjectId, u32)> {
        self.locks.iter_mut().filter_map(|(&id, lock)| {
            let most = std::mem::take(&mut lock.most_waiters);
            (most > 1).then_some((id, most))
        })
    }

    /// The owner fields of the most contended locks, if they are not the same as last time.
    pub fn new_watch_list(&mut self) -> Option<WatchList> {
        let mut candidates = Vec::new();
        for lock in self.locks.values() {
            if let Some(OwnerField(address)) = lock.owner_field {
                candidates.push((lock, address));
            }
        }
        candidates.sort_by_key(|(lock, _)| {
            Reverse((lock.since_sighting, lock.waiters, lock.last_waited))
        });

        let chosen = candidates.iter().take(MAX_WATCHED);
        let mut list: WatchList = chosen.map(|&(lock, address)| (lock.pid, address)).collect();
        list.sort_unstable();
        if list == self.watched {
            return None;
        }
        self.watched.clone_from(&list);
        Some(list)
    }
}

#[derive(Default)]
struct ContendedLock {
    pid: Tid,
    owner_field: Option<OwnerField>,
    is_mutex: bool,
    /// How many threads the looks find waiting, and the most since that was last reported.
    waiters: u32,
    most_waiters: u32,
    /// The time of an unknown holder is listed under this thread.
    last_waiter: Tid,
    /// When a tick last found a waiter.
    last_waited: Nanos,
    /// The waiting that the looks have seen since the last sighting, summed over the waiters.
    since_sighting: Nanos,
    /// How many threads are in episodes of waiting for the lock.
    episodes: u64,
    /// The time that episodes were counted for after their ends, which we learn of late.
    overcounted: Nanos,
    /// The measured waiting, with the sightings as its samples. `None` is an unknown holder.
    measured: Pool<Option<HolderStack>>,
}

impl ContendedLock {
    fn is_active(&self, now: Nanos) -> bool {
        self.waiters > 0 || self.episodes > 0 || now < self.last_waited + LINGER
    }

    fn count_waiters(&mut self, now: Nanos, elapsed: Nanos) {
        self.since_sighting += u64::from(self.waiters) * elapsed;
        self.most_waiters = self.most_waiters.max(self.waiters);
        if self.waiters > 0 {
            self.last_waited = now;
        }
    }

    /// Whether the time may go to the next holder that is caught. An rwlock that names nobody is
    /// held by readers, for whom its next writer must not pay.
    fn can_wait_for_sighting(&self) -> bool {
        self.is_mutex && self.since_sighting < u64::from(self.waiters.max(1)) * PATIENCE
    }

    /// Gives the holders equal parts of the waiting since the last sighting.
    fn add_holders(
        &mut self,
        holders: impl ExactSizeIterator<Item = Option<HolderStack>>,
        now: Nanos,
    ) {
        let part = std::mem::take(&mut self.since_sighting) / holders.len() as u64;
        let weight = part.div_ceil(MICROSECOND);
        for holder in holders {
            self.measured.add_sample(holder, now, weight);
        }
    }

    /// `carried` is as [`Limits::carried`].
    fn charge_holders(&mut self, id: ObjectId, carried: Nanos, charges: &mut Vec<Charge>) {
        let limits = Limits {
            per_sample: None,
            carried,
        };
        for share in self.measured.settle(limits, &[]) {
            let holder = share.place.flatten();
            let length = round_to_micros(share.length);
            if length > 0 {
                charges.push(Charge {
                    lock: id,
                    pid: self.pid,
                    tid: holder.map_or(self.last_waiter, |holder| holder.tid),
                    stack: holder.map(|holder| holder.stack),
                    length,
                });
            }
        }
    }
}
