//! One tick's looks at threads: which threads are read, by what means, and what their stacks count
//! for. [`super::readings`] takes in the results.

use super::dormant;
use super::roster::Roster;
use super::switches::WAKE_UP_DELAY;
use super::thread::{Coverage, FollowedThread};
use crate::budget::CpuTimer;
use crate::capture::{Capture, Capturer, Outcome, Source, Verdict};
use crate::model::{MICROSECOND, MILLISECOND, Nanos};
use crate::perf::Access;
use crate::session::observation::{
    Activity, Blocked, Found, Origin, Purpose, Sample, Seen, Spacing,
};
use crate::sys::own::OwnCpus;
use crate::sys::{self, Tid};
use crate::target::Process;
use log::trace;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// The totals of a thread that stays on its CPU are read only this often.
const STEADY_RUN: Nanos = 50 * MILLISECOND;
/// A thread that lost its CPU this close to our waking has lost it to us.
const SURELY_DISPLACED: Nanos = 20 * MICROSECOND;
/// How often the threads are looked at whose stacks a tick is waiting for.
const PENDING_POLL_INTERVAL: Duration = Duration::from_micros(250);

/// What holds for all the looks of a tick.
#[derive(Clone, Copy)]
pub struct Conditions {
    /// When this tick began, and the one before it.
    pub woke: Nanos,
    pub last_woke: Nanos,
    /// The CPU on which we woke.
    pub cpu: Option<u32>,
    /// See [`super::pace::Pace::preempts_at_random`].
    pub preempts_at_random: bool,
    pub spacing: Spacing,
    /// This is the ticker's last tick, so no sweep may be put off.
    pub is_last: bool,
    /// This tick has read the CPU clocks of the processes. To compare with those, the totals of
    /// every thread that runs have to be read too.
    pub needs_exact_totals: bool,
    /// What the feed may sample. `None` if there is no feed.
    pub feed: Option<Access>,
    /// Up to when the switches of the feed's threads are known, if they are recorded.
    pub switches_known_until: Option<Nanos>,
    /// The feed's samples leave out the kernel.
    pub lacks_kernel: bool,
    pub may_stop: bool,
    /// The kernel keeps each thread's `schedstat`.
    pub has_schedules: bool,
    /// The user has asked for samples on counter events. A thread then gets its counters at the
    /// first look that finds it has run, even if that is its very first look.
    pub samples_events: bool,
}

impl Conditions {
    /// Where the thread's stack comes from if it turns out to be running.
    fn source_for(&self, thread: &FollowedThread, runs_script: bool) -> Option<Source> {
        match self.feed.filter(|_| thread.coverage != Coverage::Refused) {
            Some(access) if runs_script => Some(Source::Probe(access)),
            Some(_) => Some(Source::Caller),
            None => self.may_stop.then_some(Source::Stop),
        }
    }
}

/// What the looks of a tick have come to.
#[derive(Default)]
pub struct LookSummary {
    /// The threads that can run and whose stacks come from the feed, and how many others can run.
    pub runnable_in_feed: Vec<Tid>,
    pub other_runnable: u32,
    /// The threads that have been asked for a stack, and have not given it yet.
    pub pending: Vec<Tid>,
    /// The threads whose counters should be opened, now that they are known to run.
    pub newly_active: Vec<ActiveThread>,
    pub stops: u32,
    pub time_stopped: Duration,
    /// A running thread has been stopped for its stack.
    pub has_stopped_running: bool,
    /// Some threads may have run unnoticed, because their sweep was over its budget.
    pub has_put_off_sweep: bool,
}

pub struct ActiveThread {
    pub pid: Tid,
    pub tid: Tid,
}

impl LookSummary {
    /// How many threads can run.
    pub fn runnable(&self) -> usize {
        self.runnable_in_feed.len() + self.pending.len() + self.other_runnable as usize
    }
}

/// The looks of one tick, while they are being made.
pub struct Looks<'a> {
    pub roster: &'a mut Roster,
    pub capturer: &'a mut Capturer,
    pub own_cpus: &'a OwnCpus,
    pub conditions: Conditions,
    pub summary: LookSummary,
}

impl Looks<'_> {
    /// Makes this tick's look at a thread.
    pub fn look(&mut self, tid: Tid) {
        let thread = self.roster.threads.get(&tid);
        let was_pending = thread.is_some_and(|thread| thread.pending_ticks > 0);

        // A stop that an earlier tick asked for speaks for that tick, so this one needs another.
        let has_sampled = self.look_once(tid);
        if has_sampled && was_pending {
            self.look_once(tid);
        }
    }

    /// Looks at the threads that are not due but may have run unnoticed, as far as the budgets
    /// allow.
    pub fn sweep(&mut self) {
        let mut pids = Vec::new();
        for (&pid, followed) in &self.roster.processes {
            if followed.is_fully_recorded && followed.uncovered == 0 {
                continue;
            }
            if self.conditions.is_last || followed.dormancy.budget.allows(self.conditions.woke) {
                pids.push(pid);
            } else {
                self.summary.has_put_off_sweep = true;
            }
        }

        for pid in pids {
            self.sweep_process(pid);
        }
    }

    fn sweep_process(&mut self, pid: Tid) {
        let tids = dormant::threads_to_sweep(self.roster, pid, self.capturer);
        let timer = CpuTimer::start();
        for &tid in &tids {
            self.look(tid);
        }

        if let Some(followed) = self.roster.processes.get_mut(&pid) {
            dormant::charge_sweep(&mut followed.dormancy, tids.len(), timer);
            let has_switches = self.conditions.switches_known_until.is_some();
            followed.is_fully_recorded = has_switches && followed.uncovered == 0;
        }
    }

    /// Waits for the stacks that this tick has asked for, for at most `patience`.
    pub fn await_pending(&mut self, patience: Duration) {
        let began = Instant::now();
        while !self.summary.pending.is_empty() && began.elapsed() < patience {
            self.capturer.wait(PENDING_POLL_INTERVAL);

            for tid in std::mem::take(&mut self.summary.pending) {
                // The look counts this tick again if the thread is still pending.
                if let Some(thread) = self.roster.threads.get_mut(&tid) {
                    thread.pending_ticks -= 1;
                }
                self.look_once(tid);
            }
        }
    }

    /// Returns whether it gave a sample, which is the stack of a thread that can run.
    fn look_once(&mut self, tid: Tid) -> bool {
        let Some(thread) = self.roster.threads.get(&tid) else {
            return false;
        };
        let process = match self.roster.processes.get(&thread.pid) {
            Some(followed) if thread.gone_ticks == 0 => Arc::clone(&followed.process),
            _ => {
                self.note_gone(tid);
                return false;
            }
        };
        if thread.looks == 0 {
            self.capturer
                .follow(&process, tid, thread.origin == Origin::Old);
        }

        // If the records show that it has not switched since the last look, `/proc` has little that
        // is new.
        let are_totals_fresh = !self.conditions.needs_exact_totals
            && self.conditions.woke < thread.looked_at + STEADY_RUN;
        let runs_script = self.capturer.runs_script(thread.pid, tid);
        match activity_since_last_look(thread).filter(|_| !runs_script) {
            Some(Activity::Preempted) => {
                self.leave_to_feed(&process, tid);
                return false;
            }
            Some(Activity::OnCpu) if are_totals_fresh => {
                self.summary.runnable_in_feed.push(tid);
                return false;
            }
            _ => {}
        }

        let began = sys::clock::now();
        let source = self.conditions.source_for(thread, runs_script);
        match self.capturer.look(tid, source.as_slice()) {
            Outcome::Gone => self.note_gone(tid),
            // A sweep has found it still asleep, which the recorder assumes anyway.
            Outcome::Unchanged if !self.roster.due.contains(&tid) => {}
            Outcome::Unchanged => self.report(&process, tid, Found::Unchanged),
            Outcome::Runnable => self.leave_to_feed(&process, tid),
            Outcome::Pending => self.note_pending(&process, tid),
            Outcome::Captured(capture) => return self.take_capture(&process, *capture, began),
        }
        false
    }

    /// Reports a thread that can run, and whose stacks come from the feed.
    fn leave_to_feed(&mut self, process: &Process, tid: Tid) {
        self.summary.runnable_in_feed.push(tid);
        self.report(process, tid, Found::Runnable);
    }

    fn note_pending(&mut self, process: &Process, tid: Tid) {
        trace!("the stack of thread {tid} is pending");
        self.summary.pending.push(tid);
        self.roster.due.insert(tid);
        if let Some(thread) = self.roster.threads.get_mut(&tid) {
            thread.pending_ticks += 1;
        }
        self.report_if_seen_runnable(process, tid);
    }

    /// Reports the thread as runnable if a look in this tick has found it so. A stop that an
    /// earlier tick asked for is not reported here, because that tick has reported the thread's
    /// totals.
    fn report_if_seen_runnable(&mut self, process: &Process, tid: Tid) {
        if self.capturer.was_runnable(tid, self.conditions.woke) {
            self.report(process, tid, Found::Runnable);
        }
    }

    /// Returns whether the capture is a sample, and not the stack of a blocked thread.
    fn take_capture(&mut self, process: &Process, capture: Capture, began: Nanos) -> bool {
        let Capture {
            tid,
            verdict,
            stopped,
            ..
        } = capture;
        let Some(thread) = self.roster.threads.get_mut(&tid) else {
            return false;
        };
        let pid = thread.pid;
        // A stack that comes late counts for each tick that has waited for it.
        let mut weight = std::mem::take(&mut thread.pending_ticks).max(1);

        if let Some(name) = capture.script_name.or(capture.name) {
            self.roster.observe(pid, tid, Seen::Named(name));
        }
        if !stopped.is_zero() {
            self.summary.stops += 1;
            self.summary.time_stopped += stopped;
            self.roster.observe(pid, tid, Seen::Stopped(stopped));
        }

        let mut displaced = 0;
        let purpose = match (verdict, capture.blocked) {
            (Verdict::Blocked, Some(evidence)) => {
                let blocked = Blocked {
                    stack: capture.stack,
                    evidence,
                    stopped,
                    watched: capture.watched,
                    snapshot: capture.snapshot.map(Box::new),
                    found_after: began,
                };
                self.report(process, tid, Found::Blocked(Box::new(blocked)));
                return false;
            }
            // It has woken since the look, so its stack is not where the look found it.
            (Verdict::Blocked, None) => Purpose::Blame,
            // If it is in a call that sleeps, it was on its way into that sleep.
            (Verdict::Running, _) => Purpose::Running,
            (Verdict::Queued { since }, _)
                if weight == 1 && since + WAKE_UP_DELAY >= self.conditions.woke =>
            {
                displaced = capture.at.saturating_sub(since);
                self.purpose_if_just_preempted(process, tid, since)
            }
            (Verdict::Queued { .. } | Verdict::Woken, _) => Purpose::Queued,
            (Verdict::Runnable, _) => Purpose::Runnable,
        };
        if purpose == Purpose::Running {
            // The weight counts in periods of the feed's clock, and ticks may be further apart.
            let Spacing { looks, running, .. } = self.conditions.spacing;
            weight *= (looks / running.max(1)).max(1);
        }
        self.summary.other_runnable += 1;
        self.summary.has_stopped_running |= verdict != Verdict::Blocked && !stopped.is_zero();

        self.report_if_seen_runnable(process, tid);
        let sample = Sample {
            at: capture.at,
            stack: capture.stack,
            purpose,
            weight,
            stopped: stopped.saturating_sub(capture.queued_for_stop),
            displaced,
            wait_after_stop: capture.wait_after_stop,
            watched: capture.watched,
            snapshot: capture.snapshot.map(Box::new),
        };
        self.roster.observe(pid, tid, Seen::Sample(sample));
        true
    }

    /// Chooses the purpose of a sample whose thread lost its CPU as we woke, or later. If we took
    /// that CPU at a random moment, the thread would be running but for us, so the sample counts as
    /// running. Otherwise the sample counts as neither running nor queued, and serves only for blame.
    fn purpose_if_just_preempted(&mut self, process: &Process, tid: Tid, since: Nanos) -> Purpose {
        // A CPU that becomes idle takes over a thread that waits, so ours may be elsewhere by now.
        let runs_script = self.capturer.runs_script(process.pid(), tid);
        let cpu = if !runs_script && since.abs_diff(self.conditions.woke) < SURELY_DISPLACED {
            self.conditions.cpu
        } else {
            process.stat(tid).map(|stat| stat.cpu)
        };
        let Some(cpu) = cpu.filter(|_| cpu == self.conditions.cpu) else {
            return Purpose::Blame;
        };

        // Whether we may take a CPU depends on how long its thread has run. A script has no other
        // samples than these, so we rather look on from another CPU, where that has no say.
        let has_moved = runs_script && self.own_cpus.avoid(cpu);
        if has_moved || !self.conditions.preempts_at_random {
            Purpose::Blame
        } else {
            Purpose::Running
        }
    }
}

/// What a thread that was awake at its last look has been doing ever since, if the records of its
/// switches tell.
fn activity_since_last_look(thread: &FollowedThread) -> Option<Activity> {
    let (activity, since) = thread.switches.activity()?;
    (since < thread.looked_at && !thread.is_asleep).then_some(activity)
}
