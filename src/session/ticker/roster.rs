//! The processes and threads that we follow, and which of the threads the next tick has to look at.

use super::switches::Switches;
use super::thread::{Coverage, FollowedThread};
use crate::budget::{Budget, CpuTimer};
use crate::model::{Nanos, SECOND};
use crate::session::observation::{Observation, Origin, Seen};
use crate::sys::Tid;
use crate::target::Process;
use log::trace;
use rustc_hash::{FxHashMap, FxHashSet};
use std::collections::BTreeSet;
use std::sync::Arc;

/// Listing the threads of a process may take one part in this many of a CPU.
const LISTING_SHARE: u64 = 20;
/// Once a thread has come or gone, others are expected to for this long.
const CHURN_MEMORY: Nanos = SECOND;
/// For this long, the samples of a child that has mapped no code are unwound with the code of its
/// parent.
const FORK_MEMORY: Nanos = SECOND / 5;

#[derive(Default)]
pub struct Roster {
    pub processes: FxHashMap<Tid, FollowedProcess>,
    /// The threads of those processes, and of the `newborn`.
    pub threads: FxHashMap<Tid, FollowedThread>,
    /// The threads that the next tick looks at. The others are dormant: see [`super::dormant`].
    pub due: BTreeSet<Tid>,
    /// Children that are known by their records alone so far, and are not in `processes`.
    pub newborn: FxHashSet<Tid>,
    /// Young children that still run the code of a followed process, by pid. Their samples are
    /// unwound with that process's modules, because a child may have exited by then, and its own
    /// memory can no longer be read.
    pub forks: FxHashMap<Tid, Fork>,
    /// What has been seen since the last tick.
    pub observations: Vec<Observation>,
    /// A thread has exited since the CPU clocks of the processes were last read.
    pub has_lost_thread: bool,
}

pub struct Fork {
    /// The followed process whose code the child runs.
    pub ancestor: Tid,
    pub born_at: Nanos,
}

pub struct FollowedProcess {
    pub process: Arc<Process>,
    pub tids: FxHashSet<Tid>,
    /// How many of its threads no feed tells of.
    pub uncovered: usize,
    /// The switches of all its threads have been recorded since the last sweep, so none can have
    /// run unnoticed.
    pub is_fully_recorded: bool,
    pub dormancy: Dormancy,
    /// The addresses of the owner words of its contended locks.
    pub watched: Vec<u64>,
    /// The number of threads when they were last listed. `None` once that list may be out of date.
    pub listed_count: Option<usize>,
    /// The origin of the threads that the next listing finds.
    origin_of_unlisted: Origin,
    /// Until then its threads are listed even if their number stays the same.
    churns_until: Nanos,
    listing_budget: Budget,
}

/// What is known of those threads of a process that no tick looks at. See [`super::dormant`].
#[derive(Default)]
pub struct Dormancy {
    pub budget: Budget,
    /// The last two values of the process's CPU clock less the CPU times known for its threads. The
    /// time of exited threads stays in this difference. A dormant thread that runs raises it, and
    /// the sweep that reads the thread's new total lowers it again. So a value that equals either
    /// of these two shows that no dormant thread has run.
    pub unaccounted: [Option<u64>; 2],
}

impl Roster {
    pub fn follows(&self, pid: Tid) -> bool {
        self.processes.contains_key(&pid) || self.newborn.contains(&pid)
    }

    /// The followed process whose code a thread of this process runs.
    pub fn code_of(&self, pid: Tid) -> Tid {
        self.forks.get(&pid).map_or(pid, |fork| fork.ancestor)
    }

    /// Adds to what this tick will tell the recorder.
    pub fn observe(&mut self, pid: Tid, tid: Tid, seen: Seen) {
        self.observations.push(Observation { pid, tid, seen });
    }

    /// `origin` is that of its threads that are not yet followed.
    pub fn add_process(&mut self, process: Arc<Process>, origin: Origin) {
        let pid = process.pid();

        // The records of a newborn have brought in its threads already, and all of those are due.
        let mut tids = FxHashSet::default();
        if self.newborn.remove(&pid) {
            let is_its_own = |tid: &Tid| self.threads.get(tid).is_some_and(|one| one.pid == pid);
            tids.extend(self.due.iter().copied().filter(is_its_own));
        }

        let followed = FollowedProcess {
            process,
            tids,
            uncovered: 0,
            is_fully_recorded: false,
            dormancy: Dormancy::default(),
            watched: Vec::new(),
            listed_count: None,
            origin_of_unlisted: origin,
            churns_until: 0,
            listing_budget: Budget::default(),
        };
        self.processes.insert(pid, followed);
    }

    fn add_thread(&mut self, pid: Tid, tid: Tid, origin: Origin, coverage: Coverage) {
        trace!("following thread {tid} of process {pid}, of origin {origin:?}");
        if let Some(followed) = self.processes.get_mut(&pid) {
            followed.tids.insert(tid);
            followed.uncovered += usize::from(coverage != Coverage::Covered);
        }

        self.threads
            .insert(tid, FollowedThread::new(pid, origin, coverage));
        self.due.insert(tid);
        self.observe(pid, tid, Seen::Began(origin));
    }

    /// Takes in the record of a thread's birth. `has_switches` says that every switch is being
    /// recorded.
    pub fn add_born_thread(&mut self, pid: Tid, tid: Tid, at: Nanos, has_switches: bool) {
        // A listing may have found the thread first. The record still shows that the feed has it.
        if self.threads.contains_key(&tid) {
            self.cover(tid);
            return;
        }

        self.add_thread(pid, tid, Origin::Born(at), Coverage::Covered);
        if has_switches && let Some(thread) = self.threads.get_mut(&tid) {
            thread.switches = Switches::born(at);
        }
    }

    /// Notes that the feed tells of a thread.
    pub fn cover(&mut self, tid: Tid) {
        let Some(thread) = self.threads.get_mut(&tid) else {
            return;
        };
        if thread.coverage == Coverage::Covered {
            return;
        }

        thread.coverage = Coverage::Covered;
        if let Some(followed) = self.processes.get_mut(&thread.pid) {
            followed.uncovered -= 1;
        }
    }

    /// Takes out a thread that has exited.
    pub fn remove_thread(&mut self, tid: Tid) -> Option<FollowedThread> {
        self.has_lost_thread = true;
        // This takes it out of its process's count of uncovered threads.
        self.cover(tid);
        self.due.remove(&tid);

        let thread = self.threads.remove(&tid)?;
        trace!("thread {tid} has exited");
        if let Some(followed) = self.processes.get_mut(&thread.pid) {
            followed.tids.remove(&tid);
        }
        Some(thread)
    }

    /// Forgets the forks that are no longer young, and the newborn whose threads have all exited.
    pub fn forget_old_children(&mut self, now: Nanos) {
        self.forks.retain(|_, fork| {
            self.processes.contains_key(&fork.ancestor) && now < fork.born_at + FORK_MEMORY
        });
        self.newborn
            .retain(|&pid| self.due.iter().any(|tid| self.threads[tid].pid == pid));
    }

    /// Forgets what the records of switches have told, since some are missing.
    pub fn forget_switches(&mut self) {
        for thread in self.threads.values_mut() {
            thread.switches = Switches::default();
        }
        for followed in self.processes.values_mut() {
            followed.is_fully_recorded = false;
        }
    }

    /// Asks for a process's threads to be listed again.
    pub fn relist(&mut self, pid: Tid) {
        if let Some(followed) = self.processes.get_mut(&pid) {
            followed.listed_count = None;
        }
    }

    pub fn relist_all(&mut self) {
        for followed in self.processes.values_mut() {
            followed.listed_count = None;
        }
    }

    /// Asks for a process's threads to be listed in every tick for a while, since they come and go.
    pub fn note_churn(&mut self, pid: Tid, now: Nanos) {
        if let Some(followed) = self.processes.get_mut(&pid) {
            followed.churns_until = now + CHURN_MEMORY;
        }
    }

    /// Lets the next listing of each process happen, whatever the earlier ones have cost.
    pub fn renew_listing_budgets(&mut self) {
        for followed in self.processes.values_mut() {
            followed.listing_budget = Budget::default();
        }
    }

    /// Finds a process's new threads, which start with this `coverage`.
    ///
    /// Returns whether all are known now. They are not if the listing had to be put off.
    pub fn list_threads(&mut self, pid: Tid, now: Nanos, coverage: Coverage) -> bool {
        let Some(followed) = self.processes.get_mut(&pid) else {
            return true;
        };

        let Some(count) = followed.count_if_list_is_stale(now) else {
            followed.origin_of_unlisted = Origin::After(now);
            return true;
        };
        if !followed.listing_budget.allows(now) {
            trace!("listing the threads of process {pid} is put off, for its cost");
            return false;
        }

        let origin = followed.origin_of_unlisted;
        for tid in followed.list_new_threads(&self.threads, count, now) {
            let origin = if tid == pid {
                origin
            } else {
                origin.of_offspring()
            };
            self.add_thread(pid, tid, origin, coverage);
        }
        true
    }
}

impl FollowedProcess {
    /// The number of its threads now, if it may have some that we do not know.
    fn count_if_list_is_stale(&self, now: Nanos) -> Option<usize> {
        let are_births_recorded = self.uncovered == 0 && self.listed_count.is_some();
        if are_births_recorded {
            return None;
        }

        // Under churn one thread may have taken the place of another, which the count does not
        // show.
        let count = self.process.thread_count();
        let is_stale = self.listed_count != Some(count) || now < self.churns_until;
        is_stale.then_some(count)
    }

    /// Reads its list of threads, whose length was `count` a moment ago, and returns those that are
    /// not `known`.
    fn list_new_threads(
        &mut self,
        known: &FxHashMap<Tid, FollowedThread>,
        count: usize,
        now: Nanos,
    ) -> Vec<Tid> {
        let timer = CpuTimer::start();
        let mut new = self.process.live_threads();
        new.retain(|tid| !known.contains_key(tid));
        if self
            .listed_count
            .is_some_and(|listed| listed != count || !new.is_empty())
        {
            self.churns_until = now + CHURN_MEMORY;
        }

        // A thread is still listed for a moment after the record of its exit, and must not be taken
        // for a new one.
        let are_exits_recorded = self.uncovered < self.tids.len();
        if self.origin_of_unlisted != Origin::Old && are_exits_recorded {
            new.retain(|&tid| {
                self.process
                    .stat(tid)
                    .is_some_and(|stat| !stat.is_exiting())
            });
        }

        self.origin_of_unlisted = Origin::After(now);
        self.listed_count = Some(count);
        self.listing_budget.charge(timer, LISTING_SHARE);
        new
    }
}

impl Origin {
    /// The origin of a thread or a child that is found together with the main thread of a process,
    /// whose origin this is.
    pub(super) fn of_offspring(self) -> Origin {
        match self {
            Origin::Born(at) => Origin::After(at),
            origin => origin,
        }
    }
}
