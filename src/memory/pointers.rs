//! The pointers that were found in a piece of memory, in about five bytes each.

use super::WORD;
use prost::encoding::{decode_varint, encode_varint};

#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub struct Pointer {
    /// How many bytes from the start of the piece it is stored.
    pub offset: u64,
    pub value: u64,
}

/// Appends the pointers of one piece to a list. Each is stored as its distance from the one before,
/// in place and in value.
pub struct PointerWriter {
    last: Pointer,
}

impl PointerWriter {
    /// `start` is the address of the piece.
    pub fn new(start: u64) -> PointerWriter {
        let last = Pointer {
            offset: 0,
            value: start,
        };
        PointerWriter { last }
    }

    /// The offset must be a multiple of a word, and no less than the one before.
    pub fn push(&mut self, pointer: Pointer, list: &mut Vec<u8>) {
        let distance = pointer.value.wrapping_sub(self.last.value) as i64;
        encode_varint((pointer.offset - self.last.offset) / WORD, list);
        encode_varint(((distance << 1) ^ (distance >> 63)) as u64, list);
        self.last = pointer;
    }
}

/// Reads what a [`PointerWriter`] with the same `start` has written.
pub fn read(start: u64, mut list: &[u8]) -> impl Iterator<Item = Pointer> {
    let mut last = PointerWriter::new(start).last;
    std::iter::from_fn(move || {
        if list.is_empty() {
            return None;
        }
        last.offset += WORD * decode_varint(&mut list).ok()?;
        let folded = decode_varint(&mut list).ok()?;
        last.value = (last.value).wrapping_add((folded >> 1) ^ (folded & 1).wrapping_neg());
        Some(last)
    })
}
