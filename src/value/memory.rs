//! The memory that values are read from: the thread's copied stack first, then the process, then
//! its files.

use super::error::Missing;
use super::{WORD_SIZE, little_endian};
use crate::capture::Snapshot;
use crate::module::AddressSpace;
use crate::sys::page_size;
use rustc_hash::FxHashMap;

const MAX_PAGES: usize = 4096;

struct Page {
    bytes: Vec<u8>,
    /// Whether the page is of a file and read-only, so that it does not matter when it is read.
    is_constant: bool,
}

/// The start of a NUL-terminated string.
pub struct CText {
    pub bytes: Vec<u8>,
    /// Whether the NUL was reached.
    pub is_whole: bool,
}

pub struct Memory<'a> {
    pub space: AddressSpace,
    pub snapshot: Option<&'a Snapshot>,
    /// Whether bytes were read that are not in the snapshot, and may have changed since it was
    /// taken.
    pub went_beyond_snapshot: bool,
    pages: FxHashMap<u64, Page>,
}

impl<'a> Memory<'a> {
    pub fn new(space: AddressSpace) -> Memory<'a> {
        Memory {
            space,
            snapshot: None,
            went_beyond_snapshot: false,
            pages: FxHashMap::default(),
        }
    }

    /// Turns to another thread, or to none.
    pub fn start_over(&mut self, snapshot: Option<&'a Snapshot>) {
        self.snapshot = snapshot;
        self.pages.clear();
    }

    /// Exactly `length` bytes.
    pub fn read(&mut self, address: u64, length: usize) -> Result<Vec<u8>, Missing> {
        let mut bytes = Vec::new();
        while bytes.len() < length {
            let next = address.checked_add(bytes.len() as u64);
            let part = self.bytes_from(next.ok_or(Missing::Unavailable)?);
            if part.is_empty() {
                return Err(Missing::Unavailable);
            }
            bytes.extend(&part[..part.len().min(length - bytes.len())]);
        }
        Ok(bytes)
    }

    pub fn word(&mut self, address: u64) -> Result<u64, Missing> {
        Ok(little_endian(&self.read(address, WORD_SIZE)?) as u64)
    }

    /// The bytes before a NUL, at most `limit`. `None` if there is nothing to read.
    pub fn string(&mut self, address: u64, limit: usize) -> Option<CText> {
        let mut bytes = Vec::new();
        while let Some(next) = address.checked_add(bytes.len() as u64) {
            let part = self.bytes_from(next);
            if part.is_empty() {
                break;
            }

            for &byte in part {
                if byte == 0 || bytes.len() == limit {
                    let is_whole = byte == 0;
                    return Some(CText { bytes, is_whole });
                }
                bytes.push(byte);
            }
        }

        let is_whole = false;
        (!bytes.is_empty()).then_some(CText { bytes, is_whole })
    }

    /// The bytes from `address` to the end of the copy or the page that has it.
    fn bytes_from(&mut self, address: u64) -> &[u8] {
        if let Some(snapshot) = self.snapshot
            && let Some(copied) = snapshot.bytes_from(address)
        {
            return copied;
        }

        if self.pages.len() >= MAX_PAGES {
            self.pages.clear();
        }
        let start = address - address % page_size();
        let page = self
            .pages
            .entry(start)
            .or_insert_with(|| read_page(&mut self.space, start));

        self.went_beyond_snapshot |= !page.is_constant && !page.bytes.is_empty();
        page.bytes
            .get((address - start) as usize..)
            .unwrap_or_default()
    }
}

fn read_page(space: &mut AddressSpace, start: u64) -> Page {
    let is_constant = space
        .mapping(start)
        .is_some_and(|mapping| mapping.file.is_some() && !mapping.writable);

    let mut bytes = vec![0; page_size() as usize];
    let length = space.process().read(start, &mut bytes);
    bytes.truncate(length);

    if length == 0 && !space.process().has_all_memory() {
        bytes = page_from_file(space, start).unwrap_or_default();
    }
    Page { bytes, is_constant }
}

/// A core leaves out what a process cannot have changed, so such a page comes from its file. That
/// does not go for a writable segment, which may have been relocated.
fn page_from_file(space: &mut AddressSpace, start: u64) -> Option<Vec<u8>> {
    let last = start + page_size() - 1;
    let placed = space.module_at(last).or_else(|| space.module_at(start))?;
    if placed.module.from_memory {
        return None;
    }

    log::trace!(
        "the page at {start:#x} is looked for in {}",
        placed.module.name
    );
    let page = placed
        .module
        .elf
        .constant_page(placed.svma(start), page_size());
    Some(page.to_vec())
}
