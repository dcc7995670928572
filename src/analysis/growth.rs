//! Where memory grows: allocation sites, ranked so that a steady leak stands out from churn, and
//! the trends of levels such as the resident memory.

use crate::model::metric::HeapMetric;
use crate::model::{CellId, Micros, StackId, Table};
use crate::profile::heap::{Heap, Snapshot};
use crate::profile::{Point, Profile, Series};
use rustc_hash::FxHashMap;

/// A history with fewer points than this shows no trend.
const MIN_HISTORY: usize = 8;

/// An amount of heap blocks.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Blocks {
    pub bytes: u64,
    pub objects: u64,
}

/// All threads' allocations with one stack.
#[derive(Clone, Default)]
pub struct Site {
    pub stack: StackId,
    pub live: Blocks,
    pub allocated: Blocks,
    /// The bytes of its anonymous mappings.
    pub mapped: u64,
    pub leaked: u64,
    /// Of its live bytes.
    pub history: History,
    pub trend: Trend,
    pub mapped_trend: Trend,
}

impl Site {
    /// The growth of its blocks and its mappings together, in bytes a second.
    pub fn growth(&self) -> f64 {
        self.trend.rate + self.mapped_trend.rate
    }

    pub fn grows_steadily(&self) -> bool {
        self.trend.is_steady || self.mapped_trend.is_steady
    }
}

/// A level at each of the heap's snapshots, and now. Most sites stand still, so only changes are kept.
#[derive(Clone, Default)]
pub struct History {
    /// The number of a moment, and the level from then on.
    changes: Vec<(usize, u64)>,
    moments: usize,
}

impl History {
    fn push(&mut self, level: u64) {
        if level != self.changes.last().map_or(0, |&(_, last)| last) {
            // The first of a vector's usual steps would make room for four.
            self.changes.reserve_exact(self.changes.is_empty().into());
            self.changes.push((self.moments, level));
        }
        self.moments += 1;
    }

    /// Empty if the level has always been 0.
    pub fn levels(&self) -> Vec<u64> {
        let mut levels = Vec::new();
        let mut latest = 0;
        for &(moment, level) in &self.changes {
            levels.resize(moment, latest);
            latest = level;
        }
        if !self.changes.is_empty() {
            levels.resize(self.moments, latest);
        }
        levels
    }
}

/// How the floor of a history has risen. What churn adds on top does not count.
#[derive(Clone, Copy, Default)]
pub struct Trend {
    /// In bytes a second.
    pub rate: f64,
    /// The floor has risen in every part of the time.
    pub is_steady: bool,
}

impl Trend {
    /// Compares the lowest values of the last three quarters. In the first, even churn grows, from
    /// nothing.
    fn of(history: &[u64], times: &[Micros]) -> Trend {
        if history.len() < MIN_HISTORY {
            return Trend::default();
        }

        let start = |quarter: usize| quarter * history.len() / 4;
        let floor = |quarter| {
            let values = &history[start(quarter)..start(quarter + 1)];
            values.iter().copied().min().unwrap_or(0)
        };
        let [second, third, last] = [1, 2, 3].map(floor);

        let seconds = (times[start(3)] - times[start(1)]) as f64 / 1e6;
        let rate = if seconds > 0.0 {
            (last as f64 - second as f64) / seconds
        } else {
            0.0
        };
        let is_steady = rate > 0.0 && second < third && third < last && last - second > last / 4;
        Trend { rate, is_steady }
    }
}

/// The index of each cell's site, for the cells that have one.
type SiteOfCell = Table<CellId, Option<usize>>;

/// The sites of these cells: the fastest growing first, and then the largest.
pub fn sites(profile: &Profile, cells: &[CellId]) -> Vec<Site> {
    let Some(heap) = &profile.heap else {
        return Vec::new();
    };

    let (mut sites, site_of_cell) = sum_by_stack(profile, cells);
    add_histories(&mut sites, &site_of_cell, heap);

    let size = |site: &Site| (site.live, site.mapped, site.allocated);
    sites.sort_by(|first, second| {
        let by_growth = second.growth().total_cmp(&first.growth());
        by_growth.then(size(second).cmp(&size(first)))
    });
    sites
}

fn sum_by_stack(profile: &Profile, cells: &[CellId]) -> (Vec<Site>, SiteOfCell) {
    let column = |which| {
        let metric = profile.metrics.of_heap(which);
        move |cell| metric.map_or(0, |metric| profile.value(metric, cell))
    };
    let inuse_space = column(HeapMetric::InuseSpace);
    let inuse_objects = column(HeapMetric::InuseObjects);
    let alloc_space = column(HeapMetric::AllocSpace);
    let alloc_objects = column(HeapMetric::AllocObjects);
    let mmap_space = column(HeapMetric::MmapSpace);
    let leaked_space = column(HeapMetric::LeakedSpace);

    let mut sites: Vec<Site> = Vec::new();
    let mut site_of_stack: FxHashMap<StackId, usize> = FxHashMap::default();
    let mut site_of_cell: SiteOfCell = profile.cells.ids().map(|_| None).collect();
    for &cell in cells {
        if alloc_objects(cell) + mmap_space(cell) + leaked_space(cell) == 0 {
            continue;
        }

        let stack = profile.cells[cell].stack;
        let index = *site_of_stack.entry(stack).or_insert_with(|| {
            sites.push(Site {
                stack,
                ..Site::default()
            });
            sites.len() - 1
        });
        site_of_cell[cell] = Some(index);

        let site = &mut sites[index];
        site.live.bytes += inuse_space(cell);
        site.live.objects += inuse_objects(cell);
        site.allocated.bytes += alloc_space(cell);
        site.allocated.objects += alloc_objects(cell);
        site.mapped += mmap_space(cell);
        site.leaked += leaked_space(cell);
    }
    (sites, site_of_cell)
}

fn add_histories(sites: &mut [Site], site_of_cell: &SiteOfCell, heap: &Heap) {
    let now = heap.now();
    let snapshots: Vec<_> = heap.snapshots.iter().chain([&now]).collect();
    let histories = |cells_of: fn(&Snapshot) -> &[(CellId, u64)]| {
        let mut histories = vec![History::default(); sites.len()];
        let mut levels = vec![0; sites.len()];
        for snapshot in &snapshots {
            for &(cell, bytes) in cells_of(snapshot) {
                if let Some(index) = site_of_cell[cell] {
                    levels[index] += bytes;
                }
            }
            for (history, level) in histories.iter_mut().zip(&mut levels) {
                history.push(std::mem::take(level));
            }
        }
        histories
    };
    let (of_blocks, of_mappings) = (histories(|it| &it.cells), histories(|it| &it.mapped));

    let times: Vec<Micros> = snapshots.iter().map(|snapshot| snapshot.at).collect();
    for ((site, blocks), mappings) in sites.iter_mut().zip(of_blocks).zip(of_mappings) {
        site.trend = Trend::of(&blocks.levels(), &times);
        site.mapped_trend = Trend::of(&mappings.levels(), &times);
        site.history = blocks;
    }
}

/// How a level has risen in the last four fifths of the run.
#[derive(Clone, Copy)]
pub struct Rise {
    pub since: Micros,
    pub length: Micros,
    pub amount: u64,
}

impl Rise {
    /// `None` unless the level has risen in each of those fifths.
    pub fn of(series: &Series) -> Option<Rise> {
        let points = &series.points;
        if points.len() < 5 {
            return None;
        }

        let ends: [Point; 5] = [1, 2, 3, 4, 5].map(|fifth| points[points.len() * fifth / 5 - 1]);
        let [first, .., last] = ends;
        let has_risen = ends.is_sorted_by(|earlier, later| earlier.value < later.value);
        (has_risen && first.at < last.at).then(|| Rise {
            since: first.at,
            length: last.at - first.at,
            amount: last.value - first.value,
        })
    }

    pub fn per_second(self) -> f64 {
        self.amount as f64 * 1e6 / self.length as f64
    }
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
        let leak = Trend::of(&leak, &times);
        assert_eq!((leak.rate, leak.is_steady), (100.0, true));
        let churn = Trend::of(&churn, &times);
        assert_eq!((churn.rate, churn.is_steady), (0.0, false));
    }
}
