//! Running our code in a thread of the target, such that the thread finds its way back even if we
//! are killed.
//!
//! The thread is *borrowed*: it leaves its own work, runs our code, and goes on where it left off.
//! The way back is the one that a signal handler takes. We write the thread's whole state to its
//! stack as a signal frame, and whatever it is made to run returns into `rt_sigreturn`, which
//! restores that state. So the thread never depends on us to be restored. To keep the time that is
//! left of a sleep, our code may restore the same frame by hand: see [`BorrowedThread::call`].
//!
//! # The steps
//!
//! [`borrow()`] takes steps 2 to 7, on a tracer thread. If a thread fails a check in steps 4 to 6,
//! it is let go unchanged and the search goes on, for up to 5 s.
//!
//! 1. The caller lists its [`Requirements`]: the system calls that the thread will make, the code
//!    that it must not be in, and the two [`Gadgets`] of libc that serve until our code is mapped.
//! 2. [`check_process`] refuses a process that no choice of a thread would make safe, such as one
//!    with a shadow stack. It stops nothing.
//! 3. We watch the threads through `/proc` until one is in a [`moment`] in which a stop does no
//!    harm, and stop that one ([`stopping`]).
//! 4. We check where it has stopped (`location`). It must have no signal to take, and must be
//!    neither in the dynamic loader nor in a restartable sequence.
//! 5. We read its [`seccomp`] filters and run our system calls through them (`bpf`), since a
//!    forbidden call could kill the process.
//! 6. We find a part of its stack that is proved to be unused (`free_stack`), and write the signal
//!    frame there. It is now a [`BorrowedThread`].
//! 7. The caller's closure uses the thread. [`BorrowedThread::syscall`] makes it run one system
//!    call and stop again, which is how [`map_code`] maps our code. The closure ends with
//!    [`BorrowedThread::call`], which points the thread at a function of ours. If the closure fails
//!    instead, the thread gets its own registers back. Either way, we then detach.
//! 8. The thread runs our function untraced, with all signals blocked, and restores itself from the
//!    frame.
//! 9. The caller waits for the function's result, and uses [`check_alive`] meanwhile. Then
//!    [`await_return`] confirms that the thread is back at its own work.
//!
//! # If we are killed
//!
//! The kernel lets the thread go with the registers that it has. Until the frame is written, those
//! are its own. From then on, every set of registers that we give it has the stack pointer at the
//! frame, and a call of `rt_sigreturn` as its return address. So the thread finishes the
//! one system call or function that it was given, returns there, and is restored.
//!
//! `docs/injection.md` has the rest of the story, and the risks that remain.

pub mod birth;
mod borrow;
mod bpf;
mod code;
mod free_stack;
mod gadgets;
pub mod held;
mod location;
pub mod moment;
mod processor;
pub mod seccomp;
pub mod stopping;
mod thread;
mod thread_return;

pub use borrow::{borrow, check_process};
pub use code::{map_code, map_code_calls};
pub use gadgets::Gadgets;
pub use thread::{BorrowedThread, Requirements};
pub use thread_return::{await_return, check_alive};

use crate::sys;
use std::io;

/// Why our code has not run. Each message goes on from a mention of the process, which it calls
/// "it".
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// We did not go ahead, and the process is as it was.
    #[error("{0}")]
    Refused(String),
    /// The process has ended or called `exec`, and nothing suggests that we are the cause.
    #[error("it has exited, or replaced its program")]
    Gone,
    /// A borrowed thread did not come back, or could not be seen to.
    #[error("{0}")]
    ThreadLost(String),
    #[error("{}", sys::reason(.0))]
    Io(#[from] io::Error),
}

impl From<String> for Error {
    fn from(why: String) -> Error {
        Error::Refused(why)
    }
}

impl From<&str> for Error {
    fn from(why: &str) -> Error {
        Error::Refused(why.to_owned())
    }
}
