//! Looking an address up among ranges that may overlap.

use std::ops::Range;

/// How many ranges back one that encloses an address is looked for.
const MAX_OVERLAP: usize = 8;

/// The values whose range covers `address`, from a list sorted by start.
pub fn covering<T>(sorted: &[(Range<u64>, T)], address: u64) -> impl Iterator<Item = &T> {
    let before = &sorted[..sorted.partition_point(|(range, _)| range.start <= address)];
    before
        .iter()
        .rev()
        .take(MAX_OVERLAP)
        .filter(move |(range, _)| address < range.end)
        .map(|(_, value)| value)
}
