//! Charging blocked time to whatever ends the wait.
//!
//! The looks find sleeps in proportion to their length, so those are a fair sample of blocked time.
//! When such a sleep ends, each tick of it is a sample of what its waker was doing then. The samples
//! of each place of waiting share the time that was measured there.
//!
//! A lock is held by each of its wakers only since the release before. So a tick of a wait for a
//! lock goes to the thread that next woke any of its waiters. Elsewhere too a waiter may only hand
//! a wake-up on, as the readers of a pipe do, and the tick then goes to its own waker.

mod timeline;

use super::account::{Limits, Pool, Settlement, SleepSite};
use super::blame::{Blame, HolderStack};
use super::clock::round_to_micros;
use crate::inspect::wait::Wait;
use crate::model::record::State;
use crate::model::wait::Kind;
use crate::model::{MICROSECOND, Micros, Nanos, SECOND, StackId};
use crate::perf::Context;
use crate::session::observation::Waking;
use crate::sys::Tid;
use rustc_hash::FxHashMap;
use std::collections::{BTreeMap, VecDeque};
use std::ops::RangeInclusive;
use timeline::{Doing, Sleep, Timeline};

/// A long wait is sampled at no more than so many moments.
const MAX_MOMENTS: u64 = 32;
/// How many releases of one lock are remembered.
const MAX_RELEASES: usize = 256;
/// Time without a sample waits for one for this long. A place is forgotten when it has been quiet
/// for as long.
const PATIENCE: Nanos = 3 * SECOND;

/// What has kept a thread waiting.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Cause {
    /// The waker was in this stack.
    Code(StackId),
    /// The waker could run, and was in this stack at another time. It has none if it was never
    /// sampled.
    Unsampled(Option<StackId>),
    Timer,
    Network,
    Disk,
    Interrupt,
    /// A process that we do not follow, or a thread of the kernel. The id is 0 if it is not known.
    Outsider(Tid),
    Unknown,
}

/// A cause, with the thread that it is listed under: the waker if we follow it, or else the waiter.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Culprit {
    pub pid: Tid,
    pub tid: Tid,
    pub cause: Cause,
}

/// The time that has been spent blocked in one place.
#[derive(Default)]
struct Site {
    pool: Pool<Culprit>,
    last_waiter: Tid,
    /// When it last got time or samples, and when its time was last shared out.
    changed_at: Nanos,
    settled_at: Nanos,
}

#[derive(Default)]
pub struct Wakers {
    timelines: FxHashMap<Tid, Timeline>,
    /// A thread wakes the one that joins it as it exits, so its timeline is kept a little longer.
    exited: VecDeque<(Nanos, Tid)>,
    sites: FxHashMap<(StackId, State), Site>,
    /// The latest wakings of the waiters of each lock, oldest first.
    releases: FxHashMap<State, VecDeque<Waking>>,
    /// Those of the present tick, with the threads that they woke.
    wakings: Vec<(Tid, Waking)>,
    now: Nanos,
}

impl Wakers {
    pub fn new(start: Nanos) -> Wakers {
        Wakers {
            now: start,
            ..Wakers::default()
        }
    }

    /// `wait` is `None` for a thread that could run.
    pub fn add_look(&mut self, pid: Tid, tid: Tid, at: Nanos, wait: Option<(SleepSite, &Wait)>) {
        let sleep = wait.map(|(site, wait)| Sleep {
            site,
            kind: wait.object.kind,
            is_on_loopback: wait.is_on_loopback(),
            waking: None,
        });
        self.timeline(pid, tid).add_look(at, sleep);
    }

    pub fn add_sample(&mut self, pid: Tid, tid: Tid, at: Nanos, stack: StackId) {
        self.timeline(pid, tid).add_sample(at, stack);
    }

    fn timeline(&mut self, pid: Tid, tid: Tid) -> &mut Timeline {
        let timeline = self.timelines.entry(tid).or_default();
        timeline.pid = pid;
        timeline
    }

    pub fn add_waking(&mut self, woken: Tid, waking: Waking) {
        self.wakings.push((woken, waking));
    }

    pub fn end_thread(&mut self, tid: Tid) {
        self.exited.push_back((self.now, tid));
    }

    /// Forgets where the threads were, for a gap in the run.
    pub fn forget_threads(&mut self) {
        self.timelines.clear();
        self.releases.clear();
    }

    /// Adds blocked time that has been measured, and is over.
    pub fn add_time(&mut self, site: SleepSite, tid: Tid, length: Nanos) {
        let now = self.now;
        let site = self.site(site);
        site.pool.add_time(length, now);
        site.last_waiter = tid;
    }

    fn site(&mut self, SleepSite { stack, state }: SleepSite) -> &mut Site {
        let site = self.sites.entry((stack, state)).or_insert_with(|| Site {
            settled_at: self.now,
            ..Site::default()
        });
        site.changed_at = self.now;
        site
    }

    /// Takes in the wakings of a tick, once all its looks and samples are there. `tick` is the time
    /// from one tick to the next.
    pub fn end_tick(&mut self, now: Nanos, tick: Nanos, blame: &mut Blame) {
        self.now = now;
        for (woken, waking) in std::mem::take(&mut self.wakings) {
            self.take_waking(woken, waking, tick.max(1), blame);
        }

        while let Some((_, tid)) = self.exited.pop_front_if(|(at, _)| *at + SECOND < now) {
            self.timelines.remove(&tid);
        }
    }

    fn take_waking(&mut self, woken: Tid, waking: Waking, tick: Nanos, blame: &mut Blame) {
        let Some(timeline) = self.timelines.get_mut(&woken) else {
            return;
        };
        let ended = timeline.wake(waking);
        let last_sleep = timeline.sleep_before(waking.at);
        let is_by_thread = last_sleep.map_or(waking.context == Context::Thread, |it| {
            it.is_ended_by_thread(waking)
        });

        if let (true, Some(since)) = (is_by_thread, waking.asleep_since)
            && let Some(waker) = self.timelines.get_mut(&waking.tid)
        {
            waker.add_wait_of(woken, &(since..=waking.at));
        }
        let Some((found_at, sleep)) = ended else {
            return;
        };

        let since = waking.asleep_since.unwrap_or(found_at).min(found_at);
        if sleep.kind.is_lock() && waking.context == Context::Thread {
            self.add_release(sleep.site.state, waking, since, tick, blame);
        }

        let (moments, weight) = moments(found_at..=waking.at, tick);
        for at in moments {
            let (waking, since) = self
                .next_release(sleep, at, since)
                .unwrap_or((waking, since));
            let culprit = self.culprit(woken, sleep, waking, at, since, tick);
            let weight = weight.div_ceil(MICROSECOND);
            self.site(sleep.site).pool.add_sample(culprit, at, weight);
        }
    }

    /// Tells the blame where a lock's releaser was, for as long as nothing else has told who held it.
    /// The lock has been held `since` the waiter that is woken went to sleep.
    fn add_release(
        &mut self,
        lock: State,
        waking: Waking,
        since: Nanos,
        tick: Nanos,
        blame: &mut Blame,
    ) {
        let releases = self.releases.entry(lock).or_default();
        let previous = releases.back().map_or(0, |last| last.at);
        let held = since.max(previous).max(waking.known_since).min(waking.at)..=waking.at;
        if releases.len() == MAX_RELEASES {
            releases.pop_front();
        }
        releases.push_back(waking);

        let Some((id, untold_since)) = lock
            .object()
            .and_then(|id| Some((id, blame.untold_since(id)?)))
        else {
            return;
        };
        let Some(waker) = self.timelines.get(&waking.tid) else {
            return blame.add_release(id, &[None], self.now);
        };

        let first = untold_since.clamp(*held.start(), waking.at);
        let (moments, _) = moments(first..=waking.at, tick);
        let stacks = moments.filter_map(|at| match waker.doing(at, &held, tick) {
            Doing::Sleeping(Sleep { site, .. }) => (site.state != lock).then_some(site.stack),
            Doing::Working(stack) => stack,
        });
        let holder = |stack| Some(HolderStack::likely(waker.pid, waking.tid, stack));
        blame.add_release(id, &Vec::from_iter(stacks.map(holder)), self.now);
    }

    /// For a wait for a lock that began at `since`: the first release after a moment, and the time
    /// since which its waker can have held the lock.
    fn next_release(&self, sleep: Sleep, at: Nanos, since: Nanos) -> Option<(Waking, Nanos)> {
        let releases = self.releases.get(&sleep.site.state)?;
        let index = releases.partition_point(|release| release.at < at);
        let previous = releases.range(..index).next_back().map_or(0, |it| it.at);
        Some((*releases.get(index)?, since.max(previous)))
    }

    /// What kept a thread asleep at one moment of a wait that began at `since`.
    fn culprit(
        &self,
        woken: Tid,
        sleep: Sleep,
        mut waking: Waking,
        at: Nanos,
        since: Nanos,
        tick: Nanos,
    ) -> Culprit {
        let state = sleep.site.state;
        let (waker, cause) = loop {
            let is_by_thread = sleep.is_ended_by_thread(waking);
            let Some(waker) = self.timelines.get(&waking.tid).filter(|_| is_by_thread) else {
                return Culprit {
                    pid: self.timelines.get(&woken).map_or(0, |it| it.pid),
                    tid: woken,
                    cause: outside_cause(sleep.kind, waking, is_by_thread),
                };
            };

            let stack = match waker.doing(at, &(since..=waking.at), tick) {
                Doing::Sleeping(Sleep {
                    site,
                    waking: Some(earlier),
                    ..
                }) if site.state == state && (at..waking.at).contains(&earlier.at) => {
                    waking = earlier;
                    continue;
                }
                Doing::Sleeping(sleep) => Some(sleep.site.stack),
                Doing::Working(stack) => stack,
            };

            // One that has waited for the same has been woken, and has yet to get a CPU.
            let alike = || waker.sleep_before(at).filter(|it| it.site.state == state);
            let stack = stack.or_else(|| Some(alike()?.site.stack));
            let stack = stack.or_else(|| waker.stack_in_wait_like(woken));
            break (
                waker,
                stack.map_or_else(|| Cause::Unsampled(waker.nearest_sample(at)), Cause::Code),
            );
        };
        Culprit {
            pid: waker.pid,
            tid: waking.tid,
            cause,
        }
    }

    /// Shares out the measured time that has samples, or has waited for some for too long.
    pub fn settle(&mut self, settlement: Settlement) -> BTreeMap<(Culprit, State), Micros> {
        let now = self.now;
        let mut charges = BTreeMap::new();
        self.sites.retain(|&(_, state), site| {
            let is_overdue = settlement == Settlement::Final || now >= site.settled_at + PATIENCE;
            if site.pool.time() == 0 {
                site.settled_at = now;
            } else if site.pool.has_samples() || is_overdue {
                let unknown = Culprit {
                    pid: self.timelines.get(&site.last_waiter).map_or(0, |it| it.pid),
                    tid: site.last_waiter,
                    cause: Cause::Unknown,
                };
                let limits = Limits {
                    per_sample: None,
                    carried: 0,
                };
                for share in site.pool.settle(limits, &[]) {
                    let culprit = share.place.unwrap_or(unknown);
                    *charges.entry((culprit, state)).or_default() += round_to_micros(share.length);
                }
                site.settled_at = now;
            }
            now < site.changed_at + PATIENCE || site.pool.time() > 0
        });

        let is_recent = |release: &Waking| now < release.at + PATIENCE;
        self.releases
            .retain(|_, releases| releases.back().is_some_and(is_recent));
        charges
    }
}

/// The moments at which a time is sampled, and how much time each stands for. They are its ticks,
/// unless it has too many.
fn moments(time: RangeInclusive<Nanos>, tick: Nanos) -> (impl Iterator<Item = Nanos>, Nanos) {
    let (start, end) = time.into_inner();
    let ticks = (end - start) / tick + 1;
    let count = ticks.min(MAX_MOMENTS);

    let moment = move |index: u64| {
        let stratum = index * ticks / count..(index + 1) * ticks / count;
        start + fastrand::u64(stratum) * tick
    };
    ((0..count).map(moment), ticks * tick / count)
}

/// What has ended a wait of this kind, if no thread that we follow has.
fn outside_cause(kind: Kind, waking: Waking, is_by_thread: bool) -> Cause {
    use Kind::*;
    match (kind, waking.context) {
        (Disk | PageFault, _) if !is_by_thread => Cause::Disk,
        _ if is_by_thread => Cause::Outsider(waking.pid),
        (Read | Write | Accept | Connect | Poll | Epoll, Context::SoftInterrupt) => Cause::Network,
        (Read | Write | Syscall, _) => Cause::Interrupt,
        // Nothing but its timeout ends any other wait from an interrupt.
        _ => Cause::Timer,
    }
}
