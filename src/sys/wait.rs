//! The one place that asks what happened to a seized thread.

use super::Tid;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// The thread is stopped. `signal` is one that it was about to receive and must get back, or 0.
    Stopped { signal: i32 },
    /// The thread has exited, and stays a zombie until [`reap`].
    Exited,
}

/// What has happened to a seized thread, if anything. Never blocks.
///
/// The event is left in place (`WNOWAIT`). Consuming a stop makes the kernel forget the signal behind it, which the
/// target would then lose if we were killed before handing it back.
pub fn peek(tid: Tid) -> Option<Event> {
    wait(Some(tid), libc::WSTOPPED | libc::WEXITED | libc::WNOWAIT).map(|(_, event)| event)
}

/// As [`peek`], for any stopped thread among those that the calling thread has seized.
pub fn peek_any_stop() -> Option<(Tid, Event)> {
    wait(None, libc::WSTOPPED | libc::WNOWAIT | libc::__WNOTHREAD)
}

/// Clears away a seized thread if it has exited. Any of our threads may do this for the tracer.
pub fn reap(tid: Tid) {
    if peek(tid) == Some(Event::Exited) {
        wait(Some(tid), libc::WEXITED);
    }
}

fn wait(tid: Option<Tid>, flags: i32) -> Option<(Tid, Event)> {
    let (kind, id) = tid.map_or((libc::P_ALL, 0), |tid| (libc::P_PID, tid as libc::id_t));
    // SAFETY: all zeros is a valid `siginfo_t`. The kernel fills in its pid and status, or leaves them zero.
    let (code, tid, status) = unsafe {
        let mut info: libc::siginfo_t = std::mem::zeroed();
        libc::waitid(kind, id, &mut info, flags | libc::WNOHANG | libc::__WALL);
        (info.si_code, info.si_pid(), info.si_status())
    };
    let event = match code {
        // Our own interrupt and a job-control stop carry a ptrace event above the low byte, and deliver nothing.
        libc::CLD_TRAPPED | libc::CLD_STOPPED => Event::Stopped { signal: if status >> 8 == 0 { status } else { 0 } },
        _ => Event::Exited,
    };
    (tid != 0).then_some((tid, event))
}
