//! The pools of one thread, one for each state, and the rules for which pool's samples stand in
//! when a pool has none of its own. To *settle* a pool is to share its time among its samples.

use super::SleepSite;
use super::pool::{Limits, Pool, Sample, divide};
use super::timer::Times;
use super::wake_ups::WakeUps;
use crate::model::record::State;
use crate::model::{MILLISECOND, Nanos, SECOND, StackId};
use crate::session::observation::Spacing;
use crate::unwind::End;

/// A sample of running or blocked time stands for at most this many times the usual distance
/// between two. By chance alone, a wider gap comes once in 400 times. So a wider gap is taken to
/// mean that samples are missing, and its time gets no stack.
const MAX_SPACINGS: u64 = 6;
/// On an overloaded machine, a thread can wait for a CPU this long before it has run enough for its
/// first sample.
const LONGEST_UNPLACED_WAIT: Nanos = 3 * SECOND;
/// So little blocked time without a sample is only the edges of the thread's episodes.
const EDGES: Nanos = MILLISECOND;

/// Whether more samples can come for the time that is being shared out.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Settlement {
    /// They can, so a little time that has no sample waits for one.
    Interim,
    /// The thread has exited, or the run has come to its end or to a gap.
    Final,
}

/// Time from a pool, with its place.
#[derive(Debug)]
pub struct PlacedTime {
    /// It is the CPU time of the wake-ups from the sleep in this stack.
    pub is_wake_up: bool,
    /// `Err` says why it has no stack.
    pub stack: Result<StackId, End>,
    /// `None` for a sleep of which nothing is known.
    pub state: Option<State>,
    /// About when it was.
    pub at: Nanos,
    pub length: Nanos,
}

/// The unsettled time and samples of one thread, or of all those in the shared row.
#[derive(Default)]
pub struct Pools {
    pub(super) running: Pool<StackId>,
    pub(super) queued: Pool<StackId>,
    /// Preemptions shorter than [`crate::session::observation::BRIEF_WAIT`].
    pub(super) briefly_queued: Pool<StackId>,
    /// Waiting for the first CPU of the thread's life, when it has no stack yet.
    unstarted: Nanos,
    /// Waiting for a CPU in our [`super::Absence`].
    pub(super) unwatched: Nanos,
    pub(super) wake_ups: WakeUps,
    /// How much brief and unstarted waiting the switches have shown, which the timer has yet to
    /// hand out.
    pub(super) brief_to_come: Nanos,
    pub(super) unstarted_to_come: Nanos,
    /// Waiting for a CPU at the end of a sleep that no look has found.
    pub(super) woken: Pool<StackId>,
    /// Waiting for a CPU at the end of a sleep that was found. Each sample weighs its own length.
    pub(super) after_sleep: Pool<StackId>,
    /// The time for which we kept the thread stopped while it could run, with its waits for a CPU
    /// before and after. Each sample weighs its own length.
    pub(super) held: Pool<StackId>,
    /// The time that a hypervisor has taken. That happens on the way into and out of a sleep too, so
    /// every stop is a sample of it, with its [`super::steal::weight_of_stop`].
    pub(super) stolen: Pool<StackId>,
    pub(super) blocked: Pool<SleepSite>,
    /// Running time that is known to be the kernel's, where no sample can fall.
    pub(super) in_kernel: Nanos,
    /// The guessed time between the thread's last look and its exit, where no record of a switch
    /// tells of that. Its running time is in no pool.
    pub(super) guessed_end: Times,
    /// The sum of many threads' guessed ends, less the running time that they turn out to have had.
    unexplained: i64,
    /// How many looks have found the thread able to run.
    pub(super) runnable_looks: u64,
    pub(super) last_sleep: Option<SleepSite>,
    /// For how long we have held the thread in its sleeps, and where it last had to restart its
    /// call for that.
    pub(super) held_asleep: Nanos,
    pub(super) restarted_in: Option<StackId>,
}

impl Pools {
    /// Adds running time that no thread has accounted for.
    pub fn add_unseen(&mut self, length: Nanos, at: Nanos) {
        self.running.add_time(length, at);
        self.unexplained -= length as i64;
    }

    /// The time of waiting for a CPU that is in the pools, except after a sleep that was found.
    pub fn time_queued(&self) -> Nanos {
        let stackless = self.unstarted + self.unwatched;
        self.queued.time() + self.briefly_queued.time() + self.woken.time() + stackless
    }

    /// Corrects the shared row's blocked time by the looks.
    ///
    /// A record of a switch tells when a sleeper got a CPU again, and not when it woke. Only the
    /// scheduler's totals tell those apart, and they are gone once the thread has exited. So the
    /// whole time counts as blocked at first. If that is far more than the looks have found, and
    /// probes have found threads waiting after a sleep, the excess is such waiting.
    pub fn move_unfound_sleep_to_queue(&mut self, spacing: Spacing, now: Nanos) {
        if self.woken.places().is_empty() {
            return;
        }

        let found = (self.blocked.weight() + 1) * spacing.looks;
        let excess = self.blocked.time().saturating_sub(2 * found);
        self.woken.add_time(self.blocked.take_time(excess), now);
    }

    /// Divides the guessed ends of lives between blocked and queued, so that the share of blocked
    /// time comes close to that among the looks.
    pub fn assign_unexplained(&mut self, now: Nanos) {
        let unexplained = std::mem::take(&mut self.unexplained).max(0) as Nanos;
        let blocked_looks = self.blocked.weight();
        let looks = blocked_looks + std::mem::take(&mut self.runnable_looks);

        let asleep = self.blocked.time() + self.after_sleep.time();
        let lives = asleep + self.running.time() + self.time_queued() + unexplained;
        let expected_asleep = (lives as u128 * blocked_looks as u128).checked_div(looks as u128);

        let blocked = match expected_asleep {
            Some(expected) => (expected as Nanos).saturating_sub(asleep).min(unexplained),
            None => unexplained,
        };
        self.blocked.add_time(blocked, now);
        self.queued.add_time(unexplained - blocked, now);
    }

    /// Puts time that the timer has handed out into the pools of its states.
    pub(super) fn add(&mut self, times: Times, at: Nanos) {
        self.running.add_time(times.running, at);
        self.wake_ups.add_booked(times.running);

        let unstarted = self.unstarted_to_come.min(times.queued);
        self.unstarted_to_come -= unstarted;
        self.unstarted += unstarted;

        let brief = self.brief_to_come.min(times.queued - unstarted);
        self.brief_to_come -= brief;
        self.briefly_queued.add_time(brief, at);
        self.queued.add_time(times.queued - unstarted - brief, at);

        self.woken.add_time(times.woken, at);
        self.blocked.add_time(times.blocked, at);
    }

    /// Moves the time and samples to the pools of the shared row. The guess about the thread's end
    /// is taken back, since the looks at all brief threads tell more than its own last look does.
    pub fn move_into(&mut self, other: &mut Pools) {
        let end = std::mem::take(&mut self.guessed_end);
        let taken_back = self.queued.take_time(end.queued) + self.blocked.take_time(end.blocked);
        other.unexplained += (end.running + taken_back) as i64;
        other.runnable_looks += std::mem::take(&mut self.runnable_looks);

        self.running.move_into(&mut other.running);
        self.queued.move_into(&mut other.queued);
        self.briefly_queued.move_into(&mut other.briefly_queued);
        self.woken.move_into(&mut other.woken);
        self.after_sleep.move_into(&mut other.after_sleep);
        self.held.move_into(&mut other.held);
        self.stolen.move_into(&mut other.stolen);
        self.blocked.move_into(&mut other.blocked);
        self.wake_ups.move_into(&mut other.wake_ups);
        other.unwatched += std::mem::take(&mut self.unwatched);
        other.unstarted += std::mem::take(&mut self.unstarted);
        other.in_kernel += std::mem::take(&mut self.in_kernel);
    }

    /// Shares out the time, oldest first. `per_running_sample` is at most
    /// [`Pools::usual_time_per_sample`].
    pub fn settle(
        &mut self,
        spacing: Spacing,
        per_running_sample: Nanos,
        now: Nanos,
        settlement: Settlement,
    ) -> Vec<PlacedTime> {
        let round = Round {
            spacing,
            now,
            settlement,
        };
        let mut placed = Vec::new();
        self.settle_wake_ups(&mut placed);
        self.settle_stackless(now, &mut placed);
        self.settle_runnable(round, per_running_sample, &mut placed);
        self.settle_blocked(round, &mut placed);

        placed.retain(|time| time.length > 0);
        placed.sort_by_key(|time| (time.at, time.length));
        placed
    }

    /// Gives the CPU time of wake-ups to the calls that slept. Most wake-ups end brief sleeps, so
    /// the samples of those count if there are any.
    fn settle_wake_ups(&mut self, placed: &mut Vec<PlacedTime>) {
        let cost = self.wake_ups.take_cost();
        let brief = self.blocked.places().into_iter();
        let mut sleeps: Vec<_> = brief.map(|sample| sample.map(|site| site.stack)).collect();
        if !self.blocked.has_samples() && self.after_sleep.has_samples() {
            sleeps = self.after_sleep.places();
        }
        if sleeps.is_empty() {
            return;
        }

        let mut shares = Vec::new();
        divide(self.running.take_time(cost), &sleeps, &mut shares);
        for share in shares {
            placed.push(PlacedTime {
                is_wake_up: true,
                stack: share.place.ok_or(End::NotSampled),
                state: Some(State::RUNNING),
                at: share.at,
                length: share.length,
            });
        }
    }

    /// Takes out the time that is known to have no stack, so that no sample gets it.
    fn settle_stackless(&mut self, now: Nanos, placed: &mut Vec<PlacedTime>) {
        let in_kernel = self.running.take_time(self.in_kernel);
        self.in_kernel -= in_kernel;
        placed.push(PlacedTime {
            is_wake_up: false,
            stack: Err(End::InKernel),
            state: Some(State::RUNNING),
            at: now,
            length: in_kernel,
        });

        for (why, length) in [
            (End::NotStarted, &mut self.unstarted),
            (End::NotSampled, &mut self.unwatched),
        ] {
            placed.push(PlacedTime {
                is_wake_up: false,
                stack: Err(why),
                state: Some(State::QUEUED),
                at: now,
                length: std::mem::take(length),
            });
        }
    }

    fn settle_runnable(&mut self, round: Round, per_sample: Nanos, placed: &mut Vec<PlacedTime>) {
        // A thread is preempted where it runs, and woken where it sleeps, unless its own samples
        // say otherwise. These places must be read first, since settling a pool empties it.
        let ran_in = self.running.places();
        let queued_in = self.queued.places();
        let slept_in = self.after_sleep.places();
        let preempted_in = first_with_samples(&[&ran_in, &queued_in, &slept_in]);
        let woken_in = first_with_samples(&[&slept_in, preempted_in]);

        // A thread that has hardly run has done so to restart the call that our stop interrupted.
        let restarted_in = round.final_stand_in(self.restarted_in, self.running.time(), EDGES);

        let mut settle =
            |pool: &mut Pool<StackId>, state, limits, stand_ins: &[Sample<StackId>]| {
                for share in pool.settle(limits, stand_ins) {
                    placed.push(PlacedTime {
                        is_wake_up: false,
                        stack: share.place.ok_or(End::NotSampled),
                        state: Some(state),
                        at: share.at,
                        length: share.length,
                    });
                }
            };
        let limits = round.limits(Some(per_sample));
        settle(
            &mut self.running,
            State::RUNNING,
            limits,
            restarted_in.as_slice(),
        );

        let limits = round.limits(None);
        settle(&mut self.queued, State::QUEUED, limits, preempted_in);
        settle(
            &mut self.briefly_queued,
            State::QUEUED,
            limits,
            preempted_in,
        );
        settle(&mut self.woken, State::QUEUED, limits, woken_in);
        settle(&mut self.after_sleep, State::QUEUED, limits, &slept_in);
        settle(&mut self.held, State::QUEUED, limits, preempted_in);
        settle(&mut self.stolen, State::QUEUED, limits, preempted_in);
    }

    fn settle_blocked(&mut self, round: Round, placed: &mut Vec<PlacedTime>) {
        let edges = EDGES + self.held_asleep;
        let stand_in = round.final_stand_in(self.last_sleep, self.blocked.time(), edges);
        let limits = round.limits(Some(MAX_SPACINGS * round.spacing.looks));

        for share in self.blocked.settle(limits, stand_in.as_slice()) {
            placed.push(PlacedTime {
                is_wake_up: false,
                stack: share.place.map(|site| site.stack).ok_or(End::NotSampled),
                state: share.place.map(|site| site.state),
                at: share.at,
                length: share.length,
            });
        }
    }

    /// The most CPU time that a sample of a running thread stands for.
    pub fn usual_time_per_sample(spacing: Spacing) -> Nanos {
        MAX_SPACINGS * spacing.running
    }
}

/// What is the same for all the pools in one call of [`Pools::settle`].
#[derive(Clone, Copy)]
struct Round {
    spacing: Spacing,
    now: Nanos,
    settlement: Settlement,
}

impl Round {
    fn limits(self, per_sample: Option<Nanos>) -> Limits {
        let longest = per_sample.unwrap_or(LONGEST_UNPLACED_WAIT);
        let carried = match self.settlement {
            Settlement::Interim => longest.max(MAX_SPACINGS * self.spacing.looks),
            Settlement::Final => 0,
        };
        Limits {
            per_sample,
            carried,
        }
    }

    /// A sample at `place` for the last of a pool's time, if that is less than `limit`.
    fn final_stand_in<P>(self, place: Option<P>, time: Nanos, limit: Nanos) -> Option<Sample<P>> {
        if self.settlement == Settlement::Final && time < limit {
            place.map(|place| Sample::single(place, self.now))
        } else {
            None
        }
    }
}

fn first_with_samples<'a>(choices: &[&'a [Sample<StackId>]]) -> &'a [Sample<StackId>] {
    let first = choices.iter().find(|samples| !samples.is_empty());
    first.copied().unwrap_or_default()
}
