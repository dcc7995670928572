//! The types of values that are known only by a function in their vtable.

use super::place::Reader;
use crate::module::Placed;
use crate::symbol::types::{Kind, Type};
use crate::symbol::{Die, Symbolizer};
use gimli::constants as dw;
use rustc_hash::FxHashMap;
use std::rc::Rc;

/// How many entries of a function are searched for a variable.
const MAX_ENTRIES: usize = 256;

/// By the address of the function.
pub type KnownTypes = FxHashMap<u64, Option<Rc<Type>>>;

pub struct Functions<'a> {
    pub placed: &'a Placed,
    pub symbols: &'a mut Symbolizer,
    pub known: &'a mut KnownTypes,
}

impl Functions<'_> {
    /// The `Cell<T, S>` of a task, from the function that polls it. That has a `Harness<T, S>`, which
    /// points to the cell.
    pub fn cell_polled_by(&mut self, address: u64, reader: Reader) -> Option<Rc<Type>> {
        self.pointee_of_variable(address, "Harness", reader)
    }

    /// The type behind a `dyn Future`, from its `poll`. That takes a `Pin<&mut Self>`.
    pub fn future_polled_by(&mut self, address: u64, reader: Reader) -> Option<Rc<Type>> {
        self.pointee_of_variable(address, "Pin", reader)
    }

    fn pointee_of_variable(
        &mut self,
        address: u64,
        wrapper: &str,
        reader: Reader,
    ) -> Option<Rc<Type>> {
        let find = || {
            let svma = self.placed.svma(address);
            let function = self.symbols.function_entry(&self.placed.module, svma)?;
            let types = variables_of(function).map(|it| reader.types.borrow_mut().of_variable(&it));
            let mut wrappers = types.filter(|ty| ty.bare_name() == wrapper);
            pointee_within(wrappers.next()?, reader)
        };
        self.known.entry(address).or_insert_with(find).clone()
    }
}

/// The parameters and variables of a function, the outermost first.
fn variables_of(function: Die) -> impl Iterator<Item = Die> {
    let mut queue =
        std::collections::VecDeque::from_iter(function.with_origins().flat_map(|it| it.children()));
    let entries = std::iter::from_fn(move || {
        let entry = queue.pop_front()?;
        queue.extend(entry.children());
        Some(entry)
    });
    let is_variable =
        |it: &Die| matches!(it.tag(), dw::DW_TAG_formal_parameter | dw::DW_TAG_variable);
    entries.take(MAX_ENTRIES).filter(is_variable)
}

/// What a pointer leads to that is wrapped in structs of one member each.
fn pointee_within(mut ty: Rc<Type>, reader: Reader) -> Option<Rc<Type>> {
    const MAX_WRAPPERS: usize = 8;

    for _ in 0..MAX_WRAPPERS {
        if let Kind::Pointer { target, .. } = &ty.kind {
            return Some(reader.type_at(target.as_ref()));
        }
        let inner = reader.type_at(ty.record()?.members.first()?.type_die.as_ref());
        ty = inner;
    }
    None
}
