//! What the user has chosen. A selection follows its thread, function or lock, not its row.
//!
//! The keys change the state, and the views read it. `rows`, `moves`, `flame` and `zoom` add
//! methods to it.

mod position;

pub use position::{Cursor, Position, ROOT_ID, Row, SourceLocation, View, Visit, pane};

use super::data::detail::Detail;
use super::data::summary::{self, Scope, Summary};
use super::data::{Figures, Query, Subject};
use crossterm::event::KeyCode;
use ratatui::layout::Rect;
use regex::Regex;
use rstack_tools::analysis::names::Label;
use rstack_tools::export::Format;
use rstack_tools::model::{FunctionId, Micros, StackId, Table};
use rustc_hash::FxHashMap;
use std::cell::{Cell, RefCell};
use std::sync::Arc;

/// How many of a stack's innermost frames a search looks at.
const MAX_SEARCHED_FRAMES: usize = 256;
/// The width of the screen that is assumed until the first drawing.
const INITIAL_WIDTH: u16 = 80;

/// How rtop stands to the process that it shows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Connection {
    Attached,
    Detaching,
    Detached,
    Exited,
    /// There is no process: a recording has been opened.
    Recording,
}

/// What takes the keys in place of the view.
#[derive(Clone, PartialEq)]
pub enum Overlay {
    Help,
    Prompt(Prompt),
    /// The menu of export formats, with the index of the selected one.
    Export(usize),
    ConfirmHeap,
    /// A title and lines.
    Text(String, Vec<String>),
}

/// A line that the user is typing.
#[derive(Clone, PartialEq)]
pub struct Prompt {
    pub kind: PromptKind,
    pub typed: String,
    /// What Esc restores. A search and a thread filter take effect while they are typed.
    pub previous: String,
}

#[derive(Clone, Copy, PartialEq)]
pub enum PromptKind {
    Search,
    ThreadFilter,
    ExportPath(Format),
}

/// What a click on a part of the screen refers to.
#[derive(Clone, Copy)]
pub enum ClickTarget {
    Tab(View),
    Pane(usize),
    Row {
        pane: usize,
        id: u64,
    },
    /// A heading, with its index among the view's sort keys.
    Sort(usize),
    Finding(usize),
    /// A moment on a timeline.
    Moment(Micros),
    /// A click here does the same as this key.
    Key(KeyCode),
}

pub struct ClickArea {
    pub area: Rect,
    pub target: ClickTarget,
}

/// What the last drawing has left for the keys and the mouse. Drawing only borrows the state, so
/// these are cells.
pub struct Geometry {
    pub screen_width: Cell<u16>,
    /// How many rows the pane in focus shows.
    pub page_rows: Cell<usize>,
    /// Where areas overlap, the later one counts.
    pub click_areas: RefCell<Vec<ClickArea>>,
}

#[derive(Default)]
pub struct Search {
    pub text: String,
    /// `None` while there is no search.
    matcher: Option<Regex>,
    matching_functions: Table<FunctionId, bool>,
}

impl Search {
    fn new(text: String, summary: &Summary) -> Search {
        let matcher = summary::matcher(&text);
        let mut matching_functions = Table::default();
        if let Some(matcher) = &matcher {
            let functions = summary.profile.code.functions.ids();
            matching_functions = functions
                .map(|function| matcher.is_match(summary.names.of(function)))
                .collect();
        }
        Search {
            text,
            matcher,
            matching_functions,
        }
    }

    pub fn is_active(&self) -> bool {
        self.matcher.is_some()
    }

    pub fn matches_function(&self, label: impl Into<Label>) -> bool {
        let function = label.into().function_id();
        function.is_some_and(|function| self.matching_functions.get(function) == Some(&true))
    }

    pub fn matches_text(&self, text: &str) -> bool {
        let matcher = self.matcher.as_ref();
        matcher.is_some_and(|matcher| matcher.is_match(text))
    }
}

pub struct State {
    pub position: Position,
    pub history: Vec<Visit>,
    pub scope: Scope,
    pub search: Search,
    pub data: Figures,
    pub connection: Connection,
    pub is_paused: bool,
    pub is_tracking_heap: bool,
    pub colour: bool,
    pub overlay: Option<Overlay>,
    /// The first line of the overlay that is on the screen.
    pub overlay_top: Cell<usize>,
    /// A message takes the place of the key hints until the next key is pressed.
    pub message: Option<String>,
    /// The progress of a download from debuginfod.
    pub download: Option<String>,
    /// The share of a CPU that rtop takes.
    pub own_cpu: Option<f64>,
    /// The finding that `!` leads to next.
    pub next_finding: usize,
    /// The cursors by view, and then by pane.
    pub cursors: [[Cursor; pane::MAX_COUNT]; View::COUNT],
    /// For each view, which of its sort keys is in force.
    pub sort_indices: [usize; View::COUNT],
    /// The main pane's rows for this summary, by view and sort index. They are kept because one
    /// drawing asks for them many times.
    pub sorted_rows: RefCell<[FxHashMap<usize, Vec<Row>>; View::COUNT]>,
    /// The ids of the tree's nodes that the user has opened (`true`) or closed (`false`).
    pub folds: FxHashMap<u64, bool>,
    pub geometry: Geometry,
}

impl State {
    pub fn new(data: Figures, connection: Connection, colour: bool) -> State {
        State {
            position: Position {
                view: View::Threads,
                pane: pane::MAIN,
                stacks_of: None,
                source: None,
                zoom: ROOT_ID,
            },
            history: Vec::new(),
            scope: data.query.scope.clone(),
            search: Search::default(),
            data,
            connection,
            is_paused: false,
            is_tracking_heap: false,
            colour,
            overlay: None,
            overlay_top: Cell::new(0),
            message: None,
            download: None,
            own_cpu: None,
            next_finding: 0,
            cursors: Default::default(),
            sort_indices: [0; View::COUNT],
            sorted_rows: RefCell::default(),
            folds: FxHashMap::default(),
            geometry: Geometry {
                screen_width: Cell::new(INITIAL_WIDTH),
                page_rows: Cell::new(1),
                click_areas: RefCell::default(),
            },
        }
    }

    pub fn summary(&self) -> &Summary {
        &self.data.summary
    }

    /// The views that have a tab, in their order.
    pub fn tabs(&self) -> Vec<View> {
        let profile = &self.summary().profile;
        let has_tab = |view: &View| match view {
            _ if profile.run.is_of_many => view.needs_only_cpu_time(),
            View::Tasks => profile.tasks.have_been_seen(),
            View::Calls => !profile.probes.all.is_empty(),
            _ => true,
        };
        View::TABS.into_iter().filter(has_tab).collect()
    }

    pub fn is_attached(&self) -> bool {
        self.connection == Connection::Attached
    }

    /// What the worker has to compute for the screen.
    pub fn query(&self) -> Query {
        let source = self.position.source;
        let subject = match self.position.view {
            View::Stacks => self.position.stacks_of,
            View::Source => source.map(|source| Subject::Function(source.function)),
            _ => None,
        };
        Query {
            scope: Scope {
                has_long_timelines: self.position.view == View::Time,
                ..self.scope.clone()
            },
            subject,
            is_paused: self.is_paused,
        }
    }

    /// Whether the figures on the screen are still those of an earlier choice.
    pub fn is_waiting(&self) -> bool {
        self.query() != self.data.query
    }

    /// Returns `None` until the detail that was asked for has come.
    pub fn detail(&self) -> Option<&Detail> {
        let has_come = self.query().subject == self.data.query.subject;
        has_come.then_some(&self.data.detail)
    }

    /// Takes in new figures from the worker.
    pub fn show(&mut self, data: Figures) {
        let is_new_summary = !Arc::ptr_eq(&self.data.summary, &data.summary);
        self.data = data;

        if is_new_summary {
            self.sorted_rows.take();
            self.search_for(self.search.text.clone());
        }
    }

    /// An empty text lifts the search.
    pub fn search_for(&mut self, text: String) {
        self.search = Search::new(text, self.summary());
    }

    /// Whether the search matches a function of this stack.
    pub fn matches_stack(&self, stack: StackId) -> bool {
        if !self.search.is_active() {
            return false;
        }
        let frames = self.summary().profile.code.lines_of(stack);
        frames
            .take(MAX_SEARCHED_FRAMES)
            .any(|frame| self.search.matches_function(frame.function))
    }

    pub fn cursor(&self, pane: usize) -> &Cursor {
        &self.cursors[self.position.view as usize][pane]
    }

    /// Selects the row with this id, or with `None` the pane's default row.
    pub fn choose(&mut self, pane: usize, id: Option<u64>) {
        let view = self.position.view;
        let cursors = &mut self.cursors[view as usize];

        // Except in the Source view, the other panes describe the row selected in the main one.
        if pane == pane::MAIN && cursors[pane].chosen != id && view != View::Source {
            cursors[pane::MAIN + 1..].fill(Cursor::default());
        }
        cursors[pane].chosen = id;
    }

    pub fn sort_index(&self) -> usize {
        self.sort_indices[self.position.view as usize]
    }
}
