//! A set of addresses, as sorted ranges that do not overlap.

use std::ops::Range;

pub struct Ranges(Vec<Range<u64>>);

impl Ranges {
    pub fn new(ranges: impl Iterator<Item = Range<u64>>) -> Ranges {
        let mut ranges: Vec<_> = ranges.filter(|range| !range.is_empty()).collect();
        ranges.sort_unstable_by_key(|range| range.start);
        ranges.dedup_by(|next, kept| {
            let overlaps = next.start <= kept.end;
            if overlaps {
                kept.end = kept.end.max(next.end);
            }
            overlaps
        });
        Ranges(ranges)
    }

    pub fn contains(&self, address: u64) -> bool {
        let index = self.0.partition_point(|range| range.end <= address);
        let candidate = self.0.get(index);
        candidate.is_some_and(|range| range.start <= address)
    }
}
