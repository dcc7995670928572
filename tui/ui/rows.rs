//! The rows of each view's lists, in their order. Keys and drawing both go by these.

use super::data::summary::Paths;
use super::state::{Row, State, View};
use rstack_tools::analysis::annotate;
use rstack_tools::analysis::diff::Rates;
use rstack_tools::analysis::own_code::is_own;
use rstack_tools::analysis::sums;
use rstack_tools::analysis::threads::IoWaits;
use rstack_tools::analysis::tree::ROOT;
use rstack_tools::model::metric::{CPU, LOCK_WAIT, RUN_QUEUE, WALL};
use rstack_tools::model::{FunctionId, MetricId};
use rstack_tools::profile::Line;
use std::cmp::Reverse;

/// How many frames of a stack, and how many of a lock's stacks, are listed.
const MAX_FRAMES: usize = 10_000;
const MAX_STACKS: usize = 500;
/// A node of the tree starts out open if it has one part in this many of the whole.
const OPEN_FROM: u64 = 20;

pub struct List {
    pub rows: Vec<Row>,
    pub selected: usize,
}

impl List {
    pub fn row(&self) -> Option<Row> {
        self.rows.get(self.selected).copied()
    }
}

impl State {
    /// The columns that the first list can be sorted by.
    pub fn sort_names(&self) -> &'static [&'static str] {
        match self.place.view {
            View::Threads => &["activity", "CPU%", "QUEUE%", "LOCK%", "LWP", "NAME"],
            View::Functions if self.summary().changes.is_some() => {
                &["ΔSELF/s", "ΔTOTAL/s", "FUNCTION"]
            }
            View::Functions => &["SELF", "TOTAL", "FUNCTION"],
            View::Locks => &["WAITED", "PEAK", "LOCK"],
            View::Heap => &["GROWTH", "IN USE", "BLOCKS", "ALLOCATED", "MMAP"],
            View::Counters => &[
                "TASK-CLOCK",
                "CONTEXT-SWITCHES",
                "CPU-MIGRATIONS",
                "PAGE-FAULTS",
                "LWP",
            ],
            _ => &[],
        }
    }

    pub fn sort_name(&self) -> &'static str {
        self.sort_names()
            .get(self.sort())
            .copied()
            .unwrap_or_default()
    }

    pub fn panes(&self) -> usize {
        match self.place.view {
            View::Functions | View::Locks => 3,
            View::Threads | View::Heap | View::Source | View::Stacks => 2,
            View::Tree | View::Flame | View::Counters => 1,
        }
    }

    pub fn list(&self, pane: usize) -> List {
        let rows = match (pane, self.sort_names()) {
            (0, []) => self.first_rows(),
            (0, _) => self.sorted.borrow_mut()[self.place.view as usize]
                .entry(self.sort())
                .or_insert_with(|| self.first_rows())
                .clone(),
            _ => self.other_rows(pane),
        };
        let chosen = self
            .cursor(pane)
            .chosen
            .and_then(|id| rows.iter().position(|row| row.id == id));
        List {
            selected: chosen
                .or_else(|| self.first_choice(pane, &rows))
                .unwrap_or(0),
            rows,
        }
    }

    /// Where the cursor is before the user has moved it, if not on the first row.
    fn first_choice(&self, pane: usize, rows: &[Row]) -> Option<usize> {
        match (self.place.view, pane) {
            (View::Source, _) => {
                let (lines, wanted) = (
                    self.listing(pane),
                    self.place.source?.1.filter(|_| pane == 0).map(u64::from),
                );
                (0..lines.len()).rev().max_by_key(|&index| {
                    (
                        lines[index].cost.total > 0 && Some(lines[index].number) == wanted,
                        lines[index].cost.total,
                    )
                })
            }
            (View::Threads | View::Heap | View::Stacks, 1) => self
                .frames()
                .iter()
                .take(rows.len())
                .position(|line| is_own(&self.summary().profile, line)),
            _ => None,
        }
    }

    fn first_rows(&self) -> Vec<Row> {
        let (summary, sort) = (self.summary(), self.sort_name());
        let profile = &*summary.profile;
        let numbered = |ids: &mut dyn Iterator<Item = u64>| {
            ids.enumerate()
                .map(|(index, id)| Row {
                    id,
                    index,
                    extra: 0,
                })
                .collect::<Vec<_>>()
        };
        let mut rows = match self.place.view {
            View::Threads | View::Counters => {
                numbered(&mut summary.threads.iter().map(|row| row.id.into()))
            }
            View::Functions => match &summary.changes {
                Some(changes) => numbered(
                    &mut (1_u64 << 32..)
                        .zip(changes)
                        .map(|(other, change)| change.label.map_or(other, Row::id_of)),
                ),
                None => numbered(&mut summary.flat.rows.iter().map(|row| Row::id_of(row.label))),
            },
            View::Tree => return self.tree_rows(summary.tree()),
            View::Flame => Vec::new(),
            View::Locks => numbered(&mut summary.locks.iter().map(|lock| lock.object.into())),
            View::Heap => numbered(&mut summary.sites.iter().map(|site| site.stack.into())),
            View::Source => numbered(&mut (0..self.listing(0).len() as u64)),
            View::Stacks => numbered(
                &mut self
                    .detail()
                    .into_iter()
                    .flat_map(|detail| &detail.stacks)
                    .map(|row| row.id),
            ),
        };
        let thread = |row: &Row| (&summary.threads[row.index], &profile.threads[row.thread()]);
        let share = |row: &Row, metric: MetricId| {
            let values = &thread(row).0.totals.values;
            1000 * u128::from(values[metric]) / u128::from(values[WALL].max(1))
        };
        let change = |row: &Row| summary.changes.as_ref().map(|changes| &changes[row.index]);
        match (self.place.view, sort) {
            // Coarsely, so that rows do not swap places all the time.
            (_, "activity") => rows.sort_by_cached_key(|row| {
                let (ours, theirs) = thread(row);
                (
                    theirs.has_exited,
                    Reverse(
                        (20 * u128::from(ours.totals.active_time(IoWaits::Active)))
                            .div_ceil(u128::from(profile.time().end - profile.time().start).max(1)),
                    ),
                )
            }),
            (_, "CPU%") => rows.sort_by_key(|row| Reverse(share(row, CPU))),
            (_, "QUEUE%") => rows.sort_by_key(|row| Reverse(share(row, RUN_QUEUE))),
            (_, "LOCK%") => rows.sort_by_key(|row| Reverse(share(row, LOCK_WAIT))),
            (_, "LWP") => rows.sort_by_key(|row| thread(row).1.tid),
            (_, "NAME") => rows.sort_by_key(|row| &thread(row).1.name),
            (View::Counters, name) => {
                let counter = profile
                    .counters
                    .iter()
                    .find(|counter| counter.name.eq_ignore_ascii_case(name));
                rows.sort_by_cached_key(|row| {
                    Reverse(counter.and_then(|counter| counter.of_thread(row.thread())))
                });
            }
            (_, "TOTAL") => rows.sort_by_key(|row| Reverse(summary.flat.rows[row.index].total)),
            (_, "ΔSELF/s" | "ΔTOTAL/s") => rows.sort_by_key(|row| {
                let size = |rates: Rates| rates.growth().abs() as u64;
                let sizes = change(row).map(|change| [size(change.own), size(change.total)]);
                Reverse(sizes.map(|sizes| (sizes[self.sort()], sizes)))
            }),
            (_, "FUNCTION") => rows.sort_by_key(|row| {
                change(row).map_or_else(
                    || summary.names.of(summary.flat.rows[row.index].label),
                    |change| &change.name,
                )
            }),
            (_, "PEAK") => rows.sort_by_key(|row| Reverse(summary.locks[row.index].peak_waiters)),
            (_, "LOCK") => {
                rows.sort_by_cached_key(|row| profile.waits.objects[row.object()].title())
            }
            (View::Heap, "IN USE" | "BLOCKS" | "ALLOCATED" | "MMAP") => {
                rows.sort_by_cached_key(|row| {
                    let site = &summary.sites[row.index];
                    Reverse(
                        [
                            site.live.bytes,
                            site.live.objects,
                            site.allocated.bytes,
                            site.mapped,
                        ][self.sort() - 1],
                    )
                })
            }
            _ => {}
        }
        rows
    }

    fn other_rows(&self, pane: usize) -> Vec<Row> {
        let summary = self.summary();
        let valued = |id: u64, extra: u64| Row {
            id,
            index: id as usize,
            extra,
        };
        let relative = |(label, value)| valued(Row::id_of(label), value);
        let counted = |count: usize| {
            (0..count)
                .map(|index| Row {
                    id: index as u64,
                    index,
                    extra: 0,
                })
                .collect()
        };
        match self.place.view {
            View::Functions => match self.function() {
                Some(function) if pane == 1 => summary
                    .flat
                    .callers(function.into())
                    .map(relative)
                    .collect(),
                Some(function) => summary
                    .flat
                    .callees(function.into())
                    .map(relative)
                    .collect(),
                None => Vec::new(),
            },
            View::Locks => {
                let Some(lock) = self.list(0).row().map(|row| &summary.locks[row.index]) else {
                    return Vec::new();
                };
                // The first stack of each gist stands for all that have it.
                let mut firsts = rustc_hash::FxHashMap::default();
                let stacks = if pane == 1 {
                    &lock.holders
                } else {
                    &lock.waiters
                }
                .iter()
                .take(MAX_STACKS);
                let merged = stacks.map(|&(stack, value)| {
                    (
                        *firsts
                            .entry(summary.names.brief_stack(&summary.profile, stack, 3))
                            .or_insert(stack),
                        value,
                    )
                });
                sums::ranked(merged)
                    .into_iter()
                    .map(|(stack, value)| valued(stack.into(), value))
                    .collect()
            }
            View::Source => counted(self.listing(1).len()),
            _ => counted(self.frames().len()),
        }
    }

    /// The stack of the selected row, in the views that show one below their list.
    pub fn frames(&self) -> Vec<Line> {
        let (summary, row) = (self.summary(), self.list(0).row());
        let stack = row.and_then(|row| match self.place.view {
            View::Threads => Some(summary.threads[row.index].place?.stack),
            View::Heap => Some(summary.sites[row.index].stack),
            View::Stacks => Some(self.detail()?.stacks[row.index].stack),
            _ => None,
        });
        stack
            .into_iter()
            .flat_map(|stack| summary.profile.code.lines_of(stack))
            .take(MAX_FRAMES)
            .copied()
            .collect()
    }

    /// The lines of source, or the instructions.
    pub fn listing(&self, pane: usize) -> Vec<&annotate::Row> {
        let annotation = self.detail().and_then(|detail| detail.annotation.as_ref());
        let listings = annotation.map_or(&[][..], |annotation| {
            if pane == 0 {
                &annotation.sources
            } else {
                annotation.instructions.as_slice()
            }
        });
        listings.iter().flat_map(|listing| &listing.rows).collect()
    }

    /// The selected function of the Functions view.
    pub fn function(&self) -> Option<FunctionId> {
        self.list(0).row()?.function()
    }

    pub fn is_open(&self, paths: &Paths, node: usize) -> bool {
        let parent = paths.tree.nodes[node].parent;
        let is_only_child = parent != ROOT && paths.tree.children[parent].len() == 1;
        let is_heavy = self.summary().bottom_up.is_none()
            && paths.total(node) >= paths.total(ROOT) / OPEN_FROM;
        self.folds
            .get(&paths.ids[node])
            .copied()
            .unwrap_or(is_only_child || is_heavy)
    }

    /// A call is indented only where the tree branches, so that deep stacks fit.
    fn tree_rows(&self, paths: &Paths) -> Vec<Row> {
        let (mut rows, mut due) = (Vec::new(), vec![(ROOT, 0)]);
        while let Some((node, indent)) = due.pop() {
            rows.extend((node != ROOT).then(|| Row {
                id: paths.ids[node],
                index: node,
                extra: indent,
            }));
            let children = &paths.tree.children[node];
            if node == ROOT || self.is_open(paths, node) {
                let has_siblings = paths.tree.children[paths.tree.nodes[node].parent].len() > 1;
                let branches = node != ROOT && (children.len() > 1 || has_siblings);
                due.extend(
                    children
                        .iter()
                        .rev()
                        .map(|&child| (child, indent + u64::from(branches))),
                );
            }
        }
        rows
    }

    /// Whether a row has something that the search matches.
    pub fn is_match(&self, pane: usize, row: Row) -> bool {
        let summary = self.summary();
        let profile = &*summary.profile;
        self.matcher.is_some()
            && match (self.place.view, pane) {
                (View::Threads | View::Counters, 0) => {
                    let (thread, place) = (
                        &profile.threads[row.thread()],
                        summary.threads[row.index].place,
                    );
                    self.matches_text(&thread.name)
                        || self.search == thread.tid.to_string()
                        || place.is_some_and(|cell| {
                            self.matches_stack(cell.stack)
                                || self.matches_text(&profile.waits.describe(cell.state))
                        })
                }
                (View::Functions, _) => row
                    .function()
                    .is_some_and(|function| self.matches(function)),
                (View::Tree, _) => self.matches(summary.tree().tree.nodes[row.index].label),
                (View::Locks, 0) => self.matches_text(&profile.waits.objects[row.object()].title()),
                (View::Locks, _) | (View::Heap, 0) => self.matches_stack(row.stack()),
                (View::Stacks, 0) => self
                    .detail()
                    .is_some_and(|detail| self.matches_stack(detail.stacks[row.index].stack)),
                _ => false,
            }
    }
}
