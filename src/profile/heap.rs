//! The heap in a profile: its metrics, its history, its leaks and its misuse.
//!
//! `alloc-*` add up like any metric. `inuse-*` and `mmap-space` are levels: what was allocated
//! within the profile's time, less what was freed in it, for each cell and never below zero.

pub use crate::model::heap::{Amounts, Doubt, Leak, Misuse, MisuseKind, Place};

use super::{Cell, Id, Invalid, Metric, Profile, State, check, has};
use rustc_hash::FxHashMap;

/// In the order of their ids, from [`Heap::first_metric`] on.
pub const METRICS: [(&str, &str); 6] = [
    ("inuse-space", "bytes"),
    ("inuse-objects", "count"),
    ("alloc-space", "bytes"),
    ("alloc-objects", "count"),
    ("mmap-space", "bytes"),
    ("leaked-space", "bytes"),
];
pub const INUSE_SPACE: Id = 0;
pub const INUSE_OBJECTS: Id = 1;
pub const ALLOC_SPACE: Id = 2;
pub const ALLOC_OBJECTS: Id = 3;
pub const MMAP_SPACE: Id = 4;
pub const LEAKED_SPACE: Id = 5;
/// When there are this many snapshots, every other one is dropped, and they are taken half as
/// often.
const MAX_SNAPSHOTS: usize = 96;
/// No level may pass this, so that sums of them cannot overflow.
const MAX_LEVEL: i64 = 1 << 48;

#[derive(Clone, Default)]
pub struct Snapshot {
    pub at: u64,
    /// The live bytes of each cell that has any.
    pub cells: Vec<(usize, u64)>,
}

#[derive(Clone, Default)]
pub struct Heap {
    pub first_metric: Id,
    /// The mean number of bytes between samples, or 1.
    pub interval: u64,
    /// Nothing was allocated before tracking began.
    pub is_from_start: bool,
    pub is_tracking: bool,
    pub is_checked: bool,
    pub dropped_allocations: u64,
    pub dropped_frees: u64,
    pub misuses: Vec<Misuse>,
    /// `None` without a scan.
    pub leaks: Option<Vec<Leak>>,
    pub suppressed_bytes: u64,
    /// Evenly spread over the time, oldest first.
    pub snapshots: Vec<Snapshot>,
    pub peak: Snapshot,
    /// The time of the latest change.
    pub at: u64,
    spacing: u64,
    /// Live bytes, live objects and mapped bytes, by cell.
    levels: FxHashMap<usize, [i64; 3]>,
    live: u64,
    peak_bytes: u64,
}

impl Heap {
    pub fn metric(&self, which: Id) -> Id {
        self.first_metric + which
    }

    pub fn is_level(&self, metric: Id) -> bool {
        [INUSE_SPACE, INUSE_OBJECTS, MMAP_SPACE, LEAKED_SPACE]
            .map(|which| self.metric(which))
            .contains(&metric)
    }

    pub fn now(&self) -> Snapshot {
        let live = self
            .levels
            .iter()
            .filter(|(_, levels)| levels[0] > 0)
            .map(|(&cell, levels)| (cell, levels[0] as u64));
        Snapshot {
            at: self.at,
            cells: live.collect(),
        }
    }

    /// The peak is noted only as the heap is about to fall from it, so that steady growth costs
    /// nothing.
    pub fn highest(&self) -> Snapshot {
        if self.live > self.peak_bytes {
            self.now()
        } else {
            self.peak.clone()
        }
    }

    /// What a reader must know to trust the numbers.
    pub fn method(&self) -> String {
        let how = match self.interval {
            1 => "every allocation".into(),
            interval => format!(
                "estimated from a sample every {}",
                crate::text::size(interval as f64)
            ),
        };
        format!(
            "{how}; {}",
            if self.is_from_start {
                "tracked from the start"
            } else {
                "blocks from before the attach are not seen"
            }
        )
    }

    /// What makes the numbers wrong, if anything.
    pub fn warning(&self) -> Option<String> {
        (self.dropped_allocations > 0 || self.dropped_frees > 0).then(|| {
            let [allocations, frees] = [self.dropped_allocations, self.dropped_frees].map(crate::text::thousands);
            format!(
                "{allocations} allocations and {frees} frees were dropped, because rtop was suspended or could not keep \
                 up, or a stack was nearly full; the heap's figures lack them"
            )
        })
    }
}

impl Profile {
    /// The id of one of the heap's metrics, if the heap was tracked.
    pub fn heap_metric(&self, which: Id) -> Option<Id> {
        Some(self.heap.as_ref()?.metric(which)).filter(|&metric| has(&self.metrics, metric))
    }

    fn heap_mut(&mut self) -> Result<&mut Heap, Invalid> {
        self.heap.as_mut().ok_or(Invalid)
    }

    pub(super) fn start_heap(
        &mut self,
        interval: u64,
        is_from_start: bool,
        is_checked: bool,
    ) -> Result<(), Invalid> {
        if self.heap.is_none() {
            self.heap = Some(Heap {
                first_metric: self.metrics.len() as Id,
                is_from_start,
                ..Heap::default()
            });
            METRICS[..LEAKED_SPACE as usize]
                .iter()
                .try_for_each(|&metric| self.add_heap_metric(metric))?;
        } else {
            // The blocks that were live are no longer followed.
            let heap = self.heap_mut()?;
            let undo = |(&cell, &[bytes, objects, mapped]): (&usize, &[i64; 3])| {
                (
                    cell,
                    Amounts {
                        allocated: [0; 2],
                        live: [-bytes, -objects],
                        mapped: -mapped,
                    },
                )
            };
            let (at, changes) = (heap.at, heap.levels.iter().map(undo).collect());
            heap.is_from_start = false;
            self.change_cells(at, changes)?;
        }
        let heap = self.heap_mut()?;
        (heap.interval, heap.is_tracking, heap.is_checked) = (interval, true, is_checked);
        Ok(())
    }

    fn add_heap_metric(&mut self, (name, unit): (&str, &str)) -> Result<(), Invalid> {
        self.add_metric(Metric {
            name: name.into(),
            unit: unit.into(),
        })
    }

    fn cell_at(&mut self, (thread, stack): Place) -> Result<usize, Invalid> {
        self.cell(Cell {
            thread,
            stack,
            state: State::RUNNING,
        })
    }

    pub(super) fn change_heap(
        &mut self,
        at: u64,
        changes: Vec<(Place, Amounts)>,
    ) -> Result<(), Invalid> {
        let changes = changes
            .into_iter()
            .map(|(place, change)| Ok((self.cell_at(place)?, change)));
        let changes = changes.collect::<Result<_, _>>()?;
        let is_in_window =
            (self.window.start < at || self.window.start == 0) && at <= self.window.end;
        if is_in_window {
            self.change_cells(at, changes)
        } else {
            Ok(())
        }
    }

    fn change_cells(&mut self, at: u64, changes: Vec<(usize, Amounts)>) -> Result<(), Invalid> {
        let mut heap = self.heap.take().ok_or(Invalid)?;
        let growth = changes
            .iter()
            .fold(0_i64, |sum, (_, change)| sum.saturating_add(change.live[0]));
        if growth <= 0 && heap.live > heap.peak_bytes {
            (heap.peak, heap.peak_bytes) = (heap.now(), heap.live);
        }
        for (cell, change) in changes {
            let levels = heap.levels.entry(cell).or_default();
            let before = levels[0].max(0) as u64;
            for (level, change) in
                levels
                    .iter_mut()
                    .zip([change.live[0], change.live[1], change.mapped])
            {
                *level = level.saturating_add(change).clamp(-MAX_LEVEL, MAX_LEVEL);
            }
            let levels = levels.map(|level| level.max(0) as u64);
            heap.live = heap.live.saturating_sub(before).saturating_add(levels[0]);
            for (which, level) in [INUSE_SPACE, INUSE_OBJECTS, MMAP_SPACE]
                .into_iter()
                .zip(levels)
            {
                self.set(heap.metric(which), cell, level);
            }
            for (which, value) in [ALLOC_SPACE, ALLOC_OBJECTS]
                .into_iter()
                .zip(change.allocated)
                .filter(|&(_, value)| value > 0)
            {
                self.add_sample(heap.metric(which), cell, value, at);
            }
        }
        heap.at = at.max(heap.at);
        if heap
            .snapshots
            .last()
            .is_none_or(|last| heap.at - last.at >= heap.spacing)
        {
            heap.snapshots.push(heap.now());
        }
        if heap.snapshots.len() >= MAX_SNAPSHOTS {
            heap.spacing =
                (2 * heap.spacing).max((heap.at - heap.snapshots[0].at) / MAX_SNAPSHOTS as u64 * 2);
            heap.snapshots = std::mem::take(&mut heap.snapshots)
                .into_iter()
                .step_by(2)
                .collect();
        }
        self.heap = Some(heap);
        Ok(())
    }

    pub(super) fn add_leaks(&mut self, leaks: Vec<Leak>) -> Result<(), Invalid> {
        if self.heap_mut()?.leaks.is_none() {
            check(self.heap_mut()?.metric(LEAKED_SPACE) == self.metrics.len() as Id)?;
            self.add_heap_metric(METRICS[LEAKED_SPACE as usize])?;
        }
        for place in leaks
            .iter()
            .flat_map(|leak| [leak.place].into_iter().chain(leak.head))
        {
            self.cell_at(place)?;
        }
        self.heap_mut()?.leaks.get_or_insert_default().extend(leaks);
        self.keep_leaks(|_, _| true);
        Ok(())
    }

    /// Drops the leaks that fail the test, and counts them as suppressed.
    pub fn keep_leaks(&mut self, keeps: impl Fn(&Profile, &Leak) -> bool) {
        let Some((metric, leaks)) = self
            .heap_metric(LEAKED_SPACE)
            .zip(self.heap.as_mut().and_then(|heap| heap.leaks.take()))
        else {
            return;
        };
        let (kept, dropped): (Vec<Leak>, Vec<Leak>) =
            leaks.into_iter().partition(|leak| keeps(self, leak));
        (0..self.cells.len()).for_each(|cell| self.set(metric, cell, 0));
        for leak in kept.iter().filter(|leak| leak.doubt.is_none()) {
            let cell = self.cell_ids[&Cell {
                thread: leak.place.0,
                stack: leak.place.1,
                state: State::RUNNING,
            }];
            self.add(&[metric], cell, leak.bytes);
        }
        if let Some(heap) = &mut self.heap {
            heap.suppressed_bytes = dropped.iter().fold(heap.suppressed_bytes, |sum, leak| {
                sum.saturating_add(leak.bytes)
            });
            heap.leaks = Some(kept);
        }
    }

    pub(super) fn add_misuse(&mut self, misuse: Misuse) -> Result<(), Invalid> {
        check(
            misuse
                .places()
                .all(|(_, (thread, stack))| has(&self.threads, thread) && has(&self.stacks, stack)),
        )?;
        self.heap_mut()?.misuses.push(misuse);
        Ok(())
    }

    pub(super) fn add_dropped(&mut self, allocations: u64, frees: u64) -> Result<(), Invalid> {
        let heap = self.heap_mut()?;
        heap.dropped_allocations = heap.dropped_allocations.saturating_add(allocations);
        heap.dropped_frees = heap.dropped_frees.saturating_add(frees);
        Ok(())
    }

    pub(super) fn stop_heap(&mut self) -> Result<(), Invalid> {
        self.heap_mut().map(|heap| heap.is_tracking = false)
    }
}
