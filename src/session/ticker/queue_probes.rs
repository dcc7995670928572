//! Finding out where threads wait for a CPU, which a clock that counts CPU time cannot show.
//!
//! Each tick chooses one waiting thread and arms a probe on it. The probe takes its sample as the
//! thread gets a CPU again, before it has moved on, and a later tick collects that.

use super::displaced::is_displaced;
use super::preemptions::Preemptions;
use super::roster::Roster;
use super::samples::{PendingSample, SampleQueue};
use super::thread::FollowedThread;
use crate::capture::{Capturer, Words, read_words};
use crate::inspect::wait::OwnerField;
use crate::model::Nanos;
use crate::perf::{Access, Probe, RawSample};
use crate::session::observation::{Activity, BRIEF_WAIT, Purpose};
use crate::sys::{self, Tid};
use crate::target::Process;
use crate::target::thread::Position;
use log::trace;
use rustc_hash::FxHashMap;

/// How many probes may wait for their threads to get a CPU. Each tick adds at most two.
const MAX_ARMED: usize = 8;
/// A thread saves up the right to a probe for at most so many intervals in the queue.
const MAX_SAVED_INTERVALS: u64 = 4;

pub struct QueueProbes {
    access: Access,
    armed: FxHashMap<Tid, ArmedProbe>,
}

/// A probe on a thread that waits for a CPU.
struct ArmedProbe {
    probe: Probe,
    pid: Tid,
    purpose: Purpose,
    /// How much waiting it stands for.
    weight: Nanos,
    armed_at: Nanos,
    /// The watched words from after the probe was armed, and when they had been read.
    words: Words,
    words_read_at: Nanos,
}

#[derive(Clone, Copy)]
pub struct TickTiming {
    /// When the tick began.
    pub woke: Nanos,
    /// The time between ticks.
    pub interval: Nanos,
}

impl QueueProbes {
    pub fn new(access: Access) -> QueueProbes {
        QueueProbes {
            access,
            armed: FxHashMap::default(),
        }
    }

    /// Queues the samples of the threads that have been given their CPU, and closes the probes that
    /// are spent or whose threads are gone.
    pub fn collect(&mut self, roster: &Roster, samples: &mut SampleQueue) {
        self.armed.retain(|&tid, armed| {
            let Some(probed) = armed.probe.take() else {
                return roster.threads.contains_key(&tid);
            };

            // Without a switch, the thread was running after all.
            if let Some(switched_in) = probed.switched_in {
                samples.push(armed.complete(tid, probed.sample, switched_in, roster));
            }
            false
        });
    }

    /// Chooses one of the `runnable` threads that wait for a CPU, and asks for its stack as it gets
    /// one. It asks for that of a lock's holder too.
    ///
    /// Only a sample in the kernel can come before the thread has moved on, so without those it
    /// does nothing.
    pub fn probe(
        &mut self,
        runnable: &[Tid],
        timing: TickTiming,
        roster: &mut Roster,
        capturer: &Capturer,
        preemptions: &Preemptions,
    ) {
        if !self.access.with_kernel {
            return;
        }

        let queue_time = |tid| capturer.schedule(tid).map_or(0, |totals| totals.queued_ns);
        let is_candidate = |&tid: &Tid| {
            let thread = roster.threads.get(&tid);
            thread.is_some_and(|thread| has_earned_probe(thread, queue_time(tid), timing))
        };
        let candidates: Vec<Tid> = runnable.iter().copied().filter(is_candidate).collect();

        // A wait that has just begun is too often one that we caused by waking.
        let is_long_and_unsampled = |&tid: &Tid| {
            let waited = roster.threads[&tid].switches.queued_for(timing.woke);
            waited.is_none_or(|waited| waited >= BRIEF_WAIT) && !preemptions.has_sample(tid)
        };
        let unsampled: Vec<Tid> = candidates
            .iter()
            .copied()
            .filter(is_long_and_unsampled)
            .collect();

        if let Some(&tid) = fastrand::choice(&unsampled) {
            // It was chosen out of so many, and stands for an interval of each.
            let weight = unsampled.len() as u64 * timing.interval;
            self.request(tid, weight, timing.woke, roster);
            if let Some(thread) = roster.threads.get_mut(&tid) {
                charge_for_probe(thread, queue_time(tid), timing.interval);
            }
        }

        // The holder of a lock is wanted for its blame, and must not count for more of its own time
        // than others do. So its probe has no weight.
        if let Some(&tid) = candidates
            .iter()
            .find(|&&tid| holds_watched_lock(tid, roster))
        {
            self.request(tid, 0, timing.woke, roster);
        }
    }

    /// Arms a probe on a thread, or adds the weight to the one that it has.
    fn request(&mut self, tid: Tid, weight: Nanos, woke: Nanos, roster: &mut Roster) {
        if let Some(armed) = self.armed.get_mut(&tid) {
            armed.weight += weight;
        } else if self.armed.len() >= MAX_ARMED {
            trace!("thread {tid} gets no probe: {MAX_ARMED} are armed already");
        } else if let Some(armed) = ArmedProbe::arm(tid, self.access, weight, woke, roster) {
            self.armed.insert(tid, armed);
        }
    }
}

impl ArmedProbe {
    fn arm(
        tid: Tid,
        access: Access,
        weight: Nanos,
        woke: Nanos,
        roster: &mut Roster,
    ) -> Option<ArmedProbe> {
        let thread = roster.threads.get_mut(&tid)?;
        let followed = roster.processes.get(&thread.pid)?;
        let probe = Probe::at_once(tid, access)
            .inspect_err(|error| trace!("cannot open a probe on thread {tid}: {error}"))
            .ok()?;
        let armed_at = sys::clock::now();

        // A thread that has gone to sleep since the look would give the stack of that sleep.
        if is_asleep(&followed.process, tid) {
            return None;
        }

        // A wake-up makes no record, so the records of a woken thread still have it asleep.
        let is_woken = thread.switches.is(Activity::Asleep);
        let words = read_words(&followed.process, &followed.watched);
        let words_read_at = sys::clock::now();
        thread.switches.watch_for_cpu();

        // Each tick would find the wait that it has begun by taking the CPU, however brief that is.
        // With records of its switches, such a thread has not been chosen.
        let is_unrecorded = thread.switches.activity().is_none();
        let is_our_doing =
            weight > 0 && is_unrecorded && is_displaced(&followed.process, tid, woke);
        Some(ArmedProbe {
            probe,
            pid: thread.pid,
            purpose: if is_woken {
                Purpose::Woken
            } else {
                Purpose::Queued
            },
            weight: if is_our_doing { 0 } else { weight },
            armed_at,
            words,
            words_read_at,
        })
    }

    /// Makes a sample of what the probe took when its thread got a CPU at `switched_in`.
    fn complete(
        &mut self,
        tid: Tid,
        raw: RawSample,
        switched_in: Nanos,
        roster: &Roster,
    ) -> PendingSample {
        // The words go with the stack only if the thread has done nothing since they were read.
        let watched = if self.words_read_at < switched_in {
            std::mem::take(&mut self.words)
        } else {
            Words::new()
        };

        // If the chosen wait was over before the probe was armed, the sample is from another, of
        // any kind.
        let thread = roster.threads.get(&tid);
        let is_late = thread.is_some_and(|thread| thread.switches.got_cpu_before(self.armed_at));
        PendingSample {
            pid: self.pid,
            tid,
            code_of: roster.code_of(self.pid),
            raw,
            purpose: self.purpose,
            weight: if is_late { 0 } else { self.weight },
            watched,
        }
    }
}

/// A probe is costly, so a thread gets one at its first look, and then only for each interval that
/// it spends in the queue. `queue_time` is its total, which lacks a wait that is not over.
fn has_earned_probe(thread: &FollowedThread, queue_time: Nanos, timing: TickTiming) -> bool {
    let waited = thread.switches.queued_for(timing.woke);
    if waited == Some(0) || thread.switches.is_unstarted() {
        return false;
    }

    let queue_time = queue_time + waited.unwrap_or(0);
    thread.looks == 1 || queue_time >= thread.probed_queue_time + timing.interval
}

fn charge_for_probe(thread: &mut FollowedThread, queue_time: Nanos, interval: Nanos) {
    let expired = queue_time.saturating_sub(MAX_SAVED_INTERVALS * interval);
    thread.probed_queue_time = expired.max(thread.probed_queue_time + interval);
}

fn is_asleep(process: &Process, tid: Tid) -> bool {
    match process.read_thread_file(tid, "syscall") {
        Ok(text) => matches!(Position::parse(&text), Some(Position::Blocked { .. })),
        Err(error) => {
            trace!("cannot tell whether thread {tid} is asleep: {error}");
            false
        }
    }
}

fn holds_watched_lock(tid: Tid, roster: &Roster) -> bool {
    let thread = roster.threads.get(&tid);
    let Some(followed) = thread.and_then(|thread| roster.processes.get(&thread.pid)) else {
        return false;
    };
    if followed.watched.is_empty() {
        return false;
    }

    let own_id = followed.process.own_tid(tid);
    let words = read_words(&followed.process, &followed.watched);
    words
        .iter()
        .any(|&(_, word)| OwnerField::owner(word) == own_id)
}
