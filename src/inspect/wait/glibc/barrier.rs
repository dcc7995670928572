//! `pthread_barrier_t`.

use super::only;
use crate::inspect::wait::futex::{Futex, Meaning};
use crate::inspect::wait::{Kind, PID_MAX_LIMIT};

/// The offsets of fields.
struct Layout {
    futex: u64,
    /// How many threads the barrier is for.
    count: u64,
}

/// Up to 2.22: `curr_event` and `init_count`.
const WITH_EVENTS: Layout = Layout {
    futex: 0,
    count: 12,
};
/// From 2.23 on: `current_round` and `count`.
const WITH_ROUNDS: Layout = Layout { futex: 4, count: 8 };

/// A barrier for one thread never waits.
const COUNTS: std::ops::Range<u32> = 2..PID_MAX_LIMIT;

pub fn interpret(futex: &Futex) -> Option<Meaning> {
    let layouts = [WITH_EVENTS, WITH_ROUNDS];
    only(layouts.iter().filter_map(|layout| layout.interpret(futex)))
}

impl Layout {
    /// `None` if the object does not fit this layout.
    fn interpret(&self, futex: &Futex) -> Option<Meaning> {
        let barrier = futex.within(self.futex);
        let fits = barrier.is_aligned() && COUNTS.contains(&barrier.word(self.count)?);
        fits.then(|| Meaning::at(Kind::Barrier, barrier.start))
    }
}
