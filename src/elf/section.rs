//! The sections of an ELF file. The loader ignores them, so they may be missing or corrupt.

use super::compress::{self, LazySection};
use crate::text;
use bytes::Bytes;
use object::LittleEndian as LE;
use object::elf::{self, FileHeader64};
use object::read::elf::{FileHeader, SectionHeader};
use std::ops::Range;

/// Before there was a flag for compression, GNU tools renamed `.debug_x` to `.zdebug_x`.
const ZDEBUG_PREFIX: &[u8] = b".zdebug";

#[derive(Clone, Debug)]
pub struct Section {
    pub name: Bytes,
    pub kind: elf::SectionType,
    pub address: u64,
    pub link: u32,
    /// The bytes as they are stored, so possibly compressed. There are none if the file does not
    /// hold the section.
    pub bytes: Bytes,
    /// Whether it has `SHF_COMPRESSED`.
    has_compressed_flag: bool,
}

impl Section {
    pub fn addresses(&self) -> Range<u64> {
        self.address..self.address.saturating_add(self.bytes.len() as u64)
    }

    pub fn is_compressed(&self) -> bool {
        self.has_compressed_flag || self.is_zdebug()
    }

    fn is_zdebug(&self) -> bool {
        self.name.starts_with(ZDEBUG_PREFIX)
    }

    /// `.zdebug_x` also answers to `.debug_x`.
    pub fn is_named(&self, name: &[u8]) -> bool {
        self.name == name || (self.is_zdebug() && name.get(1..) == Some(&self.name[2..]))
    }

    /// A way to expand only parts of the section, if it is compressed in a way that allows that.
    pub fn expand_lazily(&self) -> Option<LazySection> {
        if !self.has_compressed_flag {
            return None;
        }
        LazySection::new(&self.bytes)
    }

    /// The contents. A compressed section is expanded anew by each call, so keep the result.
    pub fn data(&self) -> Result<Bytes, String> {
        let expanded = if self.has_compressed_flag {
            compress::expand_section(&self.bytes)
        } else if self.is_zdebug() {
            compress::expand_zdebug(&self.bytes)
        } else {
            return Ok(self.bytes.clone());
        };

        expanded
            .map(Bytes::from)
            .map_err(|why| format!("{}: {why}", text::from_bytes(&self.name)))
    }
}

/// A name or contents that lie outside the file come back empty.
pub(super) fn read_all(header: &FileHeader64<LE>, file: &Bytes) -> object::Result<Vec<Section>> {
    let table = header.sections(LE, &**file)?;
    let share = |part: object::Result<&[u8]>| {
        let part = part.inspect_err(|error| log::trace!("a section is left empty: {error}"));
        file.slice_ref(part.unwrap_or_default())
    };

    let sections = table.iter().map(|header| Section {
        name: share(table.section_name(LE, header)),
        kind: header.sh_type(LE),
        address: header.sh_addr(LE),
        link: header.sh_link(LE),
        bytes: share(header.data(LE, &**file)),
        has_compressed_flag: header.sh_flags(LE).0 & elf::SHF_COMPRESSED.0 != 0,
    });
    Ok(sections.collect())
}
