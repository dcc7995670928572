//! The bytes around the records: the header of the file, and that of each chunk.

pub const MAGIC: [u8; 8] = *b"\x89RTOP\r\n\x1a";
/// Raise the version when an older release could no longer read what we write. Every older version
/// must stay readable.
pub const VERSION: u32 = 10;
/// A file begins with the magic and the version.
pub const FILE_HEADER_SIZE: usize = MAGIC.len() + size_of::<u32>();
/// The most that a chunk may hold, compressed or not.
pub const MAX_CHUNK: usize = 16 << 20;

pub struct ChunkHeader {
    pub compressed_size: u32,
    pub expanded_size: u32,
    /// The CRC-32 of the compressed bytes.
    pub checksum: u32,
}

impl ChunkHeader {
    pub const SIZE: usize = 12;

    /// Returns `None` for a header that is cut short.
    pub fn parse(bytes: &[u8]) -> Option<ChunkHeader> {
        let &[compressed_size, expanded_size, checksum] = bytes.as_chunks().0 else {
            return None;
        };
        Some(ChunkHeader {
            compressed_size: u32::from_le_bytes(compressed_size),
            expanded_size: u32::from_le_bytes(expanded_size),
            checksum: u32::from_le_bytes(checksum),
        })
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        let words = [self.compressed_size, self.expanded_size, self.checksum];
        words.map(u32::to_le_bytes).concat()
    }
}
