//! Tracking a live process's allocations. docs/injection.md says what that does to the process.
//!
//! An agent is copied into the target, where it hooks the allocator and writes records, with the
//! raw stack, to a ring in shared memory. Here they are unwound and entered in a ledger of live
//! blocks.

mod birth;
mod by_address;
mod channel;
mod exports;
mod functions;
mod hooks;
mod leaks;
mod ledger;
mod misuse;
pub mod protocol;
mod region;
mod sharing;
mod sites;
mod syscalls;
mod table;
mod tracker;

pub use birth::start;
pub use hooks::Hooks;
pub use tracker::track;

use crate::model::heap::{Amounts, Misuse};
use crate::sys::Tid;
use crate::unwind::Stack;
use crate::{Error, inject, text};

pub const DEFAULT_INTERVAL: u64 = 512 << 10;

#[derive(Clone, Copy, Debug)]
pub struct Options {
    /// The mean number of bytes between samples. With 1, every allocation is tracked.
    pub interval: u64,
    pub leaks: bool,
    pub check: bool,
    /// Go ahead under a seccomp filter that cannot be read, and at the price of a timeout that
    /// starts over, of a descriptor that is taken for a moment, or of scarce address space.
    pub force: bool,
}

impl Options {
    fn is_exact(&self) -> bool {
        self.interval == 1
    }
}

/// A thread, or 0 for any that was gone before we knew it, and a stack by the order in which it was
/// reported.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Site {
    pub tid: Tid,
    pub stack: u32,
}

pub enum Report {
    /// Stacks are numbered anew, and no block is live.
    Started(Options),
    Stack(Stack),
    /// What has happened since the last such report, up to this many microseconds into the run.
    Changes(u64, Vec<(Site, Amounts)>),
    Leaks(Vec<leaks::Found>),
    Misuse(Misuse<Site>),
    Dropped {
        allocations: u64,
        frees: u64,
    },
    Note(String),
    Stopped,
}

fn refusal(pid: Tid, why: inject::Error) -> Error {
    let advice = match why {
        inject::Error::ThreadLost(_) => "",
        _ => "; `-e page-faults` shows where memory is first touched, without injection",
    };
    Error::Other(format!(
        "cannot track the heap of process {pid}: {}{advice}",
        text::printable(&why.to_string())
    ))
}
