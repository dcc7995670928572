//! Reading from untrusted bytes. What lies out of bounds comes back short or empty.

use std::ffi::CStr;

/// A string that is longer than this counts as corrupt.
const MAX_STRING: u64 = 64 << 10;

/// As much of `length` bytes at `offset` as there is.
pub fn clipped(bytes: &[u8], offset: u64, length: u64) -> &[u8] {
    let rest = bytes.get(offset as usize..).unwrap_or_default();
    &rest[..rest.len().min(length as usize)]
}

/// As many whole records as `bytes` holds.
pub fn array<T: object::Pod>(bytes: &[u8]) -> &[T] {
    let count = bytes.len() / size_of::<T>();
    object::slice_from_bytes(bytes, count).map_or(&[], |(records, _)| records)
}

/// One of the 32-bit words of a table of symbol hashes.
pub fn hash_word(table: &[u8], index: usize) -> Option<usize> {
    Some(u32::from_le_bytes(*array(table).get(index)?) as usize)
}

/// The NUL-terminated string at `offset`. One that is corrupt comes back empty.
pub fn string_at(table: &[u8], offset: u64) -> &[u8] {
    CStr::from_bytes_until_nul(clipped(table, offset, MAX_STRING)).map_or(&[], CStr::to_bytes)
}
