//! Which of a process's memory the scan reads, and how.

use super::pointers::{Granules, Pointers};
use crate::sys::page_size;
use crate::sys::pagemap::Pages;
use crate::target::Process;
use crate::target::maps::Mapping;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

const CHUNK_SIZE: usize = 1 << 20;
const WORD: usize = size_of::<u64>();

/// The pages that the program may have written to. What it may do with them now says nothing:
/// tables are made read-only once they are filled, and secrets are kept without any access.
pub fn written_pages(mapping: &Mapping) -> Pages {
    if mapping.writable || mapping.is_shared_memory() {
        Pages::All
    } else {
        Pages::Anonymous
    }
}

/// As much of a run of resident pages as is read at once.
pub struct Chunk {
    range: Range<u64>,
    /// The run goes on after it, so an unaligned pointer may straddle its end.
    has_more: bool,
}

pub fn chunks(run: Range<u64>) -> impl Iterator<Item = Chunk> {
    run.clone().step_by(CHUNK_SIZE).map(move |start| {
        let end = run.end.min(start + CHUNK_SIZE as u64);
        Chunk {
            range: start..end,
            has_more: end < run.end,
        }
    })
}

pub struct MemoryReader<'a> {
    process: &'a Process,
    /// `/proc/PID/mem`. Unlike `process_vm_readv`, it can read a mapping that allows no access.
    file: Option<File>,
    /// Room for a chunk, the word after it, and a word of zeros.
    buffer: Vec<u8>,
}

impl MemoryReader<'_> {
    pub fn new(process: &Process) -> MemoryReader<'_> {
        let file = File::open(process.path("mem"));
        if let Err(error) = &file {
            log::debug!(
                "cannot open the memory of process {}: {error}",
                process.pid()
            );
        }
        MemoryReader {
            process,
            file: file.ok(),
            buffer: vec![0; CHUNK_SIZE + 2 * WORD],
        }
    }

    /// Adds the pointers in a chunk of a mapping to `pointers`. Returns false if a page that may
    /// hold some could not be read.
    pub fn collect(
        &mut self,
        mapping: &Mapping,
        chunk: Chunk,
        pointers: &mut Pointers,
        granules: &Granules,
    ) -> bool {
        let extra = if chunk.has_more { WORD } else { 0 };
        let mut range = chunk.range;
        let mut is_complete = true;

        while !range.is_empty() {
            let length = (range.end - range.start) as usize;
            let copied = self.read(mapping, range.start, length + extra);
            self.buffer[copied..][..WORD].fill(0);

            let taken = copied.min(length);
            pointers.add_memory(range.start, &self.buffer[..taken + WORD], granules);

            // A gap in a readable mapping is no loss. The guard of a thread's stack can be a page
            // that is listed as resident, and that nobody can read.
            if taken < length && !mapping.readable {
                is_complete = false;
            }
            // A read ends early at a page that cannot be read, which is skipped.
            range.start += taken as u64 + page_size();
        }
        is_complete
    }

    /// Reads into the buffer, and returns how much that was.
    fn read(&mut self, mapping: &Mapping, address: u64, length: usize) -> usize {
        let buffer = &mut self.buffer[..length];
        if mapping.readable {
            return self.process.read(address, buffer);
        }

        let Some(file) = &self.file else { return 0 };
        file.read_at(buffer, address).unwrap_or_else(|error| {
            log::trace!("cannot read the protected memory at {address:#x}: {error}");
            0
        })
    }
}
