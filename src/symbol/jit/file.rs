//! The lines of a perf map that changes while we read it. Node.js appends to its map, and the JVM
//! writes a new one over the old, which may well be longer and begin in the same way.

use crate::budget::{Budget, CpuTimer};
use crate::sys::clock;
use crc32fast::Hasher;
use std::fs::{File, Metadata};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::time::{Duration, Instant};

/// The most of the file that is read.
const MAX_SIZE: u64 = 256 << 20;
/// So many of the last bytes that were read are compared at every change.
const TAIL_SIZE: usize = 4096;
/// The rest is compared in blocks of this size. With more than one, that may take one part in
/// `COMPARING_SHARE` of a CPU.
const BLOCK_SIZE: u64 = 64 << 10;
const COMPARING_SHARE: u64 = 50;
/// A file's times are coarse, so a write this soon after another may leave them as they were.
const TIME_GRAIN: Duration = Duration::from_secs(1);

/// Whole lines of the file.
pub enum Lines {
    /// They follow those that were read before.
    Appended(Vec<u8>),
    /// What was read before no longer holds.
    All(Vec<u8>),
}

/// What a write changes in a file's metadata: its size, and the seconds and nanoseconds of its
/// `ctime`.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
struct Stamp(u64, i64, i64);

/// The part of the file that has been read.
#[derive(Default)]
struct Known {
    length: u64,
    checksum: Hasher,
    tail: Vec<u8>,
}

pub struct MapFile {
    file: File,
    known: Option<Known>,
    /// The latest stamp, and when we first saw it.
    stamp: Stamp,
    stamped_at: Instant,
    /// All of the file has been compared, late enough for any further write to change the stamp.
    is_settled: bool,
    comparing: Budget,
}

impl MapFile {
    pub fn new(file: File) -> MapFile {
        MapFile {
            file,
            known: None,
            stamp: Stamp::default(),
            stamped_at: Instant::now(),
            is_settled: false,
            comparing: Budget::default(),
        }
    }

    /// Whether the metadata is of this very file. No other can get its inode while we have it open.
    pub fn is(&self, other: &Metadata) -> bool {
        let own = self.file.metadata();
        own.is_ok_and(|own| (own.dev(), own.ino()) == (other.dev(), other.ino()))
    }

    /// What is new since the last call.
    pub fn read(&mut self) -> io::Result<Lines> {
        let metadata = self.file.metadata()?;
        let stamp = Stamp(metadata.len(), metadata.ctime(), metadata.ctime_nsec());
        if stamp != self.stamp {
            self.stamp = stamp;
            self.stamped_at = Instant::now();
            self.is_settled = false;
        }
        if self.is_settled {
            return Ok(Lines::Appended(Vec::new()));
        }

        let kept = self.known.take().filter(|known| self.still_has(known));
        let is_appended = kept.is_some();
        let mut known = kept.unwrap_or_default();
        let lines = self.read_on(&mut known, metadata.len().min(MAX_SIZE))?;
        self.known = Some(known);

        Ok(if is_appended {
            Lines::Appended(lines)
        } else {
            Lines::All(lines)
        })
    }

    /// Whether the file still begins with what has been read, as far as we can afford to look now.
    fn still_has(&mut self, known: &Known) -> bool {
        let mut tail = vec![0; known.tail.len()];
        let tail_start = known.length - tail.len() as u64;
        if self.file.read_exact_at(&mut tail, tail_start).is_err() || tail != known.tail {
            log::trace!("a perf map has been written anew");
            return false;
        }
        if known.length > BLOCK_SIZE && !self.comparing.allows(clock::now()) {
            return true;
        }

        let is_late_enough = self.stamped_at.elapsed() > TIME_GRAIN;
        let timer = CpuTimer::start();
        let is_same = self.checksum(known.length) == Some(known.checksum.clone().finalize());
        if known.length > BLOCK_SIZE {
            self.comparing.charge(timer, COMPARING_SHARE);
        }

        self.is_settled = is_same && is_late_enough;
        is_same
    }

    /// The checksum of the first `length` bytes. `None` if they cannot be read.
    fn checksum(&self, length: u64) -> Option<u32> {
        let mut checksum = Hasher::new();
        let mut buffer = vec![0; length.min(BLOCK_SIZE) as usize];
        for start in (0..length).step_by(BLOCK_SIZE as usize) {
            let block = &mut buffer[..(length - start).min(BLOCK_SIZE) as usize];
            self.file.read_exact_at(block, start).ok()?;
            checksum.update(block);
        }
        Some(checksum.finalize())
    }

    /// The lines between what is known and `end`, which are known from then on.
    fn read_on(&self, known: &mut Known, end: u64) -> io::Result<Vec<u8>> {
        let mut lines = vec![0; end.saturating_sub(known.length) as usize];
        let length = self.file.read_at(&mut lines, known.length)?;

        // The last line may be half written.
        let last_newline = memchr::memrchr(b'\n', &lines[..length]);
        lines.truncate(last_newline.map_or(0, |at| at + 1));

        if !lines.is_empty() {
            known.length += lines.len() as u64;
            known.checksum.update(&lines);
            known.tail = lines[lines.len().saturating_sub(TAIL_SIZE)..].to_vec();
        }
        Ok(lines)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn appending_is_told_from_a_change_far_from_the_end() {
        let writer = tempfile::tempfile().unwrap();
        let mut map = MapFile::new(writer.try_clone().unwrap());
        let first = "10 8 one\n".repeat(100_000).into_bytes();
        writer.write_all_at(&first, 0).unwrap();
        assert!(matches!(map.read(), Ok(Lines::All(lines)) if lines == first));

        let end = first.len() as u64;
        writer.write_all_at(b"20 8 two\n30 8 ha", end).unwrap();
        assert!(matches!(map.read(), Ok(Lines::Appended(lines)) if lines == b"20 8 two\n"));

        map.comparing = Budget::default();
        writer.write_all_at(b"uno", 5).unwrap();
        assert!(matches!(map.read(), Ok(Lines::All(lines)) if lines.starts_with(b"10 8 uno\n")));
    }
}
