//! Counters for the attached threads, and stacks sampled on events, from perf_event and `/proc`. No
//! thread stops for it.
//!
//! Events are opened for each thread once it is seen to run, so that thousands of sleeping threads
//! cost nothing.

mod counter;
pub mod event;
mod names;
mod process;
mod samples;
mod tally;
mod watcher;

pub use counter::{Count, Counter};
pub use event::Event;
pub use samples::Sample;
pub use watcher::watch;

use crate::module::Catalog;
use crate::sys::Tid;
use crate::target::Process;
use event::Granted;
use std::sync::Arc;

/// What [`watch`] is to do, and with what.
pub struct Setup {
    /// The events on which stacks are sampled.
    pub sampled: Vec<Granted>,
    /// How many descriptors it may use.
    pub files: usize,
    pub catalog: Arc<Catalog>,
}

/// What the sampling loop tells [`watch`].
pub enum Hint {
    /// A process to watch, and whether it was there before us. If so, its counts start from now
    /// and not from its birth.
    Process(Arc<Process>, bool),
    /// A thread has run. The ids are those of its process and its own.
    Active(Tid, Tid),
    End,
}

/// What [`watch`] has found.
pub enum CounterReport {
    /// What a thread has used since its last report. Without a thread, it is what the process has
    /// used in threads that were never read.
    Counts {
        pid: Tid,
        tid: Option<Tid>,
        counts: Vec<Count>,
    },
    /// `event` is a position in [`Setup::sampled`].
    Sample {
        pid: Tid,
        event: usize,
        sample: Sample,
    },
    /// The kernel has had no room for so many samples.
    Lost {
        event: usize,
        samples: u64,
    },
    /// Why a counter cannot be had.
    Missing {
        counter: Counter,
        why: String,
    },
    Note(String),
}
