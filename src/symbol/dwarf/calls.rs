//! The functions at an address, with their names and positions, as DWARF describes them.

use super::debug_info::SharedDebugInfo;
use super::die::Die;
use super::unit::DieRef;
use crate::elf::Svma;
use crate::symbol::call::{Call, SourcePosition};
use crate::symbol::name;
use crate::text;
use gimli::constants as dw;
use std::rc::Rc;

const MAX_INLINE_DEPTH: usize = 256;

/// What DWARF says of an address.
pub struct Described {
    /// Innermost first. The last has no name if the address is in no known function.
    pub calls: Vec<Call>,
    /// The entry of the last.
    pub function: Option<Die>,
}

pub fn calls_at(info: &SharedDebugInfo, Svma(address): Svma) -> Option<Described> {
    let coverage = info.borrow_mut().coverage_at(address)?;
    let mut at = coverage.lines.position_at(address);
    let Some(DieRef { unit, offset }) = coverage.function else {
        return Some(Described::unnamed(at));
    };

    let body = unit.body(offset);
    let mut inlined: Vec<_> = body.inlined_at(address).take(MAX_INLINE_DEPTH).collect();
    inlined.dedup();

    // The line table gives the position of the innermost call. Each call further out is at the
    // position from which the one inside it was inlined.
    let mut calls = Vec::new();
    let mut function = None;
    for offset in inlined.into_iter().rev().chain([offset]) {
        let entry = unit.entry(offset)?;
        let inlined_from = unit.position_in(&entry, dw::DW_AT_call_file, dw::DW_AT_call_line);
        let die = Die::new(info, Rc::clone(&unit), entry);

        calls.push(Call {
            at,
            ..describe(&die)
        });
        at = inlined_from;
        function = Some(die);
    }
    Some(Described { calls, function })
}

/// The function that the source says is called just before `return_address`.
pub fn callee(info: &SharedDebugInfo, return_address: Svma) -> Option<Described> {
    let caller = Die::function_at(info, Svma(return_address.0.checked_sub(1)?))?;
    let site = caller.call_returning_to(return_address)?;

    let function = site
        .follow(dw::DW_AT_call_origin)
        .or_else(|| site.follow(dw::DW_AT_abstract_origin))?;
    Some(Described {
        calls: vec![describe(&function)],
        function: Some(function),
    })
}

impl Described {
    pub fn unnamed(at: SourcePosition) -> Described {
        let call = Call {
            at,
            ..Call::default()
        };
        Described {
            calls: vec![call],
            function: None,
        }
    }

    /// The name that DWARF gives to the last function.
    pub fn name(&self) -> Option<&str> {
        self.calls.last()?.function.as_deref()
    }

    /// Whether this is the name that the last function's own symbol has when it is demangled as far
    /// as it can be.
    pub fn has_symbol(&self, demangled: &str) -> bool {
        let symbol = self.function.as_ref().and_then(Die::linkage_name);
        symbol.is_some_and(|symbol| name::demangle(&symbol) == demangled)
    }

    /// Whether [`Described::name`] reads better than the only symbol that covers the address.
    pub fn is_better_than(&self, symbol: &[u8]) -> bool {
        let (Some(function), Some(_)) = (&self.function, self.name()) else {
            return false;
        };
        let symbol = text::from_bytes(symbol);
        let symbol = name::without_clone_suffix(&symbol);

        // Compilers number nested functions, and static ones that meet at link time.
        let unnumbered = name::without_number(symbol);
        if unnumbered != symbol
            && let Some(own) = function.linkage_name()
            && *own == *unnumbered.as_bytes()
        {
            return true;
        }

        if name::is_mangled(symbol.as_bytes()) {
            return name::try_demangle(symbol.as_bytes()).is_none();
        }
        // A function that is exported to C is known by its symbol.
        function.language().is_foreign() && function.name().is_some_and(|name| name != symbol)
    }
}

/// A function's name and the position of its definition, which may lie some references away.
fn describe(function: &Die) -> Call {
    Call {
        function: name_of(function),
        declared: function.declared(),
        ..Call::default()
    }
}

/// A mangled name tells the most, since it has the parameters. In C a linkage name is an alias such
/// as `__GI_memcpy`, and gcc gives none to an inlined static function.
fn name_of(function: &Die) -> Option<String> {
    let linkage = function
        .inherited_string(dw::DW_AT_linkage_name)
        .or_else(|| function.inherited_string(dw::DW_AT_MIPS_linkage_name));

    let demangled = linkage.as_deref().and_then(name::try_demangle);
    let qualified = || {
        let name = name::tidy(function.qualified_name()?);
        (name.len() <= name::MAX_LENGTH || linkage.is_none()).then_some(name)
    };
    demangled
        .or_else(qualified)
        .or_else(|| linkage.as_deref().map(name::demangle))
}
