//! The code that `rstack` and `rtop` share. It is internal: it offers no stable interface, and any
//! release may change it.
#![doc(hidden)]

pub mod analysis;
pub mod arch;
mod budget;
pub mod capture;
pub mod cli;
pub mod counters;
pub mod dump;
pub mod elf;
mod error;
pub mod export;
pub mod flight;
pub mod heap;
mod http;
pub mod inject;
pub mod inspect;
pub mod logging;
mod manual;
pub mod memory;
pub mod model;
pub mod module;
pub mod perf;
pub mod profile;
pub mod push;
pub mod recording;
pub mod runtime;
pub mod session;
pub mod stdout;
pub mod stop;
pub mod symbol;
pub mod sys;
pub mod target;
pub mod text;
pub mod trace;
pub mod unwind;
pub mod value;

pub use error::{Error, Refusal, Result};

use std::thread::JoinHandle;

/// Locks a mutex. A panic on another thread has been reported there, and need not be repeated here.
pub fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex
        .lock()
        .unwrap_or_else(std::sync::PoisonError::into_inner)
}

/// Starts a thread of this name.
fn spawn<T: Send + 'static>(
    name: &str,
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<JoinHandle<T>> {
    std::thread::Builder::new()
        .name(name.into())
        .spawn(work)
        .map_err(Error::io("cannot start a thread"))
}

/// Waits for a thread, and passes on its panic.
fn join<T>(thread: JoinHandle<T>) -> T {
    thread
        .join()
        .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

/// Keeps only the preferred candidates, if there are any.
fn prefer<T>(candidates: &mut Vec<T>, is_preferred: impl Fn(&T) -> bool) {
    if candidates.iter().any(&is_preferred) {
        candidates.retain(is_preferred);
    }
}
