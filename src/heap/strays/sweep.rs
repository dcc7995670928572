//! Comparing the quarantine and the tails from outside, a little at a time, while the process runs.
//!
//! Whatever the agent has about a block is read before and after the block, and the block is passed
//! over if that has changed.

use crate::heap::check_tables::{
    BUSY, CELL_COUNT, CLASS_COUNT, Cell, Class, Damage, GROUP_COUNT, GROUPS, Group, HAS_TAIL,
    IS_HELD, LOW_BITS, TAIL_LENGTH, Tail, group_of,
};
use crate::heap::words::Words;
use crate::target::Process;
use std::mem::offset_of;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// So many cells, or groups, are looked at between two looks at the clock.
const STRIDE: usize = 16;
const PLACES_IN_GROUP: usize = 8;

pub struct Found {
    /// It is in a tail, and not in a freed block.
    pub is_tail: bool,
    pub damage: Damage,
}

pub struct Sweep {
    process: Arc<Process>,
    words: Words,
    /// The offsets of each cell and of its copy, and the size of that.
    cells: Vec<(usize, usize, usize)>,
    /// How many cells and how many groups have been looked at. Each goes round by itself, so that
    /// many tails do not keep the quarantine waiting.
    cells_done: usize,
    groups_done: usize,
}

impl Sweep {
    pub fn new(process: &Arc<Process>, words: Words) -> Sweep {
        let cells = (0..CLASS_COUNT).map(Class).flat_map(|class| {
            let places = (0..class.cells() as u64).map(move |turn| class.place(turn));
            places.map(move |(cell, copy)| (cell, copy, class.size()))
        });
        Sweep {
            process: Arc::clone(process),
            words,
            cells: cells.collect(),
            cells_done: 0,
            groups_done: 0,
        }
    }

    pub fn restart(&mut self) {
        (self.cells_done, self.groups_done) = (0, 0);
    }

    /// Returns what it has found, and whether everything has been looked at since the last restart.
    pub fn go_on(&mut self, time: Duration) -> (Vec<Found>, bool) {
        let mut found = Vec::new();
        let start = Instant::now();

        let end = self.cells_done + CELL_COUNT;
        while self.cells_done < end && start.elapsed() < time / 2 {
            let indexes = (self.cells_done..).take(STRIDE);
            found.extend(indexes.filter_map(|index| self.check_cell(index % CELL_COUNT)));
            self.cells_done += STRIDE;
        }

        let (start, end) = (Instant::now(), self.groups_done + GROUP_COUNT);
        while self.groups_done < end && start.elapsed() < time / 2 {
            for index in (self.groups_done..).take(STRIDE) {
                found.extend(self.check_group(GROUPS + index % GROUP_COUNT * size_of::<Group>()));
            }
            self.groups_done += STRIDE;
        }
        (
            found,
            self.cells_done >= CELL_COUNT && self.groups_done >= GROUP_COUNT,
        )
    }

    /// The damage of one block, whether it is in use or in the quarantine.
    pub fn look_at(&self, block: u64) -> Vec<Found> {
        let has_block = |&index: &usize| self.words.get(self.cells[index].0) == block;
        let cells = (0..CELL_COUNT).filter(has_block);

        let mut found = Vec::from_iter(cells.filter_map(|index| self.check_cell(index)));
        found.extend(self.check_group(group_of(block)));
        found
    }

    pub fn held_bytes(&self) -> u64 {
        let stays = (0..CELL_COUNT).filter_map(|index| self.stay(index));
        stays.map(|(_, stay)| u64::from(stay as u32)).sum()
    }

    /// The block in a cell and its [`Cell::stay`].
    fn stay(&self, index: usize) -> Option<(u64, u64)> {
        let (cell, ..) = self.cells[index];
        let block = self.words.get(cell + offset_of!(Cell, block));
        if block <= BUSY || block > LOW_BITS {
            return None;
        }

        let stay = self.words.get(cell + offset_of!(Cell, stay));
        let mut keys =
            (0..PLACES_IN_GROUP).map(|place| self.words.get(group_of(block) + 8 * place));
        keys.any(|key| key == block | IS_HELD)
            .then_some((block, stay))
    }

    fn check_cell(&self, index: usize) -> Option<Found> {
        let (_, copy, room) = self.cells[index];
        let (block, stay) = self.stay(index)?;

        let mut now = vec![0; (stay as u32 as usize).min(room)];
        let length = self.process.read(block, &mut now);
        let words = (copy..copy + length)
            .step_by(8)
            .map(|at| self.words.get(at));
        let before = Vec::from_iter(words.flat_map(u64::to_le_bytes));
        if now[..length] == before[..length] || self.stay(index) != Some((block, stay)) {
            return None;
        }

        let offsets = (0, length as u64);
        let damage = Damage::find(
            block,
            offsets,
            |at| now[at as usize],
            |at| before[at as usize],
        );
        Some(Found {
            is_tail: false,
            damage,
        })
    }

    fn check_group(&self, group: usize) -> impl Iterator<Item = Found> {
        (0..PLACES_IN_GROUP).filter_map(move |place| self.check_tail(group + 8 * place))
    }

    /// `key_at` is the offset of a key in a group.
    fn check_tail(&self, key_at: usize) -> Option<Found> {
        let entry = || {
            let key = Some(self.words.get(key_at)).filter(|key| key & BUSY == HAS_TAIL)?;
            let tail = Tail(self.words.get(key_at + offset_of!(Group, tails)));
            Some((Damage::block(key), tail))
        };
        let (block, tail) = entry()?;

        let mut now = [0; TAIL_LENGTH as usize];
        let length = self
            .process
            .read(block + tail.size(), &mut now[..tail.length() as usize]);
        let damage = Damage::find(
            block,
            (0, length as u64),
            |at| now[at as usize],
            |_| tail.byte(),
        );
        (damage.place != 0 && entry() == Some((block, tail))).then_some(Found {
            is_tail: true,
            damage,
        })
    }
}
