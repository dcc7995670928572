//! One function's cost by source line and by instruction.

use crate::arch::code;
use crate::elf::{self, Svma};
use crate::model::record::ModuleRecord;
use crate::model::{CellId, FileId, FunctionId, MetricId, StackId};
use crate::module::{Catalog, Module};
use crate::profile::{KERNEL, Profile};
use crate::symbol::{name, source};
use crate::text::printable;
use crate::unwind::cfi::Cfi;
use std::collections::BTreeMap;
use std::ops::Range;

/// The most bytes that are read of a function's code.
const MAX_CODE: u64 = 4 << 20;

#[derive(Clone, Copy, Default)]
pub struct Cost {
    pub own: u64,
    pub total: u64,
}

impl Cost {
    fn add(&mut self, value: u64, is_own: bool) {
        self.total += value;
        if is_own {
            self.own += value;
        }
    }
}

/// Costs by line number, or by address.
type Costs = BTreeMap<u64, Cost>;

/// A line of source, or an instruction.
pub struct Row {
    pub cost: Cost,
    /// The line's number, or the instruction's address.
    pub number: u64,
    /// The text starts with that number, and is safe to print.
    pub text: String,
}

pub struct Listing {
    /// The title is safe to print.
    pub title: String,
    pub rows: Vec<Row>,
}

pub struct Annotation {
    /// The function's total.
    pub whole: u64,
    /// One listing for each source file.
    pub sources: Vec<Listing>,
    /// `None` for a function that is not in a module's file.
    pub instructions: Option<Listing>,
}

/// Where within one function a metric was spent.
pub struct FunctionCosts {
    function: FunctionId,
    whole: u64,
    by_line: BTreeMap<FileId, Costs>,
    by_address: Costs,
}

impl FunctionCosts {
    pub fn new(
        profile: &Profile,
        cells: &[CellId],
        metric: MetricId,
        function: FunctionId,
    ) -> FunctionCosts {
        let mut costs = FunctionCosts {
            function,
            whole: 0,
            by_line: BTreeMap::new(),
            by_address: Costs::new(),
        };
        for &cell in cells {
            let value = profile.value(metric, cell);
            if value > 0 {
                costs.add_cell(profile, cell, value);
            }
        }
        costs
    }

    /// Has the function's lines in a stack listed, though they may have no cost.
    pub fn include_lines_of(&mut self, profile: &Profile, stack: StackId) {
        let lines = profile.code.lines_of(stack);
        for line in lines.filter(|line| line.function == self.function) {
            if let (Some(file), Some(number)) = (line.file, line.line) {
                self.by_line
                    .entry(file)
                    .or_default()
                    .entry(number.into())
                    .or_default();
            }
        }
    }

    /// Of a recursion, only the innermost call counts, since that is the one that is executing.
    fn add_cell(&mut self, profile: &Profile, cell: CellId, value: u64) {
        let locations = profile.code.locations_of(profile.cells[cell].stack);
        for (depth, location) in locations.enumerate() {
            let mut lines = location.lines.iter().enumerate();
            let Some((inlined, line)) = lines.find(|(_, line)| line.function == self.function)
            else {
                continue;
            };

            // An instruction of an inlined callee is this function's own, but its line is not.
            if let (Some(file), Some(number)) = (line.file, line.line) {
                let lines = self.by_line.entry(file).or_default();
                let cost = lines.entry(number.into()).or_default();
                cost.add(value, depth == 0 && inlined == 0);
            }
            let cost = self.by_address.entry(location.address).or_default();
            cost.add(value, depth == 0);
            self.whole += value;
            return;
        }
    }

    /// Reads the function's source and code. The source reaches `margin` lines beyond the first and
    /// the last that have a cost.
    pub fn annotate(self, profile: &Profile, margin: u64, catalog: &Catalog) -> Annotation {
        let code = &profile.code;
        let module = code.functions[self.function].module;
        let module = module.map(|module| &code.modules[module]);
        let module = module.filter(|module| module.path != KERNEL);
        let instructions = module.map(|it| instruction_listing(it, self.by_address, catalog));

        // A script is no source of its interpreter.
        let module = module.filter(|_| code.functions[self.function].script.is_none());
        let sources = self.by_line.iter().map(|(&file, costs)| {
            let path = &code.files[file];
            let lines = source::lines_in_recorded(module, path, catalog);
            Listing {
                title: printable(path).into(),
                rows: source_rows(&lines, costs, margin),
            }
        });
        Annotation {
            whole: self.whole,
            sources: sources.collect(),
            instructions,
        }
    }
}

/// If the file is missing or too short to be the right one, only the lines with a cost are listed.
fn source_rows(lines: &[String], costs: &Costs, margin: u64) -> Vec<Row> {
    let first = costs.keys().next().copied().unwrap_or(0);
    let last = costs.keys().next_back().copied().unwrap_or(0);
    let row = |number: u64, text: &str| Row {
        cost: costs.get(&number).copied().unwrap_or_default(),
        number,
        text: format!("{number:>6}  {text}"),
    };

    if (lines.len() as u64) < last {
        return costs
            .keys()
            .map(|&number| row(number, "(the source is not here); try --source-path"))
            .collect();
    }

    let shown = first.saturating_sub(margin)..=last + margin;
    let numbered = (1..).zip(lines);
    let numbered = numbered.filter(|(number, _)| shown.contains(number));
    numbered.map(|(number, line)| row(number, line)).collect()
}

fn instruction_listing(module: &ModuleRecord, mut costs: Costs, catalog: &Catalog) -> Listing {
    let path = printable(&module.path);
    let Some(file) = catalog.code_of(module.path.as_ref(), module.build_id.as_deref()) else {
        return Listing {
            title: format!(
                "{path} (no file of this build was found, so there are no instructions; \
                 try --sysroot)"
            ),
            rows: costs
                .into_iter()
                .map(|(address, cost)| bare_address(address, cost))
                .collect(),
        };
    };

    // Each function that has one of the addresses is listed. An inlined function lies in several.
    let cfi = Cfi::new(&file);
    let mut rows = Vec::new();
    while let Some(&address) = costs.keys().next() {
        if let Some(function) = function_bounds(&file, &cfi, Svma(address)) {
            disassemble(&file, function, &mut costs, &mut rows);
        }
        if let Some(cost) = costs.remove(&address) {
            rows.push(bare_address(address, cost));
        }
    }
    Listing {
        title: path.into(),
        rows,
    }
}

/// The row of an address whose instruction is not known.
fn bare_address(address: u64, cost: Cost) -> Row {
    Row {
        cost,
        number: address,
        text: format!("{address:>8x}"),
    }
}

fn function_bounds(module: &Module, cfi: &Cfi, address: Svma) -> Option<Range<u64>> {
    if let Some(function) = module.go().and_then(|go| go.function(address)) {
        return Some(function.range);
    }
    if let Some(range) = cfi.function(address) {
        return Some(range);
    }
    Some(module.symbols().at(address).next()?.range())
}

/// Adds a row for each instruction of a function, and moves the costs within it to those rows.
fn disassemble(module: &Module, function: Range<u64>, costs: &mut Costs, rows: &mut Vec<Row>) {
    let length = (function.end - function.start).min(MAX_CODE);
    let bytes = elf::clipped(module.elf.bytes_at(Svma(function.start)), 0, length);

    for (addresses, instruction, target) in code::disassemble(bytes, function.start) {
        // A caller's address lies in the last byte of its call, so all bytes are looked up.
        let mut cost = Cost::default();
        for (_, part) in costs.extract_if(addresses.clone(), |_, _| true) {
            cost.own += part.own;
            cost.total += part.total;
        }

        let mut text = format!("{:>8x}  {instruction}", addresses.start);
        if let Some(target) = target
            && !function.contains(&target)
            && let Some(symbol) = module.symbols().at(Svma(target)).next()
        {
            let callee = name::shorten(&name::demangle(symbol.name()));
            text += &format!("  <{}>", printable(&callee));
        }
        rows.push(Row {
            cost,
            number: addresses.start,
            text,
        });
    }
}
