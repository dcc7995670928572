//! Which tracked blocks nothing points to. Any aligned word counts as a pointer, also into the middle of a block.
//!
//! Blocks that we do not know of cannot be told from other memory, so all memory outside the tracked blocks is a root.
//! A leak may thus be missed, through a stale pointer there.

use super::Site;
use super::ledger::{Block, Ledger};
use super::pause::{Granules, Scan};
use crate::module::Placed;
use rustc_hash::FxHashMap;
use std::ops::Range;

/// A larger block may have had a mapping of its own, whose place is then anyone's.
const MAX_TRUSTED_FREE: u64 = 128 << 10;

/// Sorted ranges that do not overlap.
struct Ranges(Vec<Range<u64>>);

impl Ranges {
    fn new(ranges: impl Iterator<Item = Range<u64>>) -> Ranges {
        let mut ranges: Vec<_> = ranges.collect();
        ranges.sort_unstable_by_key(|range| range.start);
        ranges.dedup_by(|next, kept| {
            let overlaps = next.start <= kept.end;
            kept.end = if overlaps { kept.end.max(next.end) } else { kept.end };
            overlaps
        });
        Ranges(ranges)
    }

    fn has(&self, address: u64) -> bool {
        self.0.get(self.0.partition_point(|range| range.end <= address)).is_some_and(|range| range.start <= address)
    }
}

struct Graph<'a> {
    /// By address.
    blocks: Vec<(u64, Block)>,
    pointers: &'a [(u64, u64)],
}

impl Graph<'_> {
    fn holder(&self, address: u64) -> Option<usize> {
        let index = self.blocks.partition_point(|&(start, _)| start <= address).checked_sub(1)?;
        (address - self.blocks[index].0 < self.blocks[index].1.size.max(1)).then_some(index)
    }

    fn targets(&self, index: usize) -> impl Iterator<Item = usize> {
        let (start, block) = self.blocks[index];
        let own = &self.pointers[self.pointers.partition_point(|&(at, _)| at < start)..];
        own.iter().take_while(move |&&(at, _)| at - start < block.size).filter_map(|&(_, value)| self.holder(value))
    }

    /// Gives `mark` to a block and to all that it leads to, as far as they have none.
    fn spread(&self, from: usize, mark: usize, marks: &mut [Option<usize>]) {
        let mut open = vec![from];
        while let Some(index) = open.pop() {
            if marks[index].is_none() {
                marks[index] = Some(mark);
                open.extend(self.targets(index).filter(|&target| marks[target].is_none()));
            }
        }
    }
}

/// `freed` is memory that is known to be free, so that pointers in it count for nothing.
pub fn find(
    scan: &Scan,
    ledger: &Ledger,
    granules: &Granules,
    freed: impl Iterator<Item = Range<u64>>,
    libc: Placed,
) -> Vec<(Site, Option<Site>, u64, u64)> {
    const REACHABLE: usize = usize::MAX;
    // Pointers to a block that came after the granules were chosen have not been collected.
    let known = ledger
        .blocks
        .iter()
        .filter(|&(start, block)| granules.has(start) && granules.has(start.saturating_add(block.size)));
    let mut blocks: Vec<(u64, Block)> = known.map(|(start, &block)| (start, block)).collect();
    blocks.sort_unstable_by_key(|&(start, _)| start);
    let graph = Graph { blocks, pointers: &scan.pointers };
    let is_resizing = |range: &Range<u64>| ledger.resizing.values().any(|&(address, _)| address == range.start);
    let freed = Ranges::new(freed.filter(|range| range.end - range.start < MAX_TRUSTED_FREE && !is_resizing(range)));
    let foreign = Ranges::new(scan.foreign.iter().cloned());
    let of_libc =
        Ranges::new(
            libc.module.elf.segments.iter().filter(|segment| segment.is_load()).map(|segment| {
                libc.bias.wrapping_add(segment.address)..libc.bias.wrapping_add(segment.addresses().end)
            }),
        );
    let mut marks = vec![None; graph.blocks.len()];
    for &(at, value) in &scan.pointers {
        let Some(target) = graph.holder(value).filter(|&target| marks[target].is_none()) else { continue };
        let (offset, size) = (value - graph.blocks[target].0, graph.blocks[target].1.size);
        // glibc points to a free chunk by its header, which shares its first word with the block before.
        let is_chunk_header = offset > 0 && offset % 16 == 0 && size - offset <= 8 && of_libc.has(at);
        let is_dead = freed.has(at) && !foreign.has(at) && !ledger.is_mapped(at);
        if !is_chunk_header && !is_dead && graph.holder(at).is_none() {
            graph.spread(target, REACHABLE, &mut marks);
        }
    }
    let leaked: Vec<usize> = (0..marks.len()).filter(|&index| marks[index].is_none()).collect();
    let mut is_held = vec![false; marks.len()];
    leaked.iter().for_each(|&index| graph.targets(index).for_each(|target| is_held[target] |= target != index));
    // What is left after the blocks that nothing holds hangs from cycles.
    for &head in leaked.iter().filter(|&&index| !is_held[index]).chain(&leaked) {
        graph.spread(head, head, &mut marks);
    }
    let mut sums: FxHashMap<(Site, Option<Site>), (u64, u64)> = FxHashMap::default();
    for index in leaked {
        let (block, site_of) =
            (&graph.blocks[index].1, |index: usize| ledger.sites[graph.blocks[index].1.site as usize]);
        let sum = sums.entry((site_of(index), marks[index].filter(|&head| head != index).map(site_of))).or_default();
        *sum = (sum.0.saturating_add(ledger.bytes(block)), sum.1 + u64::from(block.objects));
    }
    sums.into_iter().map(|((site, head), (bytes, objects))| (site, head, bytes, objects)).collect()
}
