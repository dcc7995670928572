//! Reading the tasks of a process, and naming their stacks.

use super::Dumper;
use crate::dump::data::Thread;
use crate::dump::holders;
use crate::dump::stack::NamedStack;
use crate::dump::tasks::{DumpedTask, TaskPlace, Tasks};
use crate::model::task::Runtime;
use crate::module::AddressSpace;
use crate::runtime::{Task, TaskLister, TaskStack, TaskState};
use crate::sys::Tid;
use crate::target::Process;
use crate::unwind::{End, Stack};
use rustc_hash::{FxHashMap, FxHashSet};
use std::cell::LazyCell;
use std::sync::Arc;

/// Without `--tasks`, more goroutines than this are only counted.
const MAX_UNASKED: usize = 20_000;

impl Dumper {
    pub(super) fn read_tasks(
        &mut self,
        process: &Arc<Process>,
        threads: &[Thread],
        warnings: &mut Vec<String>,
    ) -> Tasks {
        let Some(mut lister) = self.lister_for(process, threads) else {
            return Tasks::default();
        };
        let mut tasks = Tasks {
            are_wanted: self.options.tasks,
            ..Tasks::default()
        };
        if !tasks.are_wanted {
            tasks.goroutines = lister.count_goroutines();
            if tasks.goroutines > Some(MAX_UNASKED) {
                return tasks;
            }
        }

        let listing = lister.list(self.inspector.symbolizer());
        tasks.shortfalls = listing.shortfalls;
        self.add_tasks(listing.tasks, process, threads, &mut tasks);
        tasks.form_groups();

        let goroutines = tasks
            .all
            .iter()
            .filter(|it| it.task.runtime == Runtime::Go)
            .count();
        tasks.goroutines = (goroutines > 0).then_some(goroutines);
        if tasks.are_wanted && tasks.all.is_empty() && tasks.shortfalls.is_empty() {
            let pid = process.pid();
            warnings.push(format!(
                "process {pid} has no goroutines, and no tasks of asyncio or tokio"
            ));
        }
        tasks
    }

    /// `None` if tasks were not asked for, and no thread runs Go.
    fn lister_for(&self, process: &Arc<Process>, threads: &[Thread]) -> Option<TaskLister> {
        let new_lister = || {
            TaskLister::new(AddressSpace::new(
                Arc::clone(process),
                Arc::clone(&self.catalog),
            ))
        };
        if self.options.tasks {
            let mut lister = new_lister();
            lister.notice_all();
            return Some(lister);
        }

        let frames = threads.iter().flat_map(|thread| &thread.stack.frames);
        let modules = frames.filter_map(|(frame, _)| frame.placed.as_ref());
        let mut seen = FxHashSet::default();
        let go = modules
            .filter(|it| seen.insert(it.module.id))
            .find(|it| it.module.has_go())?;
        let mut lister = new_lister();
        lister.notice(go);
        Some(lister)
    }

    fn add_tasks(
        &mut self,
        listed: Vec<Task>,
        process: &Process,
        threads: &[Thread],
        tasks: &mut Tasks,
    ) {
        let tids = LazyCell::new(|| {
            let with_own_id = |tid| Some((process.own_tid(tid)?, tid));
            FxHashMap::<Tid, Tid>::from_iter(process.threads().into_iter().filter_map(with_own_id))
        });

        let mut indices: FxHashMap<*const TaskStack, usize> = FxHashMap::default();
        for task in listed {
            let tid = task.thread.and_then(|id| tids.get(&id).copied());
            let running = tid.filter(|_| matches!(task.state, TaskState::Running));
            let thread = running.and_then(|tid| threads.iter().find(|it| it.tid == tid));

            let place = match thread.filter(|thread| has_stack_of(&task, thread, process)) {
                Some(thread) => {
                    let mut place = self.name_place(&task.stack, process);
                    place.stack = thread.stack.clone();
                    tasks.places.push(place);
                    tasks.places.len() - 1
                }
                None => *indices.entry(Arc::as_ptr(&task.stack)).or_insert_with(|| {
                    tasks.places.push(self.name_place(&task.stack, process));
                    tasks.places.len() - 1
                }),
            };
            tasks.all.push(DumpedTask { task, tid, place });
        }
    }

    fn name_place(&mut self, place: &TaskStack, process: &Process) -> TaskPlace {
        let creator = place.creator.clone().map(|frame| Stack {
            frames: vec![frame],
            end: End::Root,
        });
        let inspector = &mut self.inspector;
        TaskPlace {
            stack: NamedStack::new(&place.stack, self.options.depth, process, inspector),
            creator: creator.map(|stack| NamedStack::new(&stack, None, process, inspector)),
        }
    }
}

/// Whether the thread that runs a task now was running it when it was captured, a moment ago.
fn has_stack_of(task: &Task, thread: &Thread, process: &Process) -> bool {
    let mut frames = thread.stack.frames.iter();
    frames.any(|(frame, _)| task.stack_memory.contains(&frame.sp))
        || (!holders::has_run(process, thread) && !thread.stack.frames.is_empty())
}
