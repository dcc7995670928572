//! The recording: a profile's records in a file that is appended to as the run goes.
//! docs/formats.md has the layout.

mod read;
mod rename;
pub mod store;
mod write;

pub use read::{open, read};
pub use write::Writer;

const MAGIC: [u8; 8] = *b"\x89RTOP\r\n\x1a";
/// Raise it when an older release could no longer read what we write. Every older version must stay
/// readable.
const VERSION: u32 = 4;
/// The most that a chunk may hold, compressed or not.
const MAX_CHUNK: usize = 16 << 20;
