//! Navigation: within a list, into a row and back out, and to the next match of the search.

use super::data::Subject;
use super::data::summary::KeyedTree;
use super::data::window::Window;
use super::flame;
use super::state::{ROOT_ID, SourceLocation, State, View, Visit, pane};
use rstack_tools::analysis::tree::ROOT;
use rstack_tools::model::metric::{HeapMetric, WALL};
use rstack_tools::model::{MetricId, StackId};
use std::cmp::Reverse;
use std::sync::Arc;

const MAX_HISTORY: usize = 100;

/// The metrics that an allocation site may be shown in, in the order of preference.
const SITE_METRICS: [HeapMetric; 3] = [
    HeapMetric::InuseSpace,
    HeapMetric::AllocSpace,
    HeapMetric::MmapSpace,
];

/// Which match of the search to go to.
#[derive(Clone, Copy)]
pub enum Seek {
    /// In a list, the selected row if it matches, or else the next match. In a tree, the heaviest.
    FromHere,
    Next,
    Previous,
}

// Moving within a view.
impl State {
    /// Moves the selection down, or up if `rows` is negative. With 0 it pins the selection to its
    /// row, so that it follows that row when the order changes.
    pub fn move_by(&mut self, pane: usize, rows: isize) {
        if self.position.view == View::Flame {
            let limit = flame::MAX_DEPTH as isize;
            return self.move_in_depth(rows.clamp(-limit, limit));
        }

        let list = self.list(pane);
        let index = list.selected.saturating_add_signed(rows);
        let row = list.rows.get(index).or(list.rows.last());
        self.choose(pane, row.map(|row| row.id));
    }

    /// Moves right, or left if `step` is negative: to another pane or box, or folding the tree.
    pub fn move_across(&mut self, step: isize) {
        match self.position.view {
            View::Flame => self.move_in_row(step),
            View::Tree => self.move_across_tree(step),
            View::Time => self.pan(step),
            view => {
                self.move_by(pane::MAIN, 0);
                let pane = self.position.pane.saturating_add_signed(step);
                self.position.pane = pane.min(view.pane_count() - 1);
            }
        }
    }

    /// Right opens a node and then goes to its first child. Left closes it and then goes to its
    /// parent.
    fn move_across_tree(&mut self, step: isize) {
        let Some(row) = self.main_row() else {
            return;
        };
        let summary = Arc::clone(&self.data.summary);
        let paths = summary.tree();
        let node = row.index;
        let children = &paths.tree.children[node];
        let opens = step > 0;

        let next = if !children.is_empty() && self.is_open(paths, node) != opens {
            self.folds.insert(row.id, opens);
            None
        } else if opens {
            children.first().copied()
        } else {
            let parent = paths.ancestors(node).next();
            parent.filter(|&parent| parent != ROOT)
        };
        self.choose(pane::MAIN, Some(paths.ids[next.unwrap_or(node)]));
    }
}

// Moving between views.
impl State {
    /// Goes to a tab, and leaves nothing for Esc to retrace.
    pub fn switch_to(&mut self, view: View) {
        if self.summary().profile.run.is_of_many && !view.needs_only_cpu_time() {
            self.message = Some("That view needs one process: go back with q, and attach".into());
            return;
        }
        if view == View::Source && self.position.view != view {
            let source = self.source_under_cursor().or(self.position.source);
            self.set_source(source.or_else(|| self.hottest_function()));
        }
        self.position.view = view;
        self.position.pane = pane::MAIN;
    }

    /// Does what Enter does: goes one step from the selected row towards the source.
    pub fn drill(&mut self) {
        let view = self.position.view;
        let pane = self.position.pane;
        self.move_by(pane::MAIN, 0);

        match (view, pane, self.list(pane).row()) {
            (View::Threads | View::Counters, pane::MAIN, Some(row)) => {
                self.open_stacks(Subject::Thread(row.thread()))
            }
            (View::Locks, pane::MAIN, Some(row)) => self.open_stacks(Subject::Lock(row.object())),
            (View::Heap, pane::MAIN, Some(row)) => self.open_stacks(Subject::Site(row.stack())),
            (View::Functions, pane::CALLERS | pane::CALLEES, Some(row)) => {
                self.choose(pane::MAIN, Some(row.id));
                self.position.pane = pane::MAIN;
            }
            (View::Calls, ..) => {
                if let Some(stack) = self.selected_stack_of_probe() {
                    self.open_stacks(Subject::Hit(stack));
                }
            }
            (View::Time, ..) => self.open_stall(),
            (View::Flame, ..) if !self.flame().is_top_selected() => {
                self.push_history();
                self.position.zoom = self.cursor(pane::MAIN).chosen.unwrap_or(ROOT_ID);
            }
            (View::Stacks, pane::MAIN, _) => {
                self.push_history();
                self.position.pane = pane::FRAMES;
            }
            _ => self.open_source(),
        }
    }

    /// Does what Esc does: goes one step back. At the start it lifts the search, then the filters.
    pub fn back(&mut self) {
        if let Some(visit) = self.history.pop() {
            self.position = visit.position;
            self.scope.thread = visit.thread;
            self.scope.window = visit.window.unwrap_or(self.scope.window);
            if let Some(metric) = visit.metric {
                self.scope.metric = metric;
            }
        } else if self.position.pane != pane::MAIN {
            self.position.pane = pane::MAIN;
        } else if !self.search.text.is_empty() {
            self.search_for(String::new());
        } else {
            self.scope.thread = None;
            self.scope.pattern.clear();
            if let Window::Span { .. } = self.scope.window {
                self.scope.window = Window::Whole;
            }
            self.position.zoom = ROOT_ID;
        }
    }

    /// Drills into the stacks of a thread, a lock or an allocation site.
    pub fn open_stacks(&mut self, subject: Subject) {
        self.push_history();
        match subject {
            Subject::Thread(thread) => self.scope.thread = Some(thread),
            Subject::Site(stack) => self.adapt_metric(Some(stack)),
            _ => self.adapt_metric(None),
        }

        self.cursors[View::Stacks as usize] = Default::default();
        self.position.view = View::Stacks;
        self.position.stacks_of = Some(subject);
        // A site has only one stack, so there is nothing to choose in the main pane.
        self.position.pane = match subject {
            Subject::Site(_) | Subject::Stack(_) | Subject::Hit(_) => pane::FRAMES,
            _ => pane::MAIN,
        };
    }

    /// Drills into the function under the cursor, if there is one.
    fn open_source(&mut self) {
        let Some(source) = self.source_under_cursor() else {
            return;
        };

        self.push_history();
        match self.position.view {
            View::Heap => self.adapt_metric(self.main_row().map(|row| row.stack())),
            View::Locks | View::Threads | View::Tasks => self.adapt_metric(None),
            _ => {}
        }

        self.set_source(Some(source));
        self.position.view = View::Source;
        self.position.pane = pane::MAIN;
    }

    fn set_source(&mut self, source: Option<SourceLocation>) {
        if self.position.source != source {
            self.position.source = source;
            self.cursors[View::Source as usize] = Default::default();
        }
    }

    fn push_history(&mut self) {
        if self.history.len() >= MAX_HISTORY {
            self.history.remove(0);
        }
        self.history.push(Visit {
            position: self.position.clone(),
            thread: self.scope.thread,
            window: None,
            metric: None,
        });
    }

    fn selected_stack_of_probe(&self) -> Option<StackId> {
        let selected = self.list(pane::HITS).selected;
        self.stacks_of_probe().get(selected).copied()
    }

    pub fn source_under_cursor(&self) -> Option<SourceLocation> {
        let summary = self.summary();
        let pane = self.position.pane;
        let function = match self.position.view {
            View::Functions => self.list(pane).row()?.function(),
            View::Tree => {
                let node = self.main_row()?.index;
                summary.tree().tree.nodes[node].label.function_id()
            }
            View::Flame => {
                let node = self.flame().selected_box().node;
                summary.top_down.tree.nodes[node].label.function_id()
            }
            View::Threads | View::Heap | View::Tasks | View::Stacks => {
                let selected = self.list(pane::FRAMES).selected;
                return self.frames().get(selected).map(SourceLocation::of_frame);
            }
            View::Locks => {
                // In the list of locks, the selected holder stands for the lock.
                let row = self.list(pane.max(pane::HOLDERS)).row()?;
                return self.source_of_stack(row.stack());
            }
            View::Time => return self.source_of_stack(self.selected_stall()?.cell.stack),
            View::Calls => return self.source_of_stack(self.selected_stack_of_probe()?),
            View::Counters | View::Source => None,
        };
        function.map(SourceLocation::of_function)
    }

    /// The innermost frame in the program's own code, or else the innermost of all.
    fn source_of_stack(&self, stack: StackId) -> Option<SourceLocation> {
        let profile = &self.summary().profile;
        let frames = || profile.code.lines_of(stack);
        let own = frames().find(|frame| frame.is_own);
        own.or(frames().next()).map(SourceLocation::of_frame)
    }

    /// The hottest function in the program's own code, or else the hottest of all.
    fn hottest_function(&self) -> Option<SourceLocation> {
        let summary = self.summary();
        let rows = &summary.flat.rows;
        let functions = || rows.iter().filter_map(|row| row.label.function_id());
        let own = functions().find(|&function| summary.profile.code.is_own(function));
        own.or(functions().next()).map(SourceLocation::of_function)
    }

    /// Changes the metric for a drill, until Esc. An allocation site has no wall-clock time to
    /// show, and a thread or a lock (`site` is `None`) has nothing of the heap.
    fn adapt_metric(&mut self, site: Option<StackId>) {
        let summary = self.summary();
        let metrics = &summary.profile.metrics;
        let metric = match site {
            Some(site) => self.metric_for_site(site),
            None if metrics[summary.metric].is_of_heap() => Some(WALL),
            None => None,
        };
        let Some(metric) = metric else {
            return;
        };

        let name = metrics[metric].name.clone();
        let previous = std::mem::replace(&mut self.scope.metric, name);
        if let Some(visit) = self.history.last_mut() {
            visit.metric = Some(previous);
        }
    }

    /// A metric of the heap in which the site has a value. The one in force is preferred.
    fn metric_for_site(&self, site: StackId) -> Option<MetricId> {
        let summary = self.summary();
        let profile = &*summary.profile;
        let has_value = |metric: MetricId| {
            let mut cells = summary.cells.iter();
            cells.any(|&cell| profile.cells[cell].stack == site && profile.value(metric, cell) > 0)
        };

        if profile.metrics[summary.metric].is_of_heap() && has_value(summary.metric) {
            return Some(summary.metric);
        }
        SITE_METRICS
            .into_iter()
            .filter_map(|which| profile.metrics.of_heap(which))
            .find(|&metric| has_value(metric))
            .or(profile.metrics.of_heap(HeapMetric::InuseSpace))
    }
}

// Moving among the matches of the search.
impl State {
    /// Selects a match, wrapping around at the ends. Returns whether there is any.
    pub fn select_match(&mut self, seek: Seek) -> bool {
        match self.position.view {
            View::Tree => self.select_match_in_tree(seek),
            View::Flame => self.select_match_in_flame(seek),
            _ => self.select_match_in_list(seek),
        }
    }

    fn select_match_in_list(&mut self, seek: Seek) -> bool {
        let view = self.position.view;
        let pane = self.position.pane;
        let list = self.list(pane);
        let frames = self.frames();
        let lines = self.listing(pane);
        let is_match = |index: usize| {
            if view == View::Source {
                self.search.matches_text(&lines[index].text)
            } else if view.has_frames() && pane == pane::FRAMES {
                self.search.matches_function(frames[index].function)
            } else {
                self.is_match(pane, list.rows[index])
            }
        };

        let count = list.rows.len() as isize;
        let index_after = |tried: isize| {
            let offset = match seek {
                Seek::FromHere => tried,
                Seek::Next => tried + 1,
                Seek::Previous => -(tried + 1),
            };
            (list.selected as isize + offset).rem_euclid(count) as usize
        };
        let Some(found) = (0..count).map(index_after).find(|&index| is_match(index)) else {
            return false;
        };

        self.choose(pane, Some(list.rows[found].id));
        true
    }

    /// Opens the match's ancestors, so that it is in sight.
    fn select_match_in_tree(&mut self, seek: Seek) -> bool {
        let summary = Arc::clone(&self.data.summary);
        let paths = summary.tree();
        let Some(node) = self.matching_node(paths, seek) else {
            return false;
        };

        self.choose(pane::MAIN, Some(paths.ids[node]));
        for ancestor in paths.ancestors(node) {
            self.folds.insert(paths.ids[ancestor], true);
        }
        true
    }

    /// Zooms out if the match is outside the zoom, and in to it if it is too narrow to be drawn.
    fn select_match_in_flame(&mut self, seek: Seek) -> bool {
        let paths = &self.summary().top_down;
        let Some(node) = self.matching_node(paths, seek) else {
            return false;
        };
        let id = paths.ids[node];

        self.choose(pane::MAIN, Some(id));
        for zoom in [self.position.zoom, ROOT_ID, id] {
            self.position.zoom = zoom;
            if self.flame().boxes.iter().any(|drawn| drawn.node == node) {
                break;
            }
        }
        true
    }

    /// The matches of a tree are visited from the heaviest down.
    fn matching_node(&self, paths: &KeyedTree, seek: Seek) -> Option<usize> {
        let is_match = |&node: &usize| {
            node != ROOT && self.search.matches_function(paths.tree.nodes[node].label)
        };
        let matches = || (0..paths.ids.len()).filter(is_match);
        let rank = |&node: &usize| (Reverse(paths.total(node)), node);

        let chosen = self.cursor(pane::MAIN).chosen;
        let current = chosen.and_then(|id| paths.find(id)).filter(is_match);
        let neighbour = match (current, seek) {
            (Some(current), Seek::Next) => {
                let lighter = matches().filter(|node| rank(node) > rank(&current));
                lighter.min_by_key(rank)
            }
            (Some(current), Seek::Previous) => {
                let heavier = matches().filter(|node| rank(node) < rank(&current));
                let lightest = || matches().max_by_key(rank);
                heavier.max_by_key(rank).or_else(lightest)
            }
            _ => None,
        };
        neighbour.or_else(|| matches().min_by_key(rank))
    }
}
