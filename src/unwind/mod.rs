//! From registers and stack memory to frames. It knows nothing of ptrace, and an array can stand in
//! for a process.
//!
//! Each step is taken by the most exact means that the code offers: its unwind tables, Go's own
//! tables, and only then guesses, which are marked. A walk always moves on, is bounded, and says
//! why it ended. What a step does with the registers of one processor is in [`crate::arch`].

pub mod cfi;
mod fast;
mod full;
mod go;
mod guess;
mod landing;
mod late;
#[cfg(target_arch = "aarch64")]
mod leaf;
mod morestack;
mod plan;
mod recover;
mod stack;
mod stale;
#[cfg(all(test, target_arch = "x86_64"))]
mod tests;
mod unwinder;
mod walk;

pub use crate::arch::Memory;
pub use crate::model::frame::{End, FrameKind};
pub use landing::LandingPads;
pub use late::LateUnwinder;
pub use morestack::is_morestack;
pub use recover::{Recovered, VectorPlace};
pub use stack::{Frame, Stack, begins_at};
pub use stale::{CopyAge, StaleCheck};
pub use unwinder::Unwinder;
pub use walk::Options;

use crate::arch::Registers;
use crate::module::{AddressSpace, Site};

/// Tells which code is at an address.
pub trait CodeMap {
    fn site(&mut self, address: u64) -> Site;

    /// Where a pointer to code leads now, such as an entry of a GOT.
    fn slot(&self, _address: u64) -> Option<u64> {
        None
    }

    /// Why it knows of no code at all, if that is so. Every walk then ends for this reason.
    fn why_empty(&self) -> Option<End> {
        None
    }
}

impl CodeMap for AddressSpace {
    fn site(&mut self, address: u64) -> Site {
        Self::site(self, address)
    }

    fn slot(&self, address: u64) -> Option<u64> {
        self.process().read_word(address)
    }

    fn why_empty(&self) -> Option<End> {
        match self.maps_error()? {
            error if error.kind() == std::io::ErrorKind::PermissionDenied => {
                Some(End::NotPermitted)
            }
            error if crate::sys::is_gone(error) => Some(End::Exited),
            _ => None,
        }
    }
}

impl CodeMap for crate::module::Lookup<'_> {
    fn site(&mut self, address: u64) -> Site {
        Self::site(self, address)
    }
}

/// A frame's caller, as one step finds it.
#[derive(Clone, Copy, Debug)]
struct Caller {
    registers: Registers,
    /// Its address is that of an instruction that had not yet run, as below a signal frame.
    interrupted: bool,
    guessed: bool,
}

impl Caller {
    fn exact(registers: Registers) -> Caller {
        Caller {
            registers,
            interrupted: false,
            guessed: false,
        }
    }

    fn interrupted(registers: Registers) -> Caller {
        Caller {
            interrupted: true,
            ..Caller::exact(registers)
        }
    }

    fn guessed(registers: Registers) -> Caller {
        Caller {
            guessed: true,
            ..Caller::exact(registers)
        }
    }
}
