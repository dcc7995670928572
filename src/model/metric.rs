//! What a profile measures. Code that treats some metrics specially asks for their kind or their
//! unit, and never looks at a name or at the order of ids.

use super::MetricId;
use super::probe::ProbeMetric;
use crate::text;
use serde::{Deserialize, Serialize};

pub const WALL: MetricId = MetricId(0);
pub const CPU: MetricId = MetricId(1);
pub const OFF_CPU: MetricId = MetricId(2);
pub const RUN_QUEUE: MetricId = MetricId(3);
pub const LOCK_WAIT: MetricId = MetricId(4);
pub const LOCK_BLAME: MetricId = MetricId(5);

/// The names of the metrics that every profile has. The recording's format fixes their ids.
const THREAD_TIMES: [&str; 6] = [
    "wall",
    "cpu",
    "off-cpu",
    "run-queue",
    "lock-wait",
    "lock-blame",
];

/// The name of the metric that only a run which learns of wake-ups has.
pub const WAKE_BLAME: &str = "wake-blame";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Metric {
    pub name: String,
    pub unit: Unit,
    pub kind: MetricKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MetricKind {
    /// The time of threads, from [`WALL`] to [`LOCK_BLAME`].
    ThreadTime,
    /// Blocked time, charged to what has ended the wait.
    WakeBlame,
    /// Samples that were taken on an event, such as a cache miss.
    Event,
    Heap(HeapMetric),
    Probe(ProbeMetric),
}

impl Metric {
    /// The metrics that every profile begins with, in the order of their ids.
    pub fn thread_times() -> [Metric; 6] {
        THREAD_TIMES.map(|name| Metric {
            name: name.into(),
            unit: Unit::Microseconds,
            kind: MetricKind::ThreadTime,
        })
    }

    pub fn wake_blame() -> Metric {
        Metric {
            name: WAKE_BLAME.into(),
            unit: Unit::Microseconds,
            kind: MetricKind::WakeBlame,
        }
    }

    pub fn is_time(&self) -> bool {
        self.unit == Unit::Microseconds
    }

    pub fn is_event(&self) -> bool {
        self.kind == MetricKind::Event
    }

    pub fn is_of_heap(&self) -> bool {
        matches!(self.kind, MetricKind::Heap(_))
    }

    /// Whether the metric tells how things stand now, and can fall. The others add up over time.
    pub fn is_level(&self) -> bool {
        use HeapMetric::{InuseObjects, InuseSpace, LeakedSpace, MmapSpace};
        matches!(
            self.kind,
            MetricKind::Heap(InuseSpace | InuseObjects | MmapSpace | LeakedSpace)
        )
    }

    /// Formats a value of this metric with its unit.
    pub fn amount(&self, value: f64) -> String {
        match self.unit {
            Unit::Microseconds => text::time(value),
            Unit::Bytes => text::size(value),
            Unit::Count | Unit::Other(_) => {
                let sign = if value < 0.0 { "-" } else { "" };
                format!("{sign}{}", text::thousands(value.abs().round() as u64))
            }
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HeapMetric {
    InuseSpace,
    InuseObjects,
    AllocSpace,
    AllocObjects,
    MmapSpace,
    LeakedSpace,
}

impl HeapMetric {
    /// The metrics that tracking the heap introduces, in the order that the recording's format
    /// fixes. `LeakedSpace` comes only with a scan for leaks.
    pub const TRACKED: [HeapMetric; 5] = [
        HeapMetric::InuseSpace,
        HeapMetric::InuseObjects,
        HeapMetric::AllocSpace,
        HeapMetric::AllocObjects,
        HeapMetric::MmapSpace,
    ];

    pub fn named(name: &str) -> Option<HeapMetric> {
        let mut all = HeapMetric::TRACKED
            .into_iter()
            .chain([HeapMetric::LeakedSpace]);
        all.find(|metric| metric.name() == name)
    }

    pub fn name(self) -> &'static str {
        match self {
            HeapMetric::InuseSpace => "inuse-space",
            HeapMetric::InuseObjects => "inuse-objects",
            HeapMetric::AllocSpace => "alloc-space",
            HeapMetric::AllocObjects => "alloc-objects",
            HeapMetric::MmapSpace => "mmap-space",
            HeapMetric::LeakedSpace => "leaked-space",
        }
    }

    fn unit(self) -> Unit {
        match self {
            HeapMetric::InuseObjects | HeapMetric::AllocObjects => Unit::Count,
            HeapMetric::InuseSpace
            | HeapMetric::AllocSpace
            | HeapMetric::MmapSpace
            | HeapMetric::LeakedSpace => Unit::Bytes,
        }
    }
}

impl From<HeapMetric> for Metric {
    fn from(which: HeapMetric) -> Metric {
        Metric {
            name: which.name().into(),
            unit: which.unit(),
            kind: MetricKind::Heap(which),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "String", into = "String")]
pub enum Unit {
    Microseconds,
    Bytes,
    Count,
    /// A unit that this release does not know. It is shown as a count, and exported as it came.
    Other(String),
}

impl Unit {
    /// The name in recordings and exports, which is pprof's.
    pub fn name(&self) -> &str {
        match self {
            Unit::Microseconds => "microseconds",
            Unit::Bytes => "bytes",
            Unit::Count => "count",
            Unit::Other(name) => name,
        }
    }
}

impl From<String> for Unit {
    fn from(name: String) -> Unit {
        let mut known = [Unit::Microseconds, Unit::Bytes, Unit::Count].into_iter();
        known
            .find(|unit| unit.name() == name)
            .unwrap_or(Unit::Other(name))
    }
}

impl From<Unit> for String {
    fn from(unit: Unit) -> String {
        unit.name().into()
    }
}

impl From<ProbeMetric> for Metric {
    fn from(which: ProbeMetric) -> Metric {
        let unit = match which {
            ProbeMetric::SyscallTime => Unit::Microseconds,
            _ => Unit::Count,
        };
        Metric {
            name: which.name().into(),
            unit,
            kind: MetricKind::Probe(which),
        }
    }
}
