//! The kernel's function names, from `/proc/kallsyms`.

use super::Resolved;
use rustc_hash::FxHashMap;
use std::cell::OnceCell;
use std::sync::Arc;

/// The table gives no sizes. An address that is further than this from any symbol is in generated
/// code.
const LARGEST_FUNCTION: u64 = 128 << 10;

#[derive(Default)]
pub struct KernelSymbols {
    table: OnceCell<Vec<(u64, Box<str>)>>,
    resolved: FxHashMap<Option<String>, Arc<Resolved>>,
}

impl KernelSymbols {
    /// The function with this name, or without one the function at the address.
    pub fn resolve(&mut self, name: Option<&str>, address: u64) -> Arc<Resolved> {
        let name = name.or_else(|| self.at(address)).map(str::to_owned);
        Arc::clone(
            self.resolved
                .entry(name)
                .or_insert_with_key(|name| Arc::new(Resolved::named(name.clone()))),
        )
    }

    /// `None` also where the table hides its addresses from us.
    fn at(&self, address: u64) -> Option<&str> {
        let symbols = self.table.get_or_init(|| {
            let parse = |line: &str| {
                let mut fields = line.split_ascii_whitespace();
                let (start, kind, name) = (
                    u64::from_str_radix(fields.next()?, 16).ok()?,
                    fields.next()?,
                    fields.next()?,
                );
                (start != 0 && "tTwW".contains(kind) && !name.starts_with("__pfx_"))
                    .then(|| (start, super::name::without_clone_suffix(name).into()))
            };
            let mut symbols: Vec<_> = std::fs::read_to_string("/proc/kallsyms")
                .unwrap_or_default()
                .lines()
                .filter_map(parse)
                .collect();
            symbols.sort_by_key(|(start, _)| *start);
            symbols
        });
        let (start, name) = &symbols[symbols
            .partition_point(|(start, _)| *start <= address)
            .checked_sub(1)?];
        (address - start < LARGEST_FUNCTION).then_some(name)
    }
}
