//! The long times that threads have spent in one place, and what it takes to tell which of those
//! were stalls. All of it is of the whole run, whatever the profile's window.

use super::{Cell, Invalid, MAX_TOTAL, Profile, check};
use crate::model::record::{State, Stay};
use crate::model::{CellId, Id, Micros, ObjectId, StackId};
use rustc_hash::FxHashMap;
use std::ops::Range;

/// A shorter time in one place is no pause.
pub const LEAST_PAUSE: Micros = 50_000;
/// How many of the longest pauses are kept for each place.
const KEPT_PAUSES: usize = 32;
/// How many of the heaviest charges of blame are kept for each lock, and the least that one weighs.
const KEPT_CHARGES: usize = 256;
const LEAST_CHARGE: Micros = 2000;

/// One episode of waiting, or one [`Stay`].
#[derive(Clone)]
pub struct Pause {
    pub time: Range<Micros>,
    pub stack: StackId,
    /// How many samples fell in a stay. It is 0 for an episode.
    pub samples: u32,
}

impl Pause {
    pub fn length(&self) -> Micros {
        self.time.end - self.time.start
    }
}

/// The pauses of one thread in one place.
#[derive(Clone, Default)]
pub struct PlacePauses {
    pub count: u64,
    total: Micros,
    /// The longest comes first.
    pub longest: Vec<Pause>,
}

impl PlacePauses {
    pub fn add(&mut self, pause: Pause) {
        self.count += 1;
        self.total = (self.total + pause.length()).min(MAX_TOTAL);

        let is_longer = |kept: &Pause| kept.length() >= pause.length();
        let index = self.longest.partition_point(is_longer);
        self.longest.insert(index, pause);
        self.longest.truncate(KEPT_PAUSES);
    }

    /// The time in the pauses of at least this length. Those that are not kept are taken to be all
    /// of one length.
    pub fn time_in_those_from(&self, least: Micros) -> Micros {
        let lengths = || self.longest.iter().map(Pause::length);
        let others = self.count - self.longest.len() as u64;
        let time_of_others = self.total.saturating_sub(lengths().sum());

        if others > 0 && time_of_others / others >= least {
            return self.total;
        }
        lengths().filter(|&length| length >= least).sum()
    }
}

/// Time for which threads waited for a lock while its holder was in this cell.
#[derive(Clone, Copy)]
pub struct Charge {
    /// When it was recorded, which is a moment after that time.
    pub at: Micros,
    pub cell: Cell,
    pub length: Micros,
}

#[derive(Clone, Default)]
pub(super) struct Pauses {
    /// The stack of a stay's place is its call, and its state is "running".
    by_place: FxHashMap<Cell, PlacePauses>,
    /// The heaviest come first.
    charges: FxHashMap<ObjectId, Vec<Charge>>,
    /// For each cell, its time that is over.
    times: Vec<Micros>,
}

impl Pauses {
    pub fn add_time(&mut self, cell: CellId, length: Micros) {
        if self.times.len() <= cell.index() {
            self.times.resize(cell.index() + 1, 0);
        }
        let time = &mut self.times[cell.index()];
        *time = (*time + length).min(MAX_TOTAL);
    }

    pub fn add_episode(&mut self, id: CellId, cell: Cell, time: Range<Micros>) {
        self.add_time(id, time.end - time.start);
        if let Some(pause) = pause_of_episode(cell, time) {
            self.by_place.entry(cell).or_default().add(pause);
        }
    }

    pub fn add_charge(&mut self, charge: Charge) {
        if let Some(lock) = charge.cell.state.object()
            && charge.length >= LEAST_CHARGE
        {
            let kept = self.charges.entry(lock).or_default();
            let index = kept.partition_point(|kept| kept.length > charge.length);
            kept.insert(index, charge);
            kept.truncate(KEPT_CHARGES);
        }
    }
}

fn pause_of_episode(cell: Cell, time: Range<Micros>) -> Option<Pause> {
    let pause = Pause {
        time,
        stack: cell.stack,
        samples: 0,
    };
    (cell.state.object().is_some() && pause.length() >= LEAST_PAUSE).then_some(pause)
}

impl Profile {
    pub(super) fn add_stay(&mut self, stay: Stay) -> Result<(), Invalid> {
        let stacks = &self.code.stacks;
        check(self.threads.has(stay.thread) && stacks.has(stay.call) && stacks.has(stay.stack))?;
        let end = self.clock.before(stay.ago)?;

        let place = Cell {
            thread: stay.thread,
            stack: stay.call,
            state: State::RUNNING,
        };
        self.pauses.by_place.entry(place).or_default().add(Pause {
            time: end.checked_sub(stay.length).ok_or(Invalid)?..end,
            stack: stay.stack,
            samples: stay.samples,
        });
        Ok(())
    }

    /// The moment up to which the whole run is known.
    pub fn end_of_run(&self) -> Micros {
        self.clock.now
    }

    /// The pauses in each place, those that still go on included.
    pub fn pauses(&self) -> FxHashMap<Cell, PlacePauses> {
        let mut by_place = self.pauses.by_place.clone();
        for thread in self.threads.iter() {
            if let Some(cell) = thread.current.map(|cell| self.cells[cell])
                && let Some(pause) = pause_of_episode(cell, thread.since..self.clock.now)
            {
                by_place.entry(cell).or_default().add(pause);
            }
        }
        by_place
    }

    pub fn heaviest_charges(&self, lock: ObjectId) -> &[Charge] {
        self.pauses.charges.get(&lock).map_or(&[], Vec::as_slice)
    }

    /// The time that has gone to a cell in the whole run.
    pub fn time_in_run(&self, cell: CellId) -> Micros {
        let thread = &self.threads[self.cells[cell].thread];
        let over = self.pauses.times.get(cell.index()).copied().unwrap_or(0);
        if thread.current == Some(cell) {
            over + (self.clock.now - thread.since)
        } else {
            over
        }
    }
}
