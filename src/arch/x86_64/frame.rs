//! The frame from which `rt_sigreturn` restores a thread: every register, the vector state and the
//! signal mask.

use super::xsave;

/// The room for the return address, `ucontext_t` and `siginfo_t`, with padding. The `XSAVE` area
/// follows at this offset.
const CONTEXT_SIZE: usize = 456;
const XSAVE_ALIGNMENT: u64 = 64;

/// `UC_FP_XSTATE`, `UC_SIGCONTEXT_SS` and `UC_STRICT_RESTORE_SS`.
const CONTEXT_FLAGS: u64 = 7;
/// The kernel ignores an alternate stack with flags that make no sense, and so keeps the one that
/// the thread has.
const INVALID_STACK_FLAGS: u64 = 0x7770;

/// The size of the frame of a thread for which ptrace gives this `XSAVE` area.
pub fn size(extended: &[u8]) -> usize {
    CONTEXT_SIZE + extended.len() + xsave::TRAILER_SIZE
}

/// The highest address up to `limit` at which a frame can start.
pub fn align_down(limit: u64) -> u64 {
    let area = limit.wrapping_add(CONTEXT_SIZE as u64) & !(XSAVE_ALIGNMENT - 1);
    area.wrapping_sub(CONTEXT_SIZE as u64)
}

/// The bytes of a frame at `address` that restores `registers`, the `XSAVE` area `extended` and the
/// signal mask. `None` if `extended` is no such area.
///
/// A function that starts with `address` as its stack pointer returns into `trampoline`, which
/// makes the `rt_sigreturn` call.
pub fn restoring(
    address: u64,
    registers: &libc::user_regs_struct,
    extended: &[u8],
    mask: u64,
    trampoline: u64,
) -> Option<Vec<u8>> {
    // The kernel's `struct rt_sigframe`, up to the `siginfo_t`, which is left empty.
    let mut words = Vec::with_capacity(CONTEXT_SIZE / size_of::<u64>());
    words.push(trampoline);
    words.extend([CONTEXT_FLAGS, 0]); // uc_flags, uc_link
    words.extend([0, INVALID_STACK_FLAGS, 0]); // uc_stack
    push_sigcontext(&mut words, registers, mask, address + CONTEXT_SIZE as u64);
    words.push(mask); // uc_sigmask

    let mut bytes: Vec<u8> = words.into_iter().flat_map(u64::to_le_bytes).collect();
    bytes.resize(CONTEXT_SIZE, 0);
    bytes.extend(xsave::for_sigreturn(extended)?);
    Some(bytes)
}

/// Adds the kernel's `struct sigcontext`.
fn push_sigcontext(words: &mut Vec<u64>, saved: &libc::user_regs_struct, mask: u64, xsave_at: u64) {
    words.extend([saved.r8, saved.r9, saved.r10, saved.r11]);
    words.extend([saved.r12, saved.r13, saved.r14, saved.r15]);
    words.extend([saved.rdi, saved.rsi, saved.rbp, saved.rbx]);
    words.extend([saved.rdx, saved.rax, saved.rcx, saved.rsp]);
    words.extend([saved.rip, saved.eflags]);
    words.push(saved.cs | saved.ss << 48); // cs, gs, fs and ss, of 16 bits each
    words.extend([0, 0, mask, 0]); // err, trapno, oldmask, cr2
    words.push(xsave_at); // fpstate
    words.extend([0; 8]); // reserved
}
