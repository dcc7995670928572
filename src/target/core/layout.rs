//! The mappings of a core's process, as `/proc/PID/maps` would have listed them.
//!
//! The segments tell permissions and the notes tell files. `gcore` writes no segment for a file
//! that the process has not changed, so there the permissions come from the file's own program
//! headers.

use super::memory::Memory;
use super::notes::{MappedFile, Notes};
use crate::elf::{self, HEAD_SIZE, Segment};
use crate::target::maps::{FileId, Mapping};
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;
use std::path::Path;

/// A core tells neither device nor inode. Its files get this device, and a number for each path.
const NO_DEVICE: u64 = u64::MAX;

/// The result is sorted and free of overlaps.
pub fn mappings(memory: &Memory, notes: &Notes) -> Vec<Mapping> {
    let mut layout = Layout {
        memory,
        page_size: notes.page_size(),
        by_start: BTreeMap::new(),
        loads: Vec::new(),
    };
    for segment in memory.loads() {
        let mapping = anonymous_mapping(segment, notes);
        layout.by_start.insert(segment.address, mapping);
    }

    let mut inodes: FxHashMap<&Path, u64> = FxHashMap::default();
    for parts in notes.files.chunk_by(|a, b| a.path == b.path) {
        let next_inode = inodes.len() as u64 + 1;
        let id = FileId {
            device: NO_DEVICE,
            inode: *inodes.entry(&parts[0].path).or_insert(next_inode),
        };
        layout.add_file(id, parts);
    }

    layout.without_overlaps()
}

struct Layout<'a> {
    memory: &'a Memory,
    page_size: u64,
    by_start: BTreeMap<u64, Mapping>,
    /// The segments of the latest image. If the program has moved a part of it, the mappings of its
    /// file are not consecutive.
    loads: Vec<Segment>,
}

impl Layout<'_> {
    /// Adds consecutive mappings of one file, in the place of the anonymous ones at their
    /// addresses.
    fn add_file(&mut self, id: FileId, parts: &[MappedFile]) {
        for part in parts {
            let start = part.range.start;
            // A header need not start a new image: lld maps a small file's first page once for each
            // segment. In an archive, an image can start at any offset.
            if self.load_at(start).is_none()
                && let Some(of_next_image) = placed_loads(self.memory, start)
            {
                self.loads = of_next_image;
            }

            let mut mapping = Mapping {
                range: part.range.clone(),
                readable: true,
                writable: false,
                executable: false,
                offset: part.offset,
                file: Some(id),
                path: part.path.clone(),
                deleted: part.deleted,
            };
            if let Some(dumped) = self.by_start.get(&start) {
                mapping.writable = dumped.writable;
                mapping.executable = dumped.executable;
            } else if let Some(load) = self.load_at(start) {
                mapping.writable = load.writable;
                mapping.executable = load.executable;
            }
            self.by_start.insert(start, mapping);
        }
    }

    /// The last of the latest image's segments that has a part of the page at `address`.
    fn load_at(&self, address: u64) -> Option<&Segment> {
        self.loads.iter().rfind(|load| {
            let first_page = load.address - load.address % self.page_size;
            (first_page..load.addresses().end).contains(&address)
        })
    }

    fn without_overlaps(self) -> Vec<Mapping> {
        let mut mappings = Vec::new();
        let mut end = 0;
        for mapping in self.by_start.into_values() {
            if mapping.range.start >= end && !mapping.range.is_empty() {
                end = mapping.range.end;
                mappings.push(mapping);
            }
        }
        mappings
    }
}

fn anonymous_mapping(segment: &Segment, notes: &Notes) -> Mapping {
    let range = segment.addresses();
    let holds = |address: Option<u64>| address.is_some_and(|address| range.contains(&address));
    let name = if holds(notes.vdso) {
        "[vdso]"
    } else if holds(notes.on_stack) {
        "[stack]"
    } else {
        ""
    };

    Mapping {
        range,
        readable: true,
        writable: segment.writable,
        executable: segment.executable,
        offset: 0,
        file: None,
        path: name.into(),
        deleted: false,
    }
}

/// The loaded segments of the ELF image whose header is at `start`, at their addresses in the
/// process.
fn placed_loads(memory: &Memory, start: u64) -> Option<Vec<Segment>> {
    let mut head = [0; HEAD_SIZE];
    memory.read(start, &mut head);
    let table = elf::program_headers(&head)?;

    let mut loads = elf::segments(head.get(table.start as usize..table.end as usize)?);
    loads.retain(Segment::is_load);

    let bias = loads.first()?.bias(start);
    for load in &mut loads {
        load.address = load.address.wrapping_add(bias);
    }
    Some(loads)
}
