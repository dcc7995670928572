//! Massif's format, for `ms_print` and massif-visualizer: the heap over time, with trees of who had
//! allocated it.

use super::Selection;
use crate::analysis::names::Names;
use crate::model::{CellId, FunctionId};
use crate::profile::heap::{Heap, Snapshot};
use crate::profile::{Line, Profile};
use crate::text::printable;
use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::io::{Error, Result, Write};

/// Every so many snapshots, one has its tree. So have the peak and the last.
const DETAIL_EVERY: usize = 10;
/// As deep as Massif goes at most, and as small a share of the heap as it shows by default.
const MAX_DEPTH: usize = 200;
const THRESHOLD_PERCENT: u64 = 1;
/// What Massif calls the root of a tree.
const ROOT_TITLE: &str = "(heap allocation functions) malloc/new/new[], --alloc-fns, etc.";

pub fn write(selection: &Selection, out: &mut dyn Write) -> Result<()> {
    let profile = selection.profile;
    let Some(heap) = &profile.heap else {
        return Err(Error::other(
            "the heap was not tracked; massif needs a run with --heap",
        ));
    };
    writeln!(out, "desc: rtop --heap: {}", heap.method())?;
    writeln!(out, "cmd: {}", printable(&profile.run.command_line))?;
    writeln!(out, "time_unit: ms")?;

    let names = selection.whole_names();
    let snapshots = snapshots(selection, heap);
    // Of several that are equally high, the first is the peak.
    let peak =
        (0..snapshots.len()).min_by_key(|&index| Reverse(selection.live_bytes(&snapshots[index])));

    for (index, snapshot) in snapshots.iter().enumerate() {
        writeln!(out, "#-----------\nsnapshot={index}\n#-----------")?;
        writeln!(out, "time={}", snapshot.at / 1000)?;
        writeln!(out, "mem_heap_B={}", selection.live_bytes(snapshot))?;
        writeln!(out, "mem_heap_extra_B=0\nmem_stacks_B=0")?;

        let number = index + 1;
        if Some(index) == peak {
            writeln!(out, "heap_tree=peak")?;
            write_tree(selection, &names, snapshot, out)?;
        } else if number % DETAIL_EVERY == 0 || number == snapshots.len() {
            writeln!(out, "heap_tree=detailed")?;
            write_tree(selection, &names, snapshot, out)?;
        } else {
            writeln!(out, "heap_tree=empty")?;
        }
    }
    Ok(())
}

/// The heap's own snapshots with its start, its peak and its end, in the order of time.
fn snapshots(selection: &Selection, heap: &Heap) -> Vec<Snapshot> {
    let start = Snapshot {
        at: selection.profile.time().start,
        ..Snapshot::default()
    };
    let mut snapshots = vec![start];
    snapshots.extend_from_slice(&heap.snapshots);
    snapshots.extend([heap.peak(), heap.now()]);

    snapshots.sort_by_key(|snapshot| snapshot.at);
    snapshots.dedup_by_key(|snapshot| (snapshot.at, selection.live_bytes(snapshot)));
    snapshots
}

#[derive(Clone, Copy)]
struct Call<'a> {
    address: u64,
    line: &'a Line,
}

/// The rest of a stack, innermost first, and the bytes that were allocated with that stack.
#[derive(Clone, Copy)]
struct Branch<'a> {
    calls: &'a [Call<'a>],
    bytes: u64,
}

/// A child of a node: the branches that go on through one call.
struct Caller<'a> {
    call: Call<'a>,
    branches: Vec<Branch<'a>>,
    bytes: u64,
}

fn calls_of(profile: &Profile, cell: CellId) -> Vec<Call<'_>> {
    let locations = profile.code.locations_of(profile.cells[cell].stack);
    let calls = locations.flat_map(|location| {
        let address = location.address;
        location
            .lines
            .iter()
            .map(move |line| Call { address, line })
    });
    calls.take(MAX_DEPTH).collect()
}

/// Groups branches by their first call. The largest group comes first.
fn callers<'a>(branches: &[Branch<'a>]) -> Vec<Caller<'a>> {
    let mut callers: BTreeMap<(u64, FunctionId), Caller> = BTreeMap::new();
    for &Branch { calls, bytes } in branches {
        let Some((&call, rest)) = calls.split_first() else {
            continue;
        };
        let empty = Caller {
            call,
            branches: Vec::new(),
            bytes: 0,
        };
        let caller = callers
            .entry((call.address, call.line.function))
            .or_insert(empty);
        caller.branches.push(Branch { calls: rest, bytes });
        caller.bytes += bytes;
    }

    let mut callers: Vec<Caller> = callers.into_values().collect();
    callers.sort_by_key(|caller| Reverse(caller.bytes));
    callers
}

fn write_tree(
    selection: &Selection,
    names: &Names,
    snapshot: &Snapshot,
    out: &mut dyn Write,
) -> Result<()> {
    let profile = selection.profile;
    let cells = selection.live_cells(snapshot);
    let stacks: Vec<_> = cells
        .map(|(cell, bytes)| (calls_of(profile, cell), bytes))
        .collect();
    let branches: Vec<Branch> = stacks
        .iter()
        .map(|(calls, bytes)| Branch {
            calls,
            bytes: *bytes,
        })
        .collect();

    let threshold = selection.live_bytes(snapshot) / 100 * THRESHOLD_PERCENT;
    let mut writer = TreeWriter {
        profile,
        names,
        threshold,
        out,
    };
    writer.write_node(ROOT_TITLE, &branches, 0)
}

struct TreeWriter<'a> {
    profile: &'a Profile,
    names: &'a Names,
    /// Callers with fewer bytes than this share one line.
    threshold: u64,
    out: &'a mut dyn Write,
}

impl TreeWriter<'_> {
    fn write_node(&mut self, title: &str, branches: &[Branch], depth: usize) -> Result<()> {
        let callers = callers(branches);
        let large_count = callers.partition_point(|caller| caller.bytes >= self.threshold);
        let (large, small) = callers.split_at(large_count);

        let children = large.len() + usize::from(!small.is_empty());
        let bytes: u64 = branches.iter().map(|branch| branch.bytes).sum();
        writeln!(self.out, "{:depth$}n{children}: {bytes} {title}", "")?;

        for caller in large {
            self.write_node(&self.title(caller.call), &caller.branches, depth + 1)?;
        }
        if !small.is_empty() {
            self.write_small(small, depth + 1)?;
        }
        Ok(())
    }

    fn write_small(&mut self, callers: &[Caller], depth: usize) -> Result<()> {
        let bytes: u64 = callers.iter().map(|caller| caller.bytes).sum();
        let count = callers.len();
        let places = if count == 1 { "place," } else { "places, all" };
        writeln!(
            self.out,
            "{:depth$}n0: {bytes} in {count} {places} below massif's threshold \
             ({THRESHOLD_PERCENT}.00%)",
            ""
        )
    }

    fn title(&self, Call { address, line }: Call) -> String {
        let code = &self.profile.code;
        let place = code.file_and_line(line).unwrap_or_else(|| {
            let module = code.module_path(code.functions[line.function].module);
            format!("in {}", module.unwrap_or("???"))
        });
        format!(
            "0x{address:X}: {} ({})",
            self.names.of(line.function),
            printable(&place)
        )
    }
}
