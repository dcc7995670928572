//! Who holds the file lock that a process waits for, from `/proc/locks`.

use super::Holder;
use crate::sys::Tid;
use crate::target::Process;
use log::trace;
use rustc_hash::FxHashMap;
use std::path::Path;
use std::time::{Duration, Instant};

/// Reading `/proc/locks` holds up every file lock on the machine for a moment, so an answer is kept
/// this long.
const ANSWER_LIFETIME: Duration = Duration::from_secs(1);
/// The pid shown for a lock that belongs to an open file (`F_OFD_SETLK`) and not to a process.
const NO_PROCESS: Tid = -1;

/// The recent answers of [`lock_holder`] for one process, by descriptor.
#[derive(Default)]
pub struct FileLocks(FxHashMap<i32, Answer>);

struct Answer {
    asked_at: Instant,
    holder: Option<Tid>,
}

impl FileLocks {
    pub fn holder(&mut self, process: &Process, fd: i32) -> Holder {
        self.0
            .retain(|_, answer| answer.asked_at.elapsed() < ANSWER_LIFETIME);

        let answer = self.0.entry(fd).or_insert_with(|| Answer {
            asked_at: Instant::now(),
            holder: lock_holder(process, fd),
        });
        answer.holder.map_or(Holder::Unknown, Holder::Process)
    }
}

/// The process that holds the lock which `process` asks for on `fd`. `None` if it cannot be told.
pub fn lock_holder(process: &Process, fd: i32) -> Option<Tid> {
    // `fdinfo` has the inode from Linux 5.14 on. Before that we do without it: it would take a
    // `stat`, which a hung file system never answers.
    let info = read(&process.path(&format!("fdinfo/{fd}")))?;
    let inode = info
        .lines()
        .find_map(|line| line.strip_prefix("ino:")?.trim().parse().ok());

    let locks = read(Path::new("/proc/locks"))?;
    holder_in(&locks, process.pid(), inode)
}

fn read(path: &Path) -> Option<String> {
    std::fs::read_to_string(path)
        .inspect_err(|error| trace!("cannot read {}: {error}", path.display()))
        .ok()
}

/// A line of `/proc/locks`: a lock that is held, or a request that waits for one.
struct LockLine<'a> {
    /// A held lock and the requests that wait behind it share this.
    number: &'a str,
    is_request: bool,
    pid: Tid,
    inode: u64,
}

impl LockLine<'_> {
    /// Parses "1: -> POSIX ADVISORY WRITE 11 fe:01:77 0 9". The arrow marks a request.
    fn parse(line: &str) -> Option<LockLine<'_>> {
        let mut fields = line.split_ascii_whitespace().peekable();
        let number = fields.next()?;
        let is_request = fields.next_if_eq(&"->").is_some();
        let pid = fields.nth(3)?.parse().ok()?;
        let inode = fields.next()?.rsplit(':').next()?.parse().ok()?;
        Some(LockLine {
            number,
            is_request,
            pid,
            inode,
        })
    }

    fn is_request_of(&self, waiter: Tid, inode: Option<u64>) -> bool {
        let is_match = match inode {
            Some(inode) => self.inode == inode && (self.pid == waiter || self.pid == NO_PROCESS),
            None => self.pid == waiter,
        };
        self.is_request && is_match
    }
}

fn holder_in(locks: &str, waiter: Tid, inode: Option<u64>) -> Option<Tid> {
    let lines: Vec<LockLine> = locks.lines().filter_map(LockLine::parse).collect();
    let holder_of = |request: &LockLine| {
        let mut held = lines.iter().filter(|line| !line.is_request);
        Some(held.find(|line| line.number == request.number)?.pid)
    };
    let requests = lines
        .iter()
        .filter(|line| line.is_request_of(waiter, inode));
    let mut holders = requests.map(holder_of);

    // Several threads may wait for different ranges, and nothing says which is which.
    let first = holders.next()??;
    let is_certain = first > 0 && holders.all(|other| other == Some(first));
    is_certain.then_some(first)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_leads_to_the_lock_that_it_waits_behind() {
        let locks = "1: POSIX  ADVISORY  WRITE 10 fe:01:77 0 9\n\
                     1: -> POSIX  ADVISORY  WRITE 11 fe:01:77 0 9\n\
                     2: OFDLCK ADVISORY  WRITE -1 fe:01:78 0 EOF\n\
                     2: -> POSIX  ADVISORY  READ 11 fe:01:78 0 EOF\n";
        assert_eq!(holder_in(locks, 11, Some(77)), Some(10));
        assert_eq!(holder_in(locks, 11, Some(78)), None);
        assert_eq!(holder_in(locks, 11, None), None);
    }
}
