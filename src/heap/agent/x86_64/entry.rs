//! The way of a borrowed thread into a [command](crate::command), and back.

use crate::command::{USED_STACK, run};
use crate::kernel::{self, SIG_SETMASK};

/// The x87, SSE, AVX, AVX-512 and APX registers, which are all that a command can have changed.
const CHANGED_COMPONENTS: u32 = 0x8_00e7;

/// Offsets in `ucontext_t`.
mod context {
    pub const R8: usize = 40;
    pub const RSP: usize = 160;
    pub const RIP: usize = 168;
    pub const FLAGS: usize = 176;
    pub const XSAVE_AREA: usize = 224;
    pub const MASK: usize = 296;
}

// The agent's entry point. It is entered as a signal handler would be: the stack pointer is at a
// signal frame with the thread's own state, whose first word is a return address that leads to
// `rt_sigreturn`. The first four arguments go to `run`. Afterwards the stack that `run` has used is
// zeroed.
//
// `rt_sigreturn` makes the kernel forget how much of an interrupted sleep is left. So if the fifth
// argument, r8, says that the thread resumes with `restart_syscall`, the code at label 2 restores
// the same frame by hand. The thread's next instruction is then a `syscall`, which overwrites rcx,
// so that register is free for the jump. The signal mask is restored before the stack pointer, so
// the handler of a pending signal runs below the frame.
core::arch::global_asm!(
    ".text",
    ".globl rtop_command",
    ".type rtop_command, @function",
    "rtop_command:",
    ".cfi_startproc",
    "   mov rbx, r8",
    "   sub rsp, 8",
    "   .cfi_adjust_cfa_offset 8",
    "   call {run}",
    "   add rsp, 8",
    "   .cfi_adjust_cfa_offset -8",
    "   lea rdi, [rsp - {used_stack}]",
    "   mov ecx, {used_stack}",
    "   xor eax, eax",
    "   rep stosb",
    "   test rbx, rbx",
    "   jnz 2f",
    "   ret",
    "2: lea rbx, [rsp + 8]",
    "   mov rcx, [rbx + {xsave_area}]",
    "   mov eax, {components}",
    "   xor edx, edx",
    "   xrstor64 [rcx]",
    "   push qword ptr [rbx + {flags}]",
    "   .cfi_adjust_cfa_offset 8",
    "   popfq",
    "   .cfi_adjust_cfa_offset -8",
    "   mov qword ptr [rsp - 8], 0",
    "   mov edi, {setmask}",
    "   lea rsi, [rbx + {mask}]",
    "   mov r10d, 8",
    "   mov eax, {sigprocmask}",
    "   syscall",
    "   mov rax, rbx",
    ".set .Loffset, {r8}",
    ".irp register, r8, r9, r10, r11, r12, r13, r14, r15, rdi, rsi, rbp, rbx, rdx",
    "   mov \\register, [rax + .Loffset]",
    "   .set .Loffset, .Loffset + 8",
    ".endr",
    "   mov rcx, [rax + {rip}]",
    "   mov rsp, [rax + {rsp}]",
    "   .cfi_def_cfa_offset 0",
    "   .cfi_register rip, rcx",
    "   mov eax, {restart_syscall}",
    "   jmp rcx",
    ".cfi_endproc",
    ".size rtop_command, . - rtop_command",
    run = sym run,
    used_stack = const USED_STACK,
    components = const CHANGED_COMPONENTS,
    setmask = const SIG_SETMASK,
    sigprocmask = const kernel::RT_SIGPROCMASK,
    restart_syscall = const kernel::RESTART_SYSCALL,
    r8 = const context::R8,
    rsp = const context::RSP,
    rip = const context::RIP,
    flags = const context::FLAGS,
    xsave_area = const context::XSAVE_AREA,
    mask = const context::MASK,
);
