//! The mappings of a core's process, as `/proc/PID/maps` would have listed them.
//!
//! The segments tell permissions and the notes tell files. `gcore` writes no segment for a file
//! that the process has not changed, so there the permissions come from the file's own program
//! headers.

use super::Core;
use super::notes::Notes;
use crate::elf::{self, HEAD_SIZE, Segment};
use crate::target::maps::{FileId, Mapping};
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

pub fn mappings(core: &Core, notes: &Notes) -> Vec<Mapping> {
    let anonymous = |segment: &Segment| {
        let has = |address: Option<u64>| {
            address.is_some_and(|address| segment.addresses().contains(&address))
        };
        let name = [(notes.vdso, "[vdso]"), (notes.on_stack, "[stack]")]
            .into_iter()
            .find(|&(address, _)| has(address));
        Mapping {
            range: segment.addresses(),
            readable: true,
            writable: segment.writable,
            executable: segment.executable,
            offset: 0,
            file: None,
            path: name.map_or_else(PathBuf::new, |(_, name)| name.into()),
            deleted: false,
        }
    };
    let mut by_start: BTreeMap<u64, Mapping> = core
        .loads
        .iter()
        .map(|segment| (segment.address, anonymous(segment)))
        .collect();
    let mut numbers: FxHashMap<&Path, u64> = FxHashMap::default();
    for run in notes.files.chunk_by(|a, b| a.path == b.path) {
        let next = numbers.len() as u64 + 1;
        let id = FileId {
            device: u64::MAX,
            inode: *numbers.entry(&run[0].path).or_insert(next),
        };
        let mut loads = Vec::new();
        for file in run {
            let load_at = |loads: &[Segment]| {
                let has_page = |load: &&Segment| {
                    (load.address & !0xfff..load.addresses().end).contains(&file.range.start)
                };
                loads
                    .iter()
                    .rfind(has_page)
                    .map(|load| (load.writable, load.executable))
            };
            // lld maps a small file's first page once for each segment.
            if file.offset == 0 && load_at(&loads).is_none() {
                loads = placed_loads(core, file.range.start).unwrap_or_default();
            }
            let dumped = by_start
                .get(&file.range.start)
                .map(|mapping| (mapping.writable, mapping.executable));
            let (writable, executable) = dumped.or_else(|| load_at(&loads)).unwrap_or_default();
            let mapping = Mapping {
                range: file.range.clone(),
                readable: true,
                writable,
                executable,
                offset: file.offset,
                file: Some(id),
                path: file.path.clone(),
                deleted: file.deleted,
            };
            by_start.insert(file.range.start, mapping);
        }
    }
    let mut end = 0;
    let is_next = |mapping: &Mapping| {
        let fits = mapping.range.start >= end && !mapping.range.is_empty();
        end = if fits { mapping.range.end } else { end };
        fits
    };
    by_start.into_values().filter(is_next).collect()
}

/// The loaded segments of the ELF image whose header is at `start`, at their addresses in the
/// process.
fn placed_loads(core: &Core, start: u64) -> Option<Vec<Segment>> {
    let mut head = [0; HEAD_SIZE];
    core.read(start, &mut head);
    let table = elf::program_headers(&head)?;
    let mut loads = elf::segments(head.get(table.start as usize..table.end as usize)?);
    loads.retain(Segment::is_load);
    let bias = loads.first()?.bias(start);
    loads
        .iter_mut()
        .for_each(|load| load.address = load.address.wrapping_add(bias));
    Some(loads)
}
