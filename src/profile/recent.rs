//! The latest part of a run, moment by moment, for the UI's timelines and its time window.

use super::shared::SharedQueue;
use super::{MAX_TOTAL, Profile, Sample, Span};
use crate::model::{CellId, MetricId, Micros};
use std::ops::Range;

/// Beyond this many additions, the oldest are dropped.
const MAX_ADDITIONS: usize = 1_000_000;

/// Something that was added to a cell.
#[derive(Clone)]
struct Addition {
    cell: CellId,
    /// With a metric, `amount` is a sample at the time `end`. Without one, it is the length of a
    /// stretch that lasted until `end`. Every metric's id fits in a byte, which saves a quarter of
    /// the room.
    metric: Option<u8>,
    amount: u64,
    end: Micros,
}

#[derive(Clone, Default)]
pub(super) struct Recent {
    additions: SharedQueue<Addition>,
    /// Nothing after this time has been dropped.
    complete_from: Micros,
}

impl Recent {
    pub fn add_time(&mut self, cell: CellId, time: Range<Micros>) {
        self.add(Addition {
            cell,
            metric: None,
            amount: time.end - time.start,
            end: time.end,
        });
    }

    pub fn add_sample(&mut self, cell: CellId, metric: MetricId, value: u64, at: Micros) {
        self.add(Addition {
            cell,
            metric: Some(metric.0 as u8),
            amount: value,
            end: at,
        });
    }

    fn add(&mut self, addition: Addition) {
        if self.additions.len() >= MAX_ADDITIONS
            && let Some(oldest) = self.additions.front()
        {
            self.complete_from = self.complete_from.max(oldest.end);
            self.additions.drop_front();
        }
        self.additions.push_back(addition);
    }
}

impl Profile {
    /// The last `length` of the profile's time, as far as it is known moment by moment.
    pub fn latest(&self, length: Micros) -> Range<Micros> {
        let time = self.time();
        let known_from = match &self.history.recent {
            Some(recent) => recent.complete_from,
            None => time.end,
        };

        let start = time.end.saturating_sub(length).max(time.start);
        start.max(known_from).min(time.end)..time.end
    }

    /// The stretches of all threads within a time from [`Profile::latest`], each with its cell.
    pub fn stretches(&self, time: Range<Micros>) -> impl Iterator<Item = (CellId, Range<Micros>)> {
        let finished = self
            .recent_additions()
            .filter(|addition| addition.metric.is_none())
            .map(|addition| (addition.cell, addition.end - addition.amount..addition.end));
        let open = self
            .threads
            .iter()
            .filter_map(|thread| Some((thread.current?, thread.since..thread.accrued_to)));

        finished.chain(open).filter_map(move |(cell, stretch)| {
            let clipped = stretch.start.max(time.start)..stretch.end.min(time.end);
            (!clipped.is_empty()).then_some((cell, clipped))
        })
    }

    /// A copy, for reading only, that has the values of a time within [`Profile::latest`]. Metrics
    /// that are levels stay what they are now.
    pub fn narrowed(&self, time: Range<Micros>) -> Profile {
        let mut copy = self.clone();
        copy.clock.window = time.clone();
        copy.values
            .clear_unless(|metric| self.metrics[metric].is_level());

        for (cell, stretch) in self.stretches(time.clone()) {
            copy.add_time(cell, stretch.end - stretch.start);
        }
        for (cell, sample, _) in self.recent_samples(time) {
            copy.values.add(&[sample.metric], cell, sample.value);
        }
        copy
    }

    pub(super) fn recent_spans(&self) -> Vec<Span> {
        let span = |cell, time, sample| Span { cell, time, sample };
        let stretches = self.stretches(self.time());
        let samples = self.recent_samples(self.time());

        let stretches = stretches.map(|(cell, time)| span(cell, time, None));
        let samples = samples.map(|(cell, sample, at)| span(cell, at..at, Some(sample)));
        stretches.chain(samples).collect()
    }

    /// The samples within a time, each with its cell and its moment.
    fn recent_samples(
        &self,
        time: Range<Micros>,
    ) -> impl Iterator<Item = (CellId, Sample, Micros)> {
        self.recent_additions().filter_map(move |addition| {
            let sample = Sample {
                metric: MetricId(addition.metric?.into()),
                value: addition.amount.min(MAX_TOTAL),
            };
            let is_within = time.start < addition.end && addition.end <= time.end;
            is_within.then_some((addition.cell, sample, addition.end))
        })
    }

    fn recent_additions(&self) -> impl Iterator<Item = &Addition> {
        self.history
            .recent
            .iter()
            .flat_map(|recent| recent.additions.iter())
    }
}
