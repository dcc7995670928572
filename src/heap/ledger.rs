//! The blocks and anonymous mappings that are live, and what each site has allocated and freed
//! since the last report.

use super::Site;
use super::by_address::ByAddress;
use super::hookable::Family;
use crate::model::heap::Amounts;
use crate::sys::Tid;
use rustc_hash::{FxHashMap, FxHashSet};
use std::collections::BTreeMap;
use std::ops::Range;

/// The most live blocks that are tracked. Each takes about 50 bytes of our memory.
const MAX_BLOCKS: usize = 50_000_000;
/// No block is larger, and no mapping ends higher, whatever the target says.
const MAX_SIZE: u64 = crate::arch::USER_ADDRESS_LIMIT;
/// A new peak is worth a report if it exceeds the last by one part in this many.
const PEAK_RESOLUTION: u64 = 128;

/// A [`Site`] by the order in which the ledger met it.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct SiteId(u32);

#[derive(Clone, Copy)]
pub struct Block {
    pub size: u64,
    pub site: SiteId,
    /// How many blocks it stands for.
    pub objects: u32,
    /// `None` if it cannot be told.
    pub family: Option<Family>,
}

/// A block that has been passed to `realloc`. It counts as freed, and comes back if that fails.
#[derive(Clone, Copy)]
pub struct Resizing {
    pub address: u64,
    pub block: Block,
}

/// The pages that an unmapping has cut out, each with the site that had mapped them.
pub type Unmapped = Vec<(Range<u64>, SiteId)>;

#[derive(Clone, Copy)]
struct AnonymousMapping {
    end: u64,
    site: SiteId,
}

#[derive(Default)]
pub struct Ledger {
    /// The mean number of bytes between samples.
    interval: u64,
    pub blocks: ByAddress<Block>,
    pub resizing: FxHashMap<Tid, Resizing>,
    /// The numbers of the stacks that have had a block freed behind our back.
    pub freed_unseen: FxHashSet<u32>,
    /// By their starts.
    mappings: BTreeMap<u64, AnonymousMapping>,
    sites: Vec<Site>,
    site_ids: FxHashMap<Site, SiteId>,
    /// For each site, what has not been reported yet.
    changes: Vec<Amounts>,
    /// The sites that may have something in `changes`.
    changed: Vec<SiteId>,
    live_bytes: u64,
    /// The most that a report has shown to be live.
    reported_peak: u64,
    random: fastrand::Rng,
}

impl Ledger {
    pub fn new(interval: u64) -> Ledger {
        Ledger {
            interval,
            ..Ledger::default()
        }
    }

    pub fn site_id(&mut self, site: Site) -> SiteId {
        *self.site_ids.entry(site).or_insert_with(|| {
            self.sites.push(site);
            self.changes.push(Amounts::default());
            SiteId(self.sites.len() as u32 - 1)
        })
    }

    pub fn site(&self, id: SiteId) -> Site {
        self.sites[id.0 as usize]
    }

    fn change(&mut self, site: SiteId) -> &mut Amounts {
        let change = &mut self.changes[site.0 as usize];
        if *change == Amounts::default() {
            self.changed.push(site);
        }
        change
    }

    /// How many blocks of this size there are for each that is sampled. The agent counts a block as
    /// one byte more than its size, so its chance is `1 - exp(-(size + 1) / interval)`.
    fn scale(&self, size: u64) -> f64 {
        -1.0 / (-((size + 1) as f64) / self.interval as f64).exp_m1()
    }

    /// How many bytes a block stands for.
    pub fn bytes(&self, block: &Block) -> u64 {
        if self.interval == 1 {
            block.size
        } else {
            (block.size as f64 * self.scale(block.size)).round() as u64
        }
    }

    /// Enters a new block. Returns false if there was no room for it.
    pub fn allocate(
        &mut self,
        address: u64,
        size: u64,
        site: SiteId,
        family: Option<Family>,
    ) -> bool {
        if self.blocks.len() >= MAX_BLOCKS || size > MAX_SIZE {
            return false;
        }

        // Rounding at random keeps the estimate unbiased.
        let objects = if self.interval == 1 {
            1
        } else {
            (self.scale(size) + self.random.f64()) as u32
        };
        let block = Block {
            size,
            site,
            objects,
            family,
        };
        self.enter(address, block);

        let bytes = self.bytes(&block);
        let [allocated_bytes, allocated_objects] = &mut self.change(site).allocated;
        *allocated_bytes = allocated_bytes.saturating_add(bytes);
        *allocated_objects += u64::from(objects);
        true
    }

    /// Enters a block as live. One that is still listed at its address was freed behind our back.
    pub fn enter(&mut self, address: u64, block: Block) {
        if let Some(stale) = self.blocks.insert(address, block) {
            self.count_live(&stale, -1);
            self.freed_unseen.insert(self.site(stale.site).stack);
        }
        self.count_live(&block, 1);
    }

    pub fn free(&mut self, address: u64) -> Option<Block> {
        let block = self.blocks.remove(address)?;
        self.count_live(&block, -1);
        Some(block)
    }

    /// Adds a block to what is live if `sign` is 1, and takes it off if that is -1.
    fn count_live(&mut self, block: &Block, sign: i64) {
        let bytes = sign * self.bytes(block) as i64;
        self.live_bytes = self.live_bytes.saturating_add_signed(bytes);

        let [live_bytes, live_objects] = &mut self.change(block.site).live;
        *live_bytes = live_bytes.saturating_add(bytes);
        *live_objects += sign * i64::from(block.objects);
    }

    /// Whether the heap is larger than any report has shown it, by enough to be worth a report
    /// before it shrinks.
    pub fn is_at_peak(&self) -> bool {
        self.live_bytes > self.reported_peak + self.reported_peak / PEAK_RESOLUTION
    }

    /// Enters an anonymous mapping, in place of whatever was there.
    pub fn map(&mut self, pages: Range<u64>, site: SiteId) {
        self.unmap(pages.clone());

        let Range { start, end } = pages;
        if start < end && end <= MAX_SIZE {
            self.mappings.insert(start, AnonymousMapping { end, site });
            self.change(site).mapped += (end - start) as i64;
        }
    }

    /// Cuts pages out of the mappings. Returns those that were tracked.
    pub fn unmap(&mut self, pages: Range<u64>) -> Unmapped {
        if pages.is_empty() {
            return Unmapped::new();
        }
        let downwards = self.mappings.range(..pages.end).rev();
        let overlapping: Vec<_> = downwards
            .take_while(|(_, mapping)| mapping.end > pages.start)
            .map(|(&start, &mapping)| (start, mapping))
            .collect();

        let mut unmapped = Unmapped::new();
        for (start, AnonymousMapping { end, site }) in overlapping {
            self.mappings.remove(&start);
            let cut = start.max(pages.start)..end.min(pages.end);
            self.change(site).mapped -= (cut.end - cut.start) as i64;
            unmapped.push((cut, site));

            for Range { start, end } in [start..pages.start, pages.end..end] {
                if start < end {
                    self.mappings.insert(start, AnonymousMapping { end, site });
                }
            }
        }
        unmapped
    }

    /// Takes out all blocks and mappings, since their program is gone.
    pub fn clear(&mut self) {
        let blocks = std::mem::take(&mut self.blocks);
        blocks
            .iter()
            .for_each(|(_, block)| self.count_live(block, -1));
        self.unmap(0..MAX_SIZE);
    }

    pub fn is_mapped(&self, address: u64) -> bool {
        let below = self.mappings.range(..=address).next_back();
        below.is_some_and(|(_, mapping)| address < mapping.end)
    }

    /// What has changed since the last call.
    pub fn take_changes(&mut self) -> Vec<(Site, Amounts)> {
        self.reported_peak = self.reported_peak.max(self.live_bytes);

        let mut changes = Vec::new();
        for SiteId(index) in self.changed.drain(..) {
            let change = std::mem::take(&mut self.changes[index as usize]);
            if change != Amounts::default() {
                changes.push((self.sites[index as usize], change));
            }
        }
        changes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn total(ledger: &mut Ledger) -> Amounts {
        ledger.take_changes()[0].1
    }

    #[test]
    fn a_mapping_can_be_unmapped_in_the_middle() {
        let mut ledger = Ledger::new(1);
        let site = ledger.site_id(Site { tid: 1, stack: 0 });
        ledger.map(0x1000..0x9000, site);

        assert_eq!(ledger.unmap(0x3000..0x4000).len(), 1);
        assert_eq!(ledger.unmap(0x3000..0x4000).len(), 0);
        assert_eq!(ledger.unmap(0x8000..0xf000)[0].0, 0x8000..0x9000);
        assert_eq!(
            [0x2fff, 0x3000, 0x4000, 0x8000].map(|at| ledger.is_mapped(at)),
            [true, false, true, false]
        );
        assert_eq!(total(&mut ledger).mapped, 0x6000);
    }

    #[test]
    fn a_sample_stands_for_the_interval_or_for_itself() {
        for (size, bytes) in [(4095, 1_050_369), (64 << 20, 64 << 20)] {
            let mut ledger = Ledger::new(1 << 20);
            let site = ledger.site_id(Site { tid: 1, stack: 0 });
            ledger.allocate(16, size, site, None);
            assert_eq!(total(&mut ledger).allocated[0], bytes);
        }
    }
}
