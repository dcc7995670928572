//! The processes and threads that we follow, and which of the threads the next tick has to look at.

use super::budget::{Budget, Expense};
use super::switches::Switches;
use crate::model::{Nanos, SECOND};
use crate::session::observation::{Observation, Origin, Seen};
use crate::sys::Tid;
use crate::target::Process;
use rustc_hash::{FxHashMap, FxHashSet};
use std::collections::BTreeSet;
use std::sync::Arc;

/// Listing the threads of a process may take one part in this many of a CPU.
const LISTING_SHARE: u64 = 20;
/// Once a thread has come or gone, others are expected to for this long.
const CHURN_MEMORY: Nanos = SECOND;

pub struct Member {
    pub process: Arc<Process>,
    pub tids: FxHashSet<Tid>,
    /// How many of its threads no feed tells of.
    pub uncovered: usize,
    /// No thread can have run unnoticed since the switches of all have been recorded.
    pub is_in_step: bool,
    pub dormancy: Dormancy,
    /// The addresses of the owner words of its contended locks.
    pub watched: Vec<u64>,
    /// The number of threads when they were last listed. `None` once that list may be out of date.
    pub listed: Option<usize>,
    /// Where the threads come from that the next listing finds.
    origin: Origin,
    churns_until: Nanos,
    listing: Budget,
}

/// What is known of the threads of a member that no tick looks at.
#[derive(Default)]
pub struct Dormancy {
    pub budget: Budget,
    /// The last two values of the CPU time that no thread accounted for. That of exited threads is
    /// always in it. A sweep takes out the rest, so the value after one is the value from before
    /// the disturbance.
    pub unaccounted: [Option<u64>; 2],
}

/// Whether a feed tells of a thread.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Coverage {
    Covered,
    NotYet,
    /// It could not be attached to the feed.
    Refused,
}

pub struct Followed {
    pub pid: Tid,
    pub origin: Origin,
    pub coverage: Coverage,
    pub switches: Switches,
    pub looks: u32,
    /// When it was last found alive, and once it is gone the likeliest time of its exit.
    pub alive_at: Nanos,
    /// When the tick of its last look began.
    pub read_at: Nanos,
    /// When a look last found that it had run. `None` if it has slept since we came.
    pub ran_at: Option<Nanos>,
    pub is_asleep: bool,
    /// Its CPU time at the last look, and when its `stat` was last read.
    pub booked: Nanos,
    pub booked_at_stat: Nanos,
    /// For how many ticks it has owed us a stack.
    pub pending_ticks: u64,
    /// For how many ticks it has been gone from `/proc` while we wait for the record of its exit.
    pub gone_ticks: u32,
    /// Its counters have been asked for.
    pub is_counted: bool,
    /// Its time in the run queue up to which probes have paid.
    pub probed_to: Nanos,
}

#[derive(Default)]
pub struct Roster {
    pub members: FxHashMap<Tid, Member>,
    pub threads: FxHashMap<Tid, Followed>,
    /// The threads that the next tick looks at. The others sleep.
    pub due: BTreeSet<Tid>,
    /// Children that are known by their records alone so far.
    pub newborn: FxHashSet<Tid>,
    /// Young children that still run the code of a member, each with that member and the time of
    /// its birth. A child's own code can be looked at only while it lives, which its samples may
    /// outlast.
    pub forks: FxHashMap<Tid, (Tid, Nanos)>,
    /// What has been seen since the last tick.
    pub observations: Vec<Observation>,
    /// A thread has exited since the caller last reset this.
    pub has_lost_thread: bool,
}

impl Roster {
    pub fn follows(&self, pid: Tid) -> bool {
        self.members.contains_key(&pid) || self.newborn.contains(&pid)
    }

    pub fn observe(&mut self, pid: Tid, tid: Tid, seen: Seen) {
        self.observations.push(Observation { pid, tid, seen });
    }

    /// `origin` is that of its threads that are not yet followed.
    pub fn add_member(&mut self, process: Arc<Process>, origin: Origin) {
        let pid = process.pid();
        let is_its = |tid: &Tid| {
            self.threads
                .get(tid)
                .is_some_and(|thread| thread.pid == pid)
        };
        let was_newborn = self.newborn.remove(&pid);

        let member = Member {
            process,
            tids: if was_newborn {
                self.due.iter().copied().filter(is_its).collect()
            } else {
                FxHashSet::default()
            },
            uncovered: 0,
            is_in_step: false,
            dormancy: Dormancy::default(),
            watched: Vec::new(),
            listed: None,
            origin,
            churns_until: 0,
            listing: Budget::default(),
        };
        self.members.insert(pid, member);
    }

    pub fn add_thread(&mut self, pid: Tid, tid: Tid, origin: Origin, coverage: Coverage) {
        if let Some(member) = self.members.get_mut(&pid) {
            member.tids.insert(tid);
            member.uncovered += usize::from(coverage != Coverage::Covered);
        }

        let thread = Followed {
            pid,
            origin,
            coverage,
            switches: Switches::default(),
            looks: 0,
            alive_at: 0,
            read_at: 0,
            ran_at: None,
            is_asleep: false,
            booked: 0,
            booked_at_stat: 0,
            pending_ticks: 0,
            gone_ticks: 0,
            is_counted: false,
            probed_to: 0,
        };
        self.threads.insert(tid, thread);
        self.due.insert(tid);
        self.observe(pid, tid, Seen::Began(origin));
    }

    /// Takes in the record of a thread's birth. A listing may have found the thread first.
    pub fn add_born(&mut self, pid: Tid, tid: Tid, at: Nanos, has_switches: bool) {
        if self.threads.contains_key(&tid) {
            return self.cover(tid);
        }

        self.add_thread(pid, tid, Origin::Born(at), Coverage::Covered);
        if let Some(thread) = self.threads.get_mut(&tid).filter(|_| has_switches) {
            thread.switches = Switches::born(at);
        }
    }

    pub fn cover(&mut self, tid: Tid) {
        let Some(thread) = self
            .threads
            .get_mut(&tid)
            .filter(|thread| thread.coverage != Coverage::Covered)
        else {
            return;
        };
        thread.coverage = Coverage::Covered;
        self.members
            .entry(thread.pid)
            .and_modify(|member| member.uncovered -= 1);
    }

    /// Returns what is left of a thread that has exited.
    pub fn remove_thread(&mut self, tid: Tid) -> Option<Followed> {
        self.has_lost_thread = true;
        self.cover(tid);
        self.due.remove(&tid);
        let thread = self.threads.remove(&tid)?;
        self.members
            .entry(thread.pid)
            .and_modify(|member| _ = member.tids.remove(&tid));
        Some(thread)
    }

    /// Forgets what the records of switches have told, since some are missing.
    pub fn lose_switches(&mut self) {
        self.threads
            .values_mut()
            .for_each(|thread| thread.switches = Switches::default());
        self.members
            .values_mut()
            .for_each(|member| member.is_in_step = false);
    }

    /// Finds a member's new threads. `covers_all` says that a feed tells of every thread, whether
    /// attached or not.
    ///
    /// Returns whether all are known now. They are not if the listing had to be put off.
    pub fn list_threads(&mut self, pid: Tid, now: Nanos, covers_all: bool) -> bool {
        let Some(member) = self.members.get_mut(&pid) else {
            return true;
        };
        let hears_births = member.uncovered == 0 && member.listed.is_some();

        // One thread may have taken the place of another, which the count does not show.
        let count = (!hears_births).then(|| member.process.thread_count());
        if hears_births || (member.listed == count && now >= member.churns_until) {
            member.origin = Origin::After(now);
            return true;
        }
        if !member.listing.allows(now) {
            return false;
        }

        let expense = Expense::begin();
        let origin = std::mem::replace(&mut member.origin, Origin::After(now));
        let mut new = member.process.live_threads();
        new.retain(|tid| !self.threads.contains_key(tid));
        if member
            .listed
            .is_some_and(|listed| Some(listed) != count || !new.is_empty())
        {
            member.churns_until = now + CHURN_MEMORY;
        }

        // A thread is still listed for a moment after the record of its exit.
        let is_live = |&tid: &Tid| {
            member
                .process
                .stat(tid)
                .is_some_and(|stat| !stat.is_exiting())
        };
        if origin != Origin::Old && member.uncovered < member.tids.len() {
            new.retain(is_live);
        }
        member.listed = count;
        member.listing.charge(expense, LISTING_SHARE);

        for tid in new {
            let origin = if tid == pid {
                origin
            } else {
                origin.of_later_thread()
            };
            self.add_thread(
                pid,
                tid,
                origin,
                if covers_all {
                    Coverage::Covered
                } else {
                    Coverage::NotYet
                },
            );
        }
        true
    }

    /// Has a member's threads listed in every tick for a while, since they come and go.
    pub fn note_churn(&mut self, pid: Tid, now: Nanos) {
        self.members
            .entry(pid)
            .and_modify(|member| member.churns_until = now + CHURN_MEMORY);
    }

    /// The member whose code a thread of this process runs.
    pub fn code_of(&self, pid: Tid) -> Tid {
        self.forks.get(&pid).map_or(pid, |&(parent, _)| parent)
    }
}

impl Origin {
    /// The origin of a thread that was found together with the first thread of its process, whose
    /// origin this is.
    fn of_later_thread(self) -> Origin {
        match self {
            Origin::Born(at) => Origin::After(at),
            origin => origin,
        }
    }
}
