//! How a process has ended.

use serde::{Deserialize, Serialize};
use std::fmt;

/// The names of signals 1 to 31, without their `SIG`.
const SIGNALS: [&str; 31] = [
    "HUP", "INT", "QUIT", "ILL", "TRAP", "ABRT", "BUS", "FPE", "KILL", "USR1", "SEGV", "USR2",
    "PIPE", "ALRM", "TERM", "STKFLT", "CHLD", "CONT", "STOP", "TSTP", "TTIN", "TTOU", "URG",
    "XCPU", "XFSZ", "VTALRM", "PROF", "WINCH", "IO", "PWR", "SYS",
];

/// "SIGSEGV", or "signal 40" for one without a name.
pub fn signal_name(number: i32) -> String {
    match (1..).zip(SIGNALS).find(|&(known, _)| known == number) {
        Some((_, name)) => format!("SIG{name}"),
        None => format!("signal {number}"),
    }
}

/// The end of a process, with its status as wait(2) gives it if that could be learnt.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Ending(pub Option<i32>);

impl Ending {
    /// The status that the process gave to `exit`.
    pub fn code(self) -> Option<i32> {
        let status = self.0.filter(|&status| libc::WIFEXITED(status))?;
        Some(libc::WEXITSTATUS(status))
    }

    /// The signal that killed it.
    pub fn signal(self) -> Option<i32> {
        let status = self.0.filter(|&status| !libc::WIFEXITED(status))?;
        Some(libc::WTERMSIG(status))
    }
}

impl fmt::Display for Ending {
    /// The words that follow "process 4311".
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match (self.code(), self.signal()) {
            (Some(code), _) => write!(f, "has exited with status {code}"),
            (_, Some(signal)) => write!(f, "has exited, killed by {}", signal_name(signal)),
            _ => write!(f, "has exited, and only its parent could tell how"),
        }
    }
}
