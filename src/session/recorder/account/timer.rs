//! How long one thread has run, waited for a CPU and been blocked.
//!
//! The scheduler's totals are exact, and the rest of the thread's life is blocked time. But the
//! totals lag: time on a CPU is booked at the scheduler's ticks, and a wait for a CPU only once it
//! is over. So while the thread can run, the time that may be unbooked is held back. Everything is
//! counted from the start, so no error builds up.

use crate::model::{MILLISECOND, Nanos, SECOND};
use crate::session::observation::{Activity, Switched};
use crate::target::thread::Schedule;

/// The longest time between two of the scheduler's ticks.
const BOOKING_LAG: Nanos = 10 * MILLISECOND;
/// On a CPU that runs without those ticks, time is booked this often at least.
const LONGEST_LAG: Nanos = 2 * SECOND;
/// How far the totals may be behind the switches, when those begin to be known.
const UNKNOWN_LAG: i64 = 5 * BOOKING_LAG as i64;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Times {
    pub running: Nanos,
    /// Waiting for a CPU, apart from `woken`.
    pub queued: Nanos,
    /// Waiting for a CPU at the end of a sleep, as far as that can be told.
    pub woken: Nanos,
    pub blocked: Nanos,
}

impl Times {
    pub fn total(&self) -> Nanos {
        self.running + self.queued + self.woken + self.blocked
    }
}

/// The time that the switches have shown and that has not been handed out yet. The totals are read
/// after the records, and so can be ahead of them.
#[derive(Clone, Copy, Default)]
struct Shown {
    running: i64,
    preempted: i64,
    asleep: i64,
    activity: Activity,
}

pub struct Timer {
    /// When the thread was born or first seen. A birth that was estimated may turn out to be as
    /// early as the second.
    start: Nanos,
    earliest_start: Nanos,
    /// The scheduler's totals at the latest reading.
    latest: Option<Schedule>,
    read_at: Nanos,
    /// The totals took their present values after the first of these times, and had them by the
    /// second.
    changed: (Nanos, Nanos),
    /// What the scheduler has booked since the start.
    booked_running: Nanos,
    booked_queued: Nanos,
    /// The mean length of the waits for a CPU that the latest reading added.
    mean_wait: Nanos,
    handed_out: Times,
    /// `None` while the switches are not known.
    shown: Option<Shown>,
}

impl Timer {
    /// `totals` are those at `start`.
    pub fn new(start: Nanos, totals: Option<Schedule>) -> Timer {
        Timer {
            start,
            earliest_start: start,
            latest: totals,
            read_at: start,
            changed: (start, start),
            booked_running: 0,
            booked_queued: 0,
            mean_wait: 0,
            handed_out: Times::default(),
            shown: Some(Shown::default()),
        }
    }

    /// For a new thread whose time of birth is an estimate.
    pub fn born_about(start: Nanos, earliest_start: Nanos) -> Timer {
        Timer {
            earliest_start,
            ..Timer::new(start.max(earliest_start), Some(Schedule::default()))
        }
    }

    /// All time before this has been handed out.
    pub fn accounted_to(&self) -> Nanos {
        self.start + self.handed_out.total()
    }

    /// Takes in the switches since the last look.
    pub fn add_switches(&mut self, switched: Option<Switched>) {
        let before = self.shown.unwrap_or(Shown {
            preempted: UNKNOWN_LAG,
            asleep: UNKNOWN_LAG,
            ..Shown::default()
        });
        self.shown = switched.map(|switched| Shown {
            running: before.running + switched.running as i64,
            preempted: before.preempted + switched.preempted as i64,
            asleep: before.asleep + switched.asleep as i64,
            activity: switched.activity,
        });
    }

    /// Takes in a look's totals. Where the kernel keeps none, the look stands for the time since
    /// the last.
    pub fn read(&mut self, at: Nanos, totals: Option<Schedule>, is_runnable: bool) {
        let elapsed = at.saturating_sub(self.read_at);

        match totals.zip(self.latest) {
            None => self.booked_running += if is_runnable { elapsed } else { 0 },
            // After an `exec` by another thread, the id has that thread's totals, which are no
            // growth.
            Some((now, before)) => {
                let running = now
                    .running_ns
                    .checked_sub(before.running_ns)
                    .filter(|&it| it <= elapsed + LONGEST_LAG);
                let (running, queued) = running
                    .zip(now.queued_ns.checked_sub(before.queued_ns))
                    .unwrap_or_default();
                self.booked_running += running;
                self.booked_queued += queued;
                self.mean_wait = queued / now.runs.saturating_sub(before.runs).max(1);
            }
        }

        if totals != self.latest || totals.is_none() {
            self.changed = (self.read_at, at);
        }
        self.latest = totals;
        self.read_at += elapsed;
    }

    /// What has been booked and not yet handed out.
    pub fn unpaid(&self) -> Times {
        let running = self.booked_running.saturating_sub(self.handed_out.running);
        let queued = self
            .booked_queued
            .saturating_sub(self.handed_out.queued + self.handed_out.woken);
        let woken = self
            .shown
            .map_or(0, |shown| queued.saturating_sub(owed(shown.preempted)));
        Times {
            running,
            queued: queued - woken,
            woken,
            blocked: 0,
        }
    }

    /// How long the thread waited for a CPU after the first of its wake-ups since the last look. It
    /// is known to have waited for `least`.
    pub fn first_wake_up(&self, least: Nanos, switched: Option<Switched>) -> Nanos {
        let unpaid = self.unpaid();
        match switched {
            Some(switched) => least
                .max(unpaid.woken / switched.wakes.max(1))
                .min(unpaid.woken),
            None => least.max(self.mean_wait).min(unpaid.queued),
        }
    }

    /// Hands out a wait for a CPU that has been booked, and whose place is known by itself.
    pub fn add_wake_up(&mut self, length: Nanos) {
        self.hand_out(Times {
            woken: length,
            ..Times::default()
        });
    }

    /// Hands out the time for which we held the thread. To the scheduler it was asleep.
    pub fn add_stop(&mut self, length: Nanos) {
        self.booked_queued += length;
        self.add_wake_up(length);
    }

    /// Hands out the time before `until` that is certain. `is_blocked` says that the totals have no
    /// lag.
    pub fn advance(&mut self, until: Nanos, is_blocked: bool) -> Times {
        // The first wait to be booked may have begun before we did.
        let unpaid = self.unpaid();
        let excess = (unpaid.queued + unpaid.woken)
            .min((self.accounted_to() + unpaid.total()).saturating_sub(until));
        let older_by = excess.min(self.start - self.earliest_start);
        self.start -= older_by;
        self.booked_queued -= excess - older_by;

        let mut times = self.unpaid();
        let rest = until.saturating_sub(self.accounted_to() + times.total());
        if is_blocked {
            times.blocked = rest;
        } else {
            let surely_booked_to = self.changed.0.saturating_sub(BOOKING_LAG);
            let explained =
                self.start + self.booked_running + self.booked_queued + self.handed_out.blocked;
            times.blocked = surely_booked_to.saturating_sub(explained).min(rest);

            let wait = self.unbooked_wait(until, &times).min(rest - times.blocked);
            let is_woken = self
                .shown
                .is_some_and(|shown| shown.activity == Activity::Asleep);
            *if is_woken {
                &mut times.woken
            } else {
                &mut times.queued
            } += wait;
        }

        // What no sleep explains was taken by the hypervisor.
        let stolen = self
            .shown
            .map_or(0, |shown| times.blocked.saturating_sub(owed(shown.asleep)));
        self.booked_queued += stolen;
        let times = self.hand_out(Times {
            blocked: times.blocked - stolen,
            queued: times.queued + stolen,
            ..times
        });

        // Leaving a CPU books all the time on it.
        if let Some(shown) = self
            .shown
            .as_mut()
            .filter(|shown| shown.activity != Activity::OnCpu)
        {
            shown.running = shown.running.min(0);
        }
        times
    }

    /// A thread that can run, and whose totals stand still, is waiting for a CPU. That must show
    /// before it is over.
    fn unbooked_wait(&self, now: Nanos, due: &Times) -> Nanos {
        let is_on_cpu = self
            .shown
            .is_some_and(|shown| shown.activity == Activity::OnCpu);
        let waited = if is_on_cpu {
            0
        } else {
            now.saturating_sub(self.changed.1 + BOOKING_LAG)
        };
        (self.booked_queued + waited)
            .saturating_sub(self.handed_out.queued + self.handed_out.woken + due.queued + due.woken)
    }

    /// Hands out all the rest, up to the thread's exit or the end of the run. `was_blocked` is of
    /// the last look.
    pub fn close(&mut self, at: Nanos, was_blocked: bool) -> Times {
        let rest = at.saturating_sub(self.accounted_to());
        let has_stood_still =
            self.changed.1 + BOOKING_LAG < self.read_at || self.latest == Some(Schedule::default());

        let times = match self.shown {
            Some(shown) => {
                let running = owed(shown.running).min(rest);
                let blocked =
                    owed(shown.asleep).min((rest - running).saturating_sub(owed(shown.preempted)));
                Times {
                    running,
                    blocked,
                    queued: rest - running - blocked,
                    woken: 0,
                }
            }
            None if was_blocked => Times {
                blocked: rest,
                ..Times::default()
            },
            None if has_stood_still => Times {
                queued: rest,
                ..Times::default()
            },
            None => {
                let Times {
                    running,
                    queued,
                    woken,
                    blocked,
                } = self.handed_out;
                in_proportion(rest, running, queued + woken, blocked)
            }
        };
        self.hand_out(times)
    }

    /// Hands out a sleep whose length is known by itself.
    pub fn add_sleep(&mut self, length: Nanos) {
        self.hand_out(Times {
            blocked: length,
            ..Times::default()
        });
    }

    fn hand_out(&mut self, times: Times) -> Times {
        self.handed_out.running += times.running;
        self.handed_out.queued += times.queued;
        self.handed_out.woken += times.woken;
        self.handed_out.blocked += times.blocked;

        if let Some(shown) = &mut self.shown {
            shown.running -= times.running as i64;
            shown.preempted = (shown.preempted - times.queued as i64).max(0);
            shown.asleep = (shown.asleep - (times.blocked + times.woken) as i64).max(0);
        }
        times
    }
}

fn owed(shown: i64) -> Nanos {
    shown.max(0) as Nanos
}

/// Divides a time like these three. Without any, it counts as running.
pub fn in_proportion(time: Nanos, running: Nanos, queued: Nanos, blocked: Nanos) -> Times {
    let whole = (running as u128 + queued as u128 + blocked as u128).max(1);
    let [queued, blocked] =
        [queued, blocked].map(|part| (time as u128 * part as u128 / whole) as Nanos);
    Times {
        running: time - queued - blocked,
        queued,
        woken: 0,
        blocked,
    }
}
