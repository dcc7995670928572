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
/// How many other files, and how many anonymous copies, are tried as the owner of a mapping that is not theirs.
const MAX_OTHER_FILES: usize = 4;
/// The largest anonymous mapping that is taken for a copy of a file.
const MAX_INJECTED: u64 = 1 << 20;
const HUGE_PAGE_SIZE: u64 = 2 << 20;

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
    pub origin: Origin<'a>,
    pub bias: u64,
    pub fingerprint: Fingerprint,
    segments: Vec<Segment>,
}

/// What tells which file a module was loaded from.
pub enum Origin<'a> {
    /// The header's own mapping. The image starts at that mapping's offset in the file.
    Header,
    /// The program has replaced the header's mapping with a copy, and this one is left of the file.
    Remnant(&'a Mapping),
    /// No mapping of the file is left, but it is the program, whose path the kernel knows.
    Program(PathBuf),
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
    let readable = nearby.filter(|header| header.readable);
    let earlier = readable.clone().filter(|header| header.file.is_some());

    // lld maps a small file's first page several times, so each mapping that starts with a header
    // has to be tried.
    let of_same_file = earlier
        .clone()
        .filter(|header| header.file == mapping.file && header.offset <= mapping.offset);
    // .bss has no file, nor has code that a server moved to huge pages.
    let of_other_files = earlier.filter(|header| header.file != mapping.file && header.offset == 0);
    let in_files = of_same_file
        .chain(of_other_files.take(MAX_OTHER_FILES))
        .filter_map(|header| Loaded::at(process, header, mappings));

    // The header may have been moved along with the code. The program's data is not searched.
    let in_copies = readable
        .filter(|header| is_anonymous(header) && (header.executable || !header.writable))
        .take(MAX_OTHER_FILES)
        .filter_map(|header| Loaded::at(process, header, mappings))
        .filter(|loaded| !loaded.is_injected());

    in_files
        .chain(in_copies)
        .find(|loaded| loaded.explains(mapping))
}

/// A program can give such memory a name.
pub fn is_anonymous(mapping: &Mapping) -> bool {
    let name = mapping.path.as_os_str().as_encoded_bytes();
    mapping.file.is_none() && (name.is_empty() || name.starts_with(b"[anon:"))
}

pub fn size_of_mapping(mapping: &Mapping) -> u64 {
    mapping.range.end - mapping.range.start
}

impl<'a> Loaded<'a> {
    /// `None` unless the mapping `header` starts with an ELF header.
    pub fn at(
        process: &Process,
        header: &'a Mapping,
        mappings: &'a [Mapping],
    ) -> Option<Loaded<'a>> {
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
        let mut loaded = Loaded {
            header,
            origin: Origin::Header,
            bias,
            fingerprint,
            segments,
        };

        // A memfd and the files behind huge pages count as deleted.
        if (is_anonymous(header) || header.deleted) && !loaded.is_injected() {
            let origin = loaded.remnant(mappings);
            let origin = origin.or_else(|| loaded.as_program(process));
            loaded.origin = origin.unwrap_or(Origin::Header);
        }
        Some(loaded)
    }

    /// A file of one segment that was copied whole into anonymous memory, as the heap agent is.
    fn injected(
        process: &Process,
        mapping: &'a Mapping,
        mappings: &'a [Mapping],
    ) -> Option<Loaded<'a>> {
        if size_of_mapping(mapping) > MAX_INJECTED || !mapping.executable || !is_anonymous(mapping)
        {
            return None;
        }

        Loaded::at(process, mapping, mappings).filter(Loaded::is_injected)
    }

    pub fn is_injected(&self) -> bool {
        is_anonymous(self.header) && self.load_segments().count() == 1
    }

    /// A mapping of data that is where the segments put it, and is of another file than the header.
    fn remnant(&self, mappings: &'a [Mapping]) -> Option<Origin<'a>> {
        let after = mappings.partition_point(|it| it.range.start <= self.header.range.start);
        let is_remnant = |mapping: &&Mapping| {
            let is_placed = |segment: &Segment| {
                self.starts_in(segment, mapping)
                    && mapping.offset == self.offset_of(segment, mapping)
            };
            mapping.file.is_some_and(|id| Some(id) != self.header.file)
                && !mapping.executable
                && !mapping.is_shared_memory()
                && self.load_segments().any(is_placed)
        };

        let mut later = mappings[after..].iter().take(LOOK_BACK);
        later.find(is_remnant).map(Origin::Remnant)
    }

    /// The program's file, if the module has the entry point and its header is not from that file.
    fn as_program(&self, process: &Process) -> Option<Origin<'a>> {
        let entry = process.entry()?.wrapping_sub(self.bias);
        self.load_segments()
            .find(|segment| segment.addresses().contains(&entry))?;

        let path = process.program_path()?;
        (path != self.header.path).then_some(Origin::Program(path))
    }

    /// A mapping of the file that the module was loaded from, if there is one.
    pub fn file_mapping(&self) -> Option<&'a Mapping> {
        match self.origin {
            Origin::Header => self.header.file.map(|_| self.header),
            Origin::Remnant(mapping) => Some(mapping),
            Origin::Program(_) => None,
        }
    }

    /// Where in its file the image starts. It is 0 unless the file is an archive.
    pub fn offset_in_file(&self) -> u64 {
        match self.origin {
            Origin::Header if self.header.file.is_some() => self.header.offset,
            _ => 0,
        }
    }

    /// The path that the module is known by.
    pub fn path(&self) -> PathBuf {
        match &self.origin {
            Origin::Header if self.is_injected() => "[injected]".into(),
            Origin::Header if is_anonymous(self.header) => "[anonymous]".into(),
            Origin::Header => self.header.path.clone(),
            Origin::Remnant(mapping) => mapping.path.clone(),
            Origin::Program(path) => path.clone(),
        }
    }

    pub fn load_segments(&self) -> impl Iterator<Item = &Segment> {
        self.segments.iter().filter(|segment| segment.is_load())
    }

    /// Whether one of the segments puts `mapping` where it is.
    fn explains(&self, mapping: &Mapping) -> bool {
        let is_of_file = self
            .file_mapping()
            .is_some_and(|it| it.file == mapping.file);
        let is_explained_by = |segment: &Segment| {
            // Code is writable for a while when something patches it.
            let has_permissions = (segment.executable || !mapping.executable)
                && (segment.writable || !mapping.writable || mapping.executable);
            let has_offset = !is_of_file || mapping.offset == self.offset_of(segment, mapping);
            self.starts_in(segment, mapping) && has_permissions && has_offset
        };

        self.load_segments().any(is_explained_by) || (!is_of_file && self.has_code_in(mapping))
    }

    /// Whether an executable mapping lies within the image and has some of its code. A copy that fills
    /// huge pages can begin in the segment before the code.
    fn has_code_in(&self, mapping: &Mapping) -> bool {
        let start = mapping.range.start.wrapping_sub(self.bias);
        let end = mapping.range.end.wrapping_sub(self.bias);
        let has_code = self.load_segments().any(|segment| {
            segment.executable && segment.address < end && start < segment.addresses().end
        });
        let ends_in_image = self
            .load_segments()
            .any(|segment| end <= segment.addresses().end.saturating_add(HUGE_PAGE_SIZE));

        mapping.executable && has_code && ends_in_image
    }

    fn starts_in(&self, segment: &Segment, mapping: &Mapping) -> bool {
        let start = mapping.range.start.wrapping_sub(self.bias);
        let first_page = segment.address - segment.address % page_size();
        (first_page..segment.addresses().end).contains(&start)
    }

    /// The offset in the file that a segment has at the start of a mapping.
    fn offset_of(&self, segment: &Segment, mapping: &Mapping) -> u64 {
        let start = mapping.range.start.wrapping_sub(self.bias);
        let in_image = segment
            .offset
            .wrapping_add(start.wrapping_sub(segment.address));
        self.offset_in_file().wrapping_add(in_image)
    }
}

/// BOLT and patchelf move the program headers into a segment that they add at the end of the file.
/// `table` is where in the image they are.
fn read_moved_program_headers(
    process: &Process,
    table: Range<u64>,
    header: &Mapping,
    mappings: &[Mapping],
) -> Option<Vec<Segment>> {
    let table = table.start.checked_add(header.offset)?..table.end.checked_add(header.offset)?;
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
