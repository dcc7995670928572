//! The heap's part of the text report: misuse, leaks, and allocation sites.

use super::parts::{thread_title, write_omitted, write_stack};
use crate::analysis::growth::{self, Blocks, Site};
use crate::analysis::leaks::{self, LeakSite, Leaks};
use crate::analysis::names::Names;
use crate::analysis::sums::ranked;
use crate::export::Selection;
use crate::model::StackId;
use crate::model::metric::HeapMetric;
use crate::profile::Profile;
use crate::profile::heap::Heap;
use crate::text::{self, printable, size, thousands};
use std::io::{Result, Write};

/// How many sites each table shows, and how many of those that have only possibly leaked.
const SITES: usize = 10;
const POSSIBLE_LEAKS: usize = 3;

pub fn write(selection: &Selection, names: &Names, out: &mut dyn Write) -> Result<()> {
    let profile = selection.profile;
    let Some(heap) = &profile.heap else {
        return Ok(());
    };
    let section = Section {
        selection,
        profile,
        heap,
        names,
    };

    section.write_misuses(out)?;
    if let Some(leaks) = leaks::leaks(profile, &selection.cells) {
        section.write_leaks(&leaks, out)?;
    }

    writeln!(out, "\nHeap: {}", heap.method())?;
    let sites = growth::sites(profile, &selection.cells);
    if sites.is_empty() {
        return writeln!(
            out,
            "  No allocation was seen: the program made none or too few to sample, or has an \
             allocator of its own"
        );
    }
    section.write_totals(out)?;
    section.write_sites(&sites, out)?;
    section.write_mappings(&sites, out)
}

/// "1.5 KiB in 3 blocks".
fn describe(Blocks { bytes, objects }: Blocks) -> String {
    let noun = if objects == 1 { "block" } else { "blocks" };
    format!("{} in {} {noun}", size(bytes as f64), thousands(objects))
}

struct Section<'a> {
    selection: &'a Selection<'a>,
    profile: &'a Profile,
    heap: &'a Heap,
    names: &'a Names,
}

impl Section<'_> {
    fn sum(&self, metric: HeapMetric) -> u64 {
        self.profile.heap_sum(metric, &self.selection.cells)
    }

    fn brief_stack(&self, site: &Site) -> String {
        self.names.brief_stack(self.profile, site.stack, 2)
    }

    fn write_stack(&self, stack: StackId, out: &mut dyn Write) -> Result<()> {
        write_stack(self.profile, self.names, stack, out)
    }

    fn write_misuses(&self, out: &mut dyn Write) -> Result<()> {
        for misuse in &self.heap.misuses {
            writeln!(out, "\nHeap misuse: {}", printable(&misuse.title()))?;
            for (what, site) in misuse.steps() {
                let thread = thread_title(&self.profile.threads[site.thread]);
                writeln!(out, "  {what} by {thread}")?;
                self.write_stack(site.stack, out)?;
            }
            if misuse.kind.change().is_some() && misuse.writer.is_none() {
                writeln!(
                    out,
                    "  could not tell who wrote it: no later block of this place was written to \
                     while it was watched"
                )?;
            }
        }

        if self.heap.is_checked && self.heap.misuses.is_empty() {
            let strays = match (self.heap.strays.after_free, self.heap.strays.overflow) {
                (true, true) => {
                    "; nor a write to a freed block of up to 64 KiB, or to a block's tail"
                }
                (true, false) => "; nor a write to a freed block of up to 64 KiB",
                (false, true) => "; nor a write to a block's tail",
                (false, false) => "",
            };
            writeln!(
                out,
                "\nNo double free and no mismatched free was seen{strays}"
            )?;
        }
        Ok(())
    }

    fn write_leaks(&self, leaks: &Leaks, out: &mut dyn Write) -> Result<()> {
        let total = describe(leaks::total(&leaks.certain));
        write!(out, "\nLeaks: {total} that nothing reachable points to")?;
        if !self.heap.is_from_start {
            write!(out, ", among those allocated since the attach")?;
        }
        if self.heap.suppressed_bytes > 0 {
            write!(
                out,
                "; {} suppressed",
                size(self.heap.suppressed_bytes as f64)
            )?;
        }
        writeln!(out)?;
        self.write_leak_sites(&leaks.certain, SITES, out)?;

        if !leaks.possible.is_empty() {
            let total = describe(leaks::total(&leaks.possible));
            writeln!(
                out,
                "\nPossibly leaked: {total} that the program may still reach"
            )?;
            self.write_leak_sites(&leaks.possible, POSSIBLE_LEAKS, out)?;
        }
        Ok(())
    }

    fn write_leak_sites(&self, sites: &[LeakSite], most: usize, out: &mut dyn Write) -> Result<()> {
        for site in sites.iter().take(most) {
            let remark = match site.doubt {
                Some(_) if site.is_indirect => ", held only by other such blocks".into(),
                Some(doubt) => format!(": {}", doubt.explanation()),
                None if site.is_indirect => ", held only by other leaked blocks".into(),
                None => String::new(),
            };
            writeln!(out, "  {}{remark}", describe(site.blocks))?;
            self.write_stack(site.stack, out)?;
        }
        write_omitted(sites.len(), most, "site", out)
    }

    fn write_totals(&self, out: &mut dyn Write) -> Result<()> {
        let live = describe(Blocks {
            bytes: self.sum(HeapMetric::InuseSpace),
            objects: self.sum(HeapMetric::InuseObjects),
        });
        let allocated = describe(Blocks {
            bytes: self.sum(HeapMetric::AllocSpace),
            objects: self.sum(HeapMetric::AllocObjects),
        });
        let peak = size(self.selection.live_bytes(&self.heap.peak()) as f64);
        writeln!(
            out,
            "  in use: {live}; peak: {peak}; allocated: {allocated}"
        )?;

        if let Some(warning) = self.heap.warning() {
            writeln!(out, "  {warning}")?;
        }
        Ok(())
    }

    fn write_sites(&self, sites: &[Site], out: &mut dyn Write) -> Result<()> {
        writeln!(
            out,
            "{:>13} {:>10} {:>10} {:>10}  SITE",
            "GROWTH", "IN USE", "BLOCKS", "ALLOCATED"
        )?;

        let allocating: Vec<&Site> = sites
            .iter()
            .filter(|site| site.allocated.objects > 0)
            .collect();
        for site in allocating.iter().take(SITES) {
            let growth = text::rate(site.trend.rate);
            let live = size(site.live.bytes as f64);
            let blocks = thousands(site.live.objects);
            let allocated = size(site.allocated.bytes as f64);
            let stack = self.brief_stack(site);
            writeln!(
                out,
                "{growth:>13} {live:>10} {blocks:>10} {allocated:>10}  {stack}"
            )?;
        }
        write_omitted(allocating.len(), SITES, "site", out)
    }

    fn write_mappings(&self, sites: &[Site], out: &mut dyn Write) -> Result<()> {
        let total = self.sum(HeapMetric::MmapSpace);
        if total == 0 {
            return Ok(());
        }
        writeln!(
            out,
            "  Anonymous mmap, apart from the allocator's: {}",
            size(total as f64)
        )?;

        let mapping = sites.iter().filter(|site| site.mapped > 0);
        let mapping: Vec<_> = mapping.map(|site| (self.brief_stack(site), site)).collect();
        let by_stack = ranked(mapping.iter().map(|(stack, site)| (stack, site.mapped)));
        for (stack, bytes) in by_stack.into_iter().take(SITES) {
            let alike = mapping.iter().filter(|(other, _)| other == stack);
            let growth = text::rate(alike.map(|(_, site)| site.mapped_trend.rate).sum());
            writeln!(out, "{growth:>13} {:>10}  {stack}", size(bytes as f64))?;
        }
        Ok(())
    }
}
