//! A dump as text, in the shape of gdb's `thread apply all bt`.

use super::details::Printed;
use super::progress::{History, Progress};
use super::recursion::{self, Fold};
use super::{Dump, Line, ProcessDump, Thread};
use crate::inspect::wait::Holder;
use crate::symbol::Call;
use crate::sys::Tid;
use crate::target::Process;
use crate::text::{self, printable};
use crate::unwind::End;
use crate::value::{Failure, Missing, Variable};
use rustc_hash::FxHashMap;
use std::fmt::Display;
use std::io::{Result, Write};

/// How many threads are listed by id for each thing that a group waits for, and how many such
/// things.
const LISTED: usize = 12;
const MAX_RENDERED: usize = 1 << 16;

const BOLD: &str = "1";
const DIM: &str = "2";
const RED: &str = "1;31";
const GREEN: &str = "32";
const YELLOW: &str = "33";
const CYAN: &str = "36";

pub struct Printer<'a> {
    out: &'a mut dyn Write,
    dump: &'a Dump,
    colour: bool,
    names: FxHashMap<Tid, &'a str>,
    /// The text of lines without values, which many threads have in common: by address, call,
    /// number, and whether guessed.
    rendered: FxHashMap<(u64, *const Call, usize, bool), String>,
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
    list(&[thread])
}

impl<'a> Printer<'a> {
    pub fn new(out: &'a mut dyn Write, dump: &'a Dump, colour: bool) -> Printer<'a> {
        let threads = dump.processes.iter().flat_map(|process| &process.threads);
        Printer {
            out,
            dump,
            colour,
            rendered: FxHashMap::default(),
            names: threads
                .filter_map(|thread| Some((thread.tid, thread.name.as_deref()?)))
                .collect(),
        }
    }

    fn paint<T>(&self, style: &'static str, text: T) -> Painted<T> {
        Painted(self.colour.then_some(style), text)
    }

    pub fn stacks(&mut self, grouped: bool, with_titles: bool) -> Result<()> {
        for (index, dumped) in self.dump.processes.iter().enumerate() {
            if with_titles {
                let title = format!(
                    "Process {} \"{}\"",
                    dumped.process.pid(),
                    printable(&dumped.command)
                );
                writeln!(
                    self.out,
                    "{}{}\n",
                    if index > 0 { "\n" } else { "" },
                    self.paint(BOLD, title)
                )?;
            }
            self.summary(dumped)?;
            self.process(dumped, grouped)?;
        }
        self.dump
            .deadlocks
            .iter()
            .try_for_each(|cycle| self.deadlock(cycle))
    }

    /// What comes before the threads: the signal that ended a core's process, and the values of
    /// expressions.
    fn summary(&mut self, dumped: &ProcessDump) -> Result<()> {
        let signal = dumped
            .process
            .fatal_signal()
            .filter(|_| !dumped.threads.is_empty());
        let (pid, command) = (dumped.process.pid(), printable(&dumped.command));
        let ending = signal.map(|signal| {
            format!(
                "Process {pid} \"{command}\" received {signal}, in LWP {}",
                signal.tid
            )
        });
        let mut lines: Vec<String> = ending
            .map(|ending| self.paint(RED, ending).to_string())
            .into_iter()
            .collect();
        lines.extend(dumped.printed.iter().filter_map(assignment));
        lines.extend((!lines.is_empty() && !dumped.threads.is_empty()).then(String::new));
        lines
            .iter()
            .try_for_each(|line| writeln!(self.out, "{line}"))
    }

    /// One round of a watch: the values of expressions alone, each with the time.
    pub fn watch(&mut self, seconds: f64, with_pids: bool) -> Result<()> {
        for dumped in &self.dump.processes {
            let pid = if with_pids {
                format!("process {}: ", dumped.process.pid())
            } else {
                String::new()
            };
            for line in dumped.printed.iter().filter_map(assignment) {
                writeln!(
                    self.out,
                    "{} {pid}{line}",
                    self.paint(DIM, format_args!("[{seconds:.3} s]"))
                )?;
            }
        }
        Ok(())
    }

    fn process(&mut self, dumped: &ProcessDump, grouped: bool) -> Result<()> {
        let groups = if grouped {
            dumped.groups()
        } else {
            dumped.shown().map(|thread| vec![thread]).collect()
        };
        for (index, group) in groups.iter().enumerate() {
            if index > 0 {
                writeln!(self.out)?;
            }
            match group[..] {
                [thread] => {
                    let title = format!("Thread {} ({})", thread.number, label(thread));
                    writeln!(
                        self.out,
                        "{} {}",
                        self.paint(BOLD, title),
                        self.activity(thread)
                    )?;
                }
                _ => self.group_header(group)?,
            }
            self.usage(group[0])?;
            self.registers(group[0])?;
            self.stack(group[0], true)?;
        }
        Ok(())
    }

    fn activity(&self, thread: &Thread) -> String {
        let process = self.dump.processes.first().map(|dumped| &dumped.process);
        let live_name = |id| {
            process
                .is_none_or(|process| process.has_current_ids())
                .then(|| Some(Process::open(id).ok()?.stat(id)?.name))?
        };
        let name_of = |id| {
            self.names
                .get(&id)
                .map(|&name| name.to_owned())
                .or_else(|| live_name(id))
        };
        let signal = process.and_then(|process| process.fatal_signal_of(thread.tid));
        match (&thread.wait, signal, thread.state) {
            (Some(wait), ..) => printable(&wait.describe(name_of)).into_owned(),
            (None, Some(signal), _) => format!("received {}", signal.name),
            (None, None, 'R') => "running".into(),
            (None, None, state) => format!("in state {state}"),
        }
    }

    /// Threads with one stack can wait for different things, so each thing gets a line.
    fn group_header(&mut self, group: &[&Thread]) -> Result<()> {
        let mut by_activity: FxHashMap<String, Vec<&Thread>> = FxHashMap::default();
        group.iter().for_each(|&thread| {
            by_activity
                .entry(self.activity(thread))
                .or_default()
                .push(thread)
        });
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

    fn usage(&mut self, thread: &Thread) -> Result<()> {
        let Some(usage) = &thread.details.usage else {
            return Ok(());
        };
        let used = text::thousands(usage.used);
        let Some(size) = usage.size else {
            return writeln!(self.out, "    stack: {used} bytes used, of an unknown size");
        };
        let percent = text::percent(usage.used, size);
        write!(
            self.out,
            "    stack: {used} of {} bytes used ({percent:.1}%)",
            text::thousands(size)
        )?;
        if usage.is_near_overflow() == Some(true) {
            write!(
                self.out,
                ", {}",
                self.paint(
                    RED,
                    if usage.has_overflowed {
                        "overflowed"
                    } else {
                        "near overflow"
                    }
                )
            )?;
        }
        writeln!(self.out)
    }

    fn registers(&mut self, thread: &Thread) -> Result<()> {
        let cell = |(name, value): &(&str, Option<u64>)| {
            format!(
                "{name:<7} {:<18}",
                value.map_or(Missing::Unavailable.to_string(), |value| format!(
                    "{value:#018x}"
                ))
            )
        };
        for row in thread
            .details
            .registers
            .iter()
            .flat_map(|all| all.chunks(4))
        {
            writeln!(
                self.out,
                "    {}",
                row.iter()
                    .map(cell)
                    .collect::<Vec<_>>()
                    .join("  ")
                    .trim_end()
            )?;
        }
        Ok(())
    }

    pub(super) fn stack(&mut self, thread: &Thread, with_addresses: bool) -> Result<()> {
        for (number, function) in thread.kernel_functions().enumerate() {
            writeln!(
                self.out,
                "#{number:<2} {:18} in {} () from [kernel]",
                "",
                self.paint(YELLOW, printable(function))
            )?;
        }
        let calls = || {
            thread
                .lines()
                .map(|line| (line.frame.address, line.call))
                .collect::<Vec<_>>()
        };
        let mut folds = self
            .dump
            .has_usage
            .then(|| recursion::folds(&calls()))
            .into_iter()
            .flatten()
            .peekable();
        let mut lines = (thread.kernel_functions().len()..).zip(thread.lines());
        while let Some((number, line)) = lines.next() {
            if let Some(fold) =
                folds.next_if(|fold| fold.hidden.start + thread.kernel_functions().len() == number)
            {
                let rest = lines
                    .by_ref()
                    .take(fold.hidden.len() - 1)
                    .map(|(_, line)| line);
                let bytes: u64 = [line]
                    .into_iter()
                    .chain(rest)
                    .filter_map(|line| line.stack_bytes)
                    .sum();
                self.fold(&fold, number, bytes)?;
                continue;
            }
            let key = (
                line.frame.address,
                std::ptr::from_ref(line.call),
                number,
                line.frame.guessed,
            );
            let is_plain = line.variables.is_none() && line.stack_bytes.is_none();
            if let Some(text) = self.rendered.get(&key).filter(|_| is_plain) {
                self.out.write_all(text.as_bytes())?;
                continue;
            }
            let address = with_addresses
                .then(|| format!("{} in ", self.paint(DIM, format_args!("{:#018x}", key.0))));
            let text = format!(
                "#{number:<2} {}{}\n",
                address.unwrap_or_default(),
                self.frame(&line)
            );
            self.out.write_all(text.as_bytes())?;
            self.rendered
                .extend((is_plain && self.rendered.len() < MAX_RENDERED).then_some((key, text)));
            for local in line
                .variables
                .iter()
                .flat_map(|variables| &variables.locals)
            {
                writeln!(self.out, "        {}", self.variable(local, " = "))?;
            }
        }
        match thread.end {
            End::Root => Ok(()),
            end if thread.split_frames().1.is_empty() && end != End::DepthLimit => {
                writeln!(self.out, "    (no stack: {})", end.explanation())
            }
            end => writeln!(
                self.out,
                "    (the stack ends early: {})",
                end.explanation()
            ),
        }
    }

    /// `first` is the number of the first frame that is left out.
    fn fold(&mut self, fold: &Fold, first: usize, bytes: u64) -> Result<()> {
        let cycle = if fold.period == 1 {
            "the frame above repeats".into()
        } else {
            format!("the {} frames above repeat", fold.period)
        };
        let (last, bytes) = (first + fold.hidden.len() - 1, text::thousands(bytes));
        let note = format!(
            "... recursion: {cycle} {} times in all; #{first} to #{last} ({bytes} bytes) are left out",
            fold.rounds
        );
        writeln!(self.out, "    {}", self.paint(BOLD, note))
    }

    fn variable(
        &self,
        Variable {
            name,
            value,
            read_later,
        }: &Variable,
        between: &str,
    ) -> String {
        let remark = if *read_later { " [read later]" } else { "" };
        format!(
            "{}{between}{value}{remark}",
            self.paint(CYAN, printable(name))
        )
    }

    fn frame(
        &self,
        Line {
            frame,
            call,
            is_inlined,
            shared_with,
            variables,
            stack_bytes,
        }: &Line,
    ) -> String {
        let name = call
            .function
            .as_deref()
            .map(printable)
            .unwrap_or_else(|| match &frame.placed {
                Some(placed) => format!(
                    "{}+{:#x}",
                    printable(text::file_name(&placed.module.name)),
                    placed.svma(frame.address).0
                )
                .into(),
                None => "??".into(),
            });
        let arguments = variables.iter().flat_map(|variables| &variables.arguments);
        let arguments = arguments
            .map(|argument| self.variable(argument, "="))
            .collect::<Vec<_>>()
            .join(", ");
        let place = match (call.at.file.as_ref().zip(call.at.line), &frame.placed) {
            _ if frame.is_signal => None,
            (Some((file, line)), _) => Some(format!(
                "({arguments}) at {}:{line}",
                self.paint(GREEN, printable(file.as_compiled()))
            )),
            (_, Some(placed)) => Some(format!(
                "({arguments}) from {}",
                printable(&placed.module.name)
            )),
            _ => Some("()".into()),
        };
        let parts = [
            Some(self.paint(YELLOW, name).to_string()),
            place,
            is_inlined.then(|| self.paint(DIM, "[inlined]").to_string()),
            stack_bytes.map(|bytes| format!("[{} bytes]", text::thousands(bytes))),
            frame.guessed.then(|| "[guessed]".into()),
            (!shared_with.is_empty()).then(|| {
                format!(
                    "[identical code shared with {}]",
                    printable(&shared_with.join(", "))
                )
            }),
        ];
        parts.into_iter().flatten().collect::<Vec<_>>().join(" ")
    }

    fn deadlock(&mut self, cycle: &[Tid]) -> Result<()> {
        let threads: Vec<&Thread> = cycle
            .iter()
            .filter_map(|&tid| self.dump.thread(tid))
            .collect();
        let title = match (
            cycle.len(),
            threads
                .first()
                .and_then(|thread| thread.wait.as_ref())
                .map(|wait| wait.holder),
        ) {
            (1, Some(Holder::Gone(_))) => {
                "a thread waits for a lock whose holder has exited".to_owned()
            }
            (1, Some(Holder::Refused)) => {
                "a thread was refused a lock, and sleeps for ever".to_owned()
            }
            (1, _) => "a thread waits for itself".to_owned(),
            (length, _) => format!("{length} threads wait for each other"),
        };
        writeln!(
            self.out,
            "\n{}",
            self.paint(RED, format_args!("Deadlock: {title}"))
        )?;
        for thread in threads {
            writeln!(self.out, "  {} is {}", label(thread), self.activity(thread))?;
            if let Some(line) = own_code(thread) {
                writeln!(self.out, "      in {}", self.frame(&line))?;
            }
        }
        Ok(())
    }

    /// The verdict on the threads of the last of several dumps.
    pub fn progress(&mut self, history: &History, dumps: usize, seconds: f64) -> Result<()> {
        let title = format!("Over {dumps} dumps in {seconds:.1} s");
        writeln!(
            self.out,
            "\n{} (stuck: it did not run at all)",
            self.paint(BOLD, title)
        )?;
        let verdicts = [
            (Some(Progress::Stuck), "stuck", ""),
            (
                Some(Progress::SamePlace),
                "moving",
                " (the same functions each time)",
            ),
            (Some(Progress::Moving), "moving", ""),
            (None, "new", ""),
        ];
        for (progress, word, remark) in verdicts {
            let all = self.dump.processes.iter().flat_map(ProcessDump::shown);
            for thread in all.filter(|thread| history.progress(thread.tid) == progress) {
                let function = own_code(thread).and_then(|line| line.call.function.as_deref());
                let place = function
                    .map(|name| format!(" in {}", printable(name)))
                    .unwrap_or_default();
                writeln!(
                    self.out,
                    "  {word:<6} {}{place}{remark}: {}",
                    label(thread),
                    self.activity(thread)
                )?;
            }
        }
        Ok(())
    }
}

/// `None` for an expression that can never have a value. Standard error has the reason.
fn assignment(Printed { expression, value }: &Printed) -> Option<String> {
    let value = match value {
        Ok(value) => value,
        Err(Failure::Unreadable(_)) => &Missing::Unavailable.to_string(),
        Err(Failure::Meaningless(_)) => return None,
    };
    Some(format!("{} = {value}", printable(expression)))
}

/// `LWP 11 12 13 "worker", LWP 14 "flusher"`.
fn list(threads: &[&Thread]) -> String {
    let run = |run: &[&Thread]| {
        let tids: Vec<String> = run.iter().map(|thread| thread.tid.to_string()).collect();
        let name = run[0]
            .name
            .as_deref()
            .map(|name| format!(" \"{}\"", printable(name)));
        format!("LWP {}{}", tids.join(" "), name.unwrap_or_default())
    };
    threads
        .chunk_by(|a, b| a.name == b.name)
        .map(run)
        .collect::<Vec<_>>()
        .join(", ")
}

/// The innermost call that is the program's own, and not a runtime library's.
fn own_code(thread: &Thread) -> Option<Line<'_>> {
    let is_own = |line: &Line| {
        let module = line
            .frame
            .placed
            .as_ref()
            .map_or("", |placed| &placed.module.name);
        let file = line.call.at.file.as_ref().map_or("", |file| &file.path);
        !crate::symbol::name::is_runtime(
            line.call.function.as_deref().unwrap_or_default(),
            file,
            module,
        )
    };
    thread
        .lines()
        .find(is_own)
        .or_else(|| thread.lines().next())
}
