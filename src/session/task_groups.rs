//! A listing of tasks as the recorder gets it: in groups.

use crate::model::Nanos;
use crate::model::task::Runtime;
use crate::model::wait::{Kind, Object};
use crate::runtime::{Task, TaskStack, TaskState};
use crate::sys::Tid;
use rustc_hash::FxHashMap;
use std::cmp::Reverse;
use std::sync::Arc;

/// One listing tells so many locks apart. The others are known by their kind alone.
const MAX_LOCKS: usize = 256;

/// The tasks of one process at one moment.
pub struct Listed {
    pub pid: Tid,
    pub at: Nanos,
    /// The largest comes first.
    pub groups: Vec<Group>,
    pub shortfalls: Vec<String>,
}

/// The tasks that are in one place and one wait. Only locks are told apart by their addresses.
pub struct Group {
    pub runtime: Runtime,
    pub stack: Arc<TaskStack>,
    pub doing: Doing,
    pub reason: Option<Arc<str>>,
    pub count: u32,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Doing {
    Running,
    Runnable,
    Waiting(Object),
}

pub fn groups_of(tasks: Vec<Task>) -> Vec<Group> {
    let mut groups: FxHashMap<(*const TaskStack, Doing), Group> = FxHashMap::default();
    let mut locks = 0;

    for task in tasks {
        let reason = task.wait().and_then(|wait| wait.reason.clone());
        let place = Arc::as_ptr(&task.stack);
        let doing = match task.state {
            TaskState::Running => Doing::Running,
            TaskState::Runnable => Doing::Runnable,
            TaskState::InSystemCall => Doing::Waiting(Object::of_kind(Kind::Syscall)),
            TaskState::Waiting(wait) => {
                let kind = wait.object.kind;
                let exact = (place, Doing::Waiting(wait.object));
                let is_known = kind.is_lock() && groups.contains_key(&exact);
                locks += usize::from(kind.is_lock() && !is_known);
                match is_known || (kind.is_lock() && locks <= MAX_LOCKS) {
                    true => exact.1,
                    false => Doing::Waiting(Object::of_kind(kind)),
                }
            }
        };

        let group = groups.entry((place, doing.clone())).or_insert(Group {
            runtime: task.runtime,
            stack: task.stack,
            doing,
            reason,
            count: 0,
        });
        group.count += 1;
    }

    let mut groups = Vec::from_iter(groups.into_values());
    groups.sort_by_key(|group| Reverse(group.count));
    groups
}
