//! The two files of a thread that each look reads. They are kept open while descriptors last.

use crate::sys::Tid;
use crate::target::Process;
use crate::target::thread::{Position, Schedule};
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

/// Most threads never need `syscall` again, so it is kept open only from this many reads on.
const READS_WORTH_KEEPING: u32 = 4;
/// Either file is shorter than this.
const MAX_TEXT: usize = 256;

#[derive(Default)]
pub struct ThreadFiles {
    /// The thread's `schedstat`.
    schedule: Option<File>,
    /// The thread's `syscall`.
    position: Option<File>,
    /// How many of the two are counted against the budget.
    counted: usize,
    position_reads: u32,
    was_blocked: bool,
}

impl ThreadFiles {
    /// `None` if the thread is gone, or the kernel keeps no such account.
    pub fn schedule(&mut self, process: &Process, tid: Tid) -> Option<Schedule> {
        let open = || process.open_thread_file(tid, "schedstat");
        read(&mut self.schedule, open, Schedule::parse)
            .inspect_err(|error| log::trace!("cannot read the schedule of thread {tid}: {error}"))
            .ok()
    }

    pub fn position(&mut self, process: &Process, tid: Tid) -> io::Result<Position> {
        let open = || process.open_thread_file(tid, "syscall");
        let position = read(&mut self.position, open, Position::parse)
            .inspect_err(|error| log::trace!("cannot read the position of thread {tid}: {error}"));

        self.position_reads = self.position_reads.saturating_add(1);
        self.was_blocked = matches!(position, Ok(Position::Blocked { .. }));
        position
    }

    /// Whether the last position read was that of a blocked thread.
    pub fn was_blocked(&self) -> bool {
        self.was_blocked
    }

    /// Closes what is not worth keeping, or does not fit in the budget. `spare` is the number of
    /// files that all threads together may still keep open.
    pub fn fit_budget(&mut self, spare: &mut usize) {
        let affordable = self.counted + *spare;
        if affordable < 1 {
            self.schedule = None;
        }
        if affordable < 2 || self.position_reads < READS_WORTH_KEEPING {
            self.position = None;
        }

        self.counted = usize::from(self.schedule.is_some()) + usize::from(self.position.is_some());
        *spare = affordable - self.counted;
    }

    pub fn close(&mut self, spare: &mut usize) {
        self.schedule = None;
        self.position = None;
        *spare += std::mem::take(&mut self.counted);
    }
}

/// Reads the file that is `kept`, after opening it if need be. A file that fails is not kept.
fn read<T>(
    kept: &mut Option<File>,
    open: impl FnOnce() -> io::Result<File>,
    parse: fn(&[u8]) -> Option<T>,
) -> io::Result<T> {
    let file = match kept.take() {
        Some(file) => file,
        None => open()?,
    };

    let mut text = [0; MAX_TEXT];
    let length = file.read_at(&mut text, 0)?;
    *kept = Some(file);
    parse(&text[..length]).ok_or_else(|| io::ErrorKind::InvalidData.into())
}
