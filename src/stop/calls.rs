//! What the [table](super::table) says of a call that a thread sleeps in, or that it was leaving
//! when we stopped it.

use super::request::Request;
use super::table::{self, Effect, Row, Timeout};
use crate::arch::syscall::Syscall;
use crate::sys::Tid;
use libc::*;

// The kernel's `ERESTART` results, which never reach a program.
/// `ERESTARTSYS`: the call runs again, unless a handler without `SA_RESTART` runs.
const RESTART: i64 = -512;
/// `ERESTARTNOINTR`: the call runs again, after any handler. A wait for a priority-inheriting mutex
/// ends with this.
pub(super) const RESTART_ALWAYS: i64 = -513;
/// `ERESTARTNOHAND`: the call runs again, unless a handler runs.
pub(super) const RESTART_UNLESS_HANDLED: i64 = -514;
/// `ERESTART_RESTARTBLOCK`: the call goes on as `restart_syscall`, unless a handler runs.
pub const RESTART_WITH_TIME_LEFT: i64 = -516;

pub(super) const INTERRUPTED: i64 = -(EINTR as i64);

/// What a stop would do to a thread that sleeps in a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sleep {
    /// Its result and its deadline would stay the same, even if we died.
    Survives,
    /// The same, provided that we live to restart the call.
    Repairable,
    /// The call would run again, but its timeout would start from the beginning.
    TimeoutStartsOver,
    /// The call would be cut.
    Vulnerable,
    /// The table does not have the call, or the call would lose its work.
    Unknown,
}

/// What a stop would do to the thread, which sleeps in this call.
pub fn sleep(tid: Tid, call: &Syscall) -> Sleep {
    let request = Request::new(tid, call);
    match request.row().map(|row| row.effect) {
        Some(Effect::Restarts(timeout) | Effect::Fails(timeout))
            if request.has_timeout(timeout) =>
        {
            Sleep::TimeoutStartsOver
        }
        Some(Effect::Restarts(_)) => Sleep::Survives,
        Some(Effect::Fails(_)) => Sleep::Repairable,
        Some(Effect::Shortens { .. } | Effect::Breaks) => Sleep::Vulnerable,
        Some(Effect::LosesWork) | None => Sleep::Unknown,
    }
}

/// Why [`sleep`] had to assume the worst of the call's socket or terminal, if it had to.
pub fn why_timeout_is_unknown(tid: Tid, call: &Syscall) -> Option<std::io::Error> {
    let request = Request::new(tid, call);
    let depends_on_settings = |row: &Row| {
        matches!(
            row.effect,
            Effect::Restarts(Timeout::Terminal) | Effect::Fails(Timeout::Socket(_))
        )
    };

    if !table::candidates(call).any(|row| depends_on_settings(row) && request.fits(row)) {
        return None;
    }
    request.descriptor.why_timeouts_are_unknown()
}

/// Whether [`sleep`] would say `Survives`. It spares the look at a socket's options.
pub(super) fn survives_stop(tid: Tid, call: &Syscall) -> bool {
    let request = Request::new(tid, call);
    match request.row().map(|row| row.effect) {
        Some(Effect::Restarts(timeout)) => !request.has_timeout(timeout),
        _ => false,
    }
}

/// Whether a sleep survives a stop, judged by the kernel function that the thread sleeps in. It
/// serves when the thread's call cannot be read.
pub fn sleep_survives_stop(wchan: &str) -> bool {
    ["futex", "nanosleep", "poll_schedule_timeout", "pipe_read"]
        .iter()
        .any(|name| wchan.contains(name))
}

/// Whether the kernel is going to run the call again.
pub fn will_restart(result: i64) -> bool {
    matches!(
        result,
        RESTART | RESTART_ALWAYS | RESTART_UNLESS_HANDLED | RESTART_WITH_TIME_LEFT
    )
}

/// Whether the result says that the call was waiting, or about to, when the stop came.
pub fn was_waiting(result: i64) -> bool {
    result == INTERRUPTED || will_restart(result)
}

/// Whether a thread that is returning from the call with this result has been asleep in it, and was
/// woken.
pub fn has_slept(call: &Syscall, result: i64) -> bool {
    let is_futex_wait = call.number == SYS_futex
        && [FUTEX_WAIT, FUTEX_WAIT_BITSET].contains(&(call.int(1) & FUTEX_CMD_MASK));
    let only_sleeps = is_futex_wait
        || [SYS_nanosleep, SYS_clock_nanosleep, SYS_restart_syscall].contains(&call.number);

    only_sleeps && (result == 0 || result == -i64::from(ETIMEDOUT))
}

/// Whether the call has failed with `EINTR` and can run again. `close` never can: its descriptor is
/// gone.
///
/// The descriptor does not matter here, since a read or a write that has moved anything returns a
/// count instead.
pub fn needs_restart(call: &Syscall, result: i64) -> bool {
    let is_repeatable = |effect| {
        matches!(
            effect,
            Effect::Fails(_) | Effect::LosesWork | Effect::Shortens { .. }
        )
    };
    result == INTERRUPTED && table::candidates(call).any(|row| is_repeatable(row.effect))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn call(number: i64, second: u64, third: u64) -> Syscall {
        Syscall {
            number,
            args: [0, second, third, 0, 0, 0],
        }
    }

    #[test]
    fn close_is_never_run_twice() {
        assert!(needs_restart(&call(SYS_epoll_pwait, 0, 0), INTERRUPTED));
        assert!(!needs_restart(&call(SYS_epoll_pwait, 0, 0), 0));
        assert!(!needs_restart(&call(SYS_close, 0, 0), INTERRUPTED));
    }

    #[test]
    fn only_known_ioctls_are_run_twice() {
        assert!(needs_restart(&call(SYS_ioctl, TCSBRK, 1), INTERRUPTED));
        assert!(!needs_restart(&call(SYS_ioctl, TCSBRK, 0), INTERRUPTED));
        assert!(!needs_restart(&call(SYS_ioctl, FIONREAD, 1), INTERRUPTED));
    }
}
