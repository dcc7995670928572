//! What tells one state of one file from all others.

use std::fmt::{self, Display};
use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;

/// It has the time of the last change of status, which no user can set.
#[derive(Clone, Copy)]
pub struct Stamp {
    device: u64,
    inode: u64,
    changed: (i64, i64),
    /// Where the image starts in the file.
    offset: u64,
}

impl Stamp {
    pub fn new(file: &Metadata, offset: u64) -> Stamp {
        Stamp {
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
            "{device:x}-{inode:x}-{seconds:x}-{nanoseconds:x}-{offset:x}"
        )
    }
}
