//! When a thread can be stopped, and its system call restarted, without its noticing.

use crate::arch::syscall::Syscall;
use crate::stop::calls;
use crate::sys::{self, Tid};
use crate::target::Process;
use crate::target::thread::{Position, Schedule};
use libc::*;
use rustc_hash::{FxHashMap, FxHashSet};
use std::time::{Duration, Instant};

/// A timeout that began at most this long ago may start over.
const FRESH: Duration = Duration::from_millis(3);

/// The best first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Moment {
    /// In a futex wait, which no signal is meant to end.
    Parked,
    /// In another call that loses nothing, or one that it has only just entered.
    Asleep,
    Running,
    /// In a call whose timeout would start over.
    Timed,
    /// Stopped by job control.
    Suspended,
    /// In a transfer, or in a sleep that nothing interrupts.
    Engaged,
    Gone,
}

/// Remembers enough of each thread to notice that it has just woken.
#[derive(Default)]
pub struct Watch {
    seen: FxHashMap<Tid, (Option<Schedule>, Instant)>,
    /// The last time at which each had not yet run anew.
    woke_after: FxHashMap<Tid, Instant>,
    transferring: FxHashSet<Tid>,
}

pub fn schedule(process: &Process, tid: Tid) -> Option<Schedule> {
    Schedule::parse(&process.read_thread_file(tid, "schedstat").ok()?)
}

impl Watch {
    pub fn look(&mut self, process: &Process, tid: Tid) -> Moment {
        let Some(stat) = process.stat(tid).filter(|stat| !stat.is_exiting() && !stat.is_kernel_worker()) else {
            return Moment::Gone;
        };
        let (now, schedule) = (Instant::now(), schedule(process, tid));
        let before = self.seen.insert(tid, (schedule, now));
        self.woke_after.extend(before.filter(|&(earlier, _)| earlier != schedule).map(|(_, at)| (tid, at)));
        let has_woken = self.woke_after.get(&tid).is_some_and(|&at| now - at < FRESH);
        let position = process.read_thread_file(tid, "syscall").ok().and_then(|text| Position::parse(&text));
        match (stat.state, position) {
            ('T', _) => Moment::Suspended,
            ('S', Some(Position::Blocked { call: Some(call), .. })) => match of_call(&call, process) {
                Moment::Timed if has_woken => Moment::Asleep,
                Moment::Engaged if calls::is_transfer(&call) => {
                    self.transferring.insert(tid);
                    Moment::Engaged
                }
                moment => moment,
            },
            // One look may catch a writer between two sleeps, so a thread is stopped only at the second.
            ('R', _) if before.is_some() && !self.transferring.contains(&tid) => Moment::Running,
            ('S', None) => {
                let wchan = process.read_thread_file(tid, "wchan").unwrap_or_default();
                if calls::sleep_survives_stop(&String::from_utf8_lossy(&wchan)) {
                    Moment::Asleep
                } else {
                    Moment::Engaged
                }
            }
            _ => Moment::Engaged,
        }
    }
}

#[expect(non_upper_case_globals, reason = "libc's names for system calls")]
fn of_call(call: &Syscall, process: &Process) -> Moment {
    let is_timed = match call.number {
        SYS_futex => return Moment::Parked,
        _ if calls::survives_stop(call, process) => false,
        _ if calls::is_transfer(call) => return Moment::Engaged,
        SYS_epoll_wait | SYS_epoll_pwait => call.int(3) >= 0,
        SYS_epoll_pwait2 | SYS_semtimedop => call.args[3] != 0,
        SYS_rt_sigtimedwait => call.args[2] != 0,
        SYS_semop | SYS_msgrcv => false,
        SYS_read | SYS_readv | SYS_recvfrom | SYS_recvmsg | SYS_accept | SYS_accept4 => {
            let target = std::fs::read_link(process.path(&format!("fd/{}", call.int(0)))).unwrap_or_default();
            target.as_os_str().as_encoded_bytes().starts_with(b"socket:")
                && sys::descriptor::copy(process.pid(), call.int(0))
                    .map_or(true, |socket| sys::descriptor::has_receive_timeout(&socket))
        }
        _ => return Moment::Engaged,
    };
    if is_timed { Moment::Timed } else { Moment::Asleep }
}
