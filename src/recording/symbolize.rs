//! Giving a recording the names that the machine it was made on did not have.

use crate::elf::Svma;
use crate::model::record::{CallRecord, LocationRecord, ModuleRecord, Record};
use crate::model::{ModuleIndex, Table};
use crate::module::{Catalog, Module};
use crate::symbol::{SIGNAL_FRAME, Symbolizer};
use crate::text;
use std::sync::Arc;

/// Looks names up as a recording is read. It must see every record, in order.
pub struct LateSymbolizer<'a> {
    catalog: &'a Catalog,
    symbols: Symbolizer,
    /// For each of the recording's modules, a file of the same build, if one was found.
    modules: Table<ModuleIndex, Option<Arc<Module>>>,
    warnings: Vec<String>,
}

impl LateSymbolizer<'_> {
    pub fn new(catalog: &Catalog) -> LateSymbolizer<'_> {
        LateSymbolizer {
            catalog,
            symbols: Symbolizer::new(false),
            modules: Table::default(),
            warnings: Vec::new(),
        }
    }

    /// Fills in what a record lacks, if that can be found.
    pub fn improve(&mut self, record: &mut Record) {
        match record {
            Record::Module(module) => self.add_module(module),
            Record::Location(location) => self.improve_location(location),
            _ => {}
        }
    }

    fn add_module(&mut self, module: &mut ModuleRecord) {
        let found = self.find_build(module);
        if let Some(found) = &found {
            module.debug_file = Some(found.name.clone());
        }
        self.modules.push(found);
    }

    /// A module that had its debug file at the time is not looked for.
    fn find_build(&mut self, module: &ModuleRecord) -> Option<Arc<Module>> {
        if module.debug_file.is_some() {
            return None;
        }
        let build_id = text::from_hex(module.build_id.as_deref()?)?;
        self.catalog
            .find_build(module.path.as_ref(), &build_id, &mut self.warnings)
    }

    fn improve_location(&mut self, location: &mut LocationRecord) {
        let is_complete = |call: &CallRecord| call.function.is_some() && call.line.is_some();
        if location.calls.iter().all(is_complete) {
            return;
        }
        let Some(Some(module)) = location.module.and_then(|module| self.modules.get(module)) else {
            return;
        };

        // Only the unwinder can tell a signal's frame, so a lookup must not replace that name.
        let is_signal = |call: &CallRecord| call.function.as_deref() == Some(SIGNAL_FRAME);
        let resolved = self.symbols.at(module, Svma(location.address));
        let has_all_names = resolved.calls.iter().all(|call| call.function.is_some());
        if has_all_names && !location.calls.iter().any(is_signal) {
            resolved.write_to(location);
        }
    }

    /// Drops the complaints about modules that have been found, and adds our own.
    pub fn revise_notes(self, notes: &mut Vec<String>) {
        let found = self.modules.iter().flatten();
        let build_ids: Vec<String> = found.filter_map(|module| module.build_id()).collect();
        notes.retain(|note| !build_ids.iter().any(|build_id| note.contains(build_id)));
        notes.extend(self.warnings);
    }
}
