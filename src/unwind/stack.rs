//! What a walk yields.

use crate::module::{Placed, Svma};

/// One frame on the machine's stack. Inlined calls are added later, with the names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Frame {
    pub address: u64,
    /// `address` is where a call returns to, not an instruction that was interrupted.
    pub is_return_address: bool,
    /// `None` for generated code.
    pub placed: Option<Placed>,
    pub sp: u64,
    /// The frame-pointer register, if its value here is known.
    pub fp: Option<u64>,
    /// No unwind data led to this frame.
    pub guessed: bool,
    /// This is the trampoline between a signal handler and the code that it interrupted.
    pub is_signal: bool,
}

impl Frame {
    /// An address inside the instruction that the frame is executing.
    ///
    /// A return address may already belong to the next line, or after a `noreturn` call to the next function.
    pub fn instruction(&self) -> u64 {
        self.address.wrapping_sub(self.is_return_address.into())
    }

    pub fn svma(&self) -> Option<Svma> {
        Some(self.placed?.svma(self.instruction()))
    }
}

/// Why a stack has no further frames.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum End {
    /// The thread's, or the coroutine's, first function was reached.
    Root,
    DepthLimit,
    NoUnwindData,
    /// The return address found is not in any code.
    BadReturnAddress(u64),
    /// The memory at this address was not to be had.
    Unreadable(u64),
    /// The stack goes on at a place that was not copied.
    CopyLimit,
    /// The stack goes on at a place that the core file lacks.
    NotInCore,
    NoProgress,
    /// The next step needs a register that only a stop can tell.
    NeedsRegister,
    /// The code at the next address was unloaded or replaced as the stack was read.
    CodeChanged,
    /// The thread was running, and stops were forbidden.
    NoStop,
    /// The thread was running in a large read or write, which a stop would cut short.
    InTransfer,
    /// The thread did not stop within the time allowed.
    StopTimedOut,
    Traced,
    NotPermitted,
    /// The thread runs 32-bit code.
    Unsupported,
    /// The kernel runs this thread, and it has no user-space stack.
    KernelWorker,
}

impl End {
    /// The name in JSON.
    pub fn code(self) -> &'static str {
        self.names().0
    }

    pub fn explanation(self) -> &'static str {
        self.names().1
    }

    fn names(self) -> (&'static str, &'static str) {
        match self {
            End::Root => ("root", "the thread's first function"),
            End::DepthLimit => ("depth-limit", "the depth limit was reached"),
            End::NoUnwindData => ("no-unwind-data", "this code has no unwind data"),
            End::BadReturnAddress(_) => {
                ("bad-return-address", "the return address is not in any code (corrupt stack?)")
            }
            End::Unreadable(_) => ("unreadable-stack", "the stack memory cannot be read (corrupt stack?)"),
            End::CopyLimit => ("copy-limit", "the rest of the stack was not copied"),
            End::NotInCore => ("not-in-core", "the rest of the stack is not in the core file"),
            End::NoProgress => ("no-progress", "the next frame is not above this one (corrupt stack?)"),
            End::NeedsRegister => ("needs-stop", "going on needs a register that only a stop can tell"),
            End::CodeChanged => ("code-changed", "the code was unloaded while the stack was read"),
            End::NoStop => ("not-stopped", "running, and --no-stop forbids stopping it"),
            End::InTransfer => ("in-transfer", "running in a large read or write, which a stop would cut short"),
            End::StopTimedOut => ("stop-timed-out", "the thread did not stop in time"),
            End::Traced => ("traced", "running, and another tracer keeps us from stopping it"),
            End::NotPermitted => ("not-permitted", "we have no permission to read it"),
            End::Unsupported => ("unsupported", "32-bit code is not supported"),
            End::KernelWorker => ("kernel-worker", "a kernel worker, without a user-space stack"),
        }
    }
}

/// Innermost frame first.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Stack {
    pub frames: Vec<Frame>,
    pub end: End,
}

impl Stack {
    /// For a thread whose registers could not be had.
    pub fn missing(why: End) -> Stack {
        Stack { frames: Vec::new(), end: why }
    }

    pub fn addresses(&self) -> impl Iterator<Item = u64> {
        self.frames.iter().map(|frame| frame.address)
    }

    /// The modules that the frames are in, each once.
    pub fn modules(&self) -> Vec<Placed> {
        let runs = self.frames.chunk_by(|a, b| a.placed == b.placed);
        let mut modules: Vec<Placed> = runs.filter_map(|run| run[0].placed).collect();
        modules.sort_unstable_by_key(|placed| (placed.bias, placed.module.id));
        modules.dedup();
        modules
    }
}
