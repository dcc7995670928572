//! Pairing the sample of a thread that is preempted with the length of the wait that follows.

use crate::model::{MILLISECOND, Nanos, SECOND};
use crate::perf::RawSample;
use crate::session::observation::{Activity, BRIEF_WAIT, Purpose};
use crate::sys::Tid;
use rustc_hash::FxHashMap;

/// A sample waits this long for its thread to get a CPU again. Probes speak for the rest of a
/// longer wait.
const LONGEST_HELD: Nanos = 200 * MILLISECOND;
/// Switches are sampled once the threads have been preempted for this long within a second, and for
/// a second after.
const WORTH_SAMPLING: Nanos = 5 * MILLISECOND;

/// The sample of a wait for a CPU, which counts for the length of that wait.
pub struct SampledWait {
    pub tid: Tid,
    pub sample: RawSample,
    pub length: Nanos,
}

impl SampledWait {
    pub fn purpose(&self) -> Purpose {
        if self.length < BRIEF_WAIT {
            Purpose::BrieflyQueued
        } else {
            Purpose::Queued
        }
    }
}

/// The preemptions of all threads, as the feed's records tell of them.
#[derive(Default)]
pub struct Preemptions {
    /// The samples of threads that have left their CPUs and are not back yet.
    held: FxHashMap<Tid, RawSample>,
    /// The sampled waits that are over, until they are taken.
    finished: Vec<SampledWait>,
    /// For how long threads have been preempted since the start of the present second.
    waited: Nanos,
    second_began: Nanos,
    worth_sampling_until: Nanos,
}

impl Preemptions {
    /// Takes in a sample from a switch. The record that says why the thread left comes next.
    pub fn hold(&mut self, tid: Tid, sample: RawSample) {
        self.held.insert(tid, sample);
    }

    /// Whether the place of the thread's present wait is known.
    pub fn has_sample(&self, tid: Tid) -> bool {
        self.held.contains_key(&tid)
    }

    /// Takes in a switch. `before` is what the thread had been doing, and since when.
    pub fn switch(
        &mut self,
        tid: Tid,
        before: Option<(Activity, Nanos)>,
        after: Activity,
        at: Nanos,
    ) {
        if after == Activity::Preempted {
            return;
        }

        // The sample of a thread that went to sleep is of no use, and is dropped here too.
        let sample = self.held.remove(&tid);
        let Some((Activity::Preempted, since)) = before else {
            return;
        };

        let length = at.saturating_sub(since);
        self.waited += length;
        if let Some(sample) = sample {
            self.finished.push(SampledWait {
                tid,
                sample,
                length,
            });
        }
    }

    /// The sampled waits that are over, or have lasted too long to be held.
    pub fn take_finished(&mut self, now: Nanos) -> Vec<SampledWait> {
        let is_too_old = |_: &Tid, sample: &mut RawSample| sample.at + LONGEST_HELD < now;
        for (tid, sample) in self.held.extract_if(is_too_old) {
            let length = now - sample.at;
            self.finished.push(SampledWait {
                tid,
                sample,
                length,
            });
        }
        std::mem::take(&mut self.finished)
    }

    /// Drops the samples whose waits can no longer be measured, because switches have gone
    /// unrecorded.
    pub fn forget(&mut self) {
        self.held.clear();
    }

    /// Whether threads wait so much that it matters where.
    pub fn are_worth_sampling(&mut self, now: Nanos) -> bool {
        if self.waited >= WORTH_SAMPLING {
            self.worth_sampling_until = now + SECOND;
        }
        if self.waited >= WORTH_SAMPLING || now >= self.second_began + SECOND {
            self.waited = 0;
            self.second_began = now;
        }
        now < self.worth_sampling_until
    }
}
