//! One thread's time: how long is measured, and where is sampled.
//!
//! The [`Timer`] tells how long the thread ran, waited for a CPU and was blocked. A sleep that is
//! too long to be missed is an episode with its own start and length. All other time goes into a
//! pool for its state, and the samples of that state share it.

mod absence;
mod pool;
mod pools;
mod steal;
mod stops;
mod timer;
mod usual_wait;
mod wake_ups;

pub use absence::Absence;
pub use pool::{Limits, Pool};
pub use pools::{PlacedTime, Pools, Settlement};
pub use steal::MachineSteal;

use crate::model::record::State;
use crate::model::{Nanos, StackId};
use crate::session::observation::{Activity, Origin, Purpose, Reading, Spacing, Switched};
use crate::target::thread::Schedule;
use absence::Unwatched;
use steal::ThreadSteal;
use stops::Release;
use timer::{RunState, Timer, Times};
use usual_wait::UsualWait;

/// Where a thread sleeps, and what it waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SleepSite {
    pub stack: StackId,
    pub state: State,
}

/// What a look found.
#[derive(Clone, Copy)]
pub enum Look {
    /// The thread has not run since it was last found blocked, or was last stopped.
    Unchanged,
    Runnable,
    Blocked(SleepSite),
}

/// A sleep with its own start and length.
#[derive(Clone, Copy, Debug)]
pub struct Episode {
    pub site: SleepSite,
    pub since: Nanos,
    /// Its start is in the profile already.
    pub is_entered: bool,
}

impl Episode {
    fn new(site: SleepSite, since: Nanos) -> Episode {
        Episode {
            site,
            since,
            is_entered: false,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct EndedEpisode {
    pub episode: Episode,
    pub until: Nanos,
}

/// The sleep that the last look found.
struct Sleep {
    episode: Episode,
    /// The thread's switches were known when the sleep was found, or the sleep counts from the
    /// start of the account. Otherwise its start is the time of the first look that found it.
    is_exact: bool,
    /// How many looks have found it.
    looks: u64,
    /// It is too long to be missed, and so is recorded as an episode.
    is_long: bool,
}

impl Sleep {
    fn add_look(&mut self, at: Nanos, spacing: Spacing) {
        self.looks += 1;
        self.is_long |= if self.is_exact {
            at.saturating_sub(self.episode.since) >= spacing.long_sleep()
        } else {
            self.looks > 1
        };
    }
}

/// Turns the looks at one thread into episodes and pooled time.
pub struct Account {
    origin: Origin,
    /// When the run began, or went on after a gap. The account of an [`Origin::Old`] thread starts
    /// there.
    since: Nanos,
    /// `None` until the thread's start is known.
    timer: Option<Timer>,
    sleep: Option<Sleep>,
    /// The stack in which we last stopped the thread, for as long as it has not run since.
    stopped_in: Option<StackId>,
    /// The wait for a CPU that began when we let it go, until that wait is placed.
    release: Option<Release>,
    /// The latest [`Reading::in_kernel`].
    kernel_total: Option<Nanos>,
    /// The CPU time that has been measured and not yet taken by the caller.
    cpu_time: Nanos,
    unwatched: Unwatched,
    steal: ThreadSteal,
    wait_after_sleep: UsualWait,
    wait_after_stop: UsualWait,
    pub pools: Pools,
    /// The caller takes these out to record them.
    pub ended_episodes: Vec<EndedEpisode>,
}

impl Account {
    /// `since` is when the run began, or went on after a gap.
    pub fn new(origin: Origin, since: Nanos) -> Account {
        let timer = match origin {
            Origin::Born(at) => Some(Timer::new(at, Some(Schedule::default()))),
            Origin::Old | Origin::After(_) => None,
        };
        Account {
            origin,
            since,
            timer,
            sleep: None,
            stopped_in: None,
            release: None,
            kernel_total: (origin != Origin::Old).then_some(0),
            cpu_time: 0,
            unwatched: Unwatched::default(),
            steal: ThreadSteal::default(),
            wait_after_sleep: UsualWait::default(),
            wait_after_stop: UsualWait::default(),
            pools: Pools::default(),
            ended_episodes: Vec::new(),
        }
    }

    pub fn has_time(&self) -> bool {
        self.cpu_time > 0
            || !self.ended_episodes.is_empty()
            || self.pools.running.time() + self.pools.blocked.time() > 0
    }

    /// The CPU time that has been measured since the last call. It stays in the pools.
    pub fn take_cpu_time(&mut self) -> Nanos {
        std::mem::take(&mut self.cpu_time)
    }

    /// The episode that the thread is in.
    pub fn episode(&mut self) -> Option<&mut Episode> {
        match &mut self.sleep {
            Some(sleep) if sleep.is_long => Some(&mut sleep.episode),
            _ => None,
        }
    }

    /// Where the thread is, as far as the last look can vouch for it.
    pub fn resting_stack(&self) -> Option<StackId> {
        match &self.sleep {
            Some(sleep) => Some(sleep.episode.site.stack),
            None => self.stopped_in,
        }
    }

    pub fn add_sample(&mut self, stack: StackId, at: Nanos, weight: u64, purpose: Purpose) {
        let pools = &mut self.pools;
        match purpose {
            Purpose::Running => pools.running.add_sample(stack, at, weight),
            Purpose::Queued => pools.queued.add_sample(stack, at, weight),
            Purpose::BrieflyQueued => pools.briefly_queued.add_sample(stack, at, weight),
            Purpose::Woken => pools.woken.add_sample(stack, at, weight),
            Purpose::Runnable => {
                pools.running.add_sample(stack, at, weight);
                pools.queued.add_sample(stack, at, weight);
            }
            Purpose::Blame => {}
        }
    }

    /// To be called before each look. The records of switches watch a thread in our absence too.
    pub fn note_absence(&mut self, absence: &Absence, reading: &Reading) {
        self.unwatched = match &self.timer {
            Some(timer) if reading.switched.is_none() => absence.after(timer.booked_to()),
            _ => Unwatched::default(),
        };
    }

    /// Accounts for the time up to a look. `last_tick` is when the tick before this one ended.
    pub fn look(&mut self, reading: &Reading, look: Look, spacing: Spacing, last_tick: Nanos) {
        if let Some(total) = reading.in_kernel {
            let before = self.kernel_total.replace(total).unwrap_or(total);
            self.pools.in_kernel += total.saturating_sub(before);
        }

        let mut timer = match self.timer.take() {
            Some(timer) => timer,
            None => self.start(reading, look, spacing),
        };
        let sleeps_on = matches!(look, Look::Unchanged) && self.sleep.is_some();
        let state = if sleeps_on || matches!(look, Look::Blocked(_)) {
            RunState::Blocked
        } else {
            RunState::Runnable
        };
        self.add_switches(&mut timer, reading.switched);
        timer.read(reading.at, reading.schedule, state);
        self.place_wait_after_stop(&mut timer, look, reading.at);

        // Only a sleep that `start` has just begun has had no look.
        let was_asleep_at_start = self.sleep.as_ref().is_some_and(|sleep| sleep.looks == 0);
        if !sleeps_on && !was_asleep_at_start {
            if let Look::Blocked(site) = look {
                self.begin_sleep(&mut timer, reading, site, spacing, last_tick);
            } else {
                self.count_runnable_look(look, reading.at, spacing);
                self.end_sleep(&mut timer, reading.switched, reading.at, spacing, last_tick);
                self.add_times(timer.advance(reading.at, RunState::Runnable), reading.at);
            }
        }
        if timer.can_divide_missed() || self.sleep.is_some() {
            self.pools.add(timer.take_missed(), reading.at);
        }
        self.timer = Some(timer);

        let schedule = reading.schedule.filter(|_| reading.switched.is_none());
        let is_runnable = state == RunState::Runnable;
        self.steal.add_look(reading.at, schedule, is_runnable);
        let Pools {
            blocked, stolen, ..
        } = &mut self.pools;
        stolen.add_time(
            blocked.take_time(self.steal.take(blocked.time())),
            reading.at,
        );

        if let Some(sleep) = &mut self.sleep {
            sleep.add_look(reading.at, spacing);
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
                let slept = match look {
                    Look::Blocked(_) => spacing.looks / 2,
                    Look::Runnable | Look::Unchanged => 0,
                };
                let age = totals.running_ns + totals.queued_ns + slept;
                Timer::born_about(reading.at.saturating_sub(age), after)
            }
            // The first look stands for the moments that it took us to get to it.
            (Origin::Old, Look::Blocked(site)) => {
                self.sleep = Some(Sleep {
                    episode: Episode::new(site, self.since),
                    is_exact: true,
                    looks: 0,
                    is_long: true,
                });
                Timer::new(self.since, reading.schedule)
            }
            (Origin::Old, _) => {
                let missed = reading.at.saturating_sub(self.since);
                Timer::late(reading.at, reading.schedule, missed)
            }
            // It has taken over its id by `exec`, and has the totals of a longer life.
            _ => Timer::new(reading.at, reading.schedule),
        }
    }

    fn begin_sleep(
        &mut self,
        timer: &mut Timer,
        reading: &Reading,
        site: SleepSite,
        spacing: Spacing,
        last_tick: Nanos,
    ) {
        // The records end a moment before the look, and may still be in the sleep before this one.
        let is_in_this_sleep = |switched: Switched| {
            switched.activity == Activity::Asleep
                && (self.sleep.is_none() || switched.woke.is_some())
        };
        let since = match reading.switched {
            Some(switched) if is_in_this_sleep(switched) => switched.since,
            _ => reading.at,
        };
        self.end_sleep(timer, reading.switched, since, spacing, last_tick);

        // The sleep cannot have begun before the thread had used its CPU time.
        let ran_until = timer.accounted_to() + timer.pending().running;
        let since = since.max(ran_until).min(reading.at);
        self.add_times(timer.advance(since, RunState::Blocked), since);

        let since = since.max(timer.accounted_to()).min(reading.at);
        self.sleep = Some(Sleep {
            episode: Episode::new(site, since),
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
        let Some(sleep) = self.sleep.take() else {
            return;
        };
        let episode = sleep.episode;
        let end_by_totals = latest.saturating_sub(timer.pending().total());

        // A look cannot tell a thread that has been woken from one that sleeps, until it is given a
        // CPU.
        let least = last_tick.saturating_sub(end_by_totals);
        let waited = timer.first_wake_up(least, switched, &mut self.wait_after_sleep);
        // If we lost our CPU in the middle of the last look, the wait is already accounted for.
        let waited = waited.min(latest.saturating_sub(timer.accounted_to()));
        let woken_at = match switched {
            Some(switched) => {
                let got_cpu = switched.woke.filter(|&woke| woke >= episode.since);
                got_cpu.unwrap_or(latest).saturating_sub(waited)
            }
            None => last_tick,
        };
        let until = woken_at.min(end_by_totals).max(episode.since);
        timer.add_wake_up(waited);
        let waited = self.set_aside_unwatched(waited);
        let pools = &mut self.pools;
        pools
            .after_sleep
            .add_exact(episode.site.stack, until, waited);

        let length = until - episode.since;
        let weight = if sleep.is_long || (sleep.is_exact && length >= spacing.long_sleep()) {
            timer.add_sleep(length);
            self.ended_episodes.push(EndedEpisode { episode, until });

            // Unless switches tell both ends, the time before the first look and after the last is
            // in the pool, and one sample stands for that.
            u64::from(!sleep.is_exact || switched.is_none())
        } else {
            sleep.looks
        };
        pools
            .blocked
            .add_sample(episode.site, episode.since, weight);
        pools.last_sleep = Some(episode.site);
    }

    fn add_switches(&mut self, timer: &mut Timer, switched: Option<Switched>) {
        timer.add_switches(switched);
        self.pools.wake_ups.add_switches(switched);
        match switched {
            Some(switched) => {
                self.pools.brief_to_come += switched.briefly_preempted;
                self.pools.unstarted_to_come += switched.unstarted;
            }
            None => self.pools.brief_to_come = 0,
        }
    }

    /// Keeps from the samples as much of a wait for a CPU as may have passed while we did not look.
    /// Returns the rest.
    fn set_aside_unwatched(&mut self, wait: Nanos) -> Nanos {
        let unwatched = self.unwatched.take(wait);
        self.pools.unwatched += unwatched;
        wait - unwatched
    }

    fn add_times(&mut self, mut times: Times, at: Nanos) {
        times.queued = self.set_aside_unwatched(times.queued);
        self.cpu_time += times.running;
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
        let at_last_look = match self.sleep {
            Some(_) => RunState::Blocked,
            None => RunState::Runnable,
        };

        self.add_switches(&mut timer, switched);
        self.end_sleep(&mut timer, switched, at, spacing, last_tick.min(at));
        let rest = timer.close(at, at_last_look);
        self.pools.add(timer.take_missed(), at);
        if switched.is_some() {
            self.add_times(rest, at);
            return;
        }

        // An estimate of its last CPU time is left out, since the clock of the process has the real
        // one.
        self.add_times(Times { running: 0, ..rest }, at);
        if matches!(self.origin, Origin::Born(_)) {
            self.pools.guessed_end = rest;
        }
    }

    /// Accounts for all time up to the end of the run, or up to a gap in it.
    pub fn close(&mut self, at: Nanos) {
        let timer = self.timer.take();
        if let Some(sleep) = &mut self.sleep {
            sleep.is_long = true;
            self.pools.last_sleep = Some(sleep.episode.site);

            // An episode that has been entered runs with the clock. Any other is recorded whole,
            // and must not be entered afterwards.
            if !sleep.episode.is_entered {
                self.ended_episodes.push(EndedEpisode {
                    episode: sleep.episode,
                    until: at,
                });
                sleep.episode.is_entered = true;
            }
        } else if let Some(mut timer) = timer {
            self.add_times(timer.close(at, RunState::Runnable), at);
            self.pools.add(timer.take_missed(), at);
        }
    }
}

#[cfg(test)]
mod tests;
