//! Who holds the file lock that a process waits for, from `/proc/locks`.

use crate::sys::Tid;
use crate::target::Process;

/// The process in whose way the lock on the file that `fd` is open on stands. `None` if it cannot
/// be told.
pub fn lock_holder(process: &Process, fd: i32) -> Option<Tid> {
    let info = std::fs::read_to_string(process.path(&format!("fdinfo/{fd}"))).ok()?;
    // Before Linux 5.14 the inode takes a `stat`, which a hung file system would never answer.
    let inode = info
        .lines()
        .find_map(|line| line.strip_prefix("ino:")?.trim().parse().ok());
    holder_in(
        &std::fs::read_to_string("/proc/locks").ok()?,
        process.pid(),
        inode,
    )
}

struct Line<'a> {
    /// A held lock and the requests that wait behind it share this.
    number: &'a str,
    waits: bool,
    /// -1 for a lock that belongs to an open file and not to a process.
    pid: Tid,
    inode: u64,
}

fn parse(line: &str) -> Option<Line<'_>> {
    let mut fields = line.split_ascii_whitespace().peekable();
    let (number, waits) = (fields.next()?, fields.next_if_eq(&"->").is_some());
    let pid = fields.nth(3)?.parse().ok()?;
    Some(Line {
        number,
        waits,
        pid,
        inode: fields.next()?.rsplit(':').next()?.parse().ok()?,
    })
}

fn holder_in(locks: &str, waiter: Tid, inode: Option<u64>) -> Option<Tid> {
    let lines: Vec<Line> = locks.lines().filter_map(parse).collect();
    let is_ours = |line: &&Line| match inode {
        Some(inode) => line.waits && line.inode == inode && (line.pid == waiter || line.pid == -1),
        None => line.waits && line.pid == waiter,
    };
    let holder_of = |request: &Line| {
        lines
            .iter()
            .find(|line| !line.waits && line.number == request.number)
            .map(|line| line.pid)
    };
    let mut holders = lines.iter().filter(is_ours).map(holder_of);
    let first = holders.next()??;
    // Several threads may wait for different ranges, and nothing says which is which.
    (first > 0 && holders.all(|other| other == Some(first))).then_some(first)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_leads_to_the_lock_that_it_waits_behind() {
        let locks = "1: POSIX  ADVISORY  WRITE 10 fe:01:77 0 9\n1: -> POSIX  ADVISORY  WRITE 11 fe:01:77 0 9\n\
                     2: OFDLCK ADVISORY  WRITE -1 fe:01:78 0 EOF\n2: -> POSIX  ADVISORY  READ 11 fe:01:78 0 EOF\n";
        assert_eq!(holder_in(locks, 11, Some(77)), Some(10));
        assert_eq!(holder_in(locks, 11, Some(78)), None);
        assert_eq!(holder_in(locks, 11, None), None);
    }
}
