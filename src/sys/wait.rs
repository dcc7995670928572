//! The one place that asks what happened to a seized thread.
//!
//! A stop that is overlooked holds the thread until we exit, and one that is misread hands it a
//! signal that nobody sent. `waitid` cannot be relied on for either: gVisor reports every ptrace
//! stop as a death by signal 127. So only an answer that can mean nothing else is believed, and in
//! every other case ptrace is asked.

use super::{Tid, ptrace};

const HIGHEST_SIGNAL: i32 = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// The thread is stopped. `signal` is one that it was about to receive and must get back, or 0.
    Stopped { signal: i32 },
    /// The thread has exited, and stays a zombie until [`reap`].
    Exited,
}

/// What `waitid` says.
#[derive(Clone, Copy)]
struct Report {
    tid: Tid,
    code: i32,
    status: i32,
}

impl Report {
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
    let report = wait(Some(tid), libc::WSTOPPED | libc::WEXITED | libc::WNOWAIT);
    stop_of(tid, report).or_else(|| report?.is_exit().then_some(Event::Exited))
}

/// As [`peek`], for any stopped thread among those that the calling thread has seized.
///
/// This rests on `waitid` alone to name the thread. So a caller must [`peek`] at its threads now
/// and then too.
pub fn peek_any_stop() -> Option<(Tid, Event)> {
    let report = wait(None, libc::WSTOPPED | libc::WNOWAIT | libc::__WNOTHREAD)?;
    Some((report.tid, stop_of(report.tid, Some(report))?))
}

/// Clears away a seized thread if it has exited. Any of our threads may do this for the tracer.
pub fn reap(tid: Tid) {
    if peek(tid) == Some(Event::Exited) {
        wait(Some(tid), libc::WEXITED);
    }
}

fn stop_of(tid: Tid, report: Option<Report>) -> Option<Event> {
    let signal = if report.is_some_and(Report::is_event_stop) {
        0
    } else {
        ptrace::stop_signal(tid)?
    };
    Some(Event::Stopped { signal })
}

fn wait(tid: Option<Tid>, flags: i32) -> Option<Report> {
    let (kind, id) = tid.map_or((libc::P_ALL, 0), |tid| (libc::P_PID, tid as libc::id_t));
    // SAFETY: all zeros is a valid `siginfo_t`. The kernel fills in its pid and status, or leaves
    // them zero.
    let report = unsafe {
        let mut info: libc::siginfo_t = std::mem::zeroed();
        libc::waitid(kind, id, &mut info, flags | libc::WNOHANG | libc::__WALL);
        Report {
            tid: info.si_pid(),
            code: info.si_code,
            status: info.si_status(),
        }
    };
    (report.tid != 0).then_some(report)
}
