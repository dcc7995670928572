//! What each thread has done with its time, and which threads count as active.

use crate::model::metric::{CPU, LOCK_BLAME, LOCK_WAIT, MetricKind, RUN_QUEUE, WALL};
use crate::model::{CellId, MetricId, Micros, Table, ThreadId};
use crate::profile::Profile;

/// A thread is idle if it is active for less than one part in this many of its time.
const IDLE_BELOW: u64 = 500;

/// Whether waiting for I/O that is in progress makes a thread active.
#[derive(Clone, Copy)]
pub enum IoWaits {
    Active,
    Inactive,
}

/// The sums of one thread.
#[derive(Clone)]
pub struct ThreadTotals {
    pub values: Table<MetricId, u64>,
    /// The time in which it waited for I/O that was in progress.
    io_us: Micros,
}

impl ThreadTotals {
    /// The time in which the thread had work to do: it ran, or waited for a CPU or a lock.
    pub fn active_time(&self, io: IoWaits) -> Micros {
        let without_io = self.values[CPU] + self.values[RUN_QUEUE] + self.values[LOCK_WAIT];
        // Spinning counts as waiting for a lock too.
        let without_io = without_io.min(self.values[WALL]);
        match io {
            IoWaits::Active => without_io + self.io_us,
            IoWaits::Inactive => without_io,
        }
    }

    /// Whether someone who looks at `metric` can do without the thread. A sleeping thread still
    /// matters if it holds a lock that others want, or if it has events or memory to show.
    pub fn is_idle(&self, profile: &Profile, metric: MetricId) -> bool {
        let is_active = self.active_time(IoWaits::Active) > self.values[WALL] / IDLE_BELOW;
        let blocks_others = self.values[LOCK_BLAME] > 0;
        let has_other_values =
            profile.metrics[metric].kind != MetricKind::ThreadTime && self.values[metric] > 0;
        !(is_active || blocks_others || has_other_values)
    }
}

/// Sums up these cells for each of the profile's threads.
pub fn totals(profile: &Profile, cells: &[CellId]) -> Table<ThreadId, ThreadTotals> {
    let zero = ThreadTotals {
        values: profile.metrics.ids().map(|_| 0).collect(),
        io_us: 0,
    };
    let mut threads: Table<ThreadId, _> =
        std::iter::repeat_n(zero, profile.threads.len()).collect();

    for &id in cells {
        let cell = profile.cells[id];
        let totals = &mut threads[cell.thread];
        for metric in profile.metrics.ids() {
            totals.values[metric] += profile.value(metric, id);
        }

        let object = profile.waits.object_of(cell.state);
        if object.is_some_and(|object| object.kind.is_io_in_progress()) {
            totals.io_us += profile.value(WALL, id);
        }
    }
    threads
}
