//! The reasons not to stop each thread: a cut call, or a back-off that has not run out. They are
//! kept for the whole program, so that they outlast a dump or a suspension, and so that the sampler
//! and the injector share them.

use crate::sys::Tid;
use crate::target::thread::{Schedule, Stat};
use rustc_hash::FxHashMap;
use std::sync::{LazyLock, Mutex};
use std::time::{Duration, Instant};

/// How long an entry is trusted before we check that its id has not gone to a new thread.
const RECHECK_INTERVAL: Duration = Duration::from_millis(100);
/// Threads that have ended are swept out whenever the number of entries has doubled, from this
/// number on.
const FIRST_SWEEP: usize = 256;
/// Where the kernel does not count a thread's CPU time, we wait this many times as long by the
/// clock.
const CLOCK_FACTOR: u32 = 10;

/// What forbids stops of one thread.
#[derive(Clone, Copy, Default)]
pub struct Restrictions {
    /// A stop has cut one of its calls. This never runs out.
    pub is_cut: bool,
    /// The thread's CPU time at which stops may resume.
    resume_ns: Option<u64>,
    /// When they may resume if its CPU time is not known.
    resume_at: Option<Instant>,
}

impl Restrictions {
    /// Forbids stops until the thread has used this much more CPU time.
    pub fn back_off(&mut self, schedule: Option<Schedule>, cpu_time: Duration) {
        if let Some(now) = schedule {
            let resume_ns = now.running_ns.saturating_add(cpu_time.as_nanos() as u64);
            self.resume_ns = self.resume_ns.max(Some(resume_ns));
        }

        let resume_at = Instant::now() + cpu_time * CLOCK_FACTOR;
        self.resume_at = self.resume_at.max(Some(resume_at));
    }

    pub fn allows_stop(&self, schedule: Option<Schedule>) -> bool {
        let has_run_out = match (schedule, self.resume_ns) {
            (Some(now), Some(resume_ns)) => now.running_ns >= resume_ns,
            _ => self.resume_at.is_none_or(|at| Instant::now() >= at),
        };
        has_run_out && !self.is_cut
    }
}

struct KnownThread {
    restrictions: Restrictions,
    /// The thread's start time, which tells it from a later thread with its id.
    started: Option<u64>,
    /// When the start time was last compared.
    checked_at: Instant,
}

#[derive(Default)]
struct History {
    threads: FxHashMap<Tid, KnownThread>,
    left_by_last_sweep: usize,
}

static HISTORY: LazyLock<Mutex<History>> = LazyLock::new(Mutex::default);

pub fn of(tid: Tid) -> Restrictions {
    crate::lock(&HISTORY).find(tid).copied().unwrap_or_default()
}

pub fn update(tid: Tid, change: impl FnOnce(&mut Restrictions)) {
    crate::lock(&HISTORY).update(tid, change);
}

impl History {
    fn find(&mut self, tid: Tid) -> Option<&mut Restrictions> {
        let thread = self.threads.get_mut(&tid)?;
        if thread.checked_at.elapsed() >= RECHECK_INTERVAL {
            thread.checked_at = Instant::now();
            if thread.has_ended(tid) {
                self.threads.remove(&tid);
            }
        }

        Some(&mut self.threads.get_mut(&tid)?.restrictions)
    }

    fn update(&mut self, tid: Tid, change: impl FnOnce(&mut Restrictions)) {
        if let Some(restrictions) = self.find(tid) {
            change(restrictions);
            return;
        }

        if self.threads.len() >= FIRST_SWEEP.max(2 * self.left_by_last_sweep) {
            self.threads.retain(|&tid, thread| !thread.has_ended(tid));
            self.left_by_last_sweep = self.threads.len();
        }

        let mut restrictions = Restrictions::default();
        change(&mut restrictions);

        let started = start_time(tid).unwrap_or_else(|error| {
            log::debug!("cannot read the start time of thread {tid}: {error}");
            None
        });
        let thread = KnownThread {
            restrictions,
            started,
            checked_at: Instant::now(),
        };
        self.threads.insert(tid, thread);
    }
}

impl KnownThread {
    /// A failure to read, as when we are out of descriptors, must not make us forget a cut.
    fn has_ended(&self, tid: Tid) -> bool {
        match start_time(tid) {
            Ok(Some(now)) => self.started.is_some_and(|before| now != before),
            Ok(None) => false,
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

        history.update(own, |restrictions| restrictions.is_cut = true);
        for tid in UNUSED_TID..UNUSED_TID + 5000 {
            history.update(tid, |restrictions| restrictions.is_cut = true);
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
        let mut restrictions = Restrictions::default();
        assert!(restrictions.allows_stop(None));

        restrictions.back_off(after(0), Duration::from_secs(10));
        assert!(!restrictions.allows_stop(after(9_999)) && !restrictions.allows_stop(None));
        assert!(restrictions.allows_stop(after(10_000)));

        restrictions.is_cut = true;
        assert!(!restrictions.allows_stop(after(1_000_000)));
    }
}
