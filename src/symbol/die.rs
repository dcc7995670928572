//! One entry of a module's DWARF, with all that it takes to read its attributes and to follow them.

use super::Place;
use super::dwarf::{self, DebugInfo, MAX_HOPS};
use super::unit::{Entry, SCOPES, Unit, scope_around};
use crate::elf::Reader;
use crate::text;
use gimli::{AttributeValue, DwAt, DwTag, Expression, UnitOffset, UnitRef, constants as dw};
use std::cell::RefCell;
use std::ops::Range;
use std::rc::Rc;

/// The most children of one entry, and entries of one location list, that are read.
const MAX_LISTED: usize = 1 << 16;

#[derive(Clone)]
pub struct Die {
    pub(super) info: Rc<RefCell<DebugInfo>>,
    pub(super) unit: Rc<Unit>,
    pub(super) entry: Entry,
}

impl Die {
    /// Tells it from every other entry.
    pub fn key(&self) -> (usize, usize) {
        let bytes = self
            .unit
            .unit
            .header
            .range_from(self.unit.unit.header.root_offset()..);
        (
            bytes.map_or(0, |bytes| bytes.as_ptr().addr()),
            self.entry.offset().0,
        )
    }

    pub fn tag(&self) -> DwTag {
        self.entry.tag()
    }

    pub fn unit(&self) -> UnitRef<'_, Reader> {
        self.unit.reference()
    }

    pub fn attribute(&self, name: DwAt) -> Option<AttributeValue<Reader>> {
        self.entry.attr_value(name)
    }

    pub fn number(&self, name: DwAt) -> Option<u64> {
        self.entry.attr(name)?.udata_value()
    }

    pub fn flag(&self, name: DwAt) -> bool {
        self.attribute(name) == Some(AttributeValue::Flag(true))
    }

    pub fn string(&self, name: DwAt) -> Option<Reader> {
        self.unit().attr_string(self.attribute(name)?).ok()
    }

    /// Another entry of the same unit.
    pub fn at(&self, offset: UnitOffset) -> Option<Die> {
        Some(self.with(self.unit.unit.entry(offset).ok()?))
    }

    fn with(&self, entry: Entry) -> Die {
        Die {
            info: Rc::clone(&self.info),
            unit: Rc::clone(&self.unit),
            entry,
        }
    }

    pub fn follow(&self, name: DwAt) -> Option<Die> {
        let (unit, entry) = self
            .info
            .borrow_mut()
            .follow(&self.unit, self.attribute(name)?)?;
        Some(Die {
            info: Rc::clone(&self.info),
            unit,
            entry,
        })
    }

    /// Itself, and the entries that it is an instance or the definition of.
    pub fn lineage(&self) -> impl Iterator<Item = Die> + use<> {
        let origin = |die: &Die| {
            die.follow(dw::DW_AT_abstract_origin)
                .or_else(|| die.follow(dw::DW_AT_specification))
        };
        std::iter::successors(Some(self.clone()), origin).take(MAX_HOPS)
    }

    /// The first of its lineage that has the attribute.
    pub fn holder_of(&self, name: DwAt) -> Option<Die> {
        if self.entry.has_attr(name) {
            Some(self.clone())
        } else {
            self.lineage().find(|die| die.entry.has_attr(name))
        }
    }

    pub fn name(&self) -> Option<String> {
        self.holder_of(dw::DW_AT_name)?
            .string(dw::DW_AT_name)
            .map(|name| text::from_bytes(&name))
    }

    /// The name of its symbol.
    pub fn linkage_name(&self) -> Option<Reader> {
        let names = [
            dw::DW_AT_linkage_name,
            dw::DW_AT_MIPS_linkage_name,
            dw::DW_AT_name,
        ];
        names
            .into_iter()
            .find_map(|name| self.holder_of(name)?.string(name))
    }

    /// With the namespaces, types and functions that it lies in.
    pub fn qualified_name(&self) -> Option<String> {
        let named = self.holder_of(dw::DW_AT_name)?;
        let (unit, offset) = (&named.unit, named.entry.offset());
        let scope = if SCOPES.contains(&named.tag()) {
            unit.scope_of(offset)
        } else {
            scope_around(unit, offset)
        };
        Some(dwarf::qualified(
            &named.string(dw::DW_AT_name)?,
            unit,
            scope,
        ))
    }

    pub fn declared(&self) -> Place {
        let place = |die: Die| {
            die.unit
                .place_in(&die.entry, dw::DW_AT_decl_file, dw::DW_AT_decl_line)
        };
        self.lineage().map(place).fold(Place::default(), Place::or)
    }

    pub fn is_rust(&self) -> bool {
        let root = self.at(self.unit.unit.header.root_offset());
        root.and_then(|root| root.attribute(dw::DW_AT_language))
            == Some(AttributeValue::Language(dw::DW_LANG_Rust))
    }

    pub fn children(&self) -> Vec<Die> {
        let mut children = Vec::new();
        if let Ok(mut tree) = self.unit.unit.entries_tree(Some(self.entry.offset()))
            && let Ok(root) = tree.root()
        {
            let mut nodes = root.children();
            while let Some(node) = nodes
                .next()
                .ok()
                .flatten()
                .filter(|_| children.len() < MAX_LISTED)
            {
                children.push(self.with(node.entry().clone()));
            }
        }
        children
    }

    /// `None` if it does not say where its code is. A function is entered at the start of the first
    /// range.
    pub fn ranges(&self) -> Option<Vec<Range<u64>>> {
        let has_any =
            self.entry.has_attr(dw::DW_AT_low_pc) || self.entry.has_attr(dw::DW_AT_ranges);
        has_any.then(|| self.unit.ranges(&self.entry).unwrap_or_default())
    }

    /// The expression of an attribute, or the one of its location list that holds at `address`.
    pub fn expression(&self, name: DwAt, address: Option<u64>) -> Option<Expression<Reader>> {
        let value = self.attribute(name)?;
        value.exprloc_value().or_else(|| {
            let (address, mut list) = (address?, self.unit().attr_locations(value).ok()??);
            let mut entries = std::iter::from_fn(|| list.next().ok()?).take(MAX_LISTED);
            entries
                .find(|entry| (entry.range.begin..entry.range.end).contains(&address))
                .map(|entry| entry.data)
        })
    }

    /// Of a function: where it has set up its frame and stored its arguments.
    pub fn prologue_end(&self) -> Option<u64> {
        self.unit.prologue_end(self.ranges()?.first()?.clone())
    }

    /// Of a function: its calls, each with the address that it returns to if that is given.
    pub fn call_sites(&self) -> impl Iterator<Item = (Option<u64>, UnitOffset)> + use<> {
        let body = self.unit.body(self.entry.offset());
        (0..body.calls.len()).map(move |index| body.calls[index])
    }
}
