//! What probes count and time: calls of functions, system calls, and writes to a variable.

use super::state::State;
use super::{Micros, Nanos, ProbeId, StackId, ThreadId};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::ops::Range;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ProbeKind {
    #[serde(rename = "function")]
    Function,
    #[serde(rename = "syscalls")]
    Syscalls,
    #[serde(rename = "writes")]
    Writes,
}

impl ProbeKind {
    /// The metric of its hits.
    pub fn count_metric(self) -> ProbeMetric {
        match self {
            ProbeKind::Function => ProbeMetric::Calls,
            ProbeKind::Syscalls => ProbeMetric::Syscalls,
            ProbeKind::Writes => ProbeMetric::Writes,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProbeMetric {
    Calls,
    Syscalls,
    SyscallTime,
    SyscallErrors,
    Writes,
}

impl ProbeMetric {
    /// The first probe of a kind introduces its metrics in this order, which the recording's format
    /// fixes.
    pub const ALL: [ProbeMetric; 5] = [
        ProbeMetric::Calls,
        ProbeMetric::Syscalls,
        ProbeMetric::SyscallTime,
        ProbeMetric::SyscallErrors,
        ProbeMetric::Writes,
    ];

    pub fn name(self) -> &'static str {
        match self {
            ProbeMetric::Calls => "calls",
            ProbeMetric::Syscalls => "syscalls",
            ProbeMetric::SyscallTime => "syscall-time",
            ProbeMetric::SyscallErrors => "syscall-errors",
            ProbeMetric::Writes => "writes",
        }
    }

    pub fn kind(self) -> ProbeKind {
        match self {
            ProbeMetric::Calls => ProbeKind::Function,
            ProbeMetric::Writes => ProbeKind::Writes,
            _ => ProbeKind::Syscalls,
        }
    }
}

/// The means by which a probe sees its hits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Method {
    #[serde(rename = "uprobes")]
    Uprobes,
    #[serde(rename = "breakpoints")]
    Breakpoints,
    #[serde(rename = "tracepoints")]
    Tracepoints,
}

impl Method {
    pub fn phrase(self) -> &'static str {
        match self {
            Method::Uprobes => "uprobes",
            Method::Breakpoints => "hardware breakpoints",
            Method::Tracepoints => "the kernel's tracepoints",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct About {
    #[serde(rename = "kind")]
    pub kind: ProbeKind,
    /// The function's whole name, or the expression that is watched.
    #[serde(rename = "name")]
    pub name: String,
    /// The path of the function's module, or the address and the size of what is watched.
    #[serde(rename = "place")]
    pub place: Option<String>,
    #[serde(rename = "method")]
    pub method: Method,
    /// What one call or one write costs the target. A part of that is in the time of a call.
    #[serde(rename = "cost_ns")]
    pub cost: Nanos,
}

/// The kind of instruction that has made a write.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Store {
    Plain,
    Atomic,
}

impl Store {
    /// The [`Hits::label`] of such writes.
    pub fn label(self) -> &'static str {
        match self {
            Store::Plain => "plain",
            Store::Atomic => "atomic",
        }
    }
}

/// How many calls have taken how long. Each doubling of the time has 16 buckets.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Histogram(BTreeMap<u16, u64>);

impl Histogram {
    const STEP_BITS: u32 = 4;
    const LAST_BUCKET: u16 = 900;

    pub fn add(&mut self, length: Nanos) {
        let shift = (length | 1).ilog2().saturating_sub(Histogram::STEP_BITS);
        let bucket = (shift << Histogram::STEP_BITS) as u16 + (length >> shift) as u16;
        *self.0.entry(bucket).or_default() += 1;
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The lengths that each bucket has, with its count. The shortest come first.
    pub fn buckets(&self) -> impl Iterator<Item = (Range<Nanos>, u64)> {
        self.0.iter().map(|(&bucket, &count)| {
            let bucket = u64::from(bucket.min(Histogram::LAST_BUCKET));
            let shift = (bucket >> Histogram::STEP_BITS).saturating_sub(1);
            let steps = bucket - (shift << Histogram::STEP_BITS);
            (steps << shift..(steps + 1) << shift, count)
        })
    }

    pub fn count(&self) -> u64 {
        self.0.values().copied().fold(0, u64::saturating_add)
    }

    /// The length that this share of the calls does not pass, to within 3%.
    pub fn quantile(&self, share: f64) -> Option<Nanos> {
        let rank = (share * self.count() as f64).ceil() as u64;
        let mut passed = 0_u64;
        let (lengths, _) = self.buckets().find(|&(_, count)| {
            passed = passed.saturating_add(count);
            passed >= rank
        })?;
        Some(lengths.start.midpoint(lengths.end))
    }
}

/// Sums over some hits.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Tally {
    #[serde(rename = "count")]
    pub count: u64,
    /// So much of the count was not seen, but is estimated for the probe's pauses. The time and the
    /// errors have such a part too.
    #[serde(rename = "estimated", skip_serializing_if = "is_zero")]
    pub estimated: u64,
    /// So many hits had only the top of their stack, and got the rest from an earlier one that
    /// began alike.
    #[serde(rename = "inferred", skip_serializing_if = "is_zero")]
    pub inferred: u64,
    #[serde(rename = "time_ns", skip_serializing_if = "is_zero")]
    pub time: Nanos,
    #[serde(rename = "longest_ns", skip_serializing_if = "is_zero")]
    pub longest: Nanos,
    /// The calls of a function that were timed.
    #[serde(rename = "latencies", skip_serializing_if = "Histogram::is_empty")]
    pub latencies: Histogram,
    /// By the name of the errno.
    #[serde(rename = "errors", skip_serializing_if = "BTreeMap::is_empty")]
    pub errors: BTreeMap<String, u64>,
}

fn is_zero(number: &u64) -> bool {
    *number == 0
}

impl Tally {
    pub fn add_time(&mut self, length: Nanos) {
        self.time += length;
        self.longest = self.longest.max(length);
    }

    pub fn merge(&mut self, other: &Tally) {
        let add = |sum: &mut u64, amount: u64| *sum = sum.saturating_add(amount);
        add(&mut self.count, other.count);
        add(&mut self.estimated, other.estimated);
        add(&mut self.inferred, other.inferred);
        add(&mut self.time, other.time);
        self.longest = self.longest.max(other.longest);
        for (&bucket, &count) in &other.latencies.0 {
            add(self.latencies.0.entry(bucket).or_default(), count);
        }
        for (name, &count) in &other.errors {
            add(self.errors.entry(name.clone()).or_default(), count);
        }
    }

    pub fn error_count(&self) -> u64 {
        self.errors.values().copied().fold(0, u64::saturating_add)
    }

    /// As [`Histogram::quantile`], but exact for the longest call, and never above it.
    pub fn quantile(&self, share: f64) -> Option<Nanos> {
        let (near, count) = (
            self.latencies.quantile(share)?,
            self.latencies.count() as f64,
        );
        let is_longest = share * count > count - 1.0;
        Some(if is_longest {
            self.longest
        } else {
            near.min(self.longest)
        })
    }
}

/// What a probe has seen of one thread in one stack, since its last such record.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hits {
    #[serde(rename = "probe")]
    pub probe: ProbeId,
    #[serde(rename = "thread")]
    pub thread: ThreadId,
    #[serde(rename = "stack")]
    pub stack: StackId,
    /// The name of the system call, or the [`Store::label`] if that is known.
    #[serde(rename = "label", default, skip_serializing_if = "String::is_empty")]
    pub label: String,
    #[serde(rename = "tally")]
    pub tally: Tally,
}

/// How much a probe has seen.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Coverage {
    #[serde(rename = "armed")]
    pub armed: Micros,
    /// The time for which it was out, to stay within its budget.
    #[serde(rename = "paused")]
    pub paused: Micros,
    /// The records for which the kernel had no room.
    #[serde(rename = "lost")]
    pub lost: u64,
    /// It may have missed more than that, for a reason that a remark gives.
    #[serde(
        rename = "partial",
        default,
        skip_serializing_if = "std::ops::Not::not"
    )]
    pub is_partial: bool,
}

impl Coverage {
    pub fn is_exact(self) -> bool {
        self.paused == 0 && self.lost == 0 && !self.is_partial
    }

    /// A probe is set a little before its run begins.
    pub fn time(self) -> Micros {
        self.armed.saturating_add(self.paused)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SlowCall {
    #[serde(rename = "probe")]
    pub probe: ProbeId,
    #[serde(rename = "thread")]
    pub thread: ThreadId,
    #[serde(rename = "stack")]
    pub stack: StackId,
    /// When it began, counted from the start of the run.
    #[serde(rename = "start")]
    pub start: Micros,
    #[serde(rename = "length_ns")]
    pub length: Nanos,
    /// What the run's samples show of the thread in that time. The largest share comes first.
    #[serde(rename = "meanwhile")]
    pub meanwhile: Vec<Doing>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Doing {
    #[serde(rename = "stack")]
    pub stack: StackId,
    #[serde(rename = "state")]
    pub state: State,
    /// An estimate, from the spacing of the samples.
    #[serde(rename = "length")]
    pub length: Micros,
}

/// Descriptors that one thread has opened in one stack, and that are still open.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Unclosed {
    #[serde(rename = "thread")]
    pub thread: ThreadId,
    #[serde(rename = "stack")]
    pub stack: StackId,
    #[serde(rename = "count")]
    pub count: u32,
    /// What one of them is open on.
    #[serde(rename = "example")]
    pub example: Option<String>,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_length_is_in_its_bucket_and_near_the_middle_of_it() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..10_000 {
            let length = random.u64(..) >> random.u32(8..64);
            let mut histogram = Histogram::default();
            histogram.add(length);

            let (lengths, _) = histogram.buckets().next().unwrap();
            assert!(lengths.contains(&length), "{length} in {lengths:?}");
            assert!(histogram.quantile(0.5).unwrap().abs_diff(length) <= length / 32);
        }
    }
}
