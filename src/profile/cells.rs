//! The cells of a profile, and the value of each metric in each of them.

use super::MAX_TOTAL;
use crate::model::metric::Metric;
use crate::model::record::State;
use crate::model::{CellId, Id, MetricId, StackId, Table, ThreadId};

/// The finest unit that a profile keeps values for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Cell {
    pub thread: ThreadId,
    pub stack: StackId,
    pub state: State,
}

#[derive(Clone)]
pub(super) struct Values {
    /// Each column is indexed by cell, and ends at the last cell that has been given a value.
    columns: Table<MetricId, Vec<u64>>,
    /// All that has been added, which is kept below [`MAX_TOTAL`].
    total: u64,
}

impl Default for Values {
    /// Has a column for each of the metrics that every profile has.
    fn default() -> Values {
        Values {
            columns: Metric::thread_times().iter().map(|_| Vec::new()).collect(),
            total: 0,
        }
    }
}

impl Values {
    pub fn add_column(&mut self) {
        self.columns.push(Vec::new());
    }

    pub fn get(&self, metric: MetricId, cell: CellId) -> u64 {
        self.columns[metric].get(cell.index()).copied().unwrap_or(0)
    }

    /// Adds one value to each of `metrics`.
    pub fn add(&mut self, metrics: &[MetricId], cell: CellId, value: u64) {
        let value = value.min(MAX_TOTAL - self.total);
        self.total += value;

        let index = cell.index();
        for &metric in metrics {
            let column = &mut self.columns[metric];
            if column.len() <= index {
                column.resize(index + 1, 0);
            }
            column[index] += value;
        }
    }

    /// Takes back what [`Values::add`] has added.
    pub fn subtract(&mut self, metrics: &[MetricId], cell: CellId, value: u64) {
        self.total = self.total.saturating_sub(value);
        for &metric in metrics {
            let sum = &mut self.columns[metric][cell.index()];
            *sum = sum.saturating_sub(value);
        }
    }

    /// Replaces the value of a metric that is a level.
    pub fn set(&mut self, metric: MetricId, cell: CellId, value: u64) {
        if let Some(old) = self.columns[metric].get_mut(cell.index()) {
            self.total -= std::mem::take(old);
        }
        if value > 0 {
            self.add(&[metric], cell, value);
        }
    }

    /// Empties the columns that fail the test, so that they can be summed up anew. The total
    /// starts again from 0, so [`Values::set`] must not be used afterwards.
    pub fn clear_unless(&mut self, is_kept: impl Fn(MetricId) -> bool) {
        for metric in self.columns.ids() {
            if !is_kept(metric) {
                self.columns[metric].clear();
            }
        }
        self.total = 0;
    }
}
