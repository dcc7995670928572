//! ELF symbols by address, gathered from every table that a module has. Names stay mangled here.

use crate::arch::code;
use crate::elf::{Elf, Svma, array, clipped, compress, string_at};
use bytes::Bytes;
use object::LittleEndian as LE;
use object::elf::{self, Rela64, Sym64};
use rustc_hash::FxHashMap;
use std::ops::Range;

/// How many symbols back one that encloses an address is looked for.
const MAX_NESTING: usize = 16;
pub const PLT_SECTIONS: [&str; 4] = [".plt", ".plt.sec", ".plt.got", ".iplt"];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Binding {
    Global,
    Weak,
    Local,
    /// A PLT stub, which has the name of the function that it leads to.
    Stub,
}

/// A symbol as a [`SymbolTable`] keeps it. A large program has a million, so its names are only
/// offsets.
#[derive(Clone, Copy, Debug)]
struct Stored {
    start: u64,
    end: u64,
    binding: Binding,
    sized: bool,
    origin: Origin,
    name: u32,
    file: u32,
}

/// Which ELF table a symbol is from, and so which string table has its name.
#[derive(Clone, Copy, Debug)]
enum Origin {
    Full,
    Dynamic,
}

#[derive(Clone, Copy, Debug)]
pub struct Symbol<'a> {
    pub start: u64,
    pub end: u64,
    pub binding: Binding,
    /// Hand-written assembly often states no size. `end` is then where the next symbol starts.
    pub sized: bool,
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
        string_at(self.strings, self.name.into())
            .split(|&byte| byte == b'@')
            .next()
            .unwrap_or_default()
    }

    /// The source file of a local symbol.
    pub fn file(&self) -> &'a [u8] {
        string_at(self.strings, self.file.into())
    }
}

struct Table {
    origin: Origin,
    symbols: Bytes,
    strings: Bytes,
}

impl Table {
    fn full(elf: &Elf) -> Option<Table> {
        let section = elf.section(".symtab")?;
        let strings = elf.sections.get(section.link as usize)?;
        Some(Table {
            origin: Origin::Full,
            symbols: section.bytes.clone(),
            strings: strings.bytes.clone(),
        })
    }

    /// Found through the dynamic section, so that it is there without section headers too.
    fn dynamic(elf: &Elf) -> Option<Table> {
        let by_section = elf
            .section(".dynsym")
            .map(|section| section.bytes.len() / size_of::<Sym64<LE>>());
        let count = by_section.or_else(|| count_by_hash(elf))?;

        let symbols = elf
            .dynamic_table(elf::DT_SYMTAB)
            .get(..count.checked_mul(size_of::<Sym64<LE>>())?)?;
        let strings = clipped(
            elf.dynamic_table(elf::DT_STRTAB),
            0,
            elf.dynamic(elf::DT_STRSZ)?,
        );
        Some(Table {
            origin: Origin::Dynamic,
            symbols: elf.share(symbols),
            strings: elf.share(strings),
        })
    }

    /// MiniDebugInfo: the symbols that are not dynamic, as Fedora keeps them in stripped files.
    fn mini(elf: &Elf) -> Option<Table> {
        let expanded = compress::expand_xz(&elf.section(".gnu_debugdata")?.bytes)?;
        Table::full(&Elf::parse(expanded.into()).ok()?)
    }

    fn symbols(&self) -> &[Sym64<LE>] {
        array(&self.symbols)
    }

    fn defined(&self, kinds: &[elf::SymbolType]) -> impl Iterator<Item = Stored> {
        let mut file = 0;
        self.symbols().iter().filter_map(move |symbol| {
            let name = symbol.st_name.get(LE);
            let binding = match symbol.st_bind() {
                elf::STB_LOCAL => Binding::Local,
                elf::STB_WEAK => Binding::Weak,
                _ => Binding::Global,
            };
            if symbol.st_type() == elf::STT_FILE {
                file = name;
            }
            let (start, size) = (symbol.st_value.get(LE), symbol.st_size.get(LE));
            let placed = symbol.st_shndx.get(LE) != elf::SHN_UNDEF
                && symbol.st_shndx.get(LE) != elf::SHN_ABS;
            (placed && name != 0 && kinds.contains(&symbol.st_type())).then_some(Stored {
                start,
                end: start.checked_add(size)?,
                binding,
                sized: size != 0,
                origin: self.origin,
                name,
                file: if binding == Binding::Local { file } else { 0 },
            })
        })
    }
}

/// No entry of the dynamic section gives the number of symbols, but either hash table implies it.
fn count_by_hash(elf: &Elf) -> Option<usize> {
    let word = |table: &[u8], index: usize| {
        Some(array::<object::U32<LE>>(table).get(index)?.get(LE) as usize)
    };
    word(elf.dynamic_table(elf::DT_HASH), 1).or_else(|| {
        let table = elf.dynamic_table(elf::DT_GNU_HASH);
        let (buckets, first_hashed, buckets_at) =
            (word(table, 0)?, word(table, 1)?, 4 + 2 * word(table, 2)?);
        let last_chain = (0..buckets)
            .map_while(|bucket| word(table, buckets_at + bucket))
            .max()?;
        let Some(chain) = last_chain.checked_sub(first_hashed) else {
            return Some(first_hashed);
        };
        let hashes = (chain..).map_while(|index| word(table, buckets_at + buckets + index));
        Some(last_chain + 1 + hashes.take_while(|hash| hash & 1 == 0).count())
    })
}

/// For each GOT entry, the offset in the dynamic string table of the function that it will point
/// to.
fn imports(elf: &Elf, table: &Table) -> FxHashMap<u64, u32> {
    let relocations = |start, size| {
        array::<Rela64<LE>>(clipped(
            elf.dynamic_table(start),
            0,
            elf.dynamic(size).unwrap_or(0),
        ))
    };
    // Relative relocations come first, and a large program has hundreds of thousands.
    let general = relocations(elf::DT_RELA, elf::DT_RELASZ)
        .iter()
        .skip(elf.dynamic(elf::DT_RELACOUNT).unwrap_or(0) as usize);
    let import = |relocation: &Rela64<LE>| {
        let symbol = table.symbols().get(relocation.r_sym(LE, false) as usize)?;
        Some((relocation.r_offset.get(LE), symbol.st_name.get(LE))).filter(|&(_, name)| name != 0)
    };
    relocations(elf::DT_JMPREL, elf::DT_PLTRELSZ)
        .iter()
        .chain(general)
        .filter_map(import)
        .collect()
}

#[derive(Default)]
pub struct SymbolTable {
    /// By start address.
    symbols: Vec<Stored>,
    imports: FxHashMap<u64, u32>,
    full_strings: Bytes,
    dynamic_strings: Bytes,
    /// Whether there is more than the exported symbols.
    pub is_full: bool,
}

impl SymbolTable {
    pub fn functions(elf: &Elf, debug: Option<&Elf>) -> SymbolTable {
        let code: Vec<Range<u64>> = elf.code().collect();
        let kinds = [elf::STT_FUNC, elf::STT_GNU_IFUNC, elf::STT_NOTYPE];
        let mut table = SymbolTable::gather(elf, debug, &kinds, |symbol, is_full| {
            (symbol.sized || is_full) && code.iter().any(|range| range.contains(&symbol.start))
        });
        if let Some(dynamic) = Table::dynamic(elf) {
            table.imports = imports(elf, &dynamic);
            table.add_stubs(elf);
        }
        table.symbols.sort_unstable_by_key(|symbol| symbol.start);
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
            symbols.extend(
                table
                    .defined(kinds)
                    .filter(|symbol| is_wanted(symbol, is_full)),
            );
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
            // GNU ld packs the stubs of .plt.got into 8 bytes, unless they start with `endbr64`.
            let is_packed =
                *section.name == *b".plt.got" && section.bytes.get(6..8) == Some(&[0x66, 0x90]);
            let size = if is_packed { 8 } else { 16 };
            for (stub, start) in section
                .bytes
                .chunks_exact(size)
                .zip(section.addresses().step_by(size))
            {
                if let Some(&name) =
                    code::stub_slot(stub, start).and_then(|slot| self.imports.get(&slot))
                {
                    self.symbols.push(Stored {
                        start,
                        end: start.saturating_add(size as u64),
                        binding: Binding::Stub,
                        sized: true,
                        origin: Origin::Dynamic,
                        name,
                        file: 0,
                    });
                }
            }
        }
    }

    /// An unsized symbol reaches to the next symbol or the end of its section. Inside a sized one
    /// it is a mere label.
    fn bound_unsized(&mut self, elf: &Elf) {
        let mut covered_until = 0;
        for group in self.symbols.chunk_by_mut(|a, b| a.start == b.start) {
            covered_until = group
                .iter()
                .map(|symbol| symbol.end)
                .fold(covered_until, u64::max);
            group
                .iter_mut()
                .filter(|s| !s.sized && s.start >= covered_until)
                .for_each(|symbol| symbol.end = u64::MAX);
        }
        self.symbols.retain(|symbol| symbol.end > symbol.start);
        let mut next_start = u64::MAX;
        for group in self.symbols.chunk_by_mut(|a, b| a.start == b.start).rev() {
            for symbol in group.iter_mut().filter(|symbol| !symbol.sized) {
                let mut sections = elf
                    .sections
                    .iter()
                    .take(256)
                    .filter(|section| section.address != 0);
                let section = sections.find(|section| section.addresses().contains(&symbol.start));
                symbol.end = section.map_or(symbol.start, |section| {
                    section.addresses().end.min(next_start)
                });
            }
            next_start = group[0].start;
        }
    }

    fn view(&self, stored: &Stored) -> Symbol<'_> {
        let &Stored {
            start,
            end,
            binding,
            sized,
            origin,
            name,
            file,
        } = stored;
        let strings = match origin {
            Origin::Full => &self.full_strings,
            Origin::Dynamic => &self.dynamic_strings,
        };
        Symbol {
            start,
            end,
            binding,
            sized,
            strings,
            name,
            file,
        }
    }

    fn all(&self) -> impl Iterator<Item = Symbol<'_>> {
        self.symbols.iter().map(|stored| self.view(stored))
    }

    /// The innermost symbol that covers `address`, and its aliases.
    pub fn at(&self, address: Svma) -> impl Iterator<Item = Symbol<'_>> {
        let before = &self.symbols[..self
            .symbols
            .partition_point(|symbol| symbol.start <= address.0)];
        let covers = move |symbol: &&Stored| symbol.end > address.0;
        let mut groups = before
            .chunk_by(|a, b| a.start == b.start)
            .rev()
            .take(MAX_NESTING);
        groups
            .find(|group| group.iter().any(|symbol| covers(&symbol)))
            .unwrap_or_default()
            .iter()
            .filter(covers)
            .map(|stored| self.view(stored))
    }

    pub fn has(&self, name: &str) -> bool {
        self.named(name.as_bytes()).next().is_some()
    }

    pub fn named(&self, name: &[u8]) -> impl Iterator<Item = Symbol<'_>> {
        let starts_so = move |symbol: &Symbol| {
            clipped(symbol.strings, symbol.name.into(), name.len() as u64) == name
        };
        self.all()
            .filter(move |symbol| starts_so(symbol) && symbol.name().len() == name.len())
    }

    /// The symbols that have `word` anywhere in their name, as a mangled name has the plain one.
    pub fn mentioning(&self, word: &[u8]) -> impl Iterator<Item = Symbol<'_>> {
        self.all().filter(move |symbol| {
            symbol
                .name()
                .windows(word.len().max(1))
                .any(|part| part == word)
        })
    }

    /// The name of the function that a GOT entry points to.
    pub fn import(&self, slot: Svma) -> Option<&[u8]> {
        Some(string_at(
            &self.dynamic_strings,
            (*self.imports.get(&slot.0)?).into(),
        ))
    }
}
