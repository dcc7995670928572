//! Skimming a unit's entries for its functions and its scopes.
//!
//! Parsing every attribute would be most of the cost, so attributes are skipped, and only the few
//! entries that matter are read again in full.

use super::ranges::covering;
use super::{RawDie, is_live};
use crate::elf::Reader;
use crate::module::Module;
use gimli::{
    Abbreviation, AttributeValue, DwAt, DwTag, EntriesRaw, UnitOffset, UnitRef, constants as dw,
};
use std::cell::OnceCell;
use std::ops::Range;

/// The most address ranges that one entry may have.
const MAX_RANGES: usize = 1 << 20;
/// A scope with no more bytes than this inside it is read at once.
const WORTH_PASSING_OVER: usize = 16;

/// Whether entries with this tag lend their name to those inside them.
pub fn is_scope(tag: DwTag) -> bool {
    matches!(
        tag,
        dw::DW_TAG_namespace
            | dw::DW_TAG_module
            | dw::DW_TAG_interface_type
            | dw::DW_TAG_class_type
            | dw::DW_TAG_structure_type
            | dw::DW_TAG_union_type
            | dw::DW_TAG_subprogram
    )
}

/// An entry whose attributes have been skipped.
pub struct Skimmed<'a> {
    pub offset: UnitOffset,
    pub depth: isize,
    abbreviation: &'a Abbreviation,
}

impl<'a> Skimmed<'a> {
    /// Passes over the next entry. `None` is the null entry that ends a list of children.
    pub fn read(entries: &mut EntriesRaw<'a, Reader>) -> gimli::Result<Option<Skimmed<'a>>> {
        let offset = entries.next_offset();
        let depth = entries.next_depth();
        let Some(abbreviation) = entries.read_abbreviation()? else {
            return Ok(None);
        };

        entries.skip_attributes(abbreviation.attributes())?;
        Ok(Some(Skimmed {
            offset,
            depth,
            abbreviation,
        }))
    }

    pub fn tag(&self) -> DwTag {
        self.abbreviation.tag()
    }

    pub fn has(&self, name: DwAt) -> bool {
        let attributes = self.abbreviation.attributes();
        attributes.iter().any(|attribute| attribute.name() == name)
    }

    /// Where the entry after its children is, if it says so.
    fn sibling(&self, unit: UnitRef<Reader>) -> Option<UnitOffset> {
        let attributes = self.abbreviation.attributes();
        let index = (attributes.iter()).position(|it| it.name() == dw::DW_AT_sibling)?;

        let mut entries = unit.entries_raw(Some(self.offset)).ok()?;
        entries.read_abbreviation().ok()?;
        entries.skip_attributes(&attributes[..index]).ok()?;
        let value = entries.read_attribute(attributes[index]).ok()?;
        let AttributeValue::UnitRef(sibling) = value.raw_value() else {
            return None;
        };

        // A list of children ends with a null entry.
        let before = unit
            .header
            .range_from(UnitOffset(sibling.0.checked_sub(1)?)..);
        (before.ok()?.first() == Some(&0)).then_some(sibling)
    }
}

/// The scopes around the entry that is being read, outermost first, each with its depth.
#[derive(Default)]
struct OpenScopes(Vec<(isize, UnitOffset)>);

impl OpenScopes {
    /// Moves on to an entry at this depth, and returns the innermost scope around it.
    fn around(&mut self, depth: isize) -> Option<UnitOffset> {
        while self.0.pop_if(|(open, _)| *open >= depth).is_some() {}
        self.0.last().map(|&(_, scope)| scope)
    }

    fn enter(&mut self, depth: isize, scope: UnitOffset) {
        self.0.push((depth, scope));
    }
}

/// The functions and scopes of one unit, or of one scope in it.
///
/// Most of a unit is the inside of functions and types, and few of those are ever asked about. Where
/// the compiler says how far one reaches, as gcc does, it is read only on demand.
#[derive(Default)]
pub struct Outline {
    /// Sorted by address.
    functions: Vec<(Range<u64>, UnitOffset)>,
    /// Each function, type and namespace that lies in another, with that one. They are in the order
    /// of their offsets.
    nested: Vec<(UnitOffset, UnitOffset)>,
    /// The scopes that were passed over, in the order of their offsets, each with its own outline.
    passed_over: Vec<(Range<UnitOffset>, OnceCell<Box<Outline>>)>,
}

/// Gives the result of [`Outline::of_scope`].
pub type ReadScope<'a> = &'a dyn Fn(Range<UnitOffset>) -> Outline;

impl Outline {
    pub fn of_unit(module: &Module, unit: UnitRef<Reader>) -> gimli::Result<Outline> {
        let all = unit.header.root_offset()..UnitOffset(usize::MAX);
        Outline::read(module, unit, all, true)
    }

    pub fn of_scope(
        module: &Module,
        unit: UnitRef<Reader>,
        scope: Range<UnitOffset>,
    ) -> gimli::Result<Outline> {
        Outline::read(module, unit, scope, false)
    }

    fn read(
        module: &Module,
        unit: UnitRef<Reader>,
        part: Range<UnitOffset>,
        may_pass_over: bool,
    ) -> gimli::Result<Outline> {
        let mut outline = Outline::default();
        let mut open = OpenScopes::default();

        let mut entries = unit.entries_raw(Some(part.start))?;
        // gimli counts depths from where it has started to read.
        let mut first_depth = 0;
        while !entries.is_empty() && entries.next_offset() < part.end {
            let Some(entry) = Skimmed::read(&mut entries)? else {
                continue;
            };
            let depth = first_depth + entry.depth;
            // The scope has claimed to reach further than it does.
            if !may_pass_over && depth <= 0 && entry.offset != part.start {
                return Err(gimli::Error::UnsupportedOffset);
            }

            let outer = open.around(depth);
            if !is_scope(entry.tag()) {
                continue;
            }

            if let Some(outer) = outer {
                outline.nested.push((entry.offset, outer));
            }
            open.enter(depth, entry.offset);

            let has_code = entry.has(dw::DW_AT_low_pc) || entry.has(dw::DW_AT_ranges);
            if has_code && entry.tag() == dw::DW_TAG_subprogram {
                for range in ranges_or_none(module, unit, &unit.entry(entry.offset)?) {
                    outline.functions.push((range, entry.offset));
                }
            }

            // A namespace may have most of the unit, and functions are defined in it.
            if may_pass_over
                && entry.tag() != dw::DW_TAG_namespace
                && let Some(sibling) = entry.sibling(unit)
                && sibling.0 > entries.next_offset().0 + WORTH_PASSING_OVER
                && let Ok(from_sibling) = unit.entries_raw(Some(sibling))
            {
                (outline.passed_over).push((entry.offset..sibling, OnceCell::new()));
                (entries, first_depth) = (from_sibling, depth);
            }
        }

        outline.functions.sort_by_key(|(range, _)| range.start);
        Ok(outline)
    }

    fn inner(&self, index: usize, read: ReadScope) -> &Outline {
        let (scope, outline) = &self.passed_over[index];
        outline.get_or_init(|| Box::new(read(scope.clone())))
    }

    pub fn function_at(&self, address: u64, read: ReadScope) -> Option<UnitOffset> {
        let in_inner = |index| self.inner(index, read).function_at(address, read);
        let own = covering(&self.functions, address).next().copied();
        own.or_else(|| (0..self.passed_over.len()).find_map(in_inner))
    }

    /// The scope that another scope lies in.
    pub fn scope_of(&self, scope: UnitOffset, read: ReadScope) -> Option<UnitOffset> {
        let index = (self.passed_over).partition_point(|(range, _)| range.end <= scope);
        if (self.passed_over.get(index)).is_some_and(|(range, _)| range.start < scope) {
            return self.inner(index, read).scope_of(scope, read);
        }

        let found = self
            .nested
            .binary_search_by_key(&scope, |&(inner, _)| inner);
        let (_, outer) = self.nested[found.ok()?];
        Some(outer)
    }
}

/// The innermost scope around any entry. Unlike [`Outline::scope_of`], it reads the unit up to
/// there each time.
pub fn scope_around(unit: UnitRef<Reader>, wanted: UnitOffset) -> Option<UnitOffset> {
    let mut open = OpenScopes::default();
    let mut entries = unit.entries_raw(None).ok()?;
    loop {
        let outer = open.around(entries.next_depth());
        if entries.next_offset() >= wanted {
            return outer;
        }

        if let Some(entry) = Skimmed::read(&mut entries).ok()?
            && is_scope(entry.tag())
        {
            open.enter(entry.depth, entry.offset);
        }
    }
}

/// The addresses of an entry's code, without what the linker has discarded.
pub fn ranges(
    module: &Module,
    unit: UnitRef<Reader>,
    entry: &RawDie,
) -> gimli::Result<Vec<Range<u64>>> {
    let mut ranges = Vec::new();
    for range in unit.die_ranges(entry)?.take(MAX_RANGES) {
        let range = range?;
        if range.begin < range.end && is_live(module, range.begin) {
            ranges.push(range.begin..range.end);
        }
    }
    Ok(ranges)
}

/// As [`ranges`], but a list that is corrupt counts as empty.
pub fn ranges_or_none(module: &Module, unit: UnitRef<Reader>, entry: &RawDie) -> Vec<Range<u64>> {
    ranges(module, unit, entry)
        .inspect_err(|error| log::trace!("{}: corrupt address ranges: {error}", module.name))
        .unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::super::sections;
    use super::*;
    use crate::elf::Elf;
    use crate::module::Catalog;
    use crate::symbol::Detail;

    #[test]
    fn passing_over_scopes_changes_no_answer() {
        let file = tempfile::NamedTempFile::new().unwrap().into_temp_path();
        let source = concat!(
            env!("CARGO_MANIFEST_DIR"),
            "/fixtures/values/containers.cpp"
        );
        let mut compiler = std::process::Command::new("g++");
        compiler.args(["-std=c++17", "-g", "-w", source, "-o"]);
        assert!(compiler.arg(&file).status().unwrap().success());

        let elf = Elf::parse(std::fs::read(&file).unwrap().into()).unwrap();
        let module = Catalog::default().adopt(file.to_path_buf(), elf);
        let (dwarf, _) = sections::load(&module, &module.elf, Detail::Lines).unwrap();
        let unit = dwarf.unit(dwarf.units().next().unwrap().unwrap()).unwrap();
        let unit = unit.unit_ref(&dwarf);

        let read = |scope| Outline::of_scope(&module, unit, scope).unwrap();
        let whole = read(unit.header.root_offset()..UnitOffset(usize::MAX));
        let lazy = Outline::of_unit(&module, unit).unwrap();
        assert!(lazy.functions.len() < whole.functions.len());
        assert!(lazy.nested.len() < whole.nested.len() / 2);

        for &(scope, outer) in &whole.nested {
            assert_eq!(lazy.scope_of(scope, &read), Some(outer));
        }
        for (range, function) in &whole.functions {
            assert_eq!(lazy.function_at(range.start, &read), Some(*function));
        }
    }
}
