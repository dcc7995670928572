//! What a function was given when it was entered, from what its caller says that it passed.
//!
//! Tail calls leave no frame, so the function that the caller called may be another, or this one
//! with other arguments. The caller's word counts only where there is provably one way from its
//! call to here.

use super::Missing;
use super::location::{Context, Locator, borrowed, only_register};
use crate::arch::code::{self, Callee};
use crate::elf::Svma;
use crate::module::Module;
use crate::module::ModuleId;
use crate::symbol::{Die, Symbolizer};
use gimli::{Register, constants as dw};
use rustc_hash::FxHashMap;
use std::rc::Rc;
use std::sync::Arc;

/// How many tail calls are followed from one function.
const MAX_TAIL_CALLS: usize = 256;

/// The sites of the tail calls that lead from one function's entry to another's, the last first.
type Way = Rc<[Die]>;

#[derive(Default)]
pub struct TailCalls(FxHashMap<(ModuleId, u64, u64), Option<Way>>);

struct TailCall {
    from: u64,
    site: Die,
    to: u64,
}

impl TailCalls {
    fn only_way(
        &mut self,
        symbols: &mut Symbolizer,
        module: &Arc<Module>,
        from: u64,
        to: u64,
    ) -> Option<Way> {
        let find = || {
            let (calls, mut way, mut at) = (reachable(symbols, module, from)?, Vec::new(), to);
            loop {
                match calls
                    .iter()
                    .filter(|call| call.to == at)
                    .collect::<Vec<_>>()[..]
                {
                    [] if at == from => return Some(way.into()),
                    [only] if at != from && way.len() < calls.len() => {
                        way.push(only.site.clone());
                        at = only.from;
                    }
                    _ => return None,
                }
            }
        };
        self.0
            .entry((module.id, from, to))
            .or_insert_with(find)
            .clone()
    }
}

/// Every tail call that can follow the entry of a function. `None` if one goes we know not where.
fn reachable(symbols: &mut Symbolizer, module: &Arc<Module>, entry: u64) -> Option<Vec<TailCall>> {
    let (mut calls, mut work) = (Vec::<TailCall>::new(), vec![entry]);
    while let Some(from) = work.pop() {
        let function = symbols
            .function_entry(module, Svma(from))
            .filter(|function| entry_of(function) == Some(from))?;
        let sites = function
            .call_sites()
            .filter_map(|(_, site)| function.at(site));
        for site in sites.filter(|site| {
            site.flag(dw::DW_AT_call_tail_call) || site.flag(dw::DW_AT_GNU_tail_call)
        }) {
            let callee = named_callee(&site).filter(|_| calls.len() < MAX_TAIL_CALLS)?;
            let to = entry_of(&callee).or_else(|| {
                // Static functions of several files can have one name.
                let name = callee.linkage_name()?;
                let mut starts = symbols
                    .function_symbols(module)
                    .named(&name)
                    .map(|symbol| symbol.start);
                starts
                    .next()
                    .filter(|&first| starts.all(|other| other == first))
            })?;
            if to != entry && calls.iter().all(|call| call.to != to) {
                work.push(to);
            }
            calls.push(TailCall { from, site, to });
        }
    }
    Some(calls)
}

fn named_callee(site: &Die) -> Option<Die> {
    site.follow(dw::DW_AT_call_origin)
        .or_else(|| site.follow(dw::DW_AT_abstract_origin))
}

fn entry_of(function: &Die) -> Option<u64> {
    Some(function.ranges()?.first()?.start)
}

impl Locator<'_, '_> {
    /// The value that a register had at the function's entry.
    pub fn passed_in(&mut self, register: Register, context: Context) -> Result<u64, Missing> {
        self.passed(context, |parameter| {
            let location = parameter.expression(dw::DW_AT_location, None);
            location
                .and_then(|location| only_register(parameter, borrowed(&location)))
                .is_some_and(|(used, _)| used == register)
        })
    }

    /// The value of a parameter that the compiler has taken out of the function.
    pub fn passed_for(&mut self, removed: &Die, context: Context) -> Result<u64, Missing> {
        self.passed(context, |parameter| {
            let meant = parameter
                .follow(dw::DW_AT_call_parameter)
                .or_else(|| parameter.follow(dw::DW_AT_abstract_origin));
            meant.is_some_and(|meant| meant.key() == removed.key())
        })
    }

    fn passed(&mut self, context: Context, is_it: impl Fn(&Die) -> bool) -> Result<u64, Missing> {
        let (site, caller) = self.call_site(context).ok_or(Missing::OptimizedOut)?;
        let parameter = site
            .children()
            .into_iter()
            .find(is_it)
            .ok_or(Missing::OptimizedOut)?;
        self.first_computed(
            &parameter,
            &[dw::DW_AT_call_value, dw::DW_AT_GNU_call_site_value],
            caller,
        )
    }

    /// DWARF 5 gave new numbers to gcc's attributes.
    fn first_computed(
        &mut self,
        die: &Die,
        names: &[gimli::DwAt],
        context: Context,
    ) -> Result<u64, Missing> {
        let &name = names
            .iter()
            .find(|&&name| die.attribute(name).is_some())
            .ok_or(Missing::OptimizedOut)?;
        self.computed(die, name, context)
    }

    /// The call that entered the context's function, and the context that it was made in.
    fn call_site<'c>(&mut self, context: Context<'c>) -> Option<(Die, Context<'c>)> {
        let caller = context
            .caller()
            .filter(|caller| caller.frames[0].is_return_address && !caller.frames[0].guessed)?;
        let (function, calling) = (
            self.inspector.function(context)?,
            self.inspector.function(caller)?,
        );
        let returns_to = caller.placed.svma(caller.frames[0].address);
        let (_, site) = calling
            .die
            .call_sites()
            .find(|&(address, _)| address == Some(returns_to.0))?;
        let site = calling.die.at(site)?;
        let (Svma(called), entry) = (
            context.placed.svma(self.called(&site, returns_to, caller)?),
            entry_of(&function.die)?,
        );
        let way = self.inspector.known.tail_calls.only_way(
            self.inspector.symbols,
            &context.placed.module,
            called,
            entry,
        )?;
        Some(
            way.get(context.tail_calls_back)
                .map_or((site, caller), |site| {
                    (site.clone(), context.before_tail_call())
                }),
        )
    }

    /// Where the call before `returns_to` went.
    fn called(&mut self, site: &Die, returns_to: Svma, caller: Context) -> Option<u64> {
        let elf = &caller.placed.module.elf;
        let slot = match code::call_before(
            elf.bytes_before(returns_to, code::LONGEST_CALL),
            returns_to.0,
        )? {
            Callee::Direct(target) => match code::stub_slot(elf.bytes_at(Svma(target)), target) {
                // A function that is nothing but a jump through the GOT looks like a stub, and may
                // change arguments.
                Some(slot)
                    if self
                        .inspector
                        .symbols
                        .function_entry(&caller.placed.module, Svma(target))
                        .is_none() =>
                {
                    slot
                }
                _ => return Some(caller.placed.address(Svma(target))),
            },
            Callee::Slot(slot) if named_callee(site).is_some() => slot,
            _ => {
                return self
                    .first_computed(
                        site,
                        &[dw::DW_AT_call_target, dw::DW_AT_GNU_call_site_target],
                        caller,
                    )
                    .ok();
            }
        };
        // A slot that is bound does not change again, so it does not matter when it is read.
        let memory = &mut self.inspector.memory;
        let went_beyond = memory.went_beyond_snapshot;
        let target = memory.word(caller.placed.address(Svma(slot))).ok();
        memory.went_beyond_snapshot = went_beyond;
        target
    }
}
