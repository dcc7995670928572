//! The functions at an address, with their names and positions, as DWARF describes them.

use super::debug_info::DebugInfo;
use super::unit::{DieRef, Unit};
use super::{MAX_HOPS, RawDie};
use crate::elf::{Reader, Svma};
use crate::symbol::call::{Call, SourcePosition};
use crate::symbol::name;
use gimli::constants as dw;
use std::rc::Rc;

const MAX_INLINE_DEPTH: usize = 256;

impl DebugInfo {
    /// The calls at an address, innermost first. The last has no name if the address is in no known
    /// function.
    pub fn calls(&mut self, Svma(address): Svma) -> Option<Vec<Call>> {
        let coverage = self.coverage_at(address)?;
        let mut at = coverage.lines.position_at(address);
        let Some(DieRef { unit, offset }) = coverage.function else {
            let call = Call {
                at,
                ..Call::default()
            };
            return Some(vec![call]);
        };

        let body = unit.body(offset);
        let mut inlined: Vec<_> = body.inlined_at(address).take(MAX_INLINE_DEPTH).collect();
        inlined.dedup();

        // The line table gives the position of the innermost call. Each call further out is at the
        // position from which the one inside it was inlined.
        let mut calls = Vec::new();
        for offset in inlined.into_iter().rev().chain([offset]) {
            let entry = unit.entry(offset)?;
            let inlined_from = unit.position_in(&entry, dw::DW_AT_call_file, dw::DW_AT_call_line);

            let mut call = self.describe(Rc::clone(&unit), entry);
            call.at = at;
            calls.push(call);
            at = inlined_from;
        }
        Some(calls)
    }

    /// The function that the source says is called just before `return_address`.
    pub fn callee(&mut self, Svma(return_address): Svma) -> Option<Call> {
        let caller = self.coverage_at(return_address.checked_sub(1)?)?.function?;
        let body = caller.unit.body(caller.offset);
        let site = caller.unit.entry(body.call_returning_to(return_address)?)?;

        let origin = site
            .attr_value(dw::DW_AT_call_origin)
            .or_else(|| site.attr_value(dw::DW_AT_abstract_origin))?;
        let (unit, callee) = self.follow(&caller.unit, origin)?;
        Some(self.describe(unit, callee))
    }

    /// A function's name and the position of its definition, which may lie some references away.
    fn describe(&mut self, mut unit: Rc<Unit>, mut entry: RawDie) -> Call {
        let mut names = Names::default();
        let mut declared = SourcePosition::default();

        for _ in 0..MAX_HOPS {
            names.take_from(&unit, &entry);
            declared = declared.or(unit.declaration_of(&entry));

            let origin = entry
                .attr_value(dw::DW_AT_abstract_origin)
                .or_else(|| entry.attr_value(dw::DW_AT_specification));
            let Some(next) = origin.and_then(|origin| self.follow(&unit, origin)) else {
                break;
            };
            (unit, entry) = next;
        }

        Call {
            script: None,
            function: names.best(),
            at: SourcePosition::default(),
            declared,
        }
    }
}

/// The names that are met on the way from a function's entry to its origins.
#[derive(Default)]
struct Names {
    /// The first linkage name.
    linkage: Option<Reader>,
    /// The last plain name, with the entry that has it. That is the declaration, which alone lies
    /// in the function's namespaces.
    plain: Option<(Reader, DieRef)>,
}

impl Names {
    fn take_from(&mut self, unit: &Rc<Unit>, entry: &RawDie) {
        if self.linkage.is_none() {
            self.linkage = unit
                .string(entry, dw::DW_AT_linkage_name)
                .or_else(|| unit.string(entry, dw::DW_AT_MIPS_linkage_name));
        }

        if let Some(name) = unit.string(entry, dw::DW_AT_name) {
            let holder = DieRef {
                unit: Rc::clone(unit),
                offset: entry.offset(),
            };
            self.plain = Some((name, holder));
        }
    }

    fn best(self) -> Option<String> {
        // In C a linkage name is an alias such as `__GI_memcpy`, and the plain name is the better
        // one.
        if let Some(linkage) = &self.linkage
            && (self.plain.is_none() || name::is_mangled(linkage))
        {
            return Some(name::demangle(linkage));
        }

        // gcc gives no linkage name to an inlined static function.
        let (plain, DieRef { unit, offset }) = self.plain?;
        Some(unit.qualify(&plain, unit.scope_of(offset)))
    }
}
