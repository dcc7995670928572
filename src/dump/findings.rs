//! The findings of a dump. They are those of `analysis` that one instant can show.

use super::chains::Jam;
use super::data::{Dump, Finding, ProcessDump, Thread};
use super::stack::Line;
use super::task_findings;
use crate::analysis::clues::Clue;
use crate::analysis::findings::{FindingKind, SCARCE_BELOW, deadlock_text, unknown};
use crate::inspect::wait::{Holder, Kind, Wait};
use crate::symbol::ownership::Ownership;
use crate::symbol::{Call, name};
use crate::target::descriptors;
use crate::text;
use rustc_hash::FxHashMap;

/// At one instant, fewer waiters for a lock may be chance.
const LEAST_WAITERS: usize = 2;

impl Dump {
    /// Gives each process its findings, the gravest first. Threads that are stuck over several dumps
    /// must have been marked.
    pub fn diagnose(&mut self) {
        let mut clues = ClueCache::default();
        for index in 0..self.processes.len() {
            let dumped = &self.processes[index];
            let waiters = dumped.shown().filter_map(|thread| {
                Some(Waiter {
                    thread,
                    wait: thread.wait.as_ref()?,
                    clue: clues.of(thread),
                })
            });
            let finder = Finder {
                dump: self,
                dumped,
                waiters: waiters.collect(),
            };
            let found = (finder.findings(), finder.has_unchecked_locks());
            let dumped = &mut self.processes[index];
            (dumped.findings, dumped.has_unchecked_locks) = found;
        }
    }
}

/// The clue of each call, which many threads have in common. The dump keeps the calls alive.
#[derive(Default)]
pub(super) struct ClueCache(FxHashMap<*const Call, Option<Clue>>);

impl ClueCache {
    /// With the call that has given it.
    pub fn of<'a>(&mut self, thread: &'a Thread) -> Option<(Clue, &'a Call)> {
        let frames = thread.stack.native_frames().iter().rev();
        let mut found: Option<(Clue, &Call)> = None;
        for call in frames.flat_map(|(_, resolved)| resolved.calls.iter().rev()) {
            let known = self.0.entry(std::ptr::from_ref(call));
            if let Some(inner) = *known.or_insert_with(|| Clue::of_call(call))
                && found.is_none_or(|(outer, _)| outer.yields_to(inner))
            {
                found = Some((inner, call));
            }
        }
        found
    }
}

struct Waiter<'a> {
    thread: &'a Thread,
    wait: &'a Wait,
    clue: Option<(Clue, &'a Call)>,
}

impl Waiter<'_> {
    fn clue(&self) -> Option<Clue> {
        Some(self.clue?.0)
    }
}

struct Finder<'a> {
    dump: &'a Dump,
    dumped: &'a ProcessDump,
    waiters: Vec<Waiter<'a>>,
}

fn finding(kind: FindingKind, text: String, thread: Option<&Thread>) -> Finding {
    let tid = thread.map(|thread| thread.tid);
    Finding {
        kind,
        text,
        tid,
        task: None,
    }
}

impl Finder<'_> {
    fn findings(&self) -> Vec<Finding> {
        let mut findings = Vec::from_iter(self.crash());
        findings.extend(self.deadlocks());

        let mild = [
            self.stuck_thread(),
            self.blocked_task(),
            self.contended_lock(),
            self.foreign_lock(),
            self.scarce_descriptors(),
        ];
        findings.extend(mild.into_iter().flatten());
        let of_memory = self
            .dumped
            .memory
            .iter()
            .flat_map(|it| it.findings.iter().cloned());
        findings.extend(of_memory.map(|(kind, text)| finding(kind, text, None)));
        findings.extend(task_findings::of(&self.dumped.tasks, self.ownership()));
        findings.extend(
            self.unknowns()
                .map(|text| finding(FindingKind::Unknown, text, None)),
        );
        findings
    }

    fn ownership(&self) -> &Ownership {
        &self.dump.ownership
    }

    fn thread_in_place(&self, thread: &Thread) -> String {
        thread.label_in_place(self.ownership())
    }

    fn crash(&self) -> Option<Finding> {
        let signal = self.dumped.process.fatal_signal()?;
        let thread = self.dump.thread(signal.tid)?;
        let text = format!("{} killed {}", signal.name, self.thread_in_place(thread));
        Some(finding(FindingKind::Crash, text, Some(thread)))
    }

    fn deadlocks(&self) -> impl Iterator<Item = Finding> {
        let proved = self.dump.deadlocks.iter().map(|cycle| (cycle, false));
        let likely = self.dump.likely_deadlocks.iter().map(|cycle| (cycle, true));
        proved.chain(likely).filter_map(|(cycle, is_likely)| {
            let own = self
                .dumped
                .threads
                .iter()
                .find(|it| cycle.contains(&it.tid))?;
            let threads = cycle.iter().filter_map(|&tid| self.dump.thread(tid));
            let threads: Vec<String> = threads.map(|it| self.thread_in_place(it)).collect();

            let text = deadlock_text(threads, is_likely);
            Some(finding(FindingKind::Deadlock, text, Some(own)))
        })
    }

    /// The waiters that are in no deadlock, and pass a test.
    fn waiters(&self, test: impl Fn(&Waiter) -> bool) -> Vec<&Waiter<'_>> {
        let waiters = self.waiters.iter();
        waiters
            .filter(|it| test(it) && !self.dump.is_deadlocked(it.thread.tid))
            .collect()
    }

    fn stuck_thread(&self) -> Option<Finding> {
        let stuck = self.waiters(|waiter| {
            let kind = waiter.wait.object.kind;
            waiter.thread.is_stuck == Some(true) && (kind.is_lock() || kind.is_io_in_progress())
        });
        let first = stuck.first()?;

        let count = text::count(stuck.len(), "thread");
        let thread = self.thread_in_place(first.thread);
        let wait = first.wait.object.short_phrase();
        let text = format!("{count} did not run in a wait that should be short: {thread}, {wait}");
        Some(finding(FindingKind::Stuck, text, Some(first.thread)))
    }

    fn blocked_task(&self) -> Option<Finding> {
        let blocked =
            self.waiters(|it| it.clue() == Some(Clue::InTask) && !it.wait.object.kind.is_lock());
        let first = blocked.first()?;

        let thread = self.thread_in_place(first.thread);
        let wait = first.wait.object.short_phrase();
        let text = format!("{thread} is {wait} within an async task, which keeps others waiting");
        Some(finding(FindingKind::Stall, text, Some(first.thread)))
    }

    fn contended_lock(&self) -> Option<Finding> {
        let waiters = self.waiters(|waiter| waiter.wait.object.kind.is_lock());
        let jam = Jam::largest(self.dump, waiters.iter().map(|waiter| waiter.thread))?;
        let is_worth_telling = jam.threads >= LEAST_WAITERS;
        is_worth_telling.then(|| {
            finding(
                FindingKind::Lock,
                jam.describe(self.ownership()),
                Some(jam.culprit()),
            )
        })
    }

    fn foreign_lock(&self) -> Option<Finding> {
        let waiters = self.waiters(|waiter| matches!(waiter.clue(), Some(Clue::Lock(_))));
        let first = waiters.first()?;
        let (Clue::Lock(lock), call) = first.clue? else {
            return None;
        };

        let others = match waiters.len() - 1 {
            0 => String::new(),
            more => format!(" (and {more} more)"),
        };
        let function = name::shorten(call.function.as_deref()?);
        let thread = first.thread.label();
        let text = format!("{thread}{others} waits for {} in {function}", lock.title());
        Some(finding(FindingKind::Lock, text, Some(first.thread)))
    }

    fn scarce_descriptors(&self) -> Option<Finding> {
        let process = &self.dumped.process;
        if !process.can_run() || self.dumped.threads.is_empty() {
            return None;
        }

        let limit = process.descriptor_limit()?;
        let count = descriptors::count(process).ok()?;
        let text = format!("{count} are open, and the limit is {limit}");
        let is_scarce = limit.saturating_sub(count) < limit / SCARCE_BELOW;
        is_scarce.then(|| finding(FindingKind::Descriptors, text, None))
    }

    /// How many threads wait for locks whose holders are unknown, if those are not all one lock.
    fn holderless_waiters(&self) -> Option<usize> {
        let holderless = self.waiters(|Waiter { wait, .. }| {
            let is_untold = wait.holder == Holder::Unknown && wait.likely.is_none();
            wait.object.kind.is_lock() && is_untold && !wait.timed
        });
        let is_on_other_lock = |waiter: &&Waiter| waiter.wait.object != holderless[0].wait.object;
        let could_be_cycle = holderless.iter().any(is_on_other_lock);
        could_be_cycle.then_some(holderless.len())
    }

    fn has_unchecked_locks(&self) -> bool {
        let foreign = self.waiters(|waiter| matches!(waiter.clue(), Some(Clue::Lock(_))));
        foreign.len() >= LEAST_WAITERS
            || self.holderless_waiters().is_some()
            || task_findings::could_be_deadlocked(&self.dumped.tasks)
    }

    fn unknowns(&self) -> impl Iterator<Item = String> {
        let pid = self.dumped.process.pid();
        let counted = |waiters: Vec<&Waiter>| {
            (waiters.len() >= LEAST_WAITERS).then(|| format!("{} threads", waiters.len()))
        };
        let is_nameless = |thread: &Thread| {
            let line = thread.stack.innermost_own_line(self.ownership());
            line.is_none_or(|line| line.call.function.is_none())
        };
        let is_generated = |line: Line| line.module().is_none() && line.call.function.is_none();
        let lines = || self.dumped.shown().flat_map(|thread| thread.stack.lines());

        let foreign = self.waiters.iter().find_map(|waiter| match waiter.clue()? {
            Clue::Lock(lock) => Some(lock.what_is_unknown(pid)),
            _ => None,
        });
        let python = self.waiters(|it| {
            it.clue() == Some(Clue::PythonLock)
                && it.wait.object.kind == Kind::Semaphore
                && !it.wait.is_in_script
        });
        let futexes =
            self.waiters(|it| it.wait.object.kind == Kind::Futex && is_nameless(it.thread));

        let texts = [
            foreign,
            self.holderless_waiters().map(unknown::holderless_locks),
            counted(python).map(|threads| unknown::python_locks(&threads, pid)),
            counted(futexes).map(|threads| unknown::nameless_futexes(&threads)),
            lines()
                .any(is_generated)
                .then(|| unknown::nameless_code(pid)),
        ];
        texts.into_iter().flatten()
    }
}
