//! `/proc/PID/smaps`: how much of each mapping is in memory.

use super::process::Process;
use std::io;
use std::ops::{AddAssign, Range};

/// All in bytes.
#[derive(Clone, Copy, Default)]
pub struct Usage {
    pub resident: u64,
    pub swap: u64,
    /// The part of `resident` that is in huge pages.
    pub huge: u64,
    /// The part of `resident` that no file has.
    pub anonymous: u64,
}

impl AddAssign for Usage {
    fn add_assign(&mut self, other: Usage) {
        self.resident += other.resident;
        self.swap += other.swap;
        self.huge += other.huge;
        self.anonymous += other.anonymous;
    }
}

/// The file has a line as in `maps` for each mapping, followed by lines such as `Rss: 4 kB`.
pub fn read(process: &Process) -> io::Result<Vec<(Range<u64>, Usage)>> {
    let smaps = process.read_thread_file(process.live_thread(), "smaps")?;
    let mut usages: Vec<(Range<u64>, Usage)> = Vec::new();

    for line in String::from_utf8_lossy(&smaps).lines() {
        let mut words = line.split_ascii_whitespace();
        let first = words.next().unwrap_or_default();

        if let Some(range) = parse_range(first) {
            usages.push((range, Usage::default()));
        } else if let Some(Ok(kib)) = words.next().map(str::parse::<u64>)
            && let Some((_, usage)) = usages.last_mut()
        {
            usage.count(first, kib << 10);
        }
    }
    Ok(usages)
}

/// The mappings that have this among their `VmFlags`.
pub fn with_flag(process: &Process, flag: &str) -> io::Result<Vec<Range<u64>>> {
    let smaps = process.read_thread_file(process.live_thread(), "smaps")?;
    let mut current = None;
    let mut found = Vec::new();

    for line in String::from_utf8_lossy(&smaps).lines() {
        let mut words = line.split_ascii_whitespace();
        let first = words.next().unwrap_or_default();

        if first == "VmFlags:" && words.any(|word| word == flag) {
            found.extend(current.take());
        }
        current = parse_range(first).or(current);
    }
    Ok(found)
}

fn parse_range(word: &str) -> Option<Range<u64>> {
    let (start, end) = word.split_once('-')?;
    Some(u64::from_str_radix(start, 16).ok()?..u64::from_str_radix(end, 16).ok()?)
}

impl Usage {
    fn count(&mut self, key: &str, bytes: u64) {
        match key {
            "Rss:" => self.resident += bytes,
            "Swap:" => self.swap += bytes,
            "Anonymous:" => self.anonymous += bytes,
            "AnonHugePages:" | "ShmemPmdMapped:" | "FilePmdMapped:" => self.huge += bytes,
            // The kernel leaves these out of `Rss`.
            "Shared_Hugetlb:" | "Private_Hugetlb:" => {
                self.resident += bytes;
                self.huge += bytes;
            }
            _ => {}
        }
    }
}
