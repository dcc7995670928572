//! Picking out of memory the values that may point to a tracked block, plainly or in disguise.

use crate::target::ranges::Ranges;
use rustc_hash::FxHashSet;
use std::ops::Range;

/// A pointer may lie this far before its block, as for an array that is indexed from 1.
pub const MAX_BEFORE_START: u64 = 8;
/// A user-space address has this many bits. Programs keep counters, types and NaN boxes in the
/// others.
const ADDRESS_BITS: u32 = 48;

/// The place of a pointer that is in a register, or that the kernel keeps.
pub const NOT_IN_MEMORY: u64 = 0;

/// The parts of the address space that have tracked blocks, in *granules* of 256 KiB. Every word of
/// the process is tested against them during the pause, so two cheaper tests come before the set.
pub struct Granules {
    numbers: FxHashSet<u64>,
    /// The numbers for large blocks. A target can claim one as large as its address space.
    runs: Ranges,
    /// From the lowest number to the highest. Most values fail this test.
    span: Range<u64>,
    /// Whether any number has these low bits. Most other values fail this one.
    filter: Box<[bool; Granules::FILTER_SIZE]>,
}

impl Granules {
    const BITS: u32 = 18;
    const FILTER_SIZE: usize = 1 << 16;
    /// With more granules than this, the filter would let nearly everything through anyway.
    const MAX_FILTERED: u64 = 1 << 20;
    /// A block with more granules than this goes among the runs.
    const MAX_LISTED: u64 = 64;

    pub fn new(blocks: impl Iterator<Item = Range<u64>>) -> Granules {
        let mut numbers = FxHashSet::default();
        let mut runs = Vec::new();
        for block in blocks {
            let first = block.start.saturating_sub(MAX_BEFORE_START) >> Self::BITS;
            let run = first..(block.end >> Self::BITS) + 1;
            if run.end - run.start > Self::MAX_LISTED {
                runs.push(run);
            } else {
                numbers.extend(run);
            }
        }
        let runs = Ranges::new(runs);

        let mut filter = Box::new([false; Self::FILTER_SIZE]);
        let mut span: Option<Range<u64>> = None;
        let mut covered = 0;
        let singles = numbers.iter().map(|&number| number..number + 1);
        for run in singles.chain(runs.within(&(0..u64::MAX))) {
            let so_far = span.unwrap_or(run.clone());
            span = Some(so_far.start.min(run.start)..so_far.end.max(run.end));
            covered += run.end - run.start;
            if covered <= Self::MAX_FILTERED {
                run.for_each(|number| filter[number as usize % Self::FILTER_SIZE] = true);
            }
        }
        if covered > Self::MAX_FILTERED {
            filter.fill(true);
        }

        Granules {
            numbers,
            runs,
            span: span.unwrap_or_default(),
            filter,
        }
    }

    pub fn contains(&self, address: u64) -> bool {
        let number = address >> Self::BITS;
        self.is_in_span(address)
            && self.filter[number as usize % Self::FILTER_SIZE]
            && (self.numbers.contains(&number) || self.runs.contains(number))
    }

    fn is_in_span(&self, address: u64) -> bool {
        (address >> Self::BITS).wrapping_sub(self.span.start) < self.span.end - self.span.start
    }
}

/// An aligned word whose value is near a tracked block.
#[derive(Clone, Copy)]
pub struct Pointer {
    /// Where it is, or [`NOT_IN_MEMORY`].
    pub at: u64,
    pub value: u64,
}

#[derive(Default)]
pub struct Pointers {
    /// In the order of their places.
    pub plain: Vec<Pointer>,
    /// The addresses that other values give if they are read as tagged, shifted, inverted or
    /// unaligned pointers.
    pub disguised: FxHashSet<u64>,
}

impl Pointers {
    pub fn len(&self) -> usize {
        self.plain.len() + self.disguised.len()
    }

    /// Takes in a value that is not in memory. Call it before [`Pointers::add_memory`].
    pub fn add_root(&mut self, value: u64, granules: &Granules) {
        self.add_word(NOT_IN_MEMORY, value, 0, granules);
    }

    /// Takes in the words of `bytes`, which were read at `address`. The last word is only there for
    /// the unaligned values that reach into it.
    pub fn add_memory(&mut self, address: u64, bytes: &[u8], granules: &Granules) {
        let (words, _) = bytes.as_chunks();
        for (&[word, next], at) in words.array_windows().zip((address..).step_by(8)) {
            let word = u64::from_le_bytes(word);
            let next = u64::from_le_bytes(next);
            if word != 0 || next != 0 {
                self.add_word(at, word, next, granules);
            }
        }
    }

    #[inline]
    fn add_word(&mut self, at: u64, word: u64, next: u64, granules: &Granules) {
        if granules.contains(word) {
            self.plain.push(Pointer { at, value: word });
            return;
        }

        let untagged = word & ((1 << ADDRESS_BITS) - 1);
        let unshifted = word >> (64 - ADDRESS_BITS);
        for value in [untagged, unshifted, !word, word.wrapping_neg()] {
            self.add_disguised(value, granules);
        }

        // The top byte of an address is zero. If the address is unaligned, that byte is in the next
        // word.
        if has_zero_byte(next) {
            for shift in (8..64).step_by(8) {
                self.add_disguised(word >> shift | next << (64 - shift), granules);
            }
        }
    }

    #[inline]
    fn add_disguised(&mut self, value: u64, granules: &Granules) {
        if granules.contains(value) {
            self.disguised.insert(value);
        }
    }
}

fn has_zero_byte(word: u64) -> bool {
    const ONES: u64 = u64::MAX / 0xff;
    word.wrapping_sub(ONES) & !word & (ONES << 7) != 0
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_block_of_any_size_is_covered_from_end_to_end() {
        const START: u64 = 0x5555_0000_0000;

        for size in [1, 1 << 20, 100 << 20, 1 << 46] {
            let granules = Granules::new([4096..4100, START..START + size].into_iter());
            let inside = [4096, START - 1, START + size / 2, START + size];
            assert!(inside.iter().all(|&it| granules.contains(it)), "{size}");

            let outside = [START - (1 << 20), START + size + (1 << 20), u64::MAX];
            assert!(!outside.iter().any(|&it| granules.contains(it)), "{size}");
        }
    }
}
