//! When a thread had better not be stopped.
//!
//! `/proc` does not say which call a running thread is in. So a thread that shows a sign of calls
//! that a stop can cut is left alone until it has run for a while without one, and a new thread
//! gets a moment to show itself. A thread whose call we did cut is never stopped again.

use super::calls::{self, INTERRUPTED};
use super::request::Request;
use super::table::{self, Effect};
use super::traffic::Traffic;
use super::{cuts, history};
use crate::arch::syscall::Syscall;
use crate::sys::Tid;
use crate::target::Process;
use crate::target::thread::Schedule;
use std::time::{Duration, Instant};

/// How long a thread that we know nothing of is watched, in case it blocks, before its first stop.
const GRACE: Duration = Duration::from_millis(1);

/// How much CPU time a thread must use after a sign before it is stopped again.
const QUIET: Duration = Duration::from_millis(200);
/// The same after a small call that went through whole. Every program that prints to a terminal
/// makes those.
const BRIEF_QUIET: Duration = Duration::from_millis(20);
const SMALL_CALL: u64 = libc::PIPE_BUF as u64;

/// A call that we made start over gets this much CPU time for each byte, so that it ends before the
/// next stop. The kernel makes random bytes about ten times as fast.
const RETRY_NS_PER_BYTE: u64 = 30;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Advice {
    Stop,
    Wait,
    Refrain,
}

#[derive(Default)]
pub struct Backoff {
    tid: Tid,
    wants_grace: bool,
    grace_ends: Option<Instant>,
    traffic: Traffic,
}

impl Backoff {
    pub fn new(tid: Tid, wants_grace: bool) -> Backoff {
        Backoff {
            tid,
            wants_grace,
            ..Backoff::default()
        }
    }

    /// Whether the thread, which is running, may be stopped now.
    pub fn advise(&mut self, process: &Process, schedule: Option<Schedule>) -> Advice {
        if self.traffic.is_heavy(process, self.tid) {
            self.keep_away(schedule, QUIET);
        }

        let record = history::of(self.tid);
        if record.is_cut {
            return Advice::Refrain;
        }

        // A thread that we keep away from gets its grace each time, since it often blocks and can
        // then be read.
        let may_stop = record.allows_stop(schedule);
        if self.wants_grace
            && Instant::now()
                < *self
                    .grace_ends
                    .get_or_insert_with(|| Instant::now() + GRACE)
        {
            return Advice::Wait;
        }
        self.wants_grace = !may_stop;
        self.grace_ends = None;

        if may_stop {
            Advice::Stop
        } else {
            Advice::Refrain
        }
    }

    /// `call` is the one that the thread sleeps in, if a signal would wake it.
    pub fn saw_blocked(
        &mut self,
        process: &Process,
        call: Option<&Syscall>,
        schedule: Option<Schedule>,
    ) {
        self.wants_grace = false;
        self.grace_ends = None;

        let Some(call) = call.filter(|_| process.can_run()) else {
            return;
        };
        if is_vulnerable(&Request::new(self.tid, call), call) {
            self.wants_grace = true;
            self.keep_away(schedule, QUIET);
        }
    }

    /// Looks for a sign in the call that a stop found the thread leaving. The stop itself has
    /// recorded any cut.
    pub fn saw_stop(
        &mut self,
        process: &Process,
        returning: Option<(Syscall, i64)>,
        schedule: Option<Schedule>,
    ) {
        let Some((call, result)) = returning.filter(|_| process.can_run()) else {
            return;
        };

        if let Some(quiet) = quiet_after(self.tid, &call, result) {
            self.keep_away(schedule, quiet);
        }
    }

    /// Whether the thread, which sleeps in this call, may be stopped for its registers.
    pub fn may_stop_asleep(&self, process: &Process, call: &Syscall) -> bool {
        process.can_run() && !cuts::has_suffered(self.tid) && calls::survives_stop(self.tid, call)
    }

    fn keep_away(&self, schedule: Option<Schedule>, cpu_time: Duration) {
        history::update(self.tid, |record| record.keep_away(schedule, cpu_time));
    }
}

fn is_vulnerable(request: &Request, call: &Syscall) -> bool {
    let mut rows = table::candidates(call)
        .filter(|row| matches!(row.effect, Effect::Shortens { .. } | Effect::Breaks));
    rows.any(|row| request.fits(row))
}

/// For how much CPU time a thread is left alone after a stop has found it leaving this call.
fn quiet_after(tid: Tid, call: &Syscall, result: i64) -> Option<Duration> {
    let request = Request::new(tid, call);

    let has_ended_early = || {
        result == INTERRUPTED || u64::try_from(result).is_ok_and(|count| request.is_short(count))
    };
    let mut repeatable = table::candidates(call).filter(|row| row.effect == Effect::LosesWork);
    if repeatable.any(|row| has_ended_early() && request.fits(row)) {
        let retry = Duration::from_nanos(request.size()?.saturating_mul(RETRY_NS_PER_BYTE));
        return Some(retry.max(BRIEF_QUIET));
    }

    // The thread runs again by now, and has often closed a file that it has just written.
    if !is_vulnerable(&request, call) || request.is_on_unknown_descriptor() {
        return None;
    }

    let is_small_and_done = result >= 0 && request.size().is_some_and(|size| size <= SMALL_CALL);
    Some(if is_small_and_done {
        BRIEF_QUIET
    } else {
        QUIET
    })
}
