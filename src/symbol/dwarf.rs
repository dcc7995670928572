//! A module's DWARF: finding the unit for an address, and following entries from unit to unit.
//!
//! Only the units that an address leads to are read, so the cost does not grow with the size of the
//! program.

#![expect(
    clippy::arc_with_non_send_sync,
    reason = "gimli wants the supplement in an `Arc`"
)]

use super::headers::{Header, Headers};
use super::index::{Index, UnitId};
use super::ranges::covering;
use super::unit::{self, CORRUPT, Dwarf, Entry, Unit};
use super::{Call, Place, name, sections};
use crate::elf::{Reader, Svma};
use crate::module::Module;
use crate::module::debug_file::DebugFile;
use crate::text;
use gimli::{
    AttributeValue, DebugInfoOffset, DebugTypeSignature, DwarfPackage, UnitOffset, UnitType,
    constants as dw,
};
use rustc_hash::{FxHashMap, FxHashSet};
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

/// How many references are followed from one entry, and how many scopes outwards.
pub const MAX_HOPS: usize = 16;
const MAX_INLINE_DEPTH: usize = 256;

pub struct DebugInfo {
    module: Arc<Module>,
    dwarf: Arc<Dwarf>,
    /// Which unit has the code of each range, sorted.
    ranges: Vec<(Range<u64>, DebugInfoOffset)>,
    /// Whether the units that `.debug_aranges` leaves out are in `ranges` too.
    is_complete: bool,
    /// These are keyed by the address of a file's `.debug_info`.
    units: FxHashMap<(usize, DebugInfoOffset), Option<Rc<Unit>>>,
    headers: FxHashMap<usize, Headers>,
    split_units: FxHashMap<DebugInfoOffset, Option<Rc<Unit>>>,
    packages: Option<Vec<DwarfPackage<Reader>>>,
    /// Keyed as `units` is.
    type_headers: FxHashMap<usize, FxHashMap<DebugTypeSignature, Header>>,
    type_units: FxHashMap<DebugTypeSignature, Option<Located>>,
    pub(super) index: Index,
}

/// An entry, and the unit that it is in.
type Located = (Rc<Unit>, UnitOffset);

fn key_of(dwarf: &Arc<Dwarf>) -> usize {
    Arc::as_ptr(dwarf).addr()
}

impl DebugInfo {
    /// With `values`, it is ready to tell of variables too.
    pub fn open(module: &Arc<Module>, file: &DebugFile, values: bool) -> Option<DebugInfo> {
        let warn =
            |why: String| module.warn(format!("its debug information cannot be read: {why}"));
        let ((mut dwarf, own_headers), mut all_headers) = (
            sections::whole(&file.elf, values).map_err(warn).ok()?,
            FxHashMap::default(),
        );
        match module
            .supplement_of(file)
            .map(|found| sections::whole(&found?, values))
        {
            Some(Ok((supplement, headers))) => {
                _ = all_headers.insert(key_of(dwarf.sup.insert(Arc::new(supplement))), headers)
            }
            Some(Err(why)) => module.warn(why),
            None => {}
        }
        let dwarf = Arc::new(dwarf);
        all_headers.insert(key_of(&dwarf), own_headers);
        let mut ranges = Vec::new();
        let mut headers = dwarf.debug_aranges.headers();
        while let Ok(Some(header)) = headers.next() {
            let mut entries = header.entries();
            // Entries that overflow are those of discarded code, and the list goes on after them.
            while let Ok(Some(entry)) = entries.next_raw() {
                if let Some(end) = entry
                    .address()
                    .checked_add(entry.length())
                    .filter(|_| entry.length() > 0 && unit::is_live(module, entry.address()))
                {
                    ranges.push((entry.address()..end, header.debug_info_offset()));
                }
            }
        }
        ranges.sort_by_key(|(range, _)| range.start);
        let (units, split_units, type_headers, type_units, index) = Default::default();
        Some(DebugInfo {
            module: Arc::clone(module),
            dwarf,
            ranges,
            is_complete: false,
            units,
            headers: all_headers,
            split_units,
            packages: None,
            type_headers,
            type_units,
            index,
        })
    }

    fn unit(&mut self, dwarf: &Arc<Dwarf>, offset: DebugInfoOffset) -> Option<Rc<Unit>> {
        if let Some(known) = self.units.get(&(key_of(dwarf), offset)) {
            return known.clone();
        }
        let read = self.with_headers(dwarf, |headers| {
            dwarf.unit(headers.starting_at(offset)?).ok()
        });
        let unit = read.map(|unit| Rc::new(Unit::new(&self.module, Arc::clone(dwarf), unit, None)));
        if unit.is_none() {
            self.warn_of_corruption();
        }
        self.units.insert((key_of(dwarf), offset), unit.clone());
        unit
    }

    fn with_headers<T>(&mut self, dwarf: &Arc<Dwarf>, read: impl FnOnce(&mut Headers) -> T) -> T {
        let headers = self
            .headers
            .entry(key_of(dwarf))
            .or_insert_with(|| Headers::plain(&dwarf.debug_info));
        let result = read(headers);
        if headers.is_corrupt {
            self.warn_of_corruption();
        }
        result
    }

    fn unit_starts(&mut self, dwarf: &Arc<Dwarf>) -> Vec<DebugInfoOffset> {
        self.with_headers(dwarf, Headers::starts)
    }

    /// Adds the units that `.debug_aranges` does not list. clang writes none at all.
    fn complete(&mut self) {
        let dwarf = Arc::clone(&self.dwarf);
        let mut headers = dwarf.debug_aranges.headers();
        let listed: FxHashSet<_> =
            std::iter::from_fn(|| Some(headers.next().ok()??.debug_info_offset())).collect();
        for offset in self
            .unit_starts(&dwarf)
            .into_iter()
            .filter(|offset| !listed.contains(offset))
        {
            let ranges = self.unit(&dwarf, offset).and_then(|unit| {
                unit.ranges(&unit.unit.entry(unit.unit.header.root_offset()).ok()?)
                    .ok()
            });
            self.ranges
                .extend(ranges.into_iter().flatten().map(|range| (range, offset)));
            // Each holds its own abbreviations and file table, which add up over thousands of
            // units.
            self.units.remove(&(key_of(&dwarf), offset));
        }
        self.ranges.sort_by_key(|(range, _)| range.start);
        self.is_complete = true;
    }

    /// The unit with the lines for an address, and the function there with the unit that describes
    /// it.
    fn locate(&mut self, address: u64) -> Option<(Rc<Unit>, Option<Located>)> {
        if !self.is_complete && covering(&self.ranges, address).next().is_none() {
            self.complete();
        }
        // Several units can claim one copy of an inline function. The linker kept the first unit's.
        let offset = *covering(&self.ranges, address).min()?;
        let unit = self.unit(&Arc::clone(&self.dwarf), offset)?;
        let full = self
            .split_unit(&unit, offset)
            .unwrap_or_else(|| Rc::clone(&unit));
        Some((
            unit,
            full.function_at(address).map(|function| (full, function)),
        ))
    }

    /// The calls at an address, innermost first. The last has no name if the address is in no known
    /// function.
    pub fn calls(&mut self, Svma(address): Svma) -> Option<Vec<Call>> {
        let (lines, function) = self.locate(address)?;
        let mut at = lines.place_at(address);
        let Some((unit, function)) = function else {
            return Some(vec![Call {
                at,
                ..Call::default()
            }]);
        };
        let body = unit.body(function);
        let mut inlined: Vec<_> = body
            .inlined
            .iter()
            .filter(|(range, _)| range.contains(&address))
            .map(|&(_, entry)| entry)
            .take(MAX_INLINE_DEPTH)
            .collect();
        inlined.dedup();
        let mut calls = Vec::new();
        for offset in inlined.into_iter().rev().chain([function]) {
            let entry = unit.unit.entry(offset).ok()?;
            let called_at = unit.place_in(&entry, dw::DW_AT_call_file, dw::DW_AT_call_line);
            calls.push(Call {
                at: std::mem::replace(&mut at, called_at),
                ..self.describe(Rc::clone(&unit), entry)
            });
        }
        Some(calls)
    }

    /// The function that the source says is called just before `return_address`.
    pub fn callee(&mut self, Svma(return_address): Svma) -> Option<Call> {
        let (unit, function) = self.locate(return_address.checked_sub(1)?)?.1?;
        let &(_, call) = unit
            .body(function)
            .calls
            .iter()
            .find(|(address, _)| *address == Some(return_address))?;
        let call = unit.unit.entry(call).ok()?;
        let (unit, callee) = self.follow(
            &unit,
            call.attr_value(dw::DW_AT_call_origin)
                .or_else(|| call.attr_value(dw::DW_AT_abstract_origin))?,
        )?;
        Some(self.describe(unit, callee))
    }

    pub(super) fn follow(
        &mut self,
        from: &Rc<Unit>,
        reference: AttributeValue<Reader>,
    ) -> Option<(Rc<Unit>, Entry)> {
        let (dwarf, offset) = match reference {
            AttributeValue::UnitRef(offset) => {
                return Some((Rc::clone(from), from.unit.entry(offset).ok()?));
            }
            AttributeValue::DebugInfoRef(offset) => (Arc::clone(&from.dwarf), offset),
            AttributeValue::DebugInfoRefSup(offset) => (from.dwarf.sup.clone()?, offset),
            AttributeValue::DebugTypesRef(signature) => {
                let (unit, offset) = self.type_unit(&from.dwarf, signature)?;
                return unit.unit.entry(offset).ok().map(|entry| (unit, entry));
            }
            _ => return None,
        };
        let start = self.with_headers(&dwarf, |headers| headers.start_around(offset))?;
        let unit = self.unit(&dwarf, start)?;
        let entry = unit
            .unit
            .entry(offset.to_unit_offset(&unit.unit.header)?)
            .ok()?;
        Some((unit, entry))
    }

    /// The type that `-fdebug-types-section` has put into a unit of its own.
    fn type_unit(&mut self, dwarf: &Arc<Dwarf>, signature: DebugTypeSignature) -> Option<Located> {
        let described = |header: &Header| match header.type_() {
            UnitType::Type {
                type_signature,
                type_offset,
            }
            | UnitType::SplitType {
                type_signature,
                type_offset,
            } => Some((type_signature, type_offset)),
            _ => None,
        };
        let headers_in = |dwarf: &Dwarf, newer: &mut Headers| {
            let mut older = dwarf.type_units();
            let headers = newer
                .all()
                .chain(std::iter::from_fn(move || older.next().ok()?));
            headers
                .filter_map(|header| Some((described(&header)?.0, header)))
                .collect::<FxHashMap<_, _>>()
        };
        let read = || {
            let packaged = self
                .packages
                .iter()
                .flatten()
                .find_map(|package| package.find_tu(signature, &self.dwarf).ok()?);
            let (header, dwarf) = match packaged {
                Some(packaged) => (
                    headers_in(&packaged, &mut Headers::plain(&packaged.debug_info))
                        .remove(&signature)?,
                    Arc::new(packaged),
                ),
                None => {
                    let newer = self
                        .headers
                        .entry(key_of(dwarf))
                        .or_insert_with(|| Headers::plain(&dwarf.debug_info));
                    let headers = self
                        .type_headers
                        .entry(key_of(dwarf))
                        .or_insert_with(|| headers_in(dwarf, newer));
                    (headers.get(&signature)?.clone(), Arc::clone(dwarf))
                }
            };
            let unit = dwarf.unit(header.clone()).ok()?;
            Some((
                Rc::new(Unit::new(&self.module, dwarf, unit, None)),
                described(&header)?.1,
            ))
        };
        self.type_units
            .entry(signature)
            .or_insert_with(read)
            .clone()
    }

    pub(super) fn function_at(&mut self, Svma(address): Svma) -> Option<Located> {
        self.locate(address)?.1
    }

    fn file_of(&self, (is_supplement, _): UnitId) -> Option<Arc<Dwarf>> {
        if is_supplement {
            self.dwarf.sup.clone()
        } else {
            Some(Arc::clone(&self.dwarf))
        }
    }

    pub(super) fn unit_ids(&mut self) -> Vec<UnitId> {
        let files = [
            (false, Some(Arc::clone(&self.dwarf))),
            (true, self.dwarf.sup.clone()),
        ];
        let mut ids = Vec::new();
        for (is_supplement, dwarf) in files
            .into_iter()
            .filter_map(|(which, dwarf)| Some((which, dwarf?)))
        {
            ids.extend(
                self.unit_starts(&dwarf)
                    .into_iter()
                    .map(|offset| (is_supplement, offset)),
            );
        }
        ids
    }

    /// The unit, or the split unit that it stands for.
    pub(super) fn whole_unit(&mut self, id: UnitId) -> Option<Rc<Unit>> {
        let unit = self.unit(&self.file_of(id)?, id.1)?;
        self.split_unit(&unit, id.1).or(Some(unit))
    }

    /// Frees a unit that no entry refers to.
    pub(super) fn release(&mut self, id: UnitId) {
        if let Some(key) = self.file_of(id).map(|dwarf| (key_of(&dwarf), id.1))
            && self.units.get(&key).is_some_and(|unit| {
                unit.as_ref()
                    .is_some_and(|unit| Rc::strong_count(unit) == 1)
            })
        {
            self.units.remove(&key);
        }
    }

    pub(super) fn warn_of_corruption(&self) {
        self.module.warn(CORRUPT.into());
    }

    /// A function's name and the place of its definition, which may lie some references away.
    fn describe(&mut self, mut unit: Rc<Unit>, mut entry: Entry) -> Call {
        let (mut linkage_name, mut named, mut declared) = (None, None, Place::default());
        for _ in 0..MAX_HOPS {
            let string = |name| unit.reference().attr_string(entry.attr_value(name)?).ok();
            linkage_name = linkage_name
                .or_else(|| string(dw::DW_AT_linkage_name))
                .or_else(|| string(dw::DW_AT_MIPS_linkage_name));
            named = string(dw::DW_AT_name)
                .map(|name| (name, Rc::clone(&unit), entry.offset()))
                .or(named);
            let here = unit.place_in(&entry, dw::DW_AT_decl_file, dw::DW_AT_decl_line);
            declared = declared.or(here);
            let next = entry
                .attr_value(dw::DW_AT_abstract_origin)
                .or_else(|| entry.attr_value(dw::DW_AT_specification));
            let Some(next) = next.and_then(|next| self.follow(&unit, next)) else {
                break;
            };
            (unit, entry) = next;
        }
        // In C a linkage name is an alias such as `__GI_memcpy`, and the plain name is the better
        // one.
        let mangled = linkage_name
            .filter(|name| named.is_none() || name.starts_with(b"_Z") || name.starts_with(b"_R"));
        let function = mangled.map(|name| name::demangle(&name)).or_else(|| {
            named.map(|(name, unit, offset)| qualified(&name, &unit, unit.scope_of(offset)))
        });
        Call {
            function,
            at: Place::default(),
            declared,
        }
    }

    /// The rest of a unit that was built with `-gsplit-dwarf`.
    fn split_unit(&mut self, skeleton: &Rc<Unit>, offset: DebugInfoOffset) -> Option<Rc<Unit>> {
        let (id, module) = (skeleton.unit.dwo_id?, &self.module);
        let find = || {
            let packages = self.packages.get_or_insert_with(|| {
                module
                    .package_files()
                    .filter_map(|elf| sections::package(&elf))
                    .collect()
            });
            let packaged = packages
                .iter()
                .filter_map(|package| package.find_cu(id, &self.dwarf).ok()?);
            let name = skeleton
                .reference()
                .attr_string(skeleton.unit.dwo_name().ok()??)
                .ok()?;
            let files =
                module.split_files(skeleton.unit.comp_dir.as_deref().unwrap_or_default(), &name);
            let loose = files
                .filter_map(|elf| sections::split(&elf))
                .map(|mut dwarf| {
                    dwarf.make_dwo(&self.dwarf);
                    dwarf
                });
            let found = packaged.chain(loose).find_map(|dwarf| {
                let mut headers = dwarf.units();
                let mut units = std::iter::from_fn(|| dwarf.unit(headers.next().ok()??).ok());
                let mut unit = units.find(|unit| unit.dwo_id == Some(id))?;
                unit.copy_relocated_attributes(&skeleton.unit);
                Some(Rc::new(Unit::new(
                    module,
                    Arc::new(dwarf),
                    unit,
                    Some(Rc::clone(skeleton)),
                )))
            });
            if found.is_none() {
                module.warn(
                    "inlined calls are missing: no .dwo or .dwp file of this build was found"
                        .into(),
                );
            }
            found
        };
        self.split_units.entry(offset).or_insert_with(find).clone()
    }
}

/// A plain name with the namespaces and types around it. gcc gives no linkage name to an inlined
/// static function.
pub(super) fn qualified(name: &[u8], unit: &Unit, innermost: Option<UnitOffset>) -> String {
    let scopes = std::iter::successors(innermost, |&scope| unit.scope_of(scope)).take(MAX_HOPS);
    let name_of = |scope| {
        let scope = unit.unit.entry(scope).ok()?;
        let name = scope
            .attr_value(dw::DW_AT_name)
            .and_then(|name| unit.reference().attr_string(name).ok());
        name.map(|name| text::from_bytes(&name))
            .or_else(|| match scope.tag() {
                dw::DW_TAG_namespace => Some("(anonymous namespace)".into()),
                dw::DW_TAG_subprogram => None,
                _ => Some("{unnamed type}".into()),
            })
    };
    scopes
        .filter_map(name_of)
        .fold(text::from_bytes(name), |inner, outer| {
            format!("{outer}::{inner}")
        })
}
