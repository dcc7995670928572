//! The tasks of one process in a dump, their groups, and how those grow from dump to dump.

use super::stack::NamedStack;
use crate::model::task::Runtime;
use crate::model::wait::Kind;
use crate::runtime::{StackKey, Task, TaskState, TaskWait};
use crate::symbol::ownership::Ownership;
use crate::sys::Tid;
use crate::text;
use rustc_hash::{FxHashMap, FxHashSet};
use std::cmp::Reverse;
use std::sync::Arc;

#[derive(Default)]
pub struct Tasks {
    /// `--tasks` was given. Without it, goroutines are read only for their number and their findings.
    pub are_wanted: bool,
    /// `None` if the process has no Go in it. There may be more than are in `all`.
    pub goroutines: Option<usize>,
    pub all: Vec<DumpedTask>,
    pub places: Vec<TaskPlace>,
    /// The tasks that are in the same place and the same kind of wait. The largest group of the
    /// program's own comes first.
    pub groups: Vec<Group>,
    /// What could not be listed and why.
    pub shortfalls: Vec<String>,
}

pub struct DumpedTask {
    pub task: Task,
    /// The thread that runs it.
    pub tid: Option<Tid>,
    /// An index into [`Tasks::places`].
    pub place: usize,
}

/// A named [`crate::runtime::TaskStack`].
pub struct TaskPlace {
    pub stack: NamedStack,
    pub creator: Option<NamedStack>,
}

pub struct Group {
    /// Indices into [`Tasks::all`].
    pub members: Vec<usize>,
    /// How many it had in each of the dumps so far. It is empty without `--repeat`.
    pub history: Vec<usize>,
}

impl Group {
    /// Whether it has more than at first, and has never had fewer than in the dump before.
    pub fn grows(&self) -> bool {
        self.history.is_sorted() && self.history.first() < self.history.last()
    }
}

/// What the tasks of a group have in common, apart from their place.
type Doing = (&'static str, Option<Kind>, Option<Arc<str>>);

fn doing(task: &Task) -> Doing {
    let wait = task.wait();
    let reason = wait.and_then(|wait| wait.reason.clone());
    (task.state.code(), wait.map(|wait| wait.object.kind), reason)
}

impl Tasks {
    /// Whether the text has them in place of the threads.
    pub fn are_shown(&self) -> bool {
        self.are_wanted && !self.all.is_empty()
    }

    pub fn listed_stacks(&self) -> impl Iterator<Item = &NamedStack> {
        let places = self.places.iter().filter(|_| self.are_wanted);
        places.map(|place| &place.stack)
    }

    pub fn place_of(&self, task: &DumpedTask) -> &TaskPlace {
        &self.places[task.place]
    }

    pub fn first_of(&self, group: &Group) -> &DumpedTask {
        &self.all[group.members[0]]
    }

    pub fn form_groups(&mut self) {
        let mut by_key: FxHashMap<(usize, Doing), Vec<usize>> = FxHashMap::default();
        for (index, dumped) in self.all.iter().enumerate() {
            let key = (dumped.place, doing(&dumped.task));
            by_key.entry(key).or_default().push(index);
        }

        let mut groups = Vec::from_iter(by_key.into_values());
        groups.sort_by_key(|members| {
            let is_system = self.all[members[0]].task.stack.is_system;
            (is_system, Reverse(members.len()), members[0])
        });
        let group = |members| Group {
            members,
            history: Vec::new(),
        };
        self.groups = groups.into_iter().map(group).collect();
    }

    /// "waiting on channel 0xc0001 [chan receive]", or for tasks that differ in what they wait for
    /// "waiting on a channel (200 different ones) [chan receive]". It is not yet safe to print.
    pub fn activity(&self, members: &[usize]) -> String {
        let first = &self.all[members[0]];
        let wait = match (&first.task.state, first.tid) {
            (TaskState::Waiting(wait), _) => wait,
            (TaskState::Runnable, _) => return "runnable, and waiting for a thread".into(),
            (state, tid) => {
                let doing = match state {
                    TaskState::Running => "running",
                    _ => "in a system call",
                };
                return match tid.filter(|_| members.len() == 1) {
                    Some(tid) => format!("{doing} on LWP {tid}"),
                    None => doing.into(),
                };
            }
        };

        let waits = members.iter().filter_map(|&it| self.all[it].task.wait());
        let objects: FxHashSet<_> = waits.map(|wait| &wait.object).collect();
        let phrase = match objects.len() {
            1 => wait.object.phrase(),
            count => {
                let (kind, count) = (wait.object.kind, text::thousands(count as u64));
                format!("{} ({count} different ones)", kind.phrase())
            }
        };
        with_reason(phrase, wait)
    }

    /// "1,200 goroutines in serve at main.go:41, created by listen at main.go:12". It is not yet safe to
    /// print.
    pub fn describe(&self, group: &Group, ownership: &Ownership) -> String {
        let first = self.first_of(group);
        let place = self.place_of(first);
        let count = count_of(group.members.len(), first.task.runtime);

        let text = format!("{count} in {}", place.stack.place(ownership));
        match &place.creator {
            Some(creator) => format!("{text}, created by {}", creator.place(ownership)),
            None => text,
        }
    }
}

/// "1,200 goroutines".
pub fn count_of(count: usize, runtime: Runtime) -> String {
    let plural = if count == 1 { "" } else { "s" };
    format!(
        "{} {}{plural}",
        text::thousands(count as u64),
        runtime.noun()
    )
}

pub fn with_reason(phrase: String, wait: &TaskWait) -> String {
    match &wait.reason {
        Some(reason) => format!("{phrase} [{reason}]"),
        None => phrase,
    }
}

impl DumpedTask {
    /// `18`, or `"poller"`. It is not yet safe to print.
    pub fn id_or_name(&self) -> String {
        match &self.task.name {
            Some(name) => format!("\"{name}\""),
            None if self.task.runtime == Runtime::Asyncio => format!("{:#x}", self.task.id),
            None => self.task.id.to_string(),
        }
    }

    /// `goroutine 18`, or `task "poller"`. It is not yet safe to print.
    pub fn label(&self) -> String {
        format!("{} {}", self.task.runtime.noun(), self.id_or_name())
    }
}

/// The sizes that the groups of one process have had.
#[derive(Default)]
pub struct Counts {
    dumps: usize,
    by_group: FxHashMap<(StackKey, Doing), Vec<usize>>,
}

impl Counts {
    /// Takes in another dump, and gives its groups their histories.
    pub fn add(&mut self, tasks: &mut Tasks) {
        let mut earlier = std::mem::take(&mut self.by_group);
        for group in &mut tasks.groups {
            let task = &tasks.all[group.members[0]].task;
            let key = (task.stack.key.clone(), doing(task));

            group.history = earlier.remove(&key).unwrap_or_else(|| vec![0; self.dumps]);
            group.history.push(group.members.len());
            self.by_group.insert(key, group.history.clone());
        }
        self.dumps += 1;
    }
}
