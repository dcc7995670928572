//! Reading one of a file's symbol tables: the full one, the dynamic one, or MiniDebugInfo.

use crate::elf::{Elf, array, clipped, compress, hash_word};
use bytes::Bytes;
use object::LittleEndian as LE;
use object::elf::{self, Rela64, Sym64};
use rustc_hash::FxHashMap;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Binding {
    Global,
    Weak,
    Local,
    /// A PLT stub, which has the name of the function that it leads to.
    Stub,
}

/// A symbol as it is kept. A large program has a million, so its names are only offsets.
#[derive(Clone, Copy, Debug)]
pub struct Stored {
    pub start: u64,
    pub end: u64,
    pub binding: Binding,
    pub sized: bool,
    pub is_indirect: bool,
    pub origin: Origin,
    pub name: u32,
    pub file: u32,
}

/// Which ELF table a symbol is from, and so which string table has its name.
#[derive(Clone, Copy, Debug)]
pub enum Origin {
    Full,
    Dynamic,
}

pub struct Table {
    origin: Origin,
    symbols: Bytes,
    pub strings: Bytes,
}

impl Table {
    pub fn full(elf: &Elf) -> Option<Table> {
        let section = elf.section(".symtab")?;
        let strings = elf.sections.get(section.link as usize)?;
        Some(Table {
            origin: Origin::Full,
            symbols: section.bytes.clone(),
            strings: strings.bytes.clone(),
        })
    }

    /// It is found through the dynamic section, so that it is there without section headers too.
    pub fn dynamic(elf: &Elf) -> Option<Table> {
        const SYMBOL_SIZE: usize = size_of::<Sym64<LE>>();

        let count = match elf.section(".dynsym") {
            Some(section) => section.bytes.len() / SYMBOL_SIZE,
            None => count_by_hash(elf).or_else(|| count_by_gnu_hash(elf))?,
        };
        let symbols = elf
            .dynamic_table(elf::DT_SYMTAB)
            .get(..count.checked_mul(SYMBOL_SIZE)?)?;

        let strings_size = elf.dynamic(elf::DT_STRSZ)?;
        let strings = clipped(elf.dynamic_table(elf::DT_STRTAB), 0, strings_size);
        Some(Table {
            origin: Origin::Dynamic,
            symbols: elf.share(symbols),
            strings: elf.share(strings),
        })
    }

    /// MiniDebugInfo: the symbols that are not dynamic, as Fedora keeps them in stripped files.
    pub fn mini(elf: &Elf) -> Option<Table> {
        let Some(expanded) = compress::expand_xz(&elf.section(".gnu_debugdata")?.bytes) else {
            log::debug!("not using .gnu_debugdata: it cannot be expanded");
            return None;
        };

        let inner = Elf::parse(expanded.into())
            .inspect_err(|why| log::debug!("not using .gnu_debugdata: it is {why}"))
            .ok()?;
        Table::full(&inner)
    }

    pub fn symbols(&self) -> &[Sym64<LE>] {
        array(&self.symbols)
    }

    /// The symbols of these kinds that have a name and an address in the file.
    pub fn defined(&self, kinds: &[elf::SymbolType]) -> impl Iterator<Item = Stored> {
        // The local symbols of a source file follow a symbol with its name.
        let mut file = 0;
        self.symbols().iter().filter_map(move |symbol| {
            if symbol.st_type() == elf::STT_FILE {
                file = symbol.st_name.get(LE);
            }
            if !kinds.contains(&symbol.st_type()) {
                return None;
            }
            self.store(symbol, file)
        })
    }

    /// The offsets of the names of the symbols that the file does not define.
    pub fn undefined(&self) -> Vec<u32> {
        let undefined = self
            .symbols()
            .iter()
            .filter(|it| it.st_shndx.get(LE) == elf::SHN_UNDEF);
        undefined.map(|symbol| symbol.st_name.get(LE)).collect()
    }

    fn store(&self, symbol: &Sym64<LE>, file: u32) -> Option<Stored> {
        let name = symbol.st_name.get(LE);
        let section = symbol.st_shndx.get(LE);
        if name == 0 || section == elf::SHN_UNDEF || section == elf::SHN_ABS {
            return None;
        }
        if symbol.st_size.get(LE) == 0 && self.is_mapping_symbol(name) {
            return None;
        }

        let start = symbol.st_value.get(LE);
        let size = symbol.st_size.get(LE);
        let binding = match symbol.st_bind() {
            elf::STB_LOCAL => Binding::Local,
            elf::STB_WEAK => Binding::Weak,
            _ => Binding::Global,
        };
        Some(Stored {
            start,
            end: start.checked_add(size)?,
            binding,
            sized: size != 0,
            is_indirect: symbol.st_type() == elf::STT_GNU_IFUNC,
            origin: self.origin,
            name,
            file: if binding == Binding::Local { file } else { 0 },
        })
    }

    /// Arm's tools mark where code and data begin with symbols such as `$x` and `$d.12`.
    fn is_mapping_symbol(&self, name: u32) -> bool {
        let name = self.strings.get(name as usize..);
        cfg!(target_arch = "aarch64") && matches!(name, Some([b'$', b'x' | b'd', 0 | b'.', ..]))
    }

    /// For each GOT entry, the offset in this table's strings of the function that it will point
    /// to. The table must be the dynamic one.
    pub fn imports(&self, elf: &Elf) -> FxHashMap<u64, u32> {
        let relocations = |start, size| {
            let size = elf.dynamic(size).unwrap_or(0);
            array::<Rela64<LE>>(clipped(elf.dynamic_table(start), 0, size)).iter()
        };
        let of_plt = relocations(elf::DT_JMPREL, elf::DT_PLTRELSZ);
        // Relative relocations come first, and a large program has hundreds of thousands.
        let relative_count = elf.dynamic(elf::DT_RELACOUNT).unwrap_or(0) as usize;
        let general = relocations(elf::DT_RELA, elf::DT_RELASZ).skip(relative_count);

        let import = |relocation: &Rela64<LE>| {
            let symbol = self.symbols().get(relocation.r_sym(LE, false) as usize)?;
            let name = symbol.st_name.get(LE);
            (name != 0).then_some((relocation.r_offset.get(LE), name))
        };
        of_plt.chain(general).filter_map(import).collect()
    }
}

/// No entry of the dynamic section gives the number of symbols, but either hash table implies it.
/// The old one has it as `nchain`, its second word.
fn count_by_hash(elf: &Elf) -> Option<usize> {
    hash_word(elf.dynamic_table(elf::DT_HASH), 1)
}

/// GNU's hash table has a header, a Bloom filter, the first symbol of each bucket's chain, and then
/// a hash for each symbol. The last symbol is the one that ends the last chain.
fn count_by_gnu_hash(elf: &Elf) -> Option<usize> {
    const HEADER_WORDS: usize = 4;

    let table = elf.dynamic_table(elf::DT_GNU_HASH);
    let bucket_count = hash_word(table, 0)?;
    let first_hashed = hash_word(table, 1)?;
    let filter_words = 2 * hash_word(table, 2)?;
    let buckets_at = HEADER_WORDS + filter_words;
    let hashes_at = buckets_at + bucket_count;

    let chain_starts = (buckets_at..hashes_at).map_while(|index| hash_word(table, index));
    let last_start = chain_starts.max()?;
    let Some(first_hash) = last_start.checked_sub(first_hashed) else {
        return Some(first_hashed);
    };

    // The lowest bit of a hash marks the end of its chain.
    let hashes = (hashes_at + first_hash..).map_while(|index| hash_word(table, index));
    Some(last_start + 1 + hashes.take_while(|hash| hash & 1 == 0).count())
}
