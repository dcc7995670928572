//! The metrics that a profile has. More can be added at any time, so only the ids of the threads'
//! times are fixed, and the others are found by their kind.

use super::{Invalid, check};
use crate::model::metric::{HeapMetric, Metric, MetricKind};
use crate::model::probe::ProbeMetric;
use crate::model::{MetricId, Table};
use std::ops::Deref;

const MAX_METRICS: usize = 64;

#[derive(Clone)]
pub struct Metrics(Table<MetricId, Metric>);

impl Default for Metrics {
    fn default() -> Metrics {
        Metrics(Metric::thread_times().into_iter().collect())
    }
}

impl Deref for Metrics {
    type Target = Table<MetricId, Metric>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl Metrics {
    /// Finds the metric that the user has named. Case is ignored, and `_` may stand for `-`.
    pub fn named(&self, name: &str) -> Option<MetricId> {
        let plain = |name: &str| name.replace('_', "-").to_lowercase();
        self.ids().find(|&id| plain(&self[id].name) == plain(name))
    }

    /// The metrics that were sampled on events, in the order of their records.
    pub fn events(&self) -> impl Iterator<Item = MetricId> {
        self.ids().filter(|&id| self[id].is_event())
    }

    pub fn wake_blame(&self) -> Option<MetricId> {
        self.ids()
            .find(|&id| self[id].kind == MetricKind::WakeBlame)
    }

    /// One of the heap's metrics, if the run has measured it.
    pub fn of_heap(&self, which: HeapMetric) -> Option<MetricId> {
        self.ids()
            .find(|&id| self[id].kind == MetricKind::Heap(which))
    }

    /// One of the probes' metrics, if the run has a probe of its kind.
    pub fn of_probes(&self, which: ProbeMetric) -> Option<MetricId> {
        self.ids()
            .find(|&id| self[id].kind == MetricKind::Probe(which))
    }

    pub(super) fn add(&mut self, metric: Metric) -> Result<(), Invalid> {
        check(self.len() < MAX_METRICS)?;
        self.0.push(metric);
        Ok(())
    }
}
