//! The frame from which `rt_sigreturn` restores a thread: every register, the vector state and the
//! signal mask.

use super::xsave;

/// The return address, `ucontext_t` and `siginfo_t`. The `XSAVE` area follows them.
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

/// The frame for `address`, which is also the stack pointer that a function which returns into it
/// starts with.
///
/// `trampoline` makes the `rt_sigreturn` call.
pub fn restoring(
    address: u64,
    r: &libc::user_regs_struct,
    extended: &[u8],
    mask: u64,
    trampoline: u64,
) -> Option<Vec<u8>> {
    let area_address = address + CONTEXT_SIZE as u64;
    let words: [&[u64]; 4] = [
        &[trampoline, CONTEXT_FLAGS, 0, 0, INVALID_STACK_FLAGS, 0],
        &[
            r.r8, r.r9, r.r10, r.r11, r.r12, r.r13, r.r14, r.r15, r.rdi, r.rsi, r.rbp, r.rbx,
            r.rdx, r.rax, r.rcx,
        ],
        &[
            r.rsp,
            r.rip,
            r.eflags,
            r.cs | r.ss << 48,
            0,
            0,
            mask,
            0,
            area_address,
        ],
        &[0, 0, 0, 0, 0, 0, 0, 0, mask],
    ];

    let mut bytes: Vec<u8> = words
        .concat()
        .into_iter()
        .flat_map(u64::to_le_bytes)
        .collect();
    bytes.resize(CONTEXT_SIZE, 0);
    bytes.extend(xsave::for_sigreturn(extended)?);
    Some(bytes)
}
