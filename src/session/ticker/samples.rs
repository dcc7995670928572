//! Unwinding perf samples, within a budget of CPU time.
//!
//! A sample is unwound a little after its time. If the code under it has been replaced meanwhile,
//! it gets no stack rather than a wrong one.

use super::remappings::{Remapping, Remappings};
use super::roster::Roster;
use crate::budget::CpuTimer;
use crate::capture::{Capturer, Snapshot, Words};
use crate::model::{MILLISECOND, Nanos};
use crate::perf::{Feed, RawSample, Record};
use crate::session::observation::{Purpose, Sample, Seen};
use crate::sys::Tid;
use crate::unwind::{End, Stack};
use log::trace;
use rustc_hash::FxHashMap;
use std::time::Duration;

/// Unwinding may take one part in `UNWINDING_SHARE` of a CPU, and may save up at most
/// `UNWINDING_BURST` of CPU time. Samples beyond that are skipped. A skipped clock sample adds its
/// weight to the next clock sample of the same thread.
const UNWINDING_SHARE: u64 = 4;
const UNWINDING_BURST: i64 = 500 * MILLISECOND as i64;

/// A sample that has not been unwound yet.
pub struct PendingSample {
    pub pid: Tid,
    pub tid: Tid,
    /// The followed process whose code it ran.
    pub code_of: Tid,
    pub raw: RawSample,
    /// These three become the fields of a [`Sample`].
    pub purpose: Purpose,
    pub weight: u64,
    pub watched: Words,
}

/// Samples with their stacks, which have yet to be checked against the latest mappings.
pub struct Unwound {
    stacks: Vec<(Stack, PendingSample)>,
    /// The CPU time that the unwinding took.
    pub cost: Nanos,
}

pub struct SampleQueue {
    pending: Vec<PendingSample>,
    pub remappings: Remappings,
    /// Even a sample without watched words keeps its registers and bytes.
    pub keeps_snapshots: bool,
    /// Code may have been mapped since the last unwinding.
    may_have_remapped: bool,
    /// The CPU time that unwinding may still take. It is negative after an overrun.
    credit: i64,
    /// By thread, the clock samples that have been skipped since the last that was unwound.
    skipped: FxHashMap<Tid, u64>,
}

impl SampleQueue {
    pub fn new() -> SampleQueue {
        SampleQueue {
            pending: Vec::new(),
            remappings: Remappings::default(),
            keeps_snapshots: false,
            may_have_remapped: false,
            credit: UNWINDING_BURST,
            skipped: FxHashMap::default(),
        }
    }

    pub fn push(&mut self, sample: PendingSample) {
        self.pending.push(sample);
    }

    pub fn is_empty(&self) -> bool {
        self.pending.is_empty()
    }

    /// Adds unwinding's share of a time that has passed to its credit.
    pub fn earn_credit(&mut self, elapsed: Nanos) {
        let earned = (elapsed / UNWINDING_SHARE) as i64;
        self.credit = UNWINDING_BURST.min(self.credit + earned);
    }

    /// Makes the next unwinding check that the modules are still in their places.
    pub fn recheck_modules(&mut self) {
        self.may_have_remapped = true;
    }

    pub fn forget_thread(&mut self, tid: Tid) {
        self.skipped.remove(&tid);
    }

    /// Empties the queue. [`SampleQueue::report`] has to follow.
    pub fn unwind(&mut self, roster: &Roster, capturer: &mut Capturer, feed: &Feed) -> Unwound {
        let timer = CpuTimer::start();

        // Only a feed of whole CPUs records every new mapping. With that, a module that was in its
        // place stays there until such a record comes.
        if std::mem::take(&mut self.may_have_remapped) || !feed.is_by_cpu() {
            capturer.recheck_modules();
        }

        let mut stacks = Vec::new();
        for mut sample in self.pending.drain(..) {
            let tid = sample.tid;
            if !roster.threads.contains_key(&tid) || capturer.runs_script(sample.pid, tid) {
                continue;
            }

            // A sample that may show who holds a lock is never skipped.
            let spent = if stacks.is_empty() {
                0
            } else {
                timer.elapsed()
            };
            if spent as i64 > self.credit && sample.watched.is_empty() {
                trace!("a sample of thread {tid} is skipped: unwinding is over its budget");
                if sample.purpose == Purpose::Running {
                    *self.skipped.entry(tid).or_default() += 1;
                }
                continue;
            }
            if sample.purpose == Purpose::Running {
                sample.weight += self.skipped.remove(&tid).unwrap_or(0);
            }

            let mut stack = capturer.unwind_sample(sample.code_of, tid, &sample.raw);
            if let Some(space) = capturer.space(sample.code_of)
                && self.remappings.contradict(&stack, sample.raw.at, space)
            {
                trace!("a sample of thread {tid} is from other code than we know at its addresses");
                stack = Stack::missing(End::CodeChanged);
                self.may_have_remapped = true;
            }
            stacks.push((stack, sample));
        }

        let cost = timer.elapsed();
        self.credit -= cost as i64;
        Unwound { stacks, cost }
    }

    /// Passes the stacks on to the recorder. `unread` are the records that have been pulled from
    /// the rings since the unwinding, or before it, and not taken in yet.
    pub fn report(&self, unwound: Unwound, unread: &[Record], roster: &mut Roster) {
        let unread: Vec<Remapping> = unread.iter().filter_map(Remapping::of).collect();

        for (mut stack, pending) in unwound.stacks {
            let PendingSample {
                pid, tid, code_of, ..
            } = pending;
            let at = pending.raw.at;
            if self.remappings.have_replaced(&stack, code_of, at, &unread) {
                trace!("the code under a sample of thread {tid} has been replaced since");
                stack = Stack::missing(End::CodeChanged);
            }

            let snapshot =
                Some(pending.raw).filter(|_| self.keeps_snapshots || !pending.watched.is_empty());
            let sample = Sample {
                snapshot: snapshot.and_then(Snapshot::of_sample).map(Box::new),
                at,
                stack,
                purpose: pending.purpose,
                weight: pending.weight,
                stopped: Duration::ZERO,
                displaced: 0,
                wait_after_stop: None,
                watched: pending.watched,
            };
            roster.observe(pid, tid, Seen::Sample(sample));
        }
    }
}
