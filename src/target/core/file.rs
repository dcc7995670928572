//! The ELF header and the program headers of a core file, which may be cut short or no core at all.

use super::zstd;
use crate::elf::{self, Segment};
use crate::sys::fs::open_regular;
use crate::{arch, sys};
use object::LittleEndian as LE;
use object::elf::{ELFMAG, ET_CORE, FileHeader64, PN_XNUM, ProgramHeader64, SectionHeader64};
use std::fmt;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

const MAX_SEGMENTS: u64 = 1 << 22;

/// The first bytes of a compressed file that we do not expand, and the program that does.
const COMPRESSORS: [(&[u8], &str); 3] = [
    (b"\x04\x22\x4d\x18", "lz4"),
    (b"\xfd7zXZ", "xz"),
    (b"\x1f\x8b", "gzip"),
];

pub struct CoreFile {
    pub file: File,
    pub length: u64,
    /// These are as the headers state them, so they may reach beyond the file's end.
    pub segments: Vec<Segment>,
}

/// How long a file is, and how long its headers say that it is.
#[derive(Clone, Copy)]
pub struct Truncation {
    length: u64,
    promised: u64,
}

impl fmt::Display for Truncation {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} of {} bytes", self.length, self.promised)
    }
}

impl CoreFile {
    pub fn open(path: &Path) -> Result<CoreFile, String> {
        let mut file = open_regular(path).map_err(|error| sys::reason(&error))?;
        let mut magic = [0; 4];
        if file.read_exact_at(&mut magic, 0).is_ok() && zstd::is_compressed(&magic) {
            file = zstd::expand(&file, |head| parse_header(head).map(drop))?;
        }
        let length = file.metadata().map_err(|error| sys::reason(&error))?.len();

        let mut core = CoreFile {
            file,
            length,
            segments: Vec::new(),
        };
        core.segments = core.read_segments()?;
        Ok(core)
    }

    pub fn truncation(&self) -> Option<Truncation> {
        let stored = self.segments.iter().filter(|segment| segment.file_size > 0);
        let promised = stored
            .map(|segment| segment.offset.saturating_add(segment.file_size))
            .max()?;

        let length = self.length;
        (length < promised).then_some(Truncation { length, promised })
    }

    /// As many of the `size` bytes at `offset` as the file has.
    pub fn read_part(&self, offset: u64, size: u64) -> Vec<u8> {
        let available = self.length.saturating_sub(offset);
        let mut bytes = vec![0; size.min(available) as usize];

        if let Err(error) = self.file.read_exact_at(&mut bytes, offset) {
            log::debug!("cannot read the core file at offset {offset}: {error}");
            return Vec::new();
        }
        bytes
    }

    fn read_segments(&self) -> Result<Vec<Segment>, String> {
        let head = self.read_part(0, size_of::<FileHeader64<LE>>() as u64);
        let header = parse_header(&head)?;

        let count = self.segment_count(header).min(MAX_SEGMENTS);
        let size = count * size_of::<ProgramHeader64<LE>>() as u64;
        let table = self.read_part(header.e_phoff.get(LE), size);
        if (table.len() as u64) < size {
            return Err("it is truncated within its headers".into());
        }
        Ok(elf::segments(&table))
    }

    /// With more segments than the ELF header can count, the first section header has their number.
    fn segment_count(&self, header: &FileHeader64<LE>) -> u64 {
        let stated = header.e_phnum.get(LE);
        if stated != PN_XNUM {
            return stated.into();
        }

        let size = size_of::<SectionHeader64<LE>>() as u64;
        let bytes = self.read_part(header.e_shoff.get(LE), size);
        match elf::array::<SectionHeader64<LE>>(&bytes).first() {
            Some(section) => section.sh_info.get(LE).into(),
            None => stated.into(),
        }
    }
}

/// The ELF header in a file's first bytes, or the reason why the file is no core that we can read.
fn parse_header(head: &[u8]) -> Result<&FileHeader64<LE>, String> {
    for (magic, program) in COMPRESSORS {
        if head.starts_with(magic) {
            return Err(format!(
                "it is compressed; expand it with `{program} -d` or `coredumpctl dump`"
            ));
        }
    }
    if head.is_empty() {
        return Err("it is empty".into());
    }
    if !head.starts_with(&ELFMAG) {
        return Err("it is not an ELF file".into());
    }

    let Some(header) = elf::array::<FileHeader64<LE>>(head).first() else {
        return Err("it is truncated within its header".into());
    };
    if header.e_type.get(LE) != ET_CORE {
        return Err("it is an ELF file, but no core".into());
    }
    if header.e_machine.get(LE) != arch::ELF_MACHINE || elf::program_headers(head).is_none() {
        return Err(format!(
            "it is not from a 64-bit process of this kind of machine ({})",
            arch::NAME
        ));
    }
    Ok(header)
}
