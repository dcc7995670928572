//! A pool for each state of a thread, and whose samples stand in where a pool has none.

use super::Place;
use super::pool::{self, Limits, Pool, Share};
use super::timer::Times;
use crate::model::record::State;
use crate::model::{MILLISECOND, Nanos, SECOND, StackId};
use crate::session::observation::Spacing;
use crate::unwind::End;

/// A sample stands for at most this many times the usual distance between two. By chance alone, a
/// wider gap comes once in 400 times. Otherwise it means that samples are missing, and its time
/// gets no stack.
const REACH: u64 = 6;
/// On an overloaded machine, a thread can wait for a CPU this long before it has run enough for its
/// first sample.
const LONGEST_UNPLACED_WAIT: Nanos = 3 * SECOND;
/// So little blocked time without a sample is only the edges of the thread's episodes.
const EDGES: Nanos = MILLISECOND;

/// Time from a pool, with its place.
#[derive(Debug)]
pub struct Stretch {
    /// `Err` says why it has no stack.
    pub stack: Result<StackId, End>,
    /// `None` for a sleep of which nothing is known.
    pub state: Option<State>,
    pub at: Nanos,
    pub length: Nanos,
}

#[derive(Default)]
pub struct Pools {
    pub(super) running: Pool<StackId>,
    pub(super) queued: Pool<StackId>,
    pub(super) briefly_queued: Pool<StackId>,
    /// Waiting for the first CPU of the thread's life, when it has no stack yet.
    unstarted: Nanos,
    /// How much of these two kinds the switches have shown, and the timer has yet to hand out.
    pub(super) brief_to_come: Nanos,
    pub(super) unstarted_to_come: Nanos,
    /// Waiting for a CPU at the end of a sleep that no look has found.
    pub(super) woken: Pool<StackId>,
    /// The same for sleeps that were found, and the time for which we held the thread. Each sample
    /// weighs its own length.
    pub(super) after_sleep: Pool<StackId>,
    pub(super) held: Pool<StackId>,
    pub(super) blocked: Pool<Place>,
    /// Running time that is known to be the kernel's, where no sample can fall.
    pub(super) in_kernel: Nanos,
    /// The end of a life that no record of a switch tells of, as it was guessed. Its running time
    /// is in no pool.
    pub(super) guessed_end: Times,
    /// The ends of many such lives, less the running time that they turn out to have had.
    unexplained: i64,
    /// How many looks have found the thread able to run.
    pub(super) runnable_looks: u64,
    pub(super) last_sleep: Option<Place>,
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

    /// Gives states to the ends of lives, so that the share of blocked time comes close to that
    /// among the looks.
    pub fn explain(&mut self, now: Nanos) {
        let unexplained = std::mem::take(&mut self.unexplained).max(0) as Nanos;
        let blocked_looks = self.blocked.weight();
        let looks = blocked_looks + std::mem::take(&mut self.runnable_looks);

        let asleep = self.blocked.time() + self.after_sleep.time();
        let awake = [
            &self.running,
            &self.queued,
            &self.briefly_queued,
            &self.woken,
        ]
        .map(Pool::time);
        let lives = asleep + awake.iter().sum::<Nanos>() + self.unstarted + unexplained;
        let expected = (lives as u128 * blocked_looks as u128).checked_div(looks as u128);

        let blocked = expected.map_or(unexplained, |time| {
            (time as Nanos).saturating_sub(asleep).min(unexplained)
        });
        self.blocked.add_time(blocked, now);
        self.queued.add_time(unexplained - blocked, now);
    }

    pub(super) fn add(&mut self, times: Times, at: Nanos) {
        self.running.add_time(times.running, at);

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

    /// `other` is shared by brief threads, whose looks together tell more of their ends than each
    /// one's last look does.
    pub fn pour_into(&mut self, other: &mut Pools) {
        let end = std::mem::take(&mut self.guessed_end);
        let taken_back = self.queued.take_time(end.queued) + self.blocked.take_time(end.blocked);
        other.unexplained += (end.running + taken_back) as i64;
        other.runnable_looks += std::mem::take(&mut self.runnable_looks);

        self.running.pour_into(&mut other.running);
        self.queued.pour_into(&mut other.queued);
        self.briefly_queued.pour_into(&mut other.briefly_queued);
        self.woken.pour_into(&mut other.woken);
        self.after_sleep.pour_into(&mut other.after_sleep);
        self.held.pour_into(&mut other.held);
        self.blocked.pour_into(&mut other.blocked);
        other.unstarted += std::mem::take(&mut self.unstarted);
        other.in_kernel += std::mem::take(&mut self.in_kernel);
    }

    /// Shares out the time, oldest first. Unless it `is_final`, a little that has no sample waits
    /// for one.
    ///
    /// `reach` is as [`Pools::usual_reach`], or less.
    pub fn settle(
        &mut self,
        spacing: Spacing,
        reach: Nanos,
        now: Nanos,
        is_final: bool,
    ) -> Vec<Stretch> {
        let limits = |per_sample: Option<Nanos>| {
            let carried = per_sample
                .unwrap_or(LONGEST_UNPLACED_WAIT)
                .max(REACH * spacing.looks);
            Limits {
                per_sample,
                carried: if is_final { 0 } else { carried },
            }
        };
        let mut stretches = Vec::new();

        let length = self.running.take_time(self.in_kernel);
        self.in_kernel -= length;
        stretches.push(Stretch {
            stack: Err(End::InKernel),
            state: Some(State::RUNNING),
            at: now,
            length,
        });

        let length = std::mem::take(&mut self.unstarted);
        stretches.push(Stretch {
            stack: Err(End::NotStarted),
            state: Some(State::QUEUED),
            at: now,
            length,
        });

        // A thread is preempted where it runs, and woken where it sleeps, unless its own samples
        // say otherwise.
        let slept_in = self.after_sleep.places();
        let restarted_in = self
            .restarted_in
            .filter(|_| is_final && self.running.time() < EDGES);
        let restarted_in = Vec::from_iter(restarted_in.map(|place| pool::Sample {
            place,
            at: now,
            weight: 1,
        }));
        let known_places = [
            self.running.places(),
            self.queued.places(),
            slept_in.clone(),
        ];
        let preempted_in = known_places
            .into_iter()
            .find(|places| !places.is_empty())
            .unwrap_or_default();
        let pools = [
            (
                &mut self.running,
                State::RUNNING,
                Some(reach),
                &restarted_in,
            ),
            (&mut self.queued, State::QUEUED, None, &preempted_in),
            (&mut self.briefly_queued, State::QUEUED, None, &preempted_in),
            (
                &mut self.woken,
                State::QUEUED,
                None,
                if slept_in.is_empty() {
                    &preempted_in
                } else {
                    &slept_in
                },
            ),
            (&mut self.after_sleep, State::QUEUED, None, &slept_in),
            (&mut self.held, State::QUEUED, None, &preempted_in),
        ];
        for (pool, state, per_sample, stand_ins) in pools {
            stretches.extend(pool.settle(limits(per_sample), stand_ins).into_iter().map(
                |Share { place, at, length }| Stretch {
                    stack: place.ok_or(End::NotSampled),
                    state: Some(state),
                    at,
                    length,
                },
            ));
        }

        let edges_of = self
            .last_sleep
            .filter(|_| is_final && self.blocked.time() < EDGES + self.held_asleep);
        let stand_ins = Vec::from_iter(edges_of.map(|place| pool::Sample {
            place,
            at: now,
            weight: 1,
        }));
        for Share { place, at, length } in self
            .blocked
            .settle(limits(Some(REACH * spacing.looks)), &stand_ins)
        {
            let stack = place.map(|place| place.stack).ok_or(End::NotSampled);
            stretches.push(Stretch {
                stack,
                state: place.map(|place| place.state),
                at,
                length,
            });
        }

        stretches.retain(|stretch| stretch.length > 0);
        stretches.sort_by_key(|stretch| (stretch.at, stretch.length));
        stretches
    }

    /// The most CPU time that a sample of a running thread stands for.
    pub fn usual_reach(spacing: Spacing) -> Nanos {
        REACH * spacing.running
    }
}
