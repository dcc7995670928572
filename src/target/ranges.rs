//! A set of addresses.

use std::ops::Range;

/// Sorted ranges that do not touch.
#[derive(Clone, Default)]
pub struct Ranges(Vec<Range<u64>>);

impl Ranges {
    pub fn new(ranges: impl IntoIterator<Item = Range<u64>>) -> Ranges {
        let mut ranges = Vec::from_iter(ranges);
        ranges.retain(|range| !range.is_empty());
        ranges.sort_unstable_by_key(|range| range.start);
        ranges.dedup_by(|next, kept| {
            let touches = next.start <= kept.end;
            if touches {
                kept.end = kept.end.max(next.end);
            }
            touches
        });
        Ranges(ranges)
    }

    #[inline]
    pub fn contains(&self, address: u64) -> bool {
        let (Some(first), Some(last)) = (self.0.first(), self.0.last()) else {
            return false;
        };
        (first.start..last.end).contains(&address)
            && self.0[self.0.partition_point(|it| it.end <= address)].start <= address
    }

    /// The parts of a range that these have.
    pub fn within(&self, range: &Range<u64>) -> impl Iterator<Item = Range<u64>> {
        let first = self.0.partition_point(|it| it.end <= range.start);
        let overlapping = self.0[first..].iter().take_while(|it| it.start < range.end);
        overlapping.map(|it| it.start.max(range.start)..it.end.min(range.end))
    }

    /// The parts of a range that these do not have.
    pub fn gaps_in(&self, range: &Range<u64>) -> Vec<Range<u64>> {
        let mut gaps = Vec::new();
        let mut start = range.start;
        for taken in self.within(range) {
            gaps.push(start..taken.start);
            start = taken.end;
        }
        gaps.push(start..range.end);
        gaps.retain(|gap| !gap.is_empty());
        gaps
    }
}
