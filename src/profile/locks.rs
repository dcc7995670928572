//! The locks of a profile, ranked by the time that threads waited for them.

use super::select::ranked;
use super::{Id, LOCK_BLAME, LOCK_WAIT, Profile};
use std::collections::BTreeMap;

pub struct Lock {
    pub object: Id,
    pub wait_us: u64,
    pub mean_waiters: f64,
    pub peak_waiters: u32,
    /// Stacks with the time waited in each, the longest first.
    pub waiters: Vec<(Id, u64)>,
    /// Stacks with the time that others waited while the holder was in each.
    pub holders: Vec<(Id, u64)>,
}

pub fn locks(profile: &Profile, cells: &[usize]) -> Vec<Lock> {
    let mut by_lock: BTreeMap<Id, Vec<usize>> = BTreeMap::new();
    for &cell in cells {
        if let Some(object) = profile.cells[cell]
            .state
            .object()
            .filter(|&id| profile.objects[id as usize].kind.is_lock())
        {
            by_lock.entry(object).or_default().push(cell);
        }
    }
    let lock = |(object, cells): (Id, Vec<usize>)| {
        let stacks = |metric| {
            ranked(
                cells
                    .iter()
                    .map(|&cell| (profile.cells[cell].stack, profile.value(metric, cell))),
            )
        };
        let wait_us = profile.sum(LOCK_WAIT, &cells);
        (wait_us > 0).then(|| Lock {
            object,
            wait_us,
            mean_waiters: wait_us as f64 / 1e6 / profile.seconds(),
            peak_waiters: profile.waiters[object as usize].peak.max(1),
            waiters: stacks(LOCK_WAIT),
            holders: stacks(LOCK_BLAME),
        })
    };
    let mut locks: Vec<Lock> = by_lock.into_iter().filter_map(lock).collect();
    locks.sort_by_key(|lock| std::cmp::Reverse(lock.wait_us));
    locks
}
