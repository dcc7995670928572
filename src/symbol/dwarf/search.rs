//! Finding a module's variables and types by name. Units are indexed one by one, until the answer
//! is certain.

use super::debug_info::SharedDebugInfo;
use super::die::Die;
use super::index::{DieId, Index, NameKind, UnitId};
use super::outline::Skimmed;
use super::report_corruption;
use super::unit::Unit;
use gimli::{Operation, constants as dw};
use std::rc::Rc;

const VTABLE: &[u8] = b"{vtable}";

/// The entries that have this plain name. The search ends early at one that `is_final`.
pub fn search(
    info: &SharedDebugInfo,
    kind: NameKind,
    name: &[u8],
    is_final: impl Fn(&Die) -> bool,
) -> Vec<Die> {
    // Reading an entry borrows `info`, so the index is taken out of it meanwhile.
    let mut index = std::mem::take(&mut info.borrow_mut().index);
    let mut found = Vec::new();
    let mut seen = 0;

    loop {
        let known = index.get(kind, name);
        let first_new = found.len();
        found.extend(known[seen..].iter().filter_map(|&id| open(info, id)));
        seen = known.len();

        if found[first_new..].iter().any(&is_final) || !index_next_unit(&mut index, info) {
            break;
        }
    }

    info.borrow_mut().index = index;
    found
}

fn open(info: &SharedDebugInfo, id: DieId) -> Option<Die> {
    let unit = info.borrow_mut().whole_unit(id.unit)?;
    Die::read(info, unit, id.offset)
}

/// Returns false if every unit is in the index already.
fn index_next_unit(index: &mut Index, info: &SharedDebugInfo) -> bool {
    let list_all = || info.borrow_mut().unit_ids().into_iter();
    let Some(id) = index.unread.get_or_insert_with(list_all).next() else {
        return false;
    };

    let unit = info.borrow_mut().whole_unit(id);
    if let Some(unit) = unit
        && let Err(error) = index_unit(index, info, id, &unit)
    {
        report_corruption(&unit.module, error);
    }

    // Our own reference to the unit is gone by now. It would keep the unit from being freed.
    info.borrow_mut().release(id);
    true
}

fn index_unit(
    index: &mut Index,
    info: &SharedDebugInfo,
    id: UnitId,
    unit: &Rc<Unit>,
) -> gimli::Result<()> {
    // The depth of the outermost function that we are in.
    let mut function_depth = None;
    let mut class_depth = None;

    let mut entries = unit.raw.entries_raw(None)?;
    while !entries.is_empty() {
        let Some(entry) = Skimmed::read(&mut entries)? else {
            continue;
        };
        function_depth = function_depth.filter(|&depth| entry.depth > depth);
        if entry.tag() == dw::DW_TAG_subprogram {
            function_depth.get_or_insert(entry.depth);
            continue;
        }

        let kind = match function_depth {
            Some(_) => kind_in_function(&entry),
            None => kind_outside_functions(&entry),
        };
        class_depth = class_depth.filter(|&depth| entry.depth > depth);
        if matches!(
            entry.tag(),
            dw::DW_TAG_structure_type | dw::DW_TAG_class_type
        ) {
            class_depth.get_or_insert(entry.depth);
        } else if entry.tag() == dw::DW_TAG_typedef && class_depth.is_some() {
            continue;
        }
        let Some(mut kind) = kind else { continue };

        let offset = entry.offset;
        let die = Die::new(info, Rc::clone(unit), unit.raw.entry(offset)?);
        if (function_depth.is_none() || has_fixed_address(&die))
            && let Some(mut name) = die.inherited_string(dw::DW_AT_name)
        {
            if kind == NameKind::Variable && name.ends_with(VTABLE) {
                (kind, name) = (
                    NameKind::Vtable,
                    name.range_from(name.len() - VTABLE.len()..),
                );
            }
            index.insert(kind, name, DieId { unit: id, offset });
        }
    }
    Ok(())
}

/// Of all that lies in a function, only a static variable is found by name.
fn kind_in_function(entry: &Skimmed) -> Option<NameKind> {
    let may_be_static = entry.tag() == dw::DW_TAG_variable && entry.has(dw::DW_AT_location);
    may_be_static.then_some(NameKind::Variable)
}

fn kind_outside_functions(entry: &Skimmed) -> Option<NameKind> {
    match entry.tag() {
        dw::DW_TAG_variable => {
            let has_value = entry.has(dw::DW_AT_location) || entry.has(dw::DW_AT_const_value);
            if has_value || !entry.has(dw::DW_AT_declaration) {
                Some(NameKind::Variable)
            } else {
                Some(NameKind::Declaration)
            }
        }
        dw::DW_TAG_structure_type | dw::DW_TAG_class_type | dw::DW_TAG_union_type => {
            let is_defined = entry.has(dw::DW_AT_byte_size) && !entry.has(dw::DW_AT_declaration);
            is_defined.then_some(NameKind::Type)
        }
        dw::DW_TAG_base_type | dw::DW_TAG_enumeration_type | dw::DW_TAG_typedef => {
            Some(NameKind::OtherType)
        }
        _ => None,
    }
}

/// Whether a variable's location is an address with at most an offset, or it is thread-local.
fn has_fixed_address(variable: &Die) -> bool {
    if variable.location_operations().nth(1) == Some(Operation::TLS) {
        return true;
    }
    let Some(location) = variable.expression(dw::DW_AT_location, None) else {
        return false;
    };

    let mut operations = location.operations(variable.unit().encoding());
    let starts_with_address = matches!(
        operations.next(),
        Ok(Some(
            Operation::Address { .. } | Operation::AddressIndex { .. }
        ))
    );
    let mut next = operations.next();
    if let Ok(Some(Operation::PlusConstant { .. })) = next {
        next = operations.next();
    }
    starts_with_address && matches!(next, Ok(None))
}

impl Die {
    /// The definition of a type that is only declared here, from wherever in the module it is.
    pub fn definition(&self) -> Option<Die> {
        self.follow(dw::DW_AT_signature)
            .or_else(|| definition_by_name(self))
    }
}

fn definition_by_name(declaration: &Die) -> Option<Die> {
    let name = declaration.string(dw::DW_AT_name)?;
    let qualified = declaration.qualified_name()?;
    let is_namesake = |die: &Die| die.qualified_name().as_ref() == Some(&qualified);

    // In C, each file may have its own `struct state`. A name with a scope is not C's, and stands
    // for one type.
    let is_final = |die: &Die| qualified.contains("::") && is_namesake(die);
    let mut found = search(&declaration.info, NameKind::Type, &name, is_final);
    found.retain(is_namesake);

    let mut found = found.into_iter();
    let first = found.next()?;
    let are_alike = found.all(|other| is_alike(&first, &other));
    are_alike.then_some(first)
}

/// Whether two definitions seem to come from the same source.
fn is_alike(one: &Die, other: &Die) -> bool {
    [dw::DW_AT_byte_size, dw::DW_AT_decl_line]
        .into_iter()
        .all(|name| one.number(name) == other.number(name))
}
