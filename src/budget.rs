//! Doing a costly job only as often as a share of our CPU time pays for.

use crate::model::Nanos;
use crate::sys::clock;
use std::time::Duration;

/// When a job may be done next.
#[derive(Default)]
pub struct Budget {
    next_allowed: Nanos,
}

/// Measures the CPU time that our own thread spends on a job.
pub struct CpuTimer {
    start: Duration,
}

impl CpuTimer {
    pub fn start() -> CpuTimer {
        CpuTimer {
            start: clock::own_thread(),
        }
    }

    pub fn elapsed(&self) -> Nanos {
        (clock::own_thread() - self.start).as_nanos() as Nanos
    }
}

impl Budget {
    pub fn allows(&self, now: Nanos) -> bool {
        now >= self.next_allowed
    }

    pub fn next_allowed(&self) -> Nanos {
        self.next_allowed
    }

    /// Puts the next job off, so that jobs like this one take one part in `parts` of a CPU.
    pub fn charge(&mut self, job: CpuTimer, parts: u64) {
        self.next_allowed = self.next_allowed.max(clock::now()) + job.elapsed() * parts;
    }
}

/// CPU time for jobs that come in bursts. It is earned as time passes, and can be saved up.
pub struct Allowance {
    /// It is one part in so many of a CPU.
    parts: u64,
    most_saved: Nanos,
    /// All that is earned up to this time has been spent.
    spent_until: Nanos,
}

impl Allowance {
    pub fn new(parts: u64, most_saved: Nanos) -> Allowance {
        Allowance {
            parts,
            most_saved,
            spent_until: 0,
        }
    }

    /// Does a job, unless nothing is left for it.
    pub fn spend<T>(&mut self, job: impl FnOnce() -> T) -> Option<T> {
        let now = clock::now();
        if now < self.spent_until {
            return None;
        }

        let timer = CpuTimer::start();
        let result = job();
        let oldest = now.saturating_sub(self.most_saved * self.parts);
        self.spent_until = self.spent_until.max(oldest) + timer.elapsed() * self.parts;
        Some(result)
    }
}
