//! On x86-64, a thread stops before the kernel has acted on its call's result. So the registers tell
//! the whole call, and another result is all that a restart takes.

use crate::arch::Registers;
use crate::arch::syscall::{RESULT_REGISTER, Syscall};
use crate::sys::{self, Tid};
use std::io;

/// Whether a call that a stop ends can be made again, even if the thread was running when we asked.
pub const REPAIRS_EVERY_CALL: bool = true;

/// Has `interrupt` ask a seized thread to stop. The stop itself will tell the call.
pub fn while_noting_call(_: Tid, interrupt: impl FnOnce()) {
    interrupt();
}

/// The call that a stopped thread is returning from, and its result.
pub fn returning_call(tid: Tid, registers: &libc::user_regs_struct) -> Option<(Syscall, i64)> {
    let from_registers = Syscall::returning(registers);
    if from_registers.is_some() || sys::kernel::has_proc_syscall() {
        return from_registers;
    }

    // Under gVisor the registers may not name the call, but the code before the program counter
    // can.
    let mut code = [0; _];
    let pc = Registers::of_stopped(registers).pc();
    let start = pc.checked_sub(code.len() as u64)?;
    if let Err(error) = sys::memory::read(tid, start, &mut code) {
        log::trace!("cannot read the code that thread {tid} stopped in: {error}");
        return None;
    }
    Syscall::returning_from_stub(registers, code)
}

/// The registers of a stopped thread, as they are while it is in that call.
pub fn registers_in_call(saved: &libc::user_regs_struct, _: Option<(Syscall, i64)>) -> Registers {
    Registers::of_stopped(saved)
}

/// A call that the kernel is going to make again, unless a signal's handler comes first.
pub struct Restart;

impl Restart {
    /// `code` is one of the kernel's `ERESTART` results.
    pub fn arrange(tid: Tid, _: &Syscall, code: i64) -> io::Result<Restart> {
        sys::ptrace::set_register(tid, RESULT_REGISTER, code as u64).map(|()| Restart)
    }

    /// Comes just before the thread goes on with `signal`. The kernel has nothing left for us to do.
    pub fn settle(self, _: Tid, _signal: i32) {}
}
