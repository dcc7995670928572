//! The whole list of a process's modules, for `--modules`.

use super::data::ProcessDump;
use crate::module::{AddressSpace, Catalog};
use crate::symbol::ModuleRecord;
use crate::text;
use rustc_hash::FxHashSet;
use std::sync::Arc;

/// Adds the modules that no stack has a frame in. Nothing is downloaded for those.
pub fn add_all(dumped: &mut ProcessDump, catalog: &Arc<Catalog>, warnings: &mut Vec<String>) {
    let key = |record: &ModuleRecord| (record.path.clone(), record.build_id.clone());
    let mut listed: FxHashSet<_> = dumped.modules.iter().map(key).collect();

    let mut space = AddressSpace::new(Arc::clone(&dumped.process), Arc::clone(catalog));
    for module in space.modules().into_iter().map(|placed| placed.module) {
        if module.from_memory && catalog.shows_sections() {
            let why = "its sections are unknown, since its file is gone or out of reach";
            warnings.push(format!("{}: {why}", module.name));
        }

        let record = ModuleRecord {
            debug_file: module.debug_file().map(|file| text::from_path(&file.path)),
            ..module.record()
        };
        if listed.insert(key(&record)) {
            dumped.modules.push(record);
            let own = module.warnings().into_iter();
            warnings.extend(own.map(|warning| format!("{}: {warning}", module.name)));
        }
    }
}
