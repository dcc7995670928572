//! Waits in system calls other than `futex`. The call and its arguments alone explain them.

use super::file::FileLocks;
use super::socket::Sockets;
use super::{Holder, Kind, Wait};
use crate::arch::syscall::{self, Syscall};
use crate::capture::evidence::{Evidence, READS, WRITES};
use crate::sys::Tid;
use crate::target::Process;
use crate::text;
use libc::*;
use std::path::Path;

/// Which argument of `poll` and of `select` is `nfds`. Without descriptors, they only sleep.
const POLL_NFDS: usize = 1;
const SELECT_NFDS: usize = 0;

/// Explains the calls of one process.
#[derive(Default)]
pub struct CallExplainer {
    sockets: Sockets,
    pub file_locks: FileLocks,
}

impl CallExplainer {
    /// Fills in what the call tells of an unexplained `wait`.
    #[expect(non_upper_case_globals, reason = "libc's names for system calls")]
    pub fn explain(
        &mut self,
        process: &Process,
        call: &Syscall,
        evidence: &Evidence,
        wait: &mut Wait,
    ) {
        if let Some((fd, target)) = &evidence.file {
            wait.fd = Some(*fd);
            wait.object.name = Some(self.describe_file(process, target));
        }
        if let Some(kind) = plain_kind(call) {
            wait.object.kind = kind;
            return;
        }

        let is_uninterruptible = evidence.state == 'D';
        match call.number {
            SYS_semop | SYS_semtimedop => {
                wait.object.kind = Kind::Semaphore;
                wait.object.name = Some(format!("set {} (System V)", call.int(0)));
            }
            SYS_wait4 | SYS_waitid => {
                wait.object.kind = Kind::Child;
                if let Some(child) = awaited_child(call)
                    && !process.in_pid_namespace()
                {
                    wait.holder = Holder::Process(child);
                }
            }
            _ if is_uninterruptible && is_vfork(process, call) => {
                wait.object.kind = Kind::Child;
                wait.object.name = Some("vfork".into());
            }
            _ if takes_file_lock(call) => {
                wait.object.kind = Kind::FileLock;
                wait.holder = self.file_locks.holder(process, call.int(0));
                wait.timed = false;
            }
            number => {
                wait.object.name = Some(describe_call(number, wait.object.name.as_deref()));
                if is_uninterruptible {
                    wait.object.kind = Kind::Disk;
                }
            }
        }
    }

    /// `target` is where a descriptor's link in `/proc` leads. A socket is shown by its addresses.
    fn describe_file(&mut self, process: &Process, target: &Path) -> String {
        let target = text::from_path(target);
        let socket = socket_inode(&target).and_then(|inode| self.sockets.describe(process, inode));
        socket.unwrap_or(target)
    }
}

/// The kind of a wait that has no holder, and no other name than that of its file.
#[expect(non_upper_case_globals, reason = "libc's names for system calls")]
fn plain_kind(call: &Syscall) -> Option<Kind> {
    let kind = match call.number {
        number if READS.contains(&number) => Kind::Read,
        number if WRITES.contains(&number) => Kind::Write,
        _ if call.is_pause() => Kind::Signal,
        SYS_nanosleep | SYS_clock_nanosleep => Kind::Sleep,
        syscall::legacy::POLL | SYS_ppoll if call.int(POLL_NFDS) == 0 => Kind::Sleep,
        syscall::legacy::SELECT | SYS_pselect6 if call.int(SELECT_NFDS) == 0 => Kind::Sleep,
        syscall::legacy::POLL | SYS_ppoll | syscall::legacy::SELECT | SYS_pselect6 => Kind::Poll,
        syscall::legacy::EPOLL_WAIT | SYS_epoll_pwait | SYS_epoll_pwait2 => Kind::Epoll,
        SYS_accept | SYS_accept4 => Kind::Accept,
        SYS_connect => Kind::Connect,
        SYS_rt_sigsuspend | SYS_rt_sigtimedwait => Kind::Signal,
        SYS_futex_waitv | syscall::SYS_FUTEX_WAIT => Kind::Futex,
        _ => return None,
    };
    Some(kind)
}

/// The child that `wait4(pid, ..)` or `waitid(P_PID, pid, ..)` waits for. `None` if any of several
/// will do.
fn awaited_child(call: &Syscall) -> Option<Tid> {
    let pid = if call.number == SYS_wait4 {
        call.int(0)
    } else if call.int(0) == P_PID as i32 {
        call.int(1)
    } else {
        return None;
    };
    (pid > 0).then_some(pid)
}

#[expect(non_upper_case_globals, reason = "libc's names for system calls")]
fn is_vfork(process: &Process, call: &Syscall) -> bool {
    let flags = match call.number {
        syscall::legacy::VFORK => return true,
        SYS_clone => call.args[0],
        // The flags are the first field of `struct clone_args`.
        SYS_clone3 => process
            .read_array(call.args[0])
            .map_or(0, u64::from_le_bytes),
        _ => return false,
    };
    flags & CLONE_VFORK as u64 != 0
}

fn takes_file_lock(call: &Syscall) -> bool {
    let is_locking_command = [F_SETLKW, F_OFD_SETLKW].contains(&call.int(1));
    call.number == SYS_flock || (call.number == SYS_fcntl && is_locking_command)
}

/// "fsync on /var/log/app.log", or "system call 999".
fn describe_call(number: i64, file: Option<&str>) -> String {
    let call = match syscall::name(number) {
        Some(name) => name.to_owned(),
        None => format!("system call {number}"),
    };
    match file {
        Some(file) => format!("{call} on {file}"),
        None => call,
    }
}

/// The number in "socket:[1234]".
fn socket_inode(target: &str) -> Option<u64> {
    let number = target.strip_prefix("socket:[")?.strip_suffix(']')?;
    number.parse().ok()
}
