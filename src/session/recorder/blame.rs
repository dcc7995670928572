//! Charging the time that threads wait for a lock to the stack of the thread that holds it.
//!
//! A stack is blamed if the lock named its thread at the instant of that stack. Where the lock names
//! nobody, a stack is *likely* the holder's if it has a guard, or if its thread is the next to wake
//! a waiter. Each such sighting weighs as much as the waiting that the looks have seen since the last
//! one, and the sightings share the waiting that was measured.

use super::account::{Limits, Pool, Settlement};
use super::clock::round_to_micros;
use crate::inspect::wait::{Kind, Object, OwnerField, SpunLock, Wait};
use crate::model::{MICROSECOND, MILLISECOND, Micros, Nanos, ObjectId, SECOND, StackId};
use crate::session::WatchList;
use crate::sys::Tid;
use rustc_hash::FxHashSet;
use std::cmp::Reverse;
use std::collections::BTreeMap;

/// The most locks whose holders are followed at once. Each lengthens every read a little.
const MAX_WATCHED: usize = 16;
/// A lock is watched for this long after its last waiter.
const LINGER: Nanos = 2 * SECOND;
/// If a mutex's holder is not caught for this long, the time goes to an unknown holder.
const PATIENCE: Nanos = 10 * SECOND;
/// No look tells when a thread stops spinning, so holders are looked for for this long after a sample.
const SPINNER_STAYS: Nanos = 100 * MILLISECOND;
/// The waiting that a sample of a spinner stands for, at the usual rate.
const SPINNER_WEIGHT: Nanos = 10 * MILLISECOND;
/// Not every guard can be found. So one that is found speaks only for so many ticks before it.
const TICKS_FOR_A_GUARD: u32 = 5;

/// A thread that held a lock, and where it was.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct HolderStack {
    pub pid: Tid,
    pub tid: Tid,
    pub stack: StackId,
    /// The lock itself has not named the thread.
    pub is_likely: bool,
}

impl HolderStack {
    pub fn named(pid: Tid, tid: Tid, stack: StackId) -> HolderStack {
        HolderStack {
            pid,
            tid,
            stack,
            is_likely: false,
        }
    }

    pub fn likely(pid: Tid, tid: Tid, stack: StackId) -> HolderStack {
        HolderStack {
            is_likely: true,
            ..HolderStack::named(pid, tid, stack)
        }
    }
}

/// What can tell who holds a lock.
#[derive(Default)]
pub struct Telltales {
    pub pid: Tid,
    pub owner_field: Option<OwnerField>,
    /// The lock, if a waiter has found that only guards can tell.
    pub guarded: Option<Object>,
}

impl Telltales {
    /// The word that is read along with stacks. Without an owner field, its value tells nothing.
    fn watched_word(&self) -> Option<u64> {
        let owner_field = self.owner_field.map(|OwnerField(address)| address);
        owner_field.or(self.guarded.as_ref().and_then(|lock| lock.address))
    }
}

/// What a tick saw of a lock's holder.
pub enum Sighting {
    /// One holder at least. A lock can change hands within a tick.
    Caught(Vec<HolderStack>),
    Missed,
    /// The lock names no thread that we follow. These are the ones that have guards for it.
    Guarded(Vec<HolderStack>),
}

/// Time for which other threads waited for a lock that this one held.
pub struct Charge {
    pub lock: ObjectId,
    pub pid: Tid,
    pub tid: Tid,
    /// `None` for a holder that is not known. The thread is then the last waiter.
    pub stack: Option<StackId>,
    pub is_likely: bool,
    pub length: Micros,
}

/// The locks that threads wait for, or have lately waited for.
#[derive(Default)]
pub struct Blame {
    locks: BTreeMap<ObjectId, ContendedLock>,
    watched: WatchList,
    guarded_pids: FxHashSet<Tid>,
}

impl Blame {
    /// Notes that a look has found a thread waiting.
    pub fn add_waiter(&mut self, lock: ObjectId, pid: Tid, tid: Tid, wait: &Wait) {
        let lock = self.locks.entry(lock).or_default();
        let telltales = &mut lock.telltales;
        telltales.pid = pid;
        telltales.owner_field = wait.owner_field.or(telltales.owner_field);
        if wait.unowned_lock().is_some() {
            telltales.guarded.get_or_insert_with(|| wait.object.clone());
        }
        lock.is_mutex = matches!(wait.object.kind, Kind::Mutex | Kind::Gil);
        lock.last_waiter = tid;
        lock.waiters += 1;
    }

    /// Notes that a sample has found a thread spinning.
    pub fn add_spinner(&mut self, id: ObjectId, pid: Tid, spun: &SpunLock, now: Nanos) {
        let lock = self.locks.entry(id).or_default();
        lock.telltales.pid = pid;
        if spun.needs_guards {
            lock.telltales
                .guarded
                .get_or_insert_with(|| spun.object.clone());
            lock.spun_until = now + SPINNER_STAYS;

            // A holder whose guard cannot be found must not leave its share to one whose guard can.
            if now >= lock.last_guarded + SPINNER_STAYS {
                lock.since_sighting += SPINNER_WEIGHT;
            }
        }
        lock.last_waited = now;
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

    /// Whether guards are needed to tell who holds some lock of this process.
    pub fn needs_guards(&self, pid: Tid) -> bool {
        self.guarded_pids.contains(&pid)
    }

    /// Adds what a tick has seen of the holders, for the `elapsed` time up to `now`.
    /// `find_holders` is asked about each lock that needs a sighting. `has_wakings` says that
    /// [`Blame::add_release`] may yet tell what it cannot.
    pub fn add_sightings(
        &mut self,
        now: Nanos,
        elapsed: Nanos,
        has_wakings: bool,
        mut find_holders: impl FnMut(&Telltales) -> Sighting,
    ) {
        self.guarded_pids.clear();
        for lock in self.locks.values_mut() {
            if lock.telltales.guarded.is_some() {
                self.guarded_pids.insert(lock.telltales.pid);
            }
            lock.count_waiters(now, elapsed);
            if lock.since_sighting > 0 {
                lock.add_sighting(find_holders(&lock.telltales), now);
            } else if now < lock.spun_until
                && let Sighting::Guarded(holders) = find_holders(&lock.telltales)
                && !holders.is_empty()
            {
                // A tick without a holder does not count, since nobody may be spinning then.
                let holders = Vec::from_iter(holders.into_iter().map(Some));
                lock.add_holders(&holders, elapsed, now);
                lock.last_guarded = now;
            }

            let is_overdue = |untold: &Untold| match has_wakings {
                true => now >= untold.since + PATIENCE,
                false => untold.ticks >= TICKS_FOR_A_GUARD,
            };
            if lock.untold.as_ref().is_some_and(is_overdue) {
                lock.tell(&[None], now);
            }
        }
    }

    /// The first tick of the waiting for which nothing has told the holder yet.
    pub fn untold_since(&self, lock: ObjectId) -> Option<Nanos> {
        Some(self.locks.get(&lock)?.untold.as_ref()?.since)
    }

    /// Gives that waiting to the stacks of a thread that has woken a waiter, if it has any.
    pub fn add_release(&mut self, lock: ObjectId, holders: &[Option<HolderStack>], now: Nanos) {
        if let Some(lock) = self.locks.get_mut(&lock).filter(|_| !holders.is_empty()) {
            lock.tell(holders, now);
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
            let is_looking =
                lock.since_sighting > 0 || lock.untold.is_some() || now < lock.spun_until;
            if stays && is_looking && !lock.measured.has_samples() {
                return true;
            }
            if !stays {
                lock.tell(&[None], now);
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

    /// The words to watch for the most contended locks, if they are not the same as last time.
    pub fn new_watch_list(&mut self) -> Option<WatchList> {
        let mut candidates = Vec::new();
        for lock in self.locks.values() {
            if let Some(address) = lock.telltales.watched_word() {
                candidates.push((lock, address));
            }
        }
        candidates.sort_by_key(|(lock, _)| {
            Reverse((lock.since_sighting, lock.waiters, lock.last_waited))
        });

        let chosen = candidates.iter().take(MAX_WATCHED);
        let mut list: WatchList = chosen
            .map(|&(lock, address)| (lock.telltales.pid, address))
            .collect();
        list.sort_unstable();
        if list == self.watched {
            return None;
        }
        self.watched.clone_from(&list);
        Some(list)
    }
}

/// Waiting for a lock that has named nobody, summed over the waiters.
struct Untold {
    waiting: Nanos,
    /// The first of the ticks that have seen it, and their number.
    since: Nanos,
    ticks: u32,
}

#[derive(Default)]
struct ContendedLock {
    telltales: Telltales,
    is_mutex: bool,
    /// How many threads the looks find waiting, and the most since that was last reported.
    waiters: u32,
    most_waiters: u32,
    /// The time of an unknown holder is listed under this thread.
    last_waiter: Tid,
    /// When a tick last found a waiter.
    last_waited: Nanos,
    spun_until: Nanos,
    /// When a guard last told its holder.
    last_guarded: Nanos,
    /// The waiting that the looks have seen since the last sighting, summed over the waiters.
    since_sighting: Nanos,
    untold: Option<Untold>,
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

    fn add_sighting(&mut self, sighting: Sighting, now: Nanos) {
        let known = |holders: Vec<HolderStack>| Vec::from_iter(holders.into_iter().map(Some));
        let guarded = match sighting {
            Sighting::Caught(holders) => {
                let waiting = std::mem::take(&mut self.since_sighting);
                return self.add_holders(&known(holders), waiting, now);
            }
            Sighting::Missed if self.can_wait_for_sighting() => return,
            Sighting::Missed => Vec::new(),
            Sighting::Guarded(holders) => known(holders),
        };

        let is_long_untold = |untold: &Untold| untold.ticks >= TICKS_FOR_A_GUARD;
        if !guarded.is_empty() && self.untold.as_ref().is_some_and(is_long_untold) {
            self.tell(&[None], now);
        }
        let untold = self.untold.get_or_insert(Untold {
            waiting: 0,
            since: now,
            ticks: 0,
        });
        untold.waiting += std::mem::take(&mut self.since_sighting);
        untold.ticks += 1;
        if !guarded.is_empty() {
            self.tell(&guarded, now);
            self.last_guarded = now;
        }
    }

    /// Gives the untold waiting to these holders.
    fn tell(&mut self, holders: &[Option<HolderStack>], now: Nanos) {
        if let Some(untold) = self.untold.take() {
            self.add_holders(holders, untold.waiting, now);
        }
    }

    /// Gives the holders equal parts of some waiting.
    fn add_holders(&mut self, holders: &[Option<HolderStack>], waiting: Nanos, now: Nanos) {
        let weight = (waiting / holders.len() as u64).div_ceil(MICROSECOND);
        for &holder in holders {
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
                    pid: holder.map_or(self.telltales.pid, |holder| holder.pid),
                    tid: holder.map_or(self.last_waiter, |holder| holder.tid),
                    stack: holder.map(|holder| holder.stack),
                    is_likely: holder.is_some_and(|holder| holder.is_likely),
                    length,
                });
            }
        }
    }
}
