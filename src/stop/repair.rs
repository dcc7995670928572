//! Judging what a stop has done to the thread's system call: repairing it if we can, and recording
//! a cut if we cannot.
//!
//! This runs while the thread is held, because afterwards the thread may reuse its `iovec`, close
//! the descriptor or move the file's position. A descriptor is looked at only when a count is
//! short.

use super::calls::{self, INTERRUPTED, RESTART_ALWAYS, RESTART_UNLESS_HANDLED};
use super::cuts;
use super::leaving::Restart;
use super::request::Request;
use super::table::{self, Effect, Row};
use crate::arch::syscall::Syscall;
use crate::sys::{self, Tid};
use std::io;

#[derive(Debug, PartialEq, Eq)]
enum Verdict {
    Unharmed,
    /// The call runs again if it is given this result.
    Restart(i64),
    /// The stop has cut the call, or may have.
    Cut,
}

/// Deals with the call that a thread, which we have just stopped, is leaving with `result`.
pub fn repair_or_record(tid: Tid, call: &Syscall, result: i64) -> Option<Restart> {
    match judge(tid, call, result) {
        Verdict::Unharmed => {}
        Verdict::Restart(code) => match Restart::arrange(tid, call, code) {
            Ok(restart) => return Some(restart),
            Err(error) => record_failed_repair(tid, call, &error),
        },
        // The signal that suspended the thread has cut this call, and we came later.
        Verdict::Cut if sys::ptrace::is_group_stop(tid) => {}
        Verdict::Cut => {
            if call.number == libc::SYS_recvmmsg && result > 0 {
                clear_socket_error(tid, call);
            }
            cuts::add(tid, call);
        }
    }
    None
}

/// A call that could not be repaired returns to the program as the stop left it, so it is cut.
fn record_failed_repair(tid: Tid, call: &Syscall, error: &io::Error) {
    let number = call.number;
    log::debug!("cannot repair system call {number} of thread {tid}: {error}");

    // A thread that we hold is "gone" to ptrace only if it has been killed, and then it never sees
    // the result.
    if !sys::is_gone(error) {
        cuts::add(tid, call);
    }
}

fn judge(tid: Tid, call: &Syscall, result: i64) -> Verdict {
    // If a real signal is pending too and has a handler, the kernel turns this result back into
    // `EINTR`.
    if calls::needs_restart(call, result) {
        return Verdict::Restart(RESTART_UNLESS_HANDLED);
    }
    if result == INTERRUPTED {
        return Verdict::Cut;
    }
    let Ok(count) = u64::try_from(result) else {
        return Verdict::Unharmed;
    };

    let request = Request::new(tid, call);
    let can_end_early =
        |row: &&Row| matches!(row.effect, Effect::Shortens { .. } | Effect::LosesWork);
    let row = table::candidates(call)
        .filter(can_end_early)
        .find(|row| request.is_short(count) && request.fits(row));

    match row.map(|row| row.effect) {
        // This call would not have failed for a real signal, so a handler must not make it fail
        // now.
        Some(Effect::LosesWork) => Verdict::Restart(RESTART_ALWAYS),
        Some(_) if !request.has_other_reason_for(count) => Verdict::Cut,
        _ => Verdict::Unharmed,
    }
}

/// A `recvmmsg` that is cut leaves the kernel's own `ERESTARTSYS` as the socket's error, so that
/// the next call would fail with errno 512.
fn clear_socket_error(tid: Tid, call: &Syscall) {
    let socket = Request::new(tid, call).descriptor.copy();
    if let Err(error) = socket.and_then(|socket| sys::descriptor::clear_error(&socket)) {
        log::debug!("cannot clear the error on the socket of thread {tid}: {error}");
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::fs::File;
    use std::io::{Seek, SeekFrom};
    use std::os::fd::AsRawFd;
    use std::os::unix::net::UnixStream;

    fn verdict(
        number: i64,
        file: &impl AsRawFd,
        [second, third, fourth]: [u64; 3],
        result: i64,
    ) -> Verdict {
        let call = Syscall {
            number,
            args: [file.as_raw_fd() as u64, second, third, fourth, 0, 0],
        };
        judge(std::process::id() as Tid, &call, result)
    }

    #[test]
    fn a_short_count_is_a_cut_only_where_the_whole_is_expected() {
        let (socket, _peer) = UnixStream::pair().unwrap();
        assert_eq!(
            verdict(libc::SYS_write, &socket, [0, 100, 0], 100),
            Verdict::Unharmed
        );
        assert_eq!(
            verdict(libc::SYS_write, &socket, [0, 100, 0], 50),
            Verdict::Cut
        );
        assert_eq!(
            verdict(libc::SYS_read, &socket, [0, 100, 0], 50),
            Verdict::Unharmed
        );
        assert_eq!(
            verdict(
                libc::SYS_recvfrom,
                &socket,
                [0, 100, libc::MSG_WAITALL as u64],
                50
            ),
            Verdict::Cut
        );
        assert_eq!(
            verdict(
                libc::SYS_sendto,
                &socket,
                [0, 100, libc::MSG_DONTWAIT as u64],
                50
            ),
            Verdict::Unharmed
        );

        socket.set_nonblocking(true).unwrap();
        assert_eq!(
            verdict(libc::SYS_write, &socket, [0, 100, 0], 50),
            Verdict::Unharmed
        );
    }

    #[test]
    fn a_copy_that_reaches_the_end_of_its_source_is_whole() {
        let (socket, _peer) = UnixStream::pair().unwrap();
        let mut source = File::open("/proc/self/exe").unwrap();
        let arguments = [source.as_raw_fd() as u64, 0, u64::MAX];
        assert_eq!(
            verdict(libc::SYS_sendfile, &socket, arguments, 50),
            Verdict::Cut
        );

        source.seek(SeekFrom::End(0)).unwrap();
        assert_eq!(
            verdict(libc::SYS_sendfile, &socket, arguments, 50),
            Verdict::Unharmed
        );
    }

    #[test]
    fn a_failed_repair_is_a_cut_unless_the_thread_was_killed() {
        let tid = rustix::thread::gettid().as_raw_pid();
        let call = Syscall {
            number: libc::SYS_epoll_pwait,
            args: [0; 6],
        };

        record_failed_repair(tid, &call, &io::Error::from_raw_os_error(libc::ESRCH));
        assert!(!cuts::was_cut(tid));

        record_failed_repair(tid, &call, &io::Error::from_raw_os_error(libc::EIO));
        assert!(cuts::was_cut(tid));
    }

    #[test]
    fn an_unknown_call_that_fails_with_eintr_is_a_cut() {
        let file = File::open("/dev/null").unwrap();
        assert_eq!(
            verdict(libc::SYS_close, &file, [0; 3], INTERRUPTED),
            Verdict::Cut
        );
        assert_eq!(
            verdict(libc::SYS_fsync, &file, [0; 3], INTERRUPTED),
            Verdict::Cut
        );
        assert_eq!(
            verdict(libc::SYS_fsync, &file, [0; 3], -i64::from(libc::EIO)),
            Verdict::Unharmed
        );
    }
}
