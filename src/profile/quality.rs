//! How far a profile can be trusted: how it was sampled, what was lost, and what the run warned of.

use crate::model::MetricId;
use crate::model::record::Capture;
use rustc_hash::FxHashMap;

#[derive(Clone, Default)]
pub struct Quality {
    /// The warnings of the run.
    pub notes: Vec<String>,
    /// `None` if running threads could not be read, and in a recording from before this was noted.
    pub capture: Option<Capture>,
    /// The system calls that our stops cut short. `None` in a recording from before they were
    /// counted.
    pub cut_calls: Option<u64>,
    /// The clock samples that the kernel dropped.
    pub lost_samples: u64,
    /// The samples of events that the kernel dropped.
    pub lost_by_metric: FxHashMap<MetricId, u64>,
    /// Whether the run's last record has been seen.
    pub is_complete: bool,
    /// The ticks so far, each counted by the share of threads that it sampled.
    pub(super) ticks: f64,
}

impl Quality {
    pub fn lost_samples_of(&self, metric: MetricId) -> u64 {
        self.lost_by_metric.get(&metric).copied().unwrap_or(0)
    }

    pub(super) fn add_tick(&mut self, taken: u32, due: u32, lost: u64) {
        let share = f64::from(taken) / f64::from(due.max(1));
        self.ticks += share.min(1.0);
        self.lost_samples = self.lost_samples.saturating_add(lost);
    }

    pub(super) fn add_capture(&mut self, capture: Capture) {
        self.capture = Some(capture.with(self.capture));
    }

    pub(super) fn add_cut_calls(&mut self, count: u64) {
        let sum = self.cut_calls.get_or_insert(0);
        *sum = sum.saturating_add(count);
    }

    pub(super) fn add_lost(&mut self, metric: MetricId, samples: u64) {
        let sum = self.lost_by_metric.entry(metric).or_insert(0);
        *sum = sum.saturating_add(samples);
    }
}
