//! On aarch64, the control block ends at the thread pointer, and its size differs with each release. Two
//! words follow, and then the thread-locals. glibc's block does not point to itself.

use super::Words;
use crate::elf::Segment;
use std::ops::Range;

/// glibc's block is at most this large, and at least that.
pub const GLIBC_MAX_SIZE: usize = 2560;
const GLIBC_MIN_SIZE: u64 = 1280;
const GLIBC_ALIGNMENT: usize = 16;
/// `tid`, the id that the thread has in its own pid namespace.
pub const GLIBC_TID: u64 = 0xd0;
/// `joinstate`, from glibc 2.43 on.
pub const GLIBC_JOIN_STATE: u64 = 0x428;
/// `robust_head`, the head of the list of robust mutexes.
pub const GLIBC_ROBUST_HEAD: u64 = 0xe0;
/// Its field `futex_offset`, and what that holds in every thread: the distance from a mutex's link to
/// its futex.
const GLIBC_FUTEX_OFFSET: u64 = GLIBC_ROBUST_HEAD + 8;
const LINK_TO_FUTEX: i64 = -32;

/// `tid` in musl's block, which starts with its own address.
pub const MUSL_TID: u64 = 0x20;

/// Where the pointer to the thread's table of blocks of thread-locals is, from the thread pointer.
pub const TABLE_OF_LOCALS: u64 = 0;
/// The two words at the thread pointer.
const HEADER_SIZE: u64 = 16;
/// The offset of the first block's address in glibc's table.
const FIRST_IN_TABLE: u64 = 16;
/// Thread-locals that are further than this from the thread pointer are not found by their distance.
const MAX_DISTANCE: u64 = 4 << 20;

/// Whether one of glibc's blocks can start there.
pub fn is_glibc_block(block: u64, word: impl Words) -> bool {
    word(block.wrapping_add(GLIBC_FUTEX_OFFSET)) == Some(LINK_TO_FUTEX as u64)
}

/// The offset of the thread's id in this block, which either library may have made.
pub fn tid_offset(block: u64, word: impl Words) -> Option<u64> {
    if word(block) == Some(block) {
        Some(MUSL_TID)
    } else {
        is_glibc_block(block, word).then_some(GLIBC_TID)
    }
}

fn sizes() -> impl Iterator<Item = u64> {
    (GLIBC_MIN_SIZE..=GLIBC_MAX_SIZE as u64).step_by(GLIBC_ALIGNMENT)
}

/// The thread pointer of the thread that has this control block. `None` if it is not glibc's.
///
/// The word at the thread pointer leads to a table, whose first entry leads back to the first aligned
/// address after the header.
pub fn thread_pointer_of(block: u64, word: impl Words) -> Option<u64> {
    let leads_back = |pointer: u64| {
        let table = word(pointer).filter(|&table| table != 0)?;
        let distance = word(table.wrapping_add(FIRST_IN_TABLE))?.wrapping_sub(pointer);
        let is_aligned = distance.is_power_of_two() && pointer.is_multiple_of(distance);
        Some(is_aligned && (HEADER_SIZE..MAX_DISTANCE).contains(&distance))
    };

    let mut candidates = sizes().map(|size| block.wrapping_add(size));
    is_glibc_block(block, &word).then(|| candidates.find(|&it| leads_back(it) == Some(true)))?
}

/// glibc's control block of the thread that has this thread pointer.
pub fn block_of(thread_pointer: u64, word: impl Words) -> Option<u64> {
    let mut candidates = sizes().filter_map(|size| thread_pointer.checked_sub(size));
    candidates.find(|&block| is_glibc_block(block, &word))
}

/// Whether a thread-local can be at this distance from the thread pointer. It has to be told from an
/// address, and a program's heap can start just above 4 MiB.
pub fn is_distance_of_local(distance: u64) -> bool {
    (HEADER_SIZE..MAX_DISTANCE).contains(&distance)
}

/// The start of the main program's thread-locals, which this segment describes.
pub fn locals_of_program(thread_pointer: u64, segment: &Segment) -> Option<u64> {
    thread_pointer.checked_add(HEADER_SIZE.checked_next_multiple_of(segment.align.max(1))?)
}

/// The memory from the main program's thread-locals to the far end of the control block.
pub fn with_block(locals: Range<u64>, block: u64) -> Range<u64> {
    block..locals.end
}
