//! Finding a module's variables and types by name. Units are indexed one by one, until the answer
//! is certain.

use super::Die;
use super::dwarf::DebugInfo;
use super::index::{EntryId, Index, Name, Sort, UnitId};
use super::unit::Unit;
use gimli::constants as dw;
use std::cell::RefCell;
use std::rc::Rc;

/// The most entries of one name that are kept. A type is defined anew in each unit that uses it.
const MAX_NAMESAKES: usize = 256;

impl Die {
    /// Of a type that is only declared here: its definition, from wherever in the module.
    pub fn definition(&self) -> Option<Die> {
        self.follow(dw::DW_AT_signature)
            .or_else(|| definition_of(self))
    }
}

fn definition_of(declaration: &Die) -> Option<Die> {
    let (name, whole) = (
        declaration.string(dw::DW_AT_name)?,
        declaration.qualified_name()?,
    );
    let is_same = |die: &Die| die.qualified_name().as_ref() == Some(&whole);
    // In C, each file may have its own `struct state`. A name with a scope is not C's, and stands
    // for one type.
    let mut found = search(&declaration.info, Sort::Type, &name, |die| {
        whole.contains("::") && is_same(die)
    });
    found.retain(is_same);
    let shape = |die: &Die| {
        (
            die.number(dw::DW_AT_byte_size),
            die.number(dw::DW_AT_decl_line),
        )
    };
    found
        .first()
        .filter(|first| found.iter().all(|other| shape(other) == shape(first)))
        .cloned()
}

/// The entries that have this plain name. The search ends early at one that `is_final`.
pub fn search(
    info: &Rc<RefCell<DebugInfo>>,
    sort: Sort,
    name: &[u8],
    is_final: impl Fn(&Die) -> bool,
) -> Vec<Die> {
    // Reading an entry borrows `info`, so the index is taken out of it meanwhile.
    let mut index = std::mem::take(&mut info.borrow_mut().index);
    let (mut found, mut seen) = (Vec::new(), 0);
    loop {
        let known = index
            .names
            .get(&sort)
            .and_then(|names| names.get(name))
            .map_or(&[][..], Vec::as_slice);
        let open = |&(id, offset): &EntryId| {
            let unit = info.borrow_mut().whole_unit(id)?;
            Some(Die {
                info: Rc::clone(info),
                entry: unit.unit.entry(offset).ok()?,
                unit,
            })
        };
        let new: Vec<Die> = known[seen..].iter().filter_map(open).collect();
        seen = known.len();
        let is_done = new.iter().any(&is_final);
        found.extend(new);
        let unread = index
            .unread
            .get_or_insert_with(|| info.borrow_mut().unit_ids().into_iter());
        let Some(id) = (!is_done).then(|| unread.next()).flatten() else {
            break;
        };
        let unit = info.borrow_mut().whole_unit(id);
        if unit.is_some_and(|unit| index.add(info, id, &unit).is_err()) {
            info.borrow().warn_of_corruption();
        }
        info.borrow_mut().release(id);
    }
    info.borrow_mut().index = index;
    found
}

impl Index {
    fn add(
        &mut self,
        info: &Rc<RefCell<DebugInfo>>,
        id: UnitId,
        unit: &Rc<Unit>,
    ) -> gimli::Result<()> {
        let mut entries = unit.unit.entries_raw(None)?;
        // The depth of the function that we are in.
        let mut function = None;
        while !entries.is_empty() {
            let (offset, depth) = (entries.next_offset(), entries.next_depth());
            let Some(abbreviation) = entries.read_abbreviation()? else {
                continue;
            };
            entries.skip_attributes(abbreviation.attributes())?;
            function = function.filter(|&outer| depth > outer);
            let has = |name| {
                abbreviation
                    .attributes()
                    .iter()
                    .any(|spec| spec.name() == name)
            };
            let sort = match abbreviation.tag() {
                dw::DW_TAG_subprogram => {
                    function.get_or_insert(depth);
                    continue;
                }
                dw::DW_TAG_variable if has(dw::DW_AT_location) => Sort::Variable,
                dw::DW_TAG_variable
                    if function.is_none()
                        && (has(dw::DW_AT_const_value) || !has(dw::DW_AT_declaration)) =>
                {
                    Sort::Variable
                }
                dw::DW_TAG_variable if function.is_none() => Sort::Declaration,
                dw::DW_TAG_structure_type | dw::DW_TAG_class_type | dw::DW_TAG_union_type
                    if function.is_none()
                        && has(dw::DW_AT_byte_size)
                        && !has(dw::DW_AT_declaration) =>
                {
                    Sort::Type
                }
                _ => continue,
            };
            let die = Die {
                info: Rc::clone(info),
                unit: Rc::clone(unit),
                entry: unit.unit.entry(offset)?,
            };
            if (function.is_none() || has_fixed_address(&die))
                && let Some(name) = die
                    .holder_of(dw::DW_AT_name)
                    .and_then(|named| named.string(dw::DW_AT_name))
            {
                let namesakes = self
                    .names
                    .entry(sort)
                    .or_default()
                    .entry(Name(name))
                    .or_default();
                namesakes.extend((namesakes.len() < MAX_NAMESAKES).then_some((id, offset)));
            }
        }
        Ok(())
    }
}

fn has_fixed_address(variable: &Die) -> bool {
    use gimli::Operation::{Address, AddressIndex};
    variable
        .expression(dw::DW_AT_location, None)
        .is_some_and(|expression| {
            let mut operations = expression.operations(variable.unit().encoding());
            matches!(
                (operations.next(), operations.next()),
                (Ok(Some(Address { .. } | AddressIndex { .. })), Ok(None))
            )
        })
}
