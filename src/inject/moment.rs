//! When a thread can be stopped, and its system call restarted, without its noticing.

use crate::arch::syscall::Syscall;
use crate::stop::calls::{self, Sleep};
use crate::stop::{Advice, Backoff, cuts};
use crate::sys::Tid;
use crate::target::Process;
use crate::target::thread::{Position, Schedule};
use rustc_hash::FxHashMap;
use std::time::{Duration, Instant};

/// A timeout that began at most this long ago may start over.
const JUST_WOKEN: Duration = Duration::from_millis(3);

/// What a thread is doing, as far as it matters for a stop. The variants run from the best to the
/// worst, so a better moment compares as less.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Moment {
    /// In a futex wait, which no signal is meant to end.
    Parked,
    /// In another call that a stop does not harm, or in one whose timeout would start over but
    /// began within [`JUST_WOKEN`].
    Asleep,
    /// Running, with no sign of calls that a stop would cut.
    Running,
    /// In a call that loses nothing, but a stop has cut an earlier call of this thread. It is the
    /// last resort, because the hooks of a process with one thread could not be removed otherwise.
    AsleepAfterCut,
    /// In a call whose timeout would start over.
    Timed,
    /// Stopped by job control.
    Suspended,
    /// In a call that a stop would cut, likely to be in one, or in a sleep that nothing interrupts.
    MustNotStop,
    /// It is exiting, or is a worker of the kernel that never runs the program's code.
    Gone,
}

/// Tells which [`Moment`] a thread is in. It remembers enough of each thread to notice that it has
/// just woken.
#[derive(Default)]
pub struct MomentTracker {
    last_looks: FxHashMap<Tid, Look>,
    backoffs: FxHashMap<Tid, Backoff>,
    /// Why a thread was taken to sleep with a timeout, although it may have none.
    pub unknown_timeout: Option<std::io::Error>,
}

/// What a look at a thread has shown.
#[derive(Clone, Copy)]
struct Look {
    at: Instant,
    schedule: Option<Schedule>,
    /// The thread last ran at some time after this. `None` if it has not run since the first look.
    ran_after: Option<Instant>,
    is_first: bool,
}

impl Look {
    fn has_just_woken(&self) -> bool {
        self.ran_after
            .is_some_and(|time| self.at - time < JUST_WOKEN)
    }
}

/// The scheduler's totals for a thread. They change whenever it runs.
pub fn schedule(process: &Process, tid: Tid) -> Option<Schedule> {
    Schedule::parse(&process.read_optional_file(tid, "schedstat")?)
}

impl MomentTracker {
    /// The moment that the thread is in now. It stops nothing.
    pub fn look(&mut self, process: &Process, tid: Tid) -> Moment {
        match self.look_ignoring_cuts(process, tid) {
            moment @ (Moment::Gone | Moment::Suspended) => moment,
            moment if !cuts::was_cut(tid) => moment,
            Moment::Parked | Moment::Asleep => Moment::AsleepAfterCut,
            _ => Moment::MustNotStop,
        }
    }

    /// Takes note of the call that a thread was leaving when it was stopped.
    pub fn saw_stop(&mut self, process: &Process, tid: Tid, returning: Option<(Syscall, i64)>) {
        let schedule = schedule(process, tid);
        self.backoff(tid).saw_stop(process, returning, schedule);
    }

    fn look_ignoring_cuts(&mut self, process: &Process, tid: Tid) -> Moment {
        let Some(stat) = process.stat(tid) else {
            return Moment::Gone;
        };
        if stat.is_exiting() || stat.is_kernel_worker() {
            return Moment::Gone;
        }

        let look = self.record_look(process, tid);
        let position = process
            .read_optional_file(tid, "syscall")
            .and_then(|text| Position::parse(&text));

        match stat.state {
            'T' => Moment::Suspended,
            'S' => self.of_sleeping(process, tid, position, look),
            'R' => self.of_running(process, tid, look),
            _ => Moment::MustNotStop,
        }
    }

    fn record_look(&mut self, process: &Process, tid: Tid) -> Look {
        let at = Instant::now();
        let schedule = schedule(process, tid);

        let previous = self.last_looks.get(&tid);
        let ran_after = match previous {
            Some(previous) if previous.schedule != schedule => Some(previous.at),
            Some(previous) => previous.ran_after,
            None => None,
        };

        let look = Look {
            at,
            schedule,
            ran_after,
            is_first: previous.is_none(),
        };
        self.last_looks.insert(tid, look);
        look
    }

    fn of_sleeping(
        &mut self,
        process: &Process,
        tid: Tid,
        position: Option<Position>,
        look: Look,
    ) -> Moment {
        let Some(position) = position else {
            return of_wait_channel(process, tid);
        };
        let Position::Blocked {
            call: Some(call), ..
        } = position
        else {
            return Moment::MustNotStop;
        };

        self.backoff(tid)
            .saw_blocked(process, Some(&call), look.schedule);

        let moment = of_call(tid, &call, look.has_just_woken());
        if moment >= Moment::Timed && self.unknown_timeout.is_none() {
            self.unknown_timeout = calls::why_timeout_is_unknown(tid, &call);
        }
        moment
    }

    fn of_running(&mut self, process: &Process, tid: Tid, look: Look) -> Moment {
        // A thread that mostly sleeps in writes which a stop would cut can be running at any one
        // look. So a running thread is never stopped at the first look, and gets a chance to be
        // seen asleep in such a call.
        if look.is_first {
            return Moment::MustNotStop;
        }

        match self.backoff(tid).advise(process, look.schedule) {
            Advice::Stop => Moment::Running,
            Advice::Wait | Advice::Refrain => Moment::MustNotStop,
        }
    }

    fn backoff(&mut self, tid: Tid) -> &mut Backoff {
        self.backoffs
            .entry(tid)
            .or_insert_with(|| Backoff::new(tid, false))
    }
}

/// Judges a thread whose call cannot be read, by the kernel function that it sleeps in.
fn of_wait_channel(process: &Process, tid: Tid) -> Moment {
    let wchan = process.read_optional_file(tid, "wchan").unwrap_or_default();
    if calls::sleep_survives_stop(&String::from_utf8_lossy(&wchan)) {
        Moment::Asleep
    } else {
        Moment::MustNotStop
    }
}

fn of_call(tid: Tid, call: &Syscall, has_just_woken: bool) -> Moment {
    match calls::sleep(tid, call) {
        Sleep::Survives if call.number == libc::SYS_futex => Moment::Parked,
        Sleep::Survives | Sleep::Repairable => Moment::Asleep,
        Sleep::TimeoutStartsOver if has_just_woken => Moment::Asleep,
        Sleep::TimeoutStartsOver => Moment::Timed,
        Sleep::Vulnerable | Sleep::Unknown => Moment::MustNotStop,
    }
}
