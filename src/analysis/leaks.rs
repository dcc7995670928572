//! The leaks of a profile, summed up by stack.

use super::growth::Blocks;
use crate::model::heap::{Doubt, Leak, ThreadStack};
use crate::model::{CellId, StackId};
use crate::profile::Profile;
use rustc_hash::FxHashSet;
use std::cmp::Reverse;
use std::collections::BTreeMap;

/// Unreachable blocks that were allocated with one stack.
pub struct LeakSite {
    pub stack: StackId,
    /// The blocks hang from another unreachable block.
    pub is_indirect: bool,
    pub doubt: Option<Doubt>,
    pub blocks: Blocks,
}

/// In each list the direct leaks come first, and among equals the largest.
pub struct Leaks {
    pub certain: Vec<LeakSite>,
    /// These blocks may still be in use.
    pub possible: Vec<LeakSite>,
}

/// The leaks that were allocated in these cells. Returns `None` if the run had no scan.
pub fn leaks(profile: &Profile, cells: &[CellId]) -> Option<Leaks> {
    let leaks = profile.heap.as_ref()?.leaks.as_ref()?;
    let chosen: FxHashSet<ThreadStack> = cells
        .iter()
        .map(|&cell| profile.cells[cell])
        .map(|cell| ThreadStack {
            thread: cell.thread,
            stack: cell.stack,
        })
        .collect();

    let mut sites = sum_by_stack(leaks.iter().filter(|leak| chosen.contains(&leak.site)));
    sites.sort_by_key(|site| (site.is_indirect, Reverse(site.blocks.bytes)));

    let (certain, possible) = sites.into_iter().partition(|site| site.doubt.is_none());
    Some(Leaks { certain, possible })
}

pub fn total(sites: &[LeakSite]) -> Blocks {
    let mut total = Blocks::default();
    for site in sites {
        add(&mut total, site.blocks.bytes, site.blocks.objects);
    }
    total
}

fn sum_by_stack<'a>(leaks: impl Iterator<Item = &'a Leak>) -> Vec<LeakSite> {
    let mut sites = BTreeMap::new();
    for leak in leaks {
        let empty = LeakSite {
            stack: leak.site.stack,
            is_indirect: leak.head.is_some(),
            doubt: leak.doubt,
            blocks: Blocks::default(),
        };
        let key = (empty.stack, empty.is_indirect, empty.doubt);
        let site = sites.entry(key).or_insert(empty);
        add(&mut site.blocks, leak.bytes, leak.objects);
    }
    sites.into_values().collect()
}

/// The sums saturate, since nothing limits the sizes of leaks in a recording.
fn add(sum: &mut Blocks, bytes: u64, objects: u64) {
    sum.bytes = sum.bytes.saturating_add(bytes);
    sum.objects = sum.objects.saturating_add(objects);
}
