//! The blocks and anonymous mappings that are live, and what each site has allocated and freed
//! since the last report.

use super::by_address::ByAddress;
use super::functions::Family;
use super::{Report, Site};
use crate::model::heap::Amounts;
use crate::sys::Tid;
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;
use std::ops::Range;

/// The most live blocks that are tracked. Each takes about 50 bytes of our memory.
const MAX_BLOCKS: usize = 50_000_000;
/// No block is larger, whatever the target says.
const MAX_SIZE: u64 = 1 << 47;

#[derive(Clone, Copy)]
pub struct Block {
    pub size: u64,
    /// An index into [`Ledger::sites`].
    pub site: u32,
    /// How many blocks it stands for.
    pub objects: u32,
    /// `None` if it cannot be told.
    pub family: Option<Family>,
}

pub struct Ledger {
    interval: u64,
    pub blocks: ByAddress<Block>,
    /// The block that each thread is passing to `realloc`.
    pub resizing: FxHashMap<Tid, (u64, Block)>,
    /// By start: the end and the site.
    mappings: BTreeMap<u64, (u64, u32)>,
    pub sites: Vec<Site>,
    site_ids: FxHashMap<Site, u32>,
    changes: Vec<Amounts>,
    changed: Vec<u32>,
    live: u64,
    /// The most that a report has shown to be live.
    reported_peak: u64,
    random: fastrand::Rng,
}

impl Ledger {
    pub fn new(interval: u64) -> Ledger {
        let (blocks, resizing, mappings, sites, site_ids, changes, changed, random) =
            Default::default();
        Ledger {
            interval,
            blocks,
            resizing,
            mappings,
            sites,
            site_ids,
            changes,
            changed,
            live: 0,
            reported_peak: 0,
            random,
        }
    }

    pub fn site(&mut self, site: Site) -> u32 {
        *self.site_ids.entry(site).or_insert_with(|| {
            self.sites.push(site);
            self.changes.push(Amounts::default());
            self.sites.len() as u32 - 1
        })
    }

    fn change(&mut self, site: u32) -> &mut Amounts {
        let change = &mut self.changes[site as usize];
        if *change == Amounts::default() {
            self.changed.push(site);
        }
        change
    }

    /// How many blocks of this size there are for each that is sampled.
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

    /// Returns false if there was no room for it.
    pub fn allocate(&mut self, address: u64, size: u64, site: u32, family: Option<Family>) -> bool {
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
        let change = self.change(site);
        change.allocated = [
            change.allocated[0].saturating_add(bytes),
            change.allocated[1] + u64::from(objects),
        ];
        true
    }

    /// Enters a block as live. One that is still listed at its address was freed behind our back.
    pub fn enter(&mut self, address: u64, block: Block) {
        if let Some(stale) = self.blocks.insert(address, block) {
            self.count(&stale, -1);
        }
        self.count(&block, 1);
    }

    pub fn free(&mut self, address: u64) -> Option<Block> {
        self.blocks
            .remove(address)
            .inspect(|block| self.count(block, -1))
    }

    fn count(&mut self, block: &Block, sign: i64) {
        let (bytes, objects) = (
            sign * self.bytes(block) as i64,
            sign * i64::from(block.objects),
        );
        self.live = self.live.saturating_add_signed(bytes);
        let change = self.change(block.site);
        change.live = [
            change.live[0].saturating_add(bytes),
            change.live[1] + objects,
        ];
    }

    /// Whether the heap is larger than any report has shown it, by enough to be worth a report
    /// before it shrinks.
    pub fn is_at_peak(&self) -> bool {
        self.live > self.reported_peak + self.reported_peak / 128
    }

    pub fn map(&mut self, pages: Range<u64>, site: u32) {
        self.unmap(pages.clone());
        if !pages.is_empty() && pages.end <= MAX_SIZE {
            self.mappings.insert(pages.start, (pages.end, site));
            self.change(site).mapped += (pages.end - pages.start) as i64;
        }
    }

    /// Returns whether any of it was tracked.
    pub fn unmap(&mut self, pages: Range<u64>) -> bool {
        let before = self
            .mappings
            .range(..pages.end)
            .rev()
            .map(|(&start, &(end, site))| (start, end, site));
        let hit: Vec<_> = before
            .take_while(|&(_, end, _)| end > pages.start && !pages.is_empty())
            .collect();
        for &(start, end, site) in &hit {
            self.mappings.remove(&start);
            self.change(site).mapped -= (end.min(pages.end) - start.max(pages.start)) as i64;
            let rest = [start..pages.start, pages.end..end]
                .into_iter()
                .filter(|rest| !rest.is_empty());
            self.mappings
                .extend(rest.map(|rest| (rest.start, (rest.end, site))));
        }
        !hit.is_empty()
    }

    pub fn is_mapped(&self, address: u64) -> bool {
        self.mappings
            .range(..=address)
            .next_back()
            .is_some_and(|(_, &(end, _))| address < end)
    }

    /// What has changed since the last call.
    pub fn report(&mut self, at: u64) -> Report {
        self.reported_peak = self.reported_peak.max(self.live);
        let take = |site: u32| {
            (
                self.sites[site as usize],
                std::mem::take(&mut self.changes[site as usize]),
            )
        };
        Report::Changes(
            at,
            self.changed
                .drain(..)
                .map(take)
                .filter(|(_, change)| *change != Amounts::default())
                .collect(),
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn total(ledger: &mut Ledger) -> Amounts {
        let Report::Changes(_, changes) = ledger.report(0) else {
            unreachable!()
        };
        changes[0].1
    }

    #[test]
    fn a_mapping_can_be_unmapped_in_the_middle() {
        let mut ledger = Ledger::new(1);
        let site = ledger.site(Site { tid: 1, stack: 0 });
        ledger.map(0x1000..0x9000, site);
        assert!(
            ledger.unmap(0x3000..0x4000)
                && !ledger.unmap(0x3000..0x4000)
                && ledger.unmap(0x8000..0xf000)
        );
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
            let site = ledger.site(Site { tid: 1, stack: 0 });
            ledger.allocate(16, size, site, None);
            assert_eq!(total(&mut ledger).allocated[0], bytes);
        }
    }
}
