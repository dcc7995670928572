//! Copying the calling thread's stack without ever touching a page that is not there.
//!
//! The kernel makes the copy, and stops at a guard page. A plain copy is used only for a part of the thread's own
//! stack that the kernel has copied before: a coroutine's stack may be unmapped at any time, with its neighbours.

use crate::protocol::{MAX_STACK, PAGE};
use crate::{get, kernel, set, slot, switch, table, thread_pointer};

/// How much is copied of a stack whose end is not known.
const FOREIGN_LENGTH: u64 = 32 << 10;
/// The kernel keeps other mappings at least twice this far from the top of the main stack.
const MAIN_STACK: u64 = 64 << 20;

/// # Safety
/// The offset lies within glibc's `struct pthread`, which is over 2 KiB in every version.
unsafe fn in_control_block<T>(offset: u64) -> T {
    // SAFETY: as the caller says.
    unsafe { (thread_pointer().wrapping_add(offset) as *const T).read_volatile() }
}

pub fn tid() -> u64 {
    // SAFETY: the offset is 0, or one that `find_tid` has read.
    unsafe { in_control_block::<u32>(get(&table().tid_offset)).into() }
}

/// Learns where glibc keeps a thread's id, which spares each record a system call.
pub fn find_tid() {
    const USUAL: u64 = 0x2d0;
    // SAFETY: the call takes no arguments, and the offsets are small enough.
    let offset = unsafe {
        let tid = kernel::call(kernel::GETTID, [0; 6]).unwrap_or(0) as u32;
        (0..0x100).map(|index| (USUAL + 4 * index) % 0x400).find(|&offset| in_control_block::<u32>(offset) == tid)
    };
    set(&table().tid_offset, offset.unwrap_or(USUAL));
}

/// The top of the thread's own stack, if `sp` is on it.
fn own_top(sp: u64) -> Option<u64> {
    let (main, block) = (get(&table().stack_top), thread_pointer());
    if main.wrapping_sub(sp) < MAIN_STACK {
        return Some(main);
    }
    // Any other thread's control block is at the top of its stack, and has the stack's base and size side by side.
    let holds_both = |offset: u64| {
        // SAFETY: the offsets are small enough.
        let (base, size) = unsafe { (in_control_block::<u64>(offset), in_control_block::<u64>(offset + 8)) };
        base != 0 && base <= sp && sp < block && base.wrapping_add(size).wrapping_sub(block) < 4 * PAGE as u64
    };
    if get(&table().bounds_offset) == 0 {
        set(&table().bounds_offset, (0x80..0x100).map(|index| 8 * index).find(|&offset| holds_both(offset))?);
    }
    holds_both(get(&table().bounds_offset)).then_some(block)
}

#[derive(Clone, Copy)]
pub struct Extent {
    pub length: u64,
    /// It reaches the top of the thread's own stack.
    is_own: bool,
    is_proved: bool,
}

impl Extent {
    pub const NONE: Extent = Extent { length: 0, is_own: false, is_proved: true };

    #[inline(always)]
    pub fn above(sp: u64, tid: u64) -> Extent {
        let Some(top) = own_top(sp) else { return Extent { length: FOREIGN_LENGTH, is_own: false, is_proved: false } };
        let (length, proved) = (top - sp, get(&slot().proved));
        let is_proved = proved >> 32 == tid && length <= proved & 0xffff_ffff;
        Extent { length: length.min(MAX_STACK as u64), is_own: length <= MAX_STACK as u64, is_proved }
    }

    /// Returns how many bytes were copied.
    #[inline(always)]
    pub fn copy(self, sp: u64, tid: u64, destination: usize) -> u64 {
        let mut length = self.length;
        if !self.is_proved {
            let (local, remote) = ([destination as u64, length], [sp, length]);
            let arguments = [get(&switch().pid), (&raw const local) as u64, 1, (&raw const remote) as u64, 1, 0];
            // SAFETY: it writes to the room that was reserved for the stack.
            let Ok(copied) = (unsafe { kernel::call(kernel::PROCESS_VM_READV, arguments) }) else {
                length = length.min(PAGE as u64 - sp % PAGE as u64);
                return Extent { length, ..self }.copy_plainly(sp, destination);
            };
            if self.is_own && copied == length {
                set(&slot().proved, tid << 32 | length);
            }
            return copied;
        }
        self.copy_plainly(sp, destination)
    }

    #[inline(always)]
    fn copy_plainly(self, sp: u64, destination: usize) -> u64 {
        if self.length != 0 {
            // SAFETY: the source has proved readable or is the page that we run on, and the room is reserved.
            unsafe {
                core::arch::asm!("rep movsb", inout("rsi") sp => _, inout("rdi") destination => _,
                    inout("rcx") self.length => _, options(nostack, preserves_flags));
            }
        }
        self.length
    }
}
