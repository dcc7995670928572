//! The line tables of a file, read without the units that they belong to.
//!
//! clang's `-gline-directives-only` writes nothing else, and its `-gembed-source` puts the text of
//! each source file into them.

use super::lines::{self, Lines};
use super::{Dwarf, is_live, report_corruption, sections};
use crate::elf::{Elf, Reader, Svma};
use crate::module::Module;
use crate::module::source::Embedded;
use crate::symbol::call::{SourceFile, SourcePosition};
use gimli::{DebugLineOffset, IncompleteLineProgram, LineProgramHeader};
use std::sync::Arc;

const ADDRESS_SIZE: u8 = 8;
/// The most bytes of source text that are taken from one module.
const MAX_EMBEDDED: usize = 256 << 20;

/// The lines of a module that has no `.debug_info`.
pub struct LineTables {
    dwarf: Dwarf,
    tables: Vec<(LineProgramHeader<Reader>, Lines)>,
}

impl LineTables {
    /// `None` if the file has none.
    pub fn read(module: &Module, elf: &Elf) -> Option<LineTables> {
        let dwarf = load(module, elf)?;

        let mut tables = Vec::new();
        for program in programs(&dwarf) {
            let header = program.header().clone();
            match Lines::read(program, |start| is_live(module, start)) {
                Ok(lines) => tables.push((header, lines)),
                Err(error) => report_corruption(module, error),
            }
        }
        Some(LineTables { dwarf, tables })
    }

    pub fn position_at(&self, Svma(address): Svma) -> Option<SourcePosition> {
        let mut tables = self.tables.iter();
        let (header, row) =
            tables.find_map(|(header, lines)| Some((header, lines.at(address)?)))?;

        Some(SourcePosition {
            file: file_of(&self.dwarf, header, row.file.into()).map(Arc::new),
            line: (row.line != 0).then_some(row.line),
        })
    }
}

/// The source files whose text a module's debug information holds.
pub fn embedded_sources(module: &Module, elf: &Elf) -> Embedded {
    let mut sources = Embedded::default();
    let Some(dwarf) = load(module, elf) else {
        return sources;
    };

    let mut room = MAX_EMBEDDED;
    for program in programs(&dwarf).filter(|it| it.header().file_has_source()) {
        let header = program.header();
        for (index, entry) in (0..).zip(header.file_names()) {
            // A file whose text was not at hand has an empty string.
            if let Some(source) = entry.source()
                && let Ok(text) = dwarf.attr_line_string(source)
                && !text.is_empty()
                && let Some(file) = file_of(&dwarf, header, index)
                && !sources.contains_key(&file.path)
            {
                let Some(left) = room.checked_sub(text.len()) else {
                    log::debug!("{}: it embeds more source than is read", module.name);
                    return sources;
                };
                room = left;
                sources.insert(file.path, text.to_vec());
            }
        }
    }
    sources
}

fn load(module: &Module, elf: &Elf) -> Option<Dwarf> {
    elf.section(".debug_line")?;
    sections::load_line_tables(elf)
        .inspect_err(|why| report_corruption(module, why))
        .ok()
}

/// The tables up to the first that is corrupt.
fn programs(dwarf: &Dwarf) -> impl Iterator<Item = IncompleteLineProgram<Reader>> {
    let at = |offset| {
        let offset = DebugLineOffset(offset);
        dwarf
            .debug_line
            .program(offset, ADDRESS_SIZE, None, None)
            .ok()
    };

    std::iter::successors(at(0), move |program| {
        let header = program.header();
        let length_size = usize::from(header.format().initial_length_size());
        at(header.offset().0 + length_size + header.unit_length())
    })
}

/// From DWARF 5 on, the first directory of a table is that of the build.
fn file_of(dwarf: &Dwarf, header: &LineProgramHeader<Reader>, index: u64) -> Option<SourceFile> {
    let string = |value| dwarf.attr_line_string(value).ok();
    let build_directory = header.directory(0).and_then(string);
    lines::file_in(header, index, build_directory.as_deref(), string)
}
