//! Expanding compressed debug sections, within limits that a forged size cannot raise.

use object::LittleEndian as LE;
use object::elf::{self, CompressionHeader64};
use std::io::Read;

/// The most that one section may expand to.
const MAX_SIZE: u64 = 4 << 30;
/// Real debug information shrinks by a factor of 3 to 20.
const MAX_RATIO: u64 = 200;

fn limit(packed: &[u8]) -> u64 {
    (packed.len() as u64).saturating_mul(MAX_RATIO).clamp(16 << 20, MAX_SIZE)
}

/// A section with `SHF_COMPRESSED`.
pub fn expand_section(bytes: &[u8]) -> Result<Vec<u8>, String> {
    let (header, packed) = object::from_bytes::<CompressionHeader64<LE>>(bytes).map_err(|()| "it is cut short")?;
    let size = header.ch_size.get(LE);
    match header.ch_type.get(LE) {
        elf::ELFCOMPRESS_ZLIB => expand(packed, size, inflate),
        elf::ELFCOMPRESS_ZSTD => {
            expand(packed, size, |packed, out| ruzstd::decoding::FrameDecoder::new().decode_all(packed, out).ok())
        }
        other => Err(format!("unknown compression type {}", other.0)),
    }
}

/// A section that is expanded piece by piece, from its start.
pub struct Expanding {
    stream: flate2::Decompress,
    packed: &'static [u8],
    /// For all that has not been taken. Its pages cost nothing until they are written.
    room: &'static mut [u8],
    filled: usize,
}

impl Expanding {
    /// zlib is fast only with room to write to.
    const STEP: usize = 64 << 10;

    /// Of a section with `SHF_COMPRESSED`, if its method is zlib and its size within the limit.
    pub fn new(bytes: &'static [u8]) -> Option<Expanding> {
        let (header, packed) = object::from_bytes::<CompressionHeader64<LE>>(bytes).ok()?;
        let size = header.ch_size.get(LE);
        (header.ch_type.get(LE) == elf::ELFCOMPRESS_ZLIB && size <= limit(packed)).then(|| Expanding {
            stream: flate2::Decompress::new(true),
            packed,
            room: vec![0; size as usize].leak(),
            filled: 0,
        })
    }

    pub fn is_over(&self) -> bool {
        self.room.is_empty()
    }

    /// The next bytes. `None` if the data is corrupt, or has fewer.
    pub fn peek(&mut self, length: usize) -> Option<&[u8]> {
        if self.filled < length && length <= self.room.len() {
            let (end, before) = ((length + Expanding::STEP).min(self.room.len()), self.stream.total_out());
            let rest = self.packed.get(self.stream.total_in() as usize..)?;
            self.stream.decompress(rest, &mut self.room[self.filled..end], flate2::FlushDecompress::None).ok()?;
            self.filled += (self.stream.total_out() - before) as usize;
        }
        self.room[..self.filled].get(..length)
    }

    pub fn take(&mut self, length: usize) -> Option<&'static [u8]> {
        self.peek(length)?;
        self.filled -= length;
        self.room.split_off_mut(..length).map(|taken| &*taken)
    }
}

/// A `.zdebug_*` section, the older GNU form.
pub fn expand_zdebug(bytes: &[u8]) -> Result<Vec<u8>, String> {
    let (size, packed) = bytes.strip_prefix(b"ZLIB").and_then(<[u8]>::split_first_chunk).ok_or("it is cut short")?;
    expand(packed, u64::from_be_bytes(*size), inflate)
}

/// `.gnu_debugdata`, which is an xz file.
pub fn expand_xz(packed: &[u8]) -> Option<Vec<u8>> {
    let mut bytes = Vec::new();
    lzma_rust2::XzReader::new(packed, false).take(limit(packed)).read_to_end(&mut bytes).ok()?;
    Some(bytes)
}

fn expand(packed: &[u8], size: u64, decode: fn(&[u8], &mut [u8]) -> Option<usize>) -> Result<Vec<u8>, String> {
    if size > limit(packed) {
        return Err(format!("it claims to expand from {} to {size} bytes, which is over the limit", packed.len()));
    }
    let mut bytes = vec![0; size as usize];
    match decode(packed, &mut bytes) {
        Some(written) if written == bytes.len() => Ok(bytes),
        _ => Err("its compressed data is corrupt".into()),
    }
}

fn inflate(packed: &[u8], out: &mut [u8]) -> Option<usize> {
    let mut stream = flate2::Decompress::new(true);
    let status = stream.decompress(packed, out, flate2::FlushDecompress::Finish).ok()?;
    (status == flate2::Status::StreamEnd).then(|| stream.total_out() as usize)
}
