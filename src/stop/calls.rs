//! What a stop does to each system call.
//!
//! To the call, a stop looks like a signal without a handler. Most calls are restarted by the kernel and lose
//! nothing. Some fail with `EINTR`, which we can undo. A transfer returns the count so far, which nobody can undo.

use crate::arch::syscall::{SYS_FUTEX_WAIT, SYS_IO_PGETEVENTS, Syscall};
use crate::target::Process;
use libc::*;
use std::os::unix::fs::FileTypeExt;

/// Results that never reach a program. With `RESTART_UNLESS_HANDLED`, the call runs again unless a handler runs.
const RESTART: i64 = -512;
pub const RESTART_UNLESS_HANDLED: i64 = -514;
const RESTART_WITH_TIME_LEFT: i64 = -516;
const INTERRUPTED: i64 = -(EINTR as i64);

/// Whether the result says that the call was waiting, or about to, when the stop came.
pub fn was_waiting(result: i64) -> bool {
    matches!(result, INTERRUPTED | RESTART | RESTART_UNLESS_HANDLED | RESTART_WITH_TIME_LEFT)
}

/// Whether a thread that is returning from the call with this result has been asleep in it, and was woken.
pub fn has_slept(call: &Syscall, result: i64) -> bool {
    let is_futex_wait =
        call.number == SYS_futex && [FUTEX_WAIT, FUTEX_WAIT_BITSET].contains(&(call.int(1) & FUTEX_CMD_MASK));
    let only_sleeps = is_futex_wait || [SYS_nanosleep, SYS_clock_nanosleep, SYS_restart_syscall].contains(&call.number);
    only_sleeps && (result == 0 || result == -i64::from(ETIMEDOUT))
}

/// Whether the call has failed with `EINTR` having done nothing, so that it can run again. `close` is not among these.
pub fn needs_restart(call: &Syscall, result: i64) -> bool {
    let waits = [SYS_epoll_wait, SYS_epoll_pwait, SYS_epoll_pwait2, SYS_rt_sigtimedwait, SYS_semop, SYS_semtimedop];
    let asynchronous = [SYS_io_getevents, SYS_IO_PGETEVENTS, SYS_io_uring_enter];
    let input = [SYS_read, SYS_readv, SYS_preadv2, SYS_recvfrom, SYS_recvmsg, SYS_recvmmsg, SYS_accept, SYS_accept4];
    let output = [SYS_write, SYS_writev, SYS_pwritev2, SYS_sendto, SYS_sendmsg, SYS_sendmmsg, SYS_connect];
    let calls: [&[i64]; 5] = [&waits, &asynchronous, &input, &output, &[SYS_sendfile, SYS_splice]];
    result == INTERRUPTED && calls.iter().any(|calls| calls.contains(&call.number))
}

/// Whether a sleep in this call comes through a stop with its result and its deadline unchanged, even if we die.
#[expect(non_upper_case_globals, reason = "libc's names for system calls")]
pub fn survives_stop(call: &Syscall, process: &Process) -> bool {
    match call.number {
        SYS_futex | SYS_futex_waitv | SYS_FUTEX_WAIT | SYS_nanosleep | SYS_clock_nanosleep | SYS_restart_syscall => {
            true
        }
        SYS_poll | SYS_ppoll | SYS_select | SYS_pselect6 | SYS_pause | SYS_rt_sigsuspend => true,
        SYS_wait4 | SYS_waitid | SYS_flock => true,
        SYS_read | SYS_readv => file_type(call, process).is_some_and(|kind| kind.is_fifo()),
        _ => false,
    }
}

/// The same, judged by the kernel function that the thread sleeps in, for when its call cannot be read.
pub fn sleep_survives_stop(wchan: &str) -> bool {
    ["futex", "nanosleep", "poll_schedule_timeout", "pipe_read"].iter().any(|name| wchan.contains(name))
}

/// Whether a stop could make the call return with part of its work done, where the caller may count on all of it.
#[expect(non_upper_case_globals, reason = "libc's names for system calls")]
pub fn is_transfer(call: &Syscall) -> bool {
    match call.number {
        SYS_write | SYS_sendto => call.args[2] > PIPE_BUF as u64,
        SYS_writev | SYS_sendmsg => true,
        SYS_recvfrom => call.int(3) & MSG_WAITALL != 0,
        SYS_recvmsg => call.int(2) & MSG_WAITALL != 0,
        _ => false,
    }
}

/// Whether a transfer came back short because of our stop. On a file that does not block, a short count is normal.
pub fn was_cut_short(call: &Syscall, result: i64, process: &Process) -> bool {
    let has_count = [SYS_write, SYS_sendto, SYS_recvfrom].contains(&call.number);
    let blocks = || {
        let info = std::fs::read_to_string(process.path(&format!("fdinfo/{}", call.int(0)))).ok()?;
        let flags = i32::from_str_radix(info.lines().find_map(|line| line.strip_prefix("flags:"))?.trim(), 8).ok()?;
        Some(flags & O_NONBLOCK == 0 && (call.number == SYS_write || call.int(3) & MSG_DONTWAIT == 0))
    };
    has_count && is_transfer(call) && (1..call.args[2] as i64).contains(&result) && blocks() == Some(true)
}

fn file_type(call: &Syscall, process: &Process) -> Option<std::fs::FileType> {
    // Only pipes are asked for their type. `stat` on a file of a hung file system would hang us too.
    let path = process.path(&format!("fd/{}", call.int(0)));
    std::fs::read_link(&path).ok().filter(|target| target.is_relative())?;
    Some(std::fs::metadata(path).ok()?.file_type())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn close_is_never_run_twice() {
        let call = |number| Syscall { number, args: [0; 6] };
        assert!(needs_restart(&call(SYS_epoll_wait), INTERRUPTED));
        assert!(!needs_restart(&call(SYS_epoll_wait), 0));
        assert!(!needs_restart(&call(SYS_close), INTERRUPTED));
    }
}
