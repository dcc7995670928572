//! Looking up a module's exported symbols as the dynamic loader does, through its hash table.

use crate::elf::{Elf, Svma, array, string_at};
use crate::module::Placed;
use object::LittleEndian as LE;
use object::elf::{self, Sym64};
use std::ops::Range;

/// The longest chain of symbols with one hash that is followed.
const MAX_CHAIN: usize = 1 << 16;

#[derive(Clone, Debug)]
pub struct Export {
    pub placed: Placed,
    pub code: Range<u64>,
    /// Where the process keeps the symbol's value.
    pub value_at: u64,
    /// The address is that of a function which picks the real one.
    pub is_indirect: bool,
}

pub fn find(placed: &Placed, name: &str) -> Option<Export> {
    let elf = &placed.module.elf;
    let (symbols, names) = (
        array::<Sym64<LE>>(elf.dynamic_table(elf::DT_SYMTAB)),
        elf.dynamic_table(elf::DT_STRTAB),
    );
    let (index, symbol) = candidates(elf, name.as_bytes())
        .into_iter()
        .find_map(|index| {
            let symbol = symbols
                .get(index)
                .filter(|symbol| symbol.st_shndx.get(LE) != elf::SHN_UNDEF)?;
            (string_at(names, symbol.st_name.get(LE).into()) == name.as_bytes())
                .then_some((index as u64, symbol))
        })?;
    let start = placed.address(Svma(symbol.st_value.get(LE)));
    // In an image that was rebuilt from memory, the loader has added the bias already.
    let table = elf.dynamic(elf::DT_SYMTAB)?;
    let table = if placed.module.from_memory && table >= placed.bias {
        table
    } else {
        placed.address(Svma(table))
    };
    Some(Export {
        placed: placed.clone(),
        code: start..start.saturating_add(symbol.st_size.get(LE)),
        value_at: table.wrapping_add(index * size_of::<Sym64<LE>>() as u64 + 8),
        is_indirect: symbol.st_type() == elf::STT_GNU_IFUNC,
    })
}

fn candidates(elf: &Elf, name: &[u8]) -> Vec<usize> {
    let word = |table: &[u8], index: usize| {
        Some(array::<object::U32<LE>>(table).get(index)?.get(LE) as usize)
    };
    let by_gnu_hash = || {
        let table = elf.dynamic_table(elf::DT_GNU_HASH);
        let (buckets, first_hashed, buckets_at) =
            (word(table, 0)?, word(table, 1)?, 4 + 2 * word(table, 2)?);
        let first = word(
            table,
            buckets_at + (elf::gnu_hash(name) as usize).checked_rem(buckets)?,
        )?;
        let goes_on = |index: usize| {
            Some(
                word(
                    table,
                    buckets_at + buckets + index.checked_sub(first_hashed)?,
                )? & 1
                    == 0,
            )
        };
        Some(
            std::iter::successors(Some(first), |&index| goes_on(index)?.then_some(index + 1))
                .take(MAX_CHAIN)
                .collect(),
        )
    };
    let by_hash = || {
        let table = elf.dynamic_table(elf::DT_HASH);
        let buckets = word(table, 0)?;
        let first = word(table, 2 + (elf::hash(name) as usize).checked_rem(buckets)?);
        let chain = std::iter::successors(first, |&index| word(table, 2 + buckets + index));
        Some(
            chain
                .take_while(|&index| index != 0)
                .take(MAX_CHAIN)
                .collect(),
        )
    };
    by_gnu_hash().or_else(by_hash).unwrap_or_default()
}
