//! The way of a borrowed thread into a [command](crate::command), and back.

use crate::command::{USED_STACK, run};
use crate::kernel::{self, SIG_SETMASK};

/// Offsets in the kernel's `struct rt_sigframe`.
mod frame {
    pub const MASK: usize = 168;
    pub const X0: usize = 312;
    pub const SP: usize = X0 + 31 * 8;
    pub const PC: usize = SP + 8;
    pub const PSTATE: usize = PC + 8;
    /// In `struct fpsimd_context`, which rtop writes as the first record.
    pub const FPSR: usize = 600;
    pub const FPCR: usize = 604;
    pub const V0: usize = 608;
}

// The agent's entry point. It is entered as a signal handler would be: the stack pointer is at a
// signal frame with the thread's own state, and the link register leads to `rt_sigreturn`. The first
// four arguments go to `run`. Afterwards the stack that `run` has used is zeroed.
//
// `rt_sigreturn` makes the kernel forget how much of an interrupted sleep is left. So if the fifth
// argument, x4, says that the thread resumes with `restart_syscall`, the code at label 2 restores
// the same frame by hand. A thread in a system call has no state of SVE. The jump takes x17, which rtop
// has found to be free. The signal mask is restored before the stack pointer, so the handler of a
// pending signal runs below the frame.
core::arch::global_asm!(
    ".text",
    ".balign 4",
    ".globl rtop_command",
    ".type rtop_command, @function",
    "rtop_command:",
    ".cfi_startproc",
    "   mov x19, x4",
    "   mov x20, x30",
    "   .cfi_register x30, x20",
    "   bl {run}",
    "   sub x9, sp, #{used_stack}",
    "1: stp xzr, xzr, [x9], #16",
    "   cmp sp, x9",
    "   b.ne 1b",
    "   cbnz x19, 2f",
    "   ret x20",
    "2: mov x0, #{setmask}",
    "   add x1, sp, #{mask}",
    "   mov x2, #0",
    "   mov x3, #8",
    "   mov x8, #{sigprocmask}",
    "   svc #0",
    "   ldr w9, [sp, #{fpsr}]",
    "   msr fpsr, x9",
    "   ldr w9, [sp, #{fpcr}]",
    "   msr fpcr, x9",
    "   ldr x9, [sp, #{pstate}]",
    "   msr nzcv, x9",
    "   .cfi_undefined x30",
    ".irp n, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30",
    "   ldr q\\n, [sp, #{v0} + 16 * \\n]",
    "   ldr x\\n, [sp, #{x0} + 8 * \\n]",
    ".endr",
    "   ldr q31, [sp, #{v0} + 16 * 31]",
    "   ldr x17, [sp, #{pc}]",
    "   ldr x8, [sp, #{sp}]",
    "   mov sp, x8",
    "   mov x8, #{restart_syscall}",
    "   ret x17",
    ".cfi_endproc",
    ".size rtop_command, . - rtop_command",
    run = sym run,
    used_stack = const USED_STACK,
    setmask = const SIG_SETMASK,
    sigprocmask = const kernel::RT_SIGPROCMASK,
    restart_syscall = const kernel::RESTART_SYSCALL,
    mask = const frame::MASK,
    x0 = const frame::X0,
    sp = const frame::SP,
    pc = const frame::PC,
    pstate = const frame::PSTATE,
    fpsr = const frame::FPSR,
    fpcr = const frame::FPCR,
    v0 = const frame::V0,
);
