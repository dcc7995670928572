//! The agent's instructions and numbers for x86-64. Every processor has the same names.

mod code;
mod entry;
mod stubs;

pub use code::patch_code;

use crate::protocol::PAGE;
use crate::stack::{Registers, in_control_block};
use core::arch::asm;
use core::sync::atomic::Ordering::{self, Relaxed};

pub mod numbers {
    pub const CLOSE: u64 = 3;
    pub const MMAP: u64 = 9;
    pub const MPROTECT: u64 = 10;
    pub const MUNMAP: u64 = 11;
    pub const RT_SIGPROCMASK: u64 = 14;
    pub const MADVISE: u64 = 28;
    pub const SHMAT: u64 = 30;
    pub const PRCTL: u64 = 157;
    pub const GETTID: u64 = 186;
    pub const FUTEX: u64 = 202;
    pub const RESTART_SYSCALL: u64 = 219;
    pub const PSELECT: u64 = 270;
    pub const MEMFD_CREATE: u64 = 319;
}

pub mod relocations {
    pub const ABSOLUTE: u64 = 1;
    pub const GLOB_DAT: u64 = 6;
    pub const JUMP_SLOT: u64 = 7;
}

/// The processor keeps plain loads in their order, and plain stores too.
pub const LOADING: Ordering = Relaxed;
pub const STORING: Ordering = Relaxed;
/// Whether the kernel may not know `PR_GET_TSC`.
pub const MAY_LACK_CLOCK_SETTING: bool = false;
/// How many words of glibc's `struct pthread` are searched for `stackblock`, `stackblock_size` and
/// `guardsize`, which lie side by side.
pub const BOUNDS_WORDS: u64 = 128;

/// The first of those, as an offset from the thread pointer.
#[inline(always)]
pub fn first_offset_of_bounds() -> u64 {
    0x400
}

/// The offset from the thread pointer at which glibc keeps this thread's id.
#[inline(always)]
pub fn find_tid(tid: u32) -> u64 {
    /// Where it is in most versions. The search starts there, and wraps around.
    const USUAL: u64 = 0x2d0;
    const SEARCHED: u64 = 0x400;

    let mut offsets = (0..SEARCHED / 4).map(|index| (USUAL + 4 * index) % SEARCHED);
    // SAFETY: the structure is over 2 KiB in every version.
    let found = offsets.find(|&offset| unsafe { in_control_block::<u32>(offset) } == tid);
    found.unwrap_or(USUAL)
}

#[inline(always)]
pub fn page_size() -> u64 {
    PAGE as u64
}

/// What `mprotect` has to be given besides the usual rights, for the code that has this symbol.
#[inline(always)]
pub fn guard_rights(_symbol: u64) -> u64 {
    0
}

#[inline(always)]
pub fn without_signature(return_address: u64) -> u64 {
    return_address
}

/// The address at which the agent has been mapped.
#[inline(always)]
pub fn region() -> usize {
    let address;
    // SAFETY: it only computes an address.
    unsafe { asm!("lea {}, [rip + rtop_region]", out(reg) address, options(pure, nomem, nostack)) };
    address
}

#[inline(always)]
pub fn first_hook() -> usize {
    let address;
    // SAFETY: it only computes an address.
    unsafe { asm!("lea {}, [rip + rtop_hooks]", out(reg) address, options(pure, nomem, nostack)) };
    address
}

/// The address of glibc's control block of this thread.
#[inline(always)]
pub fn thread_pointer() -> u64 {
    let address;
    // SAFETY: a thread that calls the allocator has a control block, which starts with its own
    // address.
    unsafe { asm!("mov {}, fs:[0]", out(reg) address, options(pure, readonly, nostack)) };
    address
}

#[inline(always)]
pub fn registers() -> Registers {
    let (pc, sp, fp);
    // SAFETY: it only reads registers. Without `nostack`, the calling function has its whole frame
    // in place by now.
    unsafe {
        asm!(
            "lea rax, [rip]",
            "mov rcx, rsp",
            "mov rdx, rbp",
            out("rax") pc, out("rcx") sp, out("rdx") fp,
            options(nomem, preserves_flags),
        );
    }
    Registers { pc, sp, fp }
}

/// The time stamp counter. The program must allow it to be read.
#[inline(always)]
pub fn clock() -> u64 {
    // SAFETY: it only reads the counter.
    unsafe { core::arch::x86_64::_rdtsc() }
}

/// Starts to fetch a cache line, for writing.
#[inline(always)]
pub fn prefetch(address: usize) {
    // SAFETY: a prefetch never faults. Processors that lack this one skip it.
    unsafe { asm!("prefetchw [{}]", in(reg) address, options(nostack, readonly, preserves_flags)) };
}

/// # Safety
/// The source is readable, and the destination is the caller's to write.
#[inline(always)]
pub unsafe fn copy(source: u64, destination: usize, length: u64) {
    // SAFETY: as the caller says.
    unsafe {
        asm!(
            "rep movsb",
            inout("rsi") source => _,
            inout("rdi") destination => _,
            inout("rcx") length => _,
            options(nostack, preserves_flags),
        );
    }
}

/// # Safety
/// The memory is a block's, and the program has no right to its contents.
#[inline(always)]
pub unsafe fn fill(address: u64, length: u64, byte: u8) {
    // SAFETY: as the caller says.
    unsafe {
        asm!(
            "rep stosb",
            inout("rdi") address => _,
            inout("rcx") length => _,
            in("al") byte,
            options(nostack, preserves_flags),
        );
    }
}

/// # Safety
/// The call must do nothing to memory that the program relies on.
#[inline(always)]
pub unsafe fn syscall(number: u64, [a, b, c, d, e, f]: [u64; 6]) -> u64 {
    let result;
    // SAFETY: the caller vouches for the call, and these are the registers that the kernel uses.
    unsafe {
        asm!(
            "syscall",
            inlateout("rax") number => result,
            in("rdi") a, in("rsi") b, in("rdx") c, in("r10") d, in("r8") e, in("r9") f,
            lateout("rcx") _, lateout("r11") _,
            options(nostack),
        );
    }
    result
}
