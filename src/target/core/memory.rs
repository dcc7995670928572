//! The memory of a core's process: the core's segments, and the ELF headers that it left out.

use super::file::CoreFile;
use super::notes::MappedFile;
use super::stand_ins::StandIns;
use crate::elf::{self, HEAD_SIZE, Segment};
use crate::target::pthread;
use crate::target::source::SavedThread;
use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

const MAX_BORROWED_HEADERS: usize = 4096;

pub struct Memory {
    file: File,
    /// The loaded segments, sorted by address and cut to what the file really holds.
    loads: Vec<Segment>,
    /// By address, the first bytes of each mapped ELF file that the core lacks. They are borrowed
    /// from a stand-in.
    borrowed: BTreeMap<u64, Vec<u8>>,
}

impl Memory {
    pub fn new(core: CoreFile) -> Memory {
        let mut loads = core.segments;
        loads.retain(Segment::is_load);
        loads.sort_by_key(|segment| segment.address);

        for segment in &mut loads {
            let available = core.length.saturating_sub(segment.offset);
            segment.file_size = segment.file_size.min(segment.memory_size).min(available);
        }

        Memory {
            file: core.file,
            loads,
            borrowed: BTreeMap::new(),
        }
    }

    pub fn loads(&self) -> &[Segment] {
        &self.loads
    }

    /// Fills in the ELF headers that the core lacks, without which no module would be recognised.
    /// A core never has those of the images inside an archive.
    pub fn borrow_headers(&mut self, files: &[MappedFile], stand_ins: &StandIns) {
        self.borrowed = files
            .chunk_by(|one, next| one.path == next.path)
            .flat_map(|parts| self.missing_headers(parts, stand_ins))
            .take(MAX_BORROWED_HEADERS)
            .collect();
    }

    /// For consecutive mappings of one file: the ELF headers that they start with in the likeliest
    /// stand-in, by address.
    fn missing_headers(&self, parts: &[MappedFile], stand_ins: &StandIns) -> Vec<(u64, Vec<u8>)> {
        let is_missing =
            |part: &&MappedFile| self.read(part.range.start, &mut [0; HEAD_SIZE]) < HEAD_SIZE;
        let mut missing = parts.iter().filter(is_missing).peekable();
        let stand_in = missing
            .peek()
            .and_then(|_| stand_ins.open(&parts[0].path).next());
        let Some((path, file)) = stand_in else {
            return Vec::new();
        };

        missing
            .filter_map(|part| Some((part.range.start, read_header(part, &path, &file)?)))
            .take(MAX_BORROWED_HEADERS)
            .collect()
    }

    /// Whether the ELF header at this address is from a stand-in and not from the core.
    pub fn is_borrowed(&self, address: u64) -> bool {
        self.borrowed.contains_key(&address)
    }

    pub fn read_array<const SIZE: usize>(&self, address: u64) -> Option<[u8; SIZE]> {
        let mut bytes = [0; SIZE];
        (self.read(address, &mut bytes) == SIZE).then_some(bytes)
    }

    /// The address of the C library's control block of a thread.
    pub fn control_block(&self, thread: &SavedThread) -> Option<u64> {
        let word = |address| self.read_array(address).map(u64::from_le_bytes);
        pthread::block_of(thread.other_registers.thread_pointer, word)
    }

    /// Reads as much as there is from `address` on, and returns how much that was.
    pub fn read(&self, address: u64, buffer: &mut [u8]) -> usize {
        let address = crate::arch::without_tag(address);
        let mut done = 0;
        while let Some(next) = address.checked_add(done as u64) {
            let rest = &mut buffer[done..];
            let count = self
                .read_borrowed(next, rest)
                .or_else(|| self.read_segment(next, rest));

            match count {
                None | Some(0) => break,
                Some(count) => done += count,
            }
        }
        done
    }

    fn read_borrowed(&self, address: u64, buffer: &mut [u8]) -> Option<usize> {
        let (start, header) = self.borrowed.range(..=address).next_back()?;
        let bytes = elf::clipped(header, address - start, buffer.len() as u64);
        if bytes.is_empty() {
            return None;
        }

        buffer[..bytes.len()].copy_from_slice(bytes);
        Some(bytes.len())
    }

    /// Reads from the segment that holds `address`, up to that segment's end.
    fn read_segment(&self, address: u64, buffer: &mut [u8]) -> Option<usize> {
        let after = self.loads.partition_point(|load| load.address <= address);
        let segment = self.loads[..after].last()?;

        let skipped = address - segment.address;
        let available = segment.file_size.checked_sub(skipped)?;
        let count = available.min(buffer.len() as u64) as usize;

        self.file
            .read_at(&mut buffer[..count], segment.offset + skipped)
            .inspect_err(|error| log::trace!("cannot read the core at {address:#x}: {error}"))
            .ok()
    }
}

/// The first bytes of a mapping as a stand-in has them, if they are an ELF header.
fn read_header(mapped: &MappedFile, path: &Path, file: &File) -> Option<Vec<u8>> {
    let path = path.display();

    let mut header = vec![0; HEAD_SIZE];
    file.read_at(&mut header, mapped.offset)
        .inspect_err(|error| log::debug!("cannot read {path}: {error}"))
        .ok()?;
    elf::program_headers(&header)?;

    let address = mapped.range.start;
    log::debug!("the core lacks the ELF header at {address:#x}, so that of {path} is used");
    Some(header)
}
