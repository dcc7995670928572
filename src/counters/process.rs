//! The counters of one process: those of its threads, and what is left over for the threads that
//! came and went unread.

use super::CounterReport;
use super::counter::{Count, Counter, value_of};
use super::tally::{ProcCounts, Tally};
use crate::sys::{self, Tid};
use crate::target::Process;
use rustc_hash::FxHashMap;
use std::sync::Arc;

/// A counter that the kernel also keeps for the whole process, with the threads that have exited.
struct Total {
    counter: Counter,
    read: fn(&Process) -> Option<u64>,
    /// Its value when we came.
    first: u64,
    latest: u64,
    /// How much of it has been reported for single threads.
    reported: u64,
}

impl Total {
    fn new(counter: Counter, read: fn(&Process) -> Option<u64>) -> Total {
        Total {
            counter,
            read,
            first: 0,
            latest: 0,
            reported: 0,
        }
    }

    fn update(&mut self, process: &Process) {
        if let Some(now) = (self.read)(process) {
            self.latest = self.latest.max(now);
        }
    }

    fn unreported(&self) -> Count {
        let value = self.latest.saturating_sub(self.first + self.reported);
        Count::exact(self.counter, value)
    }
}

fn cpu_time_ns(process: &Process) -> Option<u64> {
    sys::clock::of_process(process.pid()).map(|time| time.as_nanos() as u64)
}

pub struct ProcessCounters {
    pub process: Arc<Process>,
    /// The threads that have not run yet, as they were when we came.
    baselines: FxHashMap<Tid, ProcCounts>,
    active: FxHashMap<Tid, Tally>,
    totals: [Total; 2],
}

impl ProcessCounters {
    /// Counts from the birth of the process.
    pub fn new(process: Arc<Process>) -> ProcessCounters {
        ProcessCounters {
            process,
            baselines: FxHashMap::default(),
            active: FxHashMap::default(),
            totals: [
                Total::new(Counter::TaskClock, cpu_time_ns),
                Total::new(Counter::PageFaults, Process::faults),
            ],
        }
    }

    /// Leaves out what the process and these threads have used so far.
    pub fn count_from_now(&mut self, threads: &[Tid]) {
        for total in &mut self.totals {
            total.update(&self.process);
            total.first = total.latest;
        }
        for &tid in threads {
            if let Some(counts) = ProcCounts::read(&self.process, tid) {
                self.baselines.insert(tid, counts);
            }
        }
    }

    /// A tally for a thread that has begun to run. `None` if it has one already.
    pub fn new_tally(&mut self, tid: Tid) -> Option<Tally> {
        if self.active.contains_key(&tid) {
            return None;
        }
        Some(Tally::new(self.baselines.remove(&tid)))
    }

    /// Takes a thread's tally on, and reads it at once: what a new thread has done so far is in
    /// `/proc` only, and is lost if it exits before the next reading. `files` is the number of
    /// descriptors that are left.
    pub fn add(&mut self, tid: Tid, mut tally: Tally, files: &mut usize) -> CounterReport {
        let usage = tally.read(&self.process, tid);
        *files = files.saturating_sub(tally.files());
        self.active.insert(tid, tally);
        report_thread(&self.process, tid, usage.counts, &mut self.totals)
    }

    /// Reads every active thread, and forgets those that are gone. The descriptors that this closes
    /// are added to `files`.
    pub fn read(&mut self, files: &mut usize, reports: &mut Vec<CounterReport>) {
        // The totals are read first, so that they hold nothing that a live thread has yet to
        // report.
        for total in &mut self.totals {
            total.update(&self.process);
        }

        self.active.retain(|&tid, tally| {
            *files += tally.files();
            let usage = tally.read(&self.process, tid);
            if usage.is_alive {
                *files -= tally.files();
            }

            let report = report_thread(&self.process, tid, usage.counts, &mut self.totals);
            reports.push(report);
            usage.is_alive
        });
    }

    /// What the process has used in threads that were never read.
    pub fn report_rest(&self) -> CounterReport {
        CounterReport::Counts {
            pid: self.process.pid(),
            tid: None,
            counts: self.totals.iter().map(Total::unreported).collect(),
        }
    }
}

fn report_thread(
    process: &Process,
    tid: Tid,
    counts: Vec<Count>,
    totals: &mut [Total],
) -> CounterReport {
    for total in totals {
        total.reported += value_of(total.counter, &counts).unwrap_or(0);
    }
    CounterReport::Counts {
        pid: process.pid(),
        tid: Some(tid),
        counts,
    }
}
