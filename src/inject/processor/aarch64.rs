//! On aarch64 the kernel keeps part of a thread's call to itself, and has state that a signal frame of
//! ours does not cover.
#![expect(non_upper_case_globals, reason = "libc's names for system calls")]

use crate::arch::call;
use crate::arch::syscall::Syscall;
use crate::inject::Error;
use crate::sys::Tid;
use crate::sys::ptrace::{self, VectorState};
use crate::target::Process;
use libc::*;
use std::io;

/// Whether a system call changes the vector registers, so that only the frame can bring them back. It
/// clears all that SVE adds to them.
pub const CALLS_LOSE_VECTORS: bool = true;
/// Whether signal handlers return into the vDSO, and not into libc.
pub const HAS_TRAMPOLINE_IN_VDSO: bool = true;

/// The state that a signal frame needs, besides the general registers.
pub fn vector_state(tid: Tid) -> Result<VectorState, Error> {
    match ptrace::feature_in_use(tid)? {
        Some(feature) => Err(format!("it uses {feature}, which forbids borrowing a thread").into()),
        None => Ok(ptrace::vector_state(tid)?),
    }
}

/// Whether the call may go on as `restart_syscall` without the stopped thread's registers saying so.
/// The kernel puts that number in only as it lets the thread go.
pub fn hides_time_left(call: &Syscall) -> bool {
    match call.number {
        SYS_nanosleep | SYS_clock_nanosleep | SYS_restart_syscall => true,
        SYS_futex => call.args[3] != 0,
        _ => false,
    }
}

/// Refuses a thread that the agent could not lead back into its sleep.
pub fn check_way_back_into_sleep(
    process: &Process,
    stopped: &user_regs_struct,
) -> Result<(), Error> {
    if call::can_lose_jump_register(stopped.pc, |address| process.read_array(address)) {
        return Ok(());
    }
    Err(
        "its threads sleep in code that may need x17, through which the agent would lead one back"
            .into(),
    )
}

/// Completes [`call::already_entered`].
pub fn replace_entered_call(tid: Tid, number: i64) -> io::Result<()> {
    ptrace::set_syscall_number(tid, number)
}
