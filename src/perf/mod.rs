//! Stacks and scheduling from perf_event. The kernel copies a running thread's registers and stack
//! in an interrupt, so the thread is not stopped and none of its system calls notices.
//!
//! A [`Feed`] tells all that happens to a set of threads. A [`Probe`] takes one sample of one
//! thread. [`traps`] tell of each thread that passes a place. A [`WideFeed`] samples many processes.
//! [`Access`] says which of their features the kernel allows us.

mod access;
pub mod cgroup;
mod feed;
mod probe;
pub mod record;
mod rings;
mod switch_limit;
mod switch_sampler;
mod tracepoint;
pub mod traps;
mod wakings;
mod wide;

pub use access::{Access, why_refused};
pub use feed::{Feed, FeedOptions, JITTER, SAMPLES_FOR_A_PERIOD};
pub use probe::{Probe, Probed};
pub use record::{Change, Context, RawSample, Record};
pub use tracepoint::{Hit, Tracepoint};
pub use wakings::Wakings;
pub use wide::WideFeed;
