//! Taking a dump: choosing threads, capturing them, and naming what was captured.

mod second_looks;
mod tasks;

use super::data::{Dump, Evaluation, ProcessDump, Thread};
use super::details::{self, RawStack};
use super::gather::{self, Method, Summary};
use super::options::Options;
use super::stack::NamedStack;
use super::{holders, modules, shortfalls, sleepers};
use crate::capture::Capture;
use crate::inspect::Inspector;
use crate::memory;
use crate::module::{AddressSpace, Catalog};
use crate::runtime::Scripts;
use crate::stop::cuts;
use crate::symbol::{ModuleRecord, Symbolizer};
use crate::sys::Tid;
use crate::target::{DescriptorShortage, Process};
use crate::unwind::{Frame, Stack};
use crate::value::{ValueCache, ValueReader};
use crate::{Error, Result};
use log::debug;
use rustc_hash::{FxHashMap, FxHashSet};
use std::cell::LazyCell;
use std::sync::Arc;

/// The threads that were listed can all be gone before they are read, in a process that replaces
/// them quickly or calls `exec`. They are then listed again, at most so many times.
const MAX_RELISTINGS: usize = 16;

/// Takes dumps, and keeps the debug information that it has read from one to the next.
pub struct Dumper {
    options: Options,
    catalog: Arc<Catalog>,
    inspector: Inspector,
    knowledge: ValueCache,
}

/// A thread that was asked for.
struct Selected {
    /// See [`Thread::number`].
    number: usize,
    tid: Tid,
}

/// What came of reading the selected threads of a process.
struct ThreadsRead {
    threads: Vec<Thread>,
    /// One for each of `threads`.
    raw_stacks: Vec<RawStack>,
    /// The threads that we set out to read. Some may have been gone.
    tried: FxHashSet<Tid>,
    summary: Summary,
}

impl Dumper {
    pub fn new(options: Options, catalog: Arc<Catalog>) -> Dumper {
        let wants_values = options.wants_variables() || !options.expressions.is_empty();
        let symbolizer = if wants_values || options.memory.is_some() {
            Symbolizer::for_values()
        } else {
            Symbolizer::new(options.names_only)
        };
        Dumper {
            inspector: Inspector::new(Arc::clone(&catalog), symbolizer),
            options,
            catalog,
            knowledge: ValueCache::default(),
        }
    }

    /// Reads the processes one after another, and then looks for deadlocks in and between them.
    pub fn dump(&mut self, processes: &[Arc<Process>]) -> Dump {
        let mut dump = Dump {
            has_usage: self.options.stack_usage,
            ownership: self.options.ownership.clone(),
            ..Dump::default()
        };
        for process in processes {
            self.inspector.follow(process);
            self.add_process(process, &mut dump);
        }

        let waits: Vec<_> = dump.processes.iter().flat_map(ProcessDump::waits).collect();
        dump.likely_deadlocks = self.inspector.find_likely_deadlocks(&waits);
        dump.deadlocks = self.inspector.find_deadlocks(waits);
        dump.warnings.extend(self.inspector.take_warnings());

        // What is known of a process's locks and sockets may be out of date by the next dump.
        for process in processes {
            self.inspector.forget(process.pid());
        }
        dump
    }

    fn add_process(&mut self, process: &Arc<Process>, dump: &mut Dump) {
        if let Some(warning) = process.warning() {
            dump.warnings.push(warning);
        }

        // A lack of descriptors makes threads look as if they had exited, so it overrides any other
        // result.
        let shortage = DescriptorShortage::watch();
        let dumped = self.dump_process(process, &mut dump.warnings);
        match shortage.check().and(dumped) {
            Ok(mut dumped) => {
                dumped.evaluations = self.evaluate_expressions(process, &mut dump.errors);
                if self.options.modules {
                    modules::add_all(&mut dumped, &self.catalog, &mut dump.warnings);
                }
                dump.processes.push(dumped);
            }
            Err(error) => {
                if let Some(dumped) = self.dump_without_stacks(process, &error) {
                    dump.processes.push(dumped);
                }
                dump.errors.push(error);
            }
        }
    }

    fn dump_process(
        &mut self,
        process: &Arc<Process>,
        warnings: &mut Vec<String>,
    ) -> Result<ProcessDump> {
        process.check_access()?;
        if let Some(progress) = &self.options.memory {
            let options = memory::Options {
                consistent: self.options.consistent,
                budget: None,
            };
            let symbols = self.inspector.symbolizer();
            let report = memory::explain(process, &self.catalog, symbols, options, progress)?;
            return Ok(ProcessDump {
                is_consistent: options.consistent.then_some(report.consistent),
                cuts: cuts::take_new(),
                memory: Some(report),
                ..ProcessDump::new(process, Vec::new())
            });
        }
        if self.options.skips_threads {
            return Ok(ProcessDump::new(process, Vec::new()));
        }

        let ThreadsRead {
            mut threads,
            mut raw_stacks,
            tried,
            summary,
        } = self.read_selected(process)?;
        self.add_details(process, &mut threads, &raw_stacks, warnings);
        if !self.options.threads.is_empty() {
            self.add_hidden_holders(process, &mut threads, &mut raw_stacks, tried)?;
        }
        if holders::is_any_untold(&threads) {
            self.add_likely_holders(process, &mut threads, &mut raw_stacks)?;
        }
        holders::name_locks(&mut self.inspector, process, &mut threads, &raw_stacks);
        let tasks = self.read_tasks(process, &threads, warnings);
        holders::drop_unawaited_hidden(&mut threads);
        sort_crashed_first(process, &mut threads);

        let dumped = ProcessDump {
            modules: self.report_modules(&threads),
            is_consistent: summary.is_consistent,
            capture: summary.capture,
            cuts: cuts::take_new(),
            tasks,
            ..ProcessDump::new(process, threads)
        };
        for warning in shortfalls::warnings(&dumped, &self.options, &summary.obstacles) {
            warnings.push(format!("process {}: {warning}", process.pid()));
        }
        Ok(dumped)
    }

    /// What anyone may know of a process that we may not read: its threads, their names and their
    /// states.
    fn dump_without_stacks(
        &mut self,
        process: &Arc<Process>,
        error: &Error,
    ) -> Option<ProcessDump> {
        if self.options.skips_threads {
            return None;
        }
        let end = shortfalls::end_of_unread_stacks(error)?;

        let mut threads = Vec::new();
        for Selected { number, tid } in self.select(process) {
            let Some(stat) = process.stat(tid) else {
                continue;
            };
            let capture = Capture::new(tid, Stack::missing(end));
            let (mut thread, _) = self.describe(process, number, capture);
            thread.state = stat.state;
            threads.push(thread);
        }
        Some(ProcessDump::new(process, threads))
    }

    fn select(&self, process: &Arc<Process>) -> Vec<Selected> {
        let filter = &self.options.threads;
        let mut scripts = LazyCell::new(|| {
            let mut space = AddressSpace::new(Arc::clone(process), Arc::clone(&self.catalog));
            let mut scripts = Scripts::new(process, false);
            scripts.notice_in(space.modules().iter(), &mut space);
            scripts
        });
        let name_of = |tid| process.stat(tid).map(|stat| stat.name).unwrap_or_default();
        let mut admits = |tid| {
            filter.admits(tid, || name_of(tid))
                || filter.admits(tid, || {
                    scripts.thread_name(tid).unwrap_or_else(|| name_of(tid))
                })
        };

        (1..)
            .zip(process.threads())
            .filter(|&(_, tid)| admits(tid))
            .map(|(number, tid)| Selected { number, tid })
            .collect()
    }

    /// Lists the threads that were asked for and reads them, until at least one could be read.
    fn read_selected(&mut self, process: &Arc<Process>) -> Result<ThreadsRead> {
        let pid = process.pid();
        for _ in 0..=MAX_RELISTINGS {
            let selected = self.select(process);
            let read = self.read_threads(process, &selected)?;
            if !read.threads.is_empty() {
                return Ok(read);
            }

            if !process.await_live_thread() {
                return Err(Error::Exited(pid));
            }
            if selected.is_empty() && !self.options.threads.is_empty() {
                break;
            }
            debug!("the threads that process {pid} listed were gone before they could be read");
        }
        Err(Error::NoThreadMatches(pid))
    }

    fn read_threads(
        &mut self,
        process: &Arc<Process>,
        selected: &[Selected],
    ) -> Result<ThreadsRead> {
        let numbers: FxHashMap<Tid, usize> = selected
            .iter()
            .map(|thread| (thread.tid, thread.number))
            .collect();
        let mut tids: Vec<Tid> = selected.iter().map(|thread| thread.tid).collect();
        let catalog = Arc::clone(&self.catalog);
        let method = Method {
            settings: self.options.capture_settings(),
            choice: self.options.capture,
            consistent: self.options.consistent,
        };

        // Sleepers are named while others are still being read, unless naming may download debug
        // files. A download must not come between the sleeping threads and the rest.
        let mut described = Vec::new();
        let mut undescribed = Vec::new();
        if !method.consistent {
            let mut done = FxHashSet::default();
            sleepers::read(process, &tids, method.settings, &catalog, |capture| {
                done.insert(capture.tid);
                if catalog.search.debuginfod.is_some() {
                    undescribed.push(capture);
                } else {
                    described.push(self.describe(process, numbers[&capture.tid], capture));
                }
            })?;
            tids.retain(|tid| !done.contains(tid));
        }

        let gathered = gather::gather(process, tids, method, &catalog)?;
        for capture in undescribed.into_iter().chain(gathered.captures) {
            described.push(self.describe(process, numbers[&capture.tid], capture));
        }

        let (threads, raw_stacks) = described.into_iter().unzip();
        Ok(ThreadsRead {
            threads,
            raw_stacks,
            tried: numbers.into_keys().collect(),
            summary: gathered.summary,
        })
    }

    /// Names a captured thread's frames, and explains its wait.
    fn describe(
        &mut self,
        process: &Process,
        number: usize,
        capture: Capture,
    ) -> (Thread, RawStack) {
        let state = capture.state();
        let stack = &capture.stack;

        let os_name = thread_name(process, capture.tid, capture.name);
        let wait = capture.blocked.and_then(|evidence| {
            self.inspector
                .explain_wait(process.pid(), &evidence, stack.native())
        });
        let thread = Thread {
            number,
            tid: capture.tid,
            name: capture.script_name.or(os_name.clone()),
            os_name,
            state,
            stopped: capture.stopped,
            wait,
            stack: NamedStack::new(stack, self.options.depth, process, &mut self.inspector),
            schedule: capture.schedule,
            is_hidden: false,
            is_stuck: None,
        };

        let mut raw_stack = RawStack {
            end: stack.end,
            frames: capture.stack.frames,
            snapshot: capture.snapshot,
        };
        raw_stack.frames.retain(Frame::is_native);
        (thread, raw_stack)
    }

    /// The modules that the threads have frames in, in the order in which they first appear.
    fn report_modules(&mut self, threads: &[Thread]) -> Vec<ModuleRecord> {
        let mut seen = FxHashSet::default();
        let mut reports = Vec::new();
        for (frame, _) in threads.iter().flat_map(|thread| &thread.stack.frames) {
            if let Some(placed) = &frame.placed
                && seen.insert(placed.module.id)
            {
                reports.push(self.inspector.report_module(&placed.module));
            }
        }
        reports
    }

    fn add_details(
        &mut self,
        process: &Arc<Process>,
        threads: &mut [Thread],
        raw_stacks: &[RawStack],
        warnings: &mut Vec<String>,
    ) {
        if self.options.stack_usage {
            details::add_usage(process, threads, raw_stacks);
        }
        if self.options.registers {
            details::add_registers(threads, raw_stacks);
        }

        if self.options.wants_variables() {
            let wanted = self.options.variables;
            let symbolizer = self.inspector.symbolizer();
            let mut reader =
                ValueReader::new(process, &self.catalog, &mut self.knowledge, symbolizer);
            details::add_variables(&mut reader, wanted, process, threads, raw_stacks);

            let frames = raw_stacks.iter().flat_map(|stack| &stack.frames);
            let is_in_interpreter = |frame: &Frame| {
                let placed = frame.placed.as_ref();
                placed.is_some_and(|it| it.module.python().is_some_and(|it| it.minor.is_some()))
            };
            if let Some(warning) = reader.warning(frames.filter(|it| !is_in_interpreter(it))) {
                warnings.push(warning);
            }
        }
    }

    fn evaluate_expressions(
        &mut self,
        process: &Arc<Process>,
        errors: &mut Vec<Error>,
    ) -> Vec<Evaluation> {
        if self.options.expressions.is_empty() {
            return Vec::new();
        }

        let symbolizer = self.inspector.symbolizer();
        let mut reader = ValueReader::new(process, &self.catalog, &mut self.knowledge, symbolizer);
        let name_of = |tid| thread_name(process, tid, None).unwrap_or_default();
        let admits = |&tid: &Tid| self.options.threads.admits(tid, || name_of(tid));
        let threads = || process.threads().into_iter().filter(admits).collect();
        details::evaluate(&mut reader, &self.options.expressions, threads, errors)
    }
}

/// See [`Thread::name`]. `captured` is the name that was read along with the stack, if one was.
fn thread_name(process: &Process, tid: Tid, captured: Option<String>) -> Option<String> {
    let name = captured.or_else(|| Some(process.stat(tid)?.name));
    let name = name.unwrap_or_default();
    (process.has_thread_names() || !name.is_empty()).then_some(name)
}

/// Puts the thread that got a core's fatal signal first, and the others in their order.
fn sort_crashed_first(process: &Process, threads: &mut [Thread]) {
    threads.sort_by_cached_key(|thread| {
        let has_crashed = process.fatal_signal_of(thread.tid).is_some();
        (!has_crashed, thread.number)
    });
}
