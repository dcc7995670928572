//! Finding the unit for an address, and following references from unit to unit.

use super::index::{Index, InfoFile, UnitId};
use super::ranges::covering;
use super::split::SplitUnits;
use super::type_units::{self, TypeUnits};
use super::unit::{DieRef, Unit};
use super::units::Units;
use super::{Dwarf, RawDie, is_live, sections};
use crate::elf::Reader;
use crate::module::Module;
use crate::module::debug_file::DebugFile;
use crate::symbol::Detail;
use gimli::{AttributeValue, DebugInfoOffset};
use rustc_hash::FxHashSet;
use std::cell::RefCell;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

/// Every `Die` shares its module's debug information, since following a reference may read a unit.
pub type SharedDebugInfo = Rc<RefCell<DebugInfo>>;

/// The DWARF of one module, with all that has been read of it.
pub struct DebugInfo {
    dwarf: Arc<Dwarf>,
    /// Which unit has the code of each range, sorted by address.
    ranges: Vec<(Range<u64>, DebugInfoOffset)>,
    /// Whether the units that `.debug_aranges` leaves out are in `ranges` too.
    has_all_ranges: bool,
    units: Units,
    split_units: SplitUnits,
    type_units: TypeUnits,
    pub(super) index: Index,
}

/// What describes the code at an address.
pub(super) struct Coverage {
    /// The unit that has the lines. With split DWARF, this is the skeleton.
    pub lines: Rc<Unit>,
    pub function: Option<DieRef>,
}

impl DebugInfo {
    /// If the DWARF cannot be read, the module gets a warning.
    pub(in crate::symbol) fn open(
        module: &Arc<Module>,
        file: &DebugFile,
        detail: Detail,
    ) -> Option<DebugInfo> {
        let (mut dwarf, headers) = match sections::load(module, &file.elf, detail) {
            Ok(loaded) => loaded,
            Err(why) => {
                log::debug!("{}: cannot read the DWARF: {why}", file.path.display());
                module.warn(format!("its debug information cannot be read: {why}"));
                return None;
            }
        };

        let mut units = Units::new(module);
        if let Some(found) = module.supplement_of(file) {
            match found.and_then(|elf| sections::load(module, &elf, detail)) {
                Ok((supplement, headers)) => {
                    let supplement = Arc::new(supplement);
                    units.add_file(&supplement, headers);
                    dwarf.sup = Some(supplement);
                }
                Err(why) => {
                    log::debug!("{}: going on without its dwz file: {why}", module.name);
                    module.warn(why);
                }
            }
        }

        let dwarf = Arc::new(dwarf);
        units.add_file(&dwarf, headers);
        Some(DebugInfo {
            ranges: listed_ranges(module, &dwarf),
            has_all_ranges: false,
            dwarf,
            units,
            split_units: SplitUnits::default(),
            type_units: TypeUnits::default(),
            index: Index::default(),
        })
    }

    pub(super) fn coverage_at(&mut self, address: u64) -> Option<Coverage> {
        if !self.has_all_ranges && covering(&self.ranges, address).next().is_none() {
            self.add_unlisted_ranges();
        }

        // Several units can claim one copy of an inline function. The linker kept the first unit's.
        let start = *covering(&self.ranges, address).min()?;
        let lines = self.units.starting_at(&self.dwarf, start)?;

        let split = self.split_units.of_skeleton(&lines, start, &self.dwarf);
        let unit = split.unwrap_or_else(|| Rc::clone(&lines));
        let function = unit
            .function_at(address)
            .map(|offset| DieRef { unit, offset });
        Some(Coverage { lines, function })
    }

    /// Adds the units that `.debug_aranges` does not list. clang writes no such section at all.
    fn add_unlisted_ranges(&mut self) {
        let headers = self.dwarf.debug_aranges.headers().map_while(Result::ok);
        let listed: FxHashSet<_> = headers.map(|header| header.debug_info_offset()).collect();

        let mut unlisted = self.units.starts(&self.dwarf);
        unlisted.retain(|start| !listed.contains(start));
        log::debug!(
            "{}: .debug_aranges misses an address, and omits {} units, which are now read",
            self.units.module().name,
            unlisted.len()
        );

        for start in unlisted {
            if let Some(unit) = self.units.starting_at(&self.dwarf, start)
                && let Some(root) = unit.root()
            {
                let ranges = unit.ranges_or_none(&root).into_iter();
                self.ranges.extend(ranges.map(|range| (range, start)));
            }
            self.units.forget(&self.dwarf, start);
        }

        self.ranges.sort_by_key(|(range, _)| range.start);
        self.has_all_ranges = true;
    }

    /// The entry that an attribute in the unit `from` refers to, and the unit that has it.
    pub(super) fn follow(
        &mut self,
        from: &Rc<Unit>,
        reference: AttributeValue<Reader>,
    ) -> Option<(Rc<Unit>, RawDie)> {
        let target = match reference {
            AttributeValue::UnitRef(offset) => DieRef {
                unit: Rc::clone(from),
                offset,
            },
            AttributeValue::DebugInfoRef(offset) => self.in_file(&from.dwarf, offset)?,
            AttributeValue::DebugInfoRefSup(offset) => {
                self.in_file(from.dwarf.sup.as_ref()?, offset)?
            }
            AttributeValue::DebugTypesRef(signature) => {
                let sources = type_units::Sources {
                    split: &self.split_units,
                    parent: &self.dwarf,
                    units: &mut self.units,
                };
                self.type_units.get(signature, from, sources)?
            }
            _ => return None,
        };

        let entry = target.unit.entry(target.offset)?;
        Some((target.unit, entry))
    }

    fn in_file(&mut self, dwarf: &Arc<Dwarf>, offset: DebugInfoOffset) -> Option<DieRef> {
        let unit = self.units.around(dwarf, offset)?;
        let offset = offset.to_unit_offset(&unit.raw.header)?;
        Some(DieRef { unit, offset })
    }

    /// All units: the module's own, and then those of its supplement.
    pub(super) fn unit_ids(&mut self) -> Vec<UnitId> {
        let mut ids = Vec::new();
        for file in [InfoFile::Main, InfoFile::Supplement] {
            if let Some(dwarf) = select(&self.dwarf, file) {
                let starts = self.units.starts(dwarf).into_iter();
                ids.extend(starts.map(|start| UnitId { file, start }));
            }
        }
        ids
    }

    /// The unit or, if it is a skeleton, the split unit that it stands for.
    pub(super) fn whole_unit(&mut self, id: UnitId) -> Option<Rc<Unit>> {
        let unit = self
            .units
            .starting_at(select(&self.dwarf, id.file)?, id.start)?;
        let split = self.split_units.of_skeleton(&unit, id.start, &self.dwarf);
        Some(split.unwrap_or(unit))
    }

    /// Frees a unit if no entry refers to it.
    pub(super) fn release(&mut self, id: UnitId) {
        if let Some(dwarf) = select(&self.dwarf, id.file) {
            self.units.forget_if_unused(dwarf, id.start);
        }
    }
}

fn select(main: &Arc<Dwarf>, file: InfoFile) -> Option<&Arc<Dwarf>> {
    match file {
        InfoFile::Main => Some(main),
        InfoFile::Supplement => main.sup.as_ref(),
    }
}

/// The ranges of `.debug_aranges` with their units, sorted by address.
fn listed_ranges(module: &Module, dwarf: &Dwarf) -> Vec<(Range<u64>, DebugInfoOffset)> {
    let mut ranges = Vec::new();
    for header in dwarf.debug_aranges.headers().map_while(Result::ok) {
        let mut entries = header.entries();
        // Entries that overflow are those of discarded code, and the list goes on after them. So
        // they are read raw, which keeps gimli from taking them for errors.
        while let Ok(Some(entry)) = entries.next_raw() {
            let start = entry.address();
            if let Some(end) = start.checked_add(entry.length())
                && start < end
                && is_live(module, start)
            {
                ranges.push((start..end, header.debug_info_offset()));
            }
        }
    }

    ranges.sort_by_key(|(range, _)| range.start);
    ranges
}
