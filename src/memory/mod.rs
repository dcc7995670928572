//! What the memory of a process is and who holds it, without injection. docs/memory.md has the method.
//!
//! | Step | Modules |
//! |---|---|
//! | One pass over the memory | `attempts`, `reading`, `pages`, `scanner`, `threads`, `glibc` |
//! | What it leaves | `blocks`, `pointers` |
//! | Who holds each block, and what it is | `roots`, `holders`, `trails`, `shapes` |
//! | The report | `overview`, `summary`, `allocators`, `findings`, `growth`, `report`, `text` |

mod allocators;
mod attempts;
mod blocks;
mod findings;
mod glibc;
mod growth;
mod holders;
mod overview;
mod pages;
mod pointers;
mod progress;
mod reading;
pub mod report;
mod roots;
mod scanner;
mod shapes;
mod summary;
pub mod text;
mod threads;
mod trails;

pub use progress::Progress;
pub use report::Report;

use crate::arch::WORD_SIZE as WORD;
use crate::module::{AddressSpace, Catalog, Placed};
use crate::symbol::Symbolizer;
use crate::sys::spare_memory;
use crate::target::Process;
use crate::target::maps::Mapping;
use crate::target::smaps::Usage;
use crate::{Error, Result};
use allocators::Allocator;
use attempts::Attempt;
use findings::Circumstances;
use pages::PageReader;
use reading::{Plan, Reading};
use report::{Footprint, Heap, TypeRow};
use shapes::Shapes;
use std::sync::Arc;
use summary::Summarizer;

/// Percentages of the bytes in use.
const NEGLIGIBLE: f64 = 1.0;
const MUCH: f64 = 10.0;

#[derive(Clone, Copy, Default)]
pub struct Options {
    /// The process is paused while it is read.
    pub consistent: bool,
    /// How many bytes of our own memory the blocks may take. By default it is half of what is spare.
    pub budget: Option<u64>,
}

/// `symbols` must come from [`Symbolizer::for_values`].
pub fn explain(
    process: &Arc<Process>,
    catalog: &Arc<Catalog>,
    symbols: &mut Symbolizer,
    options: Options,
    progress: &Progress,
) -> Result<Report> {
    progress.begin();
    spare_memory::offer_ourselves();
    let mut space = AddressSpace::new(Arc::clone(process), Arc::clone(catalog));
    let program = space.program();
    let mut modules = space.modules();
    modules.sort_by_key(|it| (Some(it) != program.as_ref(), it.module.is_libc()));

    let allocator = allocators::find(&modules);
    let may_be_glibc = |it: &&Placed| Some(*it) == program.as_ref() || it.module.is_libc();
    let budget = options.budget.or(spare_memory::bytes().map(|it| it / 2));
    let plan = Plan {
        libcs: modules.iter().rev().filter(may_be_glibc).cloned().collect(),
        counts_objects: allocator.is_some(),
        budget: budget.unwrap_or(u64::MAX),
        modules,
        program,
    };

    let mut explainer = Explainer {
        process,
        space,
        symbols,
        plan,
        allocator,
        progress,
        is_paused: options.consistent && process.can_run(),
        earlier_faults: Vec::new(),
        earlier_unheld: None,
    };
    explainer.settle()
}

struct Explainer<'a> {
    process: &'a Arc<Process>,
    space: AddressSpace,
    symbols: &'a mut Symbolizer,
    plan: Plan,
    allocator: Option<Allocator>,
    progress: &'a Progress,
    is_paused: bool,
    /// The bad headers of the attempt before.
    earlier_faults: Vec<glibc::Fault>,
    earlier_unheld: Option<holders::Unheld>,
}

impl Explainer<'_> {
    /// A change under us can make blocks look lost and headers look corrupt. So a process that has run
    /// and shows either is read again, and only what both readings show counts. A third reading
    /// replaces a second one that much has changed under.
    fn settle(&mut self) -> Result<Report> {
        let first = self.attempt()?;
        let is_clean = share_of(&first, |it| it.unreachable_bytes) < NEGLIGIBLE
            && self.earlier_faults.is_empty();
        if is_clean || first.consistent || self.is_paused {
            return Ok(first);
        }
        log::debug!("blocks seem lost or corrupt, so the memory is read again");

        let changed = |report: &Report| share_of(report, |it| it.inconsistent_bytes);
        let second = self.attempt()?;
        if changed(&second) < MUCH {
            return Ok(second);
        }
        let third = self.attempt()?;
        Ok(if changed(&third) < changed(&second) {
            third
        } else {
            second
        })
    }

    fn attempt(&mut self) -> Result<Report> {
        let process = self.process;
        let failure = format!("cannot read the memory of process {}", process.pid());
        let usages = overview::usages(process).map_err(Error::io(failure))?;
        let mut total = Usage::default();
        usages.iter().for_each(|(_, usage)| total += *usage);

        let Attempt {
            reading,
            has_run,
            paused,
        } = match self.is_paused {
            true => attempts::while_paused(process, &self.plan)?,
            false => attempts::while_running(process, &self.plan, total.anonymous, self.progress),
        };
        // All that a process has unmapped at its end would read as untouched.
        process.check_access()?;

        let read_error = reading.as_ref().err().map(crate::sys::reason);
        let reading = reading.unwrap_or_default();
        let mut report = self.report(&usages, &reading, has_run);
        report.total = Footprint::new(total, process.has_all_memory());
        report.paused_us = paused.as_micros() as u64;

        let earlier = std::mem::replace(&mut self.earlier_faults, reading.walk.faults.clone());
        let mut faults = reading.walk.faults.iter();
        let program = self.plan.program.as_ref();
        let bare_program = program.filter(|it| !self.symbols.has_debug_info(&it.module));
        let circumstances = Circumstances {
            reading: &reading,
            read_error,
            has_run,
            corruption: faults.find(|it| !has_run || earlier.contains(it)).copied(),
            other_allocator: self.allocator.as_ref().map(|it| it.name),
            runtime: allocators::runtime_in(&self.plan.modules),
            budget: self.plan.budget,
            bare_program: bare_program.map(|it| crate::text::file_name(&it.module.name).to_owned()),
        };
        report.findings = circumstances.findings(&report);
        Ok(report)
    }

    fn report(&mut self, usages: &[(Mapping, Usage)], reading: &Reading, has_run: bool) -> Report {
        let mut report = Report {
            total: Footprint::new(Usage::default(), false),
            mappings: overview::areas(self.process, usages, reading),
            heap: None,
            growth: None,
            consistent: !has_run,
            paused_us: 0,
            findings: Vec::new(),
        };
        let Ok(reader) = PageReader::open(self.process) else {
            return report;
        };

        let first_words = &reading.seen.first_words;
        let mut shapes = Shapes::new(&reader, &mut self.space, self.symbols, first_words);
        if reading.arena_count.is_some() {
            let summarizer = Summarizer {
                process: self.process,
                modules: &self.plan.modules,
                reading,
                shapes: &mut shapes,
                unheld: &mut self.earlier_unheld,
                has_run,
            };
            report.heap = Some(summarizer.heap(self.progress));
        }

        // A program can have both. The one with less memory is only mentioned.
        if let Some(allocator) = &self.allocator
            && report.area(overview::OTHER)
                >= report.area(overview::HEAP) * u64::from(report.heap.is_some())
        {
            let types = counted_objects(reading, &mut shapes);
            report.heap = Some(Heap {
                allocator: allocator.name,
                types,
                statistics: allocator.statistics(&reader, self.symbols),
                ..Heap::default()
            });
        }
        report
    }
}

/// A figure of the heap, as a percentage of what is in use.
fn share_of(report: &Report, figure: fn(&Heap) -> Option<u64>) -> f64 {
    let heap = report.heap.as_ref();
    let [part, used] = [heap.and_then(figure), heap.and_then(|it| it.used_bytes)];
    crate::text::percent(part.unwrap_or(0), used.unwrap_or(0))
}

/// The classes whose vtables have been seen. Each is a guess, since a freed object may keep its own.
fn counted_objects(reading: &Reading, shapes: &mut Shapes) -> Vec<TypeRow> {
    let mut rows = Vec::new();
    for (&word, &count) in &reading.seen.address_counts {
        if let Some(class) = shapes.class(word) {
            let bytes = shapes.object_size(class).map(|it| it.saturating_mul(count));
            rows.push(TypeRow {
                name: shapes.label(shapes.label_of(class)).name.clone(),
                guessed: true,
                blocks: count,
                bytes,
                resident_bytes: bytes,
            });
        }
    }
    rows.sort_by_cached_key(|row| (std::cmp::Reverse(row.blocks), row.name.clone()));
    rows
}
