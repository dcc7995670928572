//! Where one thread has been lately, for telling what it did while another waited for it.

use super::super::account::SleepSite;
use crate::model::wait::Kind;
use crate::model::{MICROSECOND, Nanos, StackId};
use crate::perf::Context;
use crate::session::observation::Waking;
use crate::sys::Tid;
use std::collections::VecDeque;
use std::ops::RangeInclusive;

/// When a list has so many entries, its older half is thinned out.
const MAX_ENTRIES: usize = 128;
/// A look has read its thread so long after it began.
const LENGTH_OF_LOOK: Nanos = 200 * MICROSECOND;
/// How many of the samples are kept during which another thread waited for this one.
const MAX_AWAITED: usize = 32;

/// A sleep that a look has found.
#[derive(Clone, Copy)]
pub struct Sleep {
    pub site: SleepSite,
    pub kind: Kind,
    /// It waits on a socket whose peer is on this machine.
    pub is_on_loopback: bool,
    /// What has ended it, if that has been recorded.
    pub waking: Option<Waking>,
}

impl Sleep {
    /// Whether the thread that ran at a waking has caused it. A packet for this machine is delivered
    /// by the thread that sends it.
    pub fn is_ended_by_thread(&self, waking: Waking) -> bool {
        waking.context == Context::Thread
            || (waking.context == Context::SoftInterrupt && self.is_on_loopback)
    }
}

/// What a look has found. It stands for the time until the next.
#[derive(Clone, Copy)]
struct Look {
    at: Nanos,
    sleep: Option<Sleep>,
    /// It stands for later looks too, and so its sleep lasts until the next in the list.
    is_merged: bool,
}

/// What a thread was doing at some moment.
pub enum Doing {
    Sleeping(Sleep),
    /// It could run. The stack is from the time that was asked about, if there is any.
    Working(Option<StackId>),
}

/// Each list is in the order of time.
#[derive(Default)]
pub struct Timeline {
    pub pid: Tid,
    looks: Vec<Look>,
    samples: Vec<(Nanos, StackId)>,
    /// Each with the thread that waited.
    awaited: VecDeque<(Tid, StackId)>,
}

impl Timeline {
    pub fn add_look(&mut self, at: Nanos, sleep: Option<Sleep>) {
        if sleep.is_none() && self.looks.last().is_some_and(|last| last.sleep.is_none()) {
            return;
        }
        self.looks.push(Look {
            at,
            sleep,
            is_merged: false,
        });

        // Of two neighbours, the one that has lasted longer is the likelier to stand for both.
        if self.looks.len() >= MAX_ENTRIES {
            for first in 0..MAX_ENTRIES / 4 {
                let second = self.looks.remove(first + 1);
                let (start, end) = (self.looks[first].at, self.looks[first + 1].at);
                if fastrand::u64(start..=end.max(start)) >= second.at {
                    self.looks[first].sleep = second.sleep;
                }
                self.looks[first].is_merged = true;
            }
        }
    }

    pub fn add_sample(&mut self, at: Nanos, stack: StackId) {
        let index = self.samples.partition_point(|&(earlier, _)| earlier <= at);
        self.samples.insert(index, (at, stack));

        if self.samples.len() >= MAX_ENTRIES {
            thin_out(&mut self.samples);
        }
    }

    /// Ends the sleep that the thread was last found in before a waking. Returns that sleep, with the
    /// time at which it was found. `None` if it was over by then.
    pub fn wake(&mut self, waking: Waking) -> Option<(Nanos, Sleep)> {
        let look = self.looks.iter_mut().rfind(|look| look.at <= waking.at)?;
        let sleep = look.sleep.as_mut().filter(|sleep| sleep.waking.is_none())?;

        // A sleep that began after the look is another than the one that it found.
        if waking
            .asleep_since
            .is_some_and(|since| since > look.at + LENGTH_OF_LOOK)
        {
            return None;
        }
        sleep.waking = Some(waking);
        Some((look.at, *sleep))
    }

    /// The last sleep that a look has found before `at`, even if it was over by then.
    pub fn sleep_before(&self, at: Nanos) -> Option<Sleep> {
        self.looks.iter().rfind(|look| look.at <= at)?.sleep
    }

    /// What the thread was doing at the tick nearest to `at`, which lies within another's wait.
    pub fn doing(&self, at: Nanos, wait: &RangeInclusive<Nanos>, tick: Nanos) -> Doing {
        let end_of_tick = at + tick / 2;
        let known = self
            .looks
            .partition_point(|look| look.at <= end_of_tick.min(*wait.end()));
        let has_moved_on = self
            .looks
            .get(known)
            .is_some_and(|next| next.at <= end_of_tick);

        if let Some(look) = self.looks[..known].last()
            && let Some(sleep) = look.sleep
            && (look.is_merged || sleep.waking.map_or(!has_moved_on, |waking| waking.at > at))
        {
            return Doing::Sleeping(sleep);
        }
        Doing::Working(nearest(self.samples_in(wait), at))
    }

    /// Notes that a thread has waited for this one, whether a look has found that or not.
    pub fn add_wait_of(&mut self, waiter: Tid, wait: &RangeInclusive<Nanos>) {
        let samples = self.samples_in(wait);
        if let Some(&(_, stack)) = fastrand::choice(samples) {
            self.awaited.truncate(MAX_AWAITED - 1);
            self.awaited.push_front((waiter, stack));
        }
    }

    /// A stack that it has run in during another wait, of the same thread if possible.
    pub fn stack_in_wait_like(&self, waiter: Tid) -> Option<StackId> {
        let same: Vec<_> = self
            .awaited
            .iter()
            .filter(|(tid, _)| *tid == waiter)
            .collect();
        let chosen = fastrand::choice(same).or_else(|| fastrand::choice(&self.awaited));
        chosen.map(|&(_, stack)| stack)
    }

    pub fn nearest_sample(&self, at: Nanos) -> Option<StackId> {
        nearest(&self.samples, at)
    }

    fn samples_in(&self, time: &RangeInclusive<Nanos>) -> &[(Nanos, StackId)] {
        let first = self.samples.partition_point(|(at, _)| at < time.start());
        let count = self.samples[first..].partition_point(|(at, _)| at <= time.end());
        &self.samples[first..first + count]
    }
}

fn nearest(samples: &[(Nanos, StackId)], at: Nanos) -> Option<StackId> {
    let &(_, stack) = samples.iter().min_by_key(|(taken, _)| taken.abs_diff(at))?;
    Some(stack)
}

/// Drops one of each two neighbours in the older half.
fn thin_out(samples: &mut Vec<(Nanos, StackId)>) {
    for first in 0..MAX_ENTRIES / 4 {
        samples.remove(first + fastrand::usize(0..2));
    }
}
