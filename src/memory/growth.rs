//! What has grown from one report to a later one.

use super::report::{Change, Growth, Report, marked};
use super::text::size;
use crate::analysis::findings::FindingKind;
use rustc_hash::FxHashMap;

/// A smaller rise is no finding.
const LEAST_RISE: i64 = 256 << 10;

/// The name, the bytes and the blocks of each row of a list.
type Rows = Vec<(String, u64, Option<u64>)>;

impl Report {
    /// `first` was taken so many seconds before.
    pub fn compare_with(&mut self, first: &Report, seconds: f64) {
        let compare = |rows: fn(&Report) -> Rows| changes(rows(first), rows(self));
        let growth = Growth {
            seconds,
            rss_bytes: self.total.bytes() as i64 - first.total.bytes() as i64,
            mappings: compare(areas),
            types: compare(types),
            holders: compare(holders),
        };

        if let Some(text) = self.rise(&growth) {
            self.findings.push((FindingKind::Growing, text));
            self.findings.sort_by_key(|&(kind, _)| kind);
        }
        self.growth = Some(growth);
    }

    fn rise(&self, growth: &Growth) -> Option<String> {
        let is_large = |it: &&Change| it.bytes >= LEAST_RISE.max(growth.rss_bytes / 4);
        let by = |it: &Change| format!("by {} in {:.1} s", size(it.bytes as u64), growth.seconds);

        if let Some(holder) = growth.holders.first().filter(is_large) {
            let mostly = growth.types.first().map_or("", |it| &it.name);
            return Some(format!(
                "what {} holds has grown {}, most of all {mostly}",
                holder.name,
                by(holder)
            ));
        }
        let area = growth.mappings.first().filter(is_large)?;
        Some(format!(
            "the resident memory in \"{}\" has grown {}",
            area.name,
            by(area)
        ))
    }
}

fn areas(report: &Report) -> Rows {
    let areas = report.mappings.iter();
    areas
        .map(|it| (it.name.to_owned(), it.footprint.bytes(), None))
        .collect()
}

fn types(report: &Report) -> Rows {
    let types = report.heap.iter().flat_map(|heap| &heap.types);
    types
        .map(|it| {
            (
                marked(&it.name, it.guessed),
                it.bytes.unwrap_or(0),
                Some(it.blocks),
            )
        })
        .collect()
}

/// What nothing points to is one more holder.
fn holders(report: &Report) -> Rows {
    let heap = report.heap.iter();
    let held = heap
        .clone()
        .flat_map(|heap| &heap.holders)
        .map(|it| (it.root.clone(), it.amount));
    let lost = heap
        .flat_map(|heap| &heap.unreachable)
        .map(|it| ("nothing".to_owned(), it.amount));
    held.chain(lost)
        .map(|(name, amount)| (name, amount.bytes, Some(amount.blocks)))
        .collect()
}

fn changes(before: Rows, after: Rows) -> Vec<Change> {
    let mut by_name: FxHashMap<String, (i64, Option<i64>)> = FxHashMap::default();
    for (rows, sign) in [(before, -1), (after, 1)] {
        for (name, bytes, blocks) in rows {
            let sums = by_name.entry(name).or_default();
            sums.0 += sign * bytes as i64;
            sums.1 = blocks.map(|blocks| sums.1.unwrap_or(0) + sign * blocks as i64);
        }
    }

    let change = |(name, (bytes, blocks))| Change {
        name,
        bytes,
        blocks,
    };
    let mut changes: Vec<Change> = by_name.into_iter().map(change).collect();
    changes.retain(|it| it.bytes != 0 || it.blocks.is_some_and(|blocks| blocks != 0));
    changes.sort_by_cached_key(|it| (std::cmp::Reverse((it.bytes, it.blocks)), it.name.clone()));
    changes
}
