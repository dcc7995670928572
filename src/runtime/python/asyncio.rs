//! asyncio's tasks, and the chain of awaits of each.
//!
//! No header has the layout of a task. In every version its coroutine lies between the future that it
//! waits for and its name, so the coroutine is looked for by its type.

use super::code::Codes;
use super::frames::{Chain, PythonFrame};
use super::locks;
use super::objects::Objects;
use super::threads::Threads;
use crate::elf::Svma;
use crate::model::script::ScriptCall;
use crate::model::task::Runtime;
use crate::model::wait::Kind;
use crate::module::AddressSpace;
use crate::runtime::memory::{WORD, field};
use crate::runtime::tasks::{Listing, MAX_TASKS, Task, TaskStacks, TaskState, TaskWait};
use crate::sys::Tid;
use crate::unwind::End;
use std::sync::Arc;

const MAX_AWAITS: usize = 1024;
const MAX_REREADINGS: usize = 4;
const MAX_TASK_WORDS: u64 = 48;

/// The sets of tasks in the module `asyncio.tasks`, each of some versions.
const WEAK_SETS: [&str; 2] = ["_all_tasks", "_scheduled_tasks"];
/// From 3.14 on, tasks are in linked lists. These are the positions in the table of the section
/// `.AsyncioDebug` of the offsets of a task's link, an interpreter's list and a thread's list.
const TASK_LINK: u64 = 6;
const INTERPRETER_LIST: u64 = 8;
const THREAD_LIST: u64 = 12;

/// What it means if a task's innermost call is this function of asyncio's. An empty name stands for
/// all the others of its file.
const WAITS: [(&str, &str, Kind); 16] = [
    ("asyncio/tasks.py", "sleep", Kind::Sleep),
    ("asyncio/tasks.py", "", Kind::Task),
    ("asyncio/taskgroups.py", "", Kind::Task),
    ("asyncio/locks.py", "acquire", Kind::Mutex),
    ("asyncio/locks.py", "", Kind::Condvar),
    ("asyncio/queues.py", "", Kind::Channel),
    ("asyncio/streams.py", "_wait_for_data", Kind::Read),
    ("asyncio/streams.py", "_drain_helper", Kind::Write),
    ("asyncio/selector_events.py", "sock_recv", Kind::Read),
    ("asyncio/selector_events.py", "sock_recv_into", Kind::Read),
    ("asyncio/selector_events.py", "sock_recvfrom", Kind::Read),
    ("asyncio/selector_events.py", "sock_sendall", Kind::Write),
    ("asyncio/selector_events.py", "sock_accept", Kind::Accept),
    ("asyncio/selector_events.py", "sock_connect", Kind::Connect),
    ("asyncio/base_events.py", "serve_forever", Kind::Accept),
    ("asyncio/base_subprocess.py", "_wait", Kind::Child),
];

pub struct Asyncio<'a> {
    pub objects: Objects<'a>,
    pub threads: &'a Threads,
    pub codes: &'a mut Codes,
}

/// What a task has, whether it is written in C or in Python.
struct Parts {
    coroutine: u64,
    awaited: Option<u64>,
    name: Option<String>,
}

/// How far a coroutine has come.
enum Progress {
    Suspended,
    Running,
}

impl Asyncio<'_> {
    pub fn list(mut self, space: &mut AddressSpace, listing: &mut Listing) {
        let mut addresses = Vec::new();
        for &interpreter in &self.threads.interpreters {
            let Some(module) = self.objects.module(interpreter, "asyncio.tasks") else {
                continue;
            };
            addresses.extend(self.tasks_in_sets(module).take(MAX_TASKS - addresses.len()));

            let is_in_c = self.objects.module(interpreter, "_asyncio").is_some();
            if self.objects.layout.minor >= 14 && is_in_c {
                let found = self.add_linked_tasks(interpreter, space, &mut addresses);
                let shortfall =
                    "could not list asyncio's tasks, since its table of offsets was not found";
                listing
                    .shortfalls
                    .extend(found.is_none().then(|| shortfall.into()));
            }
        }
        addresses.sort_unstable();
        addresses.dedup();

        let mut stacks = TaskStacks::default();
        let unconfirmed = addresses
            .into_iter()
            .filter_map(|it| self.task_at(it, &mut stacks));
        let unconfirmed = Vec::from_iter(unconfirmed);

        self.objects.memory.forget();
        let tasks = unconfirmed
            .into_iter()
            .filter_map(|it| self.confirm(it, &mut stacks));
        let mut tasks: Vec<Task> = tasks.collect();

        // This puts Task-9 before Task-10.
        tasks.sort_by_cached_key(|task| (task.name.as_ref().map(String::len), task.name.clone()));
        listing.tasks.append(&mut tasks);
    }

    /// The loop runs on while a task is read, and may free what the task points to. So a task counts
    /// once two readings in a row agree. `None` if it has ended meanwhile.
    fn confirm(&mut self, mut task: Task, stacks: &mut TaskStacks) -> Option<Task> {
        for _ in 0..MAX_REREADINGS {
            let again = self.task_at(task.id, stacks)?;
            if again.name == task.name
                && again.state == task.state
                && Arc::ptr_eq(&again.stack, &task.stack)
            {
                return Some(again);
            }
            task = again;
            self.objects.memory.forget();
        }

        Some(Task {
            name: None,
            state: TaskState::Runnable,
            thread: None,
            stack: stacks.share_awaits(Vec::new(), End::Torn),
            ..task
        })
    }

    fn tasks_in_sets(&self, module: u64) -> impl Iterator<Item = u64> {
        let objects = &self.objects;
        let members =
            move |name| objects.set(objects.attribute(objects.attribute(module, name)?, "data")?);
        let references = WEAK_SETS.into_iter().filter_map(members).flatten();

        // A task that starts eagerly is in a plain set until it first waits.
        let eager = objects.attribute(module, "_eager_tasks");
        let eager = eager.and_then(|set| objects.set(set)).into_iter().flatten();
        references.filter_map(|it| objects.body(it, 0)).chain(eager)
    }

    fn add_linked_tasks(
        &self,
        interpreter: u64,
        space: &mut AddressSpace,
        tasks: &mut Vec<u64>,
    ) -> Option<()> {
        let memory = &self.objects.memory;
        let table = table_of_offsets(space)?;
        let offset = |position| memory.item(table, 0, position);

        let states = self.threads.all_states().map(|(_, state)| state);
        let own = states.filter(|state| state.interpreter == interpreter);
        let mut heads = Vec::from_iter(own.map(|state| field(state.address, offset(THREAD_LIST)?)));
        heads.push(field(interpreter, offset(INTERPRETER_LIST)?));

        let link = offset(TASK_LINK)?;
        for head in heads.into_iter().flatten() {
            let next = |&node: &u64| memory.pointer(node, 0).filter(|&next| next != head);
            let nodes = std::iter::successors(next(&head), next).take(MAX_TASKS - tasks.len());
            tasks.extend(nodes.filter_map(|node| node.checked_sub(link)));
        }
        Some(())
    }

    fn is_coroutine(&self, object: u64) -> bool {
        let name = self.objects.type_name(object);
        matches!(
            name.as_deref(),
            Some("coroutine" | "generator" | "async_generator")
        )
    }

    fn parts_of(&self, task: u64) -> Option<Parts> {
        let objects = &self.objects;
        let words = (objects
            .size_of(task)?
            .checked_sub(objects.layout.object_header)?
            / WORD)
            .min(MAX_TASK_WORDS);
        let is_coroutine = |&index: &u64| {
            objects
                .body(task, index)
                .is_some_and(|it| self.is_coroutine(it))
        };

        let [awaited, coroutine, name] = match (1..words).find(is_coroutine) {
            Some(index) => [index - 1, index, index + 1].map(|it| objects.body(task, it)),
            None => ["_fut_waiter", "_coro", "_name"].map(|it| objects.attribute(task, it)),
        };

        // From 3.12 on, a task has only its number until its name is asked for.
        let numbered = |name| Some(format!("Task-{}", objects.integer(name)?));
        Some(Parts {
            coroutine: coroutine.filter(|&it| self.is_coroutine(it))?,
            awaited: awaited.filter(|&it| it != 0 && !objects.is_a(it, "NoneType")),
            name: name.and_then(|name| objects.string(name).or_else(|| numbered(name))),
        })
    }

    /// `None` for one that has ended.
    fn task_at(&mut self, address: u64, stacks: &mut TaskStacks) -> Option<Task> {
        let parts = self.parts_of(address)?;
        let (root, progress) = self.frame_of(parts.coroutine)?;

        let mut frames = vec![root];
        let (state, thread, end) = match progress {
            Progress::Running => (
                TaskState::Running,
                self.thread_of(&frames[0]),
                End::TaskRuns,
            ),
            Progress::Suspended => {
                let mut end = self.follow_awaits(&mut frames);
                if parts.awaited.is_some() && !frames.last().is_some_and(|it| self.can_await(it)) {
                    end = End::Torn;
                }

                // A chain is torn because the task has run, so its wait is over.
                let awaited = parts.awaited.filter(|_| end != End::Torn);
                let wait = awaited.map(|future| self.wait_of(&frames, future));
                (
                    wait.map_or(TaskState::Runnable, TaskState::Waiting),
                    None,
                    end,
                )
            }
        };

        let call =
            |frame: &PythonFrame| ScriptCall::at(Arc::clone(&frame.code.function), frame.line());
        Some(Task {
            runtime: Runtime::Asyncio,
            id: address,
            name: parts.name,
            state,
            thread,
            stack_memory: 0..0,
            stack: stacks.share_awaits(frames.iter().map(call).collect(), end),
        })
    }

    /// `None` for a coroutine that has ended.
    fn frame_of(&mut self, coroutine: u64) -> Option<(PythonFrame, Progress)> {
        let (memory, layout) = (&self.objects.memory, self.objects.layout);
        if layout.minor < 11 {
            let address = memory.pointer(coroutine, layout.generator_frame)?;
            let frame = PythonFrame::read(&self.objects, self.codes, address)?;
            return Some(match frame.used_slots(&self.objects) {
                Some(_) => (frame, Progress::Suspended),
                None => (frame, Progress::Running),
            });
        }

        let state = memory.u8(coroutine, layout.generator_state)? as i8;
        let progress = match i64::from(state) - layout.state_executing as i64 {
            ..0 => Progress::Suspended,
            0 => Progress::Running,
            1.. => return None,
        };
        let address = field(coroutine, layout.generator_frame)?;
        Some((
            PythonFrame::read(&self.objects, self.codes, address)?,
            progress,
        ))
    }

    /// Adds the frames that the last one awaits, from the outside in.
    fn follow_awaits(&mut self, frames: &mut Vec<PythonFrame>) -> End {
        while let Some(awaited) = frames.last().and_then(|frame| self.awaited_by(frame)) {
            match self.frame_of(awaited) {
                _ if frames.len() == MAX_AWAITS => return End::DepthLimit,
                Some((frame, Progress::Suspended)) => frames.push(frame),
                _ => return End::Torn,
            }
        }
        End::Root
    }

    /// The innermost `await` is on an iterator, unless the frame yields a future itself. Any other
    /// object has taken the memory of a coroutine that has ended.
    fn can_await(&self, frame: &PythonFrame) -> bool {
        let operand = self.operand_of(frame);
        operand.is_some_and(|it| self.objects.is_iterator(it))
            || frame.code.short_name() == "__await__"
    }

    /// The operand of an `await` is on the top of the frame's stack, or from 3.15 on just under that.
    fn operand_of(&self, frame: &PythonFrame) -> Option<u64> {
        let values = frame.code.variables..frame.used_slots(&self.objects)?;
        let mut topmost = values.rev().take(2);
        topmost.find_map(|index| frame.slot(&self.objects, index))
    }

    /// The coroutine that a frame awaits.
    fn awaited_by(&self, frame: &PythonFrame) -> Option<u64> {
        let objects = &self.objects;
        let top = self.operand_of(frame)?;

        // `__await__` and `async for` put a wrapper in between, which begins with what it wraps.
        let is_wrapper = objects.type_name(top).is_some_and(|name| {
            matches!(
                &*name,
                "coroutine_wrapper" | "async_generator_asend" | "async_generator_athrow"
            )
        });
        let awaited = if is_wrapper {
            objects.body(top, 0)?
        } else {
            top
        };
        self.is_coroutine(awaited).then_some(awaited)
    }

    fn thread_of(&self, frame: &PythonFrame) -> Option<Tid> {
        let mut states = self.threads.all_states();
        let runs_it = |state| Chain::read(&self.objects, state).is_some_and(|it| it.has(frame));
        states.find_map(|(id, state)| runs_it(state).then_some(id))
    }

    /// `frames` go from the outside in.
    fn wait_of(&self, frames: &[PythonFrame], future: u64) -> TaskWait {
        let objects = &self.objects;
        if let Some(parts) = self.parts_of(future) {
            let mut wait = TaskWait::new(Kind::Task, Some(future));
            wait.object.name = parts.name;
            wait.task = Some(future);
            return wait;
        }

        let inwards = Vec::from_iter(frames.iter().rev());
        let code = &inwards[0].code;
        let is_it = |row: &&(&str, &str, Kind)| {
            code.is_in(row.0) && (row.1.is_empty() || row.1 == code.short_name())
        };
        let (kind, object) = match WAITS.iter().find(is_it).map(|row| row.2) {
            Some(kind @ (Kind::Mutex | Kind::Condvar | Kind::Channel)) => {
                (kind, inwards[0].first_argument(objects))
            }
            Some(kind) => (kind, None),
            None if objects.is_a(future, "_GatheringFuture") => (Kind::Task, None),
            None => (Kind::Future, Some(future)),
        };

        let type_name = object.and_then(|object| objects.type_name(object));
        let is_semaphore = type_name
            .as_ref()
            .is_some_and(|it| it.ends_with("Semaphore"));
        let mut wait = TaskWait::new(if is_semaphore { Kind::Semaphore } else { kind }, object);
        wait.object.name = object.and_then(|object| locks::name_of(objects, &inwards, object));
        wait.reason = type_name.map(Arc::from);
        wait
    }
}

/// The module may have been imported since the mappings were read.
fn table_of_offsets(space: &mut AddressSpace) -> Option<u64> {
    let search = |space: &mut AddressSpace| {
        space.modules().iter().find_map(|placed| {
            let section = placed.module.elf.section(".AsyncioDebug")?;
            Some(placed.address(Svma(section.address)))
        })
    };
    search(space).or_else(|| {
        space.refresh();
        search(space)
    })
}
