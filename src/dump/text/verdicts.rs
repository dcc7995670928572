//! What comes after the stacks: the deadlocks, the other findings, and which threads have moved over
//! several dumps.

use super::style::{BOLD, RED};
use super::{Printer, label};
use crate::analysis::clues::Clue;
use crate::analysis::findings::FindingKind;
use crate::dump::data::{ProcessDump, Thread};
use crate::dump::findings::ClueCache;
use crate::dump::progress::{History, Progress};
use crate::inspect::wait::Holder;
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
    pub(super) fn deadlock(&mut self, verdict: &str, cycle: &[Tid]) -> Result<()> {
        let dump = self.dump;
        let threads: Vec<&Thread> = cycle.iter().filter_map(|&tid| dump.thread(tid)).collect();

        let first_wait = threads.first().and_then(|thread| thread.wait.as_ref());
        let title = match (cycle.len(), first_wait.map(|wait| wait.holder)) {
            (1, Some(Holder::Gone(_))) => "a thread waits for a lock whose holder has exited",
            (1, Some(Holder::Refused)) => "a thread was refused a lock, and sleeps for ever",
            (1, _) => "a thread waits for itself",
            (length, _) => &format!("{length} threads wait for each other"),
        };
        let title = self.paint(RED, format!("{verdict}: {title}"));
        writeln!(self.out, "\n{title}")?;

        for thread in threads {
            writeln!(self.out, "  {} is {}", label(thread), self.activity(thread))?;
            if let Some(line) = thread.stack.innermost_own_line(&self.dump.ownership) {
                writeln!(self.out, "      in {}", self.describe_line(&line))?;
            }
            if let Some(evidence) = thread.wait.as_ref().and_then(|wait| dump.evidence(wait)) {
                writeln!(self.out, "      ({})", printable(&evidence))?;
            }
        }
        Ok(())
    }

    /// Crashes and deadlocks have been told at length. What several processes cannot tell is said
    /// once.
    pub(super) fn findings(&mut self, processes: &[ProcessDump]) -> Result<()> {
        let mut findings = Vec::new();
        for finding in processes.iter().flat_map(|dumped| &dumped.findings) {
            let is_told = matches!(finding.kind, FindingKind::Crash | FindingKind::Deadlock);
            if !is_told && !findings.contains(&(finding.kind, &finding.text)) {
                findings.push((finding.kind, &finding.text));
            }
        }
        findings.sort_by_key(|&(kind, _)| kind);

        if !findings.is_empty() {
            writeln!(self.out, "\n{}", self.paint(BOLD, "Findings"))?;
        }
        for (kind, text) in findings {
            let style = if matches!(kind, FindingKind::Memory | FindingKind::Unknown) {
                BOLD
            } else {
                RED
            };
            writeln!(
                self.out,
                "  {} {}",
                self.paint(style, kind.label()),
                printable(text)
            )?;
        }
        Ok(())
    }

    /// Writes the verdict on the threads of the last of several dumps.
    pub fn progress(&mut self, history: &History, dumps: usize, seconds: f64) -> Result<()> {
        let title = self.paint(BOLD, format!("Over {dumps} dumps in {seconds:.1} s"));
        let processes = self.dump.processes.iter();
        match processes.clone().all(|it| it.tasks.are_shown()) {
            true => writeln!(self.out, "\n{title}")?,
            false => writeln!(self.out, "\n{title} (stuck: it did not run at all)")?,
        }

        for dumped in processes.clone().filter(|it| it.tasks.are_shown()) {
            self.growth_of_tasks(&dumped.tasks)?;
        }

        for progress in PROGRESS_ORDER {
            let with_threads = processes.clone().filter(|it| !it.tasks.are_shown());
            for thread in with_threads.flat_map(ProcessDump::shown) {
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
            Some(Progress::SamePlace) if polls_for_lock(thread) => (
                "unsure",
                " (it has run, but waited for a lock here each time)",
            ),
            Some(Progress::SamePlace) => ("moving", " (the same functions each time)"),
            Some(Progress::Moving) => ("moving", ""),
            None => ("new", ""),
        };
        let function = thread
            .stack
            .innermost_own_line(&self.dump.ownership)
            .and_then(|line| line.call.function.as_deref());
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

/// A wait for a lock with a timeout makes its thread run, even if it never gets the lock.
fn polls_for_lock(thread: &Thread) -> bool {
    thread.wait.as_ref().is_some_and(|wait| {
        let clue = ClueCache::default().of(thread);
        matches!(clue, Some((Clue::Lock(_), _))) || (wait.timed && wait.object.kind.is_lock())
    })
}
