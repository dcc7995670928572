//! Counters for the attached threads, and stacks sampled on events, from perf_event and `/proc`. No
//! thread stops for it.
//!
//! Events are opened for each thread once it is seen to run, so that thousands of sleeping threads
//! cost nothing.

pub mod event;
mod samples;
mod tally;
mod watcher;

pub use event::Event;
pub use samples::Sample;
pub use tally::{COUNTERS, Count, SOFTWARE};
pub use watcher::{Hint, Report, Setup, watch};
