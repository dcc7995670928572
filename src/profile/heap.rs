//! The heap in a profile: its metrics, its history, its leaks and its misuse.
//!
//! `alloc-*` add up like any metric. `inuse-*` and `mmap-space` are levels: what was allocated
//! within the profile's time, less what was freed in it, for each cell and never below zero.

use super::{Cell, Code, Invalid, Profile, Sample, check};
use crate::model::heap::{Amounts, Leak, ThreadStack};
use crate::model::metric::HeapMetric;
use crate::model::misuse::{Change, Misuse, StrayChecks};
use crate::model::record::State;
use crate::model::{CellId, Micros};
use crate::text;
use rustc_hash::FxHashMap;
use std::sync::Arc;

/// When there are this many snapshots, every other one is dropped, and they are taken half as
/// often.
const MAX_SNAPSHOTS: usize = 96;
/// No level may pass this, so that sums of them cannot overflow.
const MAX_LEVEL: i64 = 1 << 48;
/// A misuse is looked for among so many of the latest when its writer has been caught.
const MAX_SUPERSEDED_AGE: usize = 10_000;

/// The heap at one moment. It is cheap to clone.
#[derive(Clone, Default)]
pub struct Snapshot {
    pub at: Micros,
    /// The live bytes of each cell that has any.
    pub cells: Arc<[(CellId, u64)]>,
    /// The same for the bytes of anonymous mappings.
    pub mapped: Arc<[(CellId, u64)]>,
}

/// What is live in one cell. A level is negative if blocks from before the profile's time were
/// freed in it.
#[derive(Clone, Copy, Default)]
struct Levels {
    bytes: i64,
    objects: i64,
    mapped: i64,
}

impl Levels {
    fn add(&mut self, change: &Amounts) {
        let sum = |level: i64, change| level.saturating_add(change).clamp(-MAX_LEVEL, MAX_LEVEL);
        let [bytes, objects] = change.live;
        self.bytes = sum(self.bytes, bytes);
        self.objects = sum(self.objects, objects);
        self.mapped = sum(self.mapped, change.mapped);
    }

    /// The change that brings all the levels to zero.
    fn undo(self) -> Amounts {
        Amounts {
            allocated: [0, 0],
            live: [-self.bytes, -self.objects],
            mapped: -self.mapped,
        }
    }
}

fn at_least_zero(level: i64) -> u64 {
    level.max(0) as u64
}

#[derive(Clone, Default)]
pub struct Heap {
    /// The mean number of bytes between samples, or 1 if every allocation is tracked.
    pub interval: u64,
    /// Nothing was allocated before tracking began.
    pub is_from_start: bool,
    pub is_tracking: bool,
    /// Frees were checked for misuse.
    pub is_checked: bool,
    pub strays: StrayChecks,
    pub dropped_allocations: u64,
    pub dropped_frees: u64,
    pub misuses: Vec<Misuse>,
    /// `None` without a scan.
    pub leaks: Option<Vec<Leak>>,
    pub suppressed_bytes: u64,
    /// These are evenly spread over the time, oldest first.
    pub snapshots: Vec<Snapshot>,
    snapshot_spacing: Micros,
    changed_at: Micros,
    levels: FxHashMap<CellId, Levels>,
    live_bytes: u64,
    /// The highest point that the heap has fallen from, and its size there.
    past_peak: Snapshot,
    past_peak_bytes: u64,
}

impl Heap {
    /// The heap as of its latest change.
    pub fn now(&self) -> Snapshot {
        let positive = |level_of: fn(&Levels) -> i64| {
            let levels = self.levels.iter();
            let levels = levels.map(|(&cell, levels)| (cell, at_least_zero(level_of(levels))));
            levels.filter(|&(_, level)| level > 0).collect()
        };
        Snapshot {
            at: self.changed_at,
            cells: positive(|levels| levels.bytes),
            mapped: positive(|levels| levels.mapped),
        }
    }

    /// The heap when it was largest.
    pub fn peak(&self) -> Snapshot {
        if self.live_bytes > self.past_peak_bytes {
            self.now()
        } else {
            self.past_peak.clone()
        }
    }

    /// What a reader must know to trust the numbers.
    pub fn method(&self) -> String {
        let how = match self.interval {
            1 => "every allocation".into(),
            interval => format!(
                "estimated from a sample every {}",
                text::size(interval as f64)
            ),
        };
        let since = if self.is_from_start {
            "tracked from the start"
        } else {
            "blocks from before the attach are not seen"
        };
        format!("{how}; {since}")
    }

    /// What makes the numbers wrong, if anything.
    pub fn warning(&self) -> Option<String> {
        if self.dropped_allocations == 0 && self.dropped_frees == 0 {
            return None;
        }

        let allocations = text::thousands(self.dropped_allocations);
        let frees = text::thousands(self.dropped_frees);
        Some(format!(
            "{allocations} allocations and {frees} frees were dropped, because rtop was suspended \
             or could not keep up, or a stack was nearly full; the heap's figures lack them"
        ))
    }

    pub(super) fn add_dropped(&mut self, allocations: u64, frees: u64) {
        self.dropped_allocations = self.dropped_allocations.saturating_add(allocations);
        self.dropped_frees = self.dropped_frees.saturating_add(frees);
    }

    /// A peak is saved only as the heap is about to fall from it, so that steady growth costs
    /// nothing.
    fn save_peak_before(&mut self, changes: &[(CellId, Amounts)]) {
        let live_bytes = changes.iter().map(|(_, change)| change.live[0]);
        let growth = live_bytes.fold(0, i64::saturating_add);
        if growth <= 0 && self.live_bytes > self.past_peak_bytes {
            self.past_peak = self.now();
            self.past_peak_bytes = self.live_bytes;
        }
    }

    /// Returns the cell's new levels.
    fn change_levels(&mut self, cell: CellId, change: &Amounts) -> Levels {
        let levels = self.levels.entry(cell).or_default();
        let in_other_cells = self.live_bytes.saturating_sub(at_least_zero(levels.bytes));
        levels.add(change);
        self.live_bytes = in_other_cells.saturating_add(at_least_zero(levels.bytes));
        *levels
    }

    fn take_snapshot_if_due(&mut self) {
        let now = self.changed_at;
        let last = self.snapshots.last();
        if last.is_none_or(|last| now - last.at >= self.snapshot_spacing) {
            // The sites of a heap that stands still would otherwise be kept a hundred times.
            let mut snapshot = self.now();
            if let Some(last) = last.filter(|last| last.cells == snapshot.cells) {
                snapshot.cells = Arc::clone(&last.cells);
            }
            self.snapshots.push(snapshot);
        }

        if self.snapshots.len() >= MAX_SNAPSHOTS {
            let mean_spacing = (now - self.snapshots[0].at) / MAX_SNAPSHOTS as u64;
            self.snapshot_spacing = 2 * self.snapshot_spacing.max(mean_spacing);
            self.snapshots = self.snapshots.iter().step_by(2).cloned().collect();
        }
    }
}

/// The heap's values are kept in cells whose state is "running".
fn cell_of(site: ThreadStack) -> Cell {
    Cell {
        thread: site.thread,
        stack: site.stack,
        state: State::RUNNING,
    }
}

impl Profile {
    /// The sum of one of the heap's metrics, or 0 if the run has not measured it.
    pub fn heap_sum(&self, which: HeapMetric, cells: &[CellId]) -> u64 {
        self.metrics
            .of_heap(which)
            .map_or(0, |metric| self.sum(metric, cells))
    }

    /// Drops the leaks that pass the test, and counts them as suppressed.
    pub fn suppress_leaks(&mut self, is_suppressed: impl Fn(&Code, &Leak) -> bool) {
        let Some(heap) = &mut self.heap else {
            return;
        };
        let Some(leaks) = &mut heap.leaks else {
            return;
        };

        for leak in leaks.extract_if(.., |leak| is_suppressed(&self.code, leak)) {
            heap.suppressed_bytes = heap.suppressed_bytes.saturating_add(leak.bytes);
        }
        self.recount_leaked_space();
    }

    pub(super) fn heap_mut(&mut self) -> Result<&mut Heap, Invalid> {
        self.heap.as_mut().ok_or(Invalid)
    }

    pub(super) fn start_heap(
        &mut self,
        interval: u64,
        is_from_start: bool,
        is_checked: bool,
    ) -> Result<(), Invalid> {
        if self.heap.is_some() {
            self.forget_live_blocks()?;
        } else {
            self.heap = Some(Heap {
                is_from_start,
                ..Heap::default()
            });
            for metric in HeapMetric::TRACKED {
                self.add_metric(metric.into())?;
            }
        }

        let heap = self.heap_mut()?;
        heap.interval = interval;
        heap.is_tracking = true;
        heap.is_checked = is_checked;
        Ok(())
    }

    /// When tracking begins again, the blocks that were live are no longer followed.
    fn forget_live_blocks(&mut self) -> Result<(), Invalid> {
        let heap = self.heap_mut()?;
        heap.is_from_start = false;

        let at = heap.changed_at;
        let changes = heap
            .levels
            .iter()
            .map(|(&cell, levels)| (cell, levels.undo()))
            .collect();
        self.change_cells(at, changes)
    }

    pub(super) fn change_heap(
        &mut self,
        at: Micros,
        changes: Vec<(ThreadStack, Amounts)>,
    ) -> Result<(), Invalid> {
        let changes = changes
            .into_iter()
            .map(|(site, change)| Ok((self.cell_id(cell_of(site))?, change)))
            .collect::<Result<_, _>>()?;

        if self.clock.counts(at) {
            self.change_cells(at, changes)?;
        }
        Ok(())
    }

    fn change_cells(&mut self, at: Micros, changes: Vec<(CellId, Amounts)>) -> Result<(), Invalid> {
        let heap = self.heap.as_mut().ok_or(Invalid)?;
        let id_of = |which| self.metrics.of_heap(which).ok_or(Invalid);
        let inuse_space = id_of(HeapMetric::InuseSpace)?;
        let inuse_objects = id_of(HeapMetric::InuseObjects)?;
        let mmap_space = id_of(HeapMetric::MmapSpace)?;
        let allocated = [
            id_of(HeapMetric::AllocSpace)?,
            id_of(HeapMetric::AllocObjects)?,
        ];

        heap.save_peak_before(&changes);
        for (cell, change) in changes {
            let levels = heap.change_levels(cell, &change);
            self.values
                .set(inuse_space, cell, at_least_zero(levels.bytes));
            self.values
                .set(inuse_objects, cell, at_least_zero(levels.objects));
            self.values
                .set(mmap_space, cell, at_least_zero(levels.mapped));

            for (metric, value) in allocated.into_iter().zip(change.allocated) {
                if value > 0 {
                    self.values.add(&[metric], cell, value);
                    self.history.add_sample(cell, Sample { metric, value }, at);
                }
            }
        }

        heap.changed_at = at.max(heap.changed_at);
        heap.take_snapshot_if_due();
        Ok(())
    }

    pub(super) fn add_leaks(&mut self, leaks: Vec<Leak>) -> Result<(), Invalid> {
        if self.heap_mut()?.leaks.is_none() {
            self.add_metric(HeapMetric::LeakedSpace.into())?;
        }
        for site in leaks.iter().flat_map(Leak::sites) {
            self.cell_id(cell_of(site))?;
        }

        self.heap_mut()?.leaks.get_or_insert_default().extend(leaks);
        self.recount_leaked_space();
        Ok(())
    }

    /// Works out `leaked-space` from the list of leaks. Those that are in doubt do not count.
    fn recount_leaked_space(&mut self) {
        let Some(metric) = self.metrics.of_heap(HeapMetric::LeakedSpace) else {
            return;
        };
        for cell in self.cells.ids() {
            self.values.set(metric, cell, 0);
        }

        let leaks = self.heap.as_ref().and_then(|heap| heap.leaks.as_deref());
        for leak in leaks.unwrap_or_default() {
            if leak.doubt.is_none() {
                let cell = self.cells.intern(cell_of(leak.site));
                self.values.add(&[metric], cell, leak.bytes);
            }
        }
    }

    pub(super) fn add_misuse(&mut self, misuse: Misuse) -> Result<(), Invalid> {
        for (_, site) in misuse.steps() {
            check(self.threads.has(site.thread) && self.code.stacks.has(site.stack))?;
        }
        let change = misuse.kind.change();
        check(change.is_none_or(|it| it.bytes.len() <= Change::MAX_BYTES))?;

        let fault = |misuse: &Misuse| misuse.fault(|site| site.stack);
        let is_superseded = |earlier: &&mut Misuse| {
            misuse.writer.is_some() && earlier.writer.is_none() && fault(earlier) == fault(&misuse)
        };
        let misuses = &mut self.heap_mut()?.misuses;
        match misuses
            .iter_mut()
            .rev()
            .take(MAX_SUPERSEDED_AGE)
            .find(is_superseded)
        {
            Some(earlier) => *earlier = misuse,
            None => misuses.push(misuse),
        }
        Ok(())
    }
}
