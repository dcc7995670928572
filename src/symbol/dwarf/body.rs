//! The calls within one function: those that were inlined, and the sites of the others.

use super::outline::{Skimmed, ranges};
use crate::elf::Reader;
use crate::module::Module;
use gimli::{UnitOffset, UnitRef, constants as dw};
use std::cell::OnceCell;
use std::ops::Range;

#[derive(Default)]
pub struct Body {
    /// Each range of each inlined call. Outer calls come before those that they contain.
    inlined: Vec<(Range<u64>, UnitOffset)>,
    pub call_sites: Vec<UnitOffset>,
    /// One for each call site. Few frames need them.
    return_addresses: OnceCell<Vec<Option<u64>>>,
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
                    body.call_sites.push(entry.offset);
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

    pub fn call_returning_to(&self, unit: UnitRef<Reader>, address: u64) -> Option<UnitOffset> {
        let addresses = self.return_addresses.get_or_init(|| {
            let sites = self.call_sites.iter();
            sites.map(|&site| return_address(unit, site)).collect()
        });
        let index = addresses.iter().position(|&it| it == Some(address))?;
        Some(self.call_sites[index])
    }
}

/// clang gives none for a tail call.
fn return_address(unit: UnitRef<Reader>, call_site: UnitOffset) -> Option<u64> {
    let entry = unit.entry(call_site).ok()?;
    // Before DWARF 5, gcc put the return address into `DW_AT_low_pc`.
    let value = entry
        .attr_value(dw::DW_AT_call_return_pc)
        .or_else(|| entry.attr_value(dw::DW_AT_low_pc))?;
    unit.attr_address(value).ok()?
}
