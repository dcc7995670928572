//! Running our code in a thread of the target, such that the thread finds its way back even if we
//! are killed.
//!
//! A thread is stopped at a harmless [moment], and its whole state is saved as a signal frame in a
//! part of its stack that is proved to be unused. Whatever it is then made to run returns into
//! `rt_sigreturn`.

mod borrow;
mod bpf;
mod code;
mod comeback;
mod free_stack;
mod gadgets;
pub mod moment;
pub mod seccomp;
pub mod stopping;
mod thread;

pub use borrow::{borrow, check_process};
pub use code::{map_code, map_code_calls};
pub use comeback::{await_comeback, check_alive};
pub use gadgets::Gadgets;
pub use thread::{BorrowedThread, Requirements};

use crate::sys;
use std::io;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The process is as it was. The text is about "it".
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
