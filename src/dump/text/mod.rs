//! A dump as text, in the shape of gdb's `thread apply all bt`.
//!
//! This file has the headers of processes and threads. Every name that comes from the target goes
//! through [`printable`], so that it cannot control the terminal.

mod look;
mod memory;
mod modules;
mod stack;
mod style;
mod tasks;
mod verdicts;

pub use look::{Grouping, Look};
pub(super) use stack::Addresses;

use super::data::{Dump, Evaluation, ProcessDump, Thread};
use super::stack::Register;
use crate::sys::Tid;
use crate::target::Process;
use crate::text::{self, printable};
use crate::value::{Failure, Missing};
use log::debug;
use rustc_hash::FxHashMap;
use stack::LineKey;
use std::cmp::Reverse;
use std::io::{Result, Write};
use style::{BOLD, DIM, Painted, RED, Style};

/// How many of the different things that a group of threads waits for are listed.
const MAX_LISTED_WAITS: usize = 12;
const REGISTERS_IN_A_ROW: usize = 4;

/// Writes one dump.
pub struct Printer<'a> {
    out: &'a mut dyn Write,
    dump: &'a Dump,
    look: &'a Look,
    thread_names: FxHashMap<Tid, &'a str>,
    /// The text of lines without values, which many threads have in common.
    rendered: FxHashMap<LineKey, String>,
    /// The lines of the source files that have been read, by path.
    source_files: FxHashMap<String, Vec<String>>,
}

impl<'a> Printer<'a> {
    pub fn new(out: &'a mut dyn Write, dump: &'a Dump, look: &'a Look) -> Printer<'a> {
        let thread_names = dump
            .threads()
            .filter_map(|thread| Some((thread.tid, thread.name.as_deref()?)))
            .collect();
        Printer {
            out,
            dump,
            look,
            source_files: FxHashMap::default(),
            thread_names,
            rendered: FxHashMap::default(),
        }
    }

    fn paint<T>(&self, style: Style, text: T) -> Painted<T> {
        let style = self.look.colour.then_some(style);
        Painted { style, text }
    }

    /// Writes the whole dump: the threads of each process, and then the deadlocks and the other
    /// findings.
    pub fn stacks(&mut self) -> Result<()> {
        let dump = self.dump;
        if dump.processes.iter().any(|it| it.memory.is_some()) {
            self.memories()?;
            return self.modules();
        }

        let has_tasks = dump.processes.iter().any(|it| it.tasks.are_shown());
        if self.look.grouping == Grouping::AcrossProcesses && !has_tasks {
            for dumped in &dump.processes {
                self.heading(dumped)?;
                self.preamble(dumped)?;
            }
            writeln!(self.out)?;
            self.threads(&dump.groups())?;
        } else {
            for (index, dumped) in dump.processes.iter().enumerate() {
                self.process(dumped, index == 0)?;
            }
        }
        self.modules()?;

        for cycle in &dump.deadlocks {
            self.deadlock("Deadlock", cycle)?;
        }
        for cycle in &dump.likely_deadlocks {
            self.deadlock("Likely deadlock", cycle)?;
        }
        self.findings(&dump.processes)
    }

    fn process(&mut self, dumped: &ProcessDump, is_first: bool) -> Result<()> {
        if self.look.with_headings {
            if !is_first {
                writeln!(self.out)?;
            }
            self.heading(dumped)?;
            writeln!(self.out)?;
        }
        self.preamble(dumped)?;

        if dumped.tasks.are_shown() {
            return self.tasks(dumped);
        }

        let groups = match self.look.grouping {
            Grouping::None => dumped.shown().map(|thread| vec![thread]).collect(),
            _ => dumped.groups(),
        };
        self.threads(&groups)?;
        self.count_of_goroutines(dumped)
    }

    fn heading(&mut self, dumped: &ProcessDump) -> Result<()> {
        write!(self.out, "{}", self.paint(BOLD, process_title(dumped)))?;
        match &dumped.title {
            Some(title) if self.look.with_titles => writeln!(self.out, " ({})", printable(title)),
            _ => writeln!(self.out),
        }
    }

    /// Writes one round of a watch: the values of expressions alone, each with the time.
    pub fn watch(&mut self, seconds: f64) -> Result<()> {
        let time = self.paint(DIM, format!("[{seconds:.3} s]"));
        for dumped in &self.dump.processes {
            let process = if self.look.with_headings {
                format!("process {}: ", dumped.process.pid())
            } else {
                String::new()
            };
            for line in dumped.evaluations.iter().filter_map(assignment) {
                writeln!(self.out, "{time} {process}{line}")?;
            }
        }
        Ok(())
    }

    /// Writes what comes before the threads: the signal that ended a core's process, and the values
    /// of expressions.
    fn preamble(&mut self, dumped: &ProcessDump) -> Result<()> {
        let has_threads = !dumped.threads.is_empty();
        let mut lines = Vec::new();
        if has_threads && let Some(signal) = dumped.process.fatal_signal() {
            let title = process_title(dumped);
            let ending = format!("{title} received {signal}, in LWP {}", signal.tid);
            lines.push(self.paint(RED, ending).to_string());
        }
        lines.extend(dumped.evaluations.iter().filter_map(assignment));

        for line in &lines {
            writeln!(self.out, "{line}")?;
        }
        if has_threads && !lines.is_empty() {
            writeln!(self.out)?;
        }
        Ok(())
    }

    fn threads(&mut self, groups: &[Vec<&Thread>]) -> Result<()> {
        for (index, group) in groups.iter().enumerate() {
            if index > 0 {
                writeln!(self.out)?;
            }
            match group[..] {
                [thread] => self.thread_header(thread)?,
                _ => self.group_header(group)?,
            }
            self.usage(group[0])?;
            self.registers(group[0])?;
            self.stack(&group[0].stack, Addresses::Shown)?;
        }
        Ok(())
    }

    fn thread_header(&mut self, thread: &Thread) -> Result<()> {
        let title = format!("Thread {} ({})", thread.number, label(thread));
        let activity = self.activity(thread);
        writeln!(self.out, "{} {activity}", self.paint(BOLD, title))
    }

    /// Threads with one stack can wait for different things, so each thing gets a line.
    fn group_header(&mut self, group: &[&Thread]) -> Result<()> {
        let mut by_activity: FxHashMap<String, Vec<&Thread>> = FxHashMap::default();
        for &thread in group {
            let activity = self.activity(thread);
            by_activity.entry(activity).or_default().push(thread);
        }
        let mut parts: Vec<_> = by_activity.into_iter().collect();
        parts.sort_by_key(|(_, threads)| {
            (Reverse(threads.len()), threads[0].number, threads[0].tid)
        });

        let title = format!("{} threads ({})", group.len(), labels(group));
        let title = self.paint(BOLD, title);
        if let [(activity, _)] = &parts[..] {
            return writeln!(self.out, "{title} {activity}");
        }

        writeln!(self.out, "{title}")?;
        for (activity, threads) in parts.iter().take(MAX_LISTED_WAITS) {
            writeln!(self.out, "    {} {activity}", labels(threads))?;
        }
        match parts.len().saturating_sub(MAX_LISTED_WAITS) {
            0 => Ok(()),
            more => writeln!(self.out, "    and {}", text::count(more, "other wait")),
        }
    }

    /// What a thread is doing: "running", or "waiting for mutex ...".
    fn activity(&self, thread: &Thread) -> String {
        if let Some(wait) = &thread.wait {
            return printable(&wait.describe(|id| self.name_of(id))).into_owned();
        }

        let process = self.first_process();
        match process.and_then(|process| process.fatal_signal_of(thread.tid)) {
            Some(signal) => format!("received {}", signal.name),
            None if thread.state == 'R' => "running".into(),
            None => format!("in state {}", thread.state),
        }
    }

    /// A core is always dumped by itself, so the first process tells whether the dump is of one.
    fn first_process(&self) -> Option<&Process> {
        self.dump.processes.first().map(|dumped| &*dumped.process)
    }

    /// The name of a thread or a process, which need not be in the dump.
    fn name_of(&self, id: Tid) -> Option<String> {
        if let Some(&name) = self.thread_names.get(&id) {
            return Some(name.to_owned());
        }
        if self
            .first_process()
            .is_some_and(|process| !process.has_current_ids())
        {
            return None;
        }

        let process = Process::open(id)
            .inspect_err(|error| debug!("a holder stays without a name: {error}"))
            .ok()?;
        Some(process.stat(id)?.name)
    }

    fn usage(&mut self, thread: &Thread) -> Result<()> {
        let Some(usage) = &thread.stack.details.usage else {
            return Ok(());
        };
        let used = text::thousands(usage.used);
        let Some(size) = usage.size else {
            return writeln!(self.out, "    stack: {used} bytes used, of an unknown size");
        };

        let percent = text::percent(usage.used, size);
        let size = text::thousands(size);
        write!(
            self.out,
            "    stack: {used} of {size} bytes used ({percent:.1}%)"
        )?;

        if usage.is_near_overflow() == Some(true) {
            let alarm = if usage.has_overflowed {
                "overflowed"
            } else {
                "near overflow"
            };
            write!(self.out, ", {}", self.paint(RED, alarm))?;
        }
        writeln!(self.out)
    }

    fn registers(&mut self, thread: &Thread) -> Result<()> {
        let Some(registers) = &thread.stack.details.registers else {
            return Ok(());
        };
        for row in registers.chunks(REGISTERS_IN_A_ROW) {
            let cells: Vec<String> = row.iter().map(register_cell).collect();
            writeln!(self.out, "    {}", cells.join("  ").trim_end())?;
        }
        Ok(())
    }
}

/// `Process 11 "server"`.
fn process_title(dumped: &ProcessDump) -> String {
    let command = printable(&dumped.command);
    format!("Process {} \"{command}\"", dumped.process.pid())
}

fn register_cell(register: &Register) -> String {
    let value = match register.value {
        Some(value) => format!("{value:#018x}"),
        None => Missing::Unavailable.to_string(),
    };
    format!("{:<7} {value:<18}", register.name)
}

/// `count = 3`. It is `None` for an expression that can never have a value, for which standard
/// error has the reason.
fn assignment(
    Evaluation {
        expression,
        tid,
        value,
    }: &Evaluation,
) -> Option<String> {
    let value = match value {
        Ok(value) => value,
        Err(Failure::Unreadable(_)) => &Missing::Unavailable.to_string(),
        Err(Failure::Meaningless(_)) => return None,
    };
    let thread = tid.map_or(String::new(), |tid| format!("[LWP {tid}] "));
    Some(format!("{thread}{} = {value}", printable(expression)))
}

/// `LWP 14 "flusher"`.
fn label(thread: &Thread) -> String {
    printable(&thread.label()).into_owned()
}

/// `LWP 11 12 13 "worker", LWP 14 "flusher"`.
fn labels(threads: &[&Thread]) -> String {
    let namesakes = threads.chunk_by(|one, next| one.name == next.name);
    let labels: Vec<String> = namesakes.map(label_of_namesakes).collect();
    labels.join(", ")
}

/// `LWP 11 12 13 "worker"`.
fn label_of_namesakes(threads: &[&Thread]) -> String {
    let tids: Vec<String> = threads
        .iter()
        .map(|thread| thread.tid.to_string())
        .collect();
    let tids = tids.join(" ");
    match &threads[0].name {
        Some(name) => format!("LWP {tids} \"{}\"", printable(name)),
        None => format!("LWP {tids}"),
    }
}
