//! The live threads of a run, and the records of their time.
//!
//! A thread is *young* from its birth until it has the age that [`Rows`] asks for. Its time is held
//! back meanwhile, and goes to the shared row if the thread exits first or is still young after
//! [`HOLD_BACK`].

use super::account::{Account, Pools, Settlement};
use super::emitter::{Emitter, SHARED_TID};
use super::rows::Rows;
use super::stays::{EndedStay, MAX_LEVELS, Sighting, Stays};
use crate::model::record::Record;
use crate::model::{MICROSECOND, MILLISECOND, Micros, Nanos, ObjectId, SECOND, ThreadId};
use crate::session::observation::{Origin, Spacing};
use crate::sys::Tid;
use rustc_hash::{FxHashMap, FxHashSet};
use std::time::Duration;

/// The time of a young thread is held back for this long after its birth.
const HOLD_BACK: Nanos = SECOND;
/// CPU time that is in no thread's account starts the shared row only once it reaches this much.
/// Less is taken to be the last moments of known threads, after their last looks.
const LEAST_UNSEEN: Nanos = 20 * MILLISECOND;

pub struct Thread {
    pid: Tid,
    name: Option<String>,
    row: Option<ThreadId>,
    /// When it was born, for as long as it is young.
    young_since: Option<Nanos>,
    began_young: bool,
    pub account: Account,
    stays: Stays,
    /// The lock that it waits for.
    pub lock: Option<ObjectId>,
    /// For how long we have held it since the last record of that.
    pub unreported_stop: Duration,
}

impl Thread {
    fn is_young(&self) -> bool {
        self.young_since.is_some()
    }

    /// Waits for a CPU do not count. On a busy machine they would give a row to each thread that
    /// does a millisecond's work, and such a row has too few samples to place its time.
    fn come_of_age(&mut self, now: Nanos, least_age: Nanos) {
        let least_age = least_age + self.account.pools.time_queued();
        if self.young_since.is_some_and(|born| now >= born + least_age) {
            self.young_since = None;
        }
    }

    /// Its own row, which it gets now if it has none.
    fn ensure_row(&mut self, tid: Tid, rows: &mut Rows, emitter: &mut Emitter) -> ThreadId {
        if let Some(row) = self.row {
            return row;
        }

        let name = match &self.name {
            Some(name) => name.clone(),
            None => emitter.read_thread_name(self.pid, tid),
        };
        let row = rows.add(self.pid, tid, name, emitter);
        self.row = Some(row);
        row
    }

    fn record_stays(&self, stays: &[EndedStay], emitter: &mut Emitter) {
        if let (Some(row), false) = (self.row, self.is_young()) {
            stays.iter().for_each(|stay| emitter.add_stay(row, stay));
        }
    }

    /// Takes the unreported stop, rounded up.
    fn take_stop(&mut self) -> Micros {
        let stop = std::mem::take(&mut self.unreported_stop);
        stop.as_nanos().div_ceil(MICROSECOND.into()) as Micros
    }
}

#[derive(Default)]
pub struct Threads {
    live: FxHashMap<Tid, Thread>,
    /// The threads that have time to settle, and those that are young.
    unsettled: FxHashSet<Tid>,
    pub rows: Rows,
    /// The time and samples of the shared row.
    shared_pools: Pools,
    /// The CPU time that has been accounted for since the last gap.
    cpu_time: Nanos,
}

impl Threads {
    pub fn get(&self, tid: Tid) -> Option<&Thread> {
        self.live.get(&tid)
    }

    pub fn get_mut(&mut self, tid: Tid) -> Option<&mut Thread> {
        self.live.get_mut(&tid)
    }

    pub fn name_of(&self, tid: Tid) -> Option<String> {
        self.live.get(&tid)?.name.clone()
    }

    pub fn begin(&mut self, pid: Tid, tid: Tid, origin: Origin, emitter: &Emitter) {
        // The main thread of the root has its time to itself, however briefly it lives.
        let young_since = match origin {
            Origin::Born(at) | Origin::After(at) if tid != emitter.root.pid() => Some(at),
            _ => None,
        };
        let thread = Thread {
            pid,
            name: None,
            row: self.rows.claim(tid),
            young_since,
            began_young: young_since.is_some(),
            account: Account::new(origin, emitter.clock().resumed_at()),
            stays: Stays::default(),
            lock: None,
            unreported_stop: Duration::ZERO,
        };
        self.live.insert(tid, thread);
    }

    pub fn rename(&mut self, tid: Tid, name: String, emitter: &mut Emitter) {
        let Some(thread) = self.live.get_mut(&tid) else {
            return;
        };
        if thread.name.as_ref() == Some(&name) {
            return;
        }

        if let Some(row) = thread.row {
            let name = name.clone();
            emitter.push(Record::Rename { thread: row, name });
        }
        thread.name = Some(name);
    }

    /// The row of a live thread, which it gets now if it has none.
    pub fn own_row(&mut self, tid: Tid, emitter: &mut Emitter) -> Option<ThreadId> {
        let thread = self.live.get_mut(&tid)?;
        Some(thread.ensure_row(tid, &mut self.rows, emitter))
    }

    /// The row for a thread's counts, blocks and blame. The thread may have exited, or not have
    /// been reported yet.
    pub fn row_for(&mut self, pid: Tid, tid: Tid, emitter: &mut Emitter) -> ThreadId {
        let thread = self.live.get_mut(&tid);
        let own_row = thread.as_ref().and_then(|thread| thread.row);
        if let Some(row) = own_row.or(self.rows.parked(tid)) {
            return row;
        }

        let is_young = thread.as_ref().is_none_or(|thread| thread.is_young());
        let has_exited = thread.is_none() && self.rows.has_exited_without_row(tid);
        if tid == SHARED_TID || has_exited || (is_young && self.rows.are_scarce()) {
            return self.rows.shared(emitter);
        }

        match thread {
            Some(thread) => thread.ensure_row(tid, &mut self.rows, emitter),
            None => self.rows.add_unreported(pid, tid, emitter),
        }
    }

    /// As [`Threads::row_for`], where it matters that two threads are not one. A thread that has exited
    /// without a row gets one after all, unless rows are scarce.
    pub fn distinct_row_for(&mut self, pid: Tid, tid: Tid, emitter: &mut Emitter) -> ThreadId {
        let has_none = !self.live.contains_key(&tid) && self.rows.parked(tid).is_none();
        if has_none && self.rows.has_exited_without_row(tid) && !self.rows.are_scarce() {
            let row = self.rows.add_unreported(pid, tid, emitter);
            self.rows.exit(tid, row, emitter);
        }
        self.row_for(pid, tid, emitter)
    }

    /// Records the episodes that a look has begun or ended, unless the thread is young.
    pub fn record_episodes(&mut self, tid: Tid, emitter: &mut Emitter) {
        let Some(thread) = self.live.get_mut(&tid) else {
            return;
        };
        self.unsettled.insert(tid);
        self.cpu_time += thread.account.take_cpu_time();

        thread.come_of_age(emitter.now(), self.rows.least_age());
        if thread.is_young() {
            return;
        }

        let row = thread.ensure_row(tid, &mut self.rows, emitter);
        for ended in thread.account.ended_episodes.drain(..) {
            emitter.end_episode(row, tid, ended);
        }
        if let Some(episode) = thread.account.episode()
            && !episode.is_entered
        {
            emitter.enter_episode(row, tid, *episode);
            episode.is_entered = true;
        }
    }

    /// Records the stays that end because a thread is seen in this stack.
    pub fn add_sighting(&mut self, tid: Tid, seen: Sighting, period: Nanos, emitter: &mut Emitter) {
        if let Some(thread) = self.live.get_mut(&tid) {
            let calls_of = |stack| emitter.stacks.outermost(stack, MAX_LEVELS);
            let ended = thread.stays.add(seen, period, calls_of);
            thread.record_stays(&ended, emitter);
        }
    }

    pub fn mark_unsettled(&mut self, tid: Tid) {
        self.unsettled.insert(tid);
    }

    /// `total` is the CPU time of the processes by their own clocks. What is in no thread's account
    /// was used by threads that we never saw, and goes to the shared row.
    pub fn add_unseen(&mut self, total: Nanos, now: Nanos) {
        let unseen = total.saturating_sub(self.cpu_time);
        if unseen >= LEAST_UNSEEN || self.rows.has_shared() {
            self.shared_pools.add_unseen(unseen, now);
            self.cpu_time += unseen;
        }
    }

    /// Records the time and the exit of a thread whose account has been ended.
    pub fn end(&mut self, tid: Tid, at: Nanos, spacing: Spacing, emitter: &mut Emitter) {
        let Some(thread) = self.live.get_mut(&tid) else {
            return;
        };
        thread.come_of_age(at, self.rows.least_age());

        // A thread that was gone before its first look has nothing to show, and gets no row.
        if !thread.is_young() && (thread.row.is_some() || thread.account.has_time()) {
            self.record_episodes(tid, emitter);
        }
        self.settle_thread(tid, spacing, Settlement::Final, emitter);

        self.unsettled.remove(&tid);
        let Some(thread) = self.live.remove(&tid) else {
            return;
        };
        match thread.row {
            Some(row) => {
                self.rows.exit(tid, row, emitter);
                if thread.began_young {
                    self.rows.count_outlived();
                }
            }
            None => self.rows.exit_without_row(tid),
        }
    }

    /// Shares out the time that has been measured since the last call.
    pub fn settle(&mut self, spacing: Spacing, emitter: &mut Emitter) {
        let mut tids: Vec<Tid> = self.unsettled.iter().copied().collect();
        tids.sort_unstable();

        for tid in tids {
            self.record_episodes(tid, emitter);
            self.settle_thread(tid, spacing, Settlement::Interim, emitter);
        }
        let is_young = |tid: &Tid| self.live.get(tid).is_some_and(Thread::is_young);
        self.unsettled.retain(is_young);
        self.settle_shared(spacing, Settlement::Interim, emitter);
    }

    /// Accounts for all time up to now, at the end of the run or before a gap in it.
    pub fn close(&mut self, spacing: Spacing, emitter: &mut Emitter) {
        let mut tids: Vec<Tid> = self.live.keys().copied().collect();
        tids.sort_unstable();

        let now = emitter.now();
        for tid in tids {
            if let Some(thread) = self.live.get_mut(&tid) {
                thread.account.close(now);
            }
            self.record_episodes(tid, emitter);
            self.settle_thread(tid, spacing, Settlement::Final, emitter);
        }
        self.settle_shared(spacing, Settlement::Final, emitter);
    }

    /// After [`Threads::close`], records that nothing is known of any thread from now on. Their
    /// rows are kept for when the run goes on.
    pub fn forget(&mut self, emitter: &mut Emitter) {
        for (tid, thread) in self.live.drain() {
            if let Some(row) = thread.row {
                emitter.push(Record::Unknown(row));
                self.rows.park(tid, row);
            }
        }
        self.unsettled.clear();
        self.cpu_time = 0;
    }

    fn settle_thread(
        &mut self,
        tid: Tid,
        spacing: Spacing,
        settlement: Settlement,
        emitter: &mut Emitter,
    ) {
        let Some(thread) = self.live.get_mut(&tid) else {
            return;
        };
        if settlement == Settlement::Final {
            let ended = thread.stays.close();
            thread.record_stays(&ended, emitter);
        }

        self.cpu_time += thread.account.take_cpu_time();
        let stopped = thread.take_stop();
        let account = &mut thread.account;
        let now = emitter.now();

        match (thread.young_since, thread.row) {
            (None, Some(row)) => {
                let per_sample = Pools::usual_time_per_sample(spacing);
                for time in account.pools.settle(spacing, per_sample, now, settlement) {
                    emitter.add_placed_time(row, tid, time);
                }
                record_stop(row, stopped, emitter);
            }
            (Some(born), _) if settlement == Settlement::Final || now >= born + HOLD_BACK => {
                account.pools.move_into(&mut self.shared_pools);
                let episodes = std::mem::take(&mut account.ended_episodes);
                if episodes.is_empty() && stopped == 0 {
                    return;
                }

                let row = self.rows.shared(emitter);
                for ended in episodes {
                    emitter.end_episode(row, SHARED_TID, ended);
                }
                record_stop(row, stopped, emitter);
            }
            // It is not known yet which row the time will go to.
            _ => thread.unreported_stop = Duration::from_micros(stopped),
        }
    }

    fn settle_shared(&mut self, spacing: Spacing, settlement: Settlement, emitter: &mut Emitter) {
        let per_sample = if spacing.misses_brief_threads {
            spacing.running
        } else {
            Pools::usual_time_per_sample(spacing)
        };
        let now = emitter.now();
        self.shared_pools.assign_unexplained(now);
        self.shared_pools.move_unfound_sleep_to_queue(spacing, now);

        for time in self
            .shared_pools
            .settle(spacing, per_sample, now, settlement)
        {
            let row = self.rows.shared(emitter);
            emitter.add_placed_time(row, SHARED_TID, time);
        }
    }
}

fn record_stop(thread: ThreadId, length: Micros, emitter: &mut Emitter) {
    if length > 0 {
        emitter.push(Record::Stopped { thread, length });
    }
}
