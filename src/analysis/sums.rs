//! Simple sums over some of a profile's cells.

use crate::model::frame::End;
use crate::model::metric::WALL;
use crate::model::{CellId, LocationId, MetricId, StackId, Table};
use crate::profile::{KERNEL, Profile};
use rustc_hash::FxHashMap;
use std::hash::Hash;

/// Sums the values of equal keys, drops the zeros, and puts the largest first. Equal sums are in
/// the order of their keys.
pub fn ranked<K: Ord + Hash>(values: impl IntoIterator<Item = (K, u64)>) -> Vec<(K, u64)> {
    let mut sums = FxHashMap::default();
    for (key, value) in values {
        if value > 0 {
            *sums.entry(key).or_insert(0) += value;
        }
    }

    let mut sums: Vec<(K, u64)> = sums.into_iter().collect();
    sums.sort_by(|(key, sum), (other_key, other_sum)| {
        other_sum.cmp(sum).then_with(|| key.cmp(other_key))
    });
    sums
}

/// A metric by the [`End::code`] of the stacks, the commonest first.
pub fn by_end<'a>(profile: &'a Profile, cells: &[CellId], metric: MetricId) -> Vec<(&'a str, u64)> {
    let code = &profile.code;
    // For each stack, the innermost location that says why it is cut, or else its outermost.
    let mut ends: Table<StackId, LocationId> = Table::default();
    for stack in code.stacks.iter() {
        let is_cut = code.locations[stack.location].cut.is_some();
        let caller = stack.caller().filter(|_| !is_cut);
        ends.push(caller.map_or(stack.location, |caller| ends[caller]));
    }

    let end_of = |cell: CellId| {
        let end = &code.locations[ends[profile.cells[cell].stack]];
        end.cut.as_deref().unwrap_or(End::Root.code())
    };
    ranked(
        cells
            .iter()
            .map(|&cell| (end_of(cell), profile.value(metric, cell))),
    )
}

/// As [`by_end`], without the stacks that reach their root.
pub fn by_cut<'a>(profile: &'a Profile, cells: &[CellId], metric: MetricId) -> Vec<(&'a str, u64)> {
    let mut ends = by_end(profile, cells, metric);
    ends.retain(|&(end, _)| end != End::Root.code());
    ends
}

/// The time of waits by the code of their kind, the longest first.
pub fn by_kind_of_wait(profile: &Profile, cells: &[CellId]) -> Vec<(&'static str, u64)> {
    ranked(cells.iter().filter_map(|&cell| {
        let object = profile.waits.object_of(profile.cells[cell].state)?;
        Some((object.kind.code(), profile.value(WALL, cell)))
    }))
}

/// How much of a metric fell in the kernel.
pub fn in_kernel(profile: &Profile, cells: &[CellId], metric: MetricId) -> u64 {
    let mut sum = 0;
    for &cell in cells {
        let location = profile.code.innermost_location(profile.cells[cell].stack);
        if profile.code.module_path(location.module) == Some(KERNEL) {
            sum += profile.value(metric, cell);
        }
    }
    sum
}
