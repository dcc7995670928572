//! For a user who may not watch whole CPUs: events on each of their threads, which those threads
//! pass on to all that they start.
//!
//! A thread with two events would count twice. So a thread gets its own only if no record of its
//! birth has come, some time after it was first listed.

use crate::budget::{Budget, CpuTimer};
use crate::model::{Nanos, SECOND};
use crate::perf::{Access, Change, Record, WideFeed, cgroup};
use crate::sys::{self, Tid, clock};
use rustc_hash::FxHashSet;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// New threads are looked for at most this often, and with one part in so many of a CPU.
const SEARCH_INTERVAL: Nanos = SECOND;
const SEARCH_SHARE: u64 = 200;

const TOO_FEW_FILES: &str =
    "some of your threads are not sampled, since there are too few descriptors (ulimit -n)";
const REFUSED: &str = "some of your processes do not let themselves be sampled; -v names them";

/// What such a run lacks, for the user.
pub fn limits(access: Access) -> String {
    let kernel = if access.with_kernel {
        ""
    } else {
        ", without their time in the kernel"
    };
    format!(
        "only your own processes are sampled{kernel}, and those that run for less than a period are \
         mostly missed; the others take root or CAP_PERFMON"
    )
}

pub struct OwnThreads {
    cgroup: Option<PathBuf>,
    max_files: usize,
    /// The threads that have events.
    served: FxHashSet<Tid>,
    /// The threads of the last listing that had none.
    unserved: Vec<Tid>,
    /// Those that have refused events before.
    refusing: FxHashSet<Tid>,
    next_search: Nanos,
    budget: Budget,
}

impl OwnThreads {
    pub fn new(cgroup: Option<PathBuf>, max_files: usize) -> OwnThreads {
        OwnThreads {
            unserved: list_threads(cgroup.as_deref()),
            cgroup,
            max_files,
            served: FxHashSet::default(),
            refusing: FxHashSet::default(),
            next_search: clock::now() + SEARCH_INTERVAL,
            budget: Budget::default(),
        }
    }

    pub fn note(&mut self, record: &Record) {
        match record.change {
            Change::Born { .. } => _ = self.served.insert(record.tid),
            Change::Exited => _ = self.served.remove(&record.tid),
            // An `exec` by any thread gives it the id of the main one.
            Change::Named { by_exec: true, .. } => _ = self.served.insert(record.tid),
            _ => {}
        }
    }

    /// After a loss of records, nothing tells which threads have inherited events.
    pub fn start_anew(&mut self, feed: &mut WideFeed) {
        feed.unwatch_threads();
        feed.pull();
        feed.take_before(Nanos::MAX);
        *self = OwnThreads::new(self.cgroup.take(), self.max_files);
    }

    /// Gives events to the threads that need them. It has to follow the records of each pull, and
    /// returns a note for the user if it could not serve all.
    pub fn update(&mut self, feed: &mut WideFeed) -> Option<&'static str> {
        feed.pulled().iter().for_each(|record| self.note(record));

        let mut note = None;
        for tid in std::mem::take(&mut self.unserved) {
            if self.served.contains(&tid) {
                continue;
            }
            if feed.files_with_another_thread() > self.max_files {
                note = Some(TOO_FEW_FILES);
                break;
            }
            // A process that has just changed its user refuses until its next `exec`.
            match feed.watch_thread(tid) {
                Ok(()) => _ = self.served.insert(tid),
                Err(error) if sys::is_gone(&error) => {}
                Err(error) => {
                    log::debug!("thread {tid} is not sampled: {error}");
                    if !self.refusing.insert(tid) {
                        note = Some(REFUSED);
                    }
                }
            }
        }

        let now = clock::now();
        if now >= self.next_search && self.budget.allows(now) {
            let timer = CpuTimer::start();
            feed.close_unused();
            self.search();
            self.next_search = now + SEARCH_INTERVAL;
            self.budget.charge(timer, SEARCH_SHARE);
        }
        note
    }

    fn search(&mut self) {
        let listed = list_threads(self.cgroup.as_deref());
        let alive = FxHashSet::from_iter(&listed);
        // A listing can miss a thread, and one that has left the cgroup may come back.
        let is_alive =
            |tid: &Tid| alive.contains(tid) || Path::new(&format!("/proc/{tid}")).exists();
        self.served.retain(is_alive);
        self.refusing.retain(is_alive);

        let is_new = |tid: &&Tid| !self.served.contains(tid);
        self.unserved = listed.iter().filter(is_new).copied().collect();
    }
}

fn numbered_entries(directory: &str) -> Vec<Tid> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    entries
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
        .collect()
}

/// The threads of our user's processes, apart from our own.
fn list_threads(cgroup: Option<&Path>) -> Vec<Tid> {
    let mut pids = match cgroup {
        Some(directory) => cgroup::members(directory),
        None => numbered_entries("/proc"),
    };
    let owner_of = |pid| fs::metadata(format!("/proc/{pid}")).map(|it| it.uid()).ok();
    pids.retain(|&pid| pid != std::process::id() as Tid && owner_of(pid) == Some(sys::own::uid()));

    let threads_of = |pid| numbered_entries(&format!("/proc/{pid}/task"));
    pids.into_iter().flat_map(threads_of).collect()
}
