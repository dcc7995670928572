//! Looking up a module's exported symbols as the dynamic loader does, through its hash table.

use crate::elf::{Elf, Svma, array, hash_word, string_at};
use crate::module::Placed;
use object::LittleEndian as LE;
use object::elf::{self, Sym64};
use std::iter::successors;
use std::mem::offset_of;
use std::ops::Range;

/// The longest chain of symbols with one hash that is followed.
const MAX_CHAIN: usize = 1 << 16;
/// The bit that marks a symbol's version as one that new programs do not get.
const HIDDEN_VERSION: u16 = 0x8000;

/// A symbol that a module exports, with its addresses in the process.
#[derive(Clone, Debug)]
pub struct Export {
    pub placed: Placed,
    pub code: Range<u64>,
    /// Where the process keeps the symbol's value.
    pub value_at: u64,
    /// The same for an older version of the symbol that has the same value.
    pub old_value_at: Option<u64>,
    /// It is an IFUNC: the address is that of a function which picks the real one.
    pub is_indirect: bool,
}

pub fn find(placed: &Placed, name: &str) -> Option<Export> {
    let elf = &placed.module.elf;
    let definitions = definitions(elf, name)?;
    let (&(index, symbol), others) = definitions.split_first()?;
    let is_same = |(_, other): &&(usize, &Sym64<LE>)| other.st_value == symbol.st_value;
    let old = others.iter().find(is_same);
    let start = placed.address(Svma(symbol.st_value.get(LE)));

    // In an image that was rebuilt from memory, the loader has added the bias already.
    let table = elf.dynamic(elf::DT_SYMTAB)?;
    let table = if placed.module.from_memory && table >= placed.bias {
        table
    } else {
        placed.address(Svma(table))
    };
    let value_at = |index: usize| {
        let offset = index * size_of::<Sym64<LE>>() + offset_of!(Sym64<LE>, st_value);
        table.wrapping_add(offset as u64)
    };

    Some(Export {
        placed: placed.clone(),
        code: start..start.saturating_add(symbol.st_size.get(LE)),
        value_at: value_at(index),
        old_value_at: old.map(|&(index, _)| value_at(index)),
        is_indirect: symbol.st_type() == elf::STT_GNU_IFUNC,
    })
}

/// The addresses of an exported symbol as the file states them, wherever the module is loaded.
pub fn stated_range(elf: &Elf, name: &str) -> Option<Range<u64>> {
    let &(_, symbol) = definitions(elf, name)?.first()?;
    let start = symbol.st_value.get(LE);
    Some(start..start.saturating_add(symbol.st_size.get(LE)))
}

/// Whether a module has the address of a function as data, and so may have made copies of it.
pub fn takes_address(elf: &Elf, name: &str) -> bool {
    let symbols = array::<Sym64<LE>>(elf.dynamic_table(elf::DT_SYMTAB));
    let names = elf.dynamic_table(elf::DT_STRTAB);
    let is_it =
        |symbol: &Sym64<LE>| string_at(names, symbol.st_name.get(LE).into()) == name.as_bytes();

    let indexes = elf
        .data_relocations()
        .iter()
        .map(|it| it.r_sym(LE, false) as usize);
    indexes
        .filter(|&index| index != 0)
        .any(|index| symbols.get(index).is_some_and(is_it))
}

/// The dynamic symbols that define a name, with their indexes. The default version comes first.
fn definitions<'a>(elf: &'a Elf, name: &str) -> Option<Vec<(usize, &'a Sym64<LE>)>> {
    let name = name.as_bytes();
    let symbols = array::<Sym64<LE>>(elf.dynamic_table(elf::DT_SYMTAB));
    let names = elf.dynamic_table(elf::DT_STRTAB);

    let chain = gnu_hash_chain(elf, name).or_else(|| sysv_hash_chain(elf, name))?;
    let versions = array::<object::U16<LE>>(elf.dynamic_table(elf::DT_VERSYM));
    let is_hidden = |index: usize| {
        versions
            .get(index)
            .is_some_and(|it| it.get(LE) & HIDDEN_VERSION != 0)
    };

    let definitions = chain.into_iter().filter_map(|index| {
        let symbol = symbols.get(index)?;
        let is_match = symbol.st_shndx.get(LE) != elf::SHN_UNDEF
            && string_at(names, symbol.st_name.get(LE).into()) == name;
        is_match.then_some((index, symbol))
    });
    let mut definitions = Vec::from_iter(definitions);
    definitions.sort_by_key(|&(index, _)| is_hidden(index));
    Some(definitions)
}

/// The indexes of the symbols in a name's bucket of `DT_GNU_HASH`. That table has a header, a Bloom
/// filter of 64-bit words, the buckets, and a hash for each symbol from some index on.
fn gnu_hash_chain(elf: &Elf, name: &[u8]) -> Option<Vec<usize>> {
    const HEADER_WORDS: usize = 4;

    let table = elf.dynamic_table(elf::DT_GNU_HASH);
    let bucket_count = hash_word(table, 0)?;
    let first_hashed = hash_word(table, 1)?;
    let bloom_words = 2 * hash_word(table, 2)?;
    let buckets_at = HEADER_WORDS + bloom_words;
    let hashes_at = buckets_at + bucket_count;

    let bucket = (elf::gnu_hash(name) as usize).checked_rem(bucket_count)?;
    let first = hash_word(table, buckets_at + bucket)?;
    let next = |&index: &usize| {
        let hash = hash_word(table, hashes_at + index.checked_sub(first_hashed)?)?;
        let is_last = hash & 1 != 0;
        (!is_last).then_some(index + 1)
    };
    Some(successors(Some(first), next).take(MAX_CHAIN).collect())
}

/// The same for `DT_HASH`, which has a header, the buckets, and each symbol's successor.
fn sysv_hash_chain(elf: &Elf, name: &[u8]) -> Option<Vec<usize>> {
    const HEADER_WORDS: usize = 2;

    let table = elf.dynamic_table(elf::DT_HASH);
    let bucket_count = hash_word(table, 0)?;
    let successors_at = HEADER_WORDS + bucket_count;

    let bucket = (elf::hash(name) as usize).checked_rem(bucket_count)?;
    let first = hash_word(table, HEADER_WORDS + bucket);
    let chain = successors(first, |&index| hash_word(table, successors_at + index));
    let chain = chain.take_while(|&index| index != 0);
    Some(chain.take(MAX_CHAIN).collect())
}
