//! The last minute of a run, moment by moment, for the UI's timelines and its time window.

use super::Profile;
use super::shared::SharedQueue;
use crate::model::{CellId, MICROS_PER_SECOND, MetricId, Micros};
use std::ops::Range;

pub const RECENT_SPAN: Micros = 60 * MICROS_PER_SECOND;
/// Beyond this many additions, less than the whole minute is kept.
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
        while let Some(oldest) = self.additions.front() {
            let is_expired = oldest.end + RECENT_SPAN < addition.end;
            if !is_expired && self.additions.len() < MAX_ADDITIONS {
                break;
            }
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

    /// A copy, for reading only, that has the values of the last `length` of time. Metrics that are
    /// levels stay what they are now.
    pub fn narrowed(&self, length: Micros) -> Profile {
        let time = self.latest(length);
        let mut copy = self.clone();
        copy.clock.window = time.clone();
        copy.values
            .clear_unless(|metric| self.metrics[metric].is_level());

        for (cell, stretch) in self.stretches(time.clone()) {
            copy.add_time(cell, stretch.end - stretch.start);
        }
        for addition in self.recent_additions() {
            if let Some(metric) = addition.metric
                && addition.end > time.start
            {
                let metric = MetricId(metric.into());
                copy.values.add(&[metric], addition.cell, addition.amount);
            }
        }
        copy
    }

    fn recent_additions(&self) -> impl Iterator<Item = &Addition> {
        self.history
            .recent
            .iter()
            .flat_map(|recent| recent.additions.iter())
    }
}
