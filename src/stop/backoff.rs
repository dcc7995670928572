//! When a thread had better not be stopped.
//!
//! `/proc` does not say which call a running thread is in. So we look for *signs* that it makes
//! calls which a stop can cut: it was seen asleep in one, a stop found it leaving one, or it spends
//! its time in large writes. A thread that shows a sign is left alone until it has run for a while
//! without one, and a new thread gets a moment to show itself. This module never allows another
//! stop of a thread whose call we did cut.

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

/// Whether a running thread may be stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Advice {
    Stop,
    /// Its grace period has not ended. Look again in a moment: it may have blocked by then.
    Wait,
    /// It must not be stopped for now.
    Refrain,
}

/// The back-off from one thread.
#[derive(Default)]
pub struct Backoff {
    tid: Tid,
    grace: Grace,
    traffic: Traffic,
}

/// The period of [`GRACE`] for which a running thread is watched before it is stopped.
#[derive(Clone, Copy, Default)]
enum Grace {
    #[default]
    NotNeeded,
    /// It starts when we next want to stop the thread.
    Due,
    Until(Instant),
}

impl Grace {
    fn due_if(is_due: bool) -> Grace {
        if is_due { Grace::Due } else { Grace::NotNeeded }
    }

    /// Starts the period if it is due, and returns whether it still lasts.
    fn start_or_continue(&mut self) -> bool {
        match *self {
            Grace::NotNeeded => false,
            Grace::Due => {
                *self = Grace::Until(Instant::now() + GRACE);
                true
            }
            Grace::Until(end) => Instant::now() < end,
        }
    }
}

impl Backoff {
    /// With `wants_grace`, the thread is watched for a moment before its first stop.
    pub fn new(tid: Tid, wants_grace: bool) -> Backoff {
        Backoff {
            tid,
            grace: Grace::due_if(wants_grace),
            ..Backoff::default()
        }
    }

    /// Whether the thread, which is running, may be stopped now.
    pub fn advise(&mut self, process: &Process, schedule: Option<Schedule>) -> Advice {
        if self.traffic.is_heavy(process, self.tid) {
            self.back_off(schedule, QUIET);
        }

        let restrictions = history::of(self.tid);
        if restrictions.is_cut {
            return Advice::Refrain;
        }

        let may_stop = restrictions.allows_stop(schedule);
        if self.grace.start_or_continue() {
            return Advice::Wait;
        }

        // A thread that we back off from gets a grace period each time, since it often blocks and
        // can then be read without a stop.
        self.grace = Grace::due_if(!may_stop);

        if may_stop {
            Advice::Stop
        } else {
            Advice::Refrain
        }
    }

    /// Looks for a sign in a thread that was found blocked. `call` is the one that it sleeps in, if
    /// a signal would wake it.
    pub fn saw_blocked(
        &mut self,
        process: &Process,
        call: Option<&Syscall>,
        schedule: Option<Schedule>,
    ) {
        self.grace = Grace::NotNeeded;

        if let Some(call) = call
            && process.can_run()
            && is_vulnerable(&Request::new(self.tid, call), call)
        {
            self.grace = Grace::Due;
            self.back_off(schedule, QUIET);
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
        if let Some((call, result)) = returning
            && process.can_run()
            && let Some(quiet) = quiet_after(self.tid, &call, result)
        {
            self.back_off(schedule, quiet);
        }
    }

    /// Whether the thread, which sleeps in this call, may be stopped for its registers.
    pub fn may_stop_asleep(&self, process: &Process, call: &Syscall) -> bool {
        process.can_run() && !cuts::was_cut(self.tid) && calls::survives_stop(self.tid, call)
    }

    fn back_off(&self, schedule: Option<Schedule>, cpu_time: Duration) {
        history::update(self.tid, |restrictions| {
            restrictions.back_off(schedule, cpu_time)
        });
    }
}

/// Whether a stop could cut this call.
fn is_vulnerable(request: &Request, call: &Syscall) -> bool {
    let needs_repair = |effect| match effect {
        Effect::Fails(timeout @ table::Timeout::Socket(_)) => request.has_timeout(timeout),
        _ => matches!(effect, Effect::Fails(_) | Effect::LosesWork),
    };
    let can_be_cut = |effect| {
        matches!(effect, Effect::Shortens { .. } | Effect::Breaks)
            || (!super::leaving::REPAIRS_EVERY_CALL && needs_repair(effect))
    };

    table::candidates(call)
        .filter(|row| can_be_cut(row.effect))
        .any(|row| request.fits(row))
}

/// For how much CPU time a thread is left alone after a stop has found it leaving this call.
fn quiet_after(tid: Tid, call: &Syscall, result: i64) -> Option<Duration> {
    let request = Request::new(tid, call);

    let has_ended_early = || {
        result == INTERRUPTED || u64::try_from(result).is_ok_and(|count| request.is_short(count))
    };
    let was_started_over = table::candidates(call)
        .any(|row| row.effect == Effect::LosesWork && has_ended_early() && request.fits(row));
    if was_started_over {
        let retry = Duration::from_nanos(request.size()?.saturating_mul(RETRY_NS_PER_BYTE));
        return Some(retry.max(BRIEF_QUIET));
    }

    // An unknown descriptor is no sign: the thread runs again by now, and has often closed a file
    // that it has just written.
    if !is_vulnerable(&request, call) || request.is_on_unknown_descriptor() {
        return None;
    }

    let is_small_and_done = result >= 0 && request.size().is_some_and(|size| size <= SMALL_CALL);
    if is_small_and_done {
        Some(BRIEF_QUIET)
    } else {
        Some(QUIET)
    }
}
