//! The locks of a profile, ranked by the time that threads waited for them.

use super::sums::ranked;
use crate::model::metric::{LOCK_BLAME, LOCK_WAIT};
use crate::model::{CellId, MetricId, Micros, ObjectId, StackId};
use crate::profile::Profile;
use std::cmp::Reverse;
use std::collections::BTreeMap;

pub struct Lock {
    pub object: ObjectId,
    pub wait_us: Micros,
    /// The part of that in which threads were not blocked, but kept trying.
    pub spin_us: Micros,
    pub mean_waiters: f64,
    pub peak_waiters: u32,
    /// Stacks with the time waited in each, the longest first.
    pub waiters: Vec<(StackId, Micros)>,
    /// Stacks with the time that others waited while the holder was in each, the longest first.
    pub holders: Vec<(StackId, Micros)>,
}

/// The locks that were waited for in these cells, the longest wait first.
pub fn locks(profile: &Profile, cells: &[CellId]) -> Vec<Lock> {
    let mut by_lock: BTreeMap<ObjectId, Vec<CellId>> = BTreeMap::new();
    for &cell in cells {
        if let Some(object) = profile.waits.awaited_in(profile.cells[cell].state)
            && profile.waits.objects[object].kind.is_lock()
        {
            by_lock.entry(object).or_default().push(cell);
        }
    }

    let mut locks = Vec::new();
    for (object, cells) in by_lock {
        let wait_us = profile.sum(LOCK_WAIT, &cells);
        if wait_us == 0 {
            continue;
        }

        let is_spinning = |cell: &&CellId| {
            let object = profile.waits.object_of(profile.cells[**cell].state);
            object.is_some_and(|object| object.kind.is_spinning())
        };
        let spinning = cells.iter().filter(is_spinning);
        locks.push(Lock {
            object,
            wait_us,
            spin_us: spinning.map(|&cell| profile.value(LOCK_WAIT, cell)).sum(),
            mean_waiters: wait_us as f64 / 1e6 / profile.seconds(),
            peak_waiters: profile.waits.peak_waiters(object).max(1),
            waiters: by_stack(profile, &cells, LOCK_WAIT),
            holders: by_stack(profile, &cells, LOCK_BLAME),
        });
    }
    locks.sort_by_key(|lock| Reverse(lock.wait_us));
    locks
}

fn by_stack(profile: &Profile, cells: &[CellId], metric: MetricId) -> Vec<(StackId, u64)> {
    ranked(
        cells
            .iter()
            .map(|&cell| (profile.cells[cell].stack, profile.value(metric, cell))),
    )
}
