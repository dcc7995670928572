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

/// How often a process is read whose changes may have spoilt the answer.
const MAX_ATTEMPTS: usize = 3;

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
}

impl Explainer<'_> {
    /// A change under us can make blocks look lost and headers look corrupt. So a process that has
    /// run and shows either is read again, until two readings agree. The cleanest one counts.
    fn settle(&mut self) -> Result<Report> {
        let mut best = self.attempt()?;
        for _ in 1..MAX_ATTEMPTS {
            let (used, doubtful) = used_and_doubtful(&best);
            let is_clean = doubtful <= used / 100 && self.earlier_faults.is_empty();
            if is_clean || best.consistent || self.is_paused {
                break;
            }
            log::debug!("{doubtful} bytes are lost or inconsistent, so the memory is read again");

            let next = self.attempt()?;
            let (_, now) = used_and_doubtful(&next);
            let does_agree = now.abs_diff(doubtful) <= doubtful / 4;
            if does_agree || now < doubtful {
                best = next;
            }
            if does_agree {
                break;
            }
        }
        Ok(best)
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

fn used_and_doubtful(report: &Report) -> (u64, u64) {
    let figure = |pick: fn(&Heap) -> Option<u64>| report.heap.as_ref().and_then(pick).unwrap_or(0);
    let doubtful = figure(|it| it.unreachable_bytes) + figure(|it| it.inconsistent_bytes);
    (figure(|it| it.used_bytes), doubtful)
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
