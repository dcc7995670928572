//! One function's cost by source line and by instruction.

use super::Report;
use crate::arch::code;
use crate::elf::Svma;
use crate::module::{Catalog, Module};
use crate::profile::{Id, Location};
use crate::text::{self, percent, printable};
use crate::unwind::cfi::Cfi;
use crate::{Error, Result};
use std::collections::BTreeMap;
use std::io::{self, Read, Write};
use std::ops::Range;
use std::sync::Arc;

/// How many functions one name may stand for.
const MAX_FUNCTIONS: usize = 8;
const MAX_SOURCE: u64 = 16 << 20;
const MAX_CODE: u64 = 4 << 20;
/// A printed listing that is longer than this shows only `CONTEXT` lines around each that has a
/// cost.
const WHOLE_LISTING: usize = 60;
const CONTEXT: usize = 3;

#[derive(Clone, Copy, Default)]
pub struct Cost {
    pub own: u64,
    pub total: u64,
}

pub struct Row {
    pub cost: Cost,
    /// The line's number, or the instruction's address.
    pub number: u64,
    /// It starts with that number, and is safe to print.
    pub text: String,
}

pub struct Listing {
    /// Safe to print.
    pub title: String,
    pub rows: Vec<Row>,
}

pub struct Annotation {
    /// The function's total.
    pub whole: u64,
    /// One for each source file.
    pub sources: Vec<Listing>,
    pub instructions: Option<Listing>,
}

/// The functions with samples that a name stands for: exactly, or failing that as a part of theirs.
pub fn find(report: &Report, name: &str) -> Result<Vec<Id>> {
    let (functions, names) = (&report.profile.functions, report.whole_names());
    let rows = crate::profile::flat::Flat::new(&report.tree(&[report.metric], false)).rows;
    let sampled = || {
        rows.iter()
            .filter_map(|row| Some((row.label, functions.get(row.label as usize)?)))
    };
    let mut found: Vec<Id> = sampled()
        .filter(|(id, function)| {
            [function.name.as_str(), &function.short_name, names.of(*id)].contains(&name)
        })
        .map(|(id, _)| id)
        .collect();
    if found.is_empty() {
        found = sampled()
            .filter(|(_, function)| function.name.contains(name))
            .map(|(id, _)| id)
            .collect();
    }
    match found.len() {
        0 => Err(Error::Other(format!(
            "no function named \"{name}\" has samples of {}",
            report.metric_name()
        ))),
        1..=MAX_FUNCTIONS => Ok(found),
        count => Err(Error::Other(format!(
            "\"{name}\" is part of the names of {count} functions; give more of it"
        ))),
    }
}

pub fn write(
    report: &Report,
    functions: &[Id],
    catalog: &Catalog,
    out: &mut dyn Write,
) -> io::Result<()> {
    let names = report.whole_names();
    let (metric, all) = (
        report.metric_name(),
        report.profile.sum(report.metric, &report.cells),
    );
    for &function in functions {
        let Annotation {
            whole,
            sources,
            instructions,
        } = annotate(report, function, CONTEXT as u64, catalog);
        let (name, amount, share) = (
            names.of(function),
            report.amount(whole as f64),
            percent(whole, all),
        );
        writeln!(
            out,
            "{name}: {amount} of {metric}, {share:.1}% of all; percentages below are of this function's"
        )?;
        for Listing { title, rows } in sources.iter().chain(&instructions) {
            writeln!(out, "\n  SELF%  TOTAL%  {title}")?;
            listing(rows, whole, out)?;
        }
        writeln!(out)?;
    }
    Ok(())
}

/// The source reaches `margin` lines beyond the first and the last that have a cost.
pub fn annotate(report: &Report, function: Id, margin: u64, catalog: &Catalog) -> Annotation {
    let profile = report.profile;
    let mut by_line: BTreeMap<Id, BTreeMap<u64, Cost>> = BTreeMap::new();
    let (mut by_address, mut whole) = (BTreeMap::<u64, Cost>::new(), 0);
    for &cell in &report.cells {
        let value = profile.value(report.metric, cell);
        // Of a recursion, the innermost call is the one that is executing.
        let position = |location: &Location| {
            location
                .lines
                .iter()
                .position(|line| line.function == function)
        };
        let mut locations = profile
            .locations_of(profile.cells[cell].stack)
            .map(|id| &profile.locations[id as usize])
            .enumerate();
        let Some((depth, location, index)) = locations
            .find_map(|(depth, location)| Some((depth, location, position(location)?)))
            .filter(|_| value > 0)
        else {
            continue;
        };
        let add = |cost: &mut Cost, is_own: bool| {
            (cost.own, cost.total) = (cost.own + value * u64::from(is_own), cost.total + value)
        };
        if let Some((file, line)) = location.lines[index].file.zip(location.lines[index].line) {
            add(
                by_line
                    .entry(file)
                    .or_default()
                    .entry(line.into())
                    .or_default(),
                depth + index == 0,
            );
        }
        add(by_address.entry(location.address).or_default(), depth == 0);
        whole += value;
    }
    let of_file = |(&file, costs): (&Id, _)| {
        let path = &profile.files[file as usize];
        Listing {
            title: printable(path).into(),
            rows: source(path, costs, margin),
        }
    };
    let module = profile.functions[function as usize]
        .module
        .map(|id| &profile.modules[id as usize]);
    let instructions = module
        .filter(|module| module.path != crate::profile::KERNEL)
        .map(|module| {
            let code = catalog.code_of(module.path.as_ref(), module.build_id.as_deref());
            let remark = code.as_ref().map_or(
                " (no file of this build was found, so there are no instructions; try --sysroot)",
                |_| "",
            );
            Listing {
                title: format!("{}{remark}", printable(&module.path)),
                rows: instructions(code.as_ref(), by_address),
            }
        });
    Annotation {
        whole,
        sources: by_line.iter().map(of_file).collect(),
        instructions,
    }
}

/// From a little before the first line with a cost to a little after the last. Without the file,
/// just those lines.
fn source(path: &str, costs: &BTreeMap<u64, Cost>, margin: u64) -> Vec<Row> {
    let mut bytes = Vec::new();
    let _ = crate::sys::fs::open_regular(path.as_ref())
        .and_then(|file| file.take(MAX_SOURCE).read_to_end(&mut bytes));
    let text = text::from_bytes(bytes.strip_prefix(b"\xef\xbb\xbf").unwrap_or(&bytes));
    let (first, last) = (
        costs.keys().next().copied().unwrap_or(0),
        costs.keys().next_back().copied().unwrap_or(0),
    );
    if (text.lines().count() as u64) < last {
        return costs
            .iter()
            .map(|(&number, &cost)| Row {
                cost,
                number,
                text: format!("{number:>6}  (the source is not here)"),
            })
            .collect();
    }
    let shown = (1_u64..)
        .zip(text.lines())
        .filter(|(line, _)| (first.saturating_sub(margin)..=last + margin).contains(line));
    shown
        .map(|(number, text)| Row {
            cost: costs.get(&number).copied().unwrap_or_default(),
            number,
            text: format!(
                "{number:>6}  {}",
                text::fit(&printable(&text.replace('\t', "    ")), 200)
            ),
        })
        .collect()
}

/// The functions that the addresses lie in. An inlined function has several.
fn instructions(module: Option<&Arc<Module>>, mut costs: BTreeMap<u64, Cost>) -> Vec<Row> {
    let (mut lines, cfi) = (Vec::new(), module.map(Cfi::new));
    while let Some((&address, &cost)) = costs.first_key_value() {
        let bounds = |module: &Module| -> Option<Range<u64>> {
            let by_go = || Some(module.go()?.function(Svma(address))?.range);
            by_go()
                .or_else(|| cfi.as_ref()?.function(Svma(address)))
                .or_else(|| Some(module.symbols().at(Svma(address)).next()?.range()))
        };
        if let Some((module, range)) = module.and_then(|module| Some((module, bounds(module)?))) {
            let bytes = crate::elf::clipped(
                module.elf.bytes_at(Svma(range.start)),
                0,
                (range.end - range.start).min(MAX_CODE),
            );
            for (place, text, target) in code::disassemble(bytes, range.start) {
                // A caller's address lies in the last byte of its call.
                let cost = costs.extract_if(place.clone(), |_, _| true).fold(
                    Cost::default(),
                    |sum, (_, cost)| Cost {
                        own: sum.own + cost.own,
                        total: sum.total + cost.total,
                    },
                );
                let callee = target
                    .filter(|target| !range.contains(target))
                    .and_then(|target| module.symbols().at(Svma(target)).next());
                let callee = callee.map(|symbol| {
                    format!(
                        "  <{}>",
                        printable(&crate::symbol::name::shorten(
                            &crate::symbol::name::demangle(symbol.name())
                        ))
                    )
                });
                lines.push(Row {
                    cost,
                    number: place.start,
                    text: format!("{:>8x}  {text}{}", place.start, callee.unwrap_or_default()),
                });
            }
        }
        if costs.remove(&address).is_some() {
            lines.push(Row {
                cost,
                number: address,
                text: format!("{address:>8x}"),
            });
        }
    }
    lines
}

fn listing(lines: &[Row], whole: u64, out: &mut dyn Write) -> io::Result<()> {
    let is_near_cost = |index: usize| {
        lines[index.saturating_sub(CONTEXT)..lines.len().min(index + CONTEXT + 1)]
            .iter()
            .any(|row| row.cost.total > 0)
    };
    let share = |value| {
        if value == 0 {
            String::new()
        } else {
            format!("{:.1}%", percent(value, whole))
        }
    };
    for (index, Row { cost, text, .. }) in lines.iter().enumerate() {
        if lines.len() <= WHOLE_LISTING || is_near_cost(index) {
            writeln!(
                out,
                "{:>7} {:>7}  {text}",
                share(cost.own),
                share(cost.total)
            )?;
        } else if index == 0 || is_near_cost(index - 1) {
            writeln!(out, "{:>23}", "...")?;
        }
    }
    Ok(())
}
