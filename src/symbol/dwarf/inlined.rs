//! Finding the inlined calls of a function, in all units.

use super::debug_info::SharedDebugInfo;
use super::die::Die;
use super::outline::Skimmed;
use super::report_corruption;
use super::unit::Unit;
use crate::elf::Svma;
use gimli::{AttributeValue, constants as dw};
use rustc_hash::FxHashMap;
use std::rc::Rc;
use std::time::Instant;

/// An address in each inlined call of the functions whose symbols are wanted, and whether all units were
/// searched in time.
pub fn inlined_calls(
    info: &SharedDebugInfo,
    is_wanted: &dyn Fn(&[u8]) -> bool,
    deadline: Instant,
) -> (Vec<Svma>, bool) {
    let mut found = Vec::new();
    let ids = info.borrow_mut().unit_ids();
    for id in ids {
        if Instant::now() > deadline {
            return (found, false);
        }
        let unit = info.borrow_mut().whole_unit(id);
        if let Some(unit) = unit
            && let Err(error) = search_unit(info, &unit, is_wanted, &mut found)
        {
            report_corruption(&unit.module, error);
        }
        info.borrow_mut().release(id);
    }
    (found, true)
}

fn search_unit(
    info: &SharedDebugInfo,
    unit: &Rc<Unit>,
    is_wanted: &dyn Fn(&[u8]) -> bool,
    found: &mut Vec<Svma>,
) -> gimli::Result<()> {
    let mut verdicts = FxHashMap::default();
    let mut entries = unit.raw.entries_raw(None)?;
    while !entries.is_empty() {
        let entry = Skimmed::read(&mut entries)?;
        let Some(entry) = entry.filter(|it| it.tag() == dw::DW_TAG_inlined_subroutine) else {
            continue;
        };

        let call = Die::new(info, Rc::clone(unit), unit.raw.entry(entry.offset)?);
        let judge = || call.linkage_name().is_some_and(|name| is_wanted(&name));
        let is_wanted = match call.attribute(dw::DW_AT_abstract_origin) {
            Some(AttributeValue::UnitRef(origin)) => *verdicts.entry(origin).or_insert_with(judge),
            _ => judge(),
        };
        if is_wanted {
            found.extend(call.entry_address().map(Svma));
        }
    }
    Ok(())
}
