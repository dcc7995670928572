//! When things happened, as against how much. A profile keeps this only on request.

use super::MAX_TOTAL;
use super::recent::Recent;
use crate::model::{CellId, MetricId, Micros};
use std::ops::Range;

/// A value at one moment.
#[derive(Clone, Copy)]
pub struct Sample {
    pub metric: MetricId,
    pub value: u64,
}

/// A stretch of time that a thread spent in one cell, or a sample, whose time is empty.
#[derive(Clone)]
pub struct Span {
    pub cell: CellId,
    pub time: Range<Micros>,
    pub sample: Option<Sample>,
}

#[derive(Clone, Default)]
pub(super) struct History {
    /// The whole run, for the Firefox Profiler.
    pub timeline: Option<Vec<Span>>,
    /// The latest part of it, for the UI.
    pub recent: Option<Recent>,
}

impl History {
    pub fn add_sample(&mut self, cell: CellId, sample: Sample, at: Micros) {
        if let Some(recent) = &mut self.recent {
            recent.add_sample(cell, sample.metric, sample.value, at);
        }
        if let Some(timeline) = &mut self.timeline {
            let value = sample.value.min(MAX_TOTAL);
            let sample = Some(Sample { value, ..sample });
            timeline.push(Span {
                cell,
                time: at..at,
                sample,
            });
        }
    }

    /// Adds a span to the timeline, if that is kept, and returns its index there.
    pub fn add_span(&mut self, cell: CellId, time: Range<Micros>) -> Option<usize> {
        let timeline = self.timeline.as_mut()?;
        timeline.push(Span {
            cell,
            time,
            sample: None,
        });
        Some(timeline.len() - 1)
    }

    /// Moves the end of a span that [`History::add_span`] has returned.
    pub fn set_span_end(&mut self, span: Option<usize>, end: Micros) {
        if let (Some(timeline), Some(span)) = (&mut self.timeline, span) {
            timeline[span].time.end = end;
        }
    }

    /// Adds time that is over to the latest part of the run, if that is kept.
    pub fn add_recent_time(&mut self, cell: CellId, time: Range<Micros>) {
        if let Some(recent) = &mut self.recent {
            recent.add_time(cell, time);
        }
    }
}
