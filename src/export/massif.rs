//! Massif's format, for `ms_print` and massif-visualizer: the heap over time, with trees of who had
//! allocated it.

use super::Report;
use crate::profile::heap::Snapshot;
use crate::profile::names::Names;
use crate::profile::{Id, Line, Profile};
use crate::text::printable;
use rustc_hash::{FxHashMap, FxHashSet};
use std::io::{Error, Result, Write};

/// Every so many snapshots, one has its tree. So have the peak and the last.
const DETAIL_EVERY: usize = 10;
/// As deep as Massif goes at most, and as small a share of the heap as it shows by default.
const MAX_DEPTH: usize = 200;
const THRESHOLD_PERCENT: u64 = 1;

/// The rest of a stack, innermost first, with each call's address, and the bytes allocated there.
type Branch<'a> = (&'a [(u64, &'a Line)], u64);

pub fn write(report: &Report, out: &mut dyn Write) -> Result<()> {
    let profile = report.profile;
    let heap = profile.heap.as_ref().ok_or(Error::other(
        "the heap was not tracked; massif needs a run with --heap",
    ))?;
    writeln!(out, "desc: rtop --heap: {}", heap.method())?;
    writeln!(
        out,
        "cmd: {}\ntime_unit: ms",
        printable(&profile.run.command_line)
    )?;
    let chosen: FxHashSet<usize> = report.cells.iter().copied().collect();
    let cells = |snapshot: &Snapshot| {
        snapshot
            .cells
            .iter()
            .copied()
            .filter(|(cell, _)| chosen.contains(cell))
            .collect::<Vec<_>>()
    };
    let total = |snapshot: &Snapshot| cells(snapshot).iter().map(|(_, bytes)| bytes).sum::<u64>();
    let (start, peak, last) = (
        Snapshot {
            at: profile.time().start,
            cells: Vec::new(),
        },
        heap.highest(),
        heap.now(),
    );
    let mut snapshots: Vec<&Snapshot> = [&start]
        .into_iter()
        .chain(&heap.snapshots)
        .chain([&peak, &last])
        .collect();
    snapshots.sort_by_key(|snapshot| snapshot.at);
    snapshots.dedup_by_key(|snapshot| (snapshot.at, total(snapshot)));
    let highest = (0..snapshots.len())
        .rev()
        .max_by_key(|&index| total(snapshots[index]));
    let names = report.whole_names();
    for (index, snapshot) in snapshots.iter().enumerate() {
        let (bytes, time) = (total(snapshot), snapshot.at / 1000);
        writeln!(
            out,
            "#-----------\nsnapshot={index}\n#-----------\ntime={time}"
        )?;
        writeln!(
            out,
            "mem_heap_B={bytes}\nmem_heap_extra_B=0\nmem_stacks_B=0"
        )?;
        let is_detailed = index % DETAIL_EVERY == DETAIL_EVERY - 1 || index + 1 == snapshots.len();
        let kind = if Some(index) == highest {
            "peak"
        } else if is_detailed {
            "detailed"
        } else {
            "empty"
        };
        writeln!(out, "heap_tree={kind}")?;
        if kind != "empty" {
            let calls = |cell: usize| {
                let locations = profile
                    .locations_of(profile.cells[cell].stack)
                    .map(|id| &profile.locations[id as usize]);
                let calls = locations.flat_map(|location| {
                    location.lines.iter().map(|line| (location.address, line))
                });
                calls.take(MAX_DEPTH).collect::<Vec<_>>()
            };
            let stacks: Vec<_> = cells(snapshot)
                .into_iter()
                .map(|(cell, bytes)| (calls(cell), bytes))
                .collect();
            let branches = stacks
                .iter()
                .map(|(calls, bytes)| (&calls[..], *bytes))
                .collect();
            let title = "(heap allocation functions) malloc/new/new[], --alloc-fns, etc.";
            Tree {
                profile,
                names: &names,
                whole: bytes,
                out,
            }
            .node(title, branches, 0)?;
        }
    }
    Ok(())
}

struct Tree<'a> {
    profile: &'a Profile,
    names: &'a Names,
    whole: u64,
    out: &'a mut dyn Write,
}

impl Tree<'_> {
    fn node(&mut self, title: &str, branches: Vec<Branch>, depth: usize) -> Result<()> {
        let sum = |branches: &[Branch]| branches.iter().map(|(_, bytes)| bytes).sum::<u64>();
        let mut callers: FxHashMap<(u64, Id), (&Line, Vec<Branch>)> = FxHashMap::default();
        for &(calls, bytes) in &branches {
            if let Some((&(address, line), rest)) = calls.split_first() {
                callers
                    .entry((address, line.function))
                    .or_insert((line, Vec::new()))
                    .1
                    .push((rest, bytes));
            }
        }
        let mut callers: Vec<_> = callers
            .into_iter()
            .map(|(key, (line, rest))| (sum(&rest), key, line, rest))
            .collect();
        callers.sort_by_key(|&(bytes, key, ..)| (std::cmp::Reverse(bytes), key));
        let small = callers.split_off(
            callers.partition_point(|(bytes, ..)| *bytes >= self.whole / 100 * THRESHOLD_PERCENT),
        );
        writeln!(
            self.out,
            "{:depth$}n{}: {} {title}",
            "",
            callers.len() + small.len().min(1),
            sum(&branches)
        )?;
        for (_, (address, _), line, rest) in callers {
            let module = self
                .profile
                .module_path(self.profile.functions[line.function as usize].module);
            let place = match self.profile.file(line.file).zip(line.line) {
                Some((file, number)) => format!("{}:{number}", crate::text::file_name(file)),
                None => format!("in {}", module.unwrap_or("???")),
            };
            self.node(
                &format!(
                    "0x{address:X}: {} ({})",
                    self.names.of(line.function),
                    printable(&place)
                ),
                rest,
                depth + 1,
            )?;
        }
        if !small.is_empty() {
            let (bytes, count) = (
                small.iter().map(|(bytes, ..)| bytes).sum::<u64>(),
                small.len(),
            );
            let places = if count == 1 {
                "place,".into()
            } else {
                "places, all".to_owned()
            };
            writeln!(
                self.out,
                "{:depth$} n0: {bytes} in {count} {places} below massif's threshold ({THRESHOLD_PERCENT}.00%)",
                ""
            )?;
        }
        Ok(())
    }
}
