//! A dump: what every thread of some processes is doing and waiting for.

mod details;
mod gather;
pub mod json;
pub mod progress;
mod recursion;
mod sleepers;
pub mod text;
mod usage;

use crate::capture::{Capture, Choice, Settings};
use crate::inspect::deadlock::{self, Deadlock, Waiter};
use crate::inspect::wait::{Explainer, Holder, Wait};
use crate::model::filter::ThreadFilter;
use crate::model::record;
use crate::module::Catalog;
use crate::stop::cuts;
use crate::symbol::{Call, ModuleReport, Resolved, Symbolizer};
use crate::sys::{Tid, kernel};
use crate::target::thread::Schedule;
use crate::target::{Process, Shortage};
use crate::unwind::{End, Frame, Stack};
use crate::value::expression::Expression;
use crate::value::{Knowledge, Variables, Wanted};
use crate::{Error, Refusal, Result};
use details::{Details, Material, Printed};
use rustc_hash::{FxHashMap, FxHashSet};
use std::io::ErrorKind;
use std::sync::Arc;
use std::time::Duration;

#[derive(Clone, Default)]
pub struct Options {
    pub threads: ThreadFilter,
    pub depth: Option<usize>,
    pub names_only: bool,
    pub capture: Choice,
    pub no_stop: bool,
    pub consistent: bool,
    pub kernel: bool,
    pub variables: Wanted,
    pub registers: bool,
    pub stack_usage: bool,
    pub expressions: Vec<Expression>,
    /// Only the expressions are wanted, so no thread is looked at.
    pub skips_threads: bool,
}

pub type NamedFrame = (Frame, Arc<Resolved>);

pub struct Thread {
    /// Its place among the process's threads, from 1, in the order of their creation.
    pub number: usize,
    pub tid: Tid,
    /// `None` for a thread of a core, which keeps only the main thread's name.
    pub name: Option<String>,
    pub state: char,
    pub stopped: Duration,
    pub wait: Option<Wait>,
    /// With the kernel's first, if they were asked for.
    pub frames: Vec<NamedFrame>,
    /// How many of the calls in `frames` are shown.
    depth: usize,
    pub end: End,
    pub schedule: Option<Schedule>,
    /// Not asked for: it was read only because a thread that was waits for it.
    pub is_hidden: bool,
    /// Whether it has stayed where it was in all dumps so far. `None` in its first.
    pub is_stuck: Option<bool>,
    details: Details,
}

/// One line of a stack: a frame's own function, or a call that was inlined into it.
pub struct Line<'a> {
    pub frame: &'a Frame,
    pub call: &'a Call,
    pub is_inlined: bool,
    pub shared_with: &'a [String],
    pub variables: Option<&'a Variables>,
    /// How much stack the frame takes. An inlined call has no frame of its own.
    pub stack_bytes: Option<u64>,
}

impl Thread {
    /// The kernel's frames, and those of the process.
    fn split_frames(&self) -> (&[NamedFrame], &[NamedFrame]) {
        self.frames
            .split_at(self.frames.partition_point(|(frame, _)| !frame.is_native()))
    }

    /// Innermost first.
    pub fn kernel_functions(&self) -> impl ExactSizeIterator<Item = &str> {
        self.split_frames()
            .0
            .iter()
            .map(|(_, resolved)| resolved.calls[0].function.as_deref().unwrap_or_default())
    }

    /// The calls in the process, innermost first.
    pub fn lines(&self) -> impl Iterator<Item = Line<'_>> {
        let (kernel, native) = self.split_frames();
        let lines = native
            .iter()
            .enumerate()
            .flat_map(move |(number, (frame, resolved))| {
                resolved.calls.iter().enumerate().map(move |(index, call)| {
                    let is_inlined = index + 1 < resolved.calls.len();
                    let shared_with = if is_inlined {
                        &[][..]
                    } else {
                        &resolved.shared_with
                    };
                    let stack_bytes = self
                        .details
                        .usage
                        .as_ref()
                        .filter(|_| !is_inlined)
                        .and_then(|usage| usage.frames[number]);
                    Line {
                        frame,
                        call,
                        is_inlined,
                        shared_with,
                        variables: None,
                        stack_bytes,
                    }
                })
            });
        (0..self.depth - kernel.len())
            .zip(lines)
            .map(|(index, line)| Line {
                variables: self.details.variables.get(index),
                ..line
            })
    }
}

pub struct ProcessDump {
    pub process: Arc<Process>,
    pub command: String,
    pub threads: Vec<Thread>,
    pub modules: Vec<ModuleReport>,
    /// Under `--consistent`, whether all stacks are from one instant.
    pub is_consistent: Option<bool>,
    /// How the stacks of running threads were read. `None` if there were none.
    pub capture: Option<record::Capture>,
    /// The system calls that our stops cut short.
    pub cuts: Vec<cuts::Cut>,
    printed: Vec<Printed>,
}

impl ProcessDump {
    fn new(process: &Arc<Process>, threads: Vec<Thread>) -> ProcessDump {
        let (modules, printed) = Default::default();
        ProcessDump {
            process: Arc::clone(process),
            command: process.command(),
            threads,
            modules,
            is_consistent: None,
            capture: None,
            cuts: Vec::new(),
            printed,
        }
    }

    pub fn shown(&self) -> impl Iterator<Item = &Thread> {
        self.threads.iter().filter(|thread| !thread.is_hidden)
    }

    /// Whether a deadlock among its threads would have been found. That takes the calls of those
    /// that sleep, both to see the cycle and to prove it.
    fn is_checked(&self) -> bool {
        let mut sleepers = self.threads.iter().filter(|thread| thread.wait.is_some());
        let is_hidden = |thread: &Thread| {
            let call = self.process.open_thread_file(thread.tid, "syscall");
            !kernel::shows_positions()
                || call.is_err_and(|error| error.kind() == ErrorKind::PermissionDenied)
        };
        !self.process.can_run() || !sleepers.next().is_some_and(is_hidden)
    }

    /// The threads whose stacks read the same, values and all. The most common come first, after
    /// one that crashed.
    pub fn groups(&self) -> Vec<Vec<&Thread>> {
        let mut groups: FxHashMap<_, Vec<&Thread>> = FxHashMap::default();
        for thread in self.shown() {
            let addresses: Vec<u64> = thread.lines().map(|line| line.frame.address).collect();
            let kernel: Vec<&str> = thread.kernel_functions().collect();
            let has_crashed = self.process.fatal_signal_of(thread.tid).is_some();
            groups
                .entry((
                    addresses,
                    kernel,
                    thread.end.code(),
                    &thread.details,
                    has_crashed,
                ))
                .or_default()
                .push(thread);
        }
        let mut groups: Vec<_> = groups.into_values().collect();
        groups.sort_by_key(|group| {
            (
                self.process.fatal_signal_of(group[0].tid).is_none(),
                std::cmp::Reverse(group.len()),
                group[0].number,
            )
        });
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
    /// Stack usage was asked for.
    has_usage: bool,
}

impl Dump {
    /// Adds an error for each process in which a deadlock could have gone unnoticed.
    pub fn require_deadlock_check(&mut self) {
        let unchecked = self.processes.iter().filter(|dumped| !dumped.is_checked());
        self.errors
            .extend(unchecked.map(|dumped| Error::Unchecked(dumped.process.pid())));
    }

    pub fn thread(&self, tid: Tid) -> Option<&Thread> {
        self.processes
            .iter()
            .flat_map(|process| &process.threads)
            .find(|thread| thread.tid == tid)
    }
}

pub struct Dumper {
    options: Options,
    catalog: Arc<Catalog>,
    symbols: Symbolizer,
    knowledge: Knowledge,
}

impl Dumper {
    pub fn new(options: Options, catalog: Arc<Catalog>) -> Dumper {
        let wants_values = options.wants_variables() || !options.expressions.is_empty();
        let symbols = if wants_values {
            Symbolizer::for_values()
        } else {
            Symbolizer::new(options.names_only)
        };
        Dumper {
            symbols,
            options,
            catalog,
            knowledge: Knowledge::default(),
        }
    }

    pub fn dump(&mut self, processes: &[Arc<Process>]) -> Dump {
        let mut dump = Dump {
            has_usage: self.options.stack_usage,
            ..Dump::default()
        };
        for process in processes {
            dump.warnings.extend(process.warning());
            let shortage = Shortage::watch();
            let dumped = process
                .check_access()
                .and_then(|()| match self.options.skips_threads {
                    true => Ok(ProcessDump::new(process, Vec::new())),
                    false => self.dump_process(process, &mut dump.warnings),
                });
            let dumped = shortage.check().and(dumped);
            match dumped {
                Ok(dumped) => dump.processes.push(ProcessDump {
                    printed: self.print_expressions(process, &mut dump.errors),
                    ..dumped
                }),
                Err(error) => {
                    dump.processes.extend(self.without_stacks(process, &error));
                    dump.errors.push(error);
                }
            }
        }
        let waiters = dump.processes.iter().flat_map(|dumped| {
            dumped.threads.iter().filter_map(|thread| {
                Some(Waiter {
                    process: &dumped.process,
                    tid: thread.tid,
                    wait: thread.wait.as_ref()?,
                })
            })
        });
        dump.deadlocks = deadlock::find(&waiters.collect::<Vec<_>>());
        dump.warnings.extend(self.symbols.take_warnings());
        dump
    }

    /// The threads that were asked for, by number.
    fn select(&self, process: &Process) -> Vec<(usize, Tid)> {
        let name = |tid| process.stat(tid).map(|stat| stat.name).unwrap_or_default();
        (1..)
            .zip(process.threads())
            .filter(|&(_, tid)| self.options.threads.admits(tid, || name(tid)))
            .collect()
    }

    fn dump_process(
        &mut self,
        process: &Arc<Process>,
        warnings: &mut Vec<String>,
    ) -> Result<ProcessDump> {
        let (
            pid,
            &Options {
                no_stop,
                kernel,
                consistent,
                ..
            },
        ) = (process.pid(), &self.options);
        let all_registers = self.options.wants_registers();
        let settings = Settings {
            no_stop,
            kernel,
            all_registers,
            keep_snapshots: all_registers,
            ..Settings::default()
        };
        // The threads that were listed can all be gone in a process that replaces them quickly, or
        // calls `exec`.
        let mut tries = 0..16;
        let (mut explainer, catalog) = (
            Explainer::new(Arc::clone(process), Arc::clone(&self.catalog)),
            Arc::clone(&self.catalog),
        );
        let (mut described, mut captures) = (Vec::new(), Vec::new());
        let (numbers, gathered) = loop {
            let selected = self.select(process);
            let numbers: FxHashMap<Tid, usize> = selected
                .iter()
                .map(|&(number, tid)| (tid, number))
                .collect();
            let (mut tids, mut read): (Vec<Tid>, _) = (
                selected.iter().map(|&(_, tid)| tid).collect(),
                FxHashSet::default(),
            );
            if !consistent {
                sleepers::read(process, &tids, settings, &catalog, |capture| {
                    read.insert(capture.tid);
                    // A download must not come between the sleeping threads and the others.
                    match catalog.search.debuginfod {
                        Some(_) => captures.push(capture),
                        None => described.push(self.describe(
                            numbers[&capture.tid],
                            capture,
                            &mut explainer,
                        )),
                    }
                })?;
            }
            tids.retain(|tid| !read.contains(tid));
            let mut gathered = gather::gather(
                process,
                tids,
                settings,
                self.options.capture,
                consistent,
                &catalog,
            )?;
            captures.append(&mut gathered.captures);
            if !(captures.is_empty() && described.is_empty()) {
                break (numbers, gathered);
            } else if !process.await_live_thread() {
                return Err(Error::Exited(pid));
            } else if tries.next().is_none()
                || (selected.is_empty() && !self.options.threads.is_empty())
            {
                return Err(Error::NoThreadMatches(pid));
            }
        };
        described.extend(
            captures
                .into_iter()
                .map(|capture| self.describe(numbers[&capture.tid], capture, &mut explainer)),
        );
        let (mut threads, materials): (Vec<Thread>, Vec<Material>) = described.into_iter().unzip();
        warnings.extend(self.add_details(process, &mut threads, &materials));
        threads.sort_by_cached_key(|thread| {
            (process.fatal_signal_of(thread.tid).is_none(), thread.number)
        });
        // A deadlock that a chosen thread is part of runs through threads that were not chosen.
        let mut known: FxHashSet<Tid> = numbers.into_keys().collect();
        while !self.options.threads.is_empty() {
            let holder = |thread: &Thread| {
                if let Holder::Thread(tid) = thread.wait.as_ref()?.holder {
                    Some(tid)
                } else {
                    None
                }
            };
            let holders: Vec<Tid> = threads
                .iter()
                .filter_map(holder)
                .filter(|&tid| known.insert(tid))
                .collect();
            if holders.is_empty() {
                break;
            }
            for capture in gather::gather(
                process,
                holders,
                Settings {
                    no_stop: true,
                    ..settings
                },
                Choice::Ptrace,
                false,
                &self.catalog,
            )?
            .captures
            {
                threads.push(Thread {
                    is_hidden: true,
                    ..self.describe(0, capture, &mut explainer).0
                });
            }
        }
        let mut seen = FxHashSet::default();
        let placed = threads
            .iter()
            .flat_map(|thread| &thread.frames)
            .filter_map(|(frame, _)| frame.placed.as_ref());
        let modules = placed
            .filter(|placed| seen.insert(placed.module.id))
            .map(|placed| self.symbols.report(&placed.module))
            .collect();
        let dumped = ProcessDump {
            modules,
            is_consistent: gathered.is_consistent,
            capture: gathered.capture,
            cuts: cuts::take_new(),
            ..ProcessDump::new(process, threads)
        };
        warnings.extend(
            self.shortfalls(&dumped, gathered.refusal, gathered.why_no_perf)
                .into_iter()
                .map(|warning| format!("process {pid}: {warning}")),
        );
        Ok(dumped)
    }

    fn describe(
        &mut self,
        number: usize,
        capture: Capture,
        explainer: &mut Explainer,
    ) -> (Thread, Material) {
        let (process, state) = (Arc::clone(explainer.process()), capture.state());
        let Capture {
            tid,
            name,
            stack,
            blocked,
            schedule,
            stopped,
            snapshot,
            ..
        } = capture;
        let (frames, end) = (&stack.frames, stack.end);
        let depth = self.options.depth.unwrap_or(usize::MAX);
        let named: Vec<_> = (0..frames.len().min(depth))
            .map(|index| {
                (
                    frames[index].clone(),
                    self.symbols.frame(&process, &frames[index..]),
                )
            })
            .collect();
        let is_cut = frames.len() > depth
            || named
                .iter()
                .map(|(_, resolved)| resolved.calls.len())
                .sum::<usize>()
                > depth;
        let thread = Thread {
            number,
            tid,
            name: Some(
                name.or_else(|| Some(process.stat(tid)?.name))
                    .unwrap_or_default(),
            )
            .filter(|name| process.has_thread_names() || !name.is_empty()),
            state,
            stopped,
            wait: blocked
                .map(|evidence| explainer.explain(&evidence, stack.native(), &mut self.symbols)),
            frames: named,
            depth,
            end: if is_cut { End::DepthLimit } else { end },
            schedule,
            is_hidden: false,
            is_stuck: None,
            details: Details::default(),
        };
        let frames = if self.options.stack_usage || snapshot.is_some() {
            stack.native().to_vec()
        } else {
            Vec::new()
        };
        (
            thread,
            Material {
                stack: Stack { frames, end },
                snapshot,
            },
        )
    }

    /// What anyone may know of a process that we may not read: its threads, their names and their
    /// states.
    fn without_stacks(&mut self, process: &Arc<Process>, error: &Error) -> Option<ProcessDump> {
        let end = match error {
            _ if self.options.skips_threads => return None,
            Error::Refused {
                refusal:
                    Refusal::Ourselves
                    | Refusal::KernelThread
                    | Refusal::Zombie { .. }
                    | Refusal::UnlistedThreads
                    | Refusal::ForeignProc,
                ..
            } => return None,
            Error::Refused {
                refusal: Refusal::Not64Bit,
                ..
            } => End::Unsupported,
            Error::Refused { .. } => End::NotPermitted,
            _ => return None,
        };
        let mut explainer = Explainer::new(Arc::clone(process), Arc::clone(&self.catalog));
        let threads = self
            .select(process)
            .into_iter()
            .filter_map(|(number, tid)| {
                let state = process.stat(tid)?.state;
                Some(Thread {
                    state,
                    ..self
                        .describe(
                            number,
                            Capture::new(tid, Stack::missing(end)),
                            &mut explainer,
                        )
                        .0
                })
            });
        Some(ProcessDump::new(process, threads.collect()))
    }

    /// What the dump lacks, and why.
    fn shortfalls(
        &self,
        dumped: &ProcessDump,
        refusal: Option<Refusal>,
        why_no_perf: Option<String>,
    ) -> Vec<String> {
        let count =
            |test: &dyn Fn(&Thread) -> bool| dumped.shown().filter(|thread| test(thread)).count();
        let mut warnings: Vec<String> = refusal
            .iter()
            .map(|refusal| format!("running threads cannot be stopped: {refusal}"))
            .collect();
        let unstopped = count(&|thread| matches!(thread.end, End::NoStop | End::NeedsRegister));
        if self.options.no_stop && unstopped > 0 {
            warnings.push(format!(
                "--no-stop cost all or part of {}",
                crate::text::count(unstopped, "stack")
            ));
        }
        if let Some(why) =
            why_no_perf.filter(|_| dumped.capture.is_some() && !self.options.needs_stops())
        {
            warnings.push(format!(
                "running threads were stopped for a moment, because {why}"
            ));
        }
        warnings.extend(dumped.cuts.iter().map(ToString::to_string));
        if refusal.is_none() && count(&|thread| thread.end == End::NotPermitted) > 0 {
            warnings.push(crate::target::UNREADABLE_CALLS.into());
        }
        if count(&|thread| thread.end == End::NotInProc) > 0 {
            warnings.push(crate::target::NO_POSITIONS.into());
        }
        if self.options.kernel
            && dumped
                .process
                .read_thread_file(dumped.process.live_thread(), "stack")
                .is_err()
        {
            warnings.push(
                "no kernel frames: reading them takes root with CAP_SYS_ADMIN, and a kernel that offers them".into(),
            );
        }
        if dumped.is_consistent == Some(false) {
            warnings.push(
                "the stacks are not all from one instant: some threads could not be held".into(),
            );
        }
        warnings
    }
}

/// One thread's stack as it is now, with arguments, as `rstack --args` prints it but without
/// addresses.
///
/// The lines are inert text. It stops the thread for a moment where `--args` would, and may take as
/// long as reading the debug information does.
pub fn frames_with_arguments(
    process: &Arc<Process>,
    tid: Tid,
    catalog: &Arc<Catalog>,
) -> Result<Vec<String>> {
    const MAX_LINES: usize = 1000;
    let options = Options {
        threads: ThreadFilter {
            tid: vec![tid],
            ..ThreadFilter::default()
        },
        depth: Some(MAX_LINES),
        variables: Wanted {
            arguments: true,
            locals: false,
        },
        ..Options::default()
    };
    let mut dump = Dumper::new(options, Arc::clone(catalog)).dump(std::slice::from_ref(process));
    if let Some(error) = dump.errors.pop() {
        return Err(error);
    }
    let (thread, mut out) = (dump.thread(tid).ok_or(Error::Exited(tid))?, Vec::new());
    text::Printer::new(&mut out, &dump, false)
        .stack(thread, false)
        .map_err(Error::io("cannot write a stack"))?;
    Ok(String::from_utf8_lossy(&out)
        .lines()
        .map(str::to_owned)
        .collect())
}
