//! The tasks of a profile's processes: the latest groups, how the large ones have changed, and the time
//! that tasks have waited for locks.

use super::{Cell, Invalid, Profile, Series, check};
use crate::model::record::{self, State, TaskGroup, TaskWaits};
use crate::model::task::Runtime;
use crate::model::{StackId, ThreadId};
use crate::sys::Tid;
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;

/// So many groups have their counts kept over time, if they have at least so many tasks.
const MAX_FOLLOWED: usize = 64;
const LEAST_FOLLOWED: u32 = 4;
/// Timelines and windows have so many of a group's waiters. The totals have all.
const MAX_SPANS: u32 = 1000;

#[derive(Clone, Default)]
pub struct Tasks {
    /// The latest listing of each process.
    pub by_process: BTreeMap<Tid, record::Tasks>,
    has_any: bool,
    counts: FxHashMap<(Tid, StackId, State), Series>,
    /// The rows that are not threads, but have the waits of a runtime's tasks.
    rows: FxHashMap<ThreadId, Runtime>,
}

impl Tasks {
    /// The latest groups, each with its pid.
    pub fn groups(&self) -> impl Iterator<Item = (Tid, &TaskGroup)> {
        let listings = self.by_process.values();
        listings.flat_map(|it| it.groups.iter().map(|group| (it.pid, group)))
    }

    /// How many there were at the latest listings.
    pub fn count(&self) -> u64 {
        let counts = self.by_process.values().map(|listing| listing.count);
        counts.fold(0, u64::saturating_add)
    }

    /// Whether any listing has found one.
    pub fn have_been_seen(&self) -> bool {
        self.has_any
    }

    pub fn counts_of(&self, pid: Tid, group: &TaskGroup) -> Option<&Series> {
        self.counts.get(&(pid, group.stack, group.state))
    }

    /// `None` for the row of a thread.
    pub fn runtime_of_row(&self, row: ThreadId) -> Option<Runtime> {
        self.rows.get(&row).copied()
    }
}

impl Profile {
    /// The threads, without the rows that have the time of tasks.
    pub fn real_threads(&self) -> impl Iterator<Item = &super::Thread> {
        let entries = self.threads.entries();
        entries.filter_map(|(id, it)| self.tasks.runtime_of_row(id).is_none().then_some(it))
    }

    pub(super) fn add_tasks(&mut self, listing: record::Tasks) -> Result<(), Invalid> {
        for group in &listing.groups {
            let mut stacks = group.creator.into_iter().chain([group.stack]);
            check(stacks.all(|stack| self.code.stacks.has(stack)))?;
            check(
                group
                    .state
                    .object()
                    .is_none_or(|it| self.waits.objects.has(it)),
            )?;
        }
        if !self.clock.is_in_window() {
            return Ok(());
        }

        // Groups with different creators can have the same stack.
        let mut sizes: FxHashMap<_, u64> = FxHashMap::default();
        for group in listing
            .groups
            .iter()
            .filter(|it| it.count >= LEAST_FOLLOWED)
        {
            *sizes
                .entry((listing.pid, group.stack, group.state))
                .or_default() += u64::from(group.count);
        }

        let counts = &mut self.tasks.counts;
        counts.retain(|key, _| key.0 != listing.pid || sizes.contains_key(key));
        for group in &listing.groups {
            let key = (listing.pid, group.stack, group.state);
            if let Some(size) = sizes.remove(&key)
                && (counts.len() < MAX_FOLLOWED || counts.contains_key(&key))
            {
                counts.entry(key).or_default().add(self.clock.now, size);
            }
        }
        self.tasks.has_any |= listing.count > 0;
        match listing.count == 0 && listing.shortfalls.is_empty() {
            true => self.tasks.by_process.remove(&listing.pid),
            false => self.tasks.by_process.insert(listing.pid, listing),
        };
        Ok(())
    }

    pub(super) fn add_task_waits(&mut self, waits: TaskWaits) -> Result<(), Invalid> {
        let TaskWaits {
            thread,
            stack,
            state,
            count,
            ..
        } = waits;
        let time = self.clock.before(waits.length)?..self.clock.now;
        let cell = self.cell_id(Cell {
            thread,
            stack,
            state,
        })?;
        self.tasks.rows.insert(thread, waits.runtime);

        for _ in 0..count.min(MAX_SPANS) {
            self.spend(cell, time.clone());
        }
        let clipped = self.clock.clip(time);
        let others = u64::from(count.saturating_sub(MAX_SPANS));
        self.add_time(cell, others.saturating_mul(clipped.end - clipped.start));

        let object = state.object().ok_or(Invalid)?;
        self.waits
            .raise_peak(object, self.clock.if_in_window(count));
        Ok(())
    }
}
