//! What the ticker remembers of one thread from look to look.

use super::switches::Switches;
use crate::model::{MILLISECOND, Nanos};
use crate::session::observation::{Found, Origin};
use crate::sys::Tid;
use crate::target::thread::Schedule;

/// A thread's time in the kernel is read again when it has run for this long.
const KERNEL_TIME_STEP: Nanos = 5 * MILLISECOND;
/// The name of a running thread is read at least once in so many looks.
const LOOKS_BETWEEN_NAMES: u32 = 64;

/// Whether a feed tells of a thread.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Coverage {
    Covered,
    /// It has not been attached to the feed, or there is no feed.
    NotYet,
    /// It could not be attached to the feed.
    Refused,
}

pub struct FollowedThread {
    pub pid: Tid,
    pub origin: Origin,
    pub coverage: Coverage,
    pub switches: Switches,
    /// How many looks at it have been reported.
    pub looks: u32,
    /// When it was last found alive, and once it is gone the likeliest time of its exit.
    pub alive_at: Nanos,
    /// When the tick began in which a look at the thread was last reported to the recorder.
    pub looked_at: Nanos,
    /// When a look last found that it had run. `None` if it has slept since we came.
    pub ran_at: Option<Nanos>,
    pub is_asleep: bool,
    /// Its CPU time at the last look, and when its `stat` was last read.
    pub cpu_time: Nanos,
    pub cpu_time_at_stat: Nanos,
    /// For how many ticks we have waited for its stack.
    pub pending_ticks: u64,
    /// For how many ticks it has been gone from `/proc` while we wait for the record of its exit.
    pub gone_ticks: u32,
    /// Its counters have been asked for.
    pub is_counted: bool,
    /// The thread's total time in the run queue, as far as it has been spent on queue probes. The
    /// thread earns its next probe by queueing for one more tick interval than this.
    pub probed_queue_time: Nanos,
}

impl FollowedThread {
    pub fn new(pid: Tid, origin: Origin, coverage: Coverage) -> FollowedThread {
        FollowedThread {
            pid,
            origin,
            coverage,
            switches: Switches::default(),
            looks: 0,
            alive_at: 0,
            looked_at: 0,
            ran_at: None,
            is_asleep: false,
            cpu_time: 0,
            cpu_time_at_stat: 0,
            pending_ticks: 0,
            gone_ticks: 0,
            is_counted: false,
            probed_queue_time: 0,
        }
    }

    /// Remembers what a look has found.
    pub fn note_look(&mut self, found: &Found, at: Nanos, schedule: Option<Schedule>) {
        let is_first_look = self.looks == 0;
        let was_there_before_us = is_first_look && self.origin == Origin::Old;
        match found {
            Found::Unchanged => {}
            Found::Blocked(_) if was_there_before_us && schedule.is_some() => self.is_asleep = true,
            _ => {
                self.is_asleep = matches!(found, Found::Blocked(_));
                self.ran_at = Some(at);
            }
        }

        let totals = schedule.unwrap_or_default();
        if is_first_look {
            self.probed_queue_time = totals.queued_ns;
        }
        self.looks = self.looks.saturating_add(1);
        self.alive_at = at;
        self.cpu_time = totals.running_ns;
    }

    /// The name of a running thread is read often at first, when threads tend to name themselves,
    /// and then seldom. That of a blocked thread comes with its stack.
    pub fn is_name_due(&self, found: &Found) -> bool {
        let is_turn =
            self.looks.is_power_of_two() || self.looks.is_multiple_of(LOOKS_BETWEEN_NAMES);
        is_turn && matches!(found, Found::Runnable)
    }

    pub fn is_kernel_time_due(&self) -> bool {
        self.looks == 1 || self.cpu_time >= self.cpu_time_at_stat + KERNEL_TIME_STEP
    }
}
