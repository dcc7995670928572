//! Looking an address up among ranges that may overlap.

use std::ops::Range;

/// How many ranges back one that encloses an address is looked for.
const MAX_OVERLAP: usize = 8;

/// The ranges that start at or before `address`, from a list that is sorted by start.
pub fn starting_up_to<T>(sorted: &[(Range<u64>, T)], address: u64) -> &[(Range<u64>, T)] {
    &sorted[..sorted.partition_point(|(range, _)| range.start <= address)]
}

/// The values whose range covers `address`, the one that starts last first.
pub fn covering<T>(sorted: &[(Range<u64>, T)], address: u64) -> impl Iterator<Item = &T> {
    starting_up_to(sorted, address)
        .iter()
        .rev()
        .take(MAX_OVERLAP)
        .filter(move |(range, _)| address < range.end)
        .map(|(_, value)| value)
}
