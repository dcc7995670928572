//! Noticing a thread that spends its time in large writes, from its counters in `/proc` and so
//! before any stop.
//!
//! Reads are left out. A stop does not shorten those of files, pipes and sockets, and we repair
//! those of `/dev/zero` and `/dev/urandom`. `sendfile` and `copy_file_range` count as writes.

use crate::sys::Tid;
use crate::target::Process;
use std::fs;
use std::time::{Duration, Instant};

const READ_INTERVAL: Duration = Duration::from_millis(100);
/// Writes are large if their mean size is above this.
const LARGE_WRITE: u64 = libc::PIPE_BUF as u64;
/// The kernel samples where a thread is at each clock tick, so a lead of fewer ticks than this may
/// be chance.
const MIN_TICKS: u64 = 4;
/// An event loop is set up early, so its descriptor is among the first.
const DESCRIPTORS_SEARCHED: usize = 256;

/// One thread's counters at the last reading, and what was concluded from them.
///
/// The counters start at zero, so the first reading judges the thread's whole life.
#[derive(Default)]
pub struct Traffic {
    read_at: Option<Instant>,
    writes: Writes,
    ticks: Ticks,
    has_event_loop: bool,
    is_heavy: bool,
}

/// From the thread's `io` file.
#[derive(Clone, Copy, Default)]
struct Writes {
    bytes: u64,
    calls: u64,
}

/// The thread's CPU time in clock ticks, from its `stat` file.
#[derive(Clone, Copy, Default)]
struct Ticks {
    user: u64,
    system: u64,
}

impl Traffic {
    /// Whether the thread has lately made large writes, and spent most of its CPU time in the
    /// kernel.
    pub fn is_heavy(&mut self, process: &Process, tid: Tid) -> bool {
        if self.has_event_loop || self.read_at.is_some_and(|at| at.elapsed() < READ_INTERVAL) {
            return self.is_heavy;
        }
        self.read_at = Some(Instant::now());

        let was_heavy = self.is_heavy;
        self.is_heavy = self.measure(process, tid).unwrap_or(was_heavy);

        // The counters cannot tell a blocking write from a server's, which is to a file or does not
        // block.
        if self.is_heavy && !was_heavy && has_event_loop(tid) {
            self.has_event_loop = true;
            self.is_heavy = false;
        }
        self.is_heavy
    }

    /// `None` if there is nothing to judge by yet.
    fn measure(&mut self, process: &Process, tid: Tid) -> Option<bool> {
        let writes = Writes::parse(&process.read_optional_file(tid, "io")?)?;
        let bytes = writes.bytes.saturating_sub(self.writes.bytes);
        let calls = writes.calls.saturating_sub(self.writes.calls);
        let are_large = bytes > calls.saturating_mul(LARGE_WRITE);
        if !are_large && !self.is_heavy {
            self.writes = writes;
            return Some(false);
        }

        let ticks = Ticks::parse(&process.read_optional_file(tid, "stat")?)?;
        let user = ticks.user.saturating_sub(self.ticks.user);
        let system = ticks.system.saturating_sub(self.ticks.system);
        if user + system < MIN_TICKS {
            return None;
        }

        self.writes = writes;
        self.ticks = ticks;

        // A call is counted when it returns, so a heavy writer without a new one may be in the
        // middle of a long one.
        Some(system >= user + MIN_TICKS && (are_large || calls == 0))
    }
}

impl Writes {
    fn parse(io: &[u8]) -> Option<Writes> {
        let text = str::from_utf8(io).ok()?;
        let counter = |key| {
            let value = text.lines().find_map(|line| line.strip_prefix(key))?;
            value.trim().parse().ok()
        };

        Some(Writes {
            bytes: counter("wchar:")?,
            calls: counter("syscw:")?,
        })
    }
}

impl Ticks {
    fn parse(stat: &[u8]) -> Option<Ticks> {
        /// The number of fields between the thread's name and `utime`.
        const BEFORE_UTIME: usize = 11;

        let name_end = stat.iter().rposition(|&byte| byte == b')')?;
        let after_name = str::from_utf8(&stat[name_end + 1..]).ok()?;
        let mut fields = after_name.split_ascii_whitespace().skip(BEFORE_UTIME);

        Some(Ticks {
            user: fields.next()?.parse().ok()?,
            system: fields.next()?.parse().ok()?,
        })
    }
}

/// Whether the thread's process has an epoll descriptor.
fn has_event_loop(tid: Tid) -> bool {
    let entries = match fs::read_dir(format!("/proc/{tid}/fd")) {
        Ok(entries) => entries,
        Err(error) => {
            log::debug!("cannot list the descriptors of thread {tid}: {error}");
            return false;
        }
    };

    entries
        .flatten()
        .take(DESCRIPTORS_SEARCHED)
        .filter_map(|entry| fs::read_link(entry.path()).ok())
        .any(|target| target.as_os_str() == "anon_inode:[eventpoll]")
}
