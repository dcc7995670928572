//! What we hold against stopping each thread. It is kept for the whole program, so that it outlasts
//! a dump or a suspension, and so that the sampler and the injector share it.

use crate::sys::Tid;
use crate::target::thread::{Schedule, Stat};
use rustc_hash::FxHashMap;
use std::sync::{LazyLock, Mutex};
use std::time::{Duration, Instant};

/// How long a record is trusted before we check that its id has not gone to a new thread.
const TRUSTED: Duration = Duration::from_millis(100);
/// The records of threads that have ended are dropped whenever the number of records has doubled,
/// from this on.
const FIRST_SWEEP: usize = 256;
/// Where the kernel does not count a thread's CPU time, we wait this many times as long by the
/// clock.
const CLOCK_FACTOR: u32 = 10;

#[derive(Clone, Copy, Default)]
pub struct Record {
    pub is_cut: bool,
    /// The thread's CPU time at which stops may resume.
    resume_ns: Option<u64>,
    /// When they may resume if its CPU time is not known.
    resume_at: Option<Instant>,
}

impl Record {
    /// Forbids stops until the thread has used this much more CPU time.
    pub fn keep_away(&mut self, schedule: Option<Schedule>, cpu_time: Duration) {
        let resume_ns =
            schedule.map(|now| now.running_ns.saturating_add(cpu_time.as_nanos() as u64));
        self.resume_ns = self.resume_ns.max(resume_ns);
        self.resume_at = self
            .resume_at
            .max(Some(Instant::now() + cpu_time * CLOCK_FACTOR));
    }

    pub fn allows_stop(&self, schedule: Option<Schedule>) -> bool {
        let is_quiet = match schedule.zip(self.resume_ns) {
            Some((now, resume_ns)) => now.running_ns >= resume_ns,
            None => self
                .resume_at
                .is_none_or(|resume_at| Instant::now() >= resume_at),
        };
        is_quiet && !self.is_cut
    }
}

struct Checked {
    record: Record,
    /// The thread's start time, which tells it from a later thread with its id.
    started: Option<u64>,
    at: Instant,
}

#[derive(Default)]
struct History {
    threads: FxHashMap<Tid, Checked>,
    left_by_last_sweep: usize,
}

static HISTORY: LazyLock<Mutex<History>> = LazyLock::new(Mutex::default);

pub fn of(tid: Tid) -> Record {
    crate::lock(&HISTORY)
        .find(tid)
        .map_or_else(Record::default, |record| *record)
}

pub fn update(tid: Tid, change: impl FnOnce(&mut Record)) {
    crate::lock(&HISTORY).update(tid, change);
}

impl History {
    fn find(&mut self, tid: Tid) -> Option<&mut Record> {
        let checked = self.threads.get_mut(&tid)?;
        if checked.at.elapsed() >= TRUSTED {
            checked.at = Instant::now();
            if checked.has_ended(tid) {
                self.threads.remove(&tid);
            }
        }

        self.threads
            .get_mut(&tid)
            .map(|checked| &mut checked.record)
    }

    fn update(&mut self, tid: Tid, change: impl FnOnce(&mut Record)) {
        if let Some(record) = self.find(tid) {
            return change(record);
        }

        if self.threads.len() >= FIRST_SWEEP.max(2 * self.left_by_last_sweep) {
            self.threads.retain(|&tid, checked| !checked.has_ended(tid));
            self.left_by_last_sweep = self.threads.len();
        }

        let mut record = Record::default();
        change(&mut record);
        self.threads.insert(
            tid,
            Checked {
                record,
                started: start_time(tid).ok().flatten(),
                at: Instant::now(),
            },
        );
    }
}

impl Checked {
    /// A failure to read, as when we are out of descriptors, must not make us forget a cut.
    fn has_ended(&self, tid: Tid) -> bool {
        match start_time(tid) {
            Ok(started) => started
                .zip(self.started)
                .is_some_and(|(now, before)| now != before),
            Err(error) => crate::sys::is_gone(&error),
        }
    }
}

fn start_time(tid: Tid) -> std::io::Result<Option<u64>> {
    let text = std::fs::read(format!("/proc/{tid}/task/{tid}/stat"))?;
    Ok(Stat::parse(&text).map(|stat| stat.started))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The kernel gives out no id this high.
    const UNUSED_TID: Tid = 1 << 23;

    #[test]
    fn threads_that_have_ended_are_forgotten_and_others_are_not() {
        let own = std::process::id() as Tid;
        let mut history = History::default();

        history.update(own, |record| record.is_cut = true);
        for tid in UNUSED_TID..UNUSED_TID + 5000 {
            history.update(tid, |record| record.is_cut = true);
        }

        assert!(history.threads.len() <= FIRST_SWEEP);
        assert!(history.find(own).unwrap().is_cut);
    }

    #[test]
    fn a_sign_wears_off_and_a_cut_does_not() {
        let after = |milliseconds: u64| {
            Some(Schedule {
                running_ns: milliseconds * 1_000_000,
                ..Schedule::default()
            })
        };
        let mut record = Record::default();
        assert!(record.allows_stop(None));

        record.keep_away(after(0), Duration::from_secs(10));
        assert!(!record.allows_stop(after(9_999)) && !record.allows_stop(None));
        assert!(record.allows_stop(after(10_000)));

        record.is_cut = true;
        assert!(!record.allows_stop(after(1_000_000)));
    }
}
