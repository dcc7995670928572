//! The CPU time that the followed processes have used, by their own clocks.
//!
//! Those clocks include threads and children that came and went unseen, so whatever the threads'
//! accounts lack of this total is theirs.

use crate::budget::{Budget, CpuTimer};
use crate::model::Nanos;
use crate::sys::{self, Tid};
use crate::target::Process;
use std::sync::Arc;

/// Reading the clocks may take one part in this many of a CPU.
const READING_SHARE: u64 = 400;

pub struct CpuClocks {
    /// Parents come before their children. So if a parent reaps its child between the reads of
    /// their two clocks, the child's time is not in the parent's reading as well as in its own.
    clocks: Vec<ProcessClock>,
    /// What is to be added to the total for the processes that have exited.
    of_exited: i64,
    /// A process's reading includes the CPU time of the children that it has reaped.
    with_children: bool,
    pub budget: Budget,
}

struct ProcessClock {
    process: Arc<Process>,
    /// Its value when the run began. `None` until that has been read.
    baseline: Option<Nanos>,
    latest: Nanos,
}

impl CpuClocks {
    pub fn new(with_children: bool) -> CpuClocks {
        CpuClocks {
            clocks: Vec::new(),
            of_exited: 0,
            with_children,
            budget: Budget::default(),
        }
    }

    /// `is_old` says that the process was there before the run.
    pub fn add(&mut self, process: Arc<Process>, is_old: bool) {
        self.clocks.push(ProcessClock {
            process,
            baseline: if is_old { None } else { Some(0) },
            latest: 0,
        });
    }

    /// Takes out a process that has exited. The time that it used stays in the total.
    pub fn remove(&mut self, pid: Tid) {
        let Some(index) = self.index_of(pid) else {
            return;
        };
        let clock = self.clocks.remove(index);

        // A parent's clock takes over the whole life of a child that it collects, even the part
        // from before the run.
        let is_inherited = self.index_of(clock.process.parent()).is_some();
        if !is_inherited {
            self.of_exited += clock.latest as i64;
        }
        self.of_exited -= clock.baseline.unwrap_or(clock.latest) as i64;
    }

    fn index_of(&self, pid: Tid) -> Option<usize> {
        self.clocks
            .iter()
            .position(|clock| clock.process.pid() == pid)
    }

    /// Reads the baselines of the processes that were there before the run. This comes after the
    /// first looks at their threads, so that the total can only fall short of the threads'
    /// accounts, and does not show time that would be taken for that of unseen threads.
    pub fn read_baselines(&mut self) {
        for clock in &mut self.clocks {
            if clock.baseline.is_none() {
                clock.read(self.with_children);
                clock.baseline = Some(clock.latest);
            }
        }
    }

    /// The CPU time that all the processes have used since their baselines.
    pub fn read_total(&mut self) -> Nanos {
        let timer = CpuTimer::start();
        let mut total = self.of_exited;
        for clock in &mut self.clocks {
            clock.read(self.with_children);
            total += (clock.latest - clock.baseline.unwrap_or(clock.latest)) as i64;
        }

        self.budget.charge(timer, READING_SHARE);
        total.max(0) as Nanos
    }
}

impl ProcessClock {
    /// A process that has exited has no clock any more, and keeps its latest value.
    fn read(&mut self, with_children: bool) {
        let pid = self.process.pid();
        let mut used = sys::clock::of_process(pid).unwrap_or_default().as_nanos() as Nanos;
        if with_children && let Some(stat) = self.process.stat(pid) {
            used += stat.children_ns;
        }
        self.latest = self.latest.max(used);
    }
}
