//! Looking for deadlocks among the waits that the looks have found. Each is recorded once.

use super::emitter::Emitter;
use super::sleepers::Sleepers;
use super::threads::Threads;
use crate::inspect::ThreadWait;
use crate::inspect::deadlock::Deadlock;
use crate::inspect::wait::{Holder, Kind, Wait};
use crate::model::record::{Record, Stuck};
use crate::model::{MILLISECOND, Nanos, StackId};
use crate::sys::Tid;
use rustc_hash::{FxHashMap, FxHashSet};

/// How often deadlocks are looked for, among threads that have waited at least this long.
const SEARCH_INTERVAL: Nanos = 250 * MILLISECOND;

/// The wait that a thread is in.
pub struct OngoingWait {
    pub pid: Tid,
    pub wait: Wait,
    pub stack: StackId,
    pub since: Nanos,
}

pub struct DeadlockSearch {
    /// The waits that could be part of a deadlock, by thread.
    suspects: FxHashMap<Tid, OngoingWait>,
    reported: FxHashSet<Deadlock>,
    last_search: Nanos,
}

impl DeadlockSearch {
    pub fn new(start: Nanos) -> DeadlockSearch {
        DeadlockSearch {
            suspects: FxHashMap::default(),
            reported: FxHashSet::default(),
            last_search: start,
        }
    }

    pub fn begin_wait(&mut self, tid: Tid, ongoing: OngoingWait) {
        if can_be_deadlocked(&ongoing.wait) {
            self.suspects.insert(tid, ongoing);
        }
    }

    pub fn end_wait(&mut self, tid: Tid) {
        self.suspects.remove(&tid);
    }

    pub fn forget_waits(&mut self) {
        self.suspects.clear();
    }

    pub fn search_if_due(
        &mut self,
        sleepers: &Sleepers,
        threads: &mut Threads,
        emitter: &mut Emitter,
    ) {
        let now = emitter.now();
        if now >= self.last_search + SEARCH_INTERVAL {
            self.search(SEARCH_INTERVAL, sleepers, threads, emitter);
            self.last_search = now;
        }
    }

    /// Searches among all waits, however new, as is needed at the end of the run.
    pub fn search_all(
        &mut self,
        sleepers: &Sleepers,
        threads: &mut Threads,
        emitter: &mut Emitter,
    ) {
        self.search(0, sleepers, threads, emitter);
    }

    fn search(
        &mut self,
        least_wait: Nanos,
        sleepers: &Sleepers,
        threads: &mut Threads,
        emitter: &mut Emitter,
    ) {
        let now = emitter.now();
        let mut waits = Vec::new();
        let mut claims = FxHashMap::default();
        for (&tid, suspect) in &mut self.suspects {
            if now.saturating_sub(suspect.since) >= least_wait {
                // A lock can change hands while its waiter sleeps on.
                emitter
                    .inspector
                    .refresh_wait(suspect.pid, &mut suspect.wait);
                let pid = suspect.pid;
                let claims = claims.entry(pid).or_insert_with(|| sleepers.claims(pid));
                claims.explain(&mut suspect.wait);
                waits.push(ThreadWait {
                    pid: suspect.pid,
                    tid,
                    wait: &suspect.wait,
                });
            }
        }

        let likely = emitter.inspector.find_likely_deadlocks(&waits);
        let proved = emitter.inspector.find_deadlocks(waits);
        self.record(proved, Record::Deadlock, threads, emitter);
        self.record(likely, Record::LikelyDeadlock, threads, emitter);
    }

    fn record(
        &mut self,
        deadlocks: Vec<Deadlock>,
        record_of: fn(Vec<Stuck>) -> Record,
        threads: &mut Threads,
        emitter: &mut Emitter,
    ) {
        for deadlock in deadlocks {
            if self.reported.insert(deadlock.clone()) {
                let describe = |&tid: &Tid| self.describe_stuck(tid, threads, emitter);
                let stuck = deadlock.iter().filter_map(describe).collect();
                emitter.push(record_of(stuck));
            }
        }
    }

    fn describe_stuck(
        &self,
        tid: Tid,
        threads: &mut Threads,
        emitter: &mut Emitter,
    ) -> Option<Stuck> {
        let row = threads.own_row(tid, emitter)?;
        let suspect = self.suspects.get(&tid)?;
        Some(Stuck {
            thread: row,
            stack: suspect.stack,
            description: suspect.wait.describe(|tid| threads.name_of(tid)),
        })
    }
}

fn can_be_deadlocked(wait: &Wait) -> bool {
    let has_holder = wait.object.kind.is_lock() || wait.object.kind == Kind::Join;
    (has_holder && !wait.timed) || wait.holder == Holder::Refused
}
