//! From a mapping to the module behind it: where its ELF header is, and which file really is the
//! one that was loaded.
//!
//! A path proves nothing. The file may have been replaced, or be another one in our mount
//! namespace. So identity comes from the process's memory, and a file is used only if it agrees.

use super::debug_file::Search;
use crate::elf::{self, Elf, HEAD_SIZE, Segment};
use crate::sys::fs::{open_regular, open_regular_in};
use crate::target::Process;
use crate::target::maps::Mapping;
use crate::text;
use std::fs::File;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::PathBuf;

/// How many mappings may lie between a module's header and an address in it.
const LOOK_BACK: usize = 32;
/// The largest image that we rebuild from memory.
const MAX_IMAGE: u64 = 1 << 30;
/// The largest anonymous mapping that is taken for a copy of a file.
const MAX_INJECTED: u64 = 1 << 20;

/// Bytes in the process that are there only while a module is: its build id, or else its first
/// page.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Witness {
    pub address: u64,
    pub bytes: Vec<u8>,
    is_build_id: bool,
}

/// A module as the process has it loaded.
pub struct Loaded<'a> {
    /// The mapping that starts with the ELF header.
    pub header: &'a Mapping,
    pub bias: u64,
    pub witness: Witness,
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
    let earlier = || {
        mappings[..=index]
            .iter()
            .rev()
            .take(LOOK_BACK)
            .filter(|m| m.file.is_some() && m.readable)
    };
    // lld maps a small file's first page several times, so each mapping that starts with a header
    // has to be tried.
    let of_same_file =
        earlier().filter(|header| header.file == mapping.file && header.offset <= mapping.offset);
    // .bss has no file, nor has code that a server moved to huge pages.
    let of_other_file = earlier()
        .filter(|header| header.file != mapping.file && header.offset == 0)
        .take(4);
    of_same_file
        .chain(of_other_file)
        .filter_map(|header| Loaded::at(process, header, mappings))
        .find(|l| l.explains(mapping))
}

fn is_anonymous(mapping: &Mapping) -> bool {
    mapping.file.is_none() && mapping.path.as_os_str().is_empty()
}

impl<'a> Loaded<'a> {
    /// A file of one segment that was copied whole into anonymous memory, as the heap agent is.
    fn injected(
        process: &Process,
        mapping: &'a Mapping,
        mappings: &[Mapping],
    ) -> Option<Loaded<'a>> {
        let is_small = mapping.range.end - mapping.range.start <= MAX_INJECTED;
        if !is_small || !mapping.executable || !is_anonymous(mapping) {
            return None;
        }

        let loaded = Loaded::at(process, mapping, mappings)?;
        (loaded
            .segments
            .iter()
            .filter(|segment| segment.is_load())
            .count()
            == 1)
            .then_some(loaded)
    }

    /// The path that the module is known by.
    pub fn path(&self) -> PathBuf {
        if is_anonymous(self.header) {
            "[injected]".into()
        } else {
            self.header.path.clone()
        }
    }

    fn at(process: &Process, header: &'a Mapping, mappings: &[Mapping]) -> Option<Loaded<'a>> {
        let head: [u8; HEAD_SIZE] = process.read_array(header.range.start)?;
        let table = elf::program_headers(&head)?;
        let segments = head
            .get(table.start as usize..table.end as usize)
            .map(elf::segments)
            .or_else(|| {
                // BOLT and patchelf move the table into a segment that they add at the end of the
                // file.
                let later = mappings
                    .iter()
                    .skip_while(|mapping| mapping.range.start < header.range.start)
                    .take(LOOK_BACK);
                let file_range = |mapping: &Mapping| {
                    mapping.offset
                        ..mapping
                            .offset
                            .saturating_add(mapping.range.end - mapping.range.start)
                };
                let holder = later
                    .filter(|mapping| mapping.readable && mapping.file == header.file)
                    .find(|mapping| file_range(mapping).contains(&table.start))?;
                let mut bytes = vec![0; (table.end - table.start) as usize];
                (process.read(
                    holder.range.start + (table.start - holder.offset),
                    &mut bytes,
                ) == bytes.len())
                .then(|| elf::segments(&bytes))
            })?;
        let first = segments.iter().find(|segment| segment.is_load())?;
        let bias = first.bias(header.range.start);
        let build_id = segments
            .iter()
            .filter(|segment| segment.kind == object::elf::PT_NOTE)
            .find_map(|segment| {
                let start = bias.wrapping_add(segment.address);
                let mut notes = vec![0; segment.file_size.min(HEAD_SIZE as u64) as usize];
                // The first page is from one instant. A library that is unloaded meanwhile must not
                // seem to lack an id.
                match head
                    .get(start.wrapping_sub(header.range.start) as usize..)
                    .and_then(|rest| rest.get(..notes.len()))
                {
                    Some(in_head) => notes.copy_from_slice(in_head),
                    None => _ = process.read(start, &mut notes),
                }
                let id = segment.build_id(&notes)?;
                let address =
                    start.wrapping_add((id.as_ptr().addr() - notes.as_ptr().addr()) as u64);
                Some(Witness {
                    address,
                    bytes: id.to_vec(),
                    is_build_id: true,
                })
            });
        // In a writable first page, as `ld -N` makes, only the headers stay as they are.
        let constant = if first.writable {
            size_of::<object::elf::FileHeader64<object::LittleEndian>>()
        } else {
            HEAD_SIZE
        };
        let first_page = || Witness {
            address: header.range.start,
            bytes: head[..constant].to_vec(),
            is_build_id: false,
        };
        Some(Loaded {
            header,
            bias,
            witness: build_id.unwrap_or_else(first_page),
            segments,
        })
    }

    /// Whether one of the segments puts `mapping` where it is.
    fn explains(&self, mapping: &Mapping) -> bool {
        let start = mapping.range.start.wrapping_sub(self.bias);
        self.segments
            .iter()
            .filter(|segment| segment.is_load())
            .any(|segment| {
                let page = segment.address - segment.address % crate::sys::page_size();
                let offset = segment
                    .offset
                    .wrapping_add(start.wrapping_sub(segment.address));
                (page..segment.addresses().end).contains(&start)
                    && (segment.executable || !mapping.executable)
                    && (segment.writable || !mapping.writable || mapping.executable)
                    && (mapping.file != self.header.file
                        || self.header.offset.wrapping_add(offset) == mapping.offset)
            })
    }

    /// Whether the very file that `maps` named is another build than memory holds. The mapping has
    /// then been replaced.
    pub fn is_outdated(&self, process: &Process) -> bool {
        let Mapping {
            path,
            file: Some(id),
            offset: 0,
            ..
        } = self.header
        else {
            return false;
        };
        let file = open_regular_in(&process.path("root"), path).ok();
        let mapped = file.filter(|file| {
            file.metadata()
                .is_ok_and(|metadata| (metadata.dev(), metadata.ino()) == (id.device, id.inode))
        });
        let mut bytes = vec![0; self.witness.bytes.len()];
        let offset = self.witness.address.wrapping_sub(self.header.range.start);
        let is_in_mapping = self.header.range.contains(&self.witness.address);
        is_in_mapping
            && mapped.is_some_and(|file| {
                file.read_exact_at(&mut bytes, offset).is_ok() && bytes != self.witness.bytes
            })
    }

    /// The module's file, if any of the ways to it leads to the right one.
    pub fn open_file(&self, process: &Process, search: &Search) -> Option<Elf> {
        let Mapping {
            range,
            path,
            file: Some(id),
            offset: 0,
            ..
        } = self.header
        else {
            return None;
        };
        let mapped_file = process.path(&format!("map_files/{:x}-{:x}", range.start, range.end));
        let ways: [&dyn Fn() -> Option<File>; 5] = [
            // Exact even for a deleted file, but only the privileged may use it.
            &|| open_regular(&mapped_file).ok(),
            &|| open_regular_in(&process.path("root"), path).ok(),
            &|| open_regular(&process.path("exe")).ok(),
            // The path of a file in a chroot is given from our root, not from the process's.
            &|| open_regular(path).ok(),
            &|| open_regular_in(search.sysroot.as_ref()?, path).ok(),
        ];
        ways.iter().filter_map(|open| open()).find_map(|file| {
            // The device is left out: overlayfs and btrfs report one in `maps` and another in
            // `stat`.
            let same_inode = file
                .metadata()
                .is_ok_and(|metadata| metadata.ino() == id.inode);
            let elf = Elf::open(&file).ok()?;
            ((self.witness.is_build_id || same_inode) && self.agrees_with(&elf)).then_some(elf)
        })
    }

    fn agrees_with(&self, elf: &Elf) -> bool {
        match self.witness.is_build_id {
            true => elf.build_id() == Some(&self.witness.bytes),
            false => self
                .witness
                .bytes
                .iter()
                .zip(elf.bytes())
                .all(|(a, b)| a == b),
        }
    }

    /// As [`Loaded::open_file`]. A core lacks the code, so a file that is missing or in doubt gets
    /// a warning.
    pub fn open_stand_in(
        &self,
        process: &Process,
        search: &Search,
        warnings: &mut Vec<String>,
    ) -> Option<Elf> {
        let Mapping {
            range,
            path,
            file: Some(_),
            offset: 0,
            ..
        } = self.header
        else {
            return None;
        };
        let copies = search.directories.iter().filter_map(|directory| {
            let copy = directory.join(path.file_name()?);
            let elf = Elf::open(&open_regular(&copy).ok()?)
                .ok()
                .filter(|elf| elf.section(".text").is_some())?;
            Some((copy, Ok(elf)))
        });
        let found = process
            .stand_ins(path)
            .into_iter()
            .map(|(path, file)| (path, Elf::open(&file)))
            .chain(copies)
            .find_map(|(path, elf)| {
                let same_build = |elf| {
                    if self.agrees_with(&elf) {
                        Ok(elf)
                    } else {
                        Err("from another build".to_owned())
                    }
                };
                let warn =
                    |why| warnings.push(format!("ignored {}: it is {why}", text::from_path(&path)));
                elf.and_then(same_build).map_err(warn).ok()
            });
        let id = self
            .witness
            .is_build_id
            .then(|| text::hex(&self.witness.bytes));
        warnings.extend(match (&found, id) {
            (None, id) => Some(format!(
                "no file of this build ({}) was found, so stacks may end in it; give --exe FILE or --sysroot DIR",
                id.map_or("no build id".into(), |id| format!("build id {id}"))
            )),
            _ if process.is_header_from_stand_in(range.start) => {
                Some("the core lacks its build id, so the file found for it could not be checked".into())
            }
            (_, None) => Some("it has no build id, so only the first page of the file found for it was checked".into()),
            _ => None,
        });
        found
    }

    /// Rebuilds the loaded parts of the file from memory. They hold the unwind tables and the
    /// exported names.
    pub fn read_image(&self, process: &Process) -> Option<Elf> {
        let loads = || self.segments.iter().filter(|segment| segment.is_load());
        let size = loads()
            .map(|segment| segment.offset.saturating_add(segment.file_size))
            .max()?;
        let mut image = vec![0; Some(size).filter(|&size| size <= MAX_IMAGE)? as usize];
        for segment in loads() {
            let place = &mut image[segment.offset as usize..][..segment.file_size as usize];
            process.read(self.bias.wrapping_add(segment.address), place);
        }
        // A copy of the whole file has its symbols too, beyond the segment.
        if is_anonymous(self.header) {
            image.resize(
                image
                    .len()
                    .max((self.header.range.end - self.header.range.start) as usize),
                0,
            );
            process.read(self.header.range.start, &mut image);
        }
        // It may have been unloaded, and another put in its place, before or while it was read.
        let mut now = vec![0; self.witness.bytes.len()];
        let is_same =
            process.read(self.witness.address, &mut now) == now.len() && now == self.witness.bytes;
        let elf = Elf::of_memory(is_same.then(|| image.into())?, self.bias).ok()?;
        (!self.witness.is_build_id || elf.build_id() == Some(&now)).then_some(elf)
    }
}
