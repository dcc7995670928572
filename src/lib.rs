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

/// Locks a mutex. A panic on another thread has been reported there, and need not be repeated here.
pub fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex
        .lock()
        .unwrap_or_else(std::sync::PoisonError::into_inner)
}
