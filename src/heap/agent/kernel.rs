//! System calls made directly, since libc's wrappers would change `errno`. Only a borrowed thread
//! makes them.
//!
//! Each one must be listed in `../syscalls.rs` with its arguments, which is what seccomp filters
//! are asked about.

pub const CLOSE: u64 = 3;
pub const MMAP: u64 = 9;
pub const MPROTECT: u64 = 10;
pub const MUNMAP: u64 = 11;
pub const RT_SIGPROCMASK: u64 = 14;
pub const MADVISE: u64 = 28;
pub const SHMAT: u64 = 30;
pub const GETTID: u64 = 186;
pub const FUTEX: u64 = 202;
pub const RESTART_SYSCALL: u64 = 219;
const PSELECT: u64 = 270;
pub const MEMFD_CREATE: u64 = 319;

pub const PROT_READ: u64 = 1;
pub const PROT_WRITE: u64 = 2;
pub const PROT_EXEC: u64 = 4;

pub const EAGAIN: u64 = 11;
pub const EBUSY: u64 = 16;
pub const EINVAL: u64 = 22;
pub const ETIMEDOUT: u64 = 110;

/// The result, or an `errno`.
///
/// # Safety
/// The call must do nothing to memory that the program relies on.
#[inline(always)]
pub unsafe fn call(number: u64, [a, b, c, d, e, f]: [u64; 6]) -> Result<u64, u64> {
    let result: u64;
    // SAFETY: the caller vouches for the call, and these are the registers that the kernel uses.
    unsafe {
        core::arch::asm!("syscall", inlateout("rax") number => result, in("rdi") a, in("rsi") b, in("rdx") c,
            in("r10") d, in("r8") e, in("r9") f, lateout("rcx") _, lateout("r11") _, options(nostack));
    }
    if result > -4096_i64 as u64 {
        Err(result.wrapping_neg())
    } else {
        Ok(result)
    }
}

/// Waits until `is_done`, for about `milliseconds` at most. Returns whether it came true.
pub fn wait(milliseconds: u64, mut is_done: impl FnMut() -> bool) -> bool {
    let mut left = milliseconds * 1_000_000;
    let mut nap = 20_000;
    while !is_done() {
        if left < nap {
            return false;
        }
        let mut time = [0, nap];
        // SAFETY: it writes to `time` only. `nanosleep` would spoil the kernel's note of a sleep
        // that we interrupted.
        let _ = unsafe { call(PSELECT, [0, 0, 0, 0, (&raw mut time) as u64, 0]) };
        (left, nap) = (left - nap, (2 * nap).min(1_000_000));
    }
    true
}
