//! Tasks: the units of work that a runtime schedules by itself, and that have no thread while they wait.

use crate::model::script::{ScriptCall, ScriptPlace};
use crate::model::task::Runtime;
use crate::model::wait::{Kind, Object};
use crate::sys::Tid;
use crate::unwind::{End, Frame, Stack};
use rustc_hash::FxHashMap;
use std::ops::Range;
use std::sync::Arc;

/// At most so many tasks of one runtime are listed.
pub(super) const MAX_TASKS: usize = 1 << 22;

pub struct Task {
    pub runtime: Runtime,
    /// A goroutine's number, a tokio task's id, or the address of an asyncio task.
    pub id: u64,
    pub name: Option<String>,
    pub state: TaskState,
    /// The thread that runs it, by the id that this has in its own pid namespace.
    pub thread: Option<Tid>,
    /// The memory that it has for a stack of its own. It is empty if there is none.
    pub stack_memory: Range<u64>,
    pub stack: Arc<TaskStack>,
}

#[derive(PartialEq)]
pub enum TaskState {
    Running,
    /// It waits for a thread.
    Runnable,
    InSystemCall,
    Waiting(TaskWait),
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct TaskWait {
    pub object: Object,
    /// The runtime's own words, or the type of what is awaited.
    pub reason: Option<Arc<str>>,
    /// The id of the task whose end is awaited.
    pub task: Option<u64>,
}

/// Where a task is. The tasks of one listing that are in the same place share it.
pub struct TaskStack {
    pub stack: Stack,
    /// The statement that has started the task.
    pub creator: Option<Frame>,
    /// The runtime has started it for its own purposes.
    pub is_system: bool,
    pub key: StackKey,
}

/// What tells one [`TaskStack`] of a process from another, in any listing.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct StackKey {
    addresses: Vec<u64>,
    script: Vec<ScriptPlace>,
    creator: Option<u64>,
    end: &'static str,
}

/// The tasks of a process.
#[derive(Default)]
pub struct Listing {
    pub tasks: Vec<Task>,
    /// What could not be listed and why, a sentence each.
    pub shortfalls: Vec<String>,
}

impl Task {
    pub fn wait(&self) -> Option<&TaskWait> {
        match &self.state {
            TaskState::Waiting(wait) => Some(wait),
            _ => None,
        }
    }
}

impl TaskState {
    /// The name in JSON.
    pub fn code(&self) -> &'static str {
        match self {
            TaskState::Running => "running",
            TaskState::Runnable => "runnable",
            TaskState::InSystemCall => "syscall",
            TaskState::Waiting(_) => "waiting",
        }
    }
}

impl TaskWait {
    pub(super) fn new(kind: Kind, address: Option<u64>) -> TaskWait {
        TaskWait {
            object: Object {
                address,
                ..Object::of_kind(kind)
            },
            reason: None,
            task: None,
        }
    }
}

/// The distinct stacks of one listing.
#[derive(Default)]
pub(super) struct TaskStacks(FxHashMap<StackKey, Arc<TaskStack>>);

impl TaskStacks {
    /// `origin` gives the creator's frame and whether the task is the runtime's own. It is asked once
    /// for each distinct stack.
    pub fn share(
        &mut self,
        stack: Stack,
        creator: Option<u64>,
        origin: impl FnOnce() -> (Option<Frame>, bool),
    ) -> Arc<TaskStack> {
        let calls = stack.frames.iter().flat_map(Frame::script);
        let key = StackKey {
            addresses: stack.addresses().collect(),
            script: calls.map(|call| call.place.clone()).collect(),
            creator,
            end: stack.end.code(),
        };

        let shared = self.0.entry(key).or_insert_with_key(|key| {
            let (creator, is_system) = origin();
            Arc::new(TaskStack {
                stack,
                creator,
                is_system,
                key: key.clone(),
            })
        });
        Arc::clone(shared)
    }

    /// The same for a chain of awaits, which is given from its outermost call on.
    pub fn share_awaits(&mut self, mut calls: Vec<ScriptCall>, end: End) -> Arc<TaskStack> {
        calls.reverse();
        let frame = (!calls.is_empty()).then(|| Frame::of_script(calls));
        let frames = Vec::from_iter(frame);
        self.share(Stack { frames, end }, None, || (None, false))
    }
}
