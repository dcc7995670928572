//! Which functions of a program call which, as far as its allocator is concerned.

use crate::arch::detour::Code;
use crate::elf::{Svma, clipped};
use crate::module::Placed;
use crate::module::symtab::{Binding, Symbol};
use rustc_hash::{FxHashMap, FxHashSet};

/// The search for all that a function leads to ends at so many.
const MAX_REACHED: usize = 5000;

/// A function is known by its address in the process. Only direct calls and jumps count, and none that
/// leaves the program.
pub struct CallGraph<'a> {
    placed: &'a Placed,
    callees: FxHashMap<u64, Vec<u64>>,
}

pub fn code_of<'a>(placed: &'a Placed, symbol: &Symbol) -> Code<'a> {
    let start = Svma(symbol.start);
    Code {
        bytes: clipped(
            placed.module.elf.bytes_at(start),
            0,
            symbol.end - symbol.start,
        ),
        address: placed.address(start),
    }
}

/// The function that has the code at an address.
pub fn function_at(placed: &Placed, address: u64) -> Option<Symbol<'_>> {
    let mut symbols = placed.module.symbols().at(placed.svma(address));
    symbols.find(|symbol| symbol.binding != Binding::Stub)
}

impl<'a> CallGraph<'a> {
    pub fn new(placed: &'a Placed) -> CallGraph<'a> {
        let callees = FxHashMap::default();
        CallGraph { placed, callees }
    }

    pub fn callees(&mut self, function: u64) -> &[u64] {
        let placed = self.placed;
        self.callees.entry(function).or_insert_with(|| {
            let code = function_at(placed, function).map(|symbol| code_of(placed, &symbol));
            let targets = code.into_iter().flat_map(Code::branch_targets);

            // Every function may call the stack protector.
            let callees = targets.filter_map(|target| function_at(placed, target));
            let callees = callees.filter(|it| !it.name().starts_with(b"__stack_chk_fail"));
            let mut starts: Vec<u64> = callees.map(|it| placed.address(Svma(it.start))).collect();
            starts.sort_unstable();
            starts.dedup();
            starts.retain(|&start| start != function);
            starts
        })
    }

    /// The functions that one leads to in up to `depth` calls. The search does not go on from those
    /// that it `ends_at`.
    pub fn reached(
        &mut self,
        function: u64,
        depth: usize,
        ends_at: impl Fn(u64) -> bool,
    ) -> FxHashSet<u64> {
        let mut reached = FxHashSet::default();
        let mut latest = vec![function];
        for _ in 0..depth {
            let mut next = Vec::new();
            for caller in latest {
                next.extend(
                    self.callees(caller)
                        .iter()
                        .filter(|&&it| reached.insert(it)),
                );
            }
            next.retain(|&it| !ends_at(it));
            if next.is_empty() || reached.len() >= MAX_REACHED {
                break;
            }
            latest = next;
        }
        reached
    }
}
