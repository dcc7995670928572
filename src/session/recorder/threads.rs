//! The threads of a run, their rows in the profile, and the records of their time.
//!
//! A thread that is born during the run has its time to itself only once it has reached a certain
//! age. The others share one row, where the samples of the few that were hit speak for the many
//! that were not. That age rises as threads come and go, so the profile does not grow with them.

use super::account::{Account, Episode, Pools, Stretch};
use super::books::Books;
use crate::inspect::wait::Wait;
use crate::model::record::Record;
use crate::model::{MILLISECOND, Nanos, ObjectId, SECOND, StackId, ThreadId};
use crate::session::observation::{Origin, Spacing};
use crate::sys::Tid;
use rustc_hash::{FxHashMap, FxHashSet};
use std::time::Duration;

const SHARED_NAME: &str = "[short-lived threads]";
/// The age that a new thread needs at first. It is multiplied by four whenever so many rows have
/// outlived their threads.
const FIRST_AGE: Nanos = 20 * MILLISECOND;
const ROWS_FOR_A_STEP: u32 = 128;
/// The time of a thread that is still too young waits this long for it, and then goes to the shared
/// row.
const HOLD_BACK: Nanos = SECOND;
/// How many ids of threads without a row are remembered after their exit, for counts that come
/// late.
const REMEMBERED_EXITS: usize = 4096;
/// Less CPU time than this that no thread accounts for is only the ends of the threads that we
/// know.
const LEAST_UNSEEN: Nanos = 20 * MILLISECOND;

pub struct Thread {
    pub pid: Tid,
    name: Option<String>,
    pub row: Option<ThreadId>,
    /// When it was born, for as long as its time is not its own.
    young_since: Option<Nanos>,
    is_old: bool,
    pub account: Account,
    /// What it waits for, and in which stack since when.
    pub wait: Option<(Wait, StackId, Nanos)>,
    /// The lock that it waits for.
    pub lock: Option<ObjectId>,
    pub unreported_stop: Duration,
}

#[derive(Default)]
pub struct Threads {
    live: FxHashMap<Tid, Thread>,
    /// The threads that have time to settle, and those that are young.
    unsettled: FxHashSet<Tid>,
    /// The rows of threads that have exited, or that have not been reported yet.
    other_rows: FxHashMap<Tid, ThreadId>,
    exited: FxHashSet<ThreadId>,
    /// Threads that have exited without a row: the latest, and those before.
    rowless: [FxHashSet<Tid>; 2],
    rows: u32,
    /// How many rows of new threads have outlived them.
    spent_rows: u32,
    shared: Pools,
    shared_row: Option<ThreadId>,
    /// The CPU time that has been accounted for.
    used: Nanos,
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

    /// `since` is when the run began, or went on after a gap.
    pub fn begin(&mut self, pid: Tid, tid: Tid, origin: Origin, since: Nanos, books: &Books) {
        let young_since = match origin {
            Origin::Born(at) | Origin::After(at) if tid != books.root.pid() => Some(at),
            _ => None,
        };
        let thread = Thread {
            pid,
            name: None,
            row: self
                .other_rows
                .remove(&tid)
                .filter(|row| !self.exited.contains(row)),
            young_since,
            is_old: young_since.is_none(),
            account: Account::new(origin, since),
            wait: None,
            lock: None,
            unreported_stop: Duration::ZERO,
        };
        self.live.insert(tid, thread);
    }

    pub fn rename(&mut self, tid: Tid, name: String, books: &mut Books) {
        let Some(thread) = self
            .live
            .get_mut(&tid)
            .filter(|thread| thread.name.as_ref() != Some(&name))
        else {
            return;
        };
        books.records.extend(thread.row.map(|row| Record::Rename {
            thread: row,
            name: name.clone(),
        }));
        thread.name = Some(name);
    }

    fn least_age(&self) -> Nanos {
        FIRST_AGE << (2 * (self.spent_rows / ROWS_FOR_A_STEP).min(16))
    }

    fn add_row(&mut self, pid: Tid, tid: Tid, name: String, books: &mut Books) -> ThreadId {
        books.records.push(Record::Thread { pid, tid, name });
        self.rows += 1;
        ThreadId(self.rows - 1)
    }

    fn shared_row(&mut self, books: &mut Books) -> ThreadId {
        if self.shared_row.is_none() {
            let row = self.add_row(books.root.pid(), 0, SHARED_NAME.into(), books);
            books.records.push(Record::Exit(row));
            self.shared_row = Some(row);
        }
        self.shared_row.unwrap_or_default()
    }

    /// The row of a live thread, which it gets now if it has none.
    pub fn own_row(&mut self, tid: Tid, books: &mut Books) -> Option<ThreadId> {
        let thread = self.live.get(&tid)?;
        if thread.row.is_none() {
            let (pid, name) = (
                thread.pid,
                thread
                    .name
                    .clone()
                    .unwrap_or_else(|| books.thread_name(thread.pid, tid)),
            );
            let row = self.add_row(pid, tid, name, books);
            self.live.get_mut(&tid)?.row = Some(row);
        }
        self.live.get(&tid)?.row
    }

    /// The row for a thread's counts, blocks and blame. It may have exited, or not have been
    /// reported yet.
    pub fn row_for(&mut self, pid: Tid, tid: Tid, books: &mut Books) -> ThreadId {
        let thread = self.live.get(&tid);
        if let Some(row) = thread
            .and_then(|thread| thread.row)
            .or(self.other_rows.get(&tid).copied())
        {
            return row;
        }

        let is_young = thread.is_none_or(|thread| thread.young_since.is_some());
        let has_exited =
            tid == 0 || (thread.is_none() && self.rowless.iter().any(|tids| tids.contains(&tid)));
        if has_exited || (is_young && self.spent_rows >= ROWS_FOR_A_STEP) {
            return self.shared_row(books);
        }

        self.own_row(tid, books).unwrap_or_else(|| {
            let row = self.add_row(pid, tid, books.thread_name(pid, tid), books);
            self.other_rows.insert(tid, row);
            self.spent_rows += 1;
            row
        })
    }

    /// Records the episodes that a look has begun or ended.
    pub fn record_episodes(&mut self, tid: Tid, books: &mut Books) {
        let least_age = self.least_age();
        let Some(thread) = self.live.get_mut(&tid) else {
            return;
        };
        self.unsettled.insert(tid);
        self.used += std::mem::take(&mut thread.account.used);

        thread
            .young_since
            .take_if(|&mut born| books.now() >= born + least_age);
        if thread.young_since.is_some() {
            return;
        }

        let Some(row) = self.own_row(tid, books) else {
            return;
        };
        let Some(Thread { account, .. }) = self.live.get_mut(&tid) else {
            return;
        };
        account
            .over
            .drain(..)
            .for_each(|(episode, until)| books.end_episode(row, tid, episode, until));
        account
            .episode()
            .filter(|episode| !episode.is_entered)
            .into_iter()
            .for_each(|episode| {
                books.enter(row, tid, *episode);
                episode.is_entered = true;
            });
    }

    pub fn mark_unsettled(&mut self, tid: Tid) {
        self.unsettled.insert(tid);
    }

    /// Takes in the CPU time of the processes by their own clocks. What no thread accounts for,
    /// unseen ones have used.
    pub fn add_unseen(&mut self, total: Nanos, now: Nanos) {
        let unseen = total.saturating_sub(self.used);
        if unseen >= LEAST_UNSEEN || self.shared_row.is_some() {
            self.shared.add_unseen(unseen, now);
            self.used += unseen;
        }
    }

    /// Records the time of a thread whose account has been ended.
    pub fn end(&mut self, tid: Tid, at: Nanos, spacing: Spacing, books: &mut Books) {
        let least_age = self.least_age();
        let Some(thread) = self.live.get_mut(&tid) else {
            return;
        };
        thread
            .young_since
            .take_if(|&mut born| at >= born + least_age);

        // One that was gone before its first look has nothing to show.
        if thread.young_since.is_none() && (thread.row.is_some() || thread.account.has_time()) {
            self.record_episodes(tid, books);
        }
        self.settle_thread(tid, spacing, true, books);

        self.unsettled.remove(&tid);
        let Some(thread) = self.live.remove(&tid) else {
            return;
        };
        if let Some(row) = thread.row {
            books.records.push(Record::Exit(row));
            self.other_rows.insert(tid, row);
            self.exited.insert(row);
            self.spent_rows += u32::from(!thread.is_old);
        } else {
            if self.rowless[0].len() >= REMEMBERED_EXITS {
                self.rowless.swap(0, 1);
                self.rowless[0].clear();
            }
            self.rowless[0].insert(tid);
        }
    }

    /// Shares out the time that has been measured since the last call.
    pub fn settle(&mut self, spacing: Spacing, books: &mut Books) {
        let mut tids: Vec<Tid> = self.unsettled.iter().copied().collect();
        tids.sort_unstable();

        for tid in tids {
            self.record_episodes(tid, books);
            self.settle_thread(tid, spacing, false, books);
        }
        self.unsettled.retain(|tid| {
            self.live
                .get(tid)
                .is_some_and(|thread| thread.young_since.is_some())
        });
        self.settle_shared(spacing, false, books);
    }

    /// Accounts for all time up to now, and forgets the threads. Their rows stay, in case the run
    /// goes on.
    pub fn close(&mut self, spacing: Spacing, books: &mut Books) {
        let mut tids: Vec<Tid> = self.live.keys().copied().collect();
        tids.sort_unstable();

        for tid in tids {
            self.live.entry(tid).and_modify(|thread| {
                thread.account.close(books.now());
                let last = thread
                    .account
                    .episode()
                    .map(|episode| (*episode, books.now()));
                thread
                    .account
                    .over
                    .extend(last.filter(|(episode, _)| !episode.is_entered));
                thread
                    .account
                    .episode()
                    .into_iter()
                    .for_each(|episode| episode.is_entered = true);
            });
            self.record_episodes(tid, books);
            self.settle_thread(tid, spacing, true, books);
        }
        self.settle_shared(spacing, true, books);
    }

    /// After [`Threads::close`], says that nothing is known of any thread from now on.
    pub fn forget(&mut self, books: &mut Books) {
        for (tid, thread) in self.live.drain() {
            books.records.extend(thread.row.map(Record::Unknown));
            self.other_rows.extend(thread.row.map(|row| (tid, row)));
        }
        self.unsettled.clear();
        self.used = 0;
    }

    fn settle_thread(&mut self, tid: Tid, spacing: Spacing, is_final: bool, books: &mut Books) {
        let Some(thread) = self.live.get_mut(&tid) else {
            return;
        };
        self.used += std::mem::take(&mut thread.account.used);
        let stopped = std::mem::take(&mut thread.unreported_stop)
            .as_nanos()
            .div_ceil(1000) as u64;

        let row = match (thread.young_since, thread.row) {
            (None, Some(row)) => {
                let stretches = thread.account.pools.settle(
                    spacing,
                    Pools::usual_reach(spacing),
                    books.now(),
                    is_final,
                );
                stretches
                    .into_iter()
                    .for_each(|stretch| books.spend(row, tid, stretch));
                Some(row)
            }
            (Some(born), _) if is_final || books.now() >= born + HOLD_BACK => {
                thread.account.pools.pour_into(&mut self.shared);
                let over: Vec<(Episode, Nanos)> = std::mem::take(&mut thread.account.over);
                let row = (!over.is_empty() || stopped > 0).then(|| self.shared_row(books));
                for ((episode, until), row) in over.into_iter().zip(row.iter().cycle()) {
                    books.end_episode(*row, 0, episode, until);
                }
                row
            }
            _ => return thread.unreported_stop = Duration::from_micros(stopped),
        };
        books
            .records
            .extend(row.filter(|_| stopped > 0).map(|row| Record::Stopped {
                thread: row,
                length: stopped,
            }));
    }

    fn settle_shared(&mut self, spacing: Spacing, is_final: bool, books: &mut Books) {
        let reach = if spacing.misses_brief_threads {
            spacing.running
        } else {
            Pools::usual_reach(spacing)
        };
        self.shared.explain(books.now());

        let stretches: Vec<Stretch> = self.shared.settle(spacing, reach, books.now(), is_final);
        for stretch in stretches {
            let row = self.shared_row(books);
            books.spend(row, 0, stretch);
        }
    }
}
