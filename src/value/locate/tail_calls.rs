//! The chain of tail calls by which one function's entry leads to another's.

use crate::elf::Svma;
use crate::module::{Module, ModuleCache};
use crate::symbol::{Die, Symbolizer};
use gimli::constants as dw;
use rustc_hash::FxHashMap;
use std::rc::Rc;
use std::sync::Arc;

/// How many tail calls are followed from one function.
const MAX_TAIL_CALLS: usize = 256;

/// The sites of successive tail calls, the last first.
type Chain = Rc<[Die]>;

/// The entry addresses of two functions.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Ends {
    pub from: u64,
    pub to: u64,
}

struct TailCall {
    ends: Ends,
    site: Die,
}

#[derive(Default)]
pub struct TailCalls(ModuleCache<FxHashMap<Ends, Option<Chain>>>);

impl TailCalls {
    /// `None` unless there is provably exactly one chain. It is empty if both ends are the same.
    pub fn only_chain(
        &mut self,
        symbols: &mut Symbolizer,
        module: &Arc<Module>,
        ends: Ends,
    ) -> Option<Chain> {
        let find = || trace_back(&reachable(symbols, module, ends.from)?, ends);
        let chains = self.0.get_or_insert_with(module, FxHashMap::default);
        chains.entry(ends).or_insert_with(find).clone()
    }
}

/// Goes backwards from the chain's end. Each function on the way must have one call that leads to
/// it, and the first none: otherwise it may have been entered again with other arguments.
fn trace_back(calls: &[TailCall], ends: Ends) -> Option<Chain> {
    let mut chain = Vec::new();
    let mut function = ends.to;
    loop {
        let mut arriving = calls.iter().filter(|call| call.ends.to == function);
        match (arriving.next(), arriving.next()) {
            (None, _) if function == ends.from => return Some(chain.into()),
            (Some(only), None) if function != ends.from && chain.len() < calls.len() => {
                chain.push(only.site.clone());
                function = only.ends.from;
            }
            _ => return None,
        }
    }
}

/// Every tail call that can follow the entry of a function. `None` if the target of one is unknown.
fn reachable(symbols: &mut Symbolizer, module: &Arc<Module>, entry: u64) -> Option<Vec<TailCall>> {
    let mut calls: Vec<TailCall> = Vec::new();
    let mut unvisited = vec![entry];

    while let Some(from) = unvisited.pop() {
        let function = symbols.function_entry(module, Svma(from))?;
        if function.entry_address() != Some(from) {
            return None;
        }

        for site in function.call_sites().filter(is_tail_call) {
            let callee = named_callee(&site)?;
            if calls.len() >= MAX_TAIL_CALLS {
                return None;
            }
            let to = callee
                .entry_address()
                .or_else(|| address_by_symbol(symbols, module, &callee))?;

            if to != entry && calls.iter().all(|call| call.ends.to != to) {
                unvisited.push(to);
            }
            let ends = Ends { from, to };
            calls.push(TailCall { ends, site });
        }
    }
    Some(calls)
}

fn is_tail_call(site: &Die) -> bool {
    site.flag(dw::DW_AT_call_tail_call) || site.flag(dw::DW_AT_GNU_tail_call)
}

/// The function that a call site names. An indirect call names none.
pub fn named_callee(site: &Die) -> Option<Die> {
    site.follow(dw::DW_AT_call_origin)
        .or_else(|| site.follow(dw::DW_AT_abstract_origin))
}

/// Where a function is that the calling unit only declares. `None` also if the name is ambiguous,
/// as it can be for static functions of several files.
fn address_by_symbol(symbols: &mut Symbolizer, module: &Arc<Module>, callee: &Die) -> Option<u64> {
    let name = callee.linkage_name()?;
    let mut namesakes = symbols.function_symbols(module).named(&name);

    let start = namesakes.next()?.start;
    namesakes.all(|other| other.start == start).then_some(start)
}
