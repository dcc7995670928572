//! The auxiliary vector: pairs of a key and a value that the kernel gives a program at its start.

/// The value of the first entry that has this key, such as `AT_ENTRY`.
pub fn value(vector: &[u8], key: u64) -> Option<u64> {
    let (words, _) = vector.as_chunks();
    let (pairs, _) = words.as_chunks::<2>();

    pairs
        .iter()
        .find(|[found, _]| u64::from_le_bytes(*found) == key)
        .map(|[_, value]| u64::from_le_bytes(*value))
}
