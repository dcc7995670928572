//! Facts and settings of our own process.

pub fn uid() -> u32 {
    // SAFETY: no arguments, and it cannot fail.
    unsafe { libc::geteuid() }
}

pub fn gid() -> u32 {
    // SAFETY: no arguments, and it cannot fail.
    unsafe { libc::getegid() }
}

/// The CPUs of the machine, whether or not we may use them.
pub fn online_cpus() -> usize {
    // SAFETY: it takes a plain number.
    unsafe { libc::sysconf(libc::_SC_NPROCESSORS_ONLN) }.max(1) as usize
}

/// One more than the highest number that a CPU can have. Some of those may be offline.
pub fn configured_cpus() -> usize {
    // SAFETY: it takes a plain number.
    unsafe { libc::sysconf(libc::_SC_NPROCESSORS_CONF) }.max(1) as usize
}

/// The CPU that the calling thread is on.
pub fn cpu() -> Option<u32> {
    // SAFETY: it takes no arguments.
    u32::try_from(unsafe { libc::sched_getcpu() }).ok()
}

/// Raises our limit on open files as far as allowed, and returns it. Call it before starting any
/// thread.
///
/// It also grows the table of descriptors. In a process with threads, each doubling stalls for
/// milliseconds.
pub fn raise_file_limit() -> u64 {
    const RESERVED: u64 = 16_384;
    let mut limit = libc::rlimit {
        rlim_cur: 0,
        rlim_max: 0,
    };
    // SAFETY: both limit calls get a pointer to a valid `rlimit`, and only the new descriptor is
    // closed.
    unsafe {
        libc::getrlimit(libc::RLIMIT_NOFILE, &mut limit);
        let raised = libc::rlimit {
            rlim_cur: limit.rlim_max,
            ..limit
        };
        let limit = if libc::setrlimit(libc::RLIMIT_NOFILE, &raised) == 0 {
            raised.rlim_cur
        } else {
            limit.rlim_cur
        };
        libc::close(libc::fcntl(
            libc::STDERR_FILENO,
            libc::F_DUPFD_CLOEXEC,
            limit.min(RESERVED) as i32 - 1,
        ));
        limit
    }
}

/// Asks the scheduler to run the calling thread soon after it wakes, because a stopped thread waits
/// for it.
///
/// Since Linux 6.12 a short time slice buys low latency without a larger share of the CPU. Older
/// kernels ignore it.
pub fn prefer_low_latency() {
    const SHORTEST_SLICE_NS: u64 = 100_000;
    let size = size_of::<libc::sched_attr>();
    // SAFETY: an all-zero `sched_attr` is valid, and both calls are told its size.
    unsafe {
        libc::prctl(libc::PR_SET_TIMERSLACK, 1000_u64);
        let mut attributes: libc::sched_attr = std::mem::zeroed();
        let known = libc::syscall(libc::SYS_sched_getattr, 0, &raw mut attributes, size, 0) == 0;
        if known && attributes.sched_policy == libc::SCHED_OTHER as u32 {
            attributes.sched_runtime = SHORTEST_SLICE_NS;
            libc::syscall(libc::SYS_sched_setattr, 0, &raw const attributes, 0);
        }
    }
}

/// Has the allocator take address space in large steps. By default a thread's heap grows by a
/// system call for each page.
pub fn grow_heap_in_large_steps() {
    // SAFETY: it takes plain numbers.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::mallopt(libc::M_TOP_PAD, 16 << 20)
    };
}

/// In a static program, has host names looked up in `/etc/hosts` and DNS alone, which are built in.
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
    let mut limit = libc::rlimit {
        rlim_cur: 0,
        rlim_max: 0,
    };
    // SAFETY: it gets a pointer to a valid `rlimit`.
    unsafe { libc::getrlimit(libc::RLIMIT_MEMLOCK, &mut limit) };
    if uid() == 0 {
        usize::MAX
    } else {
        (limit.rlim_cur as usize).saturating_add(ALLOWANCE * online_cpus())
    }
}

/// Sleeps until there is something to read on standard input, a signal has been handled, or the
/// time is up.
pub fn await_input(timeout: std::time::Duration) {
    let mut input = libc::pollfd {
        fd: libc::STDIN_FILENO,
        events: libc::POLLIN,
        revents: 0,
    };
    // SAFETY: it is given one entry, which outlives the call.
    unsafe { libc::poll(&mut input, 1, timeout.as_millis() as i32) };
}
