//! What a report on memory comes to, and what it could not tell. docs/memory.md states the rules.

use super::allocators::GO_OBJECTS;
use super::attempts::MAX_PAUSE;
use super::glibc::Fault;
use super::overview;
use super::reading::Reading;
use super::report::{Amount, Heap, Report, RootKind, marked};
use super::text::{blocks, size};
use crate::analysis::findings::FindingKind;
use crate::text;

/// A part of the memory is a finding if it is at least one part in so many of it.
const LEAST_SHARE: u64 = 10;
const LEAST_BYTES: u64 = 1 << 20;

/// What a report does not keep.
pub struct Circumstances<'a> {
    pub reading: &'a Reading,
    /// Why the memory could not be read at all.
    pub read_error: Option<String>,
    pub has_run: bool,
    /// A bad header that no change under us explains.
    pub corruption: Option<Fault>,
    pub other_allocator: Option<&'static str>,
    /// The objects that a runtime keeps in memory of its own.
    pub runtime: Option<&'static str>,
    pub budget: u64,
    /// The program, if it has no debug information.
    pub bare_program: Option<String>,
}

impl Circumstances<'_> {
    pub fn findings(&self, report: &Report) -> Vec<(FindingKind, String)> {
        let corruption = self
            .corruption
            .map(|it| (FindingKind::Misuse, corruption(it)));
        let mut findings = Vec::from_iter(corruption);

        let mut parts = self.large_parts(report);
        let least = (report.total.bytes() / LEAST_SHARE).max(LEAST_BYTES);
        parts.retain(|&(bytes, _)| bytes >= least);
        parts.sort_by_key(|&(bytes, _)| std::cmp::Reverse(bytes));
        findings.extend(
            parts
                .into_iter()
                .map(|(_, text)| (FindingKind::Memory, text)),
        );

        let unknowns = self.unknowns(report).into_iter();
        findings.extend(unknowns.map(|text| (FindingKind::Unknown, text)));
        findings
    }

    /// What may be much of the memory, each with its resident bytes.
    fn large_parts(&self, report: &Report) -> Vec<(u64, String)> {
        let mut parts = Vec::new();
        let other = report.area(overview::OTHER);
        let outside = format!("{} is anonymous memory outside glibc's heap", size(other));
        match (self.other_allocator, self.runtime) {
            _ if self.read_error.is_some() || self.reading.is_incomplete => {}
            // What the walk has missed of the heap, as while it grows fast, is among that memory.
            _ if self.missed_of_arenas() > other / 2 => {}
            (Some(allocator), None) => parts.push((other, format!("{outside}, where {allocator} has its blocks"))),
            (_, Some(GO_OBJECTS)) => parts.push((
                other,
                format!("{outside}, where {GO_OBJECTS} are; `rstack --tasks --group` shows whether goroutines pile up"),
            )),
            (_, Some(objects)) => parts.push((other, format!("{outside}, where {objects} are"))),
            (None, None) => parts.push((
                other,
                format!("{outside}, as an allocator or a pool of the program's own has; `rtop --heap` shows who maps more"),
            )),
        }
        let Some(heap) = &report.heap else {
            return parts;
        };

        for holder in &heap.holders {
            let text = format!(
                "{} holds {}: {}",
                holder.root,
                in_blocks(holder.amount),
                holder.path
            );
            let whose = self.runtime.filter(|_| holder.kind == RootKind::Other);
            let whose = whose.map_or(String::new(), |objects| {
                format!("; {objects} are in that memory")
            });
            parts.push((holder.amount.resident_bytes, text + &whose));
        }
        parts.extend(lost(heap, false));
        parts.extend(lost(heap, true));
        parts.extend(free(heap));
        parts
    }

    fn unknowns(&self, report: &Report) -> Vec<String> {
        let reading = self.reading;
        let mut unknowns = Vec::new();
        match (&self.read_error, &report.heap) {
            (Some(why), _) => unknowns.push(format!(
                "the heap was not read, because the kernel does not tell which pages are resident: {why}"
            )),
            (None, None) if reading.is_incomplete => unknowns.push("no heap was found".into()),
            (None, None) => unknowns.push(
                "no heap was found: the process has not used glibc's malloc, and no symbol names another allocator".into(),
            ),
            (None, Some(heap)) if heap.arenas.is_none() => unknowns.push(unwalked(heap)),
            (None, Some(heap)) => unknowns.extend(self.gaps_in_walk(heap)),
        }

        if reading.seen.swapped > 0 {
            let swapped = size(reading.seen.swapped);
            unknowns.push(format!(
                "{swapped} is in swap and was left there, so its blocks and pointers are missing"
            ));
        }
        if reading.is_incomplete {
            unknowns.push("some memory is missing, as from a core that is cut short".into());
        }
        if self.has_run && report.paused_us > 0 {
            unknowns.push(if report.paused_us >= MAX_PAUSE.as_micros() as u64 {
                format!("the process was let go after {} s, before all was read", MAX_PAUSE.as_secs())
            } else {
                "a thread that a stop would harm was left asleep, and woke while the memory was read".into()
            });
        }
        unknowns
    }

    fn missed_of_arenas(&self) -> u64 {
        self.reading
            .system_bytes
            .saturating_sub(self.reading.walk.covered)
    }

    fn gaps_in_walk(&self, heap: &Heap) -> Vec<String> {
        let Reading {
            seen, system_bytes, ..
        } = self.reading;
        let mut gaps = Vec::new();

        if !seen.blocks.overflow.is_empty() {
            gaps.push(format!(
                "holders were not looked for, and cached blocks count as used: that would take more than \
                 the {} that can be spared here; try a core on another machine",
                size(self.budget)
            ));
        }
        if let Some(program) = &self.bare_program
            && heap.types.first().is_some_and(|it| {
                it.name.ends_with("-byte block") && it.resident_bytes >= Some(LEAST_BYTES)
            })
        {
            gaps.push(format!(
                "most blocks have no type, since {program} has no debug information; install its debug \
                 package, or give --debuginfo-path DIR"
            ));
        }
        let missing = self.missed_of_arenas();
        if missing > (system_bytes / 100).max(LEAST_BYTES).min(system_bytes / 2) {
            gaps.push(format!(
                "{} of what glibc's arenas have taken was not found, and is left out",
                size(missing)
            ));
        }
        let least = heap.used_bytes.unwrap_or(0) / 100;
        if let Some(bytes) = heap
            .inconsistent_bytes
            .filter(|&it| it > least && self.corruption.is_none())
        {
            gaps.push(format!(
                "{} of the heap changed while it was read, so who holds it is not known; --consistent pauses the process",
                size(bytes)
            ));
        }
        gaps
    }
}

fn corruption(
    Fault {
        address,
        value,
        after,
    }: Fault,
) -> String {
    let cause = match after {
        Some((start, length)) => {
            format!(", as after a write past the end of the {length}-byte block at {start:#x}")
        }
        None => String::new(),
    };
    format!("the heap is corrupt: the size of a chunk, at {address:#x}, reads {value:#x}{cause}")
}

fn in_blocks(amount: Amount) -> String {
    format!("{} in {}", size(amount.bytes), blocks(amount.blocks))
}

/// The blocks that nothing points to: those in doubt, or the others.
fn lost(heap: &Heap, is_doubted: bool) -> Option<(u64, String)> {
    let groups = || {
        heap.unreachable
            .iter()
            .filter(|it| it.doubt.is_some() == is_doubted)
    };
    let mut sum = Amount::default();
    groups().for_each(|group| sum += group.amount);

    let (largest, amount) = (groups().next()?, in_blocks(sum));
    let path = &largest.path;
    let text = match largest.doubt {
        None => format!("{amount} is leaked, since nothing points to it: {path}"),
        Some("unread") => {
            format!("{amount} is leaked, unless memory that was not read points to it: {path}")
        }
        Some(_) => format!(
            "{amount} is leaked, unless a register or a pointer that has just moved leads to it, which --consistent tells: {path}"
        ),
    };
    Some((sum.resident_bytes, text))
}

fn free(heap: &Heap) -> Option<(u64, String)> {
    let parts = [heap.stranded, heap.cached, heap.top].into_iter().flatten();
    let bytes = parts.map(|it| it.resident_bytes).sum();
    let text = format!(
        "{} is free but still resident in {} of glibc; malloc_trim(0) in the process would give back its whole pages",
        size(bytes),
        text::count(heap.arenas?, "arena")
    );
    Some((bytes, text))
}

fn unwalked(heap: &Heap) -> String {
    let mut text = format!(
        "{}'s blocks are not walked, so nothing tells used from free, or who holds them",
        heap.allocator
    );
    if let Some(most) = heap.types.first() {
        let (count, name) = (text::thousands(most.blocks), marked(&most.name, false));
        text += &format!(
            "; by vtables, the commonest class is {name}, with {count} objects, freed ones included"
        );
    }
    if heap.statistics.is_empty() {
        text += "; its own statistics need its debug information";
    }
    text + "; `rtop --heap` shows what grows"
}
