//! From registers and stack memory to frames. It knows nothing of ptrace, and an array can stand in
//! for a process.
//!
//! Each step is taken by the most exact means that the code offers: its unwind tables, Go's own
//! tables, and only then guesses, which are marked. A walk always moves on, is bounded, and says
//! why it ended.

pub mod cfi;
mod fast;
mod full;
mod guess;
mod late;
mod plan;
mod recover;
mod stack;
mod walk;

pub use crate::model::frame::{End, FrameKind};
pub use late::LateUnwinder;
pub use recover::Recovered;
pub use stack::{Frame, Stack};
pub use walk::{MAX_FRAMES, Options, Unwinder};

use crate::arch::Registers;
use crate::module::Site;

/// The thread's memory, as far as it is available.
pub trait Memory {
    fn word(&self, address: u64) -> Option<u64>;

    fn read(&self, address: u64) -> Result<u64, End> {
        self.word(address).ok_or(End::Unreadable(address))
    }
}

/// Tells which code is at an address.
pub trait CodeMap {
    fn site(&mut self, address: u64) -> Site;
}

impl CodeMap for crate::module::AddressSpace {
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
}
