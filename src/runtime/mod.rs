//! What a language's runtime knows, and the native stack does not show: an interpreter's frames, and
//! tasks that have no thread.
//!
//! The work on a thread has two halves:
//!
//! 1. At capture time a runtime reads what it needs, or says what must be copied with the stack. The
//!    thread may be stopped then, so this half is short and bounded.
//! 2. Later, when the thread runs again, it explains what was read: it completes the stack or adds
//!    calls to it. This half does not read the thread's state anew, since that has moved on.
//!
//! A runtime's memory is untrusted, and is only ever read. Stepping out of a frame of machine code is
//! not done here, but in [`crate::unwind`], whichever compiler made the code.

pub mod go;
mod lister;
mod memory;
mod python;
mod scripts;
mod tasks;
mod tokio;

pub use lister::TaskLister;
pub use scripts::{Moment, RuntimeOwner, RuntimeWait, ScriptFrames, Scripts};
pub use tasks::{StackKey, Task, TaskStack, TaskState, TaskWait};
