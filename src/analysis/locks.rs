//! The locks of a profile, ranked by the time that threads waited for them.

use super::sums::ranked;
use crate::model::lock::{Counts, Edge};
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
    /// What `--lock-check` has counted, in all threads.
    pub counts: Option<Counts>,
}

/// The locks that were waited for in these cells, the longest wait first. Those that were only counted
/// follow, the longest held first.
pub fn locks(profile: &Profile, cells: &[CellId]) -> Vec<Lock> {
    let mut by_lock: BTreeMap<ObjectId, Vec<CellId>> = BTreeMap::new();
    for &cell in cells {
        if let Some(object) = profile.waits.awaited_in(profile.cells[cell].state)
            && profile.waits.objects[object].kind.is_lock()
        {
            by_lock.entry(object).or_default().push(cell);
        }
    }

    let counted = profile.lock_check.as_ref().map(|check| &check.counts);
    for &object in counted.iter().flat_map(|it| it.keys()) {
        by_lock.entry(object).or_default();
    }

    let mut locks = Vec::new();
    for (object, cells) in by_lock {
        let wait_us = profile.sum(LOCK_WAIT, &cells);
        let counts = counted.and_then(|it| it.get(&object)).copied();
        if wait_us == 0 && counts.is_none() {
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
            mean_waiters: wait_us as f64 / profile.duration().max(1) as f64,
            peak_waiters: profile
                .waits
                .peak_waiters(object)
                .max(u32::from(wait_us > 0)),
            waiters: by_stack(profile, &cells, LOCK_WAIT),
            holders: by_stack(profile, &cells, LOCK_BLAME),
            counts,
        });
    }
    locks.sort_by_key(|lock| {
        Reverse((
            lock.wait_us,
            lock.counts.map(|it| (it.held, it.acquisitions)),
        ))
    });
    locks
}

/// The name of a lock, or else its address.
pub fn name(profile: &Profile, lock: ObjectId) -> String {
    let object = &profile.waits.objects[lock];
    let name = object.name.clone().or_else(|| object.identity());
    name.unwrap_or_else(|| object.title())
}

/// "accounts and log are taken in both orders". It is not yet safe to print.
pub fn describe_cycle(profile: &Profile, cycle: &[Edge]) -> String {
    let names = Vec::from_iter(cycle.iter().map(|edge| name(profile, edge.held)));
    match &names[..] {
        [one, other] => format!("{one} and {other} are taken in both orders"),
        _ => format!("{} are taken in a cycle", crate::text::some_of(names, 4)),
    }
}

/// `LWP 4312 "worker" takes log while it holds accounts`. It is not yet safe to print.
pub fn describe_edge(profile: &Profile, edge: &Edge) -> String {
    let row = &profile.threads[edge.site.thread];
    let thread = match edge.tid {
        0 => "a thread that has exited".into(),
        tid if tid == row.tid => row.title(),
        tid => format!("LWP {tid}"),
    };
    let (taken, held) = (name(profile, edge.taken), name(profile, edge.held));
    format!("{thread} takes {taken} while it holds {held}")
}

fn by_stack(profile: &Profile, cells: &[CellId], metric: MetricId) -> Vec<(StackId, u64)> {
    ranked(
        cells
            .iter()
            .map(|&cell| (profile.cells[cell].stack, profile.value(metric, cell))),
    )
}
