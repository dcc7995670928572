//! Clocks of CPU time.

use super::Tid;
use std::time::Duration;

fn read(clock: libc::clockid_t) -> Option<Duration> {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `time` is a valid place to write to.
    let result = unsafe { libc::clock_gettime(clock, &mut time) };
    (result == 0).then(|| Duration::new(time.tv_sec as u64, time.tv_nsec as u32))
}

/// What the calling thread has used.
pub fn own_thread() -> Duration {
    read(libc::CLOCK_THREAD_CPUTIME_ID).unwrap_or_default()
}

/// What the scheduler has booked for all threads of a process, those that have exited included.
pub fn of_process(pid: Tid) -> Option<Duration> {
    /// The kernel's encoding, which `clock_getcpuclockid` would cost a further system call to give.
    const SCHEDULER_TIME: libc::clockid_t = 2;
    read(!pid << 3 | SCHEDULER_TIME)
}
