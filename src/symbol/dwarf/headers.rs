//! The unit headers of one `.debug_info`, read only as far as they are asked for.
//!
//! Expanding libc's compressed section would be most of a small dump, and its threads' code comes
//! early in it. In a large program, the units that no stack leads to would take most of the memory.

use super::UnitHeader;
use crate::elf::compress::LazySection;
use crate::elf::{Reader, reader};
use crate::module::disk_cache::Expansions;
use bytes::Bytes;
use gimli::{
    DebugInfo, DebugInfoOffset, DebugInfoUnitHeadersIter, LittleEndian, SectionId,
    UnitSectionOffset,
};
use std::ops::Range;

/// The units in the first so many bytes of a compressed section are kept as they are passed.
const EAGER_BYTES: usize = 8 << 20;
/// The size of the smallest unit header.
const MIN_UNIT_SIZE: usize = 11;

/// A unit starts with its length, which does not count itself. In 64-bit DWARF, this mark comes
/// first, and the length follows in eight bytes.
const DWARF64_MARK: u32 = u32::MAX;
const DWARF32_LENGTH_SIZE: usize = 4;
const DWARF64_LENGTH_SIZE: usize = 12;

enum Section {
    Plain {
        section: DebugInfo<Reader>,
        unlisted: DebugInfoUnitHeadersIter<Reader>,
    },
    Compressed(Compressed),
}

struct Compressed {
    lazy: LazySection,
    kept: Expansions,
}

impl Compressed {
    /// `None` if the data is corrupt, or ends before the range does.
    fn read(&mut self, range: Range<usize>) -> Option<Bytes> {
        let name = format!(".debug_info {range:?}");
        let expand = || self.lazy.read(range).map(Bytes::from).ok_or(());
        self.kept.get_or(&name, expand).ok()
    }
}

struct ListedUnit {
    start: usize,
    /// A header holds all the bytes of its unit. This is `None` while those are not expanded.
    header: Option<UnitHeader>,
}

/// What follows the units that have been listed.
enum Next {
    Unit {
        length: usize,
        header: Option<UnitHeader>,
    },
    End,
    Corrupt,
}

pub struct Headers {
    section: Section,
    listed: Vec<ListedUnit>,
    /// Where the first unit starts that is not listed.
    listed_to: usize,
    /// The units that end within so many bytes are expanded as they are passed.
    eager_bytes: usize,
    pub is_corrupt: bool,
}

impl Headers {
    pub fn plain(section: &DebugInfo<Reader>) -> Headers {
        Headers::new(Section::Plain {
            section: section.clone(),
            unlisted: section.units(),
        })
    }

    pub fn compressed(lazy: LazySection, kept: Expansions) -> Headers {
        Headers {
            // Units that nothing needs would only fill the disk.
            eager_bytes: if kept.are_kept() { 0 } else { EAGER_BYTES },
            ..Headers::new(Section::Compressed(Compressed { lazy, kept }))
        }
    }

    fn new(section: Section) -> Headers {
        Headers {
            section,
            listed: Vec::new(),
            listed_to: 0,
            eager_bytes: 0,
            is_corrupt: false,
        }
    }

    pub fn starting_at(&mut self, start: DebugInfoOffset) -> Option<UnitHeader> {
        // Going from unit to unit would touch a page of each.
        if let Section::Plain { section, .. } = &self.section {
            return section.header_from_offset(start).ok();
        }

        let header = self.around(start)?;
        (header.debug_info_offset()? == start).then(|| header.clone())
    }

    /// Where the unit starts that has this entry.
    pub fn start_around(&mut self, entry: DebugInfoOffset) -> Option<DebugInfoOffset> {
        self.around(entry)?.debug_info_offset()
    }

    fn around(&mut self, DebugInfoOffset(offset): DebugInfoOffset) -> Option<&UnitHeader> {
        self.list_up_to(offset, self.eager_bytes);
        let after = self.listed.partition_point(|unit| unit.start <= offset);
        self.header(after.checked_sub(1)?)
    }

    /// Where each unit starts.
    pub fn starts(&mut self) -> Vec<DebugInfoOffset> {
        self.list_up_to(usize::MAX, self.eager_bytes);
        let units = self.listed.iter();
        units.map(|unit| DebugInfoOffset(unit.start)).collect()
    }

    /// This expands the whole section.
    pub fn all(&mut self) -> impl Iterator<Item = UnitHeader> {
        self.list_up_to(usize::MAX, usize::MAX);
        (0..self.listed.len()).filter_map(|index| self.header(index).cloned())
    }

    /// The header of a listed unit, which is expanded for this if need be.
    fn header(&mut self, index: usize) -> Option<&UnitHeader> {
        let next = self.listed.get(index + 1);
        let end = next.map_or(self.listed_to, |next| next.start);
        let unit = &mut self.listed[index];

        if unit.header.is_none()
            && let Section::Compressed(section) = &mut self.section
        {
            unit.header = expand_unit(section, unit.start..end);
            if unit.header.is_none() {
                log::debug!("the unit at {:#x} of .debug_info is corrupt", unit.start);
                self.is_corrupt = true;
            }
        }
        unit.header.as_ref()
    }

    /// Lists the units up to the one that has `offset`. Those that end within `eager_bytes` are
    /// expanded on the way.
    fn list_up_to(&mut self, offset: usize, eager_bytes: usize) {
        while self.listed_to <= offset && !self.is_corrupt {
            let start = self.listed_to;
            match self.next() {
                Next::Unit { length, header } => {
                    self.listed.push(ListedUnit { start, header });
                    self.listed_to += length;
                    if self.listed_to <= eager_bytes {
                        self.header(self.listed.len() - 1);
                    }
                }
                Next::End => return,
                Next::Corrupt => {
                    log::debug!("the unit header at {start:#x} of .debug_info is corrupt");
                    self.is_corrupt = true;
                }
            }
        }
    }

    fn next(&mut self) -> Next {
        match &mut self.section {
            Section::Plain { unlisted, .. } => match unlisted.next() {
                Ok(Some(header)) => Next::Unit {
                    length: header.length_including_self(),
                    header: Some(header),
                },
                Ok(None) => Next::End,
                Err(_) => Next::Corrupt,
            },
            Section::Compressed(it) if self.listed_to == it.lazy.size => Next::End,
            Section::Compressed(section) => match unit_length(section, self.listed_to) {
                Some(length) => Next::Unit {
                    length,
                    header: None,
                },
                None => Next::Corrupt,
            },
        }
    }
}

/// The length of the unit at `start`, with the field that states it.
fn unit_length(section: &mut Compressed, start: usize) -> Option<usize> {
    let short = section.read(start..start + DWARF32_LENGTH_SIZE)?;
    let length = match u32::from_le_bytes(*short.first_chunk()?) {
        DWARF64_MARK => {
            let long = section.read(start + DWARF32_LENGTH_SIZE..start + DWARF64_LENGTH_SIZE)?;
            usize::from_le_bytes(*long.first_chunk()?).checked_add(DWARF64_LENGTH_SIZE)?
        }
        length => length as usize + DWARF32_LENGTH_SIZE,
    };

    let plausible = MIN_UNIT_SIZE..=section.lazy.size - start;
    plausible.contains(&length).then_some(length)
}

/// gimli parses the unit as a section of its own. The header is then built again with the unit's
/// real offset, from which references to other units count.
fn expand_unit(section: &mut Compressed, range: Range<usize>) -> Option<UnitHeader> {
    let start = range.start;
    let bytes = section.read(range)?;

    let alone = DebugInfo::new(&bytes, LittleEndian)
        .header_from_offset(DebugInfoOffset(0))
        .ok()?;
    let entries = bytes.slice_ref(bytes.get(alone.header_size()..)?);

    Some(UnitHeader::new(
        alone.encoding(),
        alone.unit_length(),
        alone.type_(),
        alone.debug_abbrev_offset(),
        SectionId::DebugInfo,
        UnitSectionOffset(start),
        reader(entries),
    ))
}
