//! Getting about: within a list, to the next match, into a row and back out.

use super::data::Subject;
use super::state::{Cursor, State, View, Visit};
use rstack_tools::analysis::own_code::{is_own, is_own_function};
use rstack_tools::analysis::tree::ROOT;
use rstack_tools::model::metric::{HeapMetric, WALL};
use rstack_tools::model::{FunctionId, MetricId, StackId};
use std::sync::Arc;

const MAX_HISTORY: usize = 100;

impl State {
    pub fn move_by(&mut self, pane: usize, rows: isize) {
        if self.place.view == View::Flame {
            return self.climb(rows.clamp(-1000, 1000));
        }
        let list = self.list(pane);
        self.choose(
            pane,
            list.rows
                .get(list.selected.saturating_add_signed(rows))
                .or(list.rows.last())
                .map(|row| row.id),
        );
    }

    /// Left or right: to another pane or box, or folding the tree.
    pub fn move_across(&mut self, step: isize) {
        match self.place.view {
            View::Flame => self.sidestep(step),
            View::Tree => self.fold(step > 0),
            _ => {
                self.move_by(0, 0);
                self.place.pane = self
                    .place
                    .pane
                    .saturating_add_signed(step)
                    .min(self.panes() - 1);
            }
        }
    }

    fn fold(&mut self, opens: bool) {
        let (Some(row), summary) = (self.list(0).row(), Arc::clone(&self.data.summary)) else {
            return;
        };
        let (paths, node) = (summary.tree(), row.index);
        let has_children = !paths.tree.children[node].is_empty();
        let next = match opens {
            _ if has_children && self.is_open(paths, node) != opens => {
                self.folds.insert(row.id, opens).map_or(node, |_| node)
            }
            true => paths.tree.children[node].first().copied().unwrap_or(node),
            false => paths
                .ancestors(node)
                .next()
                .filter(|&parent| parent != ROOT)
                .unwrap_or(node),
        };
        self.choose(0, Some(paths.ids[next]));
    }

    /// The function under the cursor, and its line if the view has one.
    fn pointed_at(&self) -> Option<(FunctionId, Option<u32>)> {
        let (summary, pane) = (self.summary(), self.place.pane);
        let of_node = |paths: &super::data::summary::Paths, node: usize| {
            Some((paths.tree.nodes[node].label.function_id()?, None))
        };
        match self.place.view {
            View::Functions => Some((self.list(pane).row()?.function()?, None)),
            View::Tree => of_node(summary.tree(), self.list(0).row()?.index),
            View::Flame => {
                let flame = self.flame();
                of_node(&summary.top_down, flame.boxes[flame.selected].node)
            }
            View::Threads | View::Heap | View::Stacks => self
                .frames()
                .get(self.list(1).selected)
                .map(|line| (line.function, line.line)),
            View::Locks => {
                let lines = || {
                    self.list(pane.max(1))
                        .row()
                        .into_iter()
                        .flat_map(|row| summary.profile.code.lines_of(row.stack()))
                };
                lines()
                    .find(|line| is_own(&summary.profile, line))
                    .or(lines().next())
                    .map(|line| (line.function, line.line))
            }
            View::Counters | View::Source => None,
        }
    }

    pub fn switch_to(&mut self, view: View) {
        if view == View::Source && self.place.view != view {
            let (profile, rows) = (&self.summary().profile, &self.summary().flat.rows);
            let functions = || rows.iter().filter_map(|row| row.label.function_id());
            let hottest = functions()
                .find(|&function| is_own_function(profile, function))
                .or(functions().next());
            let hottest = hottest.map(|function| (function, None));
            self.aim_source(self.pointed_at().or(self.place.source).or(hottest));
        }
        (self.place.view, self.place.pane) = (view, 0);
    }

    fn aim_source(&mut self, source: Option<(FunctionId, Option<u32>)>) {
        if std::mem::replace(&mut self.place.source, source) != source {
            self.cursors[View::Source as usize] = Default::default();
        }
    }

    fn remember_place(&mut self) {
        self.history
            .drain(..(self.history.len() + 1).saturating_sub(MAX_HISTORY));
        self.history.push(Visit {
            place: self.place.clone(),
            thread: self.scope.thread,
            metric: None,
        });
    }

    /// An allocation site has no wall-clock time to show, and a thread or a lock nothing of the
    /// heap.
    fn suit_metric(&mut self, site: Option<StackId>) {
        let summary = self.summary();
        let profile = &*summary.profile;
        let value = |metric: MetricId| {
            summary
                .cells
                .iter()
                .filter(|&&cell| Some(profile.cells[cell].stack) == site)
                .map(|&cell| profile.value(metric, cell))
                .sum::<u64>()
        };
        let is_of_heap = profile.metrics[summary.metric].is_of_heap();
        let of_heap = [
            HeapMetric::InuseSpace,
            HeapMetric::AllocSpace,
            HeapMetric::MmapSpace,
        ]
        .into_iter()
        .filter_map(|which| profile.metrics.of_heap(which));
        let suited = match site {
            Some(_) => is_of_heap
                .then_some(summary.metric)
                .into_iter()
                .chain(of_heap)
                .find(|&metric| value(metric) > 0)
                .or(profile.metrics.of_heap(HeapMetric::InuseSpace)),
            None => is_of_heap.then_some(WALL),
        };
        if let Some(name) = suited.map(|metric| profile.metrics[metric].name.clone()) {
            let before = std::mem::replace(&mut self.scope.metric, name);
            self.history
                .last_mut()
                .into_iter()
                .for_each(|visit| visit.metric = Some(before.clone()));
        }
    }

    pub fn open(&mut self, subject: Subject) {
        self.remember_place();
        match subject {
            Subject::Thread(thread) => self.scope.thread = Some(thread),
            Subject::Site(stack) => self.suit_metric(Some(stack)),
            _ => self.suit_metric(None),
        }
        self.cursors[View::Stacks as usize] = <[Cursor; 3]>::default();
        (self.place.view, self.place.stacks_of) = (View::Stacks, Some(subject));
        self.place.pane = usize::from(matches!(subject, Subject::Site(_)));
    }

    /// Enter.
    pub fn drill(&mut self) {
        let (view, pane) = (self.place.view, self.place.pane);
        // The selection stays on this row, wherever the row moves.
        self.move_by(0, 0);
        match (view, pane, self.list(pane).row()) {
            (View::Threads | View::Counters, 0, Some(row)) => {
                self.open(Subject::Thread(row.thread()))
            }
            (View::Locks, 0, Some(row)) => self.open(Subject::Lock(row.object())),
            (View::Heap, 0, Some(row)) => self.open(Subject::Site(row.stack())),
            (View::Functions, 1.., Some(row)) => {
                self.choose(0, Some(row.id));
                self.place.pane = 0;
            }
            (View::Flame, ..) if self.flame().selected != 0 => {
                self.remember_place();
                self.place.zoom = self.cursor(0).chosen.unwrap_or(0);
            }
            (View::Stacks, 0, _) => {
                self.remember_place();
                self.place.pane = 1;
            }
            _ => {
                let Some(source) = self.pointed_at() else {
                    return;
                };
                let site = self
                    .list(0)
                    .row()
                    .filter(|_| view == View::Heap)
                    .map(|row| row.stack());
                self.remember_place();
                if matches!(view, View::Heap | View::Locks | View::Threads) {
                    self.suit_metric(site);
                }
                self.aim_source(Some(source));
                (self.place.view, self.place.pane) = (View::Source, 0);
            }
        }
    }

    /// Esc: one step back, and at the start it lifts the search and then the filters.
    pub fn back(&mut self) {
        match self.history.pop() {
            Some(Visit {
                place,
                thread,
                metric,
            }) => {
                (self.place, self.scope.thread) = (place, thread);
                self.scope.metric = metric.unwrap_or_else(|| self.scope.metric.clone());
            }
            None if self.place.pane > 0 => self.place.pane = 0,
            None if !self.search.is_empty() => self.search_for(String::new()),
            None => {
                (self.scope.thread, self.scope.pattern, self.place.zoom) = (None, String::new(), 0)
            }
        }
    }

    /// To the next match in that direction. With 0, the selection stays if it matches. Returns
    /// whether there is any.
    pub fn find(&mut self, step: isize) -> bool {
        if matches!(self.place.view, View::Tree | View::Flame) {
            return self.find_node(step);
        }
        let (pane, list) = (self.place.pane, self.list(self.place.pane));
        let (frames, lines, count) = (self.frames(), self.listing(pane), list.rows.len() as isize);
        let is_match = |index: usize| match self.place.view {
            View::Source => self.matches_text(&lines[index].text),
            View::Threads | View::Heap | View::Stacks if pane == 1 => {
                self.matches(frames[index].function)
            }
            _ => self.is_match(pane, list.rows[index]),
        };
        let at = |distance: isize| {
            (list.selected as isize + step + distance * if step < 0 { -1 } else { 1 })
                .rem_euclid(count) as usize
        };
        let found = (0..count).map(at).find(|&index| is_match(index));
        found
            .map(|index| self.choose(pane, Some(list.rows[index].id)))
            .is_some()
    }

    /// The matches of a tree are visited from the heaviest down, and brought into sight.
    fn find_node(&mut self, step: isize) -> bool {
        let (summary, is_flame) = (
            Arc::clone(&self.data.summary),
            self.place.view == View::Flame,
        );
        let paths = if is_flame {
            &summary.top_down
        } else {
            summary.tree()
        };
        let rank = |&node: &usize| (std::cmp::Reverse(paths.total(node)), node);
        let matching =
            || (1..paths.ids.len()).filter(|&node| self.matches(paths.tree.nodes[node].label));
        let now = self
            .cursor(0)
            .chosen
            .and_then(|id| paths.find(id))
            .filter(|&node| node != ROOT && self.matches(paths.tree.nodes[node].label));
        let next = match (now, step) {
            (Some(now), 1..) => matching()
                .filter(|node| rank(node) > rank(&now))
                .min_by_key(rank),
            (Some(now), -1) => matching()
                .filter(|node| rank(node) < rank(&now))
                .max_by_key(rank)
                .or_else(|| matching().max_by_key(rank)),
            _ => None,
        };
        let Some(node) = next.or_else(|| matching().min_by_key(rank)) else {
            return false;
        };
        self.choose(0, Some(paths.ids[node]));
        if !is_flame {
            self.folds.extend(
                paths
                    .ancestors(node)
                    .map(|ancestor| (paths.ids[ancestor], true)),
            );
            return true;
        }
        // A box that is too narrow to be drawn is zoomed to.
        for zoom in [self.place.zoom, 0, paths.ids[node]] {
            self.place.zoom = zoom;
            if self.flame().boxes.iter().any(|at| at.node == node) {
                break;
            }
        }
        true
    }
}
