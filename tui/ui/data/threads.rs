//! The row of each thread, with its timeline.

use rstack_tools::analysis::activity::Activity;
use rstack_tools::analysis::findings::Diagnosis;
use rstack_tools::analysis::threads::{self, ThreadTotals};
use rstack_tools::model::{CellId, Micros, Table, ThreadId};
use rstack_tools::profile::{Cell, Profile};
use std::ops::Range;

/// How many slots of equal length a timeline has.
const TIMELINE_SLOTS: u64 = 120;

/// What a thread did in a part of the time.
#[derive(Clone, Copy, Default)]
pub struct Slot {
    /// The microseconds that went to each [`Activity`].
    pub times: [u32; Activity::COUNT],
    /// Any part of it lies in a stall, however small.
    pub has_stall: bool,
}

/// A thread, as the Threads view lists it.
pub struct ThreadRow {
    pub id: ThreadId,
    pub totals: ThreadTotals,
    /// The stack and the state in which the thread was last seen.
    pub place: Option<Cell>,
    /// It is empty for a thread that was not seen in that time.
    pub timeline: Vec<Slot>,
}

impl ThreadRow {
    /// The slots that a stretch within `whole` reaches into, each with the length of its part.
    fn slots_of(
        &mut self,
        stretch: Range<Micros>,
        whole: &Range<Micros>,
    ) -> impl Iterator<Item = (&mut Slot, Micros)> {
        self.timeline
            .resize(TIMELINE_SLOTS as usize, Slot::default());
        let slot_length = (whole.end - whole.start).div_ceil(TIMELINE_SLOTS).max(1);
        let start = stretch.start.max(whole.start) - whole.start;
        let end = stretch.end.min(whole.end) - whole.start;

        let numbers = start / slot_length..end.div_ceil(slot_length);
        let slots = self.timeline.iter_mut().skip(numbers.start as usize);
        slots.zip(numbers).map(move |(slot, number)| {
            let overlap = end.min((number + 1) * slot_length) - start.max(number * slot_length);
            (slot, overlap)
        })
    }
}

/// A row for each of the profile's threads, with the totals of `cells` and a timeline of `recent`.
pub fn rows(
    profile: &Profile,
    cells: &[CellId],
    diagnosis: &Diagnosis,
    recent: &Range<Micros>,
) -> Vec<ThreadRow> {
    let totals = threads::totals(profile, cells);
    let mut rows: Table<ThreadId, ThreadRow> = Table::default();
    for ((id, thread), totals) in profile.threads.entries().zip(totals) {
        rows.push(ThreadRow {
            id,
            totals,
            place: thread.last.map(|cell| profile.cells[cell]),
            timeline: Vec::new(),
        });
    }

    for (cell, stretch) in profile.stretches(recent.clone()) {
        let cell = profile.cells[cell];
        let activity = diagnosis.activities.of(profile, cell);
        for (slot, overlap) in rows[cell.thread].slots_of(stretch, recent) {
            let time = &mut slot.times[activity as usize];
            *time = time.saturating_add(overlap.try_into().unwrap_or(u32::MAX));
        }
    }

    for stall in diagnosis
        .stalls
        .iter()
        .filter(|stall| stall.overlaps(recent))
    {
        for (slot, _) in rows[stall.cell.thread].slots_of(stall.time.clone(), recent) {
            slot.has_stall = true;
        }
    }
    rows.into_iter().collect()
}
