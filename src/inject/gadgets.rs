//! The pieces of libc's code that a borrowed thread runs before any of ours is mapped.

use crate::arch::{call, code};
use crate::elf::Svma;
use crate::module::Placed;

/// The longest sequence that is looked for.
const MAX_LENGTH: usize = 9;

/// Every glibc has both.
#[derive(Clone, Copy)]
pub struct Gadgets {
    pub(super) syscall_and_return: u64,
    pub(super) sigreturn: u64,
}

impl Gadgets {
    pub fn find(libc: &Placed) -> Option<Gadgets> {
        Some(Gadgets {
            syscall_and_return: find_code(libc, |code| {
                code.starts_with(&call::SYSCALL_AND_RETURN)
            })?,
            sigreturn: find_code(libc, code::is_signal_trampoline)?,
        })
    }
}

fn find_code(placed: &Placed, matches: impl Fn(&[u8]) -> bool) -> Option<u64> {
    let elf = &placed.module.elf;
    let mut segments = elf
        .segments
        .iter()
        .filter(|segment| segment.is_load() && segment.executable);

    segments.find_map(|segment| {
        let offset = elf
            .segment_bytes(segment)
            .windows(MAX_LENGTH)
            .position(&matches)?;
        Some(placed.address(Svma(segment.address + offset as u64)))
    })
}
