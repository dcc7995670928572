//! Skimming a unit's entries for its functions, its scopes, and the calls within a function.
//!
//! Parsing every attribute would be most of the cost, so attributes are skipped, and only the few
//! entries that matter are read again in full.

use super::ranges::covering;
use super::{RawDie, is_live};
use crate::elf::Reader;
use crate::module::Module;
use gimli::{Abbreviation, DwAt, DwTag, EntriesRaw, UnitOffset, UnitRef, constants as dw};
use std::ops::Range;

/// The most address ranges that one entry may have.
const MAX_RANGES: usize = 1 << 20;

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

    fn enter(&mut self, scope: &Skimmed) {
        self.0.push((scope.depth, scope.offset));
    }
}

/// The functions and scopes of one unit.
#[derive(Default)]
pub struct Outline {
    /// Sorted by address.
    functions: Vec<(Range<u64>, UnitOffset)>,
    /// Each function, type and namespace that lies in another, with that one. They are in the order
    /// of their offsets.
    nested: Vec<(UnitOffset, UnitOffset)>,
}

impl Outline {
    pub fn read(module: &Module, unit: UnitRef<Reader>) -> gimli::Result<Outline> {
        let mut outline = Outline::default();
        let mut open = OpenScopes::default();

        let mut entries = unit.entries_raw(None)?;
        while !entries.is_empty() {
            let Some(entry) = Skimmed::read(&mut entries)? else {
                continue;
            };
            let outer = open.around(entry.depth);
            if !is_scope(entry.tag()) {
                continue;
            }

            if let Some(outer) = outer {
                outline.nested.push((entry.offset, outer));
            }
            open.enter(&entry);

            let has_code = entry.has(dw::DW_AT_low_pc) || entry.has(dw::DW_AT_ranges);
            if has_code && entry.tag() == dw::DW_TAG_subprogram {
                for range in ranges_or_none(module, unit, &unit.entry(entry.offset)?) {
                    outline.functions.push((range, entry.offset));
                }
            }
        }

        outline.functions.sort_by_key(|(range, _)| range.start);
        Ok(outline)
    }

    pub fn function_at(&self, address: u64) -> Option<UnitOffset> {
        covering(&self.functions, address).next().copied()
    }

    /// The scope that another scope lies in.
    pub fn scope_of(&self, scope: UnitOffset) -> Option<UnitOffset> {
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
            open.enter(&entry);
        }
    }
}

/// The calls inside one function.
#[derive(Default)]
pub struct Body {
    /// Each range of each inlined call. Outer calls come before those that they contain.
    inlined: Vec<(Range<u64>, UnitOffset)>,
    pub call_sites: Vec<CallSite>,
}

pub struct CallSite {
    pub offset: UnitOffset,
    /// clang gives none for a tail call.
    return_address: Option<u64>,
}

impl Body {
    pub fn read(
        module: &Module,
        unit: UnitRef<Reader>,
        function: UnitOffset,
    ) -> gimli::Result<Body> {
        let mut body = Body::default();
        // A function that is defined inside this one has code of its own, and is skipped. This is
        // its depth while we are in it.
        let mut nested_function = None;

        let mut entries = unit.entries_raw(Some(function))?;
        while !entries.is_empty() && (entries.next_depth() > 0 || entries.next_offset() == function)
        {
            let Some(entry) = Skimmed::read(&mut entries)? else {
                continue;
            };
            nested_function = nested_function.filter(|&depth| entry.depth > depth);
            if nested_function.is_some() || entry.depth == 0 {
                continue;
            }

            match entry.tag() {
                dw::DW_TAG_subprogram => nested_function = Some(entry.depth),
                dw::DW_TAG_inlined_subroutine => {
                    for range in ranges(module, unit, &unit.entry(entry.offset)?)? {
                        body.inlined.push((range, entry.offset));
                    }
                }
                dw::DW_TAG_call_site | dw::DW_TAG_GNU_call_site => {
                    body.call_sites.push(CallSite::read(unit, entry.offset)?);
                }
                _ => {}
            }
        }
        Ok(body)
    }

    /// The calls that are inlined at an address, outermost first.
    pub fn inlined_at(&self, address: u64) -> impl Iterator<Item = UnitOffset> {
        self.inlined
            .iter()
            .filter(move |(range, _)| range.contains(&address))
            .map(|&(_, call)| call)
    }

    pub fn call_returning_to(&self, address: u64) -> Option<UnitOffset> {
        let mut sites = self.call_sites.iter();
        Some(
            sites
                .find(|site| site.return_address == Some(address))?
                .offset,
        )
    }
}

impl CallSite {
    fn read(unit: UnitRef<Reader>, offset: UnitOffset) -> gimli::Result<CallSite> {
        let entry = unit.entry(offset)?;
        // Before DWARF 5, gcc put the return address into `DW_AT_low_pc`.
        let value = entry
            .attr_value(dw::DW_AT_call_return_pc)
            .or_else(|| entry.attr_value(dw::DW_AT_low_pc));

        let return_address = match value {
            Some(value) => unit.attr_address(value)?,
            None => None,
        };
        Ok(CallSite {
            offset,
            return_address,
        })
    }
}

/// The addresses of an entry's code, without what the linker has discarded.
fn ranges(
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
