//! The last minute of a run, moment by moment, for the UI's timelines and its time window.

use super::{Id, Profile, State};
use std::collections::VecDeque;
use std::ops::Range;

pub const SPAN: u64 = 60_000_000;
/// Beyond this many entries, less than the whole minute is kept.
const MAX_ENTRIES: usize = 1_000_000;

/// What a thread's time is spent on, coarsely.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activity {
    Running,
    Runnable,
    Lock,
    Io,
    Idle,
}

#[derive(Clone)]
struct Entry {
    cell: u32,
    /// With a metric, a value at the time `end`. Without, so much time up to `end`.
    metric: Option<u8>,
    amount: u64,
    end: u64,
}

#[derive(Clone, Default)]
pub struct Recent {
    entries: VecDeque<Entry>,
    /// Nothing after this time has been dropped.
    complete_from: u64,
}

impl Recent {
    pub(super) fn add(&mut self, cell: usize, metric: Option<Id>, amount: u64, end: u64) {
        while let Some(old) = self
            .entries
            .front()
            .filter(|old| old.end + SPAN < end || self.entries.len() >= MAX_ENTRIES)
        {
            self.complete_from = self.complete_from.max(old.end);
            self.entries.pop_front();
        }
        self.entries.push_back(Entry {
            cell: cell as u32,
            metric: metric.map(|metric| metric as u8),
            amount,
            end,
        });
    }
}

impl Profile {
    /// Has the last minute kept from now on.
    pub fn with_recent(self) -> Profile {
        Profile {
            recent: Some(Recent::default()),
            ..self
        }
    }

    pub fn activity(&self, state: State) -> Activity {
        match self.object_of(state).map(|object| object.kind) {
            None if state == State::RUNNING => Activity::Running,
            None => Activity::Runnable,
            Some(kind) if kind.is_lock() => Activity::Lock,
            Some(kind) if kind.is_io() => Activity::Io,
            Some(_) => Activity::Idle,
        }
    }

    /// A copy of the profile as it is now, without the timeline.
    pub fn snapshot(&mut self) -> Profile {
        self.settle();
        let timeline = self.timeline.take();
        let copy = self.clone();
        self.timeline = timeline;
        copy
    }

    /// The last `length` microseconds, as far as they are known moment by moment.
    pub fn latest(&self, length: u64) -> Range<u64> {
        let (time, known) = (
            self.time(),
            self.recent
                .as_ref()
                .map_or(u64::MAX, |recent| recent.complete_from),
        );
        time.end
            .saturating_sub(length)
            .max(time.start)
            .max(known)
            .min(time.end)..time.end
    }

    /// The stretches of all threads within a [`Profile::latest`] time, each with its cell.
    pub fn stretches(&self, time: Range<u64>) -> impl Iterator<Item = (usize, Range<u64>)> {
        let over = self
            .recent
            .iter()
            .flat_map(|recent| &recent.entries)
            .filter(|entry| entry.metric.is_none());
        let over = over.map(|entry| (entry.cell as usize, entry.end - entry.amount..entry.end));
        let open = self
            .threads
            .iter()
            .filter_map(|thread| Some((thread.current?, thread.since..thread.accrued_to)));
        over.chain(open)
            .map(move |(cell, stretch)| {
                (
                    cell,
                    stretch.start.max(time.start)..stretch.end.min(time.end),
                )
            })
            .filter(|(_, stretch)| !stretch.is_empty())
    }

    /// A copy that has the values of the last `length` microseconds only. The heap's levels stay
    /// what they are now.
    pub fn narrowed(&self, length: u64) -> Profile {
        let (time, mut copy) = (self.latest(length), self.clone());
        let is_level = |metric: usize| {
            self.heap
                .as_ref()
                .is_some_and(|heap| heap.is_level(metric as Id))
        };
        copy.values
            .iter_mut()
            .enumerate()
            .filter(|&(metric, _)| !is_level(metric))
            .for_each(|(_, values)| values.clear());
        (copy.window, copy.total) = (time.clone(), 0);
        for (cell, stretch) in self.stretches(time.clone()) {
            copy.add(
                self.metrics_of(self.cells[cell].state),
                cell,
                stretch.end - stretch.start,
            );
        }
        for entry in self
            .recent
            .iter()
            .flat_map(|recent| &recent.entries)
            .filter(|entry| entry.end > time.start)
        {
            entry
                .metric
                .into_iter()
                .for_each(|metric| copy.add(&[metric.into()], entry.cell as usize, entry.amount));
        }
        copy
    }
}
