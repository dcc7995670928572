//! Giving a recording the names that the machine it was made on did not have.

use crate::elf::Svma;
use crate::module::{Catalog, Module};
use crate::profile::Record;
use crate::symbol::Symbolizer;
use std::sync::Arc;

pub struct Renamer<'a> {
    catalog: &'a Catalog,
    symbols: Symbolizer,
    /// By the recording's module id: a file of the same build, if one was found.
    modules: Vec<Option<Arc<Module>>>,
    warnings: Vec<String>,
}

impl Renamer<'_> {
    pub fn new(catalog: &Catalog) -> Renamer<'_> {
        Renamer {
            catalog,
            symbols: Symbolizer::new(false),
            modules: Vec::new(),
            warnings: Vec::new(),
        }
    }

    pub fn improve(&mut self, record: &mut Record) {
        match record {
            Record::Module(module) => {
                let id = module
                    .build_id
                    .as_deref()
                    .and_then(crate::text::from_hex)
                    .filter(|_| module.debug_file.is_none());
                let found = id.and_then(|id| {
                    self.catalog
                        .find_build(module.path.as_ref(), &id, &mut self.warnings)
                });
                module.debug_file = found
                    .as_ref()
                    .map(|found| found.name.clone())
                    .or(module.debug_file.take());
                self.modules.push(found);
            }
            Record::Location(location)
                if location
                    .calls
                    .iter()
                    .any(|call| call.function.is_none() || call.line.is_none()) =>
            {
                let Some(module) = location
                    .module
                    .and_then(|id| self.modules.get(id as usize)?.as_ref())
                else {
                    return;
                };
                let resolved = self.symbols.at(module, Svma(location.address));
                let is_signal = location
                    .calls
                    .iter()
                    .any(|call| call.function.as_deref() == Some(crate::symbol::SIGNAL_FRAME));
                if !is_signal && resolved.calls.iter().all(|call| call.function.is_some()) {
                    resolved.write_to(location);
                }
            }
            _ => {}
        }
    }

    /// Drops the complaints about modules that have been found, and adds our own.
    pub fn revise_notes(self, notes: &mut Vec<String>) {
        let found: Vec<String> = self
            .modules
            .iter()
            .flatten()
            .filter_map(|module| module.build_id())
            .collect();
        notes.retain(|note| !found.iter().any(|id| note.contains(id)));
        notes.extend(self.warnings);
    }
}
