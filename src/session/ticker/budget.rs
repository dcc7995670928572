//! Doing a costly job only as often as a share of our CPU time pays for.

use crate::model::Nanos;
use crate::sys::clock;

#[derive(Default)]
pub struct Budget {
    next: Nanos,
}

/// Measures the CPU time of a job.
pub struct Expense(std::time::Duration);

impl Expense {
    pub fn begin() -> Expense {
        Expense(clock::own_thread())
    }

    pub fn so_far(&self) -> Nanos {
        (clock::own_thread() - self.0).as_nanos() as Nanos
    }
}

impl Budget {
    pub fn allows(&self, now: Nanos) -> bool {
        now >= self.next
    }

    /// Puts the next job off, so that jobs like this one take one part in `parts` of a CPU.
    pub fn charge(&mut self, expense: Expense, parts: u64) {
        self.next = self.next.max(clock::now()) + expense.so_far() * parts;
    }
}
