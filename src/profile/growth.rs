//! Allocation sites, ranked so that a steady leak stands out from churn.

use super::heap::{
    ALLOC_OBJECTS, ALLOC_SPACE, INUSE_OBJECTS, INUSE_SPACE, LEAKED_SPACE, MMAP_SPACE,
};
use super::{Id, Profile};
use rustc_hash::FxHashMap;

/// All threads' allocations with one stack.
#[derive(Clone, Default)]
pub struct Site {
    pub stack: Id,
    /// Bytes and objects.
    pub live: [u64; 2],
    pub allocated: [u64; 2],
    pub mapped: u64,
    pub leaked: u64,
    /// The live bytes at each of the heap's snapshots, and now. Empty if there never were any.
    pub history: Vec<u64>,
    /// Bytes a second by which the floor of the history has risen. What churn adds on top does not
    /// count.
    pub growth: f64,
    /// The floor has risen in every part of the time.
    pub is_steady: bool,
}

/// The fastest growing first, and then the largest.
pub fn sites(profile: &Profile, cells: &[usize]) -> Vec<Site> {
    let Some(heap) = &profile.heap else {
        return Vec::new();
    };
    let mut sites: Vec<Site> = Vec::new();
    let mut by_stack: FxHashMap<Id, usize> = FxHashMap::default();
    let mut by_cell = vec![None; profile.cells.len()];
    for &cell in cells {
        let value = |which| {
            profile
                .heap_metric(which)
                .map_or(0, |metric| profile.value(metric, cell))
        };
        if value(ALLOC_OBJECTS) + value(MMAP_SPACE) + value(LEAKED_SPACE) == 0 {
            continue;
        }
        let stack = profile.cells[cell].stack;
        let index = *by_stack.entry(stack).or_insert_with(|| {
            sites.push(Site {
                stack,
                ..Site::default()
            });
            sites.len() - 1
        });
        by_cell[cell] = Some(index);
        let Site {
            live: [bytes, objects],
            allocated: [all_bytes, all_objects],
            mapped,
            leaked,
            ..
        } = &mut sites[index];
        let sums = [bytes, objects, all_bytes, all_objects, mapped, leaked];
        let metrics = [
            INUSE_SPACE,
            INUSE_OBJECTS,
            ALLOC_SPACE,
            ALLOC_OBJECTS,
            MMAP_SPACE,
            LEAKED_SPACE,
        ];
        sums.into_iter()
            .zip(metrics)
            .for_each(|(sum, which)| *sum += value(which));
    }
    let now = heap.now();
    let snapshots: Vec<_> = heap.snapshots.iter().chain([&now]).collect();
    for (moment, snapshot) in snapshots.iter().enumerate() {
        for (index, bytes) in snapshot
            .cells
            .iter()
            .filter_map(|&(cell, bytes)| Some((by_cell[cell]?, bytes)))
        {
            sites[index].history.resize(snapshots.len(), 0);
            sites[index].history[moment] += bytes;
        }
    }
    let times: Vec<u64> = snapshots.iter().map(|snapshot| snapshot.at).collect();
    for site in sites.iter_mut().filter(|site| !site.history.is_empty()) {
        (site.growth, site.is_steady) = growth(&site.history, &times);
    }
    sites.sort_by(|a, b| {
        b.growth
            .total_cmp(&a.growth)
            .then((b.live, b.mapped, b.allocated).cmp(&(a.live, a.mapped, a.allocated)))
    });
    sites
}

/// Compares the lowest values of the last three quarters. In the first, even churn grows, from
/// nothing.
fn growth(history: &[u64], times: &[u64]) -> (f64, bool) {
    let start = |quarter: usize| quarter * history.len() / 4;
    let floor = |quarter| {
        history[start(quarter)..start(quarter + 1)]
            .iter()
            .copied()
            .min()
            .unwrap_or(0)
    };
    let [second, third, last] = [1, 2, 3].map(floor);
    let seconds = (times[start(3)] - times[start(1)]) as f64 / 1e6;
    let rate = if history.len() >= 8 && seconds > 0.0 {
        (last as f64 - second as f64) / seconds
    } else {
        0.0
    };
    (
        rate,
        rate > 0.0 && second < third && third < last && last - second > last / 4,
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_small_leak_grows_and_large_churn_does_not() {
        let times: Vec<u64> = (0..40).map(|second| second * 1_000_000).collect();
        let leak: Vec<u64> = (0..40).map(|second| 100 * second).collect();
        let churn: Vec<u64> = (0..40)
            .map(|second| second.min(2) * 1_000_000 + second % 5 * 500_000)
            .collect();
        assert_eq!(growth(&leak, &times), (100.0, true));
        assert_eq!(growth(&churn, &times), (0.0, false));
    }
}
