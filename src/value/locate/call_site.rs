//! What a function was given when it was entered, from what its caller says that it passed.
//!
//! Tail calls leave no frame, so the function that the caller called may be another, or this one
//! with other arguments. The caller's word counts only where there is provably one way from its
//! call to here.

use super::Locator;
use super::context::Context;
use super::operations::Borrowed;
use super::tail_calls::{Ends, named_callee};
use crate::arch::code::{self, Callee};
use crate::elf::Svma;
use crate::symbol::Die;
use crate::value::error::Missing;
use gimli::{DwAt, Register, constants as dw};

// DWARF 5 gave new numbers to gcc's attributes, so each has two names.
const CALL_VALUE: [DwAt; 2] = [dw::DW_AT_call_value, dw::DW_AT_GNU_call_site_value];
const CALL_TARGET: [DwAt; 2] = [dw::DW_AT_call_target, dw::DW_AT_GNU_call_site_target];

impl Locator<'_, '_> {
    /// The value that a register had at the function's entry.
    pub(super) fn passed_in(
        &mut self,
        register: Register,
        context: Context,
    ) -> Result<u64, Missing> {
        self.passed(context, |parameter| {
            register_of(parameter) == Some(register)
        })
    }

    /// The value of a parameter that the compiler has taken out of the function.
    pub(super) fn passed_for(&mut self, removed: &Die, context: Context) -> Result<u64, Missing> {
        self.passed(context, |parameter| {
            let meant = parameter
                .follow(dw::DW_AT_call_parameter)
                .or_else(|| parameter.follow(dw::DW_AT_abstract_origin));
            meant.is_some_and(|meant| meant.key() == removed.key())
        })
    }

    /// The value of the call site's first parameter that `is_wanted`.
    fn passed(
        &mut self,
        context: Context,
        is_wanted: impl Fn(&Die) -> bool,
    ) -> Result<u64, Missing> {
        let (site, caller) = self.call_site(context).ok_or(Missing::OptimizedOut)?;
        let parameter = site.children().into_iter().find(is_wanted);
        self.compute_either(&parameter.ok_or(Missing::OptimizedOut)?, CALL_VALUE, caller)
    }

    fn compute_either(
        &mut self,
        die: &Die,
        names: [DwAt; 2],
        context: Context,
    ) -> Result<u64, Missing> {
        let name = names.into_iter().find(|&name| die.has(name));
        self.compute(die, name.ok_or(Missing::OptimizedOut)?, context)
    }

    /// The call that entered the context's function, and the context that it was made in.
    fn call_site<'c>(&mut self, context: Context<'c>) -> Option<(Die, Context<'c>)> {
        let caller = context.caller()?;
        let caller_frame = &caller.frames[0];
        if !caller_frame.is_return_address || caller_frame.guessed {
            return None;
        }

        let function = self.reader.function(context)?;
        let return_address = caller.placed.svma(caller_frame.address);
        let site = self
            .reader
            .function(caller)?
            .die
            .call_returning_to(return_address)?;

        let called = self.call_target(&site, return_address, caller)?;
        let ends = Ends {
            from: context.placed.svma(called).0,
            to: function.die.entry_address()?,
        };
        let tail_calls = &mut self.reader.cache.tail_calls;
        let chain = tail_calls.only_chain(self.reader.symbols, &context.placed.module, ends)?;

        match chain.get(context.tail_calls_back) {
            Some(tail_call) => Some((tail_call.clone(), context.before_tail_call())),
            None => Some((site, caller)),
        }
    }

    /// The address in the process to which the call before `return_address` went.
    fn call_target(&mut self, site: &Die, return_address: Svma, caller: Context) -> Option<u64> {
        let module = &caller.placed.module;
        let before = module.elf.bytes_before(return_address, code::LONGEST_CALL);

        match code::call_before(before, return_address.0)? {
            Callee::Direct(target) => {
                // A function that is nothing but a jump through the GOT looks like a stub, and may
                // change arguments. Unlike a stub, it has debug information.
                let symbols = &mut self.reader.symbols;
                if let Some(slot) = code::stub_slot(module.elf.bytes_at(Svma(target)), target)
                    && symbols.function_entry(module, Svma(target)).is_none()
                {
                    return self.read_got_slot(Svma(slot), caller);
                }
                Some(caller.placed.address(Svma(target)))
            }
            Callee::Slot(slot) if named_callee(site).is_some() => {
                self.read_got_slot(Svma(slot), caller)
            }
            _ => self.compute_either(site, CALL_TARGET, caller).ok(),
        }
    }

    /// A slot that is bound does not change again, so reading it does not count as reading late.
    fn read_got_slot(&mut self, slot: Svma, context: Context) -> Option<u64> {
        let memory = &mut self.reader.memory;
        let went_beyond = memory.went_beyond_snapshot;
        let target = memory.word(context.placed.address(slot)).ok();
        memory.went_beyond_snapshot = went_beyond;
        target
    }
}

/// The register in which a call site passes a parameter.
fn register_of(parameter: &Die) -> Option<Register> {
    let location = parameter.expression(dw::DW_AT_location, None)?;
    Some(
        Borrowed::new(&location, parameter)
            .only_register()?
            .register,
    )
}
