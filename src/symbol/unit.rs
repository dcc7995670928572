//! One DWARF unit: its functions and what is inlined in them. Each part is read when first needed.

use super::lines::{self, Lines};
use super::ranges::covering;
use super::{Place, SourceFile};
use crate::elf::{Reader, Svma};
use crate::module::Module;
use gimli::{AttributeValue, DebuggingInformationEntry, UnitOffset, UnitRef, constants as dw};
use rustc_hash::FxHashMap;
use std::cell::{OnceCell, RefCell};
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

pub type Entry = DebuggingInformationEntry<Reader>;
pub const CORRUPT: &str =
    "its debug information is corrupt, so some lines and inlined calls are missing";

pub type Dwarf = gimli::Dwarf<Reader>;

/// The most address ranges that one entry may have.
const MAX_RANGES: usize = 1 << 20;

pub const SCOPES: [gimli::DwTag; 5] = [
    dw::DW_TAG_namespace,
    dw::DW_TAG_class_type,
    dw::DW_TAG_structure_type,
    dw::DW_TAG_union_type,
    dw::DW_TAG_subprogram,
];

/// Whether a range starts in real code. The linker leaves what it discards at address 0 or 1.
pub fn is_live(module: &Module, start: u64) -> bool {
    start > 1 && module.elf.is_code(Svma(start))
}

#[derive(Default)]
struct Outline {
    functions: Vec<(Range<u64>, UnitOffset)>,
    /// Each function, type and namespace that lies in another, with that one. In the order of their
    /// offsets.
    scopes: Vec<(UnitOffset, UnitOffset)>,
}

/// What lies inside one function.
#[derive(Default)]
pub struct Body {
    /// Each range of each inlined call, outer calls before those that they contain.
    pub inlined: Vec<(Range<u64>, UnitOffset)>,
    /// Calls by their return address, which clang does not give for a tail call.
    pub calls: Vec<(Option<u64>, UnitOffset)>,
}

pub struct Unit {
    module: Arc<Module>,
    pub dwarf: Arc<Dwarf>,
    pub unit: gimli::Unit<Reader>,
    /// For a split unit, the one in the module, which has its line table.
    skeleton: Option<Rc<Unit>>,
    lines: OnceCell<Lines>,
    outline: OnceCell<Outline>,
    files: RefCell<FxHashMap<u64, Option<Arc<SourceFile>>>>,
    bodies: RefCell<FxHashMap<UnitOffset, Rc<Body>>>,
}

impl Unit {
    pub fn new(
        module: &Arc<Module>,
        dwarf: Arc<Dwarf>,
        unit: gimli::Unit<Reader>,
        skeleton: Option<Rc<Unit>>,
    ) -> Unit {
        Unit {
            module: Arc::clone(module),
            dwarf,
            unit,
            skeleton,
            lines: OnceCell::new(),
            outline: OnceCell::new(),
            files: RefCell::default(),
            bodies: RefCell::default(),
        }
    }

    pub fn reference(&self) -> UnitRef<'_, Reader> {
        self.unit.unit_ref(&self.dwarf)
    }

    fn or_warn<T: Default>(&self, result: gimli::Result<T>) -> T {
        result
            .map_err(|_| self.module.warn(CORRUPT.into()))
            .unwrap_or_default()
    }

    pub fn file(&self, index: u64) -> Option<Arc<SourceFile>> {
        let owner = self.skeleton.as_deref().unwrap_or(self);
        self.files
            .borrow_mut()
            .entry(index)
            .or_insert_with(|| lines::source_file(owner.reference(), index).map(Arc::new))
            .clone()
    }

    fn lines(&self) -> &Lines {
        let read =
            |program| self.or_warn(Lines::read(program, |start| is_live(&self.module, start)));
        self.lines
            .get_or_init(|| self.unit.line_program.clone().map(read).unwrap_or_default())
    }

    pub fn prologue_end(&self, function: Range<u64>) -> Option<u64> {
        self.skeleton
            .as_deref()
            .unwrap_or(self)
            .lines()
            .prologue_end(function)
    }

    pub fn place_at(&self, address: u64) -> Place {
        self.lines()
            .at(address)
            .map_or_else(Place::default, |row| Place {
                file: self.file(row.file.into()),
                line: Some(row.line).filter(|&line| line != 0),
            })
    }

    /// The place that a pair of attributes, such as `DW_AT_call_file` and `DW_AT_call_line`, gives.
    pub fn place_in(&self, entry: &Entry, file: gimli::DwAt, line: gimli::DwAt) -> Place {
        let file = match entry.attr_value(file) {
            Some(AttributeValue::FileIndex(index)) => self.file(index),
            _ => None,
        };
        Place {
            file,
            line: entry
                .attr(line)
                .and_then(|line| u32::try_from(line.udata_value()?).ok())
                .filter(|&line| line != 0),
        }
    }

    pub fn ranges(&self, entry: &Entry) -> gimli::Result<Vec<Range<u64>>> {
        let mut list = self.reference().die_ranges(entry)?;
        let mut ranges = Vec::new();
        for _ in 0..MAX_RANGES {
            let Some(range) = list.next()? else { break };
            if range.begin < range.end && is_live(&self.module, range.begin) {
                ranges.push(range.begin..range.end);
            }
        }
        Ok(ranges)
    }

    pub fn function_at(&self, address: u64) -> Option<UnitOffset> {
        covering(&self.outline().functions, address).next().copied()
    }

    /// The namespace, type or function that an entry lies in.
    pub fn scope_of(&self, entry: UnitOffset) -> Option<UnitOffset> {
        let scopes = &self.outline().scopes;
        scopes
            .binary_search_by_key(&entry, |&(inner, _)| inner)
            .ok()
            .map(|index| scopes[index].1)
    }

    fn outline(&self) -> &Outline {
        self.outline
            .get_or_init(|| self.or_warn(self.read_outline()))
    }

    fn read_outline(&self) -> gimli::Result<Outline> {
        let mut outline = Outline::default();
        let mut open: Vec<(isize, UnitOffset)> = Vec::new();
        let mut entries = self.unit.entries_raw(None)?;
        while !entries.is_empty() {
            let (offset, depth) = (entries.next_offset(), entries.next_depth());
            let Some(abbreviation) = entries.read_abbreviation()? else {
                continue;
            };
            entries.skip_attributes(abbreviation.attributes())?;
            while open.pop_if(|(outer, _)| *outer >= depth).is_some() {}
            if !SCOPES.contains(&abbreviation.tag()) {
                continue;
            }
            outline
                .scopes
                .extend(open.last().map(|&(_, outer)| (offset, outer)));
            open.push((depth, offset));
            if abbreviation
                .attributes()
                .iter()
                .any(|spec| spec.name() == dw::DW_AT_low_pc || spec.name() == dw::DW_AT_ranges)
            {
                let ranges = self.ranges(&self.unit.entry(offset)?).unwrap_or_default();
                outline
                    .functions
                    .extend(ranges.into_iter().map(|range| (range, offset)));
            }
        }
        outline.functions.sort_by_key(|(range, _)| range.start);
        Ok(outline)
    }

    pub fn body(&self, function: UnitOffset) -> Rc<Body> {
        Rc::clone(
            self.bodies
                .borrow_mut()
                .entry(function)
                .or_insert_with(|| Rc::new(self.or_warn(self.read_body(function)))),
        )
    }

    fn read_body(&self, function: UnitOffset) -> gimli::Result<Body> {
        let mut body = Body::default();
        let mut entries = self.unit.entries_raw(Some(function))?;
        // A function that is defined inside this one has code of its own.
        let mut nested_at = None;
        while !entries.is_empty() && (entries.next_depth() > 0 || entries.next_offset() == function)
        {
            let (offset, depth) = (entries.next_offset(), entries.next_depth());
            let Some(abbreviation) = entries.read_abbreviation()? else {
                continue;
            };
            entries.skip_attributes(abbreviation.attributes())?;
            nested_at = nested_at.filter(|&outer| depth > outer);
            match abbreviation.tag() {
                _ if nested_at.is_some() || depth == 0 => {}
                dw::DW_TAG_subprogram => nested_at = Some(depth),
                dw::DW_TAG_inlined_subroutine => {
                    body.inlined.extend(
                        self.ranges(&self.unit.entry(offset)?)?
                            .into_iter()
                            .map(|range| (range, offset)),
                    );
                }
                dw::DW_TAG_call_site | dw::DW_TAG_GNU_call_site => {
                    let entry = self.unit.entry(offset)?;
                    let value = entry
                        .attr_value(dw::DW_AT_call_return_pc)
                        .or_else(|| entry.attr_value(dw::DW_AT_low_pc));
                    body.calls.push((
                        value.map_or(Ok(None), |value| self.reference().attr_address(value))?,
                        offset,
                    ));
                }
                _ => {}
            }
        }
        Ok(body)
    }
}

/// The innermost namespace, type or function around any entry. It reads the unit up to there.
pub fn scope_around(unit: &Unit, entry: UnitOffset) -> Option<UnitOffset> {
    let mut open: Vec<(isize, UnitOffset)> = Vec::new();
    let mut entries = unit.unit.entries_raw(None).ok()?;
    loop {
        let (offset, depth) = (entries.next_offset(), entries.next_depth());
        while open.pop_if(|(outer, _)| *outer >= depth).is_some() {}
        if offset >= entry {
            return open.last().map(|&(_, scope)| scope);
        }
        if let Some(abbreviation) = entries.read_abbreviation().ok()? {
            entries.skip_attributes(abbreviation.attributes()).ok()?;
            open.extend(
                SCOPES
                    .contains(&abbreviation.tag())
                    .then_some((depth, offset)),
            );
        }
    }
}
