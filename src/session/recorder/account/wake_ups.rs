//! The CPU time that waking a thread costs, and in which no sample of it can fall.
//!
//! The scheduler books CPU time to a thread from the moment of its wake-up, but the thread is
//! sampled only once it has been switched in. On an idle virtual CPU, some tens of microseconds lie
//! between the two. That time is what the scheduler's totals have beyond the records of switches.

use crate::model::{MICROSECOND, MILLISECOND, Nanos};
use crate::session::observation::Switched;

/// On a busy CPU the scheduler books about this much of the waker's own work to the woken thread. It
/// is not the cost of the call that slept, so it stays with the samples.
const WAKERS_PART: Nanos = 5 * MICROSECOND;
/// No wake-up is taken to cost more than this.
const MAX_COST: Nanos = 100 * MICROSECOND;
/// The totals and the records are not read at one instant, so either can be this far ahead.
const MAX_LEAD: i64 = 10 * MILLISECOND as i64;

/// The wake-ups whose cost has yet to be taken.
#[derive(Default)]
pub struct WakeUps {
    count: u64,
    /// The CPU time that has been booked, less what the switches show. `None` while the switches
    /// are not known.
    unshown: Option<i64>,
}

impl WakeUps {
    pub fn add_switches(&mut self, switched: Option<Switched>) {
        match switched {
            Some(switched) => {
                self.count += switched.wakes;
                *self.unshown.get_or_insert(0) -= switched.running as i64;
            }
            None => *self = WakeUps::default(),
        }
    }

    pub fn add_booked(&mut self, running: Nanos) {
        if let Some(unshown) = &mut self.unshown {
            *unshown += running as i64;
        }
    }

    pub fn move_into(&mut self, other: &mut WakeUps) {
        other.count += std::mem::take(&mut self.count);
        if let Some(unshown) = &mut self.unshown {
            *other.unshown.get_or_insert(0) += std::mem::take(unshown);
        }
    }

    /// What the wake-ups since the last call have cost. If that is too much or too little because
    /// one source was ahead, the next call makes up for it.
    pub fn take_cost(&mut self) -> Nanos {
        let count = std::mem::take(&mut self.count);
        let Some(unshown) = &mut self.unshown else {
            return 0;
        };

        let cost = (*unshown).clamp(0, (count * MAX_COST) as i64);
        *unshown = (*unshown - cost).clamp(-MAX_LEAD, MAX_LEAD);
        (cost as Nanos).saturating_sub(count * WAKERS_PART)
    }
}
