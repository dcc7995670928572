//! What DWARF says of functions: the types of values that are known only by a function in their
//! vtable, and the names of async functions.

use super::place::{Place, Reader};
use crate::model::script::{Language, ScriptCall, ScriptFunction};
use crate::module::Placed;
use crate::symbol::types::{Kind, Type, Variant};
use crate::symbol::{Die, Symbolizer};
use gimli::constants as dw;
use rustc_hash::FxHashMap;
use std::rc::Rc;
use std::sync::Arc;

/// How many entries of a function are searched for a variable.
const MAX_ENTRIES: usize = 256;

/// What has been looked up in one module.
#[derive(Default)]
pub struct Known {
    /// By the address of the function.
    types: FxHashMap<u64, Option<Rc<Type>>>,
    /// The types that have the variants are kept for as long as this is.
    calls: FxHashMap<*const Variant, ScriptCall>,
}

pub struct Functions<'a> {
    pub placed: &'a Placed,
    pub symbols: &'a mut Symbolizer,
    pub known: &'a mut Known,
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

    /// The call that an async function is at, whose state holds this variant.
    pub fn call_of(&mut self, state: &Place, variant: &Variant) -> ScriptCall {
        let known = self.known.calls.entry(variant);
        known.or_insert_with(|| read_call(state, variant)).clone()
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
        self.known.types.entry(address).or_insert_with(find).clone()
    }
}

/// The first variant is the state before the first poll. It has the arguments and the function's line.
fn read_call(state: &Place, variant: &Variant) -> ScriptCall {
    let variants = state
        .ty
        .record()
        .and_then(|record| record.variants.as_ref());
    let start = variants.and_then(|it| it.cases.first()).unwrap_or(variant);
    let (declared, at) = (start.declared(), variant.declared());

    let other_file = at.file.as_ref().filter(|_| at.file != declared.file);
    let function = ScriptFunction {
        language: Language::Rust,
        name: name_of(state, start),
        file: declared.file.as_ref().map(|file| file.path.clone()),
        first_line: declared.line,
    };
    let mut call = ScriptCall::at(Arc::new(function), at.line);
    call.place.other_file = other_file.map(|file| file.path.as_str().into());
    call
}

/// `app::Server::serve` for `app::{impl#2}::serve::{async_fn_env#0}<T>`, and
/// `app::main::{async_block#1}` for a block.
fn name_of(state: &Place, start: &Variant) -> String {
    let ty = &state.ty;
    let scope = ty
        .qualified_name()
        .strip_suffix(&ty.name)
        .unwrap_or_default();
    let own = ty.bare_name().replace("_env#", "#");
    let name = format!("{scope}{own}").replace("::{async_fn#0}", "");

    let with_receiver = || {
        let (before, after) = name.rsplit_once("{impl#")?;
        let arguments = state.reader.type_at(start.member.type_die.as_ref());
        let receiver = arguments
            .record()?
            .members
            .iter()
            .find(|it| it.is_named("self"))?;
        let receiver = state.reader.type_at(receiver.type_die.as_ref());
        let class = match &receiver.kind {
            Kind::Pointer { target, .. } => state.reader.type_at(target.as_ref()),
            _ => receiver,
        };

        // An `Arc<Self>` or a `Pin` would give the wrong name.
        let is_there = class.qualified_name().starts_with(before);
        is_there.then(|| {
            Some(format!(
                "{before}{}{}",
                class.bare_name(),
                after.split_once('}')?.1
            ))
        })?
    };
    with_receiver().unwrap_or(name)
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
