//! One DWARF unit: its lines, its functions and their bodies. Each part is read when first needed.

use super::body::Body;
use super::language::{Dialect, Language};
use super::lines::{self, Lines};
use super::outline::{self, Outline};
use super::{Dwarf, RawDie, is_live, report_corruption};
use crate::elf::Reader;
use crate::module::Module;
use crate::symbol::call::{SourceFile, SourcePosition};
use gimli::{AttributeValue, DwAt, UnitOffset, UnitRef, constants as dw};
use rustc_hash::FxHashMap;
use std::cell::{OnceCell, RefCell};
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

/// Where an entry is. Its attributes have not been read.
#[derive(Clone)]
pub struct DieRef {
    pub unit: Rc<Unit>,
    pub offset: UnitOffset,
}

pub struct Unit {
    pub module: Arc<Module>,
    /// The file that has this unit.
    pub dwarf: Arc<Dwarf>,
    pub raw: gimli::Unit<Reader>,
    /// For a split unit, this is the unit in the module, which has its line table.
    skeleton: Option<Rc<Unit>>,
    lines: OnceCell<Lines>,
    outline: OnceCell<Outline>,
    dialect: OnceCell<Dialect>,
    /// By their index in the line table.
    files: RefCell<FxHashMap<u64, Option<Arc<SourceFile>>>>,
    bodies: RefCell<FxHashMap<UnitOffset, Rc<Body>>>,
}

impl Unit {
    pub fn new(
        module: &Arc<Module>,
        dwarf: Arc<Dwarf>,
        raw: gimli::Unit<Reader>,
        skeleton: Option<Rc<Unit>>,
    ) -> Unit {
        Unit {
            module: Arc::clone(module),
            dwarf,
            raw,
            skeleton,
            lines: OnceCell::new(),
            outline: OnceCell::new(),
            dialect: OnceCell::new(),
            files: RefCell::default(),
            bodies: RefCell::default(),
        }
    }

    pub fn reference(&self) -> UnitRef<'_, Reader> {
        self.raw.unit_ref(&self.dwarf)
    }

    /// A part that is corrupt counts as empty.
    fn or_warn<T: Default>(&self, part: gimli::Result<T>) -> T {
        part.inspect_err(|error| report_corruption(&self.module, error))
            .unwrap_or_default()
    }

    pub fn entry(&self, offset: UnitOffset) -> Option<RawDie> {
        self.raw
            .entry(offset)
            .inspect_err(|error| log::trace!("{}: corrupt DWARF entry: {error}", self.module.name))
            .ok()
    }

    /// The entry that describes the unit itself.
    pub fn root(&self) -> Option<RawDie> {
        self.entry(self.raw.header.root_offset())
    }

    pub fn string(&self, entry: &RawDie, name: DwAt) -> Option<Reader> {
        self.reference().attr_string(entry.attr_value(name)?).ok()
    }

    pub fn ranges_or_none(&self, entry: &RawDie) -> Vec<Range<u64>> {
        outline::ranges_or_none(&self.module, self.reference(), entry)
    }

    fn line_table_owner(&self) -> &Unit {
        self.skeleton.as_deref().unwrap_or(self)
    }

    fn file(&self, index: u64) -> Option<Arc<SourceFile>> {
        let read = || lines::source_file(self.line_table_owner().reference(), index).map(Arc::new);
        let mut files = self.files.borrow_mut();
        files.entry(index).or_insert_with(read).clone()
    }

    fn lines(&self) -> &Lines {
        self.lines.get_or_init(|| {
            let Some(program) = self.raw.line_program.clone() else {
                return Lines::default();
            };
            self.or_warn(Lines::read(program, |start| is_live(&self.module, start)))
        })
    }

    pub fn prologue_end(&self, function: Range<u64>) -> Option<u64> {
        self.line_table_owner().lines().prologue_end(function)
    }

    /// What the line table says of an address.
    pub fn position_at(&self, address: u64) -> SourcePosition {
        let Some(row) = self.lines().at(address) else {
            return SourcePosition::default();
        };
        SourcePosition {
            file: self.file(row.file.into()),
            line: known_line(row.line.into()),
        }
    }

    /// The position that a pair of attributes, such as `DW_AT_call_file` and `DW_AT_call_line`,
    /// gives.
    pub fn position_in(&self, entry: &RawDie, file: DwAt, line: DwAt) -> SourcePosition {
        let file = match entry.attr_value(file) {
            Some(AttributeValue::FileIndex(index)) => self.file(index),
            _ => None,
        };
        let line = entry
            .attr(line)
            .and_then(|line| known_line(line.udata_value()?));
        SourcePosition { file, line }
    }

    pub fn declaration_of(&self, entry: &RawDie) -> SourcePosition {
        self.position_in(entry, dw::DW_AT_decl_file, dw::DW_AT_decl_line)
    }

    fn outline(&self) -> &Outline {
        let read = || self.or_warn(Outline::of_unit(&self.module, self.reference()));
        self.outline.get_or_init(read)
    }

    fn outline_of(&self, scope: Range<UnitOffset>) -> Outline {
        self.or_warn(Outline::of_scope(&self.module, self.reference(), scope))
    }

    pub fn function_at(&self, address: u64) -> Option<UnitOffset> {
        self.outline()
            .function_at(address, &|inner| self.outline_of(inner))
    }

    pub fn body(&self, function: UnitOffset) -> Rc<Body> {
        let read = || Rc::new(self.or_warn(Body::read(&self.module, self.reference(), function)));
        let mut bodies = self.bodies.borrow_mut();
        Rc::clone(bodies.entry(function).or_insert_with(read))
    }

    /// The namespace, type or function that another of these lies in.
    pub fn scope_of(&self, scope: UnitOffset) -> Option<UnitOffset> {
        self.outline()
            .scope_of(scope, &|inner| self.outline_of(inner))
    }

    pub fn dialect(&self) -> Dialect {
        let read = || {
            let root = self.root()?;
            let AttributeValue::Language(code) = root.attr_value(dw::DW_AT_language)? else {
                return None;
            };
            let producer = self.string(&root, dw::DW_AT_producer);
            Some(Dialect::new(Language::of(code), producer.as_deref()))
        };
        *self.dialect.get_or_init(|| read().unwrap_or_default())
    }
}

/// Line 0 marks code that belongs to no line.
fn known_line(line: u64) -> Option<u32> {
    u32::try_from(line).ok().filter(|&line| line != 0)
}
