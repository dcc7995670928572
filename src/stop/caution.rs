//! When a running thread had better not be stopped.
//!
//! `/proc` does not say which call a running thread is in, and a stop cuts a large transfer short. So a thread that
//! was seen in one is left alone until it has run for a while without, and a new thread gets a moment to show itself.

use super::calls;
use super::cuts::{self, Cut};
use crate::arch::syscall::Syscall;
use crate::sys::Tid;
use crate::target::Process;
use crate::target::thread::Schedule;
use std::time::{Duration, Instant};

/// How long a thread that we know nothing of is watched, in case it blocks, before its first stop.
const GRACE: Duration = Duration::from_millis(1);
/// How much CPU time a thread must use after a transfer before it is stopped again.
const QUIET_NS: u64 = 20_000_000;

pub enum Advice {
    Stop,
    Wait,
    Refrain,
}

#[derive(Default)]
pub struct Caution {
    tid: Tid,
    wants_grace: bool,
    grace_ends: Option<Instant>,
    /// The thread's CPU time at which stops may resume.
    quiet_until_ns: Option<u64>,
    cuts: u32,
}

impl Caution {
    pub fn new(tid: Tid, wants_grace: bool) -> Caution {
        Caution { tid, wants_grace, ..Caution::default() }
    }

    pub fn advise(&mut self, _process: &Process, schedule: Option<Schedule>) -> Advice {
        let is_quiet = self.quiet_until_ns.is_none_or(|until| schedule.is_some_and(|now| now.running_ns >= until));
        if self.wants_grace && Instant::now() < *self.grace_ends.get_or_insert_with(|| Instant::now() + GRACE) {
            return Advice::Wait;
        }
        (self.wants_grace, self.grace_ends) = (!is_quiet, None);
        if is_quiet { Advice::Stop } else { Advice::Refrain }
    }

    pub fn saw_blocked(&mut self, _process: &Process, call: Option<&Syscall>, schedule: Option<Schedule>) {
        (self.wants_grace, self.grace_ends) = (false, None);
        if call.is_some_and(calls::is_transfer) {
            self.keep_away(schedule);
        }
    }

    /// Each transfer that we did cut makes us keep away four times as long.
    pub fn saw_stop(&mut self, process: &Process, returning: Option<(Syscall, i64)>, schedule: Option<Schedule>) {
        if returning.is_some_and(|(call, result)| calls::was_cut_short(&call, result, process)) {
            cuts::add(Cut { tid: self.tid, call: "a transfer" });
            self.cuts = (self.cuts + 1).min(16);
            self.keep_away(schedule);
        }
    }

    /// Whether the thread, which sleeps in this call, may be stopped for its registers.
    pub fn may_stop_asleep(&self, process: &Process, call: &Syscall) -> bool {
        calls::survives_stop(call, process)
    }

    fn keep_away(&mut self, schedule: Option<Schedule>) {
        self.wants_grace = true;
        self.quiet_until_ns =
            Some(schedule.map_or(0, |now| now.running_ns).saturating_add(QUIET_NS << (2 * self.cuts)));
    }
}
