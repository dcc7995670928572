//! One ELF file's segments and sections, with every offset checked.
//!
//! Only the program headers are required. A process runs well with its section headers stripped or
//! corrupt, and an image rebuilt from memory has none.

pub mod compress;
mod section;
mod segment;
mod slices;
mod stamp;

pub use section::Section;
pub use segment::{IDENTIFYING_BYTES, Segment, is_for_another_machine, program_headers, segments};
pub use slices::{array, clipped, hash_word, string_at};
pub use stamp::Stamp;

use crate::sys::mapped::{self, Damage};
use crate::sys::stable::StableBytes;
use bytes::Bytes;
use object::LittleEndian as LE;
use object::elf::{self, FileHeader64};
use object::read::elf::FileHeader;
use std::fs::File;
use std::ops::Range;

/// How much of a file's start stands for its identity when it has no build id.
pub const HEAD_SIZE: usize = 4096;
/// Compressed sections of this size, taken together, need about 50 ms to expand.
const SLOW_TO_EXPAND: usize = 8 << 20;
const NOTE_SECTION_ALIGNMENT: u64 = 4;

/// A *stated virtual memory address*: an address as the ELF file states it. A placed module
/// converts to and from addresses in a process.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Svma(pub u64);

/// A part of a file, as gimli reads it. It keeps the file's bytes alive by counting references,
/// so a clone is cheap but not free.
pub type Reader = gimli::EndianReader<gimli::LittleEndian, StableBytes>;

pub fn reader(bytes: Bytes) -> Reader {
    Reader::new(bytes.into(), gimli::LittleEndian)
}

/// An ELF file for this machine, or the image of one in the memory of a process.
#[derive(Clone, Default)]
pub struct Elf {
    bytes: Bytes,
    /// Tells whether the file was truncated while we had it mapped.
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
    /// Only a file that is slow to expand has one. It is the key to what is kept of it on disk.
    pub stamp: Option<Stamp>,
}

impl Elf {
    pub fn open(file: &File) -> Result<Elf, String> {
        Elf::open_at(file, 0)
    }

    /// The image that starts at `offset` in an archive. Its bytes run on to the archive's end.
    pub fn open_at(file: &File, offset: u64) -> Result<Elf, String> {
        let damage = Damage::default();
        let whole = mapped::map(file, &damage).map_err(|error| crate::sys::reason(&error))?;
        let mut elf = Elf::parse(whole.slice(whole.len().min(offset as usize)..))?;
        elf.damage = damage;

        let compressed = Vec::from_iter(elf.sections.iter().filter(|it| it.is_compressed()));
        if compressed.iter().map(|it| it.bytes.len()).sum::<usize>() >= SLOW_TO_EXPAND {
            elf.stamp = file
                .metadata()
                .ok()
                .map(|it| Stamp::new(&it, offset, &compressed));
        }
        Ok(elf)
    }

    /// Maps a file that stands in for parts of this one. If it is truncated, this one no longer
    /// [is intact](Elf::is_intact).
    pub fn map_alongside(&self, file: &File) -> std::io::Result<Bytes> {
        mapped::map(file, &self.damage)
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
        let place = program_headers(&bytes).ok_or_else(not_elf)?;
        let table = bytes
            .get(place.start as usize..place.end as usize)
            .ok_or_else(not_elf)?;
        let sections = section::read_all(header, &bytes);

        let mut elf = Elf {
            entry: Svma(header.e_entry(LE)),
            segments: segments(table),
            section_error: sections.as_ref().err().map(ToString::to_string),
            sections: sections.unwrap_or_default(),
            bytes,
            ..Elf::default()
        };
        elf.build_id = elf.find_build_id().map(|id| elf.share(id));
        elf.identity_at_first = elf.identity().to_vec();
        Ok(elf)
    }

    fn find_build_id(&self) -> Option<&[u8]> {
        self.find_note(segment::build_id_in)
    }

    /// The JSON in `.note.package`, with which a distribution names the package that has the file.
    pub fn package_note(&self) -> Option<&[u8]> {
        self.find_note(segment::package_in)
    }

    /// `find` gets some notes and their alignment. In a debug file the program headers are those of
    /// the original, so its sections are asked first.
    fn find_note(&self, find: fn(&[u8], u64) -> Option<&[u8]>) -> Option<&[u8]> {
        let mut sections = self
            .sections
            .iter()
            .filter(|section| section.kind == elf::SHT_NOTE);
        let mut segments = self
            .segments
            .iter()
            .filter(|segment| segment.kind == elf::PT_NOTE);

        sections
            .find_map(|section| find(&section.bytes, NOTE_SECTION_ALIGNMENT))
            .or_else(|| segments.find_map(|notes| find(self.segment_bytes(notes), notes.align)))
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// A part of this file that may outlive the `Elf`, without a copy. `part` must come from one of
    /// its methods.
    pub fn share(&self, part: &[u8]) -> Bytes {
        self.bytes.slice_ref(part)
    }

    /// The build id that the file had when it was opened, even if it has been overwritten since.
    pub fn build_id(&self) -> Option<&[u8]> {
        self.build_id.is_some().then_some(&self.identity_at_first)
    }

    /// The bytes that now stand where the build id is, or else the file's first bytes.
    fn identity(&self) -> &[u8] {
        match &self.build_id {
            Some(id) => id,
            None => clipped(&self.bytes, 0, HEAD_SIZE as u64),
        }
    }

    /// False once the file has been truncated or overwritten under us. What was read from it is
    /// then worthless.
    pub fn is_intact(&self) -> bool {
        self.identity() == self.identity_at_first && !self.damage.has_occurred()
    }

    /// A section that has contents. `.zdebug_x` answers to `.debug_x`.
    pub fn section(&self, name: &str) -> Option<&Section> {
        self.sections
            .iter()
            .find(|section| !section.bytes.is_empty() && section.is_named(name.as_bytes()))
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

    fn loads(&self) -> impl DoubleEndedIterator<Item = &Segment> {
        self.segments.iter().filter(|segment| segment.is_load())
    }

    /// Whether the file is long enough for all that is loaded from it.
    pub fn has_all_segments(&self) -> bool {
        self.loads()
            .all(|load| self.segment_bytes(load).len() as u64 == load.file_size)
    }

    /// The bytes from `address` to the end of its segment. Empty if the file has none there.
    pub fn bytes_at(&self, Svma(address): Svma) -> &[u8] {
        let holder = self
            .loads()
            .find(|load| load.addresses().contains(&address));
        let Some(segment) = holder else {
            return &[];
        };
        clipped(
            self.segment_bytes(segment),
            address - segment.address,
            u64::MAX,
        )
    }

    /// What a process sees of the file in the page at `start`. Empty if the process can write to
    /// that page.
    pub fn constant_page(&self, Svma(start): Svma, size: u64) -> &[u8] {
        let end = start.saturating_add(size);
        // Where two segments share a page, the later one is mapped over the earlier.
        let holder = self
            .loads()
            .rfind(|load| load.address < end && start < load.addresses().end);

        match holder {
            Some(segment) if !segment.writable => {
                let offset = segment
                    .offset
                    .wrapping_add(start.wrapping_sub(segment.address));
                clipped(&self.bytes, offset, size)
            }
            _ => &[],
        }
    }

    /// Up to `length` bytes that end at `address`.
    pub fn bytes_before(&self, address: Svma, length: usize) -> &[u8] {
        let exactly = |length: usize| {
            let start = address.0.checked_sub(length as u64)?;
            self.bytes_at(Svma(start)).get(..length)
        };
        (1..=length).rev().find_map(exactly).unwrap_or_default()
    }

    pub fn is_code(&self, address: Svma) -> bool {
        self.code().any(|range| range.contains(&address.0))
    }

    /// The addresses of the executable segments.
    pub fn code(&self) -> impl Iterator<Item = Range<u64>> {
        self.loads()
            .filter(|segment| segment.executable)
            .map(Segment::addresses)
    }

    /// The addresses within the file that the loader writes into its data.
    pub fn relocated_addresses(&self) -> impl Iterator<Item = Svma> {
        let own = self
            .data_relocations()
            .iter()
            .filter(|it| it.r_sym(LE, false) == 0);
        own.map(|it| Svma(it.r_addend.get(LE) as u64))
    }

    /// The dynamic relocations other than those of the PLT.
    pub fn data_relocations(&self) -> &[elf::Rela64<LE>] {
        let size = self.dynamic(elf::DT_RELASZ).unwrap_or(0);
        array(clipped(self.dynamic_table(elf::DT_RELA), 0, size))
    }

    /// Whether it is a dynamic program. A few libraries can be run too, but only a program has room
    /// for a debugger's pointer. One whose dynamic section is read-only has the linker's flag.
    pub fn is_program(&self) -> bool {
        let flags = self.dynamic(elf::DT_FLAGS_1).unwrap_or(0);
        self.dynamic(elf::DT_DEBUG).is_some() || flags & elf::DF_1_PIE.0 != 0
    }

    /// The value of an entry of the dynamic section.
    pub fn dynamic(&self, tag: elf::DynamicTag) -> Option<u64> {
        let bytes = self.segment_bytes(self.segment(elf::PT_DYNAMIC)?);
        let entry = array::<elf::Dyn64<LE>>(bytes)
            .iter()
            .take_while(|entry| entry.d_tag.get(LE) != elf::DT_NULL)
            .find(|entry| entry.d_tag.get(LE) == tag)?;
        Some(entry.d_val.get(LE))
    }

    /// The bytes from where an entry of the dynamic section points.
    pub fn dynamic_table(&self, tag: elf::DynamicTag) -> &[u8] {
        let Some(address) = self.dynamic(tag) else {
            return &[];
        };
        // A pointer below the bias is one that the loader has left as it was.
        let stated = address.checked_sub(self.relocated_by).unwrap_or(address);
        self.bytes_at(Svma(stated))
    }
}
