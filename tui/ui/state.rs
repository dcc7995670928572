//! What the user has chosen. A selection follows its thread, function or lock, not its row.

use super::data::detail::Detail;
use super::data::summary::{self, Scope, Summary};
use super::data::{Data, Query, Subject};
use ratatui::layout::Rect;
use regex::Regex;
use rstack_tools::analysis::names::Label;
use rstack_tools::export::Format;
use rstack_tools::model::{FunctionId, ObjectId, StackId, Table, ThreadId};
use rustc_hash::FxHashMap;
use std::cell::{Cell, RefCell};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum View {
    Threads,
    Functions,
    Tree,
    Flame,
    Locks,
    Heap,
    Counters,
    Source,
    /// Reached by drilling only.
    Stacks,
}

impl View {
    pub const TABS: [View; 8] = [
        View::Threads,
        View::Functions,
        View::Tree,
        View::Flame,
        View::Locks,
        View::Heap,
        View::Counters,
        View::Source,
    ];
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Connection {
    Attached,
    Detaching,
    Detached,
    Exited,
    Recording,
}

/// The place in one list.
#[derive(Clone, Default)]
pub struct Cursor {
    pub chosen: Option<u64>,
    /// The first row on the screen.
    pub top: Cell<usize>,
}

/// Where the user is. Esc goes back to an earlier one.
#[derive(Clone)]
pub struct Place {
    pub view: View,
    /// Which of the view's lists the keys move in.
    pub pane: usize,
    /// Whose stacks the Stacks view shows.
    pub stacks_of: Option<Subject>,
    /// The function in the Source view, and the line that led there.
    pub source: Option<(FunctionId, Option<u32>)>,
    /// The node that the flame graph is zoomed to.
    pub zoom: u64,
}

pub struct Visit {
    pub place: Place,
    pub thread: Option<ThreadId>,
    /// The metric to return to, if the drill changed it.
    pub metric: Option<String>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Prompt {
    Search,
    Threads,
    Path(Format),
}

#[derive(Clone, PartialEq)]
pub enum Overlay {
    Help,
    /// With what has been typed, and for the two that act as one types, what was in force before.
    Prompt(Prompt, String, String),
    Export(usize),
    ConfirmHeap,
    /// A title and lines.
    Text(String, Vec<String>),
}

/// What a click on part of the screen does.
#[derive(Clone, Copy)]
pub enum Target {
    Tab(View),
    Pane(usize),
    Row(usize, u64),
    Sort(usize),
    Finding(usize),
    Key(crossterm::event::KeyCode),
}

pub struct State {
    pub place: Place,
    pub history: Vec<Visit>,
    pub scope: Scope,
    pub data: Data,
    pub connection: Connection,
    pub is_paused: bool,
    pub is_tracking_heap: bool,
    pub colour: bool,
    pub overlay: Option<Overlay>,
    /// The first line of the overlay that is on the screen.
    pub overlay_top: Cell<usize>,
    /// Shown in place of the keys until the next one is pressed.
    pub message: Option<String>,
    pub download: Option<String>,
    /// The share of a CPU that rtop takes.
    pub own_cpu: Option<f64>,
    /// The finding that `!` leads to next.
    pub next_finding: usize,
    pub search: String,
    pub matcher: Option<Regex>,
    /// By function: whether it matches the search.
    pub matching: Table<FunctionId, bool>,
    /// By view, and then by pane.
    pub cursors: [[Cursor; 3]; 9],
    /// By view: the column that its list is sorted by.
    pub sorts: [usize; 9],
    /// By view and column: the rows of this summary, once sorted. A drawing asks for them many
    /// times.
    pub sorted: RefCell<[FxHashMap<usize, Vec<Row>>; 9]>,
    /// The nodes of the tree that the user has opened or closed.
    pub folds: FxHashMap<u64, bool>,
    /// From the last drawing: the rows of the list in focus, the screen's width, and what can be
    /// clicked.
    pub page: Cell<usize>,
    pub width: Cell<u16>,
    pub targets: RefCell<Vec<(Rect, Target)>>,
}

impl State {
    pub fn new(data: Data, connection: Connection, colour: bool) -> State {
        State {
            place: Place {
                view: View::Threads,
                pane: 0,
                stacks_of: None,
                source: None,
                zoom: 0,
            },
            history: Vec::new(),
            scope: data.query.scope.clone(),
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
            search: String::new(),
            matcher: None,
            matching: Table::default(),
            cursors: Default::default(),
            sorts: [0; 9],
            sorted: RefCell::default(),
            folds: FxHashMap::default(),
            page: Cell::new(1),
            width: Cell::new(80),
            targets: RefCell::default(),
        }
    }

    pub fn summary(&self) -> &Summary {
        &self.data.summary
    }

    /// What has to be worked out for the screen.
    pub fn query(&self) -> Query {
        let subject = match self.place.view {
            View::Stacks => self.place.stacks_of,
            View::Source => self
                .place
                .source
                .map(|(function, _)| Subject::Function(function)),
            _ => None,
        };
        Query {
            scope: self.scope.clone(),
            subject,
            is_paused: self.is_paused,
        }
    }

    /// The figures on the screen are still those of an earlier choice.
    pub fn is_waiting(&self) -> bool {
        self.query() != self.data.query
    }

    /// `None` until the one that was asked for has come.
    pub fn detail(&self) -> Option<&Detail> {
        (self.query().subject == self.data.query.subject).then_some(&self.data.detail)
    }

    pub fn show(&mut self, data: Data) {
        let is_new = !std::sync::Arc::ptr_eq(
            &std::mem::replace(&mut self.data, data).summary,
            &self.data.summary,
        );
        if is_new {
            self.sorted.take();
            self.search_for(self.search.clone());
        }
    }

    pub fn search_for(&mut self, text: String) {
        self.matcher = summary::matcher(&text);
        let summary = self.summary();
        let matches = |matcher: &Regex| {
            summary
                .profile
                .code
                .functions
                .ids()
                .map(|label| matcher.is_match(summary.names.of(label)))
                .collect()
        };
        (self.matching, self.search) =
            (self.matcher.as_ref().map(matches).unwrap_or_default(), text);
    }

    pub fn matches(&self, label: impl Into<Label>) -> bool {
        let function = label.into().function_id();
        function.and_then(|function| self.matching.get(function)) == Some(&true)
    }

    pub fn matches_text(&self, text: &str) -> bool {
        self.matcher
            .as_ref()
            .is_some_and(|matcher| matcher.is_match(text))
    }

    pub fn matches_stack(&self, stack: StackId) -> bool {
        self.matcher.is_some()
            && self
                .summary()
                .profile
                .code
                .lines_of(stack)
                .take(256)
                .any(|line| self.matches(line.function))
    }

    pub fn cursor(&self, pane: usize) -> &Cursor {
        &self.cursors[self.place.view as usize][pane]
    }

    pub fn choose(&mut self, pane: usize, id: Option<u64>) {
        let cursors = &mut self.cursors[self.place.view as usize];
        // The other panes are about what is chosen in the first.
        if pane == 0 && cursors[0].chosen != id && self.place.view != View::Source {
            cursors[1..].fill(Cursor::default());
        }
        cursors[pane].chosen = id;
    }

    pub fn sort(&self) -> usize {
        self.sorts[self.place.view as usize]
    }
}

#[derive(Clone, Copy)]
pub struct Row {
    /// Its identity.
    pub id: u64,
    /// Where its data is: an index into the summary's or the detail's list, a node, a function or a
    /// stack.
    pub index: usize,
    /// Its value where that is not to be found there, or its indentation in the tree.
    pub extra: u64,
}

/// Which of these a row's identity is depends on its list.
impl Row {
    pub fn thread(self) -> ThreadId {
        ThreadId(self.id as u32)
    }

    pub fn object(self) -> ObjectId {
        ObjectId(self.id as u32)
    }

    pub fn stack(self) -> StackId {
        StackId(self.id as u32)
    }

    /// `None` for a function that only the base has.
    pub fn function(self) -> Option<FunctionId> {
        self.id.try_into().ok().map(FunctionId)
    }

    /// The identity of a function's row. The UI's trees have no other labels below their roots.
    pub fn id_of(label: Label) -> u64 {
        label.function_id().map_or(u64::MAX, u64::from)
    }
}
