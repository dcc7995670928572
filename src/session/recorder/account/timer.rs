//! How long one thread has run, waited for a CPU and been blocked.
//!
//! The scheduler's totals are exact, and the rest of the thread's life is blocked time. But the
//! totals lag: time on a CPU is booked at the scheduler's ticks, and a wait for a CPU only once it
//! is over. So while the thread can run, the time that may be unbooked is held back. Everything is
//! counted from the start, so no error builds up.
//!
//! Time is *booked* once it is in the scheduler's totals, and *handed out* once the timer has given
//! it to its caller. In between it is *pending*.

use super::usual_wait::{UsualWait, Waits};
use crate::model::{MILLISECOND, Nanos, SECOND};
use crate::session::observation::{Activity, Switched};
use crate::target::thread::Schedule;

/// The longest time between two of the scheduler's ticks.
pub const BOOKING_LAG: Nanos = 10 * MILLISECOND;
/// On a CPU that runs without those ticks, time is booked this often at least.
const LONGEST_LAG: Nanos = 2 * SECOND;
/// How far the totals may be behind the switches, when those begin to be known.
const UNKNOWN_LAG: i64 = 5 * BOOKING_LAG as i64;
/// This much measured time shows how a thread's time divides between running and waiting.
const TELLING_TIME: Nanos = 100 * MILLISECOND;

/// What a look says of a thread. The totals of a blocked one have no lag.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum RunState {
    Runnable,
    Blocked,
}

/// A length of time for each state.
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
/// after the records, and so can be ahead of them, which makes `running` negative.
#[derive(Clone, Copy, Default)]
struct SwitchTimes {
    running: i64,
    preempted: i64,
    asleep: i64,
    activity: Activity,
}

impl SwitchTimes {
    /// Divides the last of a thread's time. What the switches do not cover counts as queued.
    fn divide(self, time: Nanos) -> Times {
        let running = at_least_zero(self.running).min(time);
        let not_preempted = (time - running).saturating_sub(at_least_zero(self.preempted));
        let blocked = at_least_zero(self.asleep).min(not_preempted);
        Times {
            running,
            queued: time - running - blocked,
            woken: 0,
            blocked,
        }
    }
}

/// Turns the readings of one thread into lengths of time that add up to its life.
pub struct Timer {
    /// When the thread was born or first seen.
    start: Nanos,
    /// A birth that was estimated may turn out to be as early as this.
    earliest_start: Nanos,
    /// The scheduler's totals at the latest reading.
    latest: Option<Schedule>,
    read_at: Nanos,
    /// The totals took their present values between these two readings.
    changed_after: Nanos,
    changed_by: Nanos,
    /// What the scheduler has booked since the start.
    booked_running: Nanos,
    booked_queued: Nanos,
    new_waits: Waits,
    handed_out: Times,
    /// `None` while the switches are not known.
    shown: Option<SwitchTimes>,
    /// The part of the run before `start`, until [`Timer::take_missed`] has divided it.
    missed: Nanos,
}

impl Timer {
    /// `totals` are those at `start`.
    pub fn new(start: Nanos, totals: Option<Schedule>) -> Timer {
        Timer {
            start,
            earliest_start: start,
            latest: totals,
            read_at: start,
            changed_after: start,
            changed_by: start,
            booked_running: 0,
            booked_queued: 0,
            new_waits: Waits::default(),
            handed_out: Times::default(),
            shown: Some(SwitchTimes::default()),
            missed: 0,
        }
    }

    /// The timer of a runnable thread that we first saw `missed` after the run began.
    pub fn late(start: Nanos, totals: Option<Schedule>, missed: Nanos) -> Timer {
        Timer {
            missed,
            ..Timer::new(start, totals)
        }
    }

    /// Whether enough has been measured for [`Timer::take_missed`] to divide well.
    pub fn can_divide_missed(&self) -> bool {
        self.handed_out.total() >= TELLING_TIME
    }

    /// Divides the time before the first look like the time since. The totals of the thread's life
    /// cannot serve: they lack the wait that it is in, and may be from calmer times.
    pub fn take_missed(&mut self) -> Times {
        let past = self.handed_out;
        let missed = std::mem::take(&mut self.missed);
        in_proportion(missed, past.running, past.queued + past.woken, 0)
    }

    /// The timer of a new thread whose time of birth is an estimate.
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

    /// No wait for a CPU that is not booked yet can have begun before this.
    pub fn booked_to(&self) -> Nanos {
        self.changed_after
    }

    /// Takes in the switches since the last look.
    pub fn add_switches(&mut self, switched: Option<Switched>) {
        let before = self.shown.unwrap_or(SwitchTimes {
            preempted: UNKNOWN_LAG,
            asleep: UNKNOWN_LAG,
            ..SwitchTimes::default()
        });
        self.shown = switched.map(|switched| SwitchTimes {
            running: before.running + switched.running as i64,
            preempted: before.preempted + switched.preempted as i64,
            asleep: before.asleep + switched.asleep as i64,
            activity: switched.activity,
        });
    }

    /// Takes in a look's totals. Where the kernel keeps none, the look stands for the time since
    /// the last.
    pub fn read(&mut self, at: Nanos, totals: Option<Schedule>, state: RunState) {
        let elapsed = at.saturating_sub(self.read_at);

        if let (Some(now), Some(before)) = (totals, self.latest) {
            let grown = growth(before, now, elapsed).unwrap_or_default();
            self.booked_running += grown.running;
            self.booked_queued += grown.queued;
            self.new_waits = Waits {
                count: now.runs.saturating_sub(before.runs),
                total: grown.queued,
            };
        } else if state == RunState::Runnable {
            self.booked_running += elapsed;
        }

        if totals != self.latest || totals.is_none() {
            self.changed_after = self.read_at;
            self.changed_by = at;
        }
        self.latest = totals;
        self.read_at += elapsed;
    }

    /// What has been booked and not yet handed out.
    pub fn pending(&self) -> Times {
        let running = self.booked_running.saturating_sub(self.handed_out.running);
        let queued_before = self.handed_out.queued + self.handed_out.woken;
        let queued = self.booked_queued.saturating_sub(queued_before);

        // A wait for a CPU that no preemption explains came after a wake-up.
        let woken = match self.shown {
            Some(shown) => queued.saturating_sub(at_least_zero(shown.preempted)),
            None => 0,
        };
        Times {
            running,
            queued: queued - woken,
            woken,
            blocked: 0,
        }
    }

    /// How long the thread waited for a CPU after the first of its wake-ups since the last look. It
    /// is known to have waited for `least`.
    pub fn first_wake_up(
        &self,
        least: Nanos,
        switched: Option<Switched>,
        usual: &mut UsualWait,
    ) -> Nanos {
        let pending = self.pending();
        match switched {
            Some(switched) => {
                let mean_wait = pending.woken / switched.wakes.max(1);
                least.max(mean_wait).min(pending.woken)
            }
            None => least
                .max(usual.first_of(self.new_waits))
                .min(pending.queued),
        }
    }

    /// The length of the first wait for a CPU since the last look, which is known to have gone on
    /// beyond `least`.
    pub fn first_wait(&self, least: Nanos, usual: &mut UsualWait) -> Nanos {
        let beyond = Waits {
            total: self.new_waits.total.saturating_sub(least),
            ..self.new_waits
        };
        least + usual.first_of(beyond)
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

    /// Hands out the time before `until` that is certain.
    pub fn advance(&mut self, until: Nanos, state: RunState) -> Times {
        self.trim_excess_wait(until);

        let mut times = self.pending();
        let rest = until.saturating_sub(self.accounted_to() + times.total());
        match state {
            RunState::Blocked => times.blocked = rest,
            RunState::Runnable => self.add_certain_part(&mut times, rest, until),
        }

        // What no sleep explains was taken by the hypervisor.
        if let Some(shown) = self.shown {
            let stolen = times.blocked.saturating_sub(at_least_zero(shown.asleep));
            self.booked_queued += stolen;
            times.blocked -= stolen;
            times.queued += stolen;
        }
        self.hand_out(times);

        // Leaving a CPU books all the time on it.
        if let Some(shown) = &mut self.shown
            && shown.activity != Activity::OnCpu
        {
            shown.running = shown.running.min(0);
        }
        times
    }

    /// The first wait to be booked may have begun before the timer's start, and then does not fit
    /// before `until`. An estimated birth is moved back to make room, and the rest of the wait is
    /// dropped.
    fn trim_excess_wait(&mut self, until: Nanos) {
        let pending = self.pending();
        let overshoot = (self.accounted_to() + pending.total()).saturating_sub(until);
        let excess = (pending.queued + pending.woken).min(overshoot);

        let older_by = excess.min(self.start - self.earliest_start);
        self.start -= older_by;
        self.booked_queued -= excess - older_by;
    }

    /// Adds to the pending `times` of a runnable thread what is certain of the unbooked `rest`.
    fn add_certain_part(&self, times: &mut Times, rest: Nanos, until: Nanos) {
        let surely_booked_to = self.changed_after.saturating_sub(BOOKING_LAG);
        let explained_to =
            self.start + self.booked_running + self.booked_queued + self.handed_out.blocked;
        times.blocked = surely_booked_to.saturating_sub(explained_to).min(rest);

        let wait = self.unbooked_wait(until, times).min(rest - times.blocked);
        if self.activity() == Some(Activity::Asleep) {
            times.woken += wait;
        } else {
            times.queued += wait;
        }
    }

    /// What the thread is doing by its last switch, if that is known.
    fn activity(&self) -> Option<Activity> {
        self.shown.map(|shown| shown.activity)
    }

    /// The wait for a CPU that is neither booked nor handed out yet. A thread that can run, and
    /// whose totals stand still, is waiting for a CPU. The scheduler books that wait only when it
    /// is over, but a live profile has to show it sooner.
    fn unbooked_wait(&self, now: Nanos, pending: &Times) -> Nanos {
        let waited = match self.activity() {
            Some(Activity::OnCpu) => 0,
            _ => now.saturating_sub(self.changed_by + BOOKING_LAG),
        };
        let counted =
            self.handed_out.queued + self.handed_out.woken + pending.queued + pending.woken;
        (self.booked_queued + waited).saturating_sub(counted)
    }

    /// Hands out all the rest, up to the thread's exit or the end of the run.
    pub fn close(&mut self, at: Nanos, at_last_look: RunState) -> Times {
        let rest = at.saturating_sub(self.accounted_to());
        let has_never_run = self.latest == Some(Schedule::default());
        let has_stood_still = self.changed_by + BOOKING_LAG < self.read_at || has_never_run;

        let times = match self.shown {
            Some(shown) => shown.divide(rest),
            None if at_last_look == RunState::Blocked => Times {
                blocked: rest,
                ..Times::default()
            },
            None if has_stood_still => Times {
                queued: rest,
                ..Times::default()
            },
            None => {
                let past = self.handed_out;
                in_proportion(rest, past.running, past.queued + past.woken, past.blocked)
            }
        };
        self.hand_out(times);
        times
    }

    /// Hands out a sleep whose length is known by itself.
    pub fn add_sleep(&mut self, length: Nanos) {
        self.hand_out(Times {
            blocked: length,
            ..Times::default()
        });
    }

    fn hand_out(&mut self, times: Times) {
        self.handed_out.running += times.running;
        self.handed_out.queued += times.queued;
        self.handed_out.woken += times.woken;
        self.handed_out.blocked += times.blocked;

        if let Some(shown) = &mut self.shown {
            shown.running -= times.running as i64;
            shown.preempted = (shown.preempted - times.queued as i64).max(0);
            shown.asleep = (shown.asleep - (times.blocked + times.woken) as i64).max(0);
        }
    }
}

/// By how much the totals have grown in the time `elapsed`. `None` if they cannot be one thread's:
/// after an `exec` by another thread, the id has that thread's totals.
fn growth(before: Schedule, now: Schedule, elapsed: Nanos) -> Option<Times> {
    let running = now.running_ns.checked_sub(before.running_ns)?;
    let queued = now.queued_ns.checked_sub(before.queued_ns)?;
    if running > elapsed + LONGEST_LAG {
        return None;
    }
    Some(Times {
        running,
        queued,
        ..Times::default()
    })
}

fn at_least_zero(shown: i64) -> Nanos {
    shown.max(0) as Nanos
}

/// Divides `time` in the proportions of the other three. If all are 0, it counts as running.
fn in_proportion(time: Nanos, running: Nanos, queued: Nanos, blocked: Nanos) -> Times {
    let whole = (running as u128 + queued as u128 + blocked as u128).max(1);
    let share_of = |part: Nanos| (time as u128 * part as u128 / whole) as Nanos;
    let queued = share_of(queued);
    let blocked = share_of(blocked);
    Times {
        running: time - queued - blocked,
        queued,
        woken: 0,
        blocked,
    }
}
