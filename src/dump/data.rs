//! What a dump holds: processes, and their threads.

use super::stack::{Details, Line, NamedStack};
use super::tasks::Tasks;
use crate::Error;
use crate::analysis::findings::FindingKind;
use crate::inspect::ThreadWait;
use crate::inspect::deadlock::Deadlock;
use crate::inspect::wait::{Route, Sign, Wait};
use crate::memory;
use crate::model::record;
use crate::module::ModuleId;
use crate::stop::cuts::Cut;
use crate::symbol::ownership::Ownership;
use crate::symbol::{Call, ModuleRecord};
use crate::sys::Tid;
use crate::target::Process;
use crate::target::thread::Schedule;
use crate::value::Failure;
use rustc_hash::FxHashMap;
use std::cmp::Reverse;
use std::sync::Arc;
use std::time::Duration;

/// One look at some processes.
#[derive(Default)]
pub struct Dump {
    pub processes: Vec<ProcessDump>,
    pub deadlocks: Vec<Deadlock>,
    /// The cycles in which some holder is only likely.
    pub likely_deadlocks: Vec<Deadlock>,
    /// A process that is named here may still be in `processes`, with what could be learnt of it.
    pub errors: Vec<Error>,
    pub warnings: Vec<String>,
    /// Stack usage was asked for.
    pub(super) has_usage: bool,
    pub(super) ownership: Ownership,
}

impl Dump {
    pub fn thread(&self, tid: Tid) -> Option<&Thread> {
        self.threads().find(|thread| thread.tid == tid)
    }

    /// The threads of all the processes, hidden ones included.
    pub(super) fn threads(&self) -> impl Iterator<Item = &Thread> {
        self.processes.iter().flat_map(|process| &process.threads)
    }

    /// Whether a thread is in a deadlock, proved or likely.
    pub(super) fn is_deadlocked(&self, tid: Tid) -> bool {
        let mut cycles = self.deadlocks.iter().chain(&self.likely_deadlocks);
        cycles.any(|cycle| cycle.contains(&tid))
    }

    /// Why the lock of a wait is likely to be held by those that it names. It is not yet safe to
    /// print.
    pub(super) fn evidence(&self, wait: &Wait) -> Option<String> {
        let &(tid, guard) = wait.likely.as_ref()?.holders.first()?;
        let line = self
            .thread(tid)
            .and_then(|thread| thread.stack.line_of_guard(guard, &self.ownership));
        let place = line.map_or("a frame".into(), |line| line.place());

        Some(match guard.sign {
            Sign::Code(Route::Cleanup) => format!(
                "LWP {tid} has a live guard for it in {place}: the frame's cleanup code releases it"
            ),
            Sign::Code(Route::Onwards) => {
                format!("LWP {tid} goes on to release it in {place}, without taking it")
            }
            Sign::With { .. } => format!("LWP {tid} is within a `with` block for it in {place}"),
        })
    }

    /// Whether any frame is the user's own. None is in an interpreter that runs the user's code.
    pub fn has_own_code(&self) -> bool {
        let of_tasks = self
            .processes
            .iter()
            .flat_map(|it| it.tasks.listed_stacks());
        let stacks = self.threads().map(|thread| &thread.stack).chain(of_tasks);
        let mut lines = stacks.flat_map(NamedStack::lines);
        lines.any(|line| line.is_own(&self.ownership))
    }

    /// As [`ProcessDump::groups`], across all the processes.
    pub fn groups(&self) -> Vec<Vec<&Thread>> {
        groups(&self.processes)
    }
}

/// One process's part of a dump.
pub struct ProcessDump {
    pub process: Arc<Process>,
    pub command: String,
    /// See [`Process::title`].
    pub title: Option<String>,
    pub threads: Vec<Thread>,
    /// The modules that its stacks have frames in, and under `--modules` all others after them.
    pub modules: Vec<ModuleRecord>,
    /// Under `--consistent`, whether all stacks are from one instant.
    pub is_consistent: Option<bool>,
    /// How the stacks of running threads were read. `None` if there were none.
    pub capture: Option<record::Capture>,
    /// The system calls that our stops cut short.
    pub cuts: Vec<Cut>,
    /// What `--memory` has found.
    pub memory: Option<memory::Report>,
    pub(super) tasks: Tasks,
    pub(super) evaluations: Vec<Evaluation>,
    /// There are none before [`Dump::diagnose`].
    pub(super) findings: Vec<Finding>,
    /// Several threads or tasks wait for locks whose holders are unknown, and so could be in a cycle.
    pub(super) has_unchecked_locks: bool,
}

/// An expression of `--print`, and what came of it.
pub(super) struct Evaluation {
    pub expression: String,
    /// An expression with a thread-local variable has an evaluation for each thread.
    pub tid: Option<Tid>,
    pub value: Result<String, Failure>,
}

/// What threads must have in common for their stacks to be shown once.
#[derive(PartialEq, Eq, Hash)]
struct GroupKey<'a> {
    /// Each is within its module, which another process may have elsewhere.
    addresses: Vec<(Option<ModuleId>, u64)>,
    script: Vec<&'a Call>,
    kernel_functions: Vec<&'a str>,
    end: &'static str,
    details: &'a Details,
    has_crashed: bool,
}

impl ProcessDump {
    pub(super) fn new(process: &Arc<Process>, threads: Vec<Thread>) -> ProcessDump {
        ProcessDump {
            process: Arc::clone(process),
            command: process.command(),
            title: process.title(),
            findings: Vec::new(),
            has_unchecked_locks: false,
            threads,
            modules: Vec::new(),
            is_consistent: None,
            capture: None,
            cuts: Vec::new(),
            memory: None,
            tasks: Tasks::default(),
            evaluations: Vec::new(),
        }
    }

    /// The threads that were asked for.
    pub fn shown(&self) -> impl Iterator<Item = &Thread> {
        self.threads.iter().filter(|thread| !thread.is_hidden)
    }

    /// The waits of its blocked threads, hidden ones included.
    pub(super) fn waits(&self) -> impl Iterator<Item = ThreadWait<'_>> {
        self.threads.iter().filter_map(|thread| {
            Some(ThreadWait {
                pid: self.process.pid(),
                tid: thread.tid,
                wait: thread.wait.as_ref()?,
            })
        })
    }

    /// The threads whose stacks read the same, values and all. The most common come first, after
    /// one that crashed.
    pub fn groups(&self) -> Vec<Vec<&Thread>> {
        groups(std::slice::from_ref(self))
    }
}

fn groups(processes: &[ProcessDump]) -> Vec<Vec<&Thread>> {
    let address = |Line { frame, .. }| match &frame.placed {
        Some(placed) => (Some(placed.module.id), placed.svma(frame.address).0),
        None => (None, frame.address),
    };

    let mut indices: FxHashMap<GroupKey, usize> = FxHashMap::default();
    let mut groups: Vec<(bool, Vec<&Thread>)> = Vec::new();
    for dumped in processes {
        for thread in dumped.shown() {
            let has_crashed = dumped.process.fatal_signal_of(thread.tid).is_some();
            let key = GroupKey {
                addresses: thread.stack.lines().map(address).collect(),
                script: thread.stack.script_calls().collect(),
                kernel_functions: thread.stack.kernel_functions().collect(),
                end: thread.stack.end.code(),
                details: &thread.stack.details,
                has_crashed,
            };
            let index = *indices.entry(key).or_insert_with(|| {
                groups.push((has_crashed, Vec::new()));
                groups.len() - 1
            });
            groups[index].1.push(thread);
        }
    }

    groups.sort_by_key(|(has_crashed, threads)| (!has_crashed, Reverse(threads.len())));
    groups.into_iter().map(|(_, threads)| threads).collect()
}

/// One thread's part of a dump.
pub struct Thread {
    /// Its place among the process's threads, from 1, in the order of their creation. A hidden
    /// thread has 0.
    pub number: usize,
    pub tid: Tid,
    /// The name that an interpreter has for it, or else the kernel's.
    pub name: Option<String>,
    /// The kernel's name. `None` for a thread of a core, which keeps only the main thread's.
    pub os_name: Option<String>,
    /// As `ps` shows it.
    pub state: char,
    /// For how long we held it.
    pub stopped: Duration,
    pub wait: Option<Wait>,
    pub stack: NamedStack,
    pub schedule: Option<Schedule>,
    /// It was not asked for, and was read only because a thread that was waits for it.
    pub is_hidden: bool,
    /// Whether it has stayed where it was in all dumps so far. `None` in its first.
    pub is_stuck: Option<bool>,
}

impl Thread {
    /// `LWP 14 "flusher"`. It is not yet safe to print.
    pub(super) fn label(&self) -> String {
        match &self.name {
            Some(name) => format!("LWP {} \"{name}\"", self.tid),
            None => format!("LWP {}", self.tid),
        }
    }

    /// `LWP 14 "flusher" in flush at log.c:41`. It is not yet safe to print.
    pub(super) fn label_in_place(&self, ownership: &Ownership) -> String {
        format!("{} in {}", self.label(), self.stack.place(ownership))
    }
}

pub(super) struct Finding {
    pub kind: FindingKind,
    /// It is not yet safe to print.
    pub text: String,
    /// The thread whose stack is to be looked at.
    pub tid: Option<Tid>,
    /// Or the task, by its index among those of its process.
    pub task: Option<usize>,
}
