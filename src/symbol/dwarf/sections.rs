//! The DWARF sections of one file, expanded where they are compressed.

use super::Dwarf;
use super::headers::Headers;
use crate::elf::{Elf, Reader, Section, reader};
use crate::module::Module;
use crate::module::disk_cache::Expansions;
use crate::symbol::Detail;
use bytes::Bytes;
use gimli::{DwarfPackage, SectionId};
use rustc_hash::FxHashMap;
use std::io;
use std::thread::{self, ScopedJoinHandle};

/// A compressed section of this size is worth a thread of its own.
const LARGE_SECTION: usize = 128 << 10;
/// The most bytes that the units of one `.dwo` file may have, if they have to be copied.
const MAX_JOINED: usize = 1 << 30;

/// What lines and inlined calls need, besides `.debug_info`.
const FOR_LINES: [SectionId; 10] = {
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
/// What split DWARF needs besides. A package's index has entries for the last three too, and they
/// must lie within their sections.
const FOR_SPLIT: [SectionId; 4] = [
    SectionId::DebugInfo,
    SectionId::DebugMacinfo,
    SectionId::DebugMacro,
    SectionId::DebugTuIndex,
];

/// Loads the DWARF of a module, its debug file or its supplement.
///
/// The units are to be reached through the headers, because a compressed `.debug_info` is not in
/// the `Dwarf`.
pub fn load(module: &Module, elf: &Elf, detail: Detail) -> Result<(Dwarf, Headers), String> {
    let kept = module.expansions_of(elf);
    let debug_info = elf.section(SectionId::DebugInfo.name());
    let lazy = debug_info.and_then(Section::expand_lazily);

    let mut ids = FOR_LINES.to_vec();
    if detail == Detail::Values {
        ids.extend(FOR_VALUES);
    }
    if lazy.is_none() {
        ids.push(SectionId::DebugInfo);
    }
    if lazy.is_none() && debug_info.is_some_and(Section::is_compressed) {
        log::debug!("this .debug_info cannot be expanded in parts, so it is expanded whole");
    }

    let sections = ids
        .into_iter()
        .filter_map(|id| Some((id, elf.section(id.name())?)));
    let contents = Contents::expand_or_reuse(sections, &kept)?;
    let dwarf = Dwarf::load(|id| contents.reader(id)).map_err(|error| error.to_string())?;

    let headers = match lazy {
        Some(section) => Headers::compressed(section, kept),
        None => Headers::plain(&dwarf.debug_info),
    };
    Ok((dwarf, headers))
}

/// Loads only the line tables and their strings.
pub fn load_line_tables(elf: &Elf) -> Result<Dwarf, String> {
    let ids = [SectionId::DebugLine, SectionId::DebugLineStr].into_iter();
    let contents = Contents::expand(ids.filter_map(|id| Some((id, elf.section(id.name())?))))?;
    Dwarf::load(|id| contents.reader(id)).map_err(|error| error.to_string())
}

/// Loads a `.dwo` file.
pub fn load_dwo(elf: &Elf) -> Result<Dwarf, String> {
    let mut contents = Contents::expand(split_sections(elf))?;
    for id in [SectionId::DebugInfo, SectionId::DebugTypes] {
        if let Some(joined) = join_namesakes(elf, id)? {
            contents.0.insert(id, joined);
        }
    }
    Dwarf::load(|id| contents.reader(id)).map_err(|error| error.to_string())
}

/// gcc gives each type unit a section of its own, all of one name, and no linker joins those of a
/// `.dwo` file. `None` unless there are several.
fn join_namesakes(elf: &Elf, id: SectionId) -> Result<Option<Bytes>, String> {
    let name = id.dwo_name().unwrap_or_default().as_bytes();
    let parts = Vec::from_iter(elf.sections.iter().filter(|it| it.is_named(name)));
    if parts.len() < 2 {
        return Ok(None);
    }

    // A corrupt file can claim the same bytes any number of times.
    if parts.iter().map(|it| it.bytes.len()).sum::<usize>() > elf.bytes().len() {
        return Err("its sections overlap".into());
    }

    let mut joined = Vec::new();
    for part in parts {
        joined.extend_from_slice(&part.data()?);
        if joined.len() > MAX_JOINED {
            return Err("its units are too large".into());
        }
    }
    Ok(Some(joined.into()))
}

/// Loads a `.dwp` file.
pub fn load_package(elf: &Elf) -> Result<DwarfPackage<Reader>, String> {
    let contents = Contents::expand(split_sections(elf))?;
    let empty = reader(Bytes::new());
    DwarfPackage::load(|id| contents.reader(id), empty).map_err(|error| error.to_string())
}

fn split_sections(elf: &Elf) -> impl Iterator<Item = (SectionId, &Section)> {
    FOR_LINES
        .into_iter()
        .chain(FOR_VALUES)
        .chain(FOR_SPLIT)
        .filter_map(|id| Some((id, elf.section(id.dwo_name()?)?)))
}

/// The expanded contents of sections.
struct Contents(FxHashMap<SectionId, Bytes>);

impl Contents {
    fn expand<'a>(
        sections: impl Iterator<Item = (SectionId, &'a Section)>,
    ) -> Result<Contents, String> {
        Contents::expand_or_reuse(sections, &Expansions::default())
    }

    /// Each large compressed section is expanded on a thread of its own, and the rest on this one.
    fn expand_or_reuse<'a>(
        sections: impl Iterator<Item = (SectionId, &'a Section)>,
        kept: &Expansions,
    ) -> Result<Contents, String> {
        let data = |id: SectionId, section: &Section| match section.is_compressed() {
            true => kept.get_or(id.name(), || section.data()),
            false => section.data(),
        };
        let is_large =
            |section: &Section| section.is_compressed() && section.bytes.len() > LARGE_SECTION;
        let (large, small): (Vec<_>, Vec<_>) = sections.partition(|(_, section)| is_large(section));

        thread::scope(|scope| {
            let threads: Vec<_> = large
                .iter()
                .map(|(id, section)| {
                    thread::Builder::new().spawn_scoped(scope, || data(*id, section))
                })
                .collect();

            let mut contents = FxHashMap::default();
            for (id, section) in small {
                contents.insert(id, data(id, section)?);
            }
            for (&(id, section), thread) in large.iter().zip(threads) {
                let expanded = result_of(thread).unwrap_or_else(|| data(id, section));
                contents.insert(id, expanded?);
            }
            Ok(Contents(contents))
        })
    }

    /// A section that is missing reads as empty.
    fn reader(&self, id: SectionId) -> gimli::Result<Reader> {
        Ok(reader(self.0.get(&id).cloned().unwrap_or_default()))
    }
}

/// `None` if the thread could not be started, or has panicked.
fn result_of<T>(thread: io::Result<ScopedJoinHandle<T>>) -> Option<T> {
    let thread = thread
        .inspect_err(|error| log::debug!("no thread to expand a section on: {error}"))
        .ok()?;
    thread.join().ok()
}
