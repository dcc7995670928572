//! Looking through memory for pointers into the heap, and for signs of what it holds.

use super::WORD;
use super::blocks::{Blocks, Look};
use super::glibc;
use super::pages::{Cursor, words_of};
use super::pointers::{self, Pointer, PointerWriter};
use crate::arch::without_tag;
use crate::sys::pagemap::PageState;
use crate::target::maps::Mapping;
use crate::target::ranges::Ranges;
use rustc_hash::FxHashMap;
use std::ops::Range;

/// How far beyond a mapping a pointer may lead, since the heap grows while we read it.
const GROWTH: u64 = 256 << 20;
/// The most different addresses in files that are remembered as possible vtables.
const MAX_ADDRESSES: usize = 1 << 20;

/// Memory outside the blocks, with the pointers into the heap that it had.
pub struct Outside {
    pub start: u64,
    pointer_list: Vec<u8>,
}

impl Outside {
    pub fn of_registers(values: impl Iterator<Item = u64>) -> Outside {
        let (mut writer, mut pointer_list) = (PointerWriter::new(0), Vec::new());
        for value in values.map(without_tag) {
            writer.push(Pointer { offset: 0, value }, &mut pointer_list);
        }
        Outside {
            start: 0,
            pointer_list,
        }
    }

    pub fn pointers(&self) -> impl Iterator<Item = Pointer> {
        pointers::read(self.start, &self.pointer_list)
    }
}

/// What a scan has gathered.
#[derive(Default)]
pub struct Sightings {
    pub blocks: Blocks,
    /// The addresses in files with which blocks start, in the order of their [`Look`]s.
    pub first_words: Vec<u64>,
    /// How often each address in a file was seen by [`Scanner::count_addresses`].
    pub address_counts: FxHashMap<u64, u64>,
    /// The bytes that were left in swap.
    pub swapped: u64,
}

pub struct Scanner<'a> {
    pub cursor: Cursor<'a>,
    pub seen: Sightings,
    /// Where blocks may be.
    heap: Ranges,
    /// Where vtables may be.
    files: Ranges,
    looks: FxHashMap<u64, Look>,
}

impl<'a> Scanner<'a> {
    /// `budget` is how much of our own memory the blocks may take.
    pub fn new(cursor: Cursor<'a>, mappings: &[Mapping], budget: u64) -> Scanner<'a> {
        let anonymous = mappings.iter().filter(|it| it.file.is_none());
        let files = mappings.iter().filter(|it| it.file.is_some());
        let files = files.filter(|it| !it.is_shared_memory());
        let grown = |it: &Mapping| it.range.start..it.range.end.saturating_add(GROWTH);
        Scanner {
            cursor,
            seen: Sightings {
                blocks: Blocks::within(budget),
                ..Sightings::default()
            },
            heap: Ranges::new(anonymous.map(grown)),
            files: Ranges::new(files.map(|it| it.range.clone())),
            looks: FxHashMap::default(),
        }
    }

    /// Adds a block, of which only `parts` can be resident.
    pub fn add_block(&mut self, range: Range<u64>, parts: impl Iterator<Item = Range<u64>>) {
        let mut list = std::mem::take(&mut self.seen.blocks.pointer_list);
        let mut writer = PointerWriter::new(range.start);

        let (look, link) = self.look_at(range.clone());
        if let Some(value) = link {
            writer.push(Pointer { offset: 0, value }, &mut list);
        }
        let mut absent = range.end - range.start;
        for part in parts {
            absent -= self.scan(range.start, part, &mut writer, &mut list);
        }

        self.seen.blocks.pointer_list = list;
        self.seen.blocks.push(range, look, absent);
    }

    pub fn scan_outside(&mut self, range: Range<u64>) -> Outside {
        let start = range.start.next_multiple_of(WORD);
        let mut pointer_list = Vec::new();
        let mut writer = PointerWriter::new(start);
        self.scan(start, start..range.end, &mut writer, &mut pointer_list);
        Outside {
            start,
            pointer_list,
        }
    }

    /// Lists the pointers in a range, by their offsets from `base`. Returns how many of its bytes
    /// are resident.
    fn scan(
        &mut self,
        base: u64,
        mut range: Range<u64>,
        writer: &mut PointerWriter,
        list: &mut Vec<u8>,
    ) -> u64 {
        let mut resident = 0;
        while !range.is_empty() {
            let piece = self.cursor.piece(range.clone());
            let length = piece.bytes.len() as u64;
            match piece.state {
                PageState::Resident => {
                    resident += length;
                    let offsets = (piece.start - base..).step_by(WORD as usize);
                    for (offset, value) in offsets.zip(words_of(piece.bytes).map(without_tag)) {
                        if self.heap.contains(value) {
                            writer.push(Pointer { offset, value }, list);
                        }
                    }
                }
                PageState::Swapped => self.seen.swapped += length,
                PageState::Absent if length == 0 => break,
                PageState::Absent => {}
            }
            range.start += length;
        }
        resident
    }

    /// Counts the words of a range that lead into files.
    pub fn count_addresses(&mut self, range: Range<u64>) {
        let counts = &mut self.seen.address_counts;
        for word in words_of(self.cursor.piece(range).bytes) {
            if word.is_multiple_of(WORD)
                && self.files.contains(word)
                && (counts.len() < MAX_ADDRESSES || counts.contains_key(&word))
            {
                *counts.entry(word).or_default() += 1;
            }
        }
    }

    /// With the link, if the block starts with one of a free list.
    fn look_at(&mut self, range: Range<u64>) -> (Look, Option<u64>) {
        let start = range.start;
        let bytes = self.cursor.piece(range).bytes;
        let first = words_of(bytes).next().unwrap_or(0);

        // A plain pointer may reveal an address near itself, but a link is seldom aligned as well.
        if let Some(link) = glibc::reveal_link(first, start)
            && (link == 0 || self.heap.contains(link))
            && !(first.is_multiple_of(WORD)
                && (self.heap.contains(first) || self.files.contains(first)))
        {
            return (Look::LINKED, Some(link));
        }
        if !first.is_multiple_of(WORD) || !self.files.contains(first) {
            return (
                if is_text(bytes) {
                    Look::TEXT
                } else {
                    Look::PLAIN
                },
                None,
            );
        }

        let addresses = &mut self.seen.first_words;
        if addresses.len() >= MAX_ADDRESSES && !self.looks.contains_key(&first) {
            return (Look::PLAIN, None);
        }
        let new_look = || {
            addresses.push(first);
            Look::of_address(addresses.len() - 1)
        };
        (*self.looks.entry(first).or_insert_with(new_look), None)
    }
}

/// Whether a block starts with a string, or has a long one after a header.
fn is_text(bytes: &[u8]) -> bool {
    const PLACES: [Range<usize>; 2] = [0..8, 64..160];

    let is_printable = |&byte: &u8| matches!(byte, b' '..=b'~' | b'\t' | b'\n' | b'\r' | 0x80..);
    let is_run = |run: &[u8]| {
        // The run may end within a character.
        let is_cut_short = |error: std::str::Utf8Error| error.error_len().is_none();
        run.iter().all(is_printable) && str::from_utf8(run).err().is_none_or(is_cut_short)
    };
    PLACES
        .into_iter()
        .any(|place| bytes.get(place).is_some_and(is_run))
}
