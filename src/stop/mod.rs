//! Stopping threads with ptrace, and the one policy on when that is safe. Captures and injection
//! both go through it.
//!
//! To a system call, a stop looks like a signal. Most calls run again unnoticed, some fail with
//! `EINTR` unless we *repair* them, and some end early for good: they are *cut*.
//!
//! - [`trace`] starts the tracer thread, on which [`Stops`] asks threads to stop. A [`Stopped`]
//!   thread goes on when it is dropped.
//! - [`table`] says what a stop does to each call, and [`calls`] applies it to a given one.
//! - Before a stop, [`Backoff`] keeps us away from a running thread that is likely to be harmed.
//! - At a stop, `repair` mends the thread's call, or adds it to the [`cuts`] that are reported.
//! - [`crash`] stays the tracer of a whole process, to stop it at a fatal signal.

mod backoff;
pub mod calls;
pub mod crash;
pub mod cuts;
mod descriptor;
mod history;
pub mod leaving;
mod repair;
mod request;
mod stopped;
mod stops;
pub mod table;
mod tracer;
mod traffic;

pub use backoff::{Advice, Backoff};
pub use stopped::Stopped;
pub use stops::Stops;
pub use tracer::{Watchdog, trace};
