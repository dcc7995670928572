//! Why a job could not be done. Each message is one line that names the cause, and the remedy where
//! there is one.

mod refusal;

pub use refusal::Refusal;

use crate::sys::{self, Tid};
use std::io;

/// An error that ends a dump or a session.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("no such process: {0}")]
    NoSuchPid(String),
    #[error("no such process: none is named \"{0}\"")]
    NoSuchName(String),
    #[error("\"{name}\" matches {count} processes; give one pid: {matches}")]
    Ambiguous {
        name: String,
        count: usize,
        matches: String,
    },
    #[error("cannot inspect process {pid}: {refusal}")]
    Refused { pid: Tid, refusal: Refusal },
    #[error("process {0} exited before it could be read")]
    Exited(Tid),
    #[error("no thread of process {0} matches --tid or --thread")]
    NoThreadMatches(Tid),
    #[error(
        "gave up on process {pid} after {seconds} s: the kernel does not answer reads of its \
         memory or files (a hung file system, or a memory lock that is never released)"
    )]
    Unresponsive { pid: Tid, seconds: u64 },
    #[error(
        "cannot tell whether process {0} has a deadlock: the waits of its sleeping threads cannot \
         be read"
    )]
    Unchecked(Tid),
    #[error("ran out of file descriptors; raise the limit with ulimit -n")]
    OutOfDescriptors,
    #[error("cannot read the core file {path}: {why}")]
    BadCore { path: String, why: String },
    #[error("cannot print {expression}: {why}")]
    Unprintable { expression: String, why: String },
    #[error("{0}")]
    Other(String),
    #[error("{what}: {}", sys::reason(.source))]
    Io { what: String, source: io::Error },
}

impl Error {
    /// For `map_err`: says what we were doing when an I/O error came up.
    pub fn io(what: impl Into<String>) -> impl FnOnce(io::Error) -> Error {
        move |source| Error::Io {
            what: what.into(),
            source,
        }
    }
}

pub type Result<T, E = Error> = std::result::Result<T, E>;
