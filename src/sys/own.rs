//! Facts and settings of our own process.
//!
//! The calls of libc here are to the C library's own state, or to `sched_setattr`, which rustix
//! lacks.

use super::{check, sysconf, timespec};
use rustix::event::{PollFd, PollFlags};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::thread::CpuSet;
use std::io;
use std::num::NonZeroU64;
use std::path::PathBuf;
use std::time::Duration;

/// The effective user id.
pub fn uid() -> u32 {
    rustix::process::geteuid().as_raw()
}

/// The effective group id.
pub fn gid() -> u32 {
    rustix::process::getegid().as_raw()
}

/// The id of the calling thread.
pub fn tid() -> super::Tid {
    rustix::thread::gettid().as_raw_pid()
}

/// An address near the top of our main thread's stack, or 0.
#[cfg(target_arch = "aarch64")]
pub fn main_stack_address() -> u64 {
    // SAFETY: it only reads the auxiliary vector.
    unsafe { libc::getauxval(libc::AT_RANDOM) }
}

/// The CPUs of the machine, whether or not we may use them.
pub fn online_cpus() -> usize {
    sysconf(libc::_SC_NPROCESSORS_ONLN).max(1) as usize
}

/// One more than the highest number that a CPU can have. Some of those may be offline.
pub fn configured_cpus() -> usize {
    sysconf(libc::_SC_NPROCESSORS_CONF).max(1) as usize
}

/// The CPU that the calling thread is on.
pub fn cpu() -> Option<u32> {
    // The `sched_getcpu` of rustix cannot report a failure, as under a seccomp filter.
    // SAFETY: it takes no arguments.
    u32::try_from(unsafe { libc::sched_getcpu() }).ok()
}

/// The CPUs that the calling thread was allowed when this was made.
pub struct OwnCpus(Option<CpuSet>);

impl OwnCpus {
    pub fn read() -> OwnCpus {
        OwnCpus(rustix::thread::sched_getaffinity(None).ok())
    }

    /// Moves the calling thread to any of them but one, and returns whether it could.
    pub fn avoid(&self, cpu: u32) -> bool {
        let Some(mut others) = self.0.filter(|_| (cpu as usize) < CpuSet::MAX_CPU) else {
            return false;
        };
        others.unset(cpu as usize);
        others.count() > 0 && rustix::thread::sched_setaffinity(None, &others).is_ok()
    }
}

/// Where programs keep the user's caches. It is a relative path if there is no home directory.
pub fn cache_directory() -> PathBuf {
    match std::env::var_os("XDG_CACHE_HOME") {
        Some(chosen) if !chosen.is_empty() => chosen.into(),
        _ => std::env::home_dir().unwrap_or_default().join(".cache"),
    }
}

pub fn has_file_size_limit() -> bool {
    getrlimit(Resource::Fsize).current.is_some()
}

/// Raises our limit on open files as far as allowed, and returns it. Call it before starting any
/// thread, since it also grows the table of descriptors.
pub fn raise_file_limit() -> u64 {
    let before = getrlimit(Resource::Nofile);
    let raised = Rlimit {
        current: before.maximum,
        maximum: before.maximum,
    };

    let limit = match setrlimit(Resource::Nofile, raised) {
        Ok(()) => raised.current,
        Err(error) => {
            log::debug!("cannot raise the limit on open files: {error}");
            before.current
        }
    };
    let limit = limit.unwrap_or(u64::MAX);

    grow_descriptor_table(limit);
    limit
}

/// Makes the kernel grow our table of descriptors in one step, by using a high number for a moment.
/// In a process with threads, each doubling of the table stalls for milliseconds.
fn grow_descriptor_table(limit: u64) {
    const RESERVED: u64 = 16_384;

    let highest = limit.clamp(1, RESERVED) as i32 - 1;
    if let Err(error) = rustix::io::fcntl_dupfd_cloexec(rustix::stdio::stderr(), highest) {
        log::debug!("cannot grow the table of descriptors: {error}");
    }
}

/// Asks the scheduler to run the calling thread soon after it wakes, because a stopped thread waits
/// for it.
pub fn prefer_low_latency() {
    const TIMER_SLACK_NS: u64 = 1000;

    if let Err(error) = rustix::thread::set_current_timer_slack(NonZeroU64::new(TIMER_SLACK_NS)) {
        log::debug!("cannot shorten the timer slack: {error}");
    }
    if let Err(error) = shorten_time_slice() {
        log::debug!("cannot shorten the time slice: {error}");
    }
}

/// Since Linux 6.12 a short time slice buys low latency without a larger share of the CPU. Older
/// kernels ignore it.
fn shorten_time_slice() -> io::Result<()> {
    const SHORTEST_SLICE_NS: u64 = 100_000;
    let size = size_of::<libc::sched_attr>();

    // SAFETY: an all-zero `sched_attr` is valid, and both calls are told its size.
    unsafe {
        let mut attributes: libc::sched_attr = std::mem::zeroed();
        check(libc::syscall(
            libc::SYS_sched_getattr,
            0,
            &raw mut attributes,
            size,
            0,
        ))?;

        if attributes.sched_policy == libc::SCHED_OTHER as u32 {
            attributes.sched_runtime = SHORTEST_SLICE_NS;
            check(libc::syscall(
                libc::SYS_sched_setattr,
                0,
                &raw const attributes,
                0,
            ))?;
        }
    }
    Ok(())
}

/// Makes the allocator take address space in large steps. By default a thread's heap grows by a
/// system call for each page.
pub fn grow_heap_in_large_steps() {
    // SAFETY: it takes plain numbers.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::mallopt(libc::M_TOP_PAD, 16 << 20)
    };
}

/// Gives the system the memory that the allocator has free.
pub fn return_free_memory() {
    // SAFETY: it takes a plain number.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::malloc_trim(0)
    };
}

/// Makes a static program look host names up in `/etc/hosts` and DNS alone, which are built in.
///
/// For any other source in `nsswitch.conf`, glibc would load the machine's module and with it the
/// machine's libc. That works only if it is the very release that we were linked with.
pub fn avoid_name_service_modules() {
    #[cfg(target_env = "gnu")]
    {
        unsafe extern "C" {
            fn __nss_configure_lookup(
                database: *const libc::c_char,
                sources: *const libc::c_char,
            ) -> libc::c_int;
        }
        static CONFIGURED: std::sync::Once = std::sync::Once::new();

        // SAFETY: `getauxval` takes a plain number. Both strings are terminated, and other lookups
        // of ours wait here.
        CONFIGURED.call_once(|| unsafe {
            let has_loader = libc::getauxval(libc::AT_BASE) != 0;
            if !has_loader {
                __nss_configure_lookup(c"hosts".as_ptr(), c"files dns".as_ptr());
            }
        });
    }
}

/// How much memory perf_event's rings may lock for us.
pub fn lockable_memory() -> usize {
    /// The usual `kernel.perf_event_mlock_kb`, which counts for each CPU and comes on top of the
    /// limit.
    const ALLOWANCE: usize = 512 << 10;

    if uid() == 0 {
        return usize::MAX;
    }
    let limit = getrlimit(Resource::Memlock).current.unwrap_or(u64::MAX);
    (limit as usize).saturating_add(ALLOWANCE * online_cpus())
}

/// Sleeps until there is something to read on standard input, a signal has been handled, or the
/// time is up.
pub fn await_input(timeout: Duration) {
    let stdin = rustix::stdio::stdin();
    let mut input = [PollFd::new(&stdin, PollFlags::IN)];

    if let Err(error) = rustix::event::poll(&mut input, Some(&timespec(timeout))) {
        log::trace!("the wait for input ended early: {error}");
    }
}
