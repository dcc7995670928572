//! The unit headers of one `.debug_info`, read only as far as they are asked for.
//!
//! Expanding libc's compressed section would be most of a small dump, and its threads' code comes
//! early in it. In a large program, the units that no stack leads to would take most of the memory.

use crate::elf::compress::Expanding;
use crate::elf::{Reader, reader};
use bytes::Bytes;
use gimli::{
    DebugInfo, DebugInfoOffset, DebugInfoUnitHeadersIter, LittleEndian, SectionId,
    UnitSectionOffset,
};
use std::ops::Range;

pub type Header = gimli::UnitHeader<Reader>;

/// The units in the first so many bytes of a compressed section are kept as they are passed.
const KEPT: usize = 8 << 20;
/// The size of the smallest header.
const MIN_UNIT: usize = 11;

enum Source {
    Plain(DebugInfo<Reader>, DebugInfoUnitHeadersIter<Reader>),
    Packed(Expanding),
}

pub struct Headers {
    source: Source,
    /// Where each unit starts, and its header unless it was passed over.
    read: Vec<(usize, Option<Header>)>,
    /// Where the next one starts.
    end: usize,
    pub is_corrupt: bool,
}

impl Headers {
    pub fn plain(section: &DebugInfo<Reader>) -> Headers {
        Headers {
            source: Source::Plain(section.clone(), section.units()),
            read: Vec::new(),
            end: 0,
            is_corrupt: false,
        }
    }

    pub fn packed(section: Expanding) -> Headers {
        Headers {
            source: Source::Packed(section),
            read: Vec::new(),
            end: 0,
            is_corrupt: false,
        }
    }

    pub fn starting_at(&mut self, offset: DebugInfoOffset) -> Option<Header> {
        match &self.source {
            // Going from unit to unit would touch a page of each.
            Source::Plain(section, _) => section.header_from_offset(offset).ok(),
            Source::Packed(_) => {
                (self.start_around(offset)? == offset).then(|| self.around(offset))?
            }
        }
    }

    /// Where the unit starts that has this entry.
    pub fn start_around(&mut self, offset: DebugInfoOffset) -> Option<DebugInfoOffset> {
        self.around(offset)?.debug_info_offset()
    }

    fn around(&mut self, DebugInfoOffset(offset): DebugInfoOffset) -> Option<Header> {
        self.read_up_to(offset, KEPT);
        self.header(
            self.read
                .partition_point(|&(start, _)| start <= offset)
                .checked_sub(1)?,
        )
    }

    pub fn starts(&mut self) -> Vec<DebugInfoOffset> {
        self.read_up_to(usize::MAX, KEPT);
        self.read
            .iter()
            .map(|&(start, _)| DebugInfoOffset(start))
            .collect()
    }

    pub fn all(&mut self) -> impl Iterator<Item = Header> {
        self.read_up_to(usize::MAX, usize::MAX);
        (0..self.read.len()).filter_map(|index| self.header(index))
    }

    fn header(&mut self, index: usize) -> Option<Header> {
        let end = self.read.get(index + 1).map_or(self.end, |&(next, _)| next);
        if let (Source::Packed(section), (start, header @ None)) =
            (&mut self.source, &mut self.read[index])
        {
            *header = expand_unit(section, *start..end);
            self.is_corrupt |= header.is_none();
        }
        self.read[index].1.clone()
    }

    fn read_up_to(&mut self, offset: usize, kept: usize) {
        while self.end <= offset && !self.is_corrupt {
            let next = match &mut self.source {
                Source::Plain(_, headers) => headers
                    .next()
                    .ok()
                    .map(|next| next.map(|header| (header.length_including_self(), Some(header)))),
                Source::Packed(section) if self.end == section.size => Some(None),
                Source::Packed(section) => {
                    unit_length(section, self.end).map(|length| Some((length, None)))
                }
            };
            self.is_corrupt = next.is_none();
            let Some((length, header)) = next.flatten() else {
                return;
            };
            self.read.push((self.end, header));
            self.end += length;
            if self.end <= kept {
                self.header(self.read.len() - 1);
            }
        }
    }
}

fn unit_length(section: &mut Expanding, start: usize) -> Option<usize> {
    let length = match u32::from_le_bytes(*section.read(start..start + 4)?.first_chunk()?) {
        u32::MAX => usize::from_le_bytes(*section.read(start + 4..start + 12)?.first_chunk()?)
            .checked_add(12)?,
        length => length as usize + 4,
    };
    (MIN_UNIT..=section.size - start)
        .contains(&length)
        .then_some(length)
}

fn expand_unit(section: &mut Expanding, range: Range<usize>) -> Option<Header> {
    let (offset, bytes) = (range.start, Bytes::from(section.read(range)?));
    let alone = DebugInfo::new(&bytes, LittleEndian)
        .header_from_offset(DebugInfoOffset(0))
        .ok()?;
    Some(Header::new(
        alone.encoding(),
        alone.unit_length(),
        alone.type_(),
        alone.debug_abbrev_offset(),
        SectionId::DebugInfo,
        UnitSectionOffset(offset),
        reader(bytes.slice_ref(bytes.get(alone.header_size()..)?)),
    ))
}
