//! The kernel's function names, from `/proc/kallsyms`.

use super::call::Resolved;
use super::name::without_clone_suffix;
use rustc_hash::FxHashMap;
use std::cell::OnceCell;
use std::fs;
use std::sync::Arc;

/// The table gives no sizes. An address that is further than this from any symbol is in generated
/// code.
const LARGEST_FUNCTION: u64 = 128 << 10;
/// The letters with which the table marks code: local or global, and strong or weak.
const CODE_KINDS: &str = "tTwW";
/// The symbol of the padding before a function starts with this.
const PADDING_PREFIX: &str = "__pfx_";

#[derive(Default)]
pub struct KernelSymbols {
    /// Sorted by address.
    table: OnceCell<Vec<KernelFunction>>,
    resolved: FxHashMap<Option<String>, Arc<Resolved>>,
}

struct KernelFunction {
    start: u64,
    name: Box<str>,
}

impl KernelSymbols {
    /// The function with this name or, if none is given, the function at the address.
    pub fn resolve(&mut self, name: Option<&str>, address: u64) -> Arc<Resolved> {
        let name = name.or_else(|| self.at(address)).map(str::to_owned);
        let resolved = self
            .resolved
            .entry(name)
            .or_insert_with_key(|name| Arc::new(Resolved::named(name.clone())));
        Arc::clone(resolved)
    }

    fn at(&self, address: u64) -> Option<&str> {
        let table = self.table.get_or_init(read_table);
        let after = table.partition_point(|function| function.start <= address);
        let function = table[..after].last()?;
        (address - function.start < LARGEST_FUNCTION).then_some(&function.name)
    }
}

/// The table is empty if the kernel hides its addresses from us, which it does by showing zeros.
fn read_table() -> Vec<KernelFunction> {
    let text = fs::read_to_string("/proc/kallsyms")
        .inspect_err(|error| log::debug!("cannot read /proc/kallsyms: {error}"))
        .unwrap_or_default();

    let mut table: Vec<_> = text.lines().filter_map(parse_line).collect();
    table.sort_by_key(|function| function.start);
    log::debug!("/proc/kallsyms shows us {} functions", table.len());
    table
}

fn parse_line(line: &str) -> Option<KernelFunction> {
    let mut fields = line.split_ascii_whitespace();
    let start = u64::from_str_radix(fields.next()?, 16).ok()?;
    let kind = fields.next()?;
    let name = fields.next()?;

    if start == 0 || !CODE_KINDS.contains(kind) || name.starts_with(PADDING_PREFIX) {
        return None;
    }
    Some(KernelFunction {
        start,
        name: without_clone_suffix(name).into(),
    })
}
