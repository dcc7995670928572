//! What perf_event lets us do here.

use super::record::Format;
use crate::model::SECOND;
use crate::sys::perf::{PerfEvent, Scope};
use crate::sys::{self, Tid};
use std::io;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Access {
    /// A sample may fall in the kernel. Otherwise the kernel drops such samples.
    pub with_kernel: bool,
    /// An event may watch a whole CPU.
    pub by_cpu: bool,
}

impl Access {
    /// Tries it on a thread, or with 0 on ourselves. `Err` says why no samples can be had.
    pub fn find(tid: Tid) -> Result<Access, String> {
        let open = |with_kernel, scope| {
            let mut attributes = Format::STACKS.clock(SECOND, with_kernel);
            attributes.set_disabled(1);
            attributes.set_context_switch(1);
            PerfEvent::open(attributes, scope).map(drop)
        };

        // The thread may be exiting, and what holds for our own then holds for its siblings.
        let on_thread = |with_kernel| match open(with_kernel, Scope::Thread(tid)) {
            Err(error) if sys::is_gone(&error) => open(with_kernel, Scope::Thread(0)),
            result => result,
        };
        let with_kernel = on_thread(true).is_ok();
        if !with_kernel {
            on_thread(false).map_err(|error| why_refused(&error, false))?;
        }

        let by_cpu = with_kernel && open(true, Scope::Cpu(sys::own::cpu().unwrap_or(0))).is_ok();
        Ok(Access {
            with_kernel,
            by_cpu,
        })
    }
}

/// Why an event could not be opened. `needs_kernel` says that it is of no use without the kernel's
/// share.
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
            format!(
                "kernel.perf_event_paranoid is {level}, so it takes {}",
                capability()
            )
        }
        (Some(libc::EACCES | libc::EPERM), _) => {
            "perf_event_open is forbidden here, as by a container's seccomp filter".into()
        }
        (Some(libc::ENOSYS), _) => "this kernel has no perf_event".into(),
        // gVisor.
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
    PerfEvent::open(attributes, Scope::Thread(0)).is_err()
}

/// The capability that lifts the limits of `perf_event_paranoid` 2. `CAP_PERFMON` came with Linux
/// 5.8.
fn capability() -> &'static str {
    const CAP_PERFMON: u32 = 38;
    let last = sys::kernel::setting("cap_last_cap").and_then(|text| text.parse::<u32>().ok());
    if last.is_some_and(|last| last < CAP_PERFMON) {
        "CAP_SYS_ADMIN"
    } else {
        "CAP_PERFMON"
    }
}

/// As [`why_refused`], for an error in mapping a ring.
pub(super) fn explain_ring(error: io::Error) -> io::Error {
    match error.raw_os_error() {
        Some(libc::EPERM | libc::ENOMEM) => io::Error::new(
            io::ErrorKind::OutOfMemory,
            "there is too little locked memory (ulimit -l)",
        ),
        _ => error,
    }
}
