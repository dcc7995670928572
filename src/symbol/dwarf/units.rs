//! The units that have been read from the `.debug_info` sections of one module.

use super::headers::Headers;
use super::unit::Unit;
use super::{CORRUPT, Dwarf, report_corruption};
use crate::module::Module;
use gimli::DebugInfoOffset;
use rustc_hash::FxHashMap;
use std::rc::Rc;
use std::sync::Arc;

/// Tells a module's DWARF files apart, by address. A file that has been used as a key stays alive
/// as long as the module's `DebugInfo`, so no address is used twice.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct FileKey(usize);

impl FileKey {
    pub fn of(dwarf: &Arc<Dwarf>) -> FileKey {
        FileKey(Arc::as_ptr(dwarf).addr())
    }
}

pub struct Units {
    module: Arc<Module>,
    headers: FxHashMap<FileKey, Headers>,
    /// A unit that could not be read is remembered as `None`.
    read: FxHashMap<(FileKey, DebugInfoOffset), Option<Rc<Unit>>>,
}

impl Units {
    pub fn new(module: &Arc<Module>) -> Units {
        Units {
            module: Arc::clone(module),
            headers: FxHashMap::default(),
            read: FxHashMap::default(),
        }
    }

    pub fn module(&self) -> &Module {
        &self.module
    }

    pub fn add_file(&mut self, dwarf: &Arc<Dwarf>, headers: Headers) {
        self.headers.insert(FileKey::of(dwarf), headers);
    }

    /// A file that was not added is one whose `.debug_info` has been expanded whole.
    pub fn headers(&mut self, dwarf: &Arc<Dwarf>) -> &mut Headers {
        self.headers
            .entry(FileKey::of(dwarf))
            .or_insert_with(|| Headers::plain(&dwarf.debug_info))
    }

    /// Runs `read` on a file's headers, and warns if they have turned out to be corrupt.
    fn with_headers<T>(&mut self, dwarf: &Arc<Dwarf>, read: impl FnOnce(&mut Headers) -> T) -> T {
        let headers = self.headers(dwarf);
        let result = read(headers);
        if headers.is_corrupt {
            self.module.warn(CORRUPT.into());
        }
        result
    }

    /// Where each unit of a file starts.
    pub fn starts(&mut self, dwarf: &Arc<Dwarf>) -> Vec<DebugInfoOffset> {
        self.with_headers(dwarf, Headers::starts)
    }

    pub fn starting_at(&mut self, dwarf: &Arc<Dwarf>, start: DebugInfoOffset) -> Option<Rc<Unit>> {
        let key = (FileKey::of(dwarf), start);
        if let Some(known) = self.read.get(&key) {
            return known.clone();
        }

        let unit = self.parse(dwarf, start).map(Rc::new);
        self.read.insert(key, unit.clone());
        unit
    }

    fn parse(&mut self, dwarf: &Arc<Dwarf>, start: DebugInfoOffset) -> Option<Unit> {
        let Some(header) = self.with_headers(dwarf, |headers| headers.starting_at(start)) else {
            report_corruption(
                &self.module,
                format_args!("no unit starts at {:#x}", start.0),
            );
            return None;
        };

        let raw = dwarf
            .unit(header)
            .inspect_err(|error| report_corruption(&self.module, error))
            .ok()?;
        Some(Unit::new(&self.module, Arc::clone(dwarf), raw, None))
    }

    /// The unit that has the entry at this offset.
    pub fn around(&mut self, dwarf: &Arc<Dwarf>, entry: DebugInfoOffset) -> Option<Rc<Unit>> {
        let start = self.with_headers(dwarf, |headers| headers.start_around(entry))?;
        self.starting_at(dwarf, start)
    }

    /// Each unit holds its own abbreviations and file table, which add up over thousands of units.
    /// So whoever goes through all of them lets go of each.
    pub fn forget(&mut self, dwarf: &Arc<Dwarf>, start: DebugInfoOffset) {
        self.read.remove(&(FileKey::of(dwarf), start));
    }

    /// Forgets a unit unless an entry still refers to it.
    pub fn forget_if_unused(&mut self, dwarf: &Arc<Dwarf>, start: DebugInfoOffset) {
        if let Some(Some(unit)) = self.read.get(&(FileKey::of(dwarf), start))
            && Rc::strong_count(unit) == 1
        {
            self.forget(dwarf, start);
        }
    }
}
