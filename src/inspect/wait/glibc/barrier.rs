//! `pthread_barrier_t`.

use super::only;
use crate::inspect::wait::Kind;
use crate::inspect::wait::futex::{Futex, Meaning};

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
const COUNTS: std::ops::Range<u32> = 2..1 << 22;

pub fn interpret(futex: &Futex) -> Option<Meaning> {
    only([WITH_EVENTS, WITH_ROUNDS].iter().filter_map(|layout| {
        let barrier = futex.within(layout.futex);
        let fits = barrier.start.is_multiple_of(8) && COUNTS.contains(&barrier.word(layout.count)?);
        fits.then(|| Meaning::at(Kind::Barrier, barrier.start))
    }))
}
