//! The unit headers of one `.debug_info`, read only as far as they are asked for.
//!
//! Expanding libc's compressed section would be most of a small dump, and its threads' code comes early in it.

use crate::module::compress::Expanding;
use crate::unwind::cfi::Bytes;
use gimli::{DebugInfo, DebugInfoOffset, DebugInfoUnitHeadersIter, LittleEndian, SectionId, UnitSectionOffset};

pub type Header = gimli::UnitHeader<Bytes>;

enum Source {
    Plain(DebugInfo<Bytes>, DebugInfoUnitHeadersIter<Bytes>),
    Packed(Expanding),
}

pub struct Headers {
    source: Source,
    read: Vec<Header>,
    /// Where the next one starts.
    end: usize,
    pub is_corrupt: bool,
}

impl Headers {
    pub fn plain(section: DebugInfo<Bytes>) -> Headers {
        Headers { source: Source::Plain(section, section.units()), read: Vec::new(), end: 0, is_corrupt: false }
    }

    pub fn packed(section: Expanding) -> Headers {
        Headers { source: Source::Packed(section), read: Vec::new(), end: 0, is_corrupt: false }
    }

    pub fn starting_at(&mut self, offset: DebugInfoOffset) -> Option<Header> {
        match &self.source {
            // Going from unit to unit would touch a page of each.
            Source::Plain(section, _) => section.header_from_offset(offset).ok(),
            Source::Packed(_) => (self.start_around(offset)? == offset).then(|| self.around(offset))?,
        }
    }

    /// Where the unit starts that has this entry.
    pub fn start_around(&mut self, offset: DebugInfoOffset) -> Option<DebugInfoOffset> {
        self.around(offset)?.debug_info_offset()
    }

    fn around(&mut self, DebugInfoOffset(offset): DebugInfoOffset) -> Option<Header> {
        self.read_up_to(offset);
        Some(self.read[self.read.partition_point(|header| header.offset().0 <= offset).checked_sub(1)?])
    }

    pub fn all(&mut self) -> &[Header] {
        self.read_up_to(usize::MAX);
        &self.read
    }

    fn read_up_to(&mut self, offset: usize) {
        while self.end <= offset && !self.is_corrupt {
            let next = match &mut self.source {
                Source::Plain(_, headers) => headers.next().ok(),
                Source::Packed(section) if section.is_over() => Some(None),
                Source::Packed(section) => expand_unit(section, self.end).map(Some),
            };
            self.is_corrupt = next.is_none();
            let Some(header) = next.flatten() else { return };
            self.end += header.length_including_self();
            self.read.push(header);
        }
    }
}

fn expand_unit(section: &mut Expanding, offset: usize) -> Option<Header> {
    let length = match u32::from_le_bytes(*section.peek(4)?.first_chunk()?) {
        u32::MAX => usize::from_le_bytes(*section.peek(12)?.last_chunk()?).checked_add(12)?,
        length => length as usize + 4,
    };
    let bytes = section.take(length)?;
    let alone = DebugInfo::new(bytes, LittleEndian).header_from_offset(DebugInfoOffset(0)).ok()?;
    Some(Header::new(
        alone.encoding(),
        alone.unit_length(),
        alone.type_(),
        alone.debug_abbrev_offset(),
        SectionId::DebugInfo,
        UnitSectionOffset(offset),
        Bytes::new(bytes.get(alone.header_size()..)?, LittleEndian),
    ))
}
