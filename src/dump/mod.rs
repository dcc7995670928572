//! A dump: what every thread of some processes is doing and waiting for.

mod gather;
pub mod json;
pub mod progress;
pub mod text;

use crate::capture::{Capture, Settings};
use crate::cli::ThreadFilter;
use crate::module::Catalog;
use crate::symbol::{Call, ModuleReport, Resolved, Symbolizer};
use crate::sys::Tid;
use crate::target::thread::Schedule;
use crate::target::{Process, Refusal};
use crate::unwind::{End, Frame, Stack};
use crate::wait::deadlock::{self, Deadlock, Waiter};
use crate::wait::{Explainer, Holder, Wait};
use crate::{Error, Result};
use rustc_hash::{FxHashMap, FxHashSet};
use std::sync::Arc;
use std::time::Duration;

#[derive(Clone, Default)]
pub struct Options {
    pub threads: ThreadFilter,
    pub depth: Option<usize>,
    pub names_only: bool,
    pub no_stop: bool,
    pub consistent: bool,
    pub kernel: bool,
}

pub struct Thread {
    /// Its place among the process's threads, from 1, in the order of their creation.
    pub number: usize,
    pub tid: Tid,
    pub name: String,
    pub state: char,
    pub stopped: Duration,
    pub wait: Option<Wait>,
    pub kernel: Vec<String>,
    pub frames: Vec<(Frame, Arc<Resolved>)>,
    /// How many of the calls in `frames` are shown.
    depth: usize,
    pub end: End,
    pub schedule: Option<Schedule>,
    /// Not asked for: it was read only because a thread that was waits for it.
    pub is_hidden: bool,
    /// Whether it has stayed where it was in all dumps so far. `None` in its first.
    pub is_stuck: Option<bool>,
}

/// One line of a stack: a frame's own function, or a call that was inlined into it.
pub struct Line<'a> {
    pub frame: &'a Frame,
    pub call: &'a Call,
    pub is_inlined: bool,
    pub shared_with: &'a [String],
}

impl Thread {
    /// Innermost first.
    pub fn lines(&self) -> impl Iterator<Item = Line<'_>> {
        let lines = self.frames.iter().flat_map(|(frame, resolved)| {
            resolved.calls.iter().enumerate().map(move |(index, call)| {
                let is_inlined = index + 1 < resolved.calls.len();
                Line { frame, call, is_inlined, shared_with: if is_inlined { &[] } else { &resolved.shared_with } }
            })
        });
        lines.take(self.depth)
    }
}

pub struct ProcessDump {
    pub process: Arc<Process>,
    pub command: String,
    pub threads: Vec<Thread>,
    pub modules: Vec<ModuleReport>,
    /// Under `--consistent`, whether all stacks are from one instant.
    pub is_consistent: Option<bool>,
}

impl ProcessDump {
    pub fn shown(&self) -> impl Iterator<Item = &Thread> {
        self.threads.iter().filter(|thread| !thread.is_hidden)
    }

    /// The threads whose stacks read the same, most common first.
    pub fn groups(&self) -> Vec<Vec<&Thread>> {
        let mut groups: FxHashMap<_, Vec<&Thread>> = FxHashMap::default();
        for thread in self.shown() {
            let addresses: Vec<u64> = thread.lines().map(|line| line.frame.address).collect();
            groups.entry((addresses, &thread.kernel, thread.end.code())).or_default().push(thread);
        }
        let mut groups: Vec<_> = groups.into_values().collect();
        groups.sort_by_key(|group| (std::cmp::Reverse(group.len()), group[0].number));
        groups
    }
}

#[derive(Default)]
pub struct Dump {
    pub processes: Vec<ProcessDump>,
    pub deadlocks: Vec<Deadlock>,
    /// A process that is named here may still be in `processes`, with what could be learnt of it.
    pub errors: Vec<Error>,
    pub warnings: Vec<String>,
}

impl Dump {
    pub fn thread(&self, tid: Tid) -> Option<&Thread> {
        self.processes.iter().flat_map(|process| &process.threads).find(|thread| thread.tid == tid)
    }
}

pub struct Dumper {
    options: Options,
    catalog: Arc<Catalog>,
    symbols: Symbolizer,
}

impl Dumper {
    pub fn new(options: Options, catalog: Arc<Catalog>) -> Dumper {
        Dumper { symbols: Symbolizer::new(options.names_only), options, catalog }
    }

    pub fn dump(&mut self, processes: &[Arc<Process>]) -> Dump {
        let mut dump = Dump::default();
        for process in processes {
            let dumped = process.check_access().and_then(|()| self.dump_process(process, &mut dump.warnings));
            match dumped {
                Ok(dumped) => dump.processes.push(dumped),
                Err(error) => {
                    dump.processes.extend(self.without_stacks(process, &error));
                    dump.errors.push(error);
                }
            }
        }
        let waiters = dump.processes.iter().flat_map(|dumped| {
            dumped.threads.iter().filter_map(|thread| {
                Some(Waiter { process: &dumped.process, tid: thread.tid, wait: thread.wait.as_ref()? })
            })
        });
        dump.deadlocks = deadlock::find(&waiters.collect::<Vec<_>>());
        dump.warnings.extend(self.symbols.warnings());
        dump
    }

    /// The threads that were asked for, by number.
    fn select(&self, process: &Process) -> Vec<(usize, Tid)> {
        let name = |tid| process.stat(tid).map(|stat| stat.name).unwrap_or_default();
        (1..).zip(process.threads()).filter(|&(_, tid)| self.options.threads.admits(tid, || name(tid))).collect()
    }

    fn dump_process(&mut self, process: &Arc<Process>, warnings: &mut Vec<String>) -> Result<ProcessDump> {
        let (pid, Options { no_stop, kernel, consistent, .. }) = (process.pid(), self.options.clone());
        let settings = Settings { no_stop, kernel, ..Settings::default() };
        // The threads that were listed can all be gone in a process that replaces them quickly, or calls `exec`.
        let mut tries = 0..16;
        let (numbers, gathered) = loop {
            let selected = self.select(process);
            let gathered = gather::gather(
                process,
                selected.iter().map(|&(_, tid)| tid).collect(),
                settings,
                consistent,
                &self.catalog,
            )?;
            if !gathered.captures.is_empty() {
                break (selected.into_iter().map(|(number, tid)| (tid, number)).collect::<FxHashMap<_, _>>(), gathered);
            } else if !process.find_live_thread() {
                return Err(Error::Exited(pid));
            } else if tries.next().is_none() || (selected.is_empty() && !self.options.threads.is_empty()) {
                return Err(Error::NoThreadMatches(pid));
            }
        };
        let mut explainer = Explainer::new(Arc::clone(process), Arc::clone(&self.catalog));
        let mut threads: Vec<Thread> = gathered
            .captures
            .into_iter()
            .map(|capture| self.describe(numbers[&capture.tid], capture, &mut explainer))
            .collect();
        threads.sort_by_key(|thread| thread.number);
        // A deadlock that a chosen thread is part of runs through threads that were not chosen.
        let mut known: FxHashSet<Tid> = numbers.into_keys().collect();
        while !self.options.threads.is_empty() {
            let holder =
                |thread: &Thread| if let Holder::Thread(tid) = thread.wait.as_ref()?.holder { Some(tid) } else { None };
            let holders: Vec<Tid> = threads.iter().filter_map(holder).filter(|&tid| known.insert(tid)).collect();
            if holders.is_empty() {
                break;
            }
            for capture in
                gather::gather(process, holders, Settings { no_stop: true, ..settings }, false, &self.catalog)?.captures
            {
                threads.push(Thread { is_hidden: true, ..self.describe(0, capture, &mut explainer) });
            }
        }
        let mut seen = FxHashSet::default();
        let placed = threads.iter().flat_map(|thread| &thread.frames).filter_map(|(frame, _)| frame.placed);
        let modules = placed
            .filter(|placed| seen.insert(placed.module.id))
            .map(|placed| self.symbols.report(placed.module))
            .collect();
        let dumped = ProcessDump {
            process: Arc::clone(process),
            command: process.command(),
            threads,
            modules,
            is_consistent: gathered.is_consistent,
        };
        warnings.extend(
            self.shortfalls(&dumped, gathered.refusal).into_iter().map(|warning| format!("process {pid}: {warning}")),
        );
        Ok(dumped)
    }

    fn describe(&mut self, number: usize, capture: Capture, explainer: &mut Explainer) -> Thread {
        let (process, state) = (Arc::clone(explainer.process()), capture.state());
        let Capture { tid, name, stack: Stack { frames, end }, blocked, schedule, stopped, mut kernel, .. } = capture;
        let limit = self.options.depth.unwrap_or(usize::MAX);
        kernel.truncate(limit);
        let depth = limit - kernel.len();
        let named: Vec<_> = (0..frames.len().min(depth))
            .map(|index| (frames[index], self.symbols.frame(&process, &frames[index..])))
            .collect();
        let is_cut =
            frames.len() > depth || named.iter().map(|(_, resolved)| resolved.calls.len()).sum::<usize>() > depth;
        Thread {
            number,
            tid,
            name: name.or_else(|| Some(process.stat(tid)?.name)).unwrap_or_default(),
            state,
            stopped,
            wait: blocked.map(|evidence| explainer.explain(&evidence, &frames, &mut self.symbols)),
            kernel,
            frames: named,
            depth,
            end: if is_cut { End::DepthLimit } else { end },
            schedule,
            is_hidden: false,
            is_stuck: None,
        }
    }

    /// What anyone may know of a process that we may not read: its threads, their names and their states.
    fn without_stacks(&mut self, process: &Arc<Process>, error: &Error) -> Option<ProcessDump> {
        let end = match error {
            Error::Refused {
                refusal: Refusal::Ourselves | Refusal::KernelThread | Refusal::Zombie { .. } | Refusal::ForeignProc,
                ..
            } => return None,
            Error::Refused { refusal: Refusal::Not64Bit, .. } => End::Unsupported,
            Error::Refused { .. } => End::NotPermitted,
            _ => return None,
        };
        let mut explainer = Explainer::new(Arc::clone(process), Arc::clone(&self.catalog));
        let threads = self.select(process).into_iter().filter_map(|(number, tid)| {
            let state = process.stat(tid)?.state;
            Some(Thread { state, ..self.describe(number, Capture::new(tid, Stack::missing(end)), &mut explainer) })
        });
        Some(ProcessDump {
            threads: threads.collect(),
            process: Arc::clone(process),
            command: process.command(),
            modules: Vec::new(),
            is_consistent: None,
        })
    }

    /// What the dump lacks, and why.
    fn shortfalls(&self, dumped: &ProcessDump, refusal: Option<Refusal>) -> Vec<String> {
        let count = |test: &dyn Fn(&Thread) -> bool| dumped.shown().filter(|thread| test(thread)).count();
        let mut warnings: Vec<String> =
            refusal.iter().map(|refusal| format!("running threads cannot be stopped: {refusal}")).collect();
        let unstopped = count(&|thread| matches!(thread.end, End::NoStop | End::NeedsRegister));
        if self.options.no_stop && unstopped > 0 {
            warnings.push(format!("--no-stop cost all or part of {}", crate::text::count(unstopped, "stack")));
        }
        if refusal.is_none() && count(&|thread| thread.end == End::NotPermitted) > 0 {
            warnings.push(crate::target::UNREADABLE_CALLS.into());
        }
        if self.options.kernel && dumped.process.read_thread_file(dumped.process.live_thread(), "stack").is_err() {
            warnings.push(
                "no kernel frames: reading them takes root with CAP_SYS_ADMIN, and a kernel that offers them".into(),
            );
        }
        if dumped.is_consistent == Some(false) {
            warnings.push("the stacks are not all from one instant: some threads could not be held".into());
        }
        warnings
    }
}
