//! ELF symbols by address, gathered from every table that a module has. Names stay mangled here.

mod table;

pub use table::Binding;

use crate::arch::code;
use crate::elf::{Elf, Svma, clipped, string_at};
use bytes::Bytes;
use object::elf;
use rustc_hash::FxHashMap;
use std::ops::Range;
use table::{Origin, Stored, Table};

/// How many symbols back one that encloses an address is looked for.
const MAX_NESTING: usize = 16;
/// How many sections are searched for the one that has a symbol. A corrupt file can claim millions.
const MAX_SECTIONS: usize = 256;
pub const PLT_SECTIONS: [&str; 4] = [".plt", ".plt.sec", ".plt.got", ".iplt"];

#[derive(Clone, Copy, Debug)]
pub struct Symbol<'a> {
    pub start: u64,
    pub end: u64,
    pub binding: Binding,
    /// Hand-written assembly often states no size. `end` is then where the next symbol starts.
    pub sized: bool,
    /// It is an IFUNC: its code only returns the address of the real function.
    pub is_indirect: bool,
    strings: &'a [u8],
    name: u32,
    file: u32,
}

impl<'a> Symbol<'a> {
    pub fn range(&self) -> Range<u64> {
        self.start..self.end
    }

    /// Without a version such as `@@GLIBC_2.34`.
    pub fn name(&self) -> &'a [u8] {
        let full_name = string_at(self.strings, self.name.into());
        let mut parts = full_name.split(|&byte| byte == b'@');
        parts.next().unwrap_or_default()
    }

    /// The source file of a local symbol.
    pub fn file(&self) -> &'a [u8] {
        string_at(self.strings, self.file.into())
    }
}

/// The functions or the variables of one module.
#[derive(Default)]
pub struct SymbolTable {
    /// By start address.
    symbols: Vec<Stored>,
    /// For each GOT entry, the offset of its function's name in `dynamic_strings`.
    imports: FxHashMap<u64, u32>,
    full_strings: Bytes,
    dynamic_strings: Bytes,
    /// Whether there is more than the exported symbols.
    pub is_full: bool,
}

/// The addresses of a function or a variable that a file exports. It builds no table.
pub fn exported(elf: &Elf, name: &str) -> Option<Range<u64>> {
    let table = Table::dynamic(elf)?;
    let is_named = |symbol: &Stored| {
        let start = clipped(&table.strings, symbol.name.into(), name.len() as u64 + 1);
        start.strip_suffix(&[0]) == Some(name.as_bytes())
    };
    let symbol = table
        .defined(&[elf::STT_FUNC, elf::STT_OBJECT])
        .find(is_named)?;
    Some(symbol.start..symbol.end)
}

/// The names that a file takes from others.
pub fn imported(elf: &Elf) -> impl Iterator<Item = &[u8]> {
    let names = elf.dynamic_table(elf::DT_STRTAB);
    let offsets = Table::dynamic(elf).map(|table| table.undefined());
    (offsets.into_iter().flatten()).map(|offset| string_at(names, offset.into()))
}

/// The thread-local variables of a module that is not stripped, each with its offset among them.
pub fn thread_locals(elf: &Elf, debug: Option<&Elf>) -> Vec<(Vec<u8>, u64)> {
    let Some(table) = debug.and_then(Table::full).or_else(|| Table::full(elf)) else {
        return Vec::new();
    };
    let named = |it: Stored| (string_at(&table.strings, it.name.into()).to_vec(), it.start);
    table.defined(&[elf::STT_TLS]).map(named).collect()
}

impl SymbolTable {
    /// `debug` is the module's debug file, if it has one.
    pub fn functions(elf: &Elf, debug: Option<&Elf>) -> SymbolTable {
        let code: Vec<Range<u64>> = elf.code().collect();
        let kinds = [elf::STT_FUNC, elf::STT_GNU_IFUNC, elf::STT_NOTYPE];
        let mut table = SymbolTable::gather(elf, debug, &kinds, |symbol, is_full| {
            (symbol.sized || is_full) && code.iter().any(|range| range.contains(&symbol.start))
        });

        if let Some(dynamic) = Table::dynamic(elf) {
            table.imports = dynamic.imports(elf);
            table.add_stubs(elf);
        }

        table.symbols.sort_unstable_by_key(|symbol| symbol.start);
        table.drop_labels();
        table.bound_unsized(elf);
        table
    }

    pub fn variables(elf: &Elf, debug: Option<&Elf>) -> SymbolTable {
        let mut table = SymbolTable::gather(elf, debug, &[elf::STT_OBJECT], |_, _| true);
        table.symbols.sort_unstable_by_key(|symbol| symbol.start);
        table
    }

    /// `is_wanted` is told whether there is a full table.
    fn gather(
        elf: &Elf,
        debug: Option<&Elf>,
        kinds: &[elf::SymbolType],
        is_wanted: impl Fn(&Stored, bool) -> bool,
    ) -> SymbolTable {
        let full = debug
            .and_then(Table::full)
            .or_else(|| Table::full(elf))
            .or_else(|| Table::mini(elf));
        let dynamic = Table::dynamic(elf);
        let is_full = full.is_some();

        let tables = || full.iter().chain(&dynamic);
        let mut symbols = Vec::with_capacity(tables().map(|table| table.symbols().len()).sum());
        for table in tables() {
            let defined = table.defined(kinds);
            symbols.extend(defined.filter(|symbol| is_wanted(symbol, is_full)));
        }

        SymbolTable {
            symbols,
            imports: FxHashMap::default(),
            full_strings: full.map(|table| table.strings).unwrap_or_default(),
            dynamic_strings: dynamic.map(|table| table.strings).unwrap_or_default(),
            is_full,
        }
    }

    fn add_stubs(&mut self, elf: &Elf) {
        for section in PLT_SECTIONS.iter().filter_map(|name| elf.section(name)) {
            for stub in code::stubs(&section.name, &section.bytes) {
                let start = section.address.saturating_add(stub.start as u64);
                let size = stub.len();

                if let Some(slot) = code::stub_slot(&section.bytes[stub], start)
                    && let Some(&name) = self.imports.get(&slot)
                {
                    self.symbols.push(Stored {
                        start,
                        end: start.saturating_add(size as u64),
                        binding: Binding::Stub,
                        sized: true,
                        is_indirect: false,
                        origin: Origin::Dynamic,
                        name,
                        file: 0,
                    });
                }
            }
        }
    }

    /// Drops the unsized symbols that lie inside a sized one, where they are mere labels. The
    /// others are left reaching to the end of memory.
    fn drop_labels(&mut self) {
        let mut covered_until = 0;
        for aliases in self.symbols.chunk_by_mut(are_aliases) {
            let ends = aliases.iter().map(|symbol| symbol.end);
            covered_until = ends.fold(covered_until, u64::max);

            for symbol in aliases {
                if !symbol.sized && symbol.start >= covered_until {
                    symbol.end = u64::MAX;
                }
            }
        }
        self.symbols.retain(|symbol| symbol.end > symbol.start);
    }

    /// Makes each unsized symbol reach to the next symbol or the end of its section.
    fn bound_unsized(&mut self, elf: &Elf) {
        let mut next_start = u64::MAX;
        for aliases in self.symbols.chunk_by_mut(are_aliases).rev() {
            for symbol in aliases.iter_mut().filter(|symbol| !symbol.sized) {
                symbol.end = match end_of_section(elf, symbol.start) {
                    Some(end) => end.min(next_start),
                    None => symbol.start,
                };
            }
            next_start = aliases[0].start;
        }
    }

    fn view(&self, stored: &Stored) -> Symbol<'_> {
        let strings = match stored.origin {
            Origin::Full => &self.full_strings,
            Origin::Dynamic => &self.dynamic_strings,
        };
        Symbol {
            start: stored.start,
            end: stored.end,
            binding: stored.binding,
            sized: stored.sized,
            is_indirect: stored.is_indirect,
            strings,
            name: stored.name,
            file: stored.file,
        }
    }

    pub fn all(&self) -> impl Iterator<Item = Symbol<'_>> {
        self.symbols.iter().map(|stored| self.view(stored))
    }

    /// The innermost symbol that covers `address`, and its aliases.
    pub fn at(&self, address: Svma) -> impl Iterator<Item = Symbol<'_>> {
        let following = self
            .symbols
            .partition_point(|symbol| symbol.start <= address.0);
        let covers = move |symbol: &Stored| symbol.end > address.0;

        let aliases = self.symbols[..following]
            .chunk_by(are_aliases)
            .rev()
            .take(MAX_NESTING)
            .find(|aliases| aliases.iter().any(covers))
            .unwrap_or_default();
        let covering = aliases.iter().filter(move |symbol| covers(symbol));
        covering.map(|stored| self.view(stored))
    }

    pub fn has(&self, name: &str) -> bool {
        self.named(name.as_bytes()).next().is_some()
    }

    /// The symbol of something that the module has itself, as opposed to a stub for it.
    pub fn defined(&self, name: &str) -> Option<Symbol<'_>> {
        (self.named(name.as_bytes())).find(|symbol| symbol.binding != Binding::Stub)
    }

    pub fn named(&self, name: &[u8]) -> impl Iterator<Item = Symbol<'_>> {
        // Comparing the start is far cheaper than finding the end of each symbol's name.
        self.all().filter(move |symbol| {
            let start = clipped(symbol.strings, symbol.name.into(), name.len() as u64);
            start == name && symbol.name().len() == name.len()
        })
    }

    /// The symbols that have `word` anywhere in their name, as a mangled name has the plain one.
    pub fn mentioning(&self, word: &[u8]) -> impl Iterator<Item = Symbol<'_>> {
        let finder = memchr::memmem::Finder::new(word);
        self.all()
            .filter(move |it| finder.find(it.name()).is_some())
    }

    /// The GOT entries that point to the function of this name.
    pub fn slots_of(&self, name: &[u8]) -> impl Iterator<Item = Svma> {
        let slots = self.imports.keys().map(|&slot| Svma(slot));
        slots.filter(move |&slot| self.import(slot) == Some(name))
    }

    /// The name of the function that a GOT entry points to.
    pub fn import(&self, slot: Svma) -> Option<&[u8]> {
        let &name = self.imports.get(&slot.0)?;
        Some(string_at(&self.dynamic_strings, name.into()))
    }
}

fn are_aliases(one: &Stored, other: &Stored) -> bool {
    one.start == other.start
}

fn end_of_section(elf: &Elf, address: u64) -> Option<u64> {
    let mut sections = elf.sections.iter().take(MAX_SECTIONS);
    let section =
        sections.find(|section| section.address != 0 && section.addresses().contains(&address))?;
    Some(section.addresses().end)
}
