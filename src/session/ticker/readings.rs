//! What follows from a look: the reading of the thread's totals for the recorder, whether the next
//! tick has to look again, and the end of a thread that is gone.

use super::looks::{ActiveThread, Conditions, Looks};
use super::switches::Switches;
use super::thread::{Coverage, FollowedThread};
use crate::model::{Nanos, SECOND};
use crate::session::observation::{Activity, Found, Reading, Seen};
use crate::sys::{self, Tid};
use crate::target::Process;
use crate::target::thread::{Schedule, Stat};
use log::{debug, trace};

/// Where no record would tell that it has woken, a thread that has run is looked at in every tick
/// for this long.
const WAKEFUL_FOR: Nanos = 60 * SECOND;
/// How many ticks wait for the record of an exit, which has its exact time.
const EXIT_PATIENCE: u32 = 3;

impl Looks<'_> {
    /// Tells the recorder what a look has found, together with the thread's totals.
    pub(super) fn report(&mut self, process: &Process, tid: Tid, found: Found) {
        let conditions = self.conditions;
        let Some(thread) = self.roster.threads.get_mut(&tid) else {
            return;
        };
        let pid = thread.pid;
        let at = sys::clock::now();

        // A thread that has not yet run has a schedule of zeros, which reads as none.
        let zeros = conditions.has_schedules.then(Schedule::default);
        let schedule = self.capturer.schedule(tid).or(zeros);
        let switches_known_until = match thread.coverage {
            Coverage::Covered => conditions.switches_known_until,
            Coverage::NotYet | Coverage::Refused => None,
        };
        let has_switches = switches_known_until.is_some();
        let switched = switches_known_until.and_then(|until| thread.switches.take(until));

        thread.note_look(&found, at, schedule);
        thread.looked_at = conditions.woke;
        // A sleeper makes no record that would tell what it is doing, so the look has to.
        if has_switches && thread.is_asleep && thread.switches.activity().is_none() {
            thread.switches = Switches::starting(Activity::Asleep, at);
        }

        let stat = read_stat_if_due(process, tid, thread, &found, &conditions);
        if needs_counters(thread, &conditions) {
            thread.is_counted = true;
            self.summary.newly_active.push(ActiveThread { pid, tid });
        }
        self.decide_whether_due(tid, at, has_switches);

        let mut reading = Reading {
            at,
            schedule,
            in_kernel: None,
            switched,
        };
        if let Some(stat) = stat {
            reading.in_kernel = conditions.lacks_kernel.then_some(stat.system_ns);
            let name = self.capturer.script_name(tid).unwrap_or(stat.name);
            self.roster.observe(pid, tid, Seen::Named(name));
        }
        self.roster.observe(pid, tid, Seen::Look(reading, found));
    }

    /// A thread that has slept for long enough is left alone, until a record of its switches or a
    /// sweep shows that it has run.
    fn decide_whether_due(&mut self, tid: Tid, now: Nanos, has_switches: bool) {
        let thread = &self.roster.threads[&tid];
        let long_enough = if has_switches {
            self.conditions.spacing.long_sleep()
        } else {
            WAKEFUL_FOR
        };
        let has_run_lately = thread
            .ran_at
            .is_some_and(|ran_at| now < ran_at + long_enough);
        if !thread.is_asleep || has_run_lately {
            self.roster.due.insert(tid);
            return;
        }

        self.roster.due.remove(&tid);
        if has_switches {
            trace!("thread {tid} is left alone until a record shows that it has woken");
        } else {
            debug!("thread {tid} is left alone until a sweep finds that it has run");
        }
    }

    /// Takes in that a thread is gone from `/proc`.
    pub(super) fn note_gone(&mut self, tid: Tid) {
        let Some(thread) = self.roster.threads.get_mut(&tid) else {
            return;
        };

        // It exited at some time since the last look that found it, and a dormant thread since the
        // last tick.
        if thread.gone_ticks == 0 {
            let earliest = thread.alive_at.max(self.conditions.last_woke);
            thread.alive_at = earliest.midpoint(sys::clock::now());
        }

        thread.gone_ticks += 1;
        if thread.coverage == Coverage::Covered && thread.gone_ticks < EXIT_PATIENCE {
            self.roster.due.insert(tid);
            return;
        }

        let pid = thread.pid;
        let ended = Seen::Ended {
            at: thread.alive_at,
            switched: None,
        };
        self.roster.remove_thread(tid);
        self.roster.note_churn(pid, self.conditions.woke);
        self.roster.observe(pid, tid, ended);
        self.capturer.forget(tid);
    }
}

/// `stat` has the thread's name, and its time in the kernel, which is needed where samples leave
/// the kernel out. It costs too much for every look.
fn read_stat_if_due(
    process: &Process,
    tid: Tid,
    thread: &mut FollowedThread,
    found: &Found,
    conditions: &Conditions,
) -> Option<Stat> {
    let needs_kernel_time = conditions.lacks_kernel && thread.is_kernel_time_due();
    if !thread.is_name_due(found) && !needs_kernel_time {
        return None;
    }

    let stat = process.stat(tid)?;
    thread.cpu_time_at_stat = thread.cpu_time;
    Some(stat)
}

fn needs_counters(thread: &FollowedThread, conditions: &Conditions) -> bool {
    // Most threads that are seen only once are gone before their counters would be open.
    let is_worth_counting = thread.looks > 1 || conditions.samples_events;
    !thread.is_counted && thread.ran_at.is_some() && is_worth_counting
}
