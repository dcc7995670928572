//! The signal with which a process has crashed.

use crate::sys::Tid;
use libc::{SI_KERNEL, SI_QUEUE, SI_TKILL, SI_USER};
use libc::{SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGQUIT, SIGSEGV, SIGSYS, SIGTRAP, SIGXCPU, SIGXFSZ};
use std::fmt;

/// The signals that make the kernel write a core, each with its name and its meaning.
const FATAL: [(i32, &str, &str); 10] = [
    (SIGQUIT, "SIGQUIT", "Quit"),
    (SIGILL, "SIGILL", "Illegal instruction"),
    (SIGTRAP, "SIGTRAP", "Trace/breakpoint trap"),
    (SIGABRT, "SIGABRT", "Aborted"),
    (SIGBUS, "SIGBUS", "Bus error"),
    (SIGFPE, "SIGFPE", "Arithmetic exception"),
    (SIGSEGV, "SIGSEGV", "Segmentation fault"),
    (SIGXCPU, "SIGXCPU", "CPU time limit exceeded"),
    (SIGXFSZ, "SIGXFSZ", "File size limit exceeded"),
    (SIGSYS, "SIGSYS", "Bad system call"),
];

/// The signals that come with an address when the processor raises them.
const FAULTS: [i32; 4] = [SIGILL, SIGBUS, SIGFPE, SIGSEGV];

#[derive(Clone, Copy, Debug)]
pub struct FatalSignal {
    pub number: i32,
    pub name: &'static str,
    meaning: &'static str,
    /// The thread that got it.
    pub tid: Tid,
    /// The address of a fault.
    pub address: Option<u64>,
    /// The process that sent it, if one did.
    pub sender: Option<Tid>,
}

impl FatalSignal {
    /// The numbers of all such signals.
    pub fn numbers() -> impl Iterator<Item = i32> {
        FATAL.iter().map(|&(number, ..)| number)
    }

    /// `None` for any other signal, such as the `SIGSTOP` with which `gcore` attaches.
    pub fn new(number: i32, tid: Tid) -> Option<FatalSignal> {
        let &(_, name, meaning) = FATAL.iter().find(|&&(fatal, ..)| fatal == number)?;
        Some(FatalSignal {
            number,
            name,
            meaning,
            tid,
            address: None,
            sender: None,
        })
    }

    /// Takes in `si_code`, and the first word of the union whose meaning it gives.
    pub fn explain(&mut self, code: i32, word: u64) {
        match code {
            SI_USER | SI_QUEUE | SI_TKILL => {
                let sender = word as Tid;
                self.sender = (sender > 0).then_some(sender);
            }
            1..SI_KERNEL if FAULTS.contains(&self.number) => self.address = Some(word),
            _ => {}
        }
    }
}

impl fmt::Display for FatalSignal {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}, {}", self.name, self.meaning)?;
        match (self.address, self.sender) {
            (Some(address), _) => write!(f, ", at address {address:#x}"),
            (_, Some(sender)) => write!(f, ", sent by process {sender}"),
            _ => Ok(()),
        }
    }
}
