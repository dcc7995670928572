//! Stopping threads with ptrace, and the one policy on when that is safe. Captures and injection both go through it.

pub mod calls;
mod caution;
pub mod cuts;
mod descriptor;
mod history;
mod repair;
mod request;
mod stopped;
pub mod table;
mod tracer;
mod traffic;

pub use caution::{Advice, Caution};
pub use stopped::{Stopped, Stops};
pub use tracer::{Lifeline, trace};
