//! A live process as `/proc` shows it: threads, mappings, memory and namespaces. Nothing here stops a thread.

mod access;
mod find;
pub mod maps;
mod process;
pub mod thread;

pub use access::{Refusal, UNREADABLE_CALLS, why_not_stoppable};
pub use find::find_process;
pub use process::{Process, Status};
