//! What a dump holds: processes, their threads, and the lines of their stacks.

use super::usage::Usage;
use crate::Error;
use crate::analysis::findings::FindingKind;
use crate::inspect::ThreadWait;
use crate::inspect::deadlock::Deadlock;
use crate::inspect::wait::{Route, Wait};
use crate::model::record;
use crate::module::ModuleId;
use crate::stop::cuts::Cut;
use crate::symbol::ownership::{Ownership, Provenance, is_commonplace, telling_file};
use crate::symbol::{Call, ModuleRecord, Resolved, name};
use crate::sys::Tid;
use crate::target::Process;
use crate::target::thread::Schedule;
use crate::text;
use crate::unwind::{End, Frame};
use crate::value::{Failure, Variables};
use rustc_hash::FxHashMap;
use std::borrow::Cow;
use std::cmp::Reverse;
use std::ops::Range;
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
            .and_then(|thread| thread.line_of_frame(guard.frame, &self.ownership));
        let place = line.map_or("a frame".into(), |line| line.place());

        Some(match guard.route {
            Route::Cleanup => format!(
                "LWP {tid} has a live guard for it in {place}: the frame's cleanup code releases it"
            ),
            Route::Onwards => {
                format!("LWP {tid} goes on to release it in {place}, without taking it")
            }
        })
    }

    /// Whether any frame is the user's own. None is in an interpreter that runs the user's code.
    pub fn has_own_code(&self) -> bool {
        let mut lines = self.threads().flat_map(Thread::lines);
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
    /// The modules that its stacks have frames in.
    pub modules: Vec<ModuleRecord>,
    /// Under `--consistent`, whether all stacks are from one instant.
    pub is_consistent: Option<bool>,
    /// How the stacks of running threads were read. `None` if there were none.
    pub capture: Option<record::Capture>,
    /// The system calls that our stops cut short.
    pub cuts: Vec<Cut>,
    pub(super) evaluations: Vec<Evaluation>,
    /// There are none before [`Dump::diagnose`].
    pub(super) findings: Vec<Finding>,
}

/// An expression of `--print`, and what came of it.
pub(super) struct Evaluation {
    pub expression: String,
    pub value: Result<String, Failure>,
}

/// What threads must have in common for their stacks to be shown once.
#[derive(PartialEq, Eq, Hash)]
struct GroupKey<'a> {
    /// Each is within its module, which another process may have elsewhere.
    addresses: Vec<(Option<ModuleId>, u64)>,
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
            threads,
            modules: Vec::new(),
            is_consistent: None,
            capture: None,
            cuts: Vec::new(),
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
                addresses: thread.lines().map(address).collect(),
                kernel_functions: thread.kernel_functions().collect(),
                end: thread.end.code(),
                details: &thread.details,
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

pub type NamedFrame = (Frame, Arc<Resolved>);

/// One thread's part of a dump.
pub struct Thread {
    /// Its place among the process's threads, from 1, in the order of their creation. A hidden
    /// thread has 0.
    pub number: usize,
    pub tid: Tid,
    /// `None` for a thread of a core, which keeps only the main thread's name.
    pub name: Option<String>,
    /// As `ps` shows it.
    pub state: char,
    /// For how long we held it.
    pub stopped: Duration,
    pub wait: Option<Wait>,
    /// Innermost first, so with the kernel's first if they were asked for.
    pub frames: Vec<NamedFrame>,
    /// How many of the calls in `frames` are shown.
    pub(super) depth: usize,
    pub end: End,
    pub schedule: Option<Schedule>,
    /// It was not asked for, and was read only because a thread that was waits for it.
    pub is_hidden: bool,
    /// Whether it has stayed where it was in all dumps so far. `None` in its first.
    pub is_stuck: Option<bool>,
    pub(super) details: Details,
}

/// What a dump tells of a thread only when asked.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub(super) struct Details {
    /// One entry for each line of the stack, or none at all.
    pub variables: Vec<Variables>,
    pub registers: Option<Vec<Register>>,
    pub usage: Option<Usage>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Register {
    pub name: &'static str,
    pub value: Option<u64>,
}

/// One line of a stack: a frame's own function, or a call that was inlined into it.
pub struct Line<'a> {
    pub frame: &'a Frame,
    pub call: &'a Call,
    pub is_inlined: bool,
    /// Other functions that the linker folded into the same code.
    pub shared_with: &'a [String],
    pub variables: Option<&'a Variables>,
    /// How much stack the frame takes. An inlined call has no frame of its own.
    pub stack_bytes: Option<u64>,
}

impl<'a> Line<'a> {
    pub(super) fn module(&self) -> Option<&'a str> {
        Some(&self.frame.placed.as_ref()?.module.name)
    }

    /// Whether it has a name, and is not of a standard library.
    pub(super) fn is_telling(&self) -> bool {
        let known = self.call.function.as_deref().zip(self.module());
        known.is_some_and(|(function, module)| !is_commonplace(function, module))
    }

    pub(super) fn is_own(&self, ownership: &Ownership) -> bool {
        let call = self.call;
        let [declared, current] =
            [&call.declared, &call.at].map(|it| Some(&*it.file.as_ref()?.path));
        ownership.is_own(Provenance {
            function: call.function.as_deref(),
            file: telling_file(declared, current),
            module: self.module(),
        })
    }

    /// "transfer at bank.c:41". It is not yet safe to print.
    pub(super) fn place(&self) -> String {
        let function = name::shorten(&self.function_name());
        match (&self.call.at.file, self.call.at.line) {
            (Some(file), Some(number)) => {
                format!("{function} at {}:{number}", text::file_name(&file.path))
            }
            _ => function,
        }
    }

    /// A function without a name is shown by its place in its module, as in `libc.so.6+0x27249`. It
    /// is not yet safe to print.
    pub(super) fn function_name(&self) -> Cow<'a, str> {
        if let Some(function) = &self.call.function {
            return function.into();
        }
        let Some(placed) = &self.frame.placed else {
            return "??".into();
        };

        let module = text::file_name(&placed.module.name);
        format!("{module}+{:#x}", placed.svma(self.frame.address).0).into()
    }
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
        let line = self.innermost_own_line(ownership);
        let place = line.map_or("an unknown place".into(), |line| line.place());
        format!("{} in {place}", self.label())
    }

    /// The innermost call that is the user's own. If there is none, it is the innermost outside the
    /// standard libraries, or else the innermost of all.
    pub(super) fn innermost_own_line(&self, ownership: &Ownership) -> Option<Line<'_>> {
        let own = self.lines().find(|line| line.is_own(ownership));
        own.or_else(|| self.lines().find(Line::is_telling))
            .or_else(|| self.lines().next())
    }

    /// The innermost call of one native frame that is the user's own, or else the frame's function.
    fn line_of_frame(&self, index: usize, ownership: &Ownership) -> Option<Line<'_>> {
        let mut lines = self.lines_of_frame(index, self.native_frames().get(index)?);
        lines.find(|line| line.is_own(ownership) || !line.is_inlined)
    }

    /// The runs of two or more lines that are not the user's own. The frame of a signal is in none.
    pub(super) fn library_runs(&self, ownership: &Ownership) -> Vec<Range<usize>> {
        let mut runs: Vec<Range<usize>> = Vec::new();
        for (index, line) in self.lines().enumerate() {
            if line.frame.is_signal || line.is_own(ownership) {
                continue;
            }
            match runs.last_mut() {
                Some(run) if run.end == index => run.end += 1,
                _ => runs.push(index..index + 1),
            }
        }
        runs.retain(|run| run.len() > 1);
        runs
    }

    fn kernel_frame_count(&self) -> usize {
        self.frames.partition_point(|(frame, _)| !frame.is_native())
    }

    /// The frames in the process, without those in the kernel.
    pub(super) fn native_frames(&self) -> &[NamedFrame] {
        &self.frames[self.kernel_frame_count()..]
    }

    /// The calls in the kernel, innermost first.
    pub fn kernel_functions(&self) -> impl ExactSizeIterator<Item = &str> {
        self.frames[..self.kernel_frame_count()]
            .iter()
            .map(|(_, resolved)| resolved.calls[0].function.as_deref().unwrap_or_default())
    }

    /// The calls in the process, innermost first.
    pub fn lines(&self) -> impl Iterator<Item = Line<'_>> {
        let frames = self.native_frames().iter().enumerate();
        frames
            .flat_map(|(index, named)| self.lines_of_frame(index, named))
            .take(self.depth - self.kernel_frame_count())
            .enumerate()
            .map(|(index, line)| Line {
                variables: self.details.variables.get(index),
                ..line
            })
    }

    /// The lines of the native frame that has this index, still without their variables.
    fn lines_of_frame<'a>(
        &'a self,
        frame_index: usize,
        (frame, resolved): &'a NamedFrame,
    ) -> impl Iterator<Item = Line<'a>> {
        let usage = self.details.usage.as_ref();
        resolved.calls.iter().enumerate().map(move |(index, call)| {
            let mut line = Line {
                frame,
                call,
                is_inlined: index + 1 < resolved.calls.len(),
                shared_with: &[],
                variables: None,
                stack_bytes: None,
            };
            if !line.is_inlined {
                line.shared_with = &resolved.shared_with;
                line.stack_bytes = usage.and_then(|usage| usage.frames[frame_index]);
            }
            line
        })
    }
}

pub(super) struct Finding {
    pub kind: FindingKind,
    /// It is not yet safe to print.
    pub text: String,
    /// The thread whose stack is to be looked at.
    pub tid: Option<Tid>,
}
