//! Where the user is: the view, the pane, and the row under the cursor.

use crate::ui::data::Subject;
use crate::ui::data::window::Window;
use rstack_tools::analysis::names::Label;
use rstack_tools::model::{FunctionId, ObjectId, StackId, ThreadId};
use rstack_tools::profile::Line;
use std::cell::Cell;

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
    Time,
    /// This view has a tab only where there are tasks.
    Tasks,
    /// This view has a tab only where there are probes.
    Calls,
    /// This view has no tab. It is reached only by drilling.
    Stacks,
}

impl View {
    pub const TABS: [View; 11] = [
        View::Threads,
        View::Functions,
        View::Tree,
        View::Flame,
        View::Locks,
        View::Heap,
        View::Counters,
        View::Source,
        View::Time,
        View::Tasks,
        View::Calls,
    ];
    pub const COUNT: usize = View::TABS.len() + 1;

    pub fn pane_count(self) -> usize {
        match self {
            View::Functions | View::Locks => 3,
            View::Threads
            | View::Heap
            | View::Source
            | View::Tasks
            | View::Calls
            | View::Stacks => 2,
            View::Tree | View::Flame | View::Counters | View::Time => 1,
        }
    }

    /// Whether it is right for a run of many processes, which knows nothing of a thread between its
    /// samples.
    pub fn needs_only_cpu_time(self) -> bool {
        matches!(
            self,
            View::Functions | View::Tree | View::Flame | View::Source | View::Stacks
        )
    }

    /// Whether the second pane lists the frames of the selected row's stack.
    pub fn has_frames(self) -> bool {
        matches!(
            self,
            View::Threads | View::Heap | View::Tasks | View::Stacks
        )
    }
}

/// The numbers of a view's panes, from left to right. A pane is a list that the keys can move in.
pub mod pane {
    pub const MAX_COUNT: usize = 3;

    /// The first pane of every view. In the Source view it has the lines of source.
    pub const MAIN: usize = 0;
    /// In the Threads, Heap, Tasks and Stacks views.
    pub const FRAMES: usize = 1;
    /// In the Functions view.
    pub const CALLERS: usize = 1;
    pub const CALLEES: usize = 2;
    /// In the Locks view.
    pub const HOLDERS: usize = 1;
    pub const WAITERS: usize = 2;
    /// In the Calls view: the slowest calls of a function, or else the stacks of the hits.
    pub const HITS: usize = 1;
    /// In the Source view.
    pub const INSTRUCTIONS: usize = 1;
}

/// The id of a call tree's root. A flame graph that is zoomed to it shows everything.
pub const ROOT_ID: u64 = 0;

/// What the screen shows. Esc goes back to an earlier position.
#[derive(Clone)]
pub struct Position {
    pub view: View,
    /// The pane that the keys move in.
    pub pane: usize,
    /// Whose stacks the Stacks view shows.
    pub stacks_of: Option<Subject>,
    /// What the Source view shows.
    pub source: Option<SourceLocation>,
    /// The id of the node that the flame graph is zoomed to.
    pub zoom: u64,
}

/// A function to show in the Source view, and the line that led there, if one did.
#[derive(Clone, Copy, PartialEq)]
pub struct SourceLocation {
    pub function: FunctionId,
    pub line: Option<u32>,
}

impl SourceLocation {
    pub fn of_function(function: FunctionId) -> SourceLocation {
        SourceLocation {
            function,
            line: None,
        }
    }

    pub fn of_frame(frame: &Line) -> SourceLocation {
        SourceLocation {
            function: frame.function,
            line: frame.line,
        }
    }
}

/// One step of the history: what Esc restores.
pub struct Visit {
    pub position: Position,
    /// The thread that was singled out.
    pub thread: Option<ThreadId>,
    /// The window to return to, if the drill changed it.
    pub window: Option<Window>,
    /// The metric to return to, if the drill changed it.
    pub metric: Option<String>,
}

/// The selection and the scrolling of one pane.
#[derive(Clone, Default)]
pub struct Cursor {
    /// The id of the selected row. It is `None` until the user has moved.
    pub chosen: Option<u64>,
    /// The first row on the screen.
    pub top: Cell<usize>,
}

/// One row of a pane.
#[derive(Clone, Copy)]
pub struct Row {
    /// The id stays the same when new figures reorder the rows. Depending on the pane, it is a
    /// thread, a lock, a stack, a function, a node's id or the row's number.
    pub id: u64,
    /// Where the row's data is: an index into a list of the summary or the detail, or a node.
    pub index: usize,
    /// The value of a caller, a callee, a holder or a waiter, which no such list has.
    pub value: u64,
    /// How many levels a row of the tree is indented.
    pub indent: usize,
}

impl Row {
    pub fn new(id: u64, index: usize) -> Row {
        Row {
            id,
            index,
            value: 0,
            indent: 0,
        }
    }

    /// The id of a function's row. The UI's trees have no other labels below their roots.
    pub fn id_of(label: Label) -> u64 {
        label.function_id().map_or(u64::MAX, u64::from)
    }

    pub fn thread(self) -> ThreadId {
        ThreadId(self.id as u32)
    }

    pub fn object(self) -> ObjectId {
        ObjectId(self.id as u32)
    }

    pub fn stack(self) -> StackId {
        StackId(self.id as u32)
    }

    /// Returns `None` for a function that only the base of a diff has.
    pub fn function(self) -> Option<FunctionId> {
        self.id.try_into().ok().map(FunctionId)
    }
}
