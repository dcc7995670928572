//! The ELF header and the program headers: all that the loader reads, and all that is mapped.

use super::slices::array;
use crate::arch;
use object::LittleEndian as LE;
use object::elf::{self, FileHeader64, ProgramHeader64};
use object::read::elf::{FileHeader, NoteIterator, ProgramHeader};
use std::ops::{Range, RangeInclusive};

/// A build id of another length counts as corrupt.
const BUILD_ID_LENGTHS: RangeInclusive<usize> = 2..=64;
const NT_FDO_PACKAGING_METADATA: u32 = 0xcafe_1a7e;

/// The offsets of `e_ident[EI_CLASS]` and `e_machine`, which are the same in 32 and 64 bits.
const CLASS_OFFSET: usize = 4;
const MACHINE_OFFSET: usize = 18;
const CLASS_64_BIT: u8 = 2;
/// This many bytes of a file's start tell which machine it is for.
pub const IDENTIFYING_BYTES: usize = MACHINE_OFFSET + size_of::<u16>();

/// One program header.
#[derive(Clone, Copy, Debug)]
pub struct Segment {
    pub kind: elf::ProgramType,
    pub executable: bool,
    pub writable: bool,
    pub offset: u64,
    pub address: u64,
    pub file_size: u64,
    pub memory_size: u64,
    pub align: u64,
}

impl Segment {
    pub fn is_load(&self) -> bool {
        self.kind == elf::PT_LOAD
    }

    pub fn addresses(&self) -> Range<u64> {
        self.address..self.address.saturating_add(self.memory_size)
    }

    /// What the loader has added to the file's addresses, if this is the first loaded segment and
    /// the ELF header is at `start`.
    pub fn bias(&self, start: u64) -> u64 {
        start.wrapping_sub(self.address.wrapping_sub(self.offset))
    }

    /// The build id in the bytes of a note segment.
    pub fn build_id<'a>(&self, notes: &'a [u8]) -> Option<&'a [u8]> {
        build_id_in(notes, self.align)
    }
}

/// Whether these bytes start an ELF file for another processor, or for 32 bits.
pub fn is_for_another_machine(start: &[u8; IDENTIFYING_BYTES]) -> bool {
    let is_native = start[CLASS_OFFSET] == CLASS_64_BIT
        && start[MACHINE_OFFSET..] == arch::ELF_MACHINE.0.to_le_bytes();
    start.starts_with(&elf::ELFMAG) && !is_native
}

/// Where in a file the program headers are, according to its first bytes. `None` unless it is a
/// 64-bit ELF file for this machine.
pub fn program_headers(head: &[u8]) -> Option<Range<u64>> {
    let header = FileHeader64::<LE>::parse(head).ok()?;
    if header.e_machine(LE) != arch::ELF_MACHINE {
        return None;
    }

    let start = header.e_phoff(LE);
    let size = u64::from(header.e_phnum.get(LE)) * size_of::<ProgramHeader64<LE>>() as u64;
    Some(start..start.checked_add(size)?)
}

pub fn segments(program_headers: &[u8]) -> Vec<Segment> {
    array(program_headers).iter().map(parse_segment).collect()
}

fn parse_segment(header: &ProgramHeader64<LE>) -> Segment {
    let flags = header.p_flags(LE).0;
    Segment {
        kind: header.p_type(LE),
        executable: flags & elf::PF_X.0 != 0,
        writable: flags & elf::PF_W.0 != 0,
        offset: header.p_offset(LE),
        address: header.p_vaddr(LE),
        file_size: header.p_filesz(LE),
        memory_size: header.p_memsz(LE),
        align: header.p_align(LE),
    }
}

pub(super) fn build_id_in(notes: &[u8], align: u64) -> Option<&[u8]> {
    let id = note_in(notes, align, elf::ELF_NOTE_GNU, elf::NT_GNU_BUILD_ID.0)?;
    BUILD_ID_LENGTHS.contains(&id.len()).then_some(id)
}

pub(super) fn package_in(notes: &[u8], align: u64) -> Option<&[u8]> {
    let padded = note_in(notes, align, b"FDO", NT_FDO_PACKAGING_METADATA)?;
    padded.split(|&byte| byte == 0).next()
}

fn note_in<'a>(notes: &'a [u8], align: u64, owner: &[u8], kind: u32) -> Option<&'a [u8]> {
    let notes = NoteIterator::<FileHeader64<LE>>::new(LE, align, notes).ok()?;
    let note = notes
        .map_while(Result::ok)
        .find(|note| note.name() == owner && note.n_type(LE).0 == kind)?;
    Some(note.desc())
}
