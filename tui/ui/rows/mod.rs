//! The rows of each view's panes, in their order. The keys and the drawing both go by these, so
//! they agree on what is selected.

mod sort;

pub use sort::SortKey;

use super::data::summary::{KeyedTree, Summary};
use super::state::{Row, State, View, pane};
use rstack_tools::analysis::annotate;
use rstack_tools::analysis::names::Label;
use rstack_tools::analysis::probes::ProbeRow;
use rstack_tools::analysis::sums;
use rstack_tools::analysis::tasks::TaskRow;
use rstack_tools::analysis::tree::ROOT;
use rstack_tools::model::{FunctionId, StackId};
use rstack_tools::profile::Line;
use rustc_hash::{FxBuildHasher, FxHashMap};
use std::hash::BuildHasher;

/// How many frames of a stack are listed.
const MAX_FRAMES: usize = 10_000;
/// How many stacks of a lock's holders, and of its waiters, are looked at.
const MAX_LOCK_STACKS: usize = 500;
/// How many calls the Locks view shows of such a stack.
pub const LOCK_STACK_CALLS: usize = 3;
/// A node of the tree starts out open if it has one part in this many of the whole.
const OPEN_FROM: u64 = 20;
/// Functions that only the base of a diff has get ids from here up, above every `FunctionId`.
const FIRST_BASE_ONLY_ID: u64 = 1 << 32;

/// The rows of one pane.
pub struct List {
    pub rows: Vec<Row>,
    /// The index of the selected row. It is 0 in an empty list.
    pub selected: usize,
}

impl List {
    /// The selected row.
    pub fn row(&self) -> Option<Row> {
        self.rows.get(self.selected).copied()
    }
}

impl State {
    /// What the main pane can be sorted by.
    pub fn sort_keys(&self) -> &'static [SortKey] {
        SortKey::of_view(self.position.view, self.summary())
    }

    /// Returns `None` in a view that cannot be sorted.
    pub fn sort_key(&self) -> Option<SortKey> {
        self.sort_keys().get(self.sort_index()).copied()
    }

    pub fn sort_title(&self) -> &'static str {
        self.sort_key().map_or("", SortKey::title)
    }

    pub fn list(&self, pane: usize) -> List {
        let rows = match pane {
            pane::MAIN => self.sorted_main_rows(),
            _ => self.side_rows(pane),
        };

        let chosen = self.cursor(pane).chosen;
        let selected = chosen
            .and_then(|id| rows.iter().position(|row| row.id == id))
            .or_else(|| self.default_selection(pane))
            .unwrap_or(0);
        List { rows, selected }
    }

    /// The selected row of the main pane.
    pub fn main_row(&self) -> Option<Row> {
        self.list(pane::MAIN).row()
    }

    /// The selected function of the Functions view.
    pub fn selected_function(&self) -> Option<FunctionId> {
        self.main_row()?.function()
    }

    /// Where the cursor is before the user has moved it, if not on the first row.
    fn default_selection(&self, pane: usize) -> Option<usize> {
        let view = self.position.view;
        if view == View::Source {
            self.default_line(pane)
        } else if view.has_frames() && pane == pane::FRAMES {
            self.frames().iter().position(|frame| frame.is_own)
        } else {
            None
        }
    }

    /// The line that led to the Source view, if it is listed, or else the first of the costliest.
    fn default_line(&self, pane: usize) -> Option<usize> {
        let source = self.position.source?;
        let wanted = match pane {
            pane::MAIN => source.line.map(u64::from),
            _ => None,
        };

        let lines = self.listing(pane);
        // Of equal keys `max_by_key` takes the last, hence the reversal.
        (0..lines.len()).rev().max_by_key(|&index| {
            let line = lines[index];
            (Some(line.number) == wanted, line.cost.total)
        })
    }

    fn sorted_main_rows(&self) -> Vec<Row> {
        let Some(key) = self.sort_key() else {
            return self.main_rows();
        };

        let mut cache = self.sorted_rows.borrow_mut();
        let cached = cache[self.position.view as usize].entry(self.sort_index());
        let rows = cached.or_insert_with(|| {
            let mut rows = self.main_rows();
            key.sort(&mut rows, self.summary());
            rows
        });
        rows.clone()
    }

    /// The rows of the main pane, in the order of the summary or the detail.
    fn main_rows(&self) -> Vec<Row> {
        let summary = self.summary();
        match self.position.view {
            View::Threads | View::Counters => {
                rows_with_ids(summary.threads.iter().map(|thread| thread.id.into()))
            }
            View::Functions => function_rows(summary),
            View::Tree => self.tree_rows(summary.tree()),
            View::Flame => Vec::new(),
            View::Locks => rows_with_ids(summary.locks.iter().map(|lock| lock.object.into())),
            View::Heap => rows_with_ids(summary.sites.iter().map(|site| site.stack.into())),
            View::Source => numbered_rows(self.listing(pane::MAIN).len()),
            View::Time => {
                let stalls = summary.diagnosis.stalls.iter();
                rows_with_ids(
                    stalls.map(|it| FxBuildHasher.hash_one((it.cell.thread, it.time.start))),
                )
            }
            View::Tasks => {
                let id_of = |TaskRow { pid, group, .. }: &TaskRow| {
                    FxBuildHasher.hash_one((pid, group.stack, group.state, group.creator))
                };
                rows_with_ids(summary.tasks.iter().map(id_of))
            }
            View::Calls => {
                let probes = summary.probes.iter();
                rows_with_ids(probes.map(|it| FxBuildHasher.hash_one((it.probe, &it.name))))
            }
            View::Stacks => match self.detail() {
                Some(detail) => rows_with_ids(detail.stacks.iter().map(|stack| stack.id)),
                None => Vec::new(),
            },
        }
    }

    /// The rows of any pane but the main one.
    fn side_rows(&self, pane: usize) -> Vec<Row> {
        match self.position.view {
            View::Functions => self.caller_or_callee_rows(pane),
            View::Locks => self.holder_or_waiter_rows(pane),
            View::Source => numbered_rows(self.listing(pane::INSTRUCTIONS).len()),
            View::Calls => numbered_rows(self.stacks_of_probe().len()),
            _ => numbered_rows(self.frames().len()),
        }
    }

    /// The selected row of the Calls view.
    pub fn selected_probe(&self) -> Option<&ProbeRow> {
        Some(&self.summary().probes[self.main_row()?.index])
    }

    /// The stack of each row in the second pane of the Calls view.
    pub fn stacks_of_probe(&self) -> Vec<StackId> {
        match self.selected_probe() {
            Some(row) if row.slowest.is_empty() => row.sites.iter().map(|it| it.stack).collect(),
            Some(row) => row.slowest.iter().map(|it| it.stack).collect(),
            None => Vec::new(),
        }
    }

    fn caller_or_callee_rows(&self, pane: usize) -> Vec<Row> {
        let Some(function) = self.selected_function() else {
            return Vec::new();
        };

        let flat = &self.summary().flat;
        let row = |(label, value): (Label, u64)| row_with_value(Row::id_of(label), value);
        match pane {
            pane::CALLERS => flat.callers(function.into()).map(row).collect(),
            _ => flat.callees(function.into()).map(row).collect(),
        }
    }

    fn holder_or_waiter_rows(&self, pane: usize) -> Vec<Row> {
        let summary = self.summary();
        let Some(row) = self.main_row() else {
            return Vec::new();
        };
        let lock = &summary.locks[row.index];
        let stacks = match pane {
            pane::HOLDERS => &lock.holders,
            _ => &lock.waiters,
        };

        // Stacks that would read the same share one row, and the first of them stands for it.
        let profile = &*summary.profile;
        let mut first_by_text = FxHashMap::default();
        let merged = stacks.iter().take(MAX_LOCK_STACKS).map(|&(stack, value)| {
            let text = summary.names.brief_stack(profile, stack, LOCK_STACK_CALLS);
            (*first_by_text.entry(text).or_insert(stack), value)
        });
        sums::ranked(merged)
            .into_iter()
            .map(|(stack, value)| row_with_value(stack.into(), value))
            .collect()
    }

    /// The frames of the selected row's stack, in the views that show one below their main pane.
    pub fn frames(&self) -> Vec<Line> {
        let Some(stack) = self.selected_stack() else {
            return Vec::new();
        };
        let frames = self.summary().profile.code.lines_of(stack);
        frames.take(MAX_FRAMES).copied().collect()
    }

    fn selected_stack(&self) -> Option<StackId> {
        let summary = self.summary();
        let index = self.main_row()?.index;
        match self.position.view {
            View::Threads => Some(summary.threads[index].place?.stack),
            View::Heap => Some(summary.sites[index].stack),
            View::Tasks => Some(summary.tasks[index].group.stack),
            View::Stacks => Some(self.detail()?.stacks[index].stack),
            _ => None,
        }
    }

    /// The lines of one of the Source view's panes: source code, or instructions.
    pub fn listing(&self, pane: usize) -> Vec<&annotate::Row> {
        let Some(annotation) = self.detail().and_then(|detail| detail.annotation.as_ref()) else {
            return Vec::new();
        };
        let listings = match pane {
            pane::MAIN => annotation.sources.as_slice(),
            _ => annotation.instructions.as_slice(),
        };
        listings.iter().flat_map(|listing| &listing.rows).collect()
    }

    /// Whether the Tree view shows a node's children.
    pub fn is_open(&self, paths: &KeyedTree, node: usize) -> bool {
        if let Some(&is_open) = self.folds.get(&paths.ids[node]) {
            return is_open;
        }

        let parent = paths.tree.nodes[node].parent;
        let is_only_child = parent != ROOT && paths.tree.children[parent].len() == 1;
        let is_top_down = self.summary().bottom_up.is_none();
        let is_heavy = paths.total(node) >= paths.total(ROOT) / OPEN_FROM;
        is_only_child || (is_top_down && is_heavy)
    }

    /// The nodes that are in sight, depth first. A call is indented only where the tree branches,
    /// so that deep stacks fit.
    fn tree_rows(&self, paths: &KeyedTree) -> Vec<Row> {
        let tree = &paths.tree;
        let children_of = |node: usize, indent: usize| {
            tree.children[node].iter().rev().map(move |&child| Row {
                indent,
                ..Row::new(paths.ids[child], child)
            })
        };

        let mut rows = Vec::new();
        let mut pending: Vec<Row> = children_of(ROOT, 0).collect();
        while let Some(row) = pending.pop() {
            rows.push(row);

            let node = row.index;
            if self.is_open(paths, node) {
                let has_siblings = tree.children[tree.nodes[node].parent].len() > 1;
                let branches = has_siblings || tree.children[node].len() > 1;
                pending.extend(children_of(node, row.indent + usize::from(branches)));
            }
        }
        rows
    }

    /// Whether a row has something that the search matches. Frames and lines of source are left to
    /// the caller, who has their list at hand: making it anew for each row would be slow.
    pub fn is_match(&self, pane: usize, row: Row) -> bool {
        let search = &self.search;
        if !search.is_active() {
            return false;
        }

        let summary = self.summary();
        match (self.position.view, pane) {
            (View::Threads | View::Counters, pane::MAIN) => self.matches_thread(row),
            (View::Functions, _) => row.function().is_some_and(|id| search.matches_function(id)),
            (View::Tree, _) => search.matches_function(summary.tree().tree.nodes[row.index].label),
            (View::Locks, pane::MAIN) => {
                search.matches_text(&summary.profile.waits.objects[row.object()].title())
            }
            (View::Locks, _) | (View::Heap, pane::MAIN) => self.matches_stack(row.stack()),
            (View::Stacks, pane::MAIN) => self
                .detail()
                .is_some_and(|detail| self.matches_stack(detail.stacks[row.index].stack)),
            (View::Tasks, pane::MAIN) => {
                let row = &summary.tasks[row.index];
                self.matches_stack(row.group.stack)
                    || search.matches_text(&row.activity(&summary.profile))
            }
            (View::Calls, pane::MAIN) => search.matches_text(&summary.probes[row.index].name),
            (View::Time, _) => self.matches_stack(summary.diagnosis.stalls[row.index].cell.stack),
            _ => false,
        }
    }

    /// A thread matches by its name, its id, its latest stack or what it waits for.
    fn matches_thread(&self, row: Row) -> bool {
        let search = &self.search;
        let profile = &self.summary().profile;
        let thread = &profile.threads[row.thread()];
        if search.matches_text(&thread.name) || search.text == thread.tid.to_string() {
            return true;
        }

        let Some(latest) = self.summary().threads[row.index].place else {
            return false;
        };
        self.matches_stack(latest.stack)
            || search.matches_text(&profile.waits.describe(latest.state))
    }
}

fn function_rows(summary: &Summary) -> Vec<Row> {
    let Some(changes) = &summary.changes else {
        return rows_with_ids(summary.flat.rows.iter().map(|row| Row::id_of(row.label)));
    };
    let ids = (FIRST_BASE_ONLY_ID..)
        .zip(changes)
        .map(|(spare_id, change)| change.label.map_or(spare_id, Row::id_of));
    rows_with_ids(ids)
}

fn rows_with_ids(ids: impl Iterator<Item = u64>) -> Vec<Row> {
    let row = |(index, id)| Row::new(id, index);
    ids.enumerate().map(row).collect()
}

/// Rows that have no identity but their number.
fn numbered_rows(count: usize) -> Vec<Row> {
    rows_with_ids(0..count as u64)
}

fn row_with_value(id: u64, value: u64) -> Row {
    Row {
        value,
        ..Row::new(id, id as usize)
    }
}
