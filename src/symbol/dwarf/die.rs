//! One entry of a module's DWARF, with all that it takes to read its attributes and to follow them.

use super::debug_info::SharedDebugInfo;
use super::language::Language;
use super::outline::{is_scope, scope_around};
use super::unit::Unit;
use super::{MAX_HOPS, RawDie};
use crate::elf::{Reader, Svma};
use crate::module::Module;
use crate::symbol::call::SourcePosition;
use crate::text;
use gimli::constants as dw;
use gimli::{AttributeValue, DwAt, DwTag, Expression, Operation, UnitOffset, UnitRef};
use std::borrow::Cow;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

/// The most children of one entry, and entries of one location list, that are read.
const MAX_LISTED: usize = 1 << 16;

/// A *debugging information entry*: a function, variable, type, block or call. It keeps its
/// module's files alive. A clone copies its attributes, so prefer a reference.
#[derive(Clone)]
pub struct Die {
    pub(super) info: SharedDebugInfo,
    unit: Rc<Unit>,
    entry: RawDie,
}

/// Tells an entry from every other one that is alive. It is made from an address, which can be used
/// again once the module is dropped, so whoever keeps a key must keep its [`Die`] too.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct DieKey {
    /// The address of the unit's bytes. Unlike that of the `Unit`, it stays the same when the unit
    /// is read again.
    unit_bytes: usize,
    offset: UnitOffset,
}

impl Die {
    pub(super) fn read(info: &SharedDebugInfo, unit: Rc<Unit>, offset: UnitOffset) -> Option<Die> {
        let entry = unit.entry(offset)?;
        Some(Die::new(info, unit, entry))
    }

    pub(super) fn new(info: &SharedDebugInfo, unit: Rc<Unit>, entry: RawDie) -> Die {
        Die {
            info: Rc::clone(info),
            unit,
            entry,
        }
    }

    /// The function whose code is at an address.
    pub(in crate::symbol) fn function_at(info: &SharedDebugInfo, address: Svma) -> Option<Die> {
        let function = info.borrow_mut().coverage_at(address.0)?.function?;
        Die::read(info, function.unit, function.offset)
    }

    pub fn key(&self) -> DieKey {
        let header = &self.unit.raw.header;
        let bytes = header.range_from(header.root_offset()..);
        DieKey {
            unit_bytes: bytes.map_or(0, |bytes| bytes.as_ptr().addr()),
            offset: self.entry.offset(),
        }
    }

    pub fn module(&self) -> &Arc<Module> {
        &self.unit.module
    }

    pub fn unit(&self) -> UnitRef<'_, Reader> {
        self.unit.reference()
    }

    pub fn tag(&self) -> DwTag {
        self.entry.tag()
    }

    pub fn has(&self, name: DwAt) -> bool {
        self.entry.has_attr(name)
    }

    /// Whether the entry says where its variable is, or what its value is.
    pub fn has_storage(&self) -> bool {
        self.has(dw::DW_AT_location) || self.has(dw::DW_AT_const_value)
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
        self.unit.string(&self.entry, name)
    }

    /// Another entry of the same unit.
    pub fn at(&self, offset: UnitOffset) -> Option<Die> {
        Die::read(&self.info, Rc::clone(&self.unit), offset)
    }

    /// The entry that an attribute refers to.
    pub fn follow(&self, name: DwAt) -> Option<Die> {
        let reference = self.attribute(name)?;
        let (unit, entry) = self.info.borrow_mut().follow(&self.unit, reference)?;
        Some(Die::new(&self.info, unit, entry))
    }

    /// This entry, and then those that it is an instance or the definition of. An entry leaves out
    /// the attributes that those have.
    pub fn with_origins(&self) -> impl Iterator<Item = Cow<'_, Die>> {
        let origin = |die: &Cow<Die>| {
            die.follow(dw::DW_AT_abstract_origin)
                .or_else(|| die.follow(dw::DW_AT_specification))
                .map(Cow::Owned)
        };
        std::iter::successors(Some(Cow::Borrowed(self)), origin).take(MAX_HOPS)
    }

    /// The first of [`Die::with_origins`] that has the attribute.
    pub fn holder_of(&self, name: DwAt) -> Option<Cow<'_, Die>> {
        // The iterator reads one origin ahead, which this spares in the usual case.
        if self.has(name) {
            return Some(Cow::Borrowed(self));
        }
        self.with_origins().find(|die| die.has(name))
    }

    /// A string attribute of this entry, or else of its origins.
    pub(super) fn inherited_string(&self, name: DwAt) -> Option<Reader> {
        self.holder_of(name)?.string(name)
    }

    pub fn name(&self) -> Option<String> {
        Some(text::from_bytes(&self.inherited_string(dw::DW_AT_name)?))
    }

    /// The name of the entry's symbol.
    pub fn linkage_name(&self) -> Option<Reader> {
        self.inherited_string(dw::DW_AT_linkage_name)
            .or_else(|| self.inherited_string(dw::DW_AT_MIPS_linkage_name))
            .or_else(|| self.inherited_string(dw::DW_AT_name))
    }

    /// The namespace, module, type or function that the entry lies in.
    pub(super) fn scope(&self) -> Option<Die> {
        let offset = self.entry.offset();
        self.at(if is_scope(self.tag()) {
            self.unit.scope_of(offset)?
        } else {
            scope_around(self.unit(), offset)?
        })
    }

    /// The language that the entry was written in. After link-time optimisation, only the unit of its
    /// last origin tells that.
    pub(super) fn language(&self) -> Language {
        let stated = self
            .with_origins()
            .filter_map(|it| it.unit.dialect().language);
        stated.last().unwrap_or(Language::C)
    }

    pub(super) fn may_omit_template_arguments(&self) -> bool {
        self.unit.dialect().may_omit_template_arguments
    }

    pub fn declared(&self) -> SourcePosition {
        self.with_origins()
            .map(|die| die.unit.declaration_of(&die.entry))
            .fold(SourcePosition::default(), SourcePosition::or)
    }

    pub fn is_rust(&self) -> bool {
        self.unit.dialect().language == Some(Language::Rust)
    }

    /// If the list is corrupt, this gives the children before the fault.
    pub fn children(&self) -> Vec<Die> {
        let mut children = Vec::new();
        if let Err(error) = self.read_children(&mut children) {
            log::trace!("{}: corrupt DWARF entry: {error}", self.module().name);
        }
        children
    }

    fn read_children(&self, children: &mut Vec<Die>) -> gimli::Result<()> {
        let mut tree = self.unit.raw.entries_tree(Some(self.entry.offset()))?;
        let mut nodes = tree.root()?.children();

        while children.len() < MAX_LISTED
            && let Some(node) = nodes.next()?
        {
            let entry = node.entry().clone();
            children.push(Die::new(&self.info, Rc::clone(&self.unit), entry));
        }
        Ok(())
    }

    /// The addresses of the entry's code. `None` if it does not say where its code is.
    pub fn ranges(&self) -> Option<Vec<Range<u64>>> {
        let has_code = self.has(dw::DW_AT_low_pc) || self.has(dw::DW_AT_ranges);
        has_code.then(|| self.unit.ranges_or_none(&self.entry))
    }

    /// The expression of an attribute, or the one of its location list that holds at `address`.
    pub fn expression(&self, name: DwAt, address: Option<u64>) -> Option<Expression<Reader>> {
        let value = self.attribute(name)?;
        if let Some(expression) = value.exprloc_value() {
            return Some(expression);
        }

        let address = address?;
        let list = self.unit().attr_locations(value).ok()??;
        let entry = list
            .map_while(Result::ok)
            .take(MAX_LISTED)
            .find(|entry| (entry.range.begin..entry.range.end).contains(&address))?;
        Some(entry.data)
    }

    /// The operations of the entry's location, up to the first that is corrupt. There are none if
    /// the location is missing or depends on the instruction.
    pub fn location_operations(&self) -> impl Iterator<Item = Operation<Reader>> {
        let encoding = self.unit().encoding();
        self.expression(dw::DW_AT_location, None)
            .into_iter()
            .flat_map(move |expression| expression.operations(encoding).map_while(Result::ok))
    }

    /// Where a global or static variable is. LLVM merges several into one on aarch64, and gives each
    /// an offset.
    pub fn fixed_address(&self) -> Option<Svma> {
        let mut operations = self.location_operations();
        let address = match operations.next()? {
            Operation::Address { address } => address,
            Operation::AddressIndex { index } => self.unit().address(index).ok()?,
            _ => return None,
        };
        match operations.next() {
            Some(Operation::PlusConstant { value }) => address.checked_add(value).map(Svma),
            _ => Some(Svma(address)),
        }
    }
}

/// These methods are for entries that describe a function.
impl Die {
    /// Where the function is entered, which is the start of its first range.
    pub fn entry_address(&self) -> Option<u64> {
        Some(self.ranges()?.first()?.start)
    }

    /// The entries of the calls that are inlined at an address, innermost first, and then its own.
    pub fn calls_at(&self, address: Svma) -> Vec<Die> {
        let body = self.unit.body(self.entry.offset());
        let mut inlined: Vec<_> = body.inlined_at(address.0).take(MAX_LISTED).collect();
        inlined.dedup();

        let inlined = inlined.into_iter().rev().filter_map(|call| self.at(call));
        inlined.chain([self.clone()]).collect()
    }

    /// Where the function has set up its frame and stored its arguments.
    pub fn prologue_end(&self) -> Option<u64> {
        self.unit.prologue_end(self.ranges()?.first()?.clone())
    }

    /// The entries for the calls that the function makes.
    pub fn call_sites(&self) -> impl Iterator<Item = Die> {
        let body = self.unit.body(self.entry.offset());
        (0..body.call_sites.len()).filter_map(move |index| self.at(body.call_sites[index]))
    }

    /// The entry for the function's call that returns to this address.
    pub fn call_returning_to(&self, address: Svma) -> Option<Die> {
        let body = self.unit.body(self.entry.offset());
        self.at(body.call_returning_to(self.unit.reference(), address.0)?)
    }
}
