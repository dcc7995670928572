//! The pieces of libc's code that a borrowed thread runs before any of ours is mapped.
//!
//! Writing them into the target's own code would endanger its other threads, which may be running
//! it. So the instructions that we need are found among those that it already has.

use super::processor::HAS_TRAMPOLINE_IN_VDSO;
use crate::arch::{INSTRUCTION_ALIGNMENT, call, code};
use crate::elf::Svma;
use crate::module::Placed;
use crate::target::Process;

/// The longest sequence that is looked for.
const MAX_LENGTH: usize = 9;
const MAX_VDSO_SIZE: u64 = 256 << 10;

/// The addresses of two sequences of instructions in the target. Every glibc has the first, and
/// either glibc or the vDSO has the second.
#[derive(Clone, Copy)]
pub struct Gadgets {
    /// Makes the system call that the registers name, and then returns.
    pub(super) syscall_and_return: u64,
    /// Calls `rt_sigreturn`. It is the code that signal handlers return to.
    pub(super) sigreturn: u64,
}

impl Gadgets {
    pub fn find(libc: &Placed, process: &Process) -> Option<Gadgets> {
        let is_syscall_and_return = |code: &[u8]| code.starts_with(&call::SYSCALL_AND_RETURN);
        Some(Gadgets {
            syscall_and_return: find_code(libc, is_syscall_and_return)?,
            sigreturn: match HAS_TRAMPOLINE_IN_VDSO {
                true => trampoline_in_vdso(process)?,
                false => find_code(libc, code::is_signal_trampoline)?,
            },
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
        if let Some(offset) = position(bytes, &matches) {
            return Some(placed.address(Svma(segment.address + offset as u64)));
        }
    }
    None
}

fn trampoline_in_vdso(process: &Process) -> Option<u64> {
    let mappings = process.mappings().ok()?;
    let vdso = mappings.iter().find(|it| it.path.as_os_str() == "[vdso]")?;

    let mut bytes = vec![0; (vdso.range.end - vdso.range.start).min(MAX_VDSO_SIZE) as usize];
    let length = process.read(vdso.range.start, &mut bytes);
    Some(vdso.range.start + position(&bytes[..length], code::is_signal_trampoline)? as u64)
}

/// The offset of the first code that `matches`, among those at which an instruction can start.
fn position(code: &[u8], matches: impl Fn(&[u8]) -> bool) -> Option<usize> {
    let alignment = usize::from(INSTRUCTION_ALIGNMENT);
    let index = code
        .windows(MAX_LENGTH)
        .step_by(alignment)
        .position(matches)?;
    Some(index * alignment)
}
