//! The agent's instructions and numbers for aarch64. Every processor has the same names.

mod entry;
mod stubs;

use crate::stack::{Registers, in_control_block};
use crate::{get, table};
use core::arch::asm;
use core::sync::atomic::Ordering::{self, Acquire, Release};

pub mod numbers {
    pub const CLOSE: u64 = 57;
    pub const PSELECT: u64 = 72;
    pub const FUTEX: u64 = 98;
    pub const RESTART_SYSCALL: u64 = 128;
    pub const RT_SIGPROCMASK: u64 = 135;
    pub const PRCTL: u64 = 167;
    pub const GETTID: u64 = 178;
    pub const SHMAT: u64 = 196;
    pub const MUNMAP: u64 = 215;
    pub const MMAP: u64 = 222;
    pub const MPROTECT: u64 = 226;
    pub const MADVISE: u64 = 233;
    pub const MEMFD_CREATE: u64 = 279;
}

pub mod relocations {
    pub const ABSOLUTE: u64 = 257;
    pub const GLOB_DAT: u64 = 1025;
    pub const JUMP_SLOT: u64 = 1026;
}

/// The processor may reorder plain loads and stores. With these it keeps every order that x86-64 does.
pub const LOADING: Ordering = Acquire;
pub const STORING: Ordering = Release;
/// Whether the kernel may not know `PR_GET_TSC`. It does from Linux 6.12 on.
pub const MAY_LACK_CLOCK_SETTING: bool = true;
/// How many words of glibc's `struct pthread` are searched for `stackblock`, `stackblock_size` and
/// `guardsize`, which lie side by side.
pub const BOUNDS_WORDS: u64 = 128;

/// The first of those, as an offset from the thread pointer.
#[inline(always)]
pub fn first_offset_of_bounds() -> u64 {
    const AFTER_TID: u64 = 0x130;
    get(&table().tid_offset).wrapping_add(AFTER_TID)
}

/// The offset from the thread pointer at which glibc keeps this thread's id. It is negative, since
/// `struct pthread` ends there.
#[inline(always)]
pub fn find_tid(tid: u32) -> u64 {
    /// The id is this far below in some releases, and a little further in others.
    const NEAREST: u64 = 0x580;
    const FURTHEST: u64 = 0x980;
    /// The distance from the id to `robust_head.futex_offset`, and the value of that.
    const MARK: (u64, i64) = (0x18, -32);

    let mut offsets = (NEAREST / 8..FURTHEST / 8).map(|words| (8 * words).wrapping_neg());
    // SAFETY: the search goes down from within the structure, and ends at the id.
    let found = offsets.find(|&offset| unsafe {
        in_control_block::<u32>(offset) == tid
            && in_control_block::<i64>(offset.wrapping_add(MARK.0)) == MARK.1
    });
    found.unwrap_or(NEAREST.wrapping_neg())
}

#[inline(always)]
pub fn page_size() -> u64 {
    get(&table().page_size)
}

/// What `mprotect` has to be given besides the usual rights, for the code that has this symbol. Without
/// it, that code would lose the checks of its indirect branches.
#[inline(always)]
pub fn guard_rights(symbol: u64) -> u64 {
    const PROT_BTI: u64 = 0x10;

    let mut functions = table().functions.iter();
    let owner = functions.find(|it| get(&it.symbol) == symbol || get(&it.old_symbol) == symbol);
    if owner.is_some_and(|it| get(&it.is_guarded) != 0) {
        PROT_BTI
    } else {
        0
    }
}

#[inline(always)]
pub fn without_signature(return_address: u64) -> u64 {
    return_address & crate::check_tables::LOW_BITS
}

/// rtop refuses a built-in allocator on this processor, so no code has to be changed.
#[inline(always)]
pub fn patch_code(_installs: bool) -> Result<(), u64> {
    Ok(())
}

/// The address at which the agent has been mapped.
#[inline(always)]
pub fn region() -> usize {
    let address;
    // SAFETY: it only computes an address.
    unsafe { asm!("adr {}, rtop_region", out(reg) address, options(pure, nomem, nostack)) };
    address
}

#[inline(always)]
pub fn first_hook() -> usize {
    let address;
    // SAFETY: it only computes an address.
    unsafe { asm!("adr {}, rtop_hooks", out(reg) address, options(pure, nomem, nostack)) };
    address
}

/// The end of glibc's control block of this thread.
#[inline(always)]
pub fn thread_pointer() -> u64 {
    let address;
    // SAFETY: it only reads a register.
    unsafe { asm!("mrs {}, tpidr_el0", out(reg) address, options(pure, nomem, nostack)) };
    address
}

#[inline(always)]
pub fn registers() -> Registers {
    let (pc, sp, fp);
    // SAFETY: it only reads registers. Without `nostack`, the calling function has its whole frame
    // in place by now. Since the link register is said to be lost, its return address is in that frame.
    unsafe {
        asm!(
            "adr {pc}, .",
            "mov {sp}, sp",
            "mov {fp}, x29",
            pc = out(reg) pc, sp = out(reg) sp, fp = out(reg) fp, out("lr") _,
            options(nomem, preserves_flags),
        );
    }
    Registers { pc, sp, fp }
}

/// The virtual counter. The program must allow it to be read.
#[inline(always)]
pub fn clock() -> u64 {
    let count;
    // SAFETY: it only reads the counter.
    unsafe { asm!("mrs {}, cntvct_el0", out(reg) count, options(nomem, nostack)) };
    count
}

/// Starts to fetch a cache line, for writing.
#[inline(always)]
pub fn prefetch(address: usize) {
    // SAFETY: a prefetch never faults.
    unsafe { asm!("prfm pstl1keep, [{}]", in(reg) address, options(nostack, readonly)) };
}

/// # Safety
/// The source is readable, and the destination is the caller's to write. Both are aligned to 16 bytes,
/// and the length, which is not 0, is rounded up to that.
#[inline(always)]
pub unsafe fn copy(source: u64, destination: usize, length: u64) {
    // SAFETY: as the caller says.
    unsafe {
        asm!(
            "2: ldr q16, [{source}], #16",
            "   str q16, [{destination}], #16",
            "   subs {length}, {length}, #16",
            "   b.gt 2b",
            source = inout(reg) source => _,
            destination = inout(reg) destination => _,
            length = inout(reg) length => _,
            out("v16") _,
            options(nostack),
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
            "   dup v16.16b, {byte:w}",
            "2: cmp {length}, #16",
            "   b.lo 3f",
            "   str q16, [{address}], #16",
            "   sub {length}, {length}, #16",
            "   b 2b",
            "3: cbz {length}, 4f",
            "   strb {byte:w}, [{address}], #1",
            "   sub {length}, {length}, #1",
            "   b 3b",
            "4:",
            address = inout(reg) address => _,
            length = inout(reg) length => _,
            byte = in(reg) u32::from(byte),
            out("v16") _,
            options(nostack),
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
            "svc #0",
            in("x8") number,
            inlateout("x0") a => result,
            in("x1") b, in("x2") c, in("x3") d, in("x4") e, in("x5") f,
            options(nostack),
        );
    }
    result
}
