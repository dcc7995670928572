//! The instructions at which the calls of a function are seen to begin and to end.

use super::lookup::Function;
use crate::arch::exits::{self, Body, CallSite, TailCalls};
use crate::elf::{Svma, clipped};
use crate::module::Module;
use crate::unwind::cfi::Cfi;
use rustc_hash::FxHashSet;
use std::ops::Range;
use std::sync::Arc;

/// A larger function is only counted.
const MAX_SIZE: u64 = 4 << 20;
const MAX_RETURNS: usize = 1024;
pub const MAX_LANDINGS: usize = 32;

/// All addresses are those in the process.
pub struct Sites {
    pub entries: Vec<u64>,
    /// A uprobe on them is of the cheap kind.
    pub has_light_entries: bool,
    /// `None` if the function's code cannot be followed.
    pub returns: Option<Vec<u64>>,
    pub tail_calls: TailCalls,
    /// Some of the places that calls return to. A call that leaves by a tail call is seen to end only there.
    pub landings: Vec<u64>,
    /// A jump within the function leads to an entry, so not every pass is a call.
    pub loops_to_entry: bool,
    /// See [`Body::can_end_unseen`].
    pub can_end_unseen: bool,
}

impl Sites {
    pub fn of(function: &Function) -> Sites {
        let Function {
            placed, entries, ..
        } = function;
        let module = &placed.module;
        let point_of = |range: &Range<u64>| {
            let code = code_of(module, range);
            let after_check =
                exits::after_go_prologue(code, range.start).filter(|_| function.is_go);
            let start = after_check.unwrap_or(range.start);
            start..=exits::entry_point(code_of(module, &(start..range.end)), start)
        };
        let points = Vec::from_iter(entries.iter().map(point_of));

        let parts = entries.iter().chain(&function.parts);
        let size = parts
            .clone()
            .fold(0, |sum, it| (it.end - it.start).saturating_add(sum));
        let code = parts.map(|range| (range.start, code_of(module, range)));
        let body = (size <= MAX_SIZE).then(|| Body::read(code)).flatten();

        let starts = Vec::from_iter(entries.iter().map(|it| it.start));
        let mut tail_calls = body.as_ref().map_or(TailCalls::Certain, Body::tail_calls);
        let returns = body.as_ref().map(|body| {
            let all = body.all_returns();
            let sure = if function.is_go {
                all.clone()
            } else {
                body.sure_returns(&starts)
            };
            if sure.len() < all.len() {
                tail_calls = tail_calls.max(TailCalls::Possible);
            }
            sure
        });

        let loops_to_entry =
            (body.iter()).any(|body| points.iter().any(|it| body.jumps_to(it.clone())));
        let cheapest = |point: u64| {
            let body = body.as_ref().filter(|_| !loops_to_entry);
            body.and_then(|it| it.cheaper_point(point)).unwrap_or(point)
        };
        let points = Vec::from_iter(points.iter().map(|it| cheapest(*it.end())));
        let is_light = |&point: &u64| exits::is_emulated(module.elf.bytes_at(Svma(point)));

        let in_process = |addresses: Vec<u64>| {
            Vec::from_iter(addresses.into_iter().map(|it| placed.address(Svma(it))))
        };
        Sites {
            loops_to_entry,
            can_end_unseen: tail_calls != TailCalls::None
                || body.as_ref().is_none_or(Body::can_end_unseen),
            has_light_entries: points.iter().all(is_light),
            entries: in_process(points),
            returns: returns.filter(|it| it.len() <= MAX_RETURNS).map(in_process),
            landings: in_process(direct_landings(module, entries)),
            tail_calls,
        }
    }
}

pub fn code_of<'a>(module: &'a Module, range: &Range<u64>) -> &'a [u8] {
    let length = range.end.saturating_sub(range.start);
    clipped(module.elf.bytes_at(Svma(range.start)), 0, length)
}

/// The code of the function that has this address.
pub fn function_around(module: &Arc<Module>, address: u64) -> Option<Range<u64>> {
    let address = Svma(address);
    let by_go = module.go().and_then(|it| it.function(address));
    let by_symbol = || module.symbols().at(address).find(|it| it.sized);
    (by_go.map(|it| it.range))
        .or_else(|| by_symbol().map(|it| it.range()))
        .or_else(|| Cfi::new(module).function(address))
        .filter(|it| it.end - it.start <= MAX_SIZE)
}

/// The call that returns to this address, if that is the start of an instruction.
pub fn call_before(module: &Arc<Module>, address: u64) -> Option<CallSite> {
    let caller = function_around(module, address.wrapping_sub(1));
    let body = caller.and_then(|it| Body::read([(it.start, code_of(module, &it))]));
    body?.call_before(address)
}

/// Where the module's own direct calls return to. If there are many, those in use are left to be found.
fn direct_landings(module: &Arc<Module>, entries: &[Range<u64>]) -> Vec<u64> {
    let starts = FxHashSet::from_iter(entries.iter().map(|it| it.start));
    let calls = module
        .elf
        .code()
        .flat_map(|it| exits::possible_calls(code_of(module, &it), it.start));
    let own = calls.filter(|(callee, _)| starts.contains(callee));

    let mut landings = Vec::from_iter(own.map(|(_, end)| end).take(MAX_LANDINGS));
    let are_few = landings.len() <= MAX_LANDINGS / 2;
    landings.retain(|&address| are_few && call_before(module, address).is_some());
    landings
}
