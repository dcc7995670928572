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

    /// Puts the next job off, so that jobs like this one take one part in `parts` of a CPU.
    pub fn charge(&mut self, job: CpuTimer, parts: u64) {
        self.next_allowed = self.next_allowed.max(clock::now()) + job.elapsed() * parts;
    }
}
