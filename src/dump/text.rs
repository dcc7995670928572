//! A dump as text, in the shape of gdb's `thread apply all bt`.

use super::progress::{History, Progress};
use super::{Dump, Line, ProcessDump, Thread};
use crate::sys::Tid;
use crate::target::Process;
use crate::text::{self, printable};
use crate::unwind::End;
use crate::wait::Holder;
use rustc_hash::FxHashMap;
use std::fmt::Display;
use std::io::{Result, Write};

/// How many threads are listed by id for each thing that a group waits for, and how many such things.
const LISTED: usize = 12;

const BOLD: &str = "1";
const DIM: &str = "2";
const RED: &str = "1;31";
const GREEN: &str = "32";
const YELLOW: &str = "33";

pub struct Printer<'a> {
    out: &'a mut dyn Write,
    dump: &'a Dump,
    colour: bool,
    names: FxHashMap<Tid, &'a str>,
}

struct Painted<T>(Option<&'static str>, T);

impl<T: Display> Display for Painted<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self.0 {
            Some(style) => write!(f, "\x1b[{style}m{}\x1b[0m", self.1),
            None => self.1.fmt(f),
        }
    }
}

fn label(thread: &Thread) -> String {
    format!("LWP {} \"{}\"", thread.tid, printable(&thread.name))
}

impl<'a> Printer<'a> {
    pub fn new(out: &'a mut dyn Write, dump: &'a Dump, colour: bool) -> Printer<'a> {
        let threads = dump.processes.iter().flat_map(|process| &process.threads);
        Printer { out, dump, colour, names: threads.map(|thread| (thread.tid, thread.name.as_str())).collect() }
    }

    fn paint<T>(&self, style: &'static str, text: T) -> Painted<T> {
        Painted(self.colour.then_some(style), text)
    }

    pub fn stacks(&mut self, grouped: bool, with_titles: bool) -> Result<()> {
        for (index, dumped) in self.dump.processes.iter().enumerate() {
            if with_titles {
                let title = format!("Process {} \"{}\"", dumped.process.pid(), printable(&dumped.command));
                writeln!(self.out, "{}{}\n", if index > 0 { "\n" } else { "" }, self.paint(BOLD, title))?;
            }
            self.process(dumped, grouped)?;
        }
        self.dump.deadlocks.iter().try_for_each(|cycle| self.deadlock(cycle))
    }

    fn process(&mut self, dumped: &ProcessDump, grouped: bool) -> Result<()> {
        let groups = if grouped { dumped.groups() } else { dumped.shown().map(|thread| vec![thread]).collect() };
        for (index, group) in groups.iter().enumerate() {
            if index > 0 {
                writeln!(self.out)?;
            }
            match group[..] {
                [thread] => {
                    let title = format!("Thread {} ({})", thread.number, label(thread));
                    writeln!(self.out, "{} {}", self.paint(BOLD, title), self.activity(thread))?;
                }
                _ => self.group_header(group)?,
            }
            self.stack(group[0])?;
        }
        Ok(())
    }

    fn activity(&self, thread: &Thread) -> String {
        let name_of = |id| {
            self.names.get(&id).map(|&name| name.to_owned()).or_else(|| Some(Process::open(id).ok()?.stat(id)?.name))
        };
        match (&thread.wait, thread.state) {
            (Some(wait), _) => printable(&wait.describe(name_of)).into_owned(),
            (None, 'R') => "running".into(),
            (None, state) => format!("in state {state}"),
        }
    }

    /// Threads with one stack can wait for different things, so each thing gets a line.
    fn group_header(&mut self, group: &[&Thread]) -> Result<()> {
        let mut by_activity: FxHashMap<String, Vec<&Thread>> = FxHashMap::default();
        group.iter().for_each(|&thread| by_activity.entry(self.activity(thread)).or_default().push(thread));
        let mut parts: Vec<_> = by_activity.into_iter().collect();
        parts.sort_by_key(|(_, threads)| (std::cmp::Reverse(threads.len()), threads[0].number));
        let title = format!("{} threads ({})", group.len(), list(group));
        match &parts[..] {
            [(activity, _)] => return writeln!(self.out, "{} {activity}", self.paint(BOLD, title)),
            _ => writeln!(self.out, "{}", self.paint(BOLD, title))?,
        }
        for (activity, threads) in parts.iter().take(LISTED) {
            writeln!(self.out, "    {} {activity}", list(threads))?;
        }
        match parts.len().saturating_sub(LISTED) {
            0 => Ok(()),
            more => writeln!(self.out, "    and {}", text::count(more, "other wait")),
        }
    }

    fn stack(&mut self, thread: &Thread) -> Result<()> {
        for (number, function) in thread.kernel.iter().enumerate() {
            writeln!(
                self.out,
                "#{number:<2} {:18} in {} () from [kernel]",
                "",
                self.paint(YELLOW, printable(function))
            )?;
        }
        for (number, line) in (thread.kernel.len()..).zip(thread.lines()) {
            write!(self.out, "#{number:<2} {} in ", self.paint(DIM, format_args!("{:#018x}", line.frame.address)))?;
            self.frame(&line)?;
        }
        match thread.end {
            End::Root => Ok(()),
            end if thread.frames.is_empty() && end != End::DepthLimit => {
                writeln!(self.out, "    (no stack: {})", end.explanation())
            }
            end => writeln!(self.out, "    (the stack ends early: {})", end.explanation()),
        }
    }

    fn frame(&mut self, Line { frame, call, is_inlined, shared_with }: &Line) -> Result<()> {
        let name = call.function.as_deref().map(printable).unwrap_or_else(|| match frame.placed {
            Some(placed) => {
                format!("{}+{:#x}", printable(text::file_name(&placed.module.name)), placed.svma(frame.address).0)
                    .into()
            }
            None => "??".into(),
        });
        write!(self.out, "{}", self.paint(YELLOW, name))?;
        match (call.at.file.as_ref().zip(call.at.line), frame.placed) {
            _ if frame.is_signal => {}
            (Some((file, line)), _) => {
                write!(self.out, " () at {}:{line}", self.paint(GREEN, printable(file.as_compiled())))?
            }
            (_, Some(placed)) => write!(self.out, " () from {}", printable(&placed.module.name))?,
            _ => write!(self.out, " ()")?,
        }
        if *is_inlined {
            write!(self.out, " {}", self.paint(DIM, "[inlined]"))?;
        }
        if frame.guessed {
            write!(self.out, " [guessed]")?;
        }
        if !shared_with.is_empty() {
            write!(self.out, " [identical code shared with {}]", printable(&shared_with.join(", ")))?;
        }
        writeln!(self.out)
    }

    fn deadlock(&mut self, cycle: &[Tid]) -> Result<()> {
        let threads: Vec<&Thread> = cycle.iter().filter_map(|&tid| self.dump.thread(tid)).collect();
        let title = match (cycle.len(), threads.first().and_then(|thread| thread.wait.as_ref()).map(|wait| wait.holder))
        {
            (1, Some(Holder::Gone(_))) => "a thread waits for a lock whose holder has exited".to_owned(),
            (1, Some(Holder::Refused)) => "a thread was refused a lock, and sleeps for ever".to_owned(),
            (1, _) => "a thread waits for itself".to_owned(),
            (length, _) => format!("{length} threads wait for each other"),
        };
        writeln!(self.out, "\n{}", self.paint(RED, format_args!("Deadlock: {title}")))?;
        for thread in threads {
            writeln!(self.out, "  {} is {}", label(thread), self.activity(thread))?;
            if let Some(line) = own_code(thread) {
                write!(self.out, "      in ")?;
                self.frame(&line)?;
            }
        }
        Ok(())
    }

    /// The verdict on the threads of the last of several dumps.
    pub fn progress(&mut self, history: &History, dumps: usize, seconds: f64) -> Result<()> {
        let title = format!("Over {dumps} dumps in {seconds:.1} s");
        writeln!(self.out, "\n{} (stuck: it did not run at all)", self.paint(BOLD, title))?;
        let verdicts = [
            (Some(Progress::Stuck), "stuck", ""),
            (Some(Progress::SamePlace), "moving", " (the same functions each time)"),
            (Some(Progress::Moving), "moving", ""),
            (None, "new", ""),
        ];
        for (progress, word, remark) in verdicts {
            let all = self.dump.processes.iter().flat_map(ProcessDump::shown);
            for thread in all.filter(|thread| history.progress(thread.tid) == progress) {
                let function = own_code(thread).and_then(|line| line.call.function.as_deref());
                let place = function.map(|name| format!(" in {}", printable(name))).unwrap_or_default();
                writeln!(self.out, "  {word:<6} {}{place}{remark}: {}", label(thread), self.activity(thread))?;
            }
        }
        Ok(())
    }
}

/// `LWP 11 12 13 "worker", LWP 14 "flusher"`.
fn list(threads: &[&Thread]) -> String {
    let run = |run: &[&Thread]| {
        let tids: Vec<String> = run.iter().map(|thread| thread.tid.to_string()).collect();
        format!("LWP {} \"{}\"", tids.join(" "), printable(&run[0].name))
    };
    threads.chunk_by(|a, b| a.name == b.name).map(run).collect::<Vec<_>>().join(", ")
}

/// The innermost call that is the program's own, and not a runtime library's.
fn own_code(thread: &Thread) -> Option<Line<'_>> {
    let is_own = |line: &Line| {
        let module = line.frame.placed.map_or("", |placed| &placed.module.name);
        let file = line.call.at.file.as_ref().map_or("", |file| &file.path);
        !crate::symbol::name::is_runtime(line.call.function.as_deref().unwrap_or_default(), file, module)
    };
    thread.lines().find(is_own).or_else(|| thread.lines().next())
}
