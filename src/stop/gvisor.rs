//! The system calls that gVisor has rewritten.
//!
//! It replaces `mov $NUMBER, %eax; syscall` in the program's code with a jump to a stub of its own. The registers of a
//! thread that returns from such a call do not show that it does, so the call would be neither repaired nor judged.

use crate::arch::syscall::Syscall;
use crate::sys::{self, Tid};

/// `jmp *ADDRESS` begins with these bytes, and is as long as the two instructions that it replaces.
const JUMP: [u8; 3] = [0xff, 0x24, 0x25];
const JUMP_LENGTH: usize = 7;

/// As [`Syscall::returning`], for a rewritten call.
pub(super) fn returning(tid: Tid, registers: &libc::user_regs_struct) -> Option<(Syscall, i64)> {
    if sys::kernel::shows_positions() {
        return None;
    }
    let call = Syscall::returning(&libc::user_regs_struct { rcx: registers.rip, ..*registers })?;

    let mut code = [0; JUMP_LENGTH];
    sys::memory::read(tid, registers.rip.checked_sub(JUMP_LENGTH as u64)?, &mut code).ok()?;
    code.starts_with(&JUMP).then_some(call)
}
