//! System calls made directly, since libc's wrappers would change `errno`. Only a borrowed thread
//! makes them.
//!
//! Each one must be listed with its arguments in `../syscalls.rs`. rtop runs that list through
//! the target's seccomp filters before it sends a thread here.

pub use crate::arch::numbers::*;

pub const SIG_SETMASK: u64 = 2;

pub const PROT_READ: u64 = 1;
pub const PROT_WRITE: u64 = 2;
pub const PROT_EXEC: u64 = 4;

pub const MAP_SHARED: u64 = 0x1;
pub const MAP_ANONYMOUS: u64 = 0x20;

pub const EAGAIN: u64 = 11;
pub const EBUSY: u64 = 16;
#[cfg(target_arch = "x86_64")]
pub const EEXIST: u64 = 17;
pub const EINVAL: u64 = 22;
pub const ETIMEDOUT: u64 = 110;

/// The kernel returns an error as its negated number, which is at most this.
const MAX_ERRNO: u64 = 4095;

/// Makes a system call, and returns its result or an `errno`.
///
/// # Safety
/// The call must do nothing to memory that the program relies on.
#[inline(always)]
pub unsafe fn call(number: u64, arguments: [u64; 6]) -> Result<u64, u64> {
    // SAFETY: the caller vouches for the call.
    let result = unsafe { crate::arch::syscall(number, arguments) };

    if result >= MAX_ERRNO.wrapping_neg() {
        Err(result.wrapping_neg())
    } else {
        Ok(result)
    }
}

/// Waits until `is_done`, for about `milliseconds` at most. Returns whether it came true.
pub fn wait(milliseconds: u64, mut is_done: impl FnMut() -> bool) -> bool {
    const LONGEST_NAP_NS: u64 = 1_000_000;

    let mut left_ns = milliseconds * 1_000_000;
    let mut nap_ns = 20_000;
    while !is_done() {
        if left_ns < nap_ns {
            return false;
        }

        // `nanosleep` would overwrite what the kernel remembers of a sleep that we interrupted.
        let mut time = [0, nap_ns];
        // SAFETY: it writes to `time` only.
        let _ = unsafe { call(PSELECT, [0, 0, 0, 0, (&raw mut time) as u64, 0]) };

        left_ns -= nap_ns;
        nap_ns = (2 * nap_ns).min(LONGEST_NAP_NS);
    }
    true
}
