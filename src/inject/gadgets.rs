//! The pieces of libc's code that a borrowed thread runs before any of ours is mapped.
//!
//! Writing them into the target's own code would endanger its other threads, which may be running
//! it. So the instructions that we need are found among those that it already has.

use crate::arch::{call, code};
use crate::elf::Svma;
use crate::module::Placed;

/// The longest sequence that is looked for.
const MAX_LENGTH: usize = 9;

/// The addresses of two sequences of instructions in the target. Every glibc has both.
#[derive(Clone, Copy)]
pub struct Gadgets {
    /// Makes the system call that the registers name, and then returns.
    pub(super) syscall_and_return: u64,
    /// Calls `rt_sigreturn`. It is the code that libc has signal handlers return to.
    pub(super) sigreturn: u64,
}

impl Gadgets {
    pub fn find(libc: &Placed) -> Option<Gadgets> {
        let is_syscall_and_return = |code: &[u8]| code.starts_with(&call::SYSCALL_AND_RETURN);
        Some(Gadgets {
            syscall_and_return: find_code(libc, is_syscall_and_return)?,
            sigreturn: find_code(libc, code::is_signal_trampoline)?,
        })
    }
}

/// The address in the target of the first code of a module that `matches`.
fn find_code(placed: &Placed, matches: impl Fn(&[u8]) -> bool) -> Option<u64> {
    let elf = &placed.module.elf;
    for segment in &elf.segments {
        if !segment.is_load() || !segment.executable {
            continue;
        }

        let bytes = elf.segment_bytes(segment);
        if let Some(offset) = bytes.windows(MAX_LENGTH).position(&matches) {
            return Some(placed.address(Svma(segment.address + offset as u64)));
        }
    }
    None
}
