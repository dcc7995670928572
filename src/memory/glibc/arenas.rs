//! Finding the arenas, and the memory of each.
//!
//! The fields at the start of `struct malloc_state` differ between versions. From `top` on they do
//! not, so an arena is known here by the address of its bins.

use super::{FLAGS, HEADER, MIN_CHUNK};
use crate::memory::WORD;
use crate::memory::pages::{PageReader, words_of};
use crate::sys::page_size;
use std::ops::Range;

/// Offsets from the bins.
const TOP_BEFORE: u64 = 2 * WORD;
const LAST_BIN: u64 = 252 * WORD;
const NEXT: u64 = 256 * WORD;
/// `attached_threads`, or `system_mem` in a version that has no such count.
const AFTER_LINKS: u64 = NEXT + 2 * WORD;
/// How far the bins can be from the arena's start. Versions before 2.43 have ten fast bins there.
const BINS_OFFSETS: Range<u64> = 3 * WORD..16 * WORD;
const FAST_BINS: usize = 10;
/// In the arena's flags, which are the upper half of its first word.
const NONCONTIGUOUS: u64 = 2 << 32;

/// The heaps of an arena other than the main one are aligned to one of these. The last two are for
/// the tunable `hugetlb`.
const HEAP_ALIGNMENTS: [u64; 3] = [64 << 20, 8 << 20, 4 << 30];
const MAX_ARENAS: usize = 1 << 14;
const MAX_HEAPS: usize = 1 << 20;
/// How much of one data segment is searched for the main arena.
const MAX_SEARCHED: u64 = 64 << 20;
/// How often fields are read, if they change in between.
const ATTEMPTS: usize = 100;

pub struct Arenas {
    /// The address of each arena's bins, the main arena's first.
    all: Vec<u64>,
    bins_offset: u64,
    /// The offset of `system_mem` from the bins.
    size_offset: u64,
}

/// A row of chunks.
#[derive(Clone)]
pub struct Heap {
    pub chunks: Range<u64>,
    /// Its `heap_info`. The main arena's heap has none.
    pub info: Option<u64>,
}

/// Searches a module's data for the main arena. There is none if glibc has never allocated.
///
/// The last bin is never used, and an empty bin holds twice the address of a chunk whose links it
/// would be. The list of arenas then has to lead back to where that puts the arena.
pub fn find_arenas(reader: &PageReader, data: Range<u64>) -> Option<Arenas> {
    let page = page_size();
    let end = data.end.min(data.start.saturating_add(MAX_SEARCHED));

    for start in (data.start - data.start % page..end).step_by(page as usize) {
        let bytes = reader.bytes(start, page).unwrap_or_default();
        for (place, word) in (start..).step_by(WORD as usize).zip(words_of(&bytes)) {
            if word.wrapping_add(HEADER) == place
                && let Some(bins) = place.checked_sub(LAST_BIN)
                && let Some(arenas) = arenas_from(reader, bins)
            {
                return Some(arenas);
            }
        }
    }
    None
}

fn arenas_from(reader: &PageReader, bins: u64) -> Option<Arenas> {
    // The count of threads is far less than the least that an arena takes from the kernel.
    let [next, _, count_or_size] = reader.words(bins + NEXT)?;
    let has_count = count_or_size < 0x8000 || !count_or_size.is_multiple_of(HEADER);
    let size_offset = AFTER_LINKS + if has_count { WORD } else { 0 };

    BINS_OFFSETS.step_by(WORD as usize).find_map(|bins_offset| {
        let mut all = vec![bins];
        let mut other = next.checked_add(bins_offset)?;
        while other != bins {
            let [last_bin, _, _, _, next] = reader.words(other.checked_add(LAST_BIN)?)?;
            let is_arena = last_bin == other + LAST_BIN - HEADER;
            if !is_arena || other.abs_diff(bins) < NEXT || all.len() >= MAX_ARENAS {
                return None;
            }
            all.push(other);
            other = next.checked_add(bins_offset)?;
        }
        (bins > bins_offset).then_some(Arenas {
            all,
            bins_offset,
            size_offset,
        })
    })
}

impl Arenas {
    pub fn count(&self) -> usize {
        self.all.len()
    }

    fn struct_of(&self, bins: u64) -> Range<u64> {
        bins - self.bins_offset..bins + self.size_offset + 2 * WORD
    }

    /// Where the main arena is, among the library's variables.
    pub fn main_struct(&self) -> Range<u64> {
        self.struct_of(self.all[0])
    }

    /// The main arena's last chunk, which is always free.
    pub fn main_top(&self, reader: &PageReader) -> Option<u64> {
        reader.word(self.all[0] - TOP_BEFORE)
    }

    /// Whether `brk` has failed, so that the main arena's memory is in mappings that nothing lists.
    pub fn is_scattered(&self, reader: &PageReader) -> bool {
        let flags = reader.word(self.main_struct().start);
        flags.is_some_and(|flags| flags & NONCONTIGUOUS != 0)
    }

    /// What all the arenas have taken from the kernel.
    pub fn system_bytes(&self, reader: &PageReader) -> u64 {
        let sizes = self.all.iter();
        let sizes = sizes.filter_map(|bins| reader.word(bins + self.size_offset));
        sizes.fold(0, u64::saturating_add)
    }

    /// The first chunk of each fast bin.
    pub fn fast_chunks(&self, reader: &PageReader) -> Vec<u64> {
        let before = TOP_BEFORE + FAST_BINS as u64 * WORD;
        let with_fast_bins = self.all.iter().filter(|_| self.bins_offset > before);
        let heads = with_fast_bins.filter_map(|bins| reader.words::<FAST_BINS>(bins - before));
        heads.flatten().filter(|&chunk| chunk != 0).collect()
    }

    /// `brk_heap` is the mapping that the kernel calls `[heap]`.
    pub fn heaps(&self, reader: &PageReader, brk_heap: Option<Range<u64>>) -> Vec<Heap> {
        let mut heaps = Vec::new();
        if !self.is_scattered(reader) {
            let chunks = self.main_chunks(reader, brk_heap);
            heaps.extend(chunks.map(|chunks| Heap { chunks, info: None }));
        }
        for &bins in &self.all[1..] {
            self.add_heaps(reader, bins, &mut heaps);
        }
        heaps
    }

    /// Where a heap ends now.
    pub fn end_of(&self, heap: &Heap, reader: &PageReader) -> Option<u64> {
        match heap.info {
            Some(info) => info.checked_add(reader.word(info + 2 * WORD)?),
            None => Some(self.main_chunks(reader, None)?.end),
        }
    }

    /// The heap ends with the top chunk, and is as long as the arena says. An overflow often destroys
    /// the size of that very chunk, and then the mapping tells the end.
    fn main_chunks(&self, reader: &PageReader, mapping: Option<Range<u64>>) -> Option<Range<u64>> {
        let read = || {
            let size = reader.word(self.all[0] + self.size_offset)?;
            let top = self.main_top(reader)?;
            let top_size = reader
                .word(top.checked_add(WORD)?)
                .map(|head| head & !FLAGS);

            let by_top = top_size.filter(|it| (MIN_CHUNK..=size).contains(it));
            let by_top = by_top.and_then(|top_size| top.checked_add(top_size));
            let by_top = by_top.filter(|end| end.is_multiple_of(page_size()));
            let end = by_top.or_else(|| Some(mapping.as_ref()?.end).filter(|&end| end > top))?;
            Some(end.checked_sub(size)?.next_multiple_of(HEADER)..end)
        };
        (0..ATTEMPTS).find_map(|_| read().filter(|it| read().is_some_and(|again| again == *it)))
    }

    /// Each heap starts with a `heap_info`: the arena, the heap before it, and its size. In the first
    /// heap, the arena follows that.
    fn add_heaps(&self, reader: &PageReader, bins: u64, heaps: &mut Vec<Heap>) -> Option<()> {
        let arena = self.struct_of(bins);
        let info_size = arena.start % page_size();

        let top = reader.word(bins - TOP_BEFORE)?;
        let mut starts = HEAP_ALIGNMENTS.into_iter().map(|size| top - top % size);
        let mut info = starts.find(|&start| reader.word(start) == Some(arena.start))?;

        while heaps.len() < MAX_HEAPS {
            let [owner, previous, size] = reader.words(info)?;
            let is_known = heaps.iter().any(|heap| heap.info == Some(info));
            if owner != arena.start || is_known {
                break;
            }

            let is_first = info + info_size == arena.start;
            let start = if is_first {
                arena.end
            } else {
                info + info_size
            };
            heaps.push(Heap {
                chunks: start.next_multiple_of(HEADER)..info.checked_add(size)?,
                info: Some(info),
            });
            info = previous;
        }
        Some(())
    }
}
