//! From a mapping to the module behind it: where its ELF header is, and what tells its build.
//!
//! All of this comes from the process's memory. No file is opened here.

use crate::elf::{self, HEAD_SIZE, Segment};
use crate::sys::page_size;
use crate::target::Process;
use crate::target::maps::Mapping;
use object::LittleEndian;
use object::elf::{FileHeader64, PT_NOTE};
use std::ops::Range;
use std::path::PathBuf;

/// How many mappings may lie between a module's header and an address in it.
const LOOK_BACK: usize = 32;
/// How many other files are tried as the owner of a mapping that is not theirs.
const MAX_OTHER_FILES: usize = 4;
/// The largest anonymous mapping that is taken for a copy of a file.
const MAX_INJECTED: u64 = 1 << 20;

/// The first page of a module, as it was at one instant.
type Head = [u8; HEAD_SIZE];

/// Bytes in the process that are there only while a module is: its build id, or else its first
/// page.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fingerprint {
    pub address: u64,
    pub bytes: Vec<u8>,
    pub is_build_id: bool,
}

impl Fingerprint {
    pub fn range(&self) -> Range<u64> {
        self.address..self.address.saturating_add(self.bytes.len() as u64)
    }

    /// The build id in a note segment of the module whose `head` is at `start`.
    fn of_build_id(
        process: &Process,
        segment: &Segment,
        bias: u64,
        head: &Head,
        start: u64,
    ) -> Option<Fingerprint> {
        let notes_at = bias.wrapping_add(segment.address);
        let mut notes = vec![0; segment.file_size.min(HEAD_SIZE as u64) as usize];

        // The copy of the first page is preferred to a new read: a library that has been unloaded
        // meanwhile must not seem to lack an id.
        let rest_of_head = head.get(notes_at.wrapping_sub(start) as usize..);
        match rest_of_head.and_then(|rest| rest.get(..notes.len())) {
            Some(in_head) => notes.copy_from_slice(in_head),
            None => _ = process.read(notes_at, &mut notes),
        }

        let id = segment.build_id(&notes)?;
        let offset = id.as_ptr().addr() - notes.as_ptr().addr();
        Some(Fingerprint {
            address: notes_at.wrapping_add(offset as u64),
            bytes: id.to_vec(),
            is_build_id: true,
        })
    }

    fn of_first_page(first: &Segment, head: &Head, start: u64) -> Fingerprint {
        // In a writable first page, as `ld -N` makes, only the header stays as it is.
        let length = if first.writable {
            size_of::<FileHeader64<LittleEndian>>()
        } else {
            HEAD_SIZE
        };
        Fingerprint {
            address: start,
            bytes: head[..length].to_vec(),
            is_build_id: false,
        }
    }
}

/// A module as the process has it loaded.
pub struct Loaded<'a> {
    /// The mapping that starts with the ELF header.
    pub header: &'a Mapping,
    pub bias: u64,
    pub fingerprint: Fingerprint,
    segments: Vec<Segment>,
}

/// Finds the module that `mappings[index]` belongs to.
pub fn find<'a>(process: &Process, mappings: &'a [Mapping], index: usize) -> Option<Loaded<'a>> {
    let mapping = &mappings[index];
    if mapping.path.as_os_str() == "[vdso]" {
        return Loaded::at(process, mapping, mappings);
    }
    if let Some(copy) = Loaded::injected(process, mapping, mappings) {
        return Some(copy);
    }

    let nearby = mappings[..=index].iter().rev().take(LOOK_BACK);
    let earlier = nearby.filter(|header| header.file.is_some() && header.readable);

    // lld maps a small file's first page several times, so each mapping that starts with a header
    // has to be tried.
    let of_same_file = earlier
        .clone()
        .filter(|header| header.file == mapping.file && header.offset <= mapping.offset);
    // .bss has no file, nor has code that a server moved to huge pages.
    let of_other_files = earlier.filter(|header| header.file != mapping.file && header.offset == 0);

    of_same_file
        .chain(of_other_files.take(MAX_OTHER_FILES))
        .filter_map(|header| Loaded::at(process, header, mappings))
        .find(|loaded| loaded.explains(mapping))
}

pub fn is_anonymous(mapping: &Mapping) -> bool {
    mapping.file.is_none() && mapping.path.as_os_str().is_empty()
}

pub fn size_of_mapping(mapping: &Mapping) -> u64 {
    mapping.range.end - mapping.range.start
}

impl<'a> Loaded<'a> {
    /// `None` unless the mapping `header` starts with an ELF header.
    fn at(process: &Process, header: &'a Mapping, mappings: &[Mapping]) -> Option<Loaded<'a>> {
        let start = header.range.start;
        let head: Head = process.read_array(start)?;

        let table = elf::program_headers(&head)?;
        let segments = match head.get(table.start as usize..table.end as usize) {
            Some(bytes) => elf::segments(bytes),
            None => read_moved_program_headers(process, table, header, mappings)?,
        };
        let first = segments.iter().find(|segment| segment.is_load())?;
        let bias = first.bias(start);

        let fingerprint = segments
            .iter()
            .filter(|segment| segment.kind == PT_NOTE)
            .find_map(|notes| Fingerprint::of_build_id(process, notes, bias, &head, start))
            .unwrap_or_else(|| Fingerprint::of_first_page(first, &head, start));
        Some(Loaded {
            header,
            bias,
            fingerprint,
            segments,
        })
    }

    /// A file of one segment that was copied whole into anonymous memory, as the heap agent is.
    fn injected(
        process: &Process,
        mapping: &'a Mapping,
        mappings: &[Mapping],
    ) -> Option<Loaded<'a>> {
        if size_of_mapping(mapping) > MAX_INJECTED || !mapping.executable || !is_anonymous(mapping)
        {
            return None;
        }

        Loaded::at(process, mapping, mappings).filter(|loaded| loaded.load_segments().count() == 1)
    }

    /// The path that the module is known by.
    pub fn path(&self) -> PathBuf {
        if is_anonymous(self.header) {
            "[injected]".into()
        } else {
            self.header.path.clone()
        }
    }

    pub fn load_segments(&self) -> impl Iterator<Item = &Segment> {
        self.segments.iter().filter(|segment| segment.is_load())
    }

    /// Whether one of the segments puts `mapping` where it is.
    fn explains(&self, mapping: &Mapping) -> bool {
        self.load_segments()
            .any(|segment| self.segment_explains(segment, mapping))
    }

    fn segment_explains(&self, segment: &Segment, mapping: &Mapping) -> bool {
        let start = mapping.range.start.wrapping_sub(self.bias);
        let first_page = segment.address - segment.address % page_size();
        let is_inside = (first_page..segment.addresses().end).contains(&start);

        // Code is writable for a while when something patches it.
        let has_permissions = (segment.executable || !mapping.executable)
            && (segment.writable || !mapping.writable || mapping.executable);

        let offset = segment
            .offset
            .wrapping_add(start.wrapping_sub(segment.address));
        let has_offset = mapping.file != self.header.file
            || mapping.offset == self.header.offset.wrapping_add(offset);

        is_inside && has_permissions && has_offset
    }
}

/// BOLT and patchelf move the program headers into a segment that they add at the end of the file.
/// `table` is where in the file they are.
fn read_moved_program_headers(
    process: &Process,
    table: Range<u64>,
    header: &Mapping,
    mappings: &[Mapping],
) -> Option<Vec<Segment>> {
    let has_table = |mapping: &&Mapping| {
        let in_file = mapping.offset..mapping.offset.saturating_add(size_of_mapping(mapping));
        mapping.readable && mapping.file == header.file && in_file.contains(&table.start)
    };
    let holder = mappings
        .iter()
        .skip_while(|mapping| mapping.range.start < header.range.start)
        .take(LOOK_BACK)
        .find(has_table)?;

    let mut bytes = vec![0; (table.end - table.start) as usize];
    let length = process.read(
        holder.range.start + (table.start - holder.offset),
        &mut bytes,
    );
    (length == bytes.len()).then(|| elf::segments(&bytes))
}
