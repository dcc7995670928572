//! How much of the calling thread's stack can be copied without touching a page that is not there.
//!
//! A thread's own stack is readable up to its top, unless the program has put a guard page into it.
//! Of any other stack, only the page that we run on is sure. What is not sure is left to rtop,
//! whose reads cannot fault.

use crate::arch::{self, BOUNDS_WORDS};
use crate::kernel;
use crate::protocol::{MAX_STACK, PAGE, guard_bit};
use crate::shared::Shared;
use crate::{get, set, table, thread_pointer};
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::SeqCst;

/// How much is read of a stack whose end is not known.
const FOREIGN_LENGTH: u64 = 32 << 10;
/// The kernel keeps other mappings at least twice this far from the top of the main stack.
const MAIN_STACK: u64 = 64 << 20;
/// glibc's `PTHREAD_STACK_MIN`.
const MIN_STACK: u64 = 16 << 10;

/// # Safety
/// The offset from the thread pointer leads into glibc's `struct pthread`.
pub unsafe fn in_control_block<T>(offset: u64) -> T {
    // SAFETY: as the caller says.
    unsafe { (thread_pointer().wrapping_add(offset) as *const T).read_volatile() }
}

pub fn tid() -> u64 {
    // SAFETY: the offset is 0, or one that `find_offsets` has read.
    unsafe { in_control_block::<u32>(get(&table().tid_offset)).into() }
}

/// Learns where glibc keeps a thread's id and the bounds of its stack. The caller runs on its
/// thread's own stack.
pub fn find_offsets(sp: u64) {
    // SAFETY: the call takes no arguments.
    let tid = unsafe { kernel::call(kernel::GETTID, [0; 6]) };
    set(&table().tid_offset, arch::find_tid(tid.unwrap_or(0) as u32));

    // The main thread has no base, and the top of its stack in place of a size.
    find_bounds(|offset| holds(offset, sp) || bounds(offset) == (0, get(&table().stack_top)));
}

#[inline(always)]
fn find_bounds(are_at: impl Fn(u64) -> bool) {
    let first = arch::first_offset_of_bounds();
    let mut offsets = (0..BOUNDS_WORDS).map(|index| first.wrapping_add(8 * index));
    if let Some(offset) = offsets.find(|&offset| are_at(offset)) {
        set(&table().bounds_offset, offset);
    }
}

/// The two words at an offset in the control block, which may be a stack's base and size.
#[inline(always)]
fn bounds(offset: u64) -> (u64, u64) {
    // SAFETY: the offset is one of those that `find_bounds` tries.
    unsafe {
        (
            in_control_block(offset),
            in_control_block(offset.wrapping_add(8)),
        )
    }
}

/// Whether the words there are the base and size of a stack that has `sp` in it, and the control
/// block at its top.
#[inline(always)]
fn holds(offset: u64, sp: u64) -> bool {
    let (base, size) = bounds(offset);
    let block = thread_pointer();

    let ends_with_block = base.wrapping_add(size).wrapping_sub(block) < MIN_STACK;
    ends_with_block && base >= MIN_STACK && size >= MIN_STACK && (base..block).contains(&sp)
}

/// The top of the thread's own stack, if `sp` is on it.
#[inline(always)]
fn own_top(sp: u64) -> Option<u64> {
    let main = get(&table().stack_top);
    if main.wrapping_sub(sp) < MAIN_STACK {
        return Some(main);
    }

    // Before glibc 2.34, the main thread's bounds are set only once libpthread has started.
    if get(&table().bounds_offset) == 0 {
        find_bounds(|offset| holds(offset, sp));
    }
    let offset = get(&table().bounds_offset);
    (offset != 0 && holds(offset, sp)).then(thread_pointer)
}

/// Notes that the program is about to make memory unreadable from this page on.
#[inline(never)]
pub fn note_guard(address: u64) {
    if let Some(shared) = Shared::enter() {
        let (offset, bit) = guard_bit(address);
        shared.at::<AtomicU64>(offset).fetch_or(bit, SeqCst);
    }
}

/// The part of a stack that goes with a record, from the stack pointer up.
#[derive(Clone, Copy)]
pub struct Extent {
    /// So many bytes are sure to be readable.
    pub readable: u64,
    /// So many more pages are wanted.
    pub missing_pages: u64,
}

impl Extent {
    pub const NONE: Extent = Extent {
        readable: 0,
        missing_pages: 0,
    };

    #[inline(always)]
    pub fn above(sp: u64, shared: &Shared) -> Extent {
        const PAGE_SIZE: u64 = PAGE as u64;

        let mut page = (sp | (PAGE_SIZE - 1)) + 1;
        let Some(top) = own_top(sp) else {
            return Extent {
                readable: page - sp,
                missing_pages: FOREIGN_LENGTH / PAGE_SIZE,
            };
        };

        let end = top.min(sp + MAX_STACK as u64);
        while page < end {
            let (offset, bit) = guard_bit(page);
            if get(shared.at(offset)) & bit != 0 {
                return Extent {
                    readable: page - sp,
                    missing_pages: (end - page).div_ceil(PAGE_SIZE),
                };
            }
            page += PAGE_SIZE;
        }
        Extent {
            readable: end - sp,
            missing_pages: 0,
        }
    }

    #[inline(always)]
    pub fn copy(self, sp: u64, destination: usize) {
        if self.readable != 0 {
            // SAFETY: the source is readable, and the caller has reserved the room.
            unsafe { arch::copy(sp, destination, self.readable) };
        }
    }
}

/// What rtop needs to start unwinding.
pub struct Registers {
    pub pc: u64,
    pub sp: u64,
    pub fp: u64,
}
