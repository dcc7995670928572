//! The monotonic clock, and clocks of CPU time.

use super::Tid;
use std::sync::LazyLock;
use std::time::Duration;

fn read(clock: libc::clockid_t) -> Option<Duration> {
    let mut time = libc::timespec {
        tv_sec: 0,
        tv_nsec: 0,
    };
    // SAFETY: `time` is a valid place to write to.
    let result = unsafe { libc::clock_gettime(clock, &mut time) };
    (result == 0).then(|| Duration::new(time.tv_sec as u64, time.tv_nsec as u32))
}

/// The monotonic clock in nanoseconds, as perf_event stamps its records: without the offset of a
/// time namespace.
pub fn now() -> u64 {
    static OFFSET: LazyLock<i64> = LazyLock::new(|| namespace_offset().unwrap_or(0));

    let shifted = read(libc::CLOCK_MONOTONIC).unwrap_or_default();
    (shifted.as_nanos() as u64).saturating_add_signed(-*OFFSET)
}

fn namespace_offset() -> Option<i64> {
    let offsets = std::fs::read_to_string("/proc/self/timens_offsets").ok()?;
    let mut numbers = offsets
        .strip_prefix("monotonic")?
        .split_whitespace()
        .map(|word| word.parse::<i64>().ok());
    Some(numbers.next()?? * 1_000_000_000 + numbers.next()??)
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

/// All that a child of ours has used, with the children that it has collected. It has exited, and
/// is left a zombie.
pub fn of_exited_child(pid: Tid) -> Option<Duration> {
    let flags = libc::WEXITED | libc::WNOHANG | libc::WNOWAIT;
    // SAFETY: all zeros are valid for both structures, and the kernel writes to nothing else. Only
    // the raw call gives the usage without collecting the child.
    let (found, usage) = unsafe {
        let mut info: libc::siginfo_t = std::mem::zeroed();
        let mut usage: libc::rusage = std::mem::zeroed();
        libc::syscall(
            libc::SYS_waitid,
            libc::P_PID,
            pid,
            &raw mut info,
            flags,
            &raw mut usage,
        );
        (info.si_pid(), usage)
    };

    let duration =
        |time: libc::timeval| Duration::new(time.tv_sec as u64, time.tv_usec as u32 * 1000);
    (found == pid).then(|| duration(usage.ru_utime) + duration(usage.ru_stime))
}
