//! Stopping threads with ptrace, and the one policy on when that is safe. Captures and injection
//! both go through it.

mod backoff;
pub mod calls;
pub mod cuts;
mod descriptor;
mod history;
mod repair;
mod request;
mod stopped;
pub mod table;
mod tracer;
mod traffic;

pub use backoff::{Advice, Backoff};
pub use stopped::{Stopped, Stops};
pub use tracer::{Watchdog, trace};
