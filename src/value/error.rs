//! Why a value cannot be shown.

use std::fmt;

/// Why there is no value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Missing {
    /// The compiler kept it nowhere.
    OptimizedOut,
    /// It is somewhere that we cannot read, or has not been stored yet.
    Unavailable,
}

impl fmt::Display for Missing {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Missing::OptimizedOut => "<optimized out>",
            Missing::Unavailable => "<unavailable>",
        })
    }
}

/// Why an expression of `--print` has no value.
#[derive(Debug, thiserror::Error)]
pub enum Failure {
    /// The expression does not fit the program.
    #[error("{0}")]
    Meaningless(String),
    /// The expression leads nowhere at this moment, as through a null pointer.
    #[error("{0}")]
    Unreadable(String),
}

impl From<Missing> for Failure {
    fn from(why: Missing) -> Failure {
        Failure::Unreadable(format!("a value on the way is {why}"))
    }
}
