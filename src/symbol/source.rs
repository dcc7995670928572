//! The text of a source file that a module's debug information names.

use super::dwarf;
use crate::model::record::ModuleRecord;
use crate::module::source::{self, Embedded};
use crate::module::{Catalog, Module};

use crate::text;

/// The lines of one of a module's source files, safe to print. There are none if it cannot be found.
/// Text in the debug information comes first, since it is certainly the one that was compiled.
pub fn lines_in(module: &Module, path: &str) -> Vec<String> {
    match module.embedded_sources(read_embedded).get(path) {
        Some(text) => source::lines_of(text),
        None => module.source_lines(path),
    }
}

/// As [`lines_in`], for a module of a profile. Its file may be gone, and a script has no module.
pub fn lines_in_recorded(
    module: Option<&ModuleRecord>,
    path: &str,
    catalog: &Catalog,
) -> Vec<String> {
    let build_id = module.and_then(|it| it.build_id.as_deref());
    if let Some(module) = module.and_then(|it| catalog.code_of(it.path.as_ref(), build_id)) {
        return lines_in(&module, path);
    }

    let build_id = build_id.and_then(text::from_hex);
    catalog.search.source_lines(path, None, build_id.as_deref())
}

fn read_embedded(module: &Module) -> Embedded {
    if module.elf.section(".debug_line").is_some() {
        return dwarf::embedded_sources(module, &module.elf);
    }

    let local = module.debug_file().cloned();
    match local.or_else(|| module.download(module.elf.build_id()?)) {
        Some(file) => dwarf::embedded_sources(module, &file.elf),
        None => Embedded::default(),
    }
}
