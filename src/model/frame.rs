//! What kind of code a frame is in, and why a stack ends.

use std::collections::BTreeSet;
use std::sync::Mutex;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum FrameKind {
    /// Machine code of the process.
    Native,
    /// A function of the kernel. `/proc` tells its name and no address, and a perf sample tells
    /// only its address.
    Kernel { name: Option<&'static str> },
}

impl FrameKind {
    /// The frame of a named function of the kernel. Each name is leaked once, which is bounded
    /// because the kernel has only so many functions.
    pub fn kernel_function(name: &str) -> FrameKind {
        static NAMES: Mutex<BTreeSet<&'static str>> = Mutex::new(BTreeSet::new());

        let mut names = crate::lock(&NAMES);
        let kept = match names.get(name) {
            Some(&known) => known,
            None => name.to_owned().leak(),
        };
        names.insert(kept);
        FrameKind::Kernel { name: Some(kept) }
    }
}

/// Why a stack has no further frames.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum End {
    /// The thread's, or the coroutine's, first function was reached.
    Root,
    /// The stack has more frames than were asked for.
    DepthLimit,
    /// Nothing tells how to find the caller of the last frame.
    NoUnwindData,
    /// The return address found is not in any code.
    BadReturnAddress(u64),
    /// The memory at this address could not be read.
    Unreadable(u64),
    /// The stack goes on at a place that was not copied.
    CopyLimit,
    /// The stack goes on at a place that the core file lacks.
    NotInCore,
    /// The next frame does not lie above this one, so the walk could go round for ever.
    NoProgress,
    /// The next step needs a register that only a stop can tell.
    NeedsRegister,
    /// The code at the next address was unloaded or replaced as the stack was read.
    CodeChanged,
    /// An interpreter's frames, or a task's, kept changing as they were read, or are damaged.
    Torn,
    /// The task was running, so its stack is that of its thread.
    TaskRuns,
    /// The thread was running, and stops were forbidden.
    NoStop,
    /// The thread was running, and shows signs of calls that a stop would cut short.
    InTransfer,
    /// The thread did not stop within the time allowed.
    StopTimedOut,
    /// The thread waited for a CPU for as long as we waited for its sample.
    NotScheduled,
    /// The thread was running in the kernel, where we may take no sample.
    InKernel,
    /// The time was measured, and no sample fell in it.
    NotSampled,
    /// The thread was new, and had not been given a CPU yet.
    NotStarted,
    /// The thread woke before its stack was copied.
    Moved,
    /// The process had exited before its code could be looked at.
    Exited,
    /// The thread was running, and another tracer kept us from stopping it.
    Traced,
    /// We have no permission to read the thread.
    NotPermitted,
    /// The thread sleeps, and this kernel's `/proc` does not say where.
    NotInProc,
    /// The thread runs 32-bit code.
    Unsupported,
    /// The kernel runs this thread, and it has no user-space stack.
    KernelWorker,
}

impl End {
    /// The name in JSON and in recordings.
    pub fn code(self) -> &'static str {
        self.code_and_explanation().0
    }

    /// The reason in words.
    pub fn explanation(self) -> &'static str {
        self.code_and_explanation().1
    }

    fn code_and_explanation(self) -> (&'static str, &'static str) {
        match self {
            End::Root => ("root", "the thread's first function"),
            End::DepthLimit => ("depth-limit", "the depth limit was reached"),
            End::NoUnwindData => ("no-unwind-data", "this code has no unwind data"),
            End::BadReturnAddress(_) => (
                "bad-return-address",
                "the return address is not in any code (corrupt stack?)",
            ),
            End::Unreadable(_) => (
                "unreadable-stack",
                "the stack memory cannot be read (corrupt stack?)",
            ),
            End::CopyLimit => ("copy-limit", "the rest of the stack was not copied"),
            End::NotInCore => (
                "not-in-core",
                "the rest of the stack is not in the core file",
            ),
            End::NoProgress => (
                "no-progress",
                "the next frame is not above this one (corrupt stack?)",
            ),
            End::NeedsRegister => (
                "needs-stop",
                "going on needs a register that only a stop can tell",
            ),
            End::CodeChanged => (
                "code-changed",
                "the code was unloaded while the stack was read",
            ),
            End::Torn => (
                "torn",
                "the runtime's frames kept changing as they were read, or are damaged",
            ),
            End::TaskRuns => (
                "task-runs",
                "the task is running, so its thread has its inner calls",
            ),
            End::NoStop => ("not-stopped", "running, and --no-stop forbids stopping it"),
            End::InTransfer => (
                "in-transfer",
                "running, and it makes calls that a stop would cut short",
            ),
            End::StopTimedOut => ("stop-timed-out", "the thread did not stop in time"),
            End::NotScheduled => (
                "not-scheduled",
                "waiting for a CPU, and it was given none in time",
            ),
            End::InKernel => (
                "in-kernel",
                "running in the kernel, where no sample could be taken",
            ),
            End::NotSampled => ("not-sampled", "no sample fell in this time"),
            End::NotStarted => (
                "not-started",
                "the thread was new, and waited for its first CPU",
            ),
            End::Moved => ("moved", "the thread woke before its stack was copied"),
            End::Exited => (
                "exited",
                "the process had exited before its code could be read",
            ),
            End::Traced => (
                "traced",
                "running, and another tracer keeps us from stopping it",
            ),
            End::NotPermitted => ("not-permitted", "we have no permission to read it"),
            End::NotInProc => (
                "not-in-proc",
                "asleep, and this kernel's /proc does not say where",
            ),
            End::Unsupported => ("unsupported", "32-bit code is not supported"),
            End::KernelWorker => (
                "kernel-worker",
                "a kernel worker, without a user-space stack",
            ),
        }
    }
}
