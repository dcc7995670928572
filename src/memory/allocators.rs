//! Allocators and runtimes whose memory we do not walk, and what they count themselves.

use super::WORD;
use super::pages::PageReader;
use super::report::Statistic;
use crate::elf::Svma;
use crate::module::Placed;
use crate::module::symtab::SymbolTable;
use crate::symbol::types::{Type, Types};
use crate::symbol::{NameKind, Symbolizer};
use crate::sys::page_size;
use std::rc::Rc;

const JEMALLOC: &str = "jemalloc";
const MIMALLOC: &str = "mimalloc";
const TCMALLOC: &str = "tcmalloc";

/// The functions by which each is known.
const SIGNS: [(&str, &[&str]); 4] = [
    (
        JEMALLOC,
        &[
            "mallocx",
            "mallctl",
            "je_malloc",
            "_rjem_malloc",
            "_rjem_mallocx",
        ],
    ),
    (MIMALLOC, &["mi_free", "mi_free_small_nonnull"]),
    (TCMALLOC, &["tc_malloc"]),
    ("musl", &["__dls3", "__init_tp"]),
];
const MAX_ARENAS: u64 = 4096;

#[derive(Clone)]
pub struct Allocator {
    pub name: &'static str,
    placed: Placed,
}

/// The first allocator that is not glibc's. `modules` starts with the program.
pub fn find(modules: &[Placed]) -> Option<Allocator> {
    modules.iter().enumerate().find_map(|(index, placed)| {
        let module = &placed.module;
        let is_defined = |name: &&str| match index {
            0 => module.symbols().defined(name).is_some(),
            _ => crate::module::symtab::exported(&module.elf, name).is_some(),
        };
        let by_symbol = SIGNS
            .into_iter()
            .find(|(_, signs)| signs.iter().any(is_defined));
        let is_stripped = || index == 0 && !module.symbols().is_full;
        let by_text = || is_stripped().then(|| module.allocators_by_text().next())?;
        let name = by_symbol.map(|(name, _)| name).or_else(by_text)?;
        let placed = placed.clone();
        Some(Allocator { name, placed })
    })
}

pub const GO_OBJECTS: &str = "Go's objects";

/// The runtime that keeps objects in memory of its own.
pub fn runtime_in(modules: &[Placed]) -> Option<&'static str> {
    modules.iter().find_map(|placed| {
        let module = &placed.module;
        match crate::text::file_name(&module.name) {
            _ if module.has_go() => Some(GO_OBJECTS),
            _ if module.python().is_some() => Some("Python's objects of up to 512 bytes"),
            "libjvm.so" => Some("Java's objects"),
            file if file == "node" || file.starts_with("libnode.") => Some("JavaScript's objects"),
            _ => None,
        }
    })
}

impl Allocator {
    /// Members are found by their names in the debug information, since no release keeps its layout.
    pub fn statistics(&self, reader: &PageReader, symbols: &mut Symbolizer) -> Vec<Statistic> {
        let module = &self.placed.module;
        let mut fields = Fields {
            placed: &self.placed,
            variables: SymbolTable::variables(&module.elf, module.debug_file().map(|it| &it.elf)),
            reader,
            symbols,
            types: Types::default(),
        };
        let figures = match self.name {
            JEMALLOC => fields.of_jemalloc(),
            MIMALLOC => fields.of_mimalloc(),
            TCMALLOC => fields.of_tcmalloc(),
            _ => None,
        };

        let known = |(name, bytes): Figure| {
            Some(Statistic {
                name,
                bytes: bytes?,
            })
        };
        figures.into_iter().flatten().filter_map(known).collect()
    }
}

type Figure = (&'static str, Option<u64>);

struct Fields<'a> {
    placed: &'a Placed,
    variables: SymbolTable,
    reader: &'a PageReader<'a>,
    symbols: &'a mut Symbolizer,
    types: Types,
}

impl Fields<'_> {
    fn of_jemalloc(&mut self) -> Option<Vec<Figure>> {
        let (table, size) = self.variable(&["je_arenas", "_rjem_je_arenas", "arenas"])?;
        let slots = (0..(size / WORD).min(MAX_ARENAS)).map(|index| table + index * WORD);
        let arenas: Vec<u64> = slots
            .filter_map(|slot| self.reader.word(slot))
            .filter(|&it| it != 0)
            .collect();
        let arena = self.type_named("arena_s")?;

        // The first path is that since 5.3.
        let mut pages = |paths: [&str; 2]| {
            let offset = paths.iter().find_map(|path| self.offset(&arena, path))?;
            let mut counts = arenas
                .iter()
                .map(|it| self.reader.word(it.checked_add(offset)?));
            counts.try_fold(0, |sum: u64, count| {
                sum.checked_add(count?.checked_mul(page_size())?)
            })
        };
        Some(vec![
            ("active", pages(["pa_shard.nactive", "nactive"])),
            (
                "dirty",
                pages([
                    "pa_shard.pac.ecache_dirty.eset.npages",
                    "extents_dirty.npages",
                ]),
            ),
        ])
    }

    fn of_mimalloc(&mut self) -> Option<Vec<Figure>> {
        let stats = match self.variable(&["_mi_stats_main"]) {
            Some((address, _)) => address,
            None => self.mimalloc_stats_since_3()?,
        };
        let ty = self.type_named("mi_stats_s")?;

        let mut figure = |name: &'static str| {
            let offset = self.offset(&ty, &format!("{name}.current"));
            let bytes = offset.and_then(|offset| self.reader.word(stats.checked_add(offset)?));
            (name, bytes.filter(|&it| it as i64 > 0))
        };
        Some(vec![figure("committed"), figure("reserved")])
    }

    /// They are in the main sub-process, which later releases have moved out of their variables.
    fn mimalloc_stats_since_3(&mut self) -> Option<u64> {
        if let Some((main, _)) = self.variable(&["subproc_main", "mi_process_subproc_main"]) {
            return self.member(main, "mi_subproc_s", "stats");
        }
        let (process, _) = self.variable(&["_mi_process"])?;
        let metadata = self.member(process, "mi_process_s", "sealed_once.metadata")?;
        let metadata = self.reader.word(metadata)?;
        self.member(metadata, "mi_process_metadata_s", "subproc_main.stats")
    }

    /// The address of a member of the struct that is at `start`.
    fn member(&mut self, start: u64, type_name: &str, path: &str) -> Option<u64> {
        let ty = self.type_named(type_name)?;
        start.checked_add(self.offset(&ty, path)?)
    }

    fn of_tcmalloc(&mut self) -> Option<Vec<Figure>> {
        let (taken, _) = self.variable(&["TCMalloc_SystemTaken"])?;
        Some(vec![("taken", self.reader.word(taken))])
    }

    /// The address and the size of the first of these that there is.
    fn variable(&self, names: &[&str]) -> Option<(u64, u64)> {
        let symbol = names.iter().find_map(|name| self.variables.defined(name))?;
        Some((
            self.placed.address(Svma(symbol.start)),
            symbol.end - symbol.start,
        ))
    }

    fn type_named(&mut self, name: &str) -> Option<Rc<Type>> {
        let found =
            (self.symbols).entries_named(&self.placed.module, NameKind::Type, name, |_| true);
        Some(self.types.get(Some(found.first()?)))
    }

    /// `path` is the names of members, with dots between them.
    fn offset(&mut self, ty: &Rc<Type>, path: &str) -> Option<u64> {
        let (mut ty, mut offset) = (Rc::clone(ty), 0_u64);
        for name in path.split('.') {
            let member = ty.record()?.members.iter().find(|it| it.is_named(name))?;
            offset = offset.checked_add(member.bit_offset? / 8)?;
            ty = self.types.get(member.type_die.as_ref());
        }
        Some(offset)
    }
}
