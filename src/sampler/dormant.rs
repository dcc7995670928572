//! Learning with one system call that none of a process's long-sleeping threads has run.
//!
//! The process's CPU clock is the sum of its threads', to the nanosecond. If it has grown by exactly what the wakeful
//! threads have used, the others have used nothing.
//!
//! Time is booked up to a scheduler tick after it is used, so the first moments of a thread that wakes can be missed.
//! That is why a thread that has run at all is looked at in every tick, for a minute.

use crate::capture::{Capturer, Outcome};
use crate::sys::{self, Tid};
use std::time::{Duration, Instant};

const WAKEFUL_FOR: Duration = Duration::from_secs(60);
/// With fewer dormant threads, looking at each is about as cheap.
const MIN_DORMANT: usize = 32;

#[derive(Clone, Copy)]
pub enum Wakefulness {
    Unseen,
    /// It was blocked when first seen, and has not run since.
    Asleep,
    Ran(Instant),
}

impl Wakefulness {
    pub fn observe(&mut self, outcome: &Outcome, now: Instant) {
        *self = match (*self, outcome) {
            (Wakefulness::Unseen, Outcome::Captured(capture))
                if capture.blocked.is_some() && capture.schedule.is_some() && capture.stopped.is_zero() =>
            {
                Wakefulness::Asleep
            }
            (known, Outcome::Unchanged) => known,
            _ => Wakefulness::Ran(now),
        };
    }

    pub fn is_dormant(self, now: Instant) -> bool {
        match self {
            Wakefulness::Unseen => false,
            Wakefulness::Asleep => true,
            Wakefulness::Ran(at) => now - at > WAKEFUL_FOR,
        }
    }
}

#[derive(Default)]
pub struct Dormancy {
    /// The CPU time of all threads but the wakeful ones, from just before each of them was last looked at.
    rest_ns: Option<u64>,
    /// No dormant thread has run since then.
    pub is_undisturbed: bool,
}

impl Dormancy {
    /// Unless this finds them undisturbed, the caller must look at every thread before it calls again.
    pub fn check(&mut self, pid: Tid, threads: usize, wakeful: &[Tid], capturer: &mut Capturer) {
        let mut booked = || wakeful.iter().map(|&tid| capturer.booked_ns(tid)).sum::<Option<u64>>();
        // The sum is exact only if none of its terms changed while it was taken.
        let measure = |_| {
            let (before, all) = (booked()?, sys::clock::of_process(pid)?.as_nanos() as u64);
            (booked()? == before).then(|| all.wrapping_sub(before))
        };
        let is_worthwhile = threads >= MIN_DORMANT + 8 * wakeful.len();
        let rest_ns = is_worthwhile.then(|| (0..3).find_map(measure)).flatten();
        self.is_undisturbed = rest_ns.is_some() && rest_ns == self.rest_ns;
        self.rest_ns = rest_ns;
    }
}
