//! The heap's part of the text report and of the JSON.

use super::Report;
use super::leaks::blocks;
use crate::profile::growth::{self, Site};
use crate::profile::heap::{
    ALLOC_OBJECTS, ALLOC_SPACE, Heap, INUSE_OBJECTS, INUSE_SPACE, MMAP_SPACE, Misuse, MisuseKind,
};
use crate::profile::names::Names;
use crate::profile::{Id, select};
use crate::text::{self, printable, size, thousands};
use serde_json::{Value, json};
use std::io::{Result, Write};

/// How many sites the text shows in each table and the JSON in all, and how many calls a stack of
/// the text has.
const SITES: usize = 10;
const JSON_SITES: usize = 1000;
const DEPTH: usize = 12;

fn sum(report: &Report, heap: &Heap, which: Id) -> u64 {
    report.profile.sum(heap.metric(which), &report.cells)
}

fn peak(report: &Report, heap: &Heap) -> u64 {
    let cells = heap.highest().cells.into_iter();
    cells
        .filter(|(cell, _)| report.cells.binary_search(cell).is_ok())
        .map(|(_, bytes)| bytes)
        .sum()
}

pub fn write(report: &Report, names: &Names, out: &mut dyn Write) -> Result<()> {
    let profile = report.profile;
    let Some(heap) = &profile.heap else {
        return Ok(());
    };
    let stack = |out: &mut dyn Write, stack: Id| {
        let mut lines = profile.lines_of(stack).take(DEPTH).enumerate();
        lines.try_for_each(|(number, line)| {
            writeln!(out, "      #{number:<2} {}", names.line(profile, line))
        })
    };
    for misuse in &heap.misuses {
        writeln!(out, "\nHeap misuse: {}", printable(&misuse.title()))?;
        for (what, (thread, id)) in misuse.places() {
            let thread = &profile.threads[thread as usize];
            writeln!(
                out,
                "  {what} by LWP {} \"{}\"",
                thread.tid,
                printable(&thread.name)
            )?;
            stack(out, id)?;
        }
    }
    if heap.is_checked && heap.misuses.is_empty() {
        writeln!(out, "\nNo double free and no mismatched free was seen")?;
    }
    if let Some(all) = &heap.leaks {
        super::leaks::write(report, all, heap.suppressed_bytes, stack, out)?;
    }
    let total = |which| sum(report, heap, which);
    writeln!(out, "\nHeap: {}", heap.method())?;
    let sites = growth::sites(profile, &report.cells);
    if sites.is_empty() {
        return writeln!(
            out,
            "  No allocation was seen: the program made none or too few to sample, or has an allocator of its own"
        );
    }
    let (live, allocated) = (
        blocks(total(INUSE_SPACE), total(INUSE_OBJECTS)),
        blocks(total(ALLOC_SPACE), total(ALLOC_OBJECTS)),
    );
    writeln!(
        out,
        "  in use: {live}; peak: {}; allocated: {allocated}",
        size(peak(report, heap) as f64)
    )?;
    heap.warning()
        .map_or(Ok(()), |warning| writeln!(out, "  {warning}"))?;
    writeln!(
        out,
        "{:>13} {:>10} {:>10} {:>10}  SITE",
        "GROWTH", "IN USE", "BLOCKS", "ALLOCATED"
    )?;
    let mut shown: Vec<&Site> = sites.iter().filter(|site| site.allocated[1] > 0).collect();
    let count = shown.len();
    shown.truncate(SITES);
    for site in shown {
        let (growth, [live, allocated]) = (
            text::rate(site.growth),
            [site.live[0], site.allocated[0]].map(|bytes| size(bytes as f64)),
        );
        let gist = names.gist(profile, site.stack, 2);
        writeln!(
            out,
            "{growth:>13} {live:>10} {:>10} {allocated:>10}  {gist}",
            thousands(site.live[1])
        )?;
    }
    super::more(out, count, SITES, "site")?;
    if total(MMAP_SPACE) > 0 {
        writeln!(
            out,
            "  Anonymous mmap, apart from the allocator's: {}",
            size(total(MMAP_SPACE) as f64)
        )?;
    }
    for (gist, bytes) in select::ranked(
        sites
            .iter()
            .filter(|site| site.mapped > 0)
            .map(|site| (names.gist(profile, site.stack, 2), site.mapped)),
    )
    .iter()
    .take(SITES)
    {
        writeln!(out, "{:>24}  {gist}", size(*bytes as f64))?;
    }
    Ok(())
}

/// `frames` gives a stack's frames.
pub fn json(report: &Report, frames: impl Fn(Id) -> Value) -> Value {
    let profile = report.profile;
    let Some(heap) = &profile.heap else {
        return Value::Null;
    };
    let site = |site: &Site| {
        json!({
            "growth_per_s": site.growth.round(),
            "inuse_space": site.live[0],
            "inuse_objects": site.live[1],
            "alloc_space": site.allocated[0],
            "alloc_objects": site.allocated[1],
            "mmap_space": site.mapped,
            "frames": frames(site.stack),
        })
    };
    let place = |place: Option<(Id, Id)>| {
        place.map(|(thread, stack)| json!({"tid": profile.threads[thread as usize].tid, "frames": frames(stack)}))
    };
    let misuse = |misuse: &Misuse| {
        let (kind, with) = match &misuse.kind {
            MisuseKind::DoubleFree => ("double-free", [None; 2]),
            MisuseKind::Mismatch {
                allocated_with,
                freed_with,
            } => ("mismatch", [Some(allocated_with), Some(freed_with)]),
        };
        json!({
            "kind": kind,
            "address": format!("{:#x}", misuse.address),
            "size": misuse.size,
            "allocated_with": with[0],
            "freed_with": with[1],
            "allocated": place(misuse.allocated),
            "first_free": place(misuse.first_free),
            "free": place(Some(misuse.free)),
        })
    };
    json!({
        "interval": heap.interval,
        "from_start": heap.is_from_start,
        "dropped_allocations": heap.dropped_allocations,
        "dropped_frees": heap.dropped_frees,
        "peak_space": peak(report, heap),
        "sites": growth::sites(profile, &report.cells).iter().take(JSON_SITES).map(site).collect::<Value>(),
        "leaks": heap.leaks.as_ref().map(|all| super::leaks::json(report, all, false, &frames)),
        "possible_leaks": heap.leaks.as_ref().map(|all| super::leaks::json(report, all, true, &frames)),
        "suppressed_space": heap.suppressed_bytes,
        "misuses": heap.is_checked.then(|| heap.misuses.iter().map(misuse).collect::<Value>()),
    })
}
