//! Traps: places at which the kernel leaves us a record of each thread that passes, without a stop.
//!
//! All of them are descriptors of ours, so the kernel takes them out however we end. None rewrites a
//! return address.

mod assembler;
mod breakpoints;
mod heirs;
mod output;
mod rings;
mod system_calls;
mod uprobes;

pub use breakpoints::Breakpoints;
pub use output::BRIEF_STACK_BYTES;
pub use rings::{Batch, Room};
pub use system_calls::SystemCalls;
pub use uprobes::Uprobes;

use std::io;
use std::time::Duration;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Trap {
    pub address: u64,
    pub kind: TrapKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TrapKind {
    /// An instruction at which the whole stack is wanted.
    Entry,
    /// An instruction at which the top of the stack is enough.
    Exit,
    /// A write to any of so many bytes: 1, 2, 4 or 8, of which the address is a multiple.
    Write(u8),
}

/// The traps of one probe.
pub trait Traps {
    /// Sets all of these traps, or none.
    fn add(&mut self, traps: &[Trap]) -> io::Result<()>;

    /// Takes all traps out, or puts them back.
    fn set_armed(&mut self, is_armed: bool) -> io::Result<()>;

    /// An error if traps that should be in have gone.
    fn check(&self) -> io::Result<()> {
        Ok(())
    }

    /// Sleeps until a ring is filling up or the time is over, and returns what has come.
    fn take(&mut self, timeout: Duration) -> Batch;

    /// How many records are lost that no batch has told of. The traps must be out, and the last batch
    /// taken.
    fn lost_at_end(&self) -> u64 {
        0
    }
}
