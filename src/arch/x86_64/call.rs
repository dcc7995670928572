//! The registers with which a stopped thread makes a call of ours, and those with which it goes
//! back to its own.

use libc::user_regs_struct;

/// `syscall; ret`.
pub const SYSCALL_AND_RETURN: [u8; 3] = [0x0f, 0x05, 0xc3];
const SYSCALL_LENGTH: u64 = 2;
/// Only the interrupt flag and the bit that is always set. Above all, the direction flag is clear.
const PLAIN_FLAGS: u64 = 0x202;
/// With this in `orig_rax`, the kernel does not restart a call when the thread goes on.
const NO_SYSCALL: u64 = u64::MAX;

/// `AUDIT_ARCH_X86_64`, as a seccomp filter sees it.
pub const AUDIT_ARCH: u32 = 0xc000_003e;

/// Registers with which the thread goes on where `stopped` left off. `restarted` is the number of a
/// system call that it must make again, for which it goes back to its `syscall` instruction. The
/// kernel's own restart is switched off in either case.
pub fn resuming(stopped: &user_regs_struct, restarted: Option<i64>) -> user_regs_struct {
    let registers = user_regs_struct {
        orig_rax: NO_SYSCALL,
        ..*stopped
    };
    match restarted {
        Some(number) => user_regs_struct {
            rip: stopped.rip - SYSCALL_LENGTH,
            rax: number as u64,
            ..registers
        },
        None => registers,
    }
}

/// Registers with which the thread makes a system call, based on its `own`. `gadget` is the address
/// of [`SYSCALL_AND_RETURN`].
pub fn syscall(
    own: &user_regs_struct,
    gadget: u64,
    (sp, _trampoline): (u64, u64),
    number: i64,
    arguments: [u64; 6],
) -> user_regs_struct {
    let [rdi, rsi, rdx, r10, r8, r9] = arguments;
    user_regs_struct {
        rip: gadget,
        rsp: sp,
        eflags: PLAIN_FLAGS,
        rax: number as u64,
        rdi,
        rsi,
        rdx,
        r10,
        r8,
        r9,
        ..*own
    }
}

/// Adapts the result of [`syscall`] to a thread that has stopped at the entry of another call,
/// which ours then replaces.
pub fn already_entered(call: &user_regs_struct) -> user_regs_struct {
    user_regs_struct {
        rip: call.rip + SYSCALL_LENGTH,
        orig_rax: call.rax,
        ..*call
    }
}

/// Registers with which the thread runs the function at `entry`. The address of the trampoline,
/// to which it returns, must be at `sp`.
pub fn function(
    own: &user_regs_struct,
    entry: u64,
    (sp, _trampoline): (u64, u64),
    arguments: [u64; 5],
) -> user_regs_struct {
    let [rdi, rsi, rdx, rcx, r8] = arguments;
    user_regs_struct {
        rip: entry,
        rsp: sp,
        eflags: PLAIN_FLAGS,
        rdi,
        rsi,
        rdx,
        rcx,
        r8,
        ..*own
    }
}

/// What the system call that the thread is leaving has returned.
pub fn result(registers: &user_regs_struct) -> i64 {
    registers.rax as i64
}
