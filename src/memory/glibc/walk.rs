//! Going from chunk to chunk through a heap that may be changing, or corrupt.

use super::arenas::{Arenas, Heap};
use super::{FLAGS, HEADER, IS_MMAPPED, MIN_CHUNK, NON_MAIN_ARENA, PREV_INUSE};
use crate::memory::WORD;
use crate::memory::report::Amount;
use crate::memory::scanner::{Outside, Scanner};
use crate::sys::page_size;
use crate::sys::pagemap::PageState;
use std::ops::Range;

/// How often the walk of one heap goes on because the heap has grown meanwhile.
const MAX_CATCH_UPS: usize = 16;
/// So many good headers in a row are taken for real ones.
const CHAIN_LENGTH: usize = 6;
const MAX_FAULTS: usize = 100;

/// A header that cannot be right.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Fault {
    /// Where its size is, and what that reads.
    pub address: u64,
    pub value: u64,
    /// The address and the size of the block before it, if that is in use.
    pub after: Option<(u64, u64)>,
}

/// What the walks of all heaps have found, besides the blocks.
#[derive(Default)]
pub struct Walk {
    /// The free chunks between blocks.
    pub stranded: Amount,
    /// The free chunks at the ends of heaps.
    pub top: Amount,
    /// The bytes of the heaps that the walks have passed.
    pub covered: u64,
    /// The bytes between a bad header and the next good one.
    pub inconsistent: u64,
    pub faults: Vec<Fault>,
    /// The memory in which no chunks could be told apart.
    pub skipped: Vec<Outside>,
}

enum Chunk {
    Used(u64),
    Free(u64),
    Top(u64),
    /// The end of a heap, or the start of memory that the program has taken with `sbrk` itself.
    Fence,
    Bad(u64),
    Unread,
}

/// The walk of one heap.
struct Walker<'a, 'b> {
    scanner: &'a mut Scanner<'b>,
    heap: Heap,
    /// The top chunk, if the heap's end does not tell it.
    top: Option<u64>,
    last_block: Option<Range<u64>>,
}

impl Walk {
    /// `limit` is where the heap's memory can end at most. Returns where it has ended.
    pub fn heap(&mut self, scanner: &mut Scanner, arenas: &Arenas, heap: Heap, limit: u64) -> u64 {
        scanner.cursor.limit = limit;
        let mut at = heap.chunks.start;
        let mut walker = Walker::new(scanner, heap, None);
        let mut catch_ups = 0;

        loop {
            let mut chunk = walker.chunk_at(at);
            if matches!(chunk, Chunk::Top(_) | Chunk::Bad(_)) && catch_ups < MAX_CATCH_UPS {
                let reader = walker.scanner.cursor.reader;
                let end = arenas.end_of(&walker.heap, reader);
                if let Some(end) = end.filter(|&end| end > at && end <= limit) {
                    catch_ups += usize::from(end != walker.heap.chunks.end);
                    walker.heap.chunks.end = end;
                }
                walker.scanner.cursor.forget();
                chunk = walker.chunk_at(at);
            }

            at = self.take(&mut walker, at, chunk);
            if at.saturating_add(MIN_CHUNK) > walker.heap.chunks.end {
                break;
            }
        }

        let Heap { chunks, info } = &walker.heap;
        self.covered += chunks.end.saturating_sub(info.unwrap_or(chunks.start));
        walker.scanner.seen.blocks.end_span();
        chunks.end
    }

    /// Walks a piece of a scattered main arena, if `range` starts with one. Returns where it ends.
    pub fn piece(&mut self, scanner: &mut Scanner, range: Range<u64>, top: u64) -> Option<u64> {
        let mut at = range.start;
        let heap = Heap {
            chunks: range.clone(),
            info: None,
        };
        let mut walker = Walker::new(scanner, heap, Some(top));
        if walker.scanner.cursor.pair(at)?[0] != 0 || !walker.starts_chain(at) {
            return None;
        }

        while at < range.end {
            match walker.chunk_at(at) {
                chunk @ (Chunk::Used(_) | Chunk::Free(_)) => at = self.take(&mut walker, at, chunk),
                chunk @ Chunk::Top(_) => {
                    at = self.take(&mut walker, at, chunk);
                    break;
                }
                _ => break,
            }
        }

        let end = at.next_multiple_of(page_size());
        self.covered += end - range.start;
        walker.scanner.seen.blocks.end_span();
        (end > range.start).then_some(end)
    }

    /// Counts a chunk, and returns where the next one is.
    fn take(&mut self, walker: &mut Walker, at: u64, chunk: Chunk) -> u64 {
        let last_block = walker.last_block.take();
        match chunk {
            Chunk::Used(size) => {
                let block = at + HEADER..at + size + WORD;
                walker.last_block = Some(block.clone());
                walker.scanner.add_block(block.clone(), [block].into_iter());
                at + size
            }
            Chunk::Free(size) => {
                self.stranded += walker.free_amount(at..at + size);
                at + size
            }
            Chunk::Top(size) => {
                self.top += walker.free_amount(at..at + size);
                at + size
            }

            Chunk::Bad(value) => {
                if self.faults.len() < MAX_FAULTS {
                    self.faults.push(Fault {
                        address: at + WORD,
                        value,
                        after: last_block.map(|it| (it.start, it.end - it.start)),
                    });
                }
                let next = self.skip(walker, at);
                self.inconsistent += next - at;
                next
            }
            Chunk::Fence | Chunk::Unread => self.skip(walker, at),
        }
    }

    /// Looks for the next chunk. The memory before it may still hold the only pointer to a block.
    fn skip(&mut self, walker: &mut Walker, from: u64) -> u64 {
        let end = walker.heap.chunks.end;
        let mut at = from + HEADER;
        while at < end {
            if walker.scanner.cursor.seek(at) != PageState::Resident {
                at = (at + 1).next_multiple_of(page_size());
            } else if walker.starts_chain(at) {
                break;
            } else {
                at += HEADER;
            }
        }

        let at = at.min(end).max(from + HEADER);
        self.skipped.push(walker.scanner.scan_outside(from..at));
        at
    }
}

impl<'a, 'b> Walker<'a, 'b> {
    fn new(scanner: &'a mut Scanner<'b>, heap: Heap, top: Option<u64>) -> Walker<'a, 'b> {
        Walker {
            scanner,
            heap,
            top,
            last_block: None,
        }
    }

    /// The size in a header, if a chunk at this address can have that header.
    fn size_in(&self, head: u64, at: u64) -> Option<u64> {
        let foreign = IS_MMAPPED | self.heap.info.map_or(NON_MAIN_ARENA, |_| 0);
        let size = head & !FLAGS;
        let fits = (MIN_CHUNK..=self.heap.chunks.end.saturating_sub(at)).contains(&size);
        (fits && size.is_multiple_of(HEADER) && head & foreign == 0).then_some(size)
    }

    fn is_top(&self, at: u64, size: u64) -> bool {
        let ends_heap = at + size == self.heap.chunks.end;
        self.top.map_or(ends_heap, |top| top == at)
    }

    fn chunk_at(&mut self, at: u64) -> Chunk {
        let state = self.scanner.cursor.seek(at);
        let head = match self.scanner.cursor.pair(at) {
            Some([_, head]) => head,
            None if state == PageState::Swapped => return Chunk::Unread,
            None => 0,
        };
        let Some(size) = self.size_in(head, at) else {
            return match head & !FLAGS {
                HEADER => Chunk::Fence,
                _ if state == PageState::Absent => Chunk::Unread,
                _ => Chunk::Bad(head),
            };
        };
        if self.is_top(at, size) {
            return Chunk::Top(size);
        }

        // If the next header is destroyed, the next step finds that.
        match self.scanner.cursor.pair(at + size) {
            Some([before, next]) if next & PREV_INUSE == 0 && before == size => Chunk::Free(size),
            Some(_) => Chunk::Used(size),
            None => Chunk::Unread,
        }
    }

    fn starts_chain(&self, mut at: u64) -> bool {
        let mut last_size = None;
        for _ in 0..CHAIN_LENGTH {
            let Some([before, head]) = self.scanner.cursor.pair(at) else {
                return false;
            };
            if head & PREV_INUSE == 0 && last_size != Some(before) {
                return false;
            }
            let Some(size) = self.size_in(head, at) else {
                let is_last_fence =
                    head & !FLAGS == HEADER && (at + MIN_CHUNK).is_multiple_of(page_size());
                return is_last_fence && last_size.is_some();
            };
            if self.is_top(at, size) {
                return true;
            }
            last_size = Some(size);
            at += size;
        }
        true
    }

    fn free_amount(&mut self, mut range: Range<u64>) -> Amount {
        let mut amount = Amount {
            blocks: 1,
            bytes: range.end - range.start,
            resident_bytes: 0,
        };
        while !range.is_empty() {
            let end = range
                .end
                .min((range.start + 1).next_multiple_of(page_size()));
            if self.scanner.cursor.seek(range.start) == PageState::Resident {
                amount.resident_bytes += end - range.start;
            }
            range.start = end;
        }
        amount
    }
}
