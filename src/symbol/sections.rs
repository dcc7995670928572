//! The DWARF sections of one file, expanded where they are compressed.

use super::headers::Headers;
use super::unit::Dwarf;
use crate::elf::{Elf, Reader, Section, reader};
use bytes::Bytes;
use gimli::{DwarfPackage, SectionId};
use rustc_hash::FxHashMap;
use std::thread;

/// A compressed section of this size is worth a thread of its own.
const LARGE_SECTION: usize = 128 << 10;

const NEEDED: [SectionId; 10] = {
    use SectionId::*;
    [
        DebugAbbrev,
        DebugLine,
        DebugStr,
        DebugLineStr,
        DebugAranges,
        DebugRanges,
        DebugRngLists,
        DebugAddr,
        DebugStrOffsets,
        DebugCuIndex,
    ]
};
/// What variables need besides.
const FOR_VALUES: [SectionId; 3] = [
    SectionId::DebugLoc,
    SectionId::DebugLocLists,
    SectionId::DebugTypes,
];
/// A package's index has entries for the last three too, and they must lie within their sections.
const FOR_SPLIT: [SectionId; 4] = [
    SectionId::DebugInfo,
    SectionId::DebugMacinfo,
    SectionId::DebugMacro,
    SectionId::DebugTuIndex,
];

/// Its units are to be reached through the headers: a compressed `.debug_info` is not in the
/// `Dwarf`.
pub fn whole(elf: &Elf, values: bool) -> Result<(Dwarf, Headers), String> {
    let packed = elf
        .section(SectionId::DebugInfo.name())
        .and_then(Section::expanding);
    let ids = NEEDED
        .iter()
        .chain(FOR_VALUES.iter().filter(|_| values))
        .chain(packed.is_none().then_some(&SectionId::DebugInfo));
    let dwarf = Dwarf::load(expand(
        ids.filter_map(|&id| Some((id, elf.section(id.name())?))),
    )?)
    .map_err(|error| error.to_string())?;
    let headers = packed.map_or_else(|| Headers::plain(&dwarf.debug_info), Headers::packed);
    Ok((dwarf, headers))
}

/// Of a `.dwo` file.
pub fn split(elf: &Elf) -> Option<Dwarf> {
    Dwarf::load(expand(of_split(elf)).ok()?).ok()
}

/// Of a `.dwp` file.
pub fn package(elf: &Elf) -> Option<DwarfPackage<Reader>> {
    DwarfPackage::load(expand(of_split(elf)).ok()?, reader(Bytes::new())).ok()
}

fn of_split(elf: &Elf) -> impl Iterator<Item = (SectionId, &Section)> {
    NEEDED
        .into_iter()
        .chain(FOR_VALUES)
        .chain(FOR_SPLIT)
        .filter_map(|id| Some((id, elf.section(id.dwo_name()?)?)))
}

fn expand<'a>(
    sections: impl Iterator<Item = (SectionId, &'a Section)>,
) -> Result<impl Fn(SectionId) -> Result<Reader, gimli::Error>, String> {
    let (large, small): (Vec<_>, Vec<_>) = sections
        .partition(|(_, section)| section.is_compressed() && section.bytes.len() > LARGE_SECTION);
    let loaded: Result<FxHashMap<_, _>, String> = thread::scope(|scope| {
        let spawn = |&(id, section): &(SectionId, &'a Section)| {
            (
                id,
                section,
                thread::Builder::new().spawn_scoped(scope, move || section.data()),
            )
        };
        let others: Vec<_> = large.iter().map(spawn).collect();
        let here = small.iter().map(|(id, section)| (*id, section.data()));
        let there = others.into_iter().map(|(id, section, thread)| {
            (
                id,
                thread
                    .ok()
                    .and_then(|thread| thread.join().ok())
                    .unwrap_or_else(|| section.data()),
            )
        });
        here.chain(there)
            .map(|(id, data)| Ok((id, data?)))
            .collect()
    });
    let loaded = loaded?;
    Ok(move |id| Ok(reader(loaded.get(&id).cloned().unwrap_or_default())))
}
