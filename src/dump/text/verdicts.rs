//! What comes after the stacks: the deadlocks, and which threads have moved over several dumps.

use super::style::{BOLD, RED};
use super::{Printer, label};
use crate::dump::data::{Line, ProcessDump, Thread};
use crate::dump::progress::{History, Progress};
use crate::inspect::wait::Holder;
use crate::symbol::name::is_runtime;
use crate::sys::Tid;
use crate::text::printable;
use std::io::Result;

/// Threads are listed in this order. `None` is for those that only the last dump has.
const PROGRESS_ORDER: [Option<Progress>; 4] = [
    Some(Progress::Stuck),
    Some(Progress::SamePlace),
    Some(Progress::Moving),
    None,
];

impl Printer<'_> {
    pub(super) fn deadlock(&mut self, cycle: &[Tid]) -> Result<()> {
        let dump = self.dump;
        let threads: Vec<&Thread> = cycle.iter().filter_map(|&tid| dump.thread(tid)).collect();

        let first_wait = threads.first().and_then(|thread| thread.wait.as_ref());
        let title = match (cycle.len(), first_wait.map(|wait| wait.holder)) {
            (1, Some(Holder::Gone(_))) => "a thread waits for a lock whose holder has exited",
            (1, Some(Holder::Refused)) => "a thread was refused a lock, and sleeps for ever",
            (1, _) => "a thread waits for itself",
            (length, _) => &format!("{length} threads wait for each other"),
        };
        let title = self.paint(RED, format!("Deadlock: {title}"));
        writeln!(self.out, "\n{title}")?;

        for thread in threads {
            writeln!(self.out, "  {} is {}", label(thread), self.activity(thread))?;
            if let Some(line) = innermost_own_line(thread) {
                writeln!(self.out, "      in {}", self.describe_line(&line))?;
            }
        }
        Ok(())
    }

    /// Writes the verdict on the threads of the last of several dumps.
    pub fn progress(&mut self, history: &History, dumps: usize, seconds: f64) -> Result<()> {
        let title = self.paint(BOLD, format!("Over {dumps} dumps in {seconds:.1} s"));
        writeln!(self.out, "\n{title} (stuck: it did not run at all)")?;

        for progress in PROGRESS_ORDER {
            for thread in self.dump.processes.iter().flat_map(ProcessDump::shown) {
                if history.progress(thread.tid) == progress {
                    self.progress_line(thread, progress)?;
                }
            }
        }
        Ok(())
    }

    fn progress_line(&mut self, thread: &Thread, progress: Option<Progress>) -> Result<()> {
        let (verdict, remark) = match progress {
            Some(Progress::Stuck) => ("stuck", ""),
            Some(Progress::SamePlace) => ("moving", " (the same functions each time)"),
            Some(Progress::Moving) => ("moving", ""),
            None => ("new", ""),
        };
        let function = innermost_own_line(thread).and_then(|line| line.call.function.as_deref());
        let place = match function {
            Some(name) => format!(" in {}", printable(name)),
            None => String::new(),
        };

        let label = label(thread);
        let activity = self.activity(thread);
        writeln!(
            self.out,
            "  {verdict:<6} {label}{place}{remark}: {activity}"
        )
    }
}

/// The innermost call that is the program's own, or if there is none the innermost of all.
fn innermost_own_line(thread: &Thread) -> Option<Line<'_>> {
    let own = thread.lines().find(|line| !is_in_runtime_library(line));
    own.or_else(|| thread.lines().next())
}

fn is_in_runtime_library(line: &Line) -> bool {
    let function = line.call.function.as_deref().unwrap_or_default();
    let file = line.call.at.file.as_ref().map_or("", |file| &file.path);
    let placed = line.frame.placed.as_ref();
    let module = placed.map_or("", |placed| &placed.module.name);
    is_runtime(function, file, module)
}
