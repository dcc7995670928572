//! The one place that asks what happened to a seized thread.
//!
//! A stop that is overlooked holds the thread until we exit, and one that is misread hands it a
//! signal that nobody sent. `waitid` cannot be relied on for either: gVisor reports every ptrace
//! stop as a death by signal 127. So only an answer that can mean nothing else is believed, and in
//! every other case ptrace is asked.
//!
//! The call is libc's: rustix does not give the raw code and status, and a test replaces libc's
//! `waitid` to answer as gVisor does.

use super::{Tid, ptrace};

/// `SIGRTMAX`.
const HIGHEST_SIGNAL: i32 = 64;

/// What has happened to a seized thread.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// The thread is stopped. `signal` is one that it was about to receive and must get back, or 0.
    Stopped { signal: i32 },
    /// The thread has exited, and stays a zombie until [`reap`].
    Exited,
}

/// What `waitid` says.
#[derive(Clone, Copy)]
struct WaitStatus {
    tid: Tid,
    code: i32,
    status: i32,
}

impl WaitStatus {
    /// Our own interrupt and a job-control stop carry a ptrace event above the low byte, and
    /// deliver nothing.
    fn is_event_stop(self) -> bool {
        self.code == libc::CLD_TRAPPED && self.status >> 8 == libc::PTRACE_EVENT_STOP
    }

    fn is_exit(self) -> bool {
        let is_killed = matches!(self.code, libc::CLD_KILLED | libc::CLD_DUMPED);
        self.code == libc::CLD_EXITED || (is_killed && (1..=HIGHEST_SIGNAL).contains(&self.status))
    }
}

/// What has happened to a thread that the calling thread has seized, if anything. Never blocks.
///
/// The event is left in place (`WNOWAIT`). Consuming a stop makes the kernel forget the signal
/// behind it, which the target would then lose if we were killed before handing it back.
pub fn peek(tid: Tid) -> Option<Event> {
    let status = wait(Some(tid), libc::WSTOPPED | libc::WEXITED | libc::WNOWAIT);
    if let Some(stop) = stop_of(tid, status) {
        return Some(stop);
    }
    status?.is_exit().then_some(Event::Exited)
}

/// As [`peek`], for any stopped thread among those that the calling thread has seized.
///
/// This rests on `waitid` alone to name the thread. So a caller must [`peek`] at its threads now
/// and then too.
pub fn peek_any_stop() -> Option<(Tid, Event)> {
    let status = wait(None, libc::WSTOPPED | libc::WNOWAIT | libc::__WNOTHREAD)?;
    let stop = stop_of(status.tid, Some(status))?;
    Some((status.tid, stop))
}

/// A thread that the calling thread has seized, and that has stopped or exited. For one that has
/// exited, it also gives the status in the form of wait(2). The event is left in place.
pub fn peek_any() -> Option<(Tid, Option<i32>)> {
    let events = libc::WSTOPPED | libc::WEXITED;
    let found = wait(None, events | libc::WNOWAIT | libc::__WNOTHREAD)?;

    let status = match found.code {
        libc::CLD_EXITED => found.status << 8,
        _ => found.status,
    };
    Some((found.tid, found.is_exit().then_some(status)))
}

/// Clears away a seized thread if it has exited. Any of our threads may do this for the tracer.
pub fn reap(tid: Tid) {
    if peek(tid) == Some(Event::Exited) {
        wait(Some(tid), libc::WEXITED);
    }
}

/// The stop that the thread is in, if any. ptrace is asked unless `status` leaves no doubt.
fn stop_of(tid: Tid, status: Option<WaitStatus>) -> Option<Event> {
    let signal = if status.is_some_and(WaitStatus::is_event_stop) {
        0
    } else {
        ptrace::stop_signal(tid)?
    };
    Some(Event::Stopped { signal })
}

/// Asks about one thread, or about any, without blocking. `None` if there is nothing to tell.
fn wait(tid: Option<Tid>, flags: i32) -> Option<WaitStatus> {
    let (kind, id) = match tid {
        Some(tid) => (libc::P_PID, tid as libc::id_t),
        None => (libc::P_ALL, 0),
    };

    // SAFETY: all zeros is a valid `siginfo_t`. The kernel fills in its pid and status, or leaves
    // them zero.
    let status = unsafe {
        let mut info: libc::siginfo_t = std::mem::zeroed();
        libc::waitid(kind, id, &mut info, flags | libc::WNOHANG | libc::__WALL);
        WaitStatus {
            tid: info.si_pid(),
            code: info.si_code,
            status: info.si_status(),
        }
    };
    (status.tid != 0).then_some(status)
}
