//! On x86-64 the registers tell all of a thread's call, and setting them is enough to change it.

use crate::arch::syscall::Syscall;
use crate::inject::Error;
use crate::sys::{Tid, ptrace};
use crate::target::Process;
use std::io;

/// Whether a system call changes the vector registers, so that only the frame can bring them back.
pub const CALLS_LOSE_VECTORS: bool = false;
/// Whether signal handlers return into the vDSO, and not into libc.
pub const HAS_TRAMPOLINE_IN_VDSO: bool = false;

/// The state that a signal frame needs, besides the general registers.
pub fn vector_state(tid: Tid) -> Result<Vec<u8>, Error> {
    Ok(ptrace::extended_state(tid)?)
}

/// Whether the call may go on as `restart_syscall` without the stopped thread's registers saying so.
pub fn hides_time_left(_: &Syscall) -> bool {
    false
}

/// Refuses a thread that the agent could not lead back into its sleep. rcx is always free for that.
pub fn check_way_back_into_sleep(_: &Process, _: &libc::user_regs_struct) -> Result<(), Error> {
    Ok(())
}

/// Completes [`crate::arch::call::already_entered`], whose registers have the number already.
pub fn replace_entered_call(_: Tid, _number: i64) -> io::Result<()> {
    Ok(())
}
