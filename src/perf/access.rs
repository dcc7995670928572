//! What perf_event lets us do here.

use super::record::Format;
use crate::model::SECOND;
use crate::sys::perf::{OWN_THREAD, PerfEvent, Ring, Scope};
use crate::sys::{self, Tid};
use std::io;

/// The features of perf_event that we may use, beyond samples of a thread in user space.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Access {
    /// A sample may fall in the kernel. Otherwise the kernel drops such samples.
    pub with_kernel: bool,
    /// An event may watch a whole CPU.
    pub by_cpu: bool,
}

impl Access {
    /// Finds out by opening events on a thread, or with 0 on ourselves. `Err` says why no samples
    /// can be had.
    pub fn find(tid: Tid) -> Result<Access, String> {
        if let Err(error) = try_on_thread(tid, true) {
            log::debug!("perf_event gives no samples in the kernel: {error}");
            try_on_thread(tid, false).map_err(|error| why_refused(&error, false))?;
            return Ok(Access {
                with_kernel: false,
                by_cpu: false,
            });
        }

        let cpu = sys::own::cpu().unwrap_or(0);
        let on_cpu = try_open(Scope::Cpu(cpu), true);
        if let Err(error) = &on_cpu {
            log::debug!("perf_event may not watch whole CPUs: {error}");
        }
        Ok(Access {
            with_kernel: true,
            by_cpu: on_cpu.is_ok(),
        })
    }
}

fn try_on_thread(tid: Tid, with_kernel: bool) -> io::Result<()> {
    match try_open(Scope::Thread(tid), with_kernel) {
        // The thread may be exiting. What holds for our own thread then holds for its siblings.
        Err(error) if sys::is_gone(&error) => try_open(Scope::Thread(OWN_THREAD), with_kernel),
        result => result,
    }
}

/// Opens an event like those that we sample with, and closes it unused.
fn try_open(scope: Scope, with_kernel: bool) -> io::Result<()> {
    let mut attributes = Format::STACKS.clock(SECOND, with_kernel);
    attributes.set_disabled(1);
    attributes.set_context_switch(1);
    PerfEvent::open(attributes, scope).map(drop)
}

/// Why an event could not be opened. `needs_kernel` says that it is of no use unless it
/// counts in the kernel too.
pub fn why_refused(error: &io::Error, needs_kernel: bool) -> String {
    let level =
        sys::kernel::setting("perf_event_paranoid").and_then(|text| text.parse::<i32>().ok());

    match (error.raw_os_error(), level) {
        // Debian and Ubuntu add levels at which CAP_PERFMON is not enough. Other kernels treat them
        // as 2.
        (Some(libc::EACCES), Some(level @ 3..)) if !needs_kernel || is_all_forbidden() => {
            format!("kernel.perf_event_paranoid is {level}, so it takes CAP_SYS_ADMIN")
        }
        (Some(libc::EACCES), Some(level @ 2..)) if needs_kernel => {
            let capability = needed_capability();
            format!("kernel.perf_event_paranoid is {level}, so it takes {capability}")
        }
        (Some(libc::EACCES | libc::EPERM), _) => {
            "perf_event_open is forbidden here, as by a container's seccomp filter".into()
        }
        (Some(libc::ENOSYS), _) => "this kernel has no perf_event".into(),
        // This is how gVisor answers.
        (Some(libc::ENODEV), None) => "this kernel has no perf_event".into(),
        _ if sys::is_out_of_descriptors(error) => {
            "there are too few descriptors (ulimit -n)".into()
        }
        _ => sys::reason(error),
    }
}

/// Whether even the least of events is refused: one on ourselves, in user space.
fn is_all_forbidden() -> bool {
    let mut attributes = Format::STACKS.clock(SECOND, false);
    attributes.set_disabled(1);
    PerfEvent::open(attributes, Scope::Thread(OWN_THREAD)).is_err()
}

/// The capability that lifts the limits of `perf_event_paranoid` 2. `CAP_PERFMON` came with Linux
/// 5.8.
fn needed_capability() -> &'static str {
    const CAP_PERFMON: u32 = 38;
    let last = sys::kernel::setting("cap_last_cap").and_then(|text| text.parse::<u32>().ok());
    if last.is_some_and(|last| last < CAP_PERFMON) {
        "CAP_SYS_ADMIN"
    } else {
        "CAP_PERFMON"
    }
}

/// Maps the ring of an event. If the limit on locked memory forbids that, the error says so and is
/// of the kind `OutOfMemory`.
pub(super) fn map_ring(event: PerfEvent, size: usize) -> io::Result<Ring> {
    Ring::map(event, size).map_err(|error| match error.raw_os_error() {
        Some(libc::EPERM | libc::ENOMEM) => io::Error::new(
            io::ErrorKind::OutOfMemory,
            "there is too little locked memory (ulimit -l)",
        ),
        _ => error,
    })
}
