//! What tells one state of one file from all others.

use super::Section;
use std::fmt::{self, Display};
use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;

/// How much of the end of a compressed section goes into a stamp. zlib has its checksum there.
const SAMPLED_BYTES: usize = 64;

/// It has the time of the last change of status, which a file's owner cannot set. An image of a file
/// system may give every version of a file the same time and inode, so the contents count too.
#[derive(Clone, Copy)]
pub struct Stamp {
    device: u64,
    inode: u64,
    changed: (i64, i64),
    /// Where the image starts in the file.
    offset: u64,
    contents: u32,
}

impl Stamp {
    pub fn new(file: &Metadata, offset: u64, compressed: &[&Section]) -> Stamp {
        let mut contents = crc32fast::Hasher::new();
        for Section { bytes, .. } in compressed {
            contents.update(&bytes.len().to_le_bytes());
            contents.update(&bytes[bytes.len().saturating_sub(SAMPLED_BYTES)..]);
        }

        Stamp {
            contents: contents.finalize(),
            device: file.dev(),
            inode: file.ino(),
            changed: (file.ctime(), file.ctime_nsec()),
            offset,
        }
    }
}

/// It can be part of a file's name.
impl Display for Stamp {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (seconds, nanoseconds) = self.changed;
        let (device, inode, offset) = (self.device, self.inode, self.offset);
        write!(
            f,
            "{device:x}-{inode:x}-{seconds:x}-{nanoseconds:x}-{offset:x}-{:x}",
            self.contents
        )
    }
}
