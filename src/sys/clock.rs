//! The monotonic clock, and clocks of CPU time.
//!
//! The clocks are read through libc. rustix cannot name the clock of another process, and before
//! Linux 6.4 it finds the vDSO only if it may read `/proc/self/auxv`.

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

#[cfg(target_arch = "x86_64")]
fn stamp() -> u64 {
    // SAFETY: every x86-64 has the counter, and the clock reads it too.
    unsafe { std::arch::x86_64::_rdtsc() }
}

#[cfg(target_arch = "aarch64")]
fn stamp() -> u64 {
    let count;
    // SAFETY: Linux lets every program read the virtual counter, and the clock reads it too.
    unsafe { std::arch::asm!("isb", "mrs {}, cntvct_el0", out(reg) count, options(nostack)) };
    count
}

/// [`now`] and the processor's time stamp counter, at one moment.
pub fn now_and_time_stamp() -> (u64, u64) {
    // We may lose the CPU between two readings, so the closest of several counts.
    let readings = [(); 5].map(|()| (stamp(), now(), stamp()));
    let closest = readings
        .into_iter()
        .min_by_key(|it| it.2.wrapping_sub(it.0));
    closest.map_or((0, 0), |(before, time, after)| {
        (time, before.midpoint(after))
    })
}

/// By how many nanoseconds our time namespace shifts the monotonic clock. `None` if the kernel has
/// no time namespaces.
fn namespace_offset() -> Option<i64> {
    let offsets = std::fs::read_to_string("/proc/self/timens_offsets").ok()?;
    let mut words = offsets.strip_prefix("monotonic")?.split_whitespace();

    let seconds: i64 = words.next()?.parse().ok()?;
    let nanoseconds: i64 = words.next()?.parse().ok()?;
    Some(seconds * 1_000_000_000 + nanoseconds)
}

/// The CPU time that the calling thread has used.
pub fn own_thread() -> Duration {
    read(libc::CLOCK_THREAD_CPUTIME_ID).unwrap_or_default()
}

/// The CPU time of all threads of a process, those that have exited included.
pub fn of_process(pid: Tid) -> Option<Duration> {
    // This is the kernel's `make_process_cpuclock`. `clock_getcpuclockid` gives the same id, at the
    // cost of a further system call.
    const CPUCLOCK_SCHED: libc::clockid_t = 2;
    read(!pid << 3 | CPUCLOCK_SCHED)
}

/// The CPU time of a child of ours that has exited, with that of the children that it has waited
/// for. The child is left a zombie.
pub fn of_exited_child(pid: Tid) -> Option<Duration> {
    let flags = libc::WEXITED | libc::WNOHANG | libc::WNOWAIT;

    // Only the raw call gives the usage without collecting the child.
    // SAFETY: all zeros are valid for both structures, and the kernel writes to nothing else.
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

/// The time of day at a moment of [`now`]'s clock, in milliseconds since 1970.
pub fn unix_ms_at(moment: u64) -> u64 {
    let ago = Duration::from_nanos(now().saturating_sub(moment));
    let since_epoch = std::time::UNIX_EPOCH.elapsed().unwrap_or_default();
    since_epoch.saturating_sub(ago).as_millis() as u64
}
