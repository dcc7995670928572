//! One thread's time: how long is measured, and where is sampled.
//!
//! The [`Timer`] tells how long the thread ran, waited for a CPU and was blocked. A sleep that is
//! too long to be missed is an episode with its own start and length. All other time goes into a
//! pool for its state, and the samples of that state share it.

mod pool;
mod pools;
mod timer;

pub use pool::{Limits, Pool};
pub use pools::{Pools, Stretch};

use crate::model::record::State;
use crate::model::{Nanos, StackId};
use crate::session::observation::{Activity, Origin, Purpose, Reading, Spacing, Switched};
use crate::target::thread::Schedule;
use timer::{Timer, Times};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place {
    pub stack: StackId,
    pub state: State,
}

/// What a look found.
#[derive(Clone, Copy)]
pub enum Look {
    Unchanged,
    Runnable,
    Blocked(Place),
}

/// A sleep with its own start and length.
#[derive(Clone, Copy, Debug)]
pub struct Episode {
    pub place: Place,
    pub since: Nanos,
    /// Its start is in the profile already.
    pub is_entered: bool,
}

/// The sleep that the last look found.
struct Sleep {
    episode: Episode,
    /// Its start comes from a record of the switch. Otherwise it is the time of the first look.
    is_exact: bool,
    looks: u64,
    is_long: bool,
}

pub struct Account {
    origin: Origin,
    /// When the thread is followed from, if it is old.
    since: Nanos,
    /// `None` until the thread's start is known.
    timer: Option<Timer>,
    sleep: Option<Sleep>,
    /// The stack of the last sample, for as long as the thread has not run since.
    stopped_in: Option<StackId>,
    in_kernel: Option<Nanos>,
    pub pools: Pools,
    /// The episodes that have ended, each with the time of that.
    pub over: Vec<(Episode, Nanos)>,
    /// All the CPU time that has been measured and not yet taken by the caller.
    pub used: Nanos,
}

impl Account {
    /// `since` is when the run began, or went on after a gap.
    pub fn new(origin: Origin, since: Nanos) -> Account {
        Account {
            origin,
            since,
            timer: if let Origin::Born(at) = origin {
                Some(Timer::new(at, Some(Schedule::default())))
            } else {
                None
            },
            sleep: None,
            stopped_in: None,
            in_kernel: (origin != Origin::Old).then_some(0),
            pools: Pools::default(),
            over: Vec::new(),
            used: 0,
        }
    }

    pub fn has_time(&self) -> bool {
        self.used > 0
            || !self.over.is_empty()
            || self.pools.running.time() + self.pools.blocked.time() > 0
    }

    /// The episode that the thread is in.
    pub fn episode(&mut self) -> Option<&mut Episode> {
        self.sleep
            .as_mut()
            .filter(|sleep| sleep.is_long)
            .map(|sleep| &mut sleep.episode)
    }

    /// Where the thread is, as far as the last look can vouch for it.
    pub fn resting_stack(&self) -> Option<StackId> {
        self.sleep
            .as_ref()
            .map(|sleep| sleep.episode.place.stack)
            .or(self.stopped_in)
    }

    pub fn add_sample(&mut self, stack: StackId, at: Nanos, weight: u64, purpose: Purpose) {
        if matches!(purpose, Purpose::Running | Purpose::Runnable) {
            self.pools.running.add_sample(stack, at, weight);
        }
        if matches!(purpose, Purpose::Queued | Purpose::Runnable) {
            self.pools.queued.add_sample(stack, at, weight);
        }
        if purpose == Purpose::BrieflyQueued {
            self.pools.briefly_queued.add_sample(stack, at, weight);
        }
        if purpose == Purpose::Woken {
            self.pools.woken.add_sample(stack, at, weight);
        }
    }

    /// Takes in that we have held the thread. It stays in this stack until it runs again.
    pub fn stop_in(&mut self, stack: StackId, at: Nanos, length: Nanos) {
        self.stopped_in = Some(stack);
        if let Some(timer) = self.timer.as_mut().filter(|_| self.sleep.is_none()) {
            timer.add_stop(length);
            self.pools.held.add_exact(stack, at, length);
        }
    }

    /// Takes in that we have stopped the thread in its sleep.
    pub fn restart_in(&mut self, stack: StackId, held: Nanos) {
        self.pools.held_asleep += held;
        self.pools.restarted_in = Some(stack);
    }

    /// `last_tick` is when the tick before this one ended.
    pub fn look(&mut self, reading: &Reading, look: Look, spacing: Spacing, last_tick: Nanos) {
        if let Some(total) = reading.in_kernel {
            self.pools.in_kernel +=
                total.saturating_sub(self.in_kernel.replace(total).unwrap_or(total));
        }

        let mut timer = self
            .timer
            .take()
            .unwrap_or_else(|| self.start(reading, look, spacing));
        let goes_on = matches!(look, Look::Unchanged) && self.sleep.is_some();
        self.add_switches(&mut timer, reading.switched);
        timer.read(
            reading.at,
            reading.schedule,
            !goes_on && !matches!(look, Look::Blocked(_)),
        );

        match look {
            _ if goes_on || self.sleep.as_ref().is_some_and(|sleep| sleep.looks == 0) => {}
            Look::Blocked(place) => {
                self.begin_sleep(&mut timer, reading, place, spacing, last_tick)
            }
            Look::Runnable | Look::Unchanged => {
                self.pools.runnable_looks += 1;
                if let Some(stack) = self
                    .stopped_in
                    .take()
                    .filter(|_| matches!(look, Look::Unchanged))
                {
                    self.add_sample(stack, reading.at, 1, Purpose::Queued);
                    self.stopped_in = Some(stack);
                }
                self.end_sleep(&mut timer, reading.switched, reading.at, spacing, last_tick);
                self.add(timer.advance(reading.at, false), reading.at);
            }
        }
        self.timer = Some(timer);

        if let Some(sleep) = &mut self.sleep {
            sleep.looks += 1;
            let age = reading.at.saturating_sub(sleep.episode.since);
            sleep.is_long |= if sleep.is_exact {
                age >= spacing.long_sleep()
            } else {
                sleep.looks > 1
            };
        }
    }

    /// The timer of a thread whose first look this is.
    fn start(&mut self, reading: &Reading, look: Look, spacing: Spacing) -> Timer {
        let totals = reading.schedule.unwrap_or_default();
        match (self.origin, look) {
            // Its birth is as likely to be anywhere in the time since the last tick.
            (Origin::After(after), _)
                if totals.running_ns <= reading.at.saturating_sub(after) + spacing.looks =>
            {
                let slept = if matches!(look, Look::Blocked(_)) {
                    spacing.looks / 2
                } else {
                    0
                };
                let age = totals.running_ns + totals.queued_ns + slept;
                Timer::born_about(reading.at.saturating_sub(age), after)
            }
            // The first look stands for the moments that it took us to get to it.
            (Origin::Old, Look::Blocked(place)) => {
                let episode = Episode {
                    place,
                    since: self.since,
                    is_entered: false,
                };
                self.sleep = Some(Sleep {
                    episode,
                    is_exact: true,
                    looks: 0,
                    is_long: true,
                });
                Timer::new(self.since, reading.schedule)
            }
            (Origin::Old, _) => {
                let missed = reading.at.saturating_sub(self.since);
                self.pools.add(
                    timer::in_proportion(missed, totals.running_ns, totals.queued_ns, 0),
                    reading.at,
                );
                Timer::new(reading.at, reading.schedule)
            }
            // It has taken over its id by `exec`, and has the totals of a longer life.
            _ => Timer::new(reading.at, reading.schedule),
        }
    }

    fn begin_sleep(
        &mut self,
        timer: &mut Timer,
        reading: &Reading,
        place: Place,
        spacing: Spacing,
        last_tick: Nanos,
    ) {
        // The records end a moment before the look, and may still be in the sleep before this one.
        let is_this_one = |switched: &Switched| {
            switched.activity == Activity::Asleep
                && (self.sleep.is_none() || switched.woke.is_some())
        };
        let since = reading
            .switched
            .filter(is_this_one)
            .map_or(reading.at, |switched| switched.since);

        self.end_sleep(timer, reading.switched, since, spacing, last_tick);
        let since = since
            .max(timer.accounted_to() + timer.unpaid().running)
            .min(reading.at);
        self.add(timer.advance(since, true), since);

        let episode = Episode {
            place,
            since: since.max(timer.accounted_to()).min(reading.at),
            is_entered: false,
        };
        self.sleep = Some(Sleep {
            episode,
            is_exact: reading.switched.is_some(),
            looks: 0,
            is_long: false,
        });
        self.stopped_in = None;
    }

    /// Ends the last look's sleep. The thread has done all that the timer has read by `latest`.
    fn end_sleep(
        &mut self,
        timer: &mut Timer,
        switched: Option<Switched>,
        latest: Nanos,
        spacing: Spacing,
        last_tick: Nanos,
    ) {
        let Some(Sleep {
            episode,
            is_exact,
            looks,
            is_long,
        }) = self.sleep.take()
        else {
            return;
        };
        let by_totals = latest.saturating_sub(timer.unpaid().total());

        // A look cannot tell a thread that has been woken from one that sleeps, until it is given a
        // CPU.
        let waited = timer.first_wake_up(last_tick.saturating_sub(by_totals), switched);
        let got_cpu = switched.map_or(last_tick, |it| {
            it.woke
                .filter(|&woke| woke >= episode.since)
                .unwrap_or(latest)
        });
        let until = got_cpu
            .saturating_sub(if switched.is_some() { waited } else { 0 })
            .min(by_totals)
            .max(episode.since);
        timer.add_wake_up(waited);
        self.pools
            .after_sleep
            .add_exact(episode.place.stack, until, waited);

        let is_long = is_long || (is_exact && until - episode.since >= spacing.long_sleep());
        if is_long {
            timer.add_sleep(until - episode.since);
            self.over.push((episode, until));
        }

        // The time before the first look and after the last is in the pool, and one sample stands
        // for that.
        let weight = if is_long {
            u64::from(!is_exact || switched.is_none())
        } else {
            looks
        };
        self.pools
            .blocked
            .add_sample(episode.place, episode.since, weight);
        self.pools.last_sleep = Some(episode.place);
    }

    fn add_switches(&mut self, timer: &mut Timer, switched: Option<Switched>) {
        timer.add_switches(switched);
        self.pools.brief_to_come =
            switched.map_or(0, |it| self.pools.brief_to_come + it.briefly_preempted);
        self.pools.unstarted_to_come += switched.map_or(0, |it| it.unstarted);
    }

    fn add(&mut self, times: Times, at: Nanos) {
        self.used += times.running;
        self.pools.add(times, at);
    }

    /// Accounts for the rest of a thread that has exited.
    pub fn end(
        &mut self,
        at: Nanos,
        switched: Option<Switched>,
        spacing: Spacing,
        last_tick: Nanos,
    ) {
        let Some(mut timer) = self.timer.take() else {
            return;
        };
        let was_blocked = self.sleep.is_some();

        self.add_switches(&mut timer, switched);
        self.end_sleep(&mut timer, switched, at, spacing, last_tick.min(at));
        let rest = timer.close(at, was_blocked);

        // An estimate of its last CPU time is left out, since the clock of the process has the real
        // one.
        self.add(
            Times {
                running: if switched.is_some() { rest.running } else { 0 },
                ..rest
            },
            at,
        );
        if switched.is_none() && matches!(self.origin, Origin::Born(_)) {
            self.pools.guessed_end = rest;
        }
    }

    /// Accounts for all time up to the end of the run, or up to a gap in it.
    pub fn close(&mut self, at: Nanos) {
        match (&mut self.sleep, self.timer.take()) {
            (Some(sleep), _) => {
                sleep.is_long = true;
                self.pools.last_sleep = Some(sleep.episode.place);
            }
            (None, Some(mut timer)) => self.add(timer.close(at, false), at),
            (None, None) => {}
        }
    }
}

#[cfg(test)]
mod tests;
