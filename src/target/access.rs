//! What to tell the user when a process can be read, but some of its threads cannot.

use super::permission;
use super::process::Process;
use crate::sys::Tid;
use crate::{Refusal, text};

/// The warning for a process whose memory we may read, but not its `syscall` files.
pub const UNREADABLE_CALLS: &str = "some stacks are missing: to read another user's sleeping \
    threads without waking them takes CAP_DAC_READ_SEARCH as well as CAP_SYS_PTRACE, \
    which a process that has stopped being dumpable takes too";

/// The warning for a kernel that has no `syscall` files.
pub const NO_POSITIONS: &str = "sleeping threads have no stack, and their waits are unknown: this \
    kernel (gVisor?) has no /proc/PID/task/TID/syscall, and waking them blindly could cut their \
    calls short";

/// Why the kernel refused to let us seize a thread. `None` means that the thread is exiting or the
/// cause has passed.
pub fn why_not_stoppable(process: &Process, tid: Tid) -> Option<Refusal> {
    if process.stat(tid)?.is_exiting() {
        return None;
    }

    let tracing_thread: Tid = process.status(tid)?.number("TracerPid")?;
    if tracing_thread == 0 {
        return permission::why_denied(process.source());
    }

    let tracer = Process::open(tracing_thread)
        .inspect_err(|error| log::trace!("thread {tid}: cannot open its tracer: {error}"))
        .ok()?;
    if tracer.pid() == std::process::id() as Tid {
        return None;
    }
    Some(Refusal::Traced {
        pid: tracer.pid(),
        name: text::printable(&tracer.command()).into_owned(),
    })
}
