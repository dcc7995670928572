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

fn limit(packed: &[u8]) -> u64 {
    (packed.len() as u64)
        .saturating_mul(MAX_RATIO)
        .clamp(16 << 20, MAX_SIZE)
}

/// A section with `SHF_COMPRESSED`.
pub fn expand_section(bytes: &[u8]) -> Result<Vec<u8>, String> {
    let (header, packed) =
        object::from_bytes::<CompressionHeader64<LE>>(bytes).map_err(|()| "it is cut short")?;
    let size = header.ch_size.get(LE);
    match header.ch_type.get(LE) {
        elf::ELFCOMPRESS_ZLIB => expand(packed, size, inflate),
        elf::ELFCOMPRESS_ZSTD => expand(packed, size, |packed, out| {
            ruzstd::decoding::FrameDecoder::new()
                .decode_all(packed, out)
                .ok()
        }),
        other => Err(format!("unknown compression type {}", other.0)),
    }
}

/// A section of which any part can be expanded without keeping what comes before it.
pub struct Expanding {
    pub size: usize,
    /// The decoder as it was before every `BLOCKS_FOR_A_MARK`th block, as far as it has got.
    marks: Vec<Inflater>,
    /// The decoder and the number of its next block, with the block before that in `block`.
    cursor: Option<(Inflater, usize)>,
    block: Vec<u8>,
}

impl Expanding {
    const BLOCK: usize = 64 << 10;
    /// A mark takes about 47 KB, and going on from one takes up to a millisecond or two.
    const BLOCKS_FOR_A_MARK: usize = 16;

    /// Of a section with `SHF_COMPRESSED`, if its method is zlib and its size within the limit.
    pub fn new(bytes: &Bytes) -> Option<Expanding> {
        let (header, packed) = object::from_bytes::<CompressionHeader64<LE>>(bytes).ok()?;
        let size = header.ch_size.get(LE);
        let is_fit = header.ch_type.get(LE) == elf::ELFCOMPRESS_ZLIB && size <= limit(packed);
        let start = is_fit.then(|| Inflater::new(bytes.slice_ref(packed)))??;
        Some(Expanding {
            size: size as usize,
            marks: vec![start],
            cursor: None,
            block: Vec::new(),
        })
    }

    /// `None` if the data is corrupt, or ends before.
    pub fn read(&mut self, range: Range<usize>) -> Option<Vec<u8>> {
        let mut bytes = Vec::with_capacity((range.end <= self.size).then_some(range.len())?);
        while bytes.len() < range.len() {
            let at = range.start + bytes.len();
            let rest = &self.block(at / Self::BLOCK)?[at % Self::BLOCK..];
            bytes.extend_from_slice(&rest[..rest.len().min(range.end - at)]);
        }
        Some(bytes)
    }

    fn block(&mut self, number: usize) -> Option<&[u8]> {
        let mark = (number / Self::BLOCKS_FOR_A_MARK).min(self.marks.len() - 1);
        let marked = mark * Self::BLOCKS_FOR_A_MARK;
        let (mut decoder, mut next) = match self.cursor.take() {
            Some(cursor) if (marked..=number + 1).contains(&cursor.1) => cursor,
            _ => (self.marks[mark].try_clone()?, marked),
        };
        while next <= number {
            if next == self.marks.len() * Self::BLOCKS_FOR_A_MARK {
                self.marks.push(decoder.try_clone()?);
            }
            self.block
                .resize(Self::BLOCK.min(self.size - next * Self::BLOCK), 0);
            decoder.fill(&mut self.block)?;
            next += 1;
        }
        self.cursor = Some((decoder, next));
        Some(&self.block)
    }
}

/// A `.zdebug_*` section, the older GNU form.
pub fn expand_zdebug(bytes: &[u8]) -> Result<Vec<u8>, String> {
    let (size, packed) = bytes
        .strip_prefix(b"ZLIB")
        .and_then(<[u8]>::split_first_chunk)
        .ok_or("it is cut short")?;
    expand(packed, u64::from_be_bytes(*size), inflate)
}

/// `.gnu_debugdata`, which is an xz file.
pub fn expand_xz(packed: &[u8]) -> Option<Vec<u8>> {
    let mut bytes = Vec::new();
    lzma_rust2::XzReader::new(packed, false)
        .take(limit(packed))
        .read_to_end(&mut bytes)
        .ok()?;
    Some(bytes)
}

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

fn inflate(packed: &[u8], out: &mut [u8]) -> Option<usize> {
    let mut stream = flate2::Decompress::new(true);
    let status = stream
        .decompress(packed, out, flate2::FlushDecompress::Finish)
        .ok()?;
    (status == flate2::Status::StreamEnd).then(|| stream.total_out() as usize)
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
        let mut section = Expanding::new(&packed).unwrap();
        let starts =
            std::iter::repeat_with(|| (random.usize(..plain.len()), random.usize(..200_000)))
                .take(50);
        for (start, length) in starts.chain([(0, plain.len()), ((1 << 20) - 1, 2), (1 << 20, 1)]) {
            let range = start..start + length;
            assert!(section.read(range.clone()).as_deref() == plain.get(range));
        }
        let mut cut = Expanding::new(&packed.slice(..packed.len() / 2)).unwrap();
        assert_eq!(
            (cut.read(3 << 20..(3 << 20) + 9), cut.read(5..9).as_deref()),
            (None, Some(&plain[5..9]))
        );
    }
}
