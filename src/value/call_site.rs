//! What a function was given when it was entered, from what its caller says that it passed.
//!
//! The caller's word counts only if it called this very function, and no tail call can have entered the function
//! again since with other arguments.

use super::Missing;
use super::location::{Context, Locator, only_register};
use crate::arch::code::{self, Callee};
use crate::module::{Module, Svma};
use crate::symbol::Die;
use gimli::{Register, constants as dw};

/// How many functions a chain of tail calls is followed through.
const MAX_TAIL_CALLEES: usize = 64;

impl Locator<'_, '_> {
    /// The value that a register had at the function's entry.
    pub fn passed_in(&mut self, register: Register, context: Context) -> Result<u64, Missing> {
        self.passed(context, |parameter| {
            let location = parameter.expression(dw::DW_AT_location, None);
            location.and_then(|location| only_register(parameter, location)).is_some_and(|(used, _)| used == register)
        })
    }

    /// The value of a parameter that the compiler has taken out of the function.
    pub fn passed_for(&mut self, removed: &Die, context: Context) -> Result<u64, Missing> {
        self.passed(context, |parameter| {
            let meant =
                parameter.follow(dw::DW_AT_call_parameter).or_else(|| parameter.follow(dw::DW_AT_abstract_origin));
            meant.is_some_and(|meant| meant.key() == removed.key())
        })
    }

    fn passed(&mut self, context: Context, is_it: impl Fn(&Die) -> bool) -> Result<u64, Missing> {
        let (site, caller) = self.call_site(context).ok_or(Missing::OptimizedOut)?;
        let parameter = site.children().into_iter().find(is_it).ok_or(Missing::OptimizedOut)?;
        self.first_computed(&parameter, &[dw::DW_AT_call_value, dw::DW_AT_GNU_call_site_value], caller)
    }

    /// DWARF 5 gave new numbers to gcc's attributes.
    fn first_computed(&mut self, die: &Die, names: &[gimli::DwAt], context: Context) -> Result<u64, Missing> {
        let &name = names.iter().find(|&&name| die.attribute(name).is_some()).ok_or(Missing::OptimizedOut)?;
        self.computed(die, name, context)
    }

    fn call_site<'c>(&mut self, context: Context<'c>) -> Option<(Die, Context<'c>)> {
        let caller =
            context.caller().filter(|caller| caller.frames[0].is_return_address && !caller.frames[0].guessed)?;
        let (function, calling) = (self.inspector.function(context)?, self.inspector.function(caller)?);
        let returns_to = caller.placed.svma(caller.frames[0].address);
        let (_, site) = calling.die.call_sites().find(|&(address, _)| address == Some(returns_to.0))?;
        let site = calling.die.at(site)?;
        let entry = context.placed.address(Svma(entry_of(&function.die)?));
        let is_ours = self.called(&site, returns_to, caller) == Some(entry);
        (is_ours && self.is_entered_once(&function.die, context.placed.module)).then_some((site, caller))
    }

    /// Where the call before `returns_to` went.
    fn called(&mut self, site: &Die, returns_to: Svma, caller: Context) -> Option<u64> {
        let elf = &caller.placed.module.elf;
        let slot = match code::call_before(elf.bytes_before(returns_to, code::LONGEST_CALL), returns_to.0)? {
            Callee::Direct(target) => match code::stub_slot(elf.bytes_at(Svma(target)), target) {
                // A function that is nothing but a jump through the GOT looks like a stub, and may change arguments.
                Some(slot) if self.inspector.symbols.function_entry(caller.placed.module, Svma(target)).is_none() => {
                    slot
                }
                _ => return Some(caller.placed.address(Svma(target))),
            },
            Callee::Slot(slot)
                if site.attribute(dw::DW_AT_call_origin).or(site.attribute(dw::DW_AT_abstract_origin)).is_some() =>
            {
                slot
            }
            _ => {
                return self
                    .first_computed(site, &[dw::DW_AT_call_target, dw::DW_AT_GNU_call_site_target], caller)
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

    fn is_entered_once(&mut self, function: &Die, module: &'static Module) -> bool {
        if let Some(&known) = self.inspector.known.functions.is_entered_once.get(&function.key()) {
            return known;
        }
        let is_proven = self.tail_callees(function, module).is_some_and(|all| !all.contains(&entry_of(function)));
        self.inspector.known.functions.is_entered_once.insert(function.key(), is_proven);
        is_proven
    }

    /// The entries of all functions that tail calls can lead to from this one. `None` if they cannot all be told.
    fn tail_callees(&mut self, function: &Die, module: &'static Module) -> Option<Vec<Option<u64>>> {
        let (mut entries, mut work) = (Vec::new(), vec![function.clone()]);
        while let Some(function) = work.pop() {
            let sites = function.call_sites().filter_map(|(_, site)| function.at(site));
            for site in sites.filter(|site| site.flag(dw::DW_AT_call_tail_call) || site.flag(dw::DW_AT_GNU_tail_call)) {
                let callee = site.follow(dw::DW_AT_call_origin).or_else(|| site.follow(dw::DW_AT_abstract_origin))?;
                let symbols = &mut *self.inspector.symbols;
                let by_name = || Some(symbols.function_symbols(module).named(callee.linkage_name()?).next()?.start);
                let entry = entry_of(&callee).or_else(by_name)?;
                if !entries.contains(&Some(entry)) {
                    entries.push(Some(entry));
                    work.push(
                        symbols.function_entry(module, Svma(entry)).filter(|_| entries.len() <= MAX_TAIL_CALLEES)?,
                    );
                }
            }
        }
        Some(entries)
    }
}

fn entry_of(function: &Die) -> Option<u64> {
    Some(function.ranges()?.first()?.start)
}
