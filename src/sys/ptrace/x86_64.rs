//! The requests that differ by processor, on x86-64.

use super::{register_set, request};
use crate::sys::{Tid, check};
use std::io;

/// Writes the register at `offset` in `user_regs_struct`.
pub fn set_register(tid: Tid, offset: usize, value: u64) -> io::Result<()> {
    request(libc::PTRACE_POKEUSER as _, tid, offset, value as usize)
}

pub fn set_registers(tid: Tid, registers: &libc::user_regs_struct) -> io::Result<()> {
    // SAFETY: the kernel only reads `registers`.
    check(unsafe { libc::ptrace(libc::PTRACE_SETREGS, tid, 0, std::ptr::from_ref(registers)) })
        .map(drop)
}

/// The thread's floating-point and vector registers, in the standard layout of `XSAVE`.
pub fn extended_state(tid: Tid) -> io::Result<Vec<u8>> {
    const NT_X86_XSTATE: usize = 0x202;
    const MAX_BYTES: usize = 32 << 10;

    register_set(tid, NT_X86_XSTATE, MAX_BYTES)
}
