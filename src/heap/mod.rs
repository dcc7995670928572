//! Tracking a live process's allocations and locks. docs/injection.md says what that does to the process.
//!
//! An *agent* is copied into the target, where it hooks the allocator and writes records, with the
//! raw stack, to a ring in shared memory. Here they are unwound and entered in a ledger of live
//! blocks.
//!
//! | Step | Modules |
//! |---|---|
//! | What both sides agree on | `hookable`, `protocol`, `check_tables` |
//! | Deciding what to hook | `plan`, `exports`, `built_in`, `unhooked`, `stray_plan`, `table` |
//! | Putting the hooks in and taking them out | `hooks`, `at_rest`, `birth`, `image`, `region`, `sharing`, `syscalls` |
//! | Reading the records | `tracker`, `channel`, `words`, `sites`, `stack_trie`, `precedents` |
//! | Keeping count, and finding faults | `accounting`, `ledger`, `misuse`, `leaks`, `strays`, `locks` |

mod accounting;
mod at_rest;
mod birth;
mod built_in;
mod by_address;
mod channel;
pub mod check_tables;
mod exports;
pub mod hookable;
mod hooks;
mod image;
mod leaks;
mod ledger;
mod locks;
mod misuse;
mod packed;
mod plan;
mod precedents;
pub mod protocol;
mod region;
mod sharing;
mod sites;
mod stack_trie;
mod stray_plan;
mod strays;
mod syscalls;
mod table;
mod tracker;
mod unhooked;
mod words;

pub use birth::hook_newborn;
pub use hooks::Hooks;
pub use locks::{LockEdge, LockName, LockReport};
pub use tracker::track;

use crate::model::heap::Amounts;
use crate::model::misuse::{Misuse, StrayChecks};
use crate::sys::Tid;
use crate::target::Process;
use crate::target::maps::Mapping;
use crate::{Error, inject, text};

pub const DEFAULT_INTERVAL: u64 = 512 << 10;

#[derive(Clone, Copy, Debug)]
pub struct Options {
    /// The allocator is hooked. Without that, only `locks` and `force` count.
    pub heap: bool,
    /// The mean number of bytes between samples. With 1, every allocation is tracked.
    pub interval: u64,
    /// Scan for leaks at the end.
    pub leaks: bool,
    /// Check for double frees, mismatched frees and stray writes.
    pub check: bool,
    /// Fill freed blocks with this byte, and new ones with its complement.
    pub perturb: Option<u8>,
    /// Check the order of locks, and count and time their holds.
    pub locks: bool,
    /// Go ahead under a seccomp filter that cannot be read, and at the price of a timeout that
    /// starts over, of a descriptor that is taken for a moment, or of scarce address space.
    pub force: bool,
}

impl Options {
    fn is_exact(&self) -> bool {
        self.heap && self.interval == 1
    }

    /// The size of the memory that is shared with the process.
    fn shared_size(&self) -> usize {
        let size = if self.check || self.perturb.is_some() {
            check_tables::STRAYS_END
        } else if self.locks {
            check_tables::LOCKS_END
        } else {
            protocol::SHARED_SIZE
        };
        size.next_multiple_of(crate::sys::page_size() as usize)
    }
}

/// Who called the allocator, and from where.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Site {
    /// 0 for a thread that was gone before we could look it up.
    pub tid: Tid,
    /// Stacks are numbered in the order of their [`HeapReport::Stack`]s.
    pub stack: u32,
}

/// What the tracker tells the rest of the program.
pub enum HeapReport {
    /// Tracking has begun. Stacks are numbered anew, and no block is live.
    Started(Options, StrayChecks),
    /// The stack with the next number.
    Stack(packed::PackedStack),
    /// What has happened since the last such report, up to this many microseconds into the run.
    Changes(u64, Vec<(Site, Amounts)>),
    Leaks(Vec<leaks::LostBlocks>),
    Misuse(Misuse<Site>),
    Locks(LockReport),
    /// So many more calls have gone unseen.
    Dropped {
        allocations: u64,
        frees: u64,
    },
    Note(String),
    Stopped,
}

fn refusal(pid: Tid, options: Options, why: inject::Error) -> Error {
    let job = match (options.heap, options.locks) {
        (true, true) => "track the heap and check the locks",
        (true, false) => "track the heap",
        (false, _) => "check the locks",
    };
    let advice = match why {
        inject::Error::ThreadLost(_) => "",
        _ if !options.heap => "; without injection, rtop still shows contention and deadlocks",
        _ => {
            "; without injection, `rstack --memory` shows what the memory is, and `-e page-faults` where it is first touched"
        }
    };
    Error::Other(format!(
        "cannot {job} of process {pid}: {}{advice}",
        text::printable(&why.to_string())
    ))
}

/// For a caller that can go on without the mappings. The log says what they were wanted for.
fn mappings_or_none(process: &Process, purpose: &str) -> Vec<Mapping> {
    process.mappings().unwrap_or_else(|error| {
        let pid = process.pid();
        log::debug!("cannot read the mappings of process {pid} to {purpose}: {error}");
        Vec::new()
    })
}
