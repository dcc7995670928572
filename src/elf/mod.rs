//! One ELF file's segments and sections, with every offset checked.
//!
//! Only the program headers are required. A process runs well with its section headers stripped or
//! corrupt, and an image rebuilt from memory has none.

pub mod compress;

use crate::arch;
use crate::sys::mapped::{self, Damage};
use crate::sys::stable::StableBytes;
use bytes::Bytes;
use object::LittleEndian as LE;
use object::elf::{self, FileHeader64};
use object::read::elf::{FileHeader, NoteIterator, ProgramHeader, SectionHeader};
use std::fs::File;
use std::ops::Range;

/// How much of a file's start stands for its identity when it has no build id.
pub const HEAD_SIZE: usize = 4096;
const MAX_BUILD_ID: usize = 64;

/// An address as the ELF file states it. A placed module converts to and from addresses in a
/// process.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Svma(pub u64);

/// A part of a file, as gimli reads it. It keeps the file's bytes alive.
pub type Reader = gimli::EndianReader<gimli::LittleEndian, StableBytes>;

pub fn reader(bytes: Bytes) -> Reader {
    Reader::new(bytes.into(), gimli::LittleEndian)
}

#[derive(Clone, Copy, Debug)]
pub struct Segment {
    pub kind: elf::ProgramType,
    pub executable: bool,
    pub writable: bool,
    pub offset: u64,
    pub address: u64,
    pub file_size: u64,
    pub memory_size: u64,
    align: u64,
}

impl Segment {
    pub fn is_load(&self) -> bool {
        self.kind == elf::PT_LOAD
    }

    pub fn addresses(&self) -> Range<u64> {
        self.address..self.address.saturating_add(self.memory_size)
    }

    /// Of a file's first loaded segment: what is added to the file's addresses if its header is at
    /// `start`.
    pub fn bias(&self, start: u64) -> u64 {
        start.wrapping_sub(self.address.wrapping_sub(self.offset))
    }

    /// The build id in the bytes of a note segment.
    pub fn build_id<'a>(&self, notes: &'a [u8]) -> Option<&'a [u8]> {
        build_id_in(notes, self.align)
    }
}

/// Where in the file the program headers are, from its first bytes.
pub fn program_headers(head: &[u8]) -> Option<Range<u64>> {
    let header = FileHeader64::<LE>::parse(head)
        .ok()
        .filter(|header| header.e_machine(LE) == arch::ELF_MACHINE)?;
    let size = u64::from(header.e_phnum.get(LE)) * size_of::<elf::ProgramHeader64<LE>>() as u64;
    Some(header.e_phoff(LE)..header.e_phoff(LE).checked_add(size)?)
}

pub fn segments(program_headers: &[u8]) -> Vec<Segment> {
    let segment = |h: &elf::ProgramHeader64<LE>| Segment {
        kind: h.p_type(LE),
        executable: h.p_flags(LE).0 & elf::PF_X.0 != 0,
        writable: h.p_flags(LE).0 & elf::PF_W.0 != 0,
        offset: h.p_offset(LE),
        address: h.p_vaddr(LE),
        file_size: h.p_filesz(LE),
        memory_size: h.p_memsz(LE),
        align: h.p_align(LE),
    };
    array(program_headers).iter().map(segment).collect()
}

fn build_id_in(notes: &[u8], align: u64) -> Option<&[u8]> {
    let notes = NoteIterator::<FileHeader64<LE>>::new(LE, align, notes)
        .ok()?
        .map_while(Result::ok);
    let mut ids = notes
        .filter(|note| note.name() == elf::ELF_NOTE_GNU && note.n_type(LE) == elf::NT_GNU_BUILD_ID);
    ids.next()
        .map(|note| note.desc())
        .filter(|id| (2..=MAX_BUILD_ID).contains(&id.len()))
}

#[derive(Clone, Debug)]
pub struct Section {
    pub name: Bytes,
    pub kind: elf::SectionType,
    pub address: u64,
    pub link: u32,
    /// As stored, so possibly compressed. Empty if the file does not hold the section.
    pub bytes: Bytes,
    compressed: bool,
}

impl Section {
    pub fn addresses(&self) -> Range<u64> {
        self.address..self.address.saturating_add(self.bytes.len() as u64)
    }

    pub fn is_compressed(&self) -> bool {
        self.compressed || self.name.starts_with(b".zdebug")
    }

    pub fn expanding(&self) -> Option<compress::Expanding> {
        self.compressed
            .then(|| compress::Expanding::new(&self.bytes))?
    }

    /// The contents. A compressed section is expanded anew by each call, so keep the result.
    pub fn data(&self) -> Result<Bytes, String> {
        let expanded = match (self.compressed, self.is_compressed()) {
            (true, _) => compress::expand_section(&self.bytes),
            (_, true) => compress::expand_zdebug(&self.bytes),
            _ => return Ok(self.bytes.clone()),
        };
        expanded
            .map(Bytes::from)
            .map_err(|why| format!("{}: {why}", crate::text::from_bytes(&self.name)))
    }
}

#[derive(Clone, Default)]
pub struct Elf {
    bytes: Bytes,
    damage: Damage,
    pub entry: Svma,
    pub segments: Vec<Segment>,
    pub sections: Vec<Section>,
    /// Why there are no sections although the header promises some.
    pub section_error: Option<String>,
    build_id: Option<Bytes>,
    /// A copy of [`Elf::identity`], to notice a file that is overwritten in place.
    identity_at_first: Vec<u8>,
    /// In memory, the loader has added this to the pointers in the dynamic section.
    relocated_by: u64,
}

impl Elf {
    pub fn open(file: &File) -> Result<Elf, String> {
        let (bytes, damage) = mapped::map(file).map_err(|error| crate::sys::reason(&error))?;
        Ok(Elf {
            damage,
            ..Elf::parse(bytes)?
        })
    }

    /// `bytes` holds the loaded segments of a process at their file offsets.
    pub fn of_memory(bytes: Bytes, bias: u64) -> Result<Elf, String> {
        Ok(Elf {
            relocated_by: bias,
            section_error: None,
            ..Elf::parse(bytes)?
        })
    }

    /// Stands for a file of which only the build id is known.
    pub fn absent(build_id: &[u8]) -> Elf {
        Elf {
            build_id: Some(Bytes::copy_from_slice(build_id)),
            identity_at_first: build_id.to_vec(),
            ..Elf::default()
        }
    }

    pub fn parse(bytes: Bytes) -> Result<Elf, String> {
        let not_elf = || "not a 64-bit ELF file for this machine".to_owned();
        let header = FileHeader64::<LE>::parse(&*bytes).map_err(|_| not_elf())?;
        let table =
            program_headers(&bytes).and_then(|at| bytes.get(at.start as usize..at.end as usize));
        let sections = read_sections(header, &bytes);

        let mut elf = Elf {
            entry: Svma(header.e_entry(LE)),
            segments: segments(table.ok_or_else(not_elf)?),
            section_error: sections.as_ref().err().map(ToString::to_string),
            sections: sections.unwrap_or_default(),
            bytes,
            ..Elf::default()
        };
        elf.build_id = elf.find_build_id().map(|id| elf.share(id));
        elf.identity_at_first = elf.identity().to_vec();
        Ok(elf)
    }

    /// In a debug file the program headers are those of the original, so its sections are asked
    /// first.
    fn find_build_id(&self) -> Option<&[u8]> {
        let mut sections = self
            .sections
            .iter()
            .filter(|section| section.kind == elf::SHT_NOTE);
        let mut segments = self
            .segments
            .iter()
            .filter(|segment| segment.kind == elf::PT_NOTE);

        sections
            .find_map(|section| build_id_in(&section.bytes, 4))
            .or_else(|| segments.find_map(|segment| segment.build_id(self.segment_bytes(segment))))
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// A part of this file that may outlive the `Elf`, without a copy. `part` must come from one of
    /// its methods.
    pub fn share(&self, part: &[u8]) -> Bytes {
        self.bytes.slice_ref(part)
    }

    pub fn build_id(&self) -> Option<&[u8]> {
        self.build_id
            .as_ref()
            .map(|_| self.identity_at_first.as_slice())
    }

    fn identity(&self) -> &[u8] {
        self.build_id
            .as_deref()
            .unwrap_or(&self.bytes[..self.bytes.len().min(HEAD_SIZE)])
    }

    /// False once the file has been truncated or overwritten under us. What was read from it is
    /// then worthless.
    pub fn is_intact(&self) -> bool {
        self.identity() == self.identity_at_first && !self.damage.has_occurred()
    }

    /// A section that has contents. `.zdebug_x` answers to `.debug_x`.
    pub fn section(&self, name: &str) -> Option<&Section> {
        let name = name.as_bytes();
        let is_old_spelling =
            |found: &[u8]| found.starts_with(b".zdebug") && name.get(1..) == Some(&found[2..]);
        self.sections
            .iter()
            .find(|s| !s.bytes.is_empty() && (s.name == name || is_old_spelling(&s.name)))
    }

    pub fn has_dwarf(&self) -> bool {
        self.section(".debug_info").is_some()
    }

    pub fn segment(&self, kind: elf::ProgramType) -> Option<&Segment> {
        self.segments.iter().find(|segment| segment.kind == kind)
    }

    pub fn segment_bytes(&self, segment: &Segment) -> &[u8] {
        clipped(&self.bytes, segment.offset, segment.file_size)
    }

    /// The bytes from `address` to the end of its segment. Empty if the file has none there.
    pub fn bytes_at(&self, address: Svma) -> &[u8] {
        let segment = self
            .segments
            .iter()
            .find(|s| s.is_load() && s.addresses().contains(&address.0));
        segment.map_or(&[], |segment| {
            clipped(
                self.segment_bytes(segment),
                address.0 - segment.address,
                u64::MAX,
            )
        })
    }

    /// What a process sees of the file in the page at `start`, if it is one that the process cannot
    /// write to.
    pub fn constant_page(&self, start: Svma, size: u64) -> &[u8] {
        let is_there = |s: &&Segment| {
            s.is_load() && s.address < start.0.saturating_add(size) && start.0 < s.addresses().end
        };
        let segment = self
            .segments
            .iter()
            .rfind(is_there)
            .filter(|segment| !segment.writable);
        segment.map_or(&[], |s| {
            clipped(
                &self.bytes,
                s.offset.wrapping_add(start.0.wrapping_sub(s.address)),
                size,
            )
        })
    }

    /// Up to `length` bytes that end at `address`.
    pub fn bytes_before(&self, address: Svma, length: usize) -> &[u8] {
        let before = |length: usize| {
            self.bytes_at(Svma(address.0.checked_sub(length as u64)?))
                .get(..length)
        };
        (1..=length).rev().find_map(before).unwrap_or_default()
    }

    pub fn is_code(&self, address: Svma) -> bool {
        self.code().any(|range| range.contains(&address.0))
    }

    pub fn code(&self) -> impl Iterator<Item = Range<u64>> {
        self.segments
            .iter()
            .filter(|segment| segment.is_load() && segment.executable)
            .map(Segment::addresses)
    }

    /// The value of an entry of the dynamic section.
    pub fn dynamic(&self, tag: elf::DynamicTag) -> Option<u64> {
        let bytes = self.segment_bytes(self.segment(elf::PT_DYNAMIC)?);
        let mut entries = array::<elf::Dyn64<LE>>(bytes)
            .iter()
            .take_while(|e| e.d_tag.get(LE) != elf::DT_NULL);
        Some(
            entries
                .find(|entry| entry.d_tag.get(LE) == tag)?
                .d_val
                .get(LE),
        )
    }

    /// The bytes from where an entry of the dynamic section points.
    pub fn dynamic_table(&self, tag: elf::DynamicTag) -> &[u8] {
        let unrelocated = |address: u64| address.checked_sub(self.relocated_by).unwrap_or(address);
        self.dynamic(tag)
            .map_or(&[], |address| self.bytes_at(Svma(unrelocated(address))))
    }
}

fn read_sections(header: &FileHeader64<LE>, bytes: &Bytes) -> object::Result<Vec<Section>> {
    let table = header.sections(LE, &**bytes)?;
    let section = |header: &elf::SectionHeader64<LE>| Section {
        name: bytes.slice_ref(table.section_name(LE, header).unwrap_or_default()),
        kind: header.sh_type(LE),
        address: header.sh_addr(LE),
        link: header.sh_link(LE),
        bytes: bytes.slice_ref(header.data(LE, &**bytes).unwrap_or_default()),
        compressed: header.sh_flags(LE).0 & elf::SHF_COMPRESSED.0 != 0,
    };
    Ok(table.iter().map(section).collect())
}

/// As much of `length` bytes at `offset` as there is.
pub fn clipped(bytes: &[u8], offset: u64, length: u64) -> &[u8] {
    let rest = bytes.get(offset as usize..).unwrap_or_default();
    &rest[..rest.len().min(length as usize)]
}

/// As many whole records as `bytes` holds.
pub fn array<T: object::Pod>(bytes: &[u8]) -> &[T] {
    object::slice_from_bytes(bytes, bytes.len() / size_of::<T>())
        .map_or(&[], |(records, _)| records)
}

/// The NUL-terminated string at `offset`. Strings longer than 64 KiB count as corrupt and come back
/// empty.
pub fn string_at(table: &[u8], offset: u64) -> &[u8] {
    std::ffi::CStr::from_bytes_until_nul(clipped(table, offset, 64 << 10))
        .map_or(&[], std::ffi::CStr::to_bytes)
}
