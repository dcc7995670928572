//! The one model that every view and export reads: values of metrics, by thread, stack and state.
//!
//! A profile is a fold over records: see [`Profile::apply`]. Its size grows with the number of
//! distinct stacks, not with time. Trees, tables and all else that is worked out from it are in
//! `analysis`.

mod apply;
mod cells;
mod clock;
mod code;
mod counters;
mod fold;
pub mod heap;
mod history;
mod lock_check;
mod metrics;
mod pauses;
mod probes;
mod processes;
mod quality;
mod recent;
mod series;
mod shared;
mod tasks;
#[cfg(test)]
mod tests;
mod threads;
mod waits;

pub use cells::Cell;
pub use code::{Code, Function, KERNEL, Line, Location};
pub use counters::Counter;
pub use history::{Sample, Span};
pub use lock_check::LockCheck;
pub use metrics::Metrics;
pub use pauses::{LEAST_PAUSE, Pause, PlacePauses};
pub use probes::{Probe, Probes};
pub use processes::Processes;
pub use quality::Quality;
pub use series::{Point, Series};
pub use shared::{Interner, SharedTable};
pub use tasks::Tasks;
pub use threads::Thread;
pub use waits::{Deadlock, Waits};

use crate::model::metric::{CPU, WALL};
use crate::model::record::Run;
use crate::model::{CellId, CounterId, MetricId, Micros, Table, ThreadId};
use crate::symbol::ownership::Ownership;
use cells::Values;
use clock::Clock;
use heap::Heap;
use history::History;
use pauses::Pauses;
use std::borrow::Cow;
use std::ops::Range;

/// No time and no sum of values may pass this, so that sums of them cannot overflow.
const MAX_TOTAL: u64 = 1 << 56;

#[derive(Clone)]
pub struct Profile {
    pub run: Run,
    pub code: Code,
    pub threads: Table<ThreadId, Thread>,
    pub waits: Waits,
    pub metrics: Metrics,
    pub cells: Interner<CellId, Cell>,
    pub counters: Table<CounterId, Counter>,
    /// `None` unless the heap has been tracked.
    pub heap: Option<Heap>,
    /// `None` unless the locks have been checked.
    pub lock_check: Option<LockCheck>,
    /// The bytes that the followed processes had in memory.
    pub resident: Series,
    pub processes: Processes,
    pub tasks: Tasks,
    pub probes: Probes,
    pub quality: Quality,
    values: Values,
    clock: Clock,
    history: History,
    pauses: Pauses,
}

/// The error for a record that refers to something unknown, or holds an absurd value.
#[derive(Debug)]
pub struct Invalid;

fn check(is_valid: bool) -> Result<(), Invalid> {
    if is_valid { Ok(()) } else { Err(Invalid) }
}

impl Default for Profile {
    /// An empty profile that will count the whole run.
    fn default() -> Profile {
        Profile::within(0..Micros::MAX)
    }
}

impl Profile {
    /// An empty profile that will count only what falls in `window`.
    pub fn within(window: Range<Micros>) -> Profile {
        Profile {
            run: Run::default(),
            code: Code::default(),
            threads: Table::default(),
            waits: Waits::default(),
            metrics: Metrics::default(),
            cells: Interner::default(),
            counters: Table::default(),
            heap: None,
            lock_check: None,
            resident: Series::default(),
            processes: Processes::default(),
            tasks: Tasks::default(),
            probes: Probes::default(),
            quality: Quality::default(),
            values: Values::default(),
            clock: Clock::new(window),
            history: History::default(),
            pauses: Pauses::default(),
        }
    }

    /// Makes the profile keep [`Profile::timeline`], which grows with the length of the run.
    pub fn with_timeline(mut self) -> Profile {
        self.history.timeline = Some(Vec::new());
        self
    }

    /// Gives an empty profile the user's word on whose code is whose.
    pub fn with_ownership(mut self, ownership: Ownership) -> Profile {
        self.code.ownership = ownership;
        self
    }

    /// Makes the profile keep the latest part of the run moment by moment, in bounded room.
    pub fn with_recent(mut self) -> Profile {
        self.history.recent = Some(recent::Recent::default());
        self
    }

    /// A copy of the profile as it is now, without the timeline.
    ///
    /// The recorder waits while this runs, so the large tables that only grow are shared with the
    /// copy. What changes in place is copied: the values, the threads, the counters, the numbers of
    /// waiters and the heap's levels.
    pub fn snapshot(&mut self) -> Profile {
        self.settle();

        let timeline = self.history.timeline.take();
        let copy = self.clone();
        self.history.timeline = timeline;
        copy
    }

    /// Whether the zeros of a metric mean anything. A run of many processes sees only running threads.
    pub fn measures(&self, metric: MetricId) -> bool {
        !self.run.is_of_many || [WALL, CPU].contains(&metric)
    }

    pub fn value(&self, metric: MetricId, cell: CellId) -> u64 {
        self.values.get(metric, cell)
    }

    pub fn sum(&self, metric: MetricId, cells: &[CellId]) -> u64 {
        cells.iter().map(|&cell| self.value(metric, cell)).sum()
    }

    /// Every span and sample within the profile's time. Without [`Profile::with_timeline`], there
    /// are only those that [`Profile::with_recent`] has kept.
    pub fn timeline(&self) -> Cow<'_, [Span]> {
        match &self.history.timeline {
            Some(timeline) => Cow::Borrowed(timeline),
            None => Cow::Owned(self.recent_spans()),
        }
    }

    /// The time that the profile covers.
    pub fn time(&self) -> Range<Micros> {
        self.clock.clip(0..self.clock.now)
    }

    /// The length of [`Profile::time`].
    pub fn duration(&self) -> Micros {
        let time = self.time();
        time.end - time.start
    }

    pub fn seconds(&self) -> f64 {
        self.duration() as f64 / 1e6
    }

    /// How often a thread really was sampled, on average.
    pub fn achieved_hz(&self) -> f64 {
        let seconds = self.seconds();
        if self.run.is_of_many {
            // The kernel keeps the rate of such a run, and its ticks only move the clock.
            self.run.rate_hz
        } else if seconds > 0.0 {
            self.quality.ticks / seconds
        } else {
            0.0
        }
    }
}
