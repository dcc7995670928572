//! What is broken: crashes, deadlocks, misuse of the heap, the order of locks, and waits that do not end.

use super::{Finder, Finding, FindingKind, Subject};
use crate::analysis::activity::Activity;
use crate::analysis::locks;
use crate::model::ending::signal_name;
use crate::model::record::Stuck;
use crate::model::wait::Kind;
use crate::model::{MICROS_PER_SECOND, Micros, ThreadId};
use crate::profile::{Cell, Deadlock, Thread};
use crate::target::FatalSignal;
use crate::text;
use std::cmp::Reverse;

/// How many crashes are listed, and how many deadlocks, misuses and orders of locks.
const MAX_GRAVE: usize = 2;
/// How many of a deadlock's threads are named.
const MAX_IN_CYCLE: usize = 4;
/// How long a thread has to stay in a wait that should be short.
const STUCK_AFTER: Micros = 3 * MICROS_PER_SECOND;

/// `threads` describe those of the cycle.
pub fn deadlock_text(mut threads: Vec<String>, is_likely: bool) -> String {
    let count = threads.len();
    if count > MAX_IN_CYCLE {
        threads.truncate(MAX_IN_CYCLE);
        threads.push(text::count(count - MAX_IN_CYCLE, "more thread"));
    }

    let verdict = if count == 1 {
        "waits for ever"
    } else {
        "wait for each other"
    };
    let mark = if is_likely { "likely: " } else { "" };
    format!("{mark}{} {verdict}", threads.join(" and "))
}

impl Finder<'_> {
    pub(super) fn find_failures(&mut self) {
        self.find_crashes();
        for deadlock in self.profile.waits.deadlocks.iter().take(MAX_GRAVE) {
            self.findings.extend(self.deadlock(deadlock));
        }
        self.find_misuses();
        self.find_lock_orders();
        self.findings.extend(self.stuck_thread());
    }

    fn find_crashes(&mut self) {
        let profile = self.profile;
        for crash in profile.processes.crashes.iter().take(MAX_GRAVE) {
            let signal = signal_name(crash.signal);
            let place = self.describe_place(crash.stack);
            let thread = self.threads_title(crash.thread, profile.processes.crash_count);
            let text = format!("{signal} in {place} killed {thread}");
            let finding = Finding::new(FindingKind::Crash, text);
            self.findings.push(finding.at(crash.thread, crash.stack));
        }

        let pid = profile.run.pid;
        let mut crashes = profile.processes.crashes.iter();
        let has_stack = crashes.any(|crash| profile.threads[crash.thread].pid == pid);
        if let Some(signal) = profile.ending().and_then(|ending| ending.signal())
            && FatalSignal::numbers().any(|fatal| fatal == signal)
            && !has_stack
        {
            let crash = format!("{} killed process {pid}", signal_name(signal));
            let unknown = "could not tell where it crashed, which takes root and the kernel's \
                           tracepoints; `rstack --on-crash PID` catches the next crash";
            self.findings.extend([
                Finding::new(FindingKind::Crash, crash),
                Finding::new(FindingKind::Unknown, unknown.into()),
            ]);
        }
    }

    pub(super) fn deadlock(&self, Deadlock { cycle, is_likely }: &Deadlock) -> Option<Finding> {
        let describe = |stuck: &Stuck| {
            let mut place = self.place(stuck.stack);
            place.caller = None;
            let place = place.describe(self.profile);
            format!("{} in {place}", self.thread_title(stuck.thread))
        };
        let text = deadlock_text(cycle.iter().map(describe).collect(), *is_likely);
        let first = cycle.first()?;
        Some(Finding::new(FindingKind::Deadlock, text).at(first.thread, first.stack))
    }

    fn find_misuses(&mut self) {
        let misuses = self.profile.heap.iter().flat_map(|heap| &heap.misuses);
        for misuse in misuses.take(MAX_GRAVE) {
            let mut finding = Finding::new(FindingKind::Misuse, misuse.title());
            if let Some((words, site)) = misuse.culprit() {
                finding.text += &format!(", {words} {}", self.describe_place(site.stack));
                finding = finding.at(site.thread, site.stack);
            }
            self.findings.push(finding);
        }
    }

    fn find_lock_orders(&mut self) {
        let cycles = self.profile.lock_check.iter().flat_map(|it| &it.cycles);
        for cycle in cycles.take(MAX_GRAVE) {
            let places = cycle.iter().map(|edge| {
                let mut place = self.place(edge.site.stack);
                place.caller = None;
                place.describe(self.profile)
            });
            let places = text::some_of(places.collect(), MAX_IN_CYCLE);
            let locks = locks::describe_cycle(self.profile, cycle);

            let text = format!("{locks}, which can deadlock, in {places}");
            let last = cycle[cycle.len() - 1].site;
            self.findings
                .push(Finding::new(FindingKind::LockOrder, text).at(last.thread, last.stack));
        }
    }

    pub(super) fn is_deadlocked(&self, thread: ThreadId) -> bool {
        let mut stuck = self.profile.waits.stuck();
        stuck.any(|stuck| stuck.thread == thread)
    }

    /// A wait that should have been short and still goes on, with its length in seconds.
    pub(super) fn overdue_wait(&self, thread: &Thread) -> Option<(Cell, u64)> {
        let profile = self.profile;
        let cell = profile.cells[thread.current?];
        let kind = profile.waits.object_of(cell.state)?.kind;
        let should_be_short = self.activities.of(profile, cell) == Activity::Lock
            || kind == Kind::Stopped
            || kind.is_io_in_progress();

        let since = thread.since.max(thread.ran_at);
        let length = profile.time().end.checked_sub(since)?;
        (should_be_short && length >= STUCK_AFTER).then_some((cell, length / MICROS_PER_SECOND))
    }

    /// The thread with the longest overdue wait, apart from those in a deadlock.
    fn stuck_thread(&self) -> Option<Finding> {
        let threads = self.profile.threads.iter();
        let mut waits: Vec<(Cell, u64)> = threads.filter_map(|it| self.overdue_wait(it)).collect();
        waits.retain(|(cell, _)| !self.is_deadlocked(cell.thread));
        let longest = |&&(cell, seconds): &&(Cell, u64)| (seconds, Reverse(cell.thread));
        let &(cell, seconds) = waits.iter().max_by_key(longest)?;

        let threads = self.threads_title(cell.thread, waits.len());
        let wait = self.describe_wait(cell);
        let place = self.describe_place(cell.stack);
        let text = format!("{threads} has been {wait} for {seconds} s, in {place}");
        let finding = Finding::new(FindingKind::Stuck, text).at(cell.thread, cell.stack);
        Some(finding.about(Subject::Thread(cell.thread)))
    }
}
