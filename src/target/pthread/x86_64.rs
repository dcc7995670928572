//! On x86-64, the thread pointer holds the address of the control block, and the thread-locals lie just
//! below that.

use super::Words;
use crate::elf::Segment;
use std::ops::Range;

/// glibc's block is at most this large.
pub const GLIBC_MAX_SIZE: usize = 2560;
/// `header.self`, which points to the block itself. It has not moved since glibc 2.4.
const GLIBC_SELF: u64 = 16;
/// `tid`, the id that the thread has in its own pid namespace.
pub const GLIBC_TID: u64 = 0x2d0;
/// `joinstate`, from glibc 2.43 on.
pub const GLIBC_JOIN_STATE: u64 = 0x628;
/// `robust_head`, the head of the list of robust mutexes. It has not moved since glibc 2.4.
pub const GLIBC_ROBUST_HEAD: u64 = 0x2e0;

/// `next` in musl's block. With one thread, it and the word before it point to the block itself.
const MUSL_NEXT: u64 = 24;
/// `tid` in musl's block.
pub const MUSL_TID: u64 = 0x30;

/// Where the pointer to the thread's table of blocks of thread-locals is, from the thread pointer.
pub const TABLE_OF_LOCALS: u64 = 8;

/// Every C library begins the control block with its own address.
fn points_to_itself(block: u64, offset: u64, word: &impl Words) -> bool {
    word(block.wrapping_add(offset)) == Some(block)
}

/// Whether one of glibc's blocks can start there.
pub fn is_glibc_block(block: u64, word: impl Words) -> bool {
    points_to_itself(block, 0, &word) && points_to_itself(block, GLIBC_SELF, &word)
}

/// The offset of the thread's id in this block, which either library may have made.
pub fn tid_offset(block: u64, word: impl Words) -> Option<u64> {
    if points_to_itself(block, GLIBC_SELF, &word) && !points_to_itself(block, MUSL_NEXT, &word) {
        Some(GLIBC_TID)
    } else {
        points_to_itself(block, 0, &word).then_some(MUSL_TID)
    }
}

/// The thread pointer of the thread that has this control block. `None` if it is no such block.
pub fn thread_pointer_of(block: u64, word: impl Words) -> Option<u64> {
    points_to_itself(block, 0, &word).then_some(block)
}

pub fn block_of(thread_pointer: u64, _: impl Words) -> Option<u64> {
    Some(thread_pointer)
}

/// Whether a thread-local can be at this distance from the thread pointer.
pub fn is_distance_of_local(distance: u64) -> bool {
    (distance as i64) < 0
}

/// The start of the main program's thread-locals, which this segment describes.
pub fn locals_of_program(thread_pointer: u64, segment: &Segment) -> Option<u64> {
    let end = segment.address.checked_add(segment.memory_size)?;
    let size = end.checked_next_multiple_of(segment.align.max(1))? - segment.address;
    thread_pointer.checked_sub(size)
}

/// The memory from the main program's thread-locals to the far end of the control block.
pub fn with_block(locals: Range<u64>, block: u64) -> Range<u64> {
    locals.start..block.saturating_add(GLIBC_MAX_SIZE as u64)
}
