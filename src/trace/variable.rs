//! The bytes that `--watch` means, and the debug registers that cover them.

use crate::elf::Svma;
use crate::module::symtab::SymbolTable;
use crate::module::{AddressSpace, Catalog};
use crate::perf::traps::{Trap, TrapKind};
use crate::symbol::Symbolizer;
use crate::symbol::name::demangle;
use crate::value::expression::Expression;
use crate::value::{ValueCache, ValueReader};
use std::ops::Range;
use std::sync::Arc;

const REGISTERS: usize = 4;
const WIDEST: u64 = 8;

/// `text` is an expression of `--print`, a symbol, or `0xADDRESS[:SIZE]`.
pub fn locate(
    text: &str,
    space: &mut AddressSpace,
    catalog: &Arc<Catalog>,
) -> Result<Range<u64>, String> {
    let text = text.trim();
    let (start, size) = match text.strip_prefix("0x") {
        Some(digits) => parse_address(digits).ok_or("expected 0xADDRESS or 0xADDRESS:SIZE")?,
        None => by_debug_information(text, space, catalog)
            .or_else(|why| by_symbol(text, space).ok_or(why))?,
    };

    if size == 0 || space.mapping(start).is_none() {
        return Err(format!(
            "the process has no memory at {start:#x}, or it has no size"
        ));
    }
    Ok(start..start.saturating_add(size))
}

fn parse_address(digits: &str) -> Option<(u64, u64)> {
    let (address, size) = digits.split_once(':').unwrap_or((digits, "1"));
    Some((u64::from_str_radix(address, 16).ok()?, size.parse().ok()?))
}

fn by_debug_information(
    text: &str,
    space: &AddressSpace,
    catalog: &Arc<Catalog>,
) -> Result<(u64, u64), String> {
    let expression: Expression = text.parse()?;
    let (mut cache, mut symbols) = (ValueCache::default(), Symbolizer::for_values());
    let mut reader = ValueReader::new(space.process(), catalog, &mut cache, &mut symbols);
    reader
        .address_and_size(&expression)
        .map_err(|why| why.to_string())
}

/// The program's variable of this whole name, or else a library's, if there is only one.
fn by_symbol(name: &str, space: &mut AddressSpace) -> Option<(u64, u64)> {
    let plain = name.rsplit("::").next()?.as_bytes();
    for placed in space.program().into_iter().chain(space.modules()) {
        let module = &placed.module;
        let table = SymbolTable::variables(&module.elf, module.debug_file().map(|it| &it.elf));
        let named = table
            .mentioning(plain)
            .filter(|it| demangle(it.name()) == name);
        let mut places = Vec::from_iter(named.map(|it| it.range()));
        places.dedup();
        match &places[..] {
            [] => {}
            [only] => return Some((placed.address(Svma(only.start)), only.end - only.start)),
            _ => return None,
        }
    }
    None
}

/// Traps that cover these bytes and no others.
pub fn traps_for(bytes: Range<u64>) -> Result<Vec<Trap>, String> {
    let mut traps = Vec::new();
    let mut address = bytes.start;
    while address < bytes.end {
        if traps.len() == REGISTERS {
            return Err(format!(
                "it has {} bytes, and the debug registers cover {} aligned ones; name a member",
                bytes.end - bytes.start,
                REGISTERS as u64 * WIDEST
            ));
        }
        let alignment = (address | WIDEST).trailing_zeros();
        let length = 1 << alignment.min((bytes.end - address).ilog2());
        let kind = TrapKind::Write(length);
        traps.push(Trap { address, kind });
        address += u64::from(length);
    }
    Ok(traps)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn odd_bytes_are_covered_without_their_neighbours() {
        let traps = traps_for(0x1003..0x1012).unwrap();
        let lengths = traps.iter().map(|it| it.kind);
        assert!(lengths.eq([1, 4, 8, 2].map(TrapKind::Write)));
        assert!(traps_for(0x1000..0x1021).unwrap_err().contains("33 bytes"));
    }
}
