//! The memory that values are read from: the thread's copied stack first, then the process, then
//! its files.

use super::Missing;
use crate::capture::Snapshot;
use crate::module::AddressSpace;
use crate::sys::page_size;
use rustc_hash::FxHashMap;

const MAX_PAGES: usize = 4096;

struct Page {
    bytes: Vec<u8>,
    is_constant: bool,
}

pub struct Memory<'a> {
    pub space: AddressSpace,
    pub snapshot: Option<&'a Snapshot>,
    /// Bytes were read that are not in the snapshot, and may have changed since it was taken.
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

    /// Up to `length` bytes. They end early at the first that cannot be read.
    pub fn read_some(&mut self, address: u64, length: usize) -> Vec<u8> {
        let mut bytes = Vec::new();
        while let Some(at) = address
            .checked_add(bytes.len() as u64)
            .filter(|_| bytes.len() < length)
        {
            let part = self.bytes_from(at);
            if part.is_empty() {
                break;
            }
            bytes.extend(&part[..part.len().min(length - bytes.len())]);
        }
        bytes
    }

    pub fn read(&mut self, address: u64, length: usize) -> Result<Vec<u8>, Missing> {
        Some(self.read_some(address, length))
            .filter(|bytes| bytes.len() == length)
            .ok_or(Missing::Unavailable)
    }

    pub fn word(&mut self, address: u64) -> Result<u64, Missing> {
        Ok(super::little_endian(&self.read(address, 8)?) as u64)
    }

    /// The bytes before a NUL, at most `limit`, and whether the NUL was reached. `None` if there is
    /// nothing to read.
    pub fn string(&mut self, address: u64, limit: usize) -> Option<(Vec<u8>, bool)> {
        let mut bytes = Vec::new();
        while let Some(at) = address.checked_add(bytes.len() as u64) {
            let part = self.bytes_from(at);
            let text = part
                .iter()
                .take(limit - bytes.len())
                .take_while(|&&byte| byte != 0);
            let before = bytes.len();
            bytes.extend(text);
            match part.get(bytes.len() - before) {
                Some(&next) => return Some((bytes, next == 0)),
                None if part.is_empty() => break,
                None => {}
            }
        }
        (!bytes.is_empty()).then_some((bytes, false))
    }

    /// The bytes from `address` to the end of the copy or the page that has it.
    fn bytes_from(&mut self, address: u64) -> &[u8] {
        if let Some(copied) = self
            .snapshot
            .and_then(|snapshot| snapshot.bytes_from(address))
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
    // A core leaves out what a process cannot have changed. A writable segment may have been
    // relocated.
    if length == 0
        && !space.process().has_all_memory()
        && let Some(placed) = space
            .module_at(start + page_size() - 1)
            .or_else(|| space.module_at(start))
        && !placed.module.from_memory
    {
        bytes = placed
            .module
            .elf
            .constant_page(placed.svma(start), page_size())
            .to_vec();
    }
    Page { bytes, is_constant }
}
