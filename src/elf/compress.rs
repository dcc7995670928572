//! Expanding compressed debug sections, within limits that a forged size cannot raise.

use crate::sys::inflate::Inflater;
use bytes::Bytes;
use object::LittleEndian as LE;
use object::elf::{self, CompressionHeader64};
use std::io::Read;
use std::ops::Range;

/// The most that one section may expand to.
const MAX_SIZE: u64 = 4 << 30;
/// Real debug information shrinks by a factor of 3 to 20.
const MAX_RATIO: u64 = 200;
/// A section may expand to this size whatever the ratio.
const ALWAYS_ALLOWED: u64 = 16 << 20;

/// The most that these bytes may expand to.
fn limit(packed: &[u8]) -> u64 {
    (packed.len() as u64)
        .saturating_mul(MAX_RATIO)
        .clamp(ALWAYS_ALLOWED, MAX_SIZE)
}

/// Expands a section that has `SHF_COMPRESSED`.
pub fn expand_section(bytes: &[u8]) -> Result<Vec<u8>, String> {
    let (header, packed) =
        object::from_bytes::<CompressionHeader64<LE>>(bytes).map_err(|()| "it is cut short")?;
    let size = header.ch_size.get(LE);

    match header.ch_type.get(LE) {
        elf::ELFCOMPRESS_ZLIB => expand(packed, size, decode_zlib),
        elf::ELFCOMPRESS_ZSTD => expand(packed, size, decode_zstd),
        other => Err(format!("unknown compression type {}", other.0)),
    }
}

/// Expands a `.zdebug_*` section, the older GNU form.
pub fn expand_zdebug(bytes: &[u8]) -> Result<Vec<u8>, String> {
    let (size, packed) = bytes
        .strip_prefix(b"ZLIB")
        .and_then(<[u8]>::split_first_chunk)
        .ok_or("it is cut short")?;
    expand(packed, u64::from_be_bytes(*size), decode_zlib)
}

/// Expands `.gnu_debugdata`, which is an xz file.
pub fn expand_xz(packed: &[u8]) -> Option<Vec<u8>> {
    let mut bytes = Vec::new();
    lzma_rust2::XzReader::new(packed, false)
        .take(limit(packed))
        .read_to_end(&mut bytes)
        .inspect_err(|error| log::debug!("cannot expand .gnu_debugdata: {error}"))
        .ok()?;
    Some(bytes)
}

/// `decode` fills its second argument, and returns how many bytes it wrote.
fn expand(
    packed: &[u8],
    size: u64,
    decode: fn(&[u8], &mut [u8]) -> Option<usize>,
) -> Result<Vec<u8>, String> {
    if size > limit(packed) {
        return Err(format!(
            "it claims to expand from {} to {size} bytes, which is over the limit",
            packed.len()
        ));
    }

    let mut bytes = vec![0; size as usize];
    match decode(packed, &mut bytes) {
        Some(written) if written == bytes.len() => Ok(bytes),
        _ => Err("its compressed data is corrupt".into()),
    }
}

fn decode_zlib(packed: &[u8], out: &mut [u8]) -> Option<usize> {
    let mut stream = flate2::Decompress::new(true);
    let status = stream
        .decompress(packed, out, flate2::FlushDecompress::Finish)
        .inspect_err(|error| log::debug!("zlib: {error}"))
        .ok()?;
    (status == flate2::Status::StreamEnd).then(|| stream.total_out() as usize)
}

fn decode_zstd(packed: &[u8], out: &mut [u8]) -> Option<usize> {
    ruzstd::decoding::FrameDecoder::new()
        .decode_all(packed, out)
        .inspect_err(|error| log::debug!("zstd: {error}"))
        .ok()
}

/// A compressed section of which any part can be expanded without keeping what comes before it.
///
/// A zlib stream can only be decoded from its start. So it is decoded a block at a time, and a copy
/// of the decoder is kept at intervals, as a checkpoint from which a later read can go on.
pub struct LazySection {
    /// The size when expanded.
    pub size: usize,
    /// The decoder as it was before every `BLOCKS_PER_CHECKPOINT`th block, as far as it has got.
    checkpoints: Vec<Inflater>,
    /// Where the last read has left off.
    cursor: Option<Cursor>,
    /// The block just before the cursor.
    block: Vec<u8>,
}

struct Cursor {
    decoder: Inflater,
    next_block: usize,
}

impl LazySection {
    const BLOCK_SIZE: usize = 64 << 10;
    /// A checkpoint takes about 47 KB, and going on from one takes up to a millisecond or two.
    const BLOCKS_PER_CHECKPOINT: usize = 16;

    /// Takes a section with `SHF_COMPRESSED`. `None` unless its method is zlib and its size is
    /// within the limit.
    pub fn new(bytes: &Bytes) -> Option<LazySection> {
        let (header, packed) = object::from_bytes::<CompressionHeader64<LE>>(bytes).ok()?;
        let size = header.ch_size.get(LE);
        if header.ch_type.get(LE) != elf::ELFCOMPRESS_ZLIB || size > limit(packed) {
            return None;
        }

        Some(LazySection {
            size: size as usize,
            checkpoints: vec![Inflater::new(bytes.slice_ref(packed))?],
            cursor: None,
            block: Vec::new(),
        })
    }

    /// `None` if the data is corrupt, or ends before the range does.
    pub fn read(&mut self, range: Range<usize>) -> Option<Vec<u8>> {
        if range.end > self.size {
            return None;
        }

        let mut bytes = Vec::with_capacity(range.len());
        while bytes.len() < range.len() {
            let offset = range.start + bytes.len();
            let block = self.block(offset / Self::BLOCK_SIZE)?;
            let rest = &block[offset % Self::BLOCK_SIZE..];
            bytes.extend_from_slice(&rest[..rest.len().min(range.end - offset)]);
        }
        Some(bytes)
    }

    fn block(&mut self, number: usize) -> Option<&[u8]> {
        let mut cursor = self.take_nearest_cursor(number)?;

        while cursor.next_block <= number {
            if cursor.next_block == self.checkpoints.len() * Self::BLOCKS_PER_CHECKPOINT {
                self.checkpoints.push(cursor.decoder.try_clone()?);
            }

            let left = self.size - cursor.next_block * Self::BLOCK_SIZE;
            self.block.resize(left.min(Self::BLOCK_SIZE), 0);
            cursor.decoder.fill(&mut self.block)?;
            cursor.next_block += 1;
        }

        self.cursor = Some(cursor);
        Some(&self.block)
    }

    /// The cursor from which a block is reached soonest: the last read's, or a checkpoint's.
    fn take_nearest_cursor(&mut self, block: usize) -> Option<Cursor> {
        let checkpoint = (block / Self::BLOCKS_PER_CHECKPOINT).min(self.checkpoints.len() - 1);
        let first_block = checkpoint * Self::BLOCKS_PER_CHECKPOINT;

        if let Some(cursor) = self.cursor.take()
            && (first_block..=block + 1).contains(&cursor.next_block)
        {
            return Some(cursor);
        }
        Some(Cursor {
            decoder: self.checkpoints[checkpoint].try_clone()?,
            next_block: first_block,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::io::Write;

    #[test]
    fn any_part_of_a_section_can_be_read_in_any_order() {
        let mut random = fastrand::Rng::with_seed(1);
        let plain: Vec<u8> = std::iter::repeat_with(|| random.u8(..4))
            .take((3 << 20) + 77)
            .collect();
        let header = [1, plain.len() as u64, 1].map(u64::to_le_bytes).concat();
        let mut encoder = flate2::write::ZlibEncoder::new(header, flate2::Compression::fast());
        encoder.write_all(&plain).unwrap();
        let packed = Bytes::from(encoder.finish().unwrap());

        let mut section = LazySection::new(&packed).unwrap();
        let starts =
            std::iter::repeat_with(|| (random.usize(..plain.len()), random.usize(..200_000)))
                .take(50);
        for (start, length) in starts.chain([(0, plain.len()), ((1 << 20) - 1, 2), (1 << 20, 1)]) {
            let range = start..start + length;
            assert!(section.read(range.clone()).as_deref() == plain.get(range));
        }

        let mut cut = LazySection::new(&packed.slice(..packed.len() / 2)).unwrap();
        assert_eq!(
            (cut.read(3 << 20..(3 << 20) + 9), cut.read(5..9).as_deref()),
            (None, Some(&plain[5..9]))
        );
    }
}
