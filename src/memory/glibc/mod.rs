//! glibc's allocator, from 2.17 on, read without its symbols.
//!
//! Its memory is a row of *chunks*. Each starts with two words: the size of the chunk before it, if
//! that one is free, and its own size with some flags. A block is the rest of its chunk, and the
//! first word of the next.

mod arenas;
mod caches;
mod walk;

pub use arenas::{Arenas, find_arenas};
pub use caches::Cached;
pub use walk::{Fault, Walk};

use super::WORD;
use crate::sys::page_size;
use std::ops::Range;

/// The two words at the start of a chunk. Chunks are aligned to this too.
const HEADER: u64 = 2 * WORD;
const MIN_CHUNK: u64 = 2 * HEADER;

/// The flags in a chunk's size.
const PREV_INUSE: u64 = 1;
const IS_MMAPPED: u64 = 2;
const NON_MAIN_ARENA: u64 = 4;
const FLAGS: u64 = PREV_INUSE | IS_MMAPPED | NON_MAIN_ARENA;

/// What a word at `place` leads to, if it is a link of a free list. Since 2.32, those are XORed with
/// the number of their own page.
pub fn reveal_link(word: u64, place: u64) -> Option<u64> {
    Some(word ^ (place >> 12)).filter(|link| link.is_multiple_of(HEADER))
}

/// Whether a pointer with this offset into a block is more likely the allocator's own pointer to the
/// next chunk. Those stay behind in blocks that have been free.
pub fn is_next_chunk(offset: u64, block_size: u64) -> bool {
    offset + WORD == block_size && offset.is_multiple_of(HEADER)
}

/// The block of a chunk that has pages of its own, if `header` at the start of a page is one's.
pub fn mapped_block(page: u64, header: [u64; 2]) -> Option<Range<u64>> {
    let [before, head] = header;
    let size = head & !FLAGS;

    // Since 2.43, the size leaves out the room of a header at the end.
    let length = size.checked_next_multiple_of(page_size())?;
    let is_whole_pages = size > 0 && [0, HEADER].contains(&(length - size));
    let end = page.checked_add(length)?;
    (before <= 1 && head & FLAGS == IS_MMAPPED && is_whole_pages).then_some(page + HEADER..end)
}
