//! One tick's looks at threads, and the observations that they make.

use super::budget::Expense;
use super::dormant;
use super::probing::OUR_WAKING;
use super::roster::{Coverage, Followed, Roster};
use super::switches::Switches;
use crate::capture::{Capture, Capturer, Outcome, Source, Verdict};
use crate::model::{MILLISECOND, Nanos, SECOND};
use crate::session::observation::{
    Activity, Blocked, Found, Origin, Purpose, Reading, Sample, Seen, Spacing,
};
use crate::sys::{self, Tid};
use crate::target::Process;
use crate::target::thread::Schedule;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// Where no record would tell that it has woken, a thread that has run is looked at in every tick
/// for this long.
const WAKEFUL_FOR: Nanos = 60 * SECOND;
/// How many ticks wait for the record of an exit, which has its exact time.
const EXIT_PATIENCE: u32 = 3;
/// The totals of a thread that stays on its CPU are read only this often.
const STEADY_RUN: Nanos = 50 * MILLISECOND;
/// A thread's time in the kernel is read again when it has run for this long.
const KERNEL_TIME_STEP: Nanos = 5 * MILLISECOND;

/// What holds for all the looks of a tick.
#[derive(Clone, Copy)]
pub struct Conditions {
    /// When this tick began, and the one before it.
    pub woke: Nanos,
    pub last_woke: Nanos,
    /// The CPU on which we woke.
    pub cpu: Option<u32>,
    pub spacing: Spacing,
    pub has_feed: bool,
    /// Up to when the switches of the feed's threads are known, if they are recorded.
    pub switches_to: Option<Nanos>,
    /// The feed's samples leave out the kernel.
    pub lacks_kernel: bool,
    pub may_stop: bool,
    /// The kernel keeps each thread's `schedstat`.
    pub has_schedules: bool,
    /// Events are sampled, which a new thread should get at once.
    pub samples_events: bool,
    /// The run ends with this tick, or its total of CPU time is wanted, so every total is read.
    pub is_exact: bool,
}

/// What the looks of a tick have come to.
#[derive(Default)]
pub struct Tally {
    /// The threads that can run and whose stacks come from the feed, and how many others can run.
    pub fed: Vec<Tid>,
    pub others_runnable: u32,
    pub pending: Vec<Tid>,
    /// The threads that have run for the first time since we came.
    pub activated: Vec<(Tid, Tid)>,
    pub stops: u32,
    pub stopped: Duration,
    /// A running thread has been stopped for its stack.
    pub has_stopped_running: bool,
}

pub struct Looks<'a> {
    pub roster: &'a mut Roster,
    pub capturer: &'a mut Capturer,
    pub conditions: Conditions,
    pub tally: Tally,
}

impl Looks<'_> {
    /// A thread's look of this tick.
    pub fn look(&mut self, tid: Tid) {
        // A stop that an earlier tick asked for speaks for that tick.
        let was_pending = self
            .roster
            .threads
            .get(&tid)
            .is_some_and(|thread| thread.pending_ticks > 0);
        if self.look_once(tid) && was_pending {
            self.look_once(tid);
        }
    }

    /// Looks at the threads that may have run unnoticed, as far as the budgets allow or if it
    /// `is_last`. Returns whether that covers all.
    pub fn sweep(&mut self, is_last: bool) -> bool {
        let unsure = self
            .roster
            .members
            .iter()
            .filter(|(_, member)| !member.is_in_step || member.uncovered > 0);
        let (allowed, put_off): (Vec<_>, Vec<_>) = unsure.partition(|(_, member)| {
            is_last || member.dormancy.budget.allows(self.conditions.woke)
        });
        let (pids, covers_all): (Vec<Tid>, _) = (
            allowed.into_iter().map(|(&pid, _)| pid).collect(),
            put_off.is_empty(),
        );

        for pid in pids {
            let suspects = dormant::suspects(self.roster, pid, self.capturer);
            let expense = Expense::begin();
            suspects.iter().for_each(|&tid| self.look(tid));

            if let Some(member) = self.roster.members.get_mut(&pid) {
                dormant::end_sweep(&mut member.dormancy, suspects.len(), expense);
                member.is_in_step = self.conditions.switches_to.is_some() && member.uncovered == 0;
            }
        }
        covers_all
    }

    /// Waits for the threads that owe this tick a stack, for at most `patience`.
    pub fn await_pending(&mut self, patience: Duration) {
        let began = Instant::now();
        while !self.tally.pending.is_empty() && began.elapsed() < patience {
            self.capturer.wait(Duration::from_micros(250));
            for tid in std::mem::take(&mut self.tally.pending) {
                self.roster
                    .threads
                    .entry(tid)
                    .and_modify(|thread| thread.pending_ticks -= 1);
                self.look_once(tid);
            }
        }
    }

    /// Returns whether it gave the stack of a thread that can run.
    fn look_once(&mut self, tid: Tid) -> bool {
        let Some(thread) = self.roster.threads.get(&tid) else {
            return false;
        };
        let member = self
            .roster
            .members
            .get(&thread.pid)
            .filter(|_| thread.gone_ticks == 0);
        let Some(process) = member.map(|member| Arc::clone(&member.process)) else {
            self.lose(tid);
            return false;
        };

        if thread.looks == 0 {
            self.capturer
                .follow(&process, tid, thread.origin == Origin::Old);
        }

        // The records show that it has not switched since the last look, so `/proc` has little that
        // is new.
        match thread
            .switches
            .activity()
            .filter(|&(_, since)| since < thread.read_at && !thread.is_asleep)
        {
            Some((Activity::Preempted, _)) => {
                self.tally.fed.push(tid);
                self.report(&process, tid, Found::Runnable);
                return false;
            }
            Some((Activity::OnCpu, _))
                if !self.conditions.is_exact
                    && self.conditions.woke < thread.read_at + STEADY_RUN =>
            {
                self.tally.fed.push(tid);
                return false;
            }
            _ => {}
        }

        let sources: &[Source] = match () {
            _ if self.conditions.has_feed && thread.coverage != Coverage::Refused => {
                &[Source::Caller]
            }
            _ if self.conditions.may_stop => &[Source::Stop],
            _ => &[],
        };

        match self.capturer.look(tid, sources) {
            Outcome::Gone => self.lose(tid),
            Outcome::Unchanged if !self.roster.due.contains(&tid) => {}
            Outcome::Unchanged => self.report(&process, tid, Found::Unchanged),
            Outcome::Runnable => {
                self.tally.fed.push(tid);
                self.report(&process, tid, Found::Runnable);
            }
            Outcome::Pending => self.put_off(&process, tid),
            Outcome::Captured(capture) => return self.take(&process, *capture),
        }
        false
    }

    fn put_off(&mut self, process: &Process, tid: Tid) {
        self.tally.pending.push(tid);
        self.roster.due.insert(tid);
        self.roster
            .threads
            .entry(tid)
            .and_modify(|thread| thread.pending_ticks += 1);
        if self.capturer.was_runnable(tid, self.conditions.woke) {
            self.report(process, tid, Found::Runnable);
        }
    }

    fn take(&mut self, process: &Process, capture: Capture) -> bool {
        let Capture {
            tid,
            at,
            verdict,
            name,
            stack,
            blocked,
            stopped,
            watched,
            ..
        } = capture;
        let Some(thread) = self.roster.threads.get_mut(&tid) else {
            return false;
        };
        let (pid, weight) = (thread.pid, std::mem::take(&mut thread.pending_ticks).max(1));

        if let Some(name) = name {
            self.roster.observe(pid, tid, Seen::Named(name));
        }
        if !stopped.is_zero() {
            self.tally.stops += 1;
            self.tally.stopped += stopped;
            self.roster.observe(pid, tid, Seen::Stopped(stopped));
        }

        let purpose = match (verdict, blocked) {
            (Verdict::Blocked, Some(evidence)) => {
                self.report(
                    process,
                    tid,
                    Found::Blocked(Box::new(Blocked {
                        stack,
                        evidence,
                        stopped,
                        watched,
                    })),
                );
                return false;
            }
            // It has woken, or has gone to sleep, since the look. Its stack is not where the look
            // found it.
            (Verdict::Blocked, None) | (Verdict::Running, Some(_)) => Purpose::Blame,
            (Verdict::Running, _) => Purpose::Running,
            (Verdict::Queued { since }, _)
                if weight == 1 && since + OUR_WAKING >= self.conditions.woke =>
            {
                // Unless we took its CPU, it lost that after the tick began, and its stack is of
                // neither state.
                let is_on_ours = process
                    .stat(tid)
                    .is_some_and(|stat| Some(stat.cpu) == self.conditions.cpu);
                if is_on_ours {
                    Purpose::Running
                } else {
                    Purpose::Blame
                }
            }
            (Verdict::Queued { .. } | Verdict::Woken, _) => Purpose::Queued,
            (Verdict::Runnable, _) => Purpose::Runnable,
        };
        self.tally.others_runnable += 1;
        self.tally.has_stopped_running |= verdict != Verdict::Blocked && !stopped.is_zero();

        // The schedule of a stop that came late has been reported by the look that asked for it.
        if self.capturer.was_runnable(tid, self.conditions.woke) {
            self.report(process, tid, Found::Runnable);
        }
        self.roster.observe(
            pid,
            tid,
            Seen::Sample(Sample {
                at,
                stack,
                purpose,
                weight,
                stopped,
                watched,
            }),
        );
        true
    }

    fn report(&mut self, process: &Process, tid: Tid, found: Found) {
        let conditions = self.conditions;
        let Some(thread) = self.roster.threads.get_mut(&tid) else {
            return;
        };
        let (pid, at) = (thread.pid, sys::clock::now());

        // A thread that has not yet run has a schedule of zeros, which reads as none.
        let schedule = self
            .capturer
            .schedule(tid)
            .or(conditions.has_schedules.then(Schedule::default));
        let switches_to = conditions
            .switches_to
            .filter(|_| thread.coverage == Coverage::Covered);
        let switched = switches_to.and_then(|until| thread.switches.take(until));
        thread.note(&found, at, schedule);
        thread.read_at = conditions.woke;
        if switches_to.is_some() && thread.is_asleep && thread.switches.activity().is_none() {
            thread.switches = Switches::starting(Activity::Asleep, at);
        }

        let stat = thread
            .is_stat_due(&found, conditions.lacks_kernel)
            .then(|| process.stat(tid))
            .flatten();
        let in_kernel = stat
            .as_ref()
            .filter(|_| conditions.lacks_kernel)
            .map(|stat| stat.system_ns);
        if stat.is_some() {
            thread.booked_at_stat = thread.booked;
        }
        // Most threads that are seen only once are gone before their counters would be open.
        let is_worth_counting = thread.looks > 1 || conditions.samples_events;
        if thread.ran_at.is_some()
            && is_worth_counting
            && !std::mem::replace(&mut thread.is_counted, true)
        {
            self.tally.activated.push((pid, tid));
        }

        let quiet_for = if switches_to.is_some() {
            conditions.spacing.long_sleep()
        } else {
            WAKEFUL_FOR
        };
        if thread.is_asleep && thread.ran_at.is_none_or(|ran_at| at >= ran_at + quiet_for) {
            self.roster.due.remove(&tid);
        } else {
            self.roster.due.insert(tid);
        }

        if let Some(stat) = stat {
            self.roster.observe(pid, tid, Seen::Named(stat.name));
        }
        self.roster.observe(
            pid,
            tid,
            Seen::Look(
                Reading {
                    at,
                    schedule,
                    in_kernel,
                    switched,
                },
                found,
            ),
        );
    }

    /// Takes in that a thread is gone from `/proc`.
    fn lose(&mut self, tid: Tid) {
        let Some(thread) = self.roster.threads.get_mut(&tid) else {
            return;
        };
        // It exited at some time since the last look that found it, and a dormant thread since the
        // last tick.
        if thread.gone_ticks == 0 {
            thread.alive_at = thread
                .alive_at
                .max(self.conditions.last_woke)
                .midpoint(sys::clock::now());
        }
        thread.gone_ticks += 1;
        if thread.coverage == Coverage::Covered && thread.gone_ticks < EXIT_PATIENCE {
            self.roster.due.insert(tid);
            return;
        }

        let (pid, at) = (thread.pid, thread.alive_at);
        self.roster.remove_thread(tid);
        self.roster.note_churn(pid, self.conditions.woke);
        self.roster
            .observe(pid, tid, Seen::Ended { at, switched: None });
        self.capturer.forget(tid);
    }
}

impl Followed {
    fn note(&mut self, found: &Found, at: Nanos, schedule: Option<Schedule>) {
        let is_first_sight = self.looks == 0 && self.origin == Origin::Old;
        match found {
            Found::Unchanged => {}
            Found::Blocked(_) if is_first_sight && schedule.is_some() => self.is_asleep = true,
            _ => {
                self.is_asleep = matches!(found, Found::Blocked(_));
                self.ran_at = Some(at);
            }
        }

        if self.looks == 0 {
            self.probed_to = schedule.map_or(0, |schedule| schedule.queued_ns);
        }
        self.looks = self.looks.saturating_add(1);
        self.alive_at = at;
        self.booked = schedule.map_or(0, |schedule| schedule.running_ns);
    }

    /// The name of a running thread is read often at first, when threads tend to name themselves,
    /// and then seldom.
    fn is_stat_due(&self, found: &Found, needs_kernel_time: bool) -> bool {
        let needs_name = matches!(found, Found::Runnable)
            && (self.looks.is_power_of_two() || self.looks.is_multiple_of(64));
        let has_run = self.booked >= self.booked_at_stat + KERNEL_TIME_STEP;
        needs_name || (needs_kernel_time && (has_run || self.looks == 1))
    }
}
