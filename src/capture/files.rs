//! The two files of a thread that each look reads. They are kept open while descriptors last.

use crate::sys::Tid;
use crate::target::Process;
use crate::target::thread::{Position, Schedule};
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

#[derive(Default)]
pub struct ThreadFiles {
    schedule: Option<File>,
    position: Option<File>,
    /// How many of the two are counted against the budget.
    counted: usize,
    position_reads: u32,
    was_blocked: bool,
}

impl ThreadFiles {
    /// `None` if the thread is gone, or the kernel keeps no such account.
    pub fn schedule(&mut self, process: &Process, tid: Tid) -> Option<Schedule> {
        read(
            &mut self.schedule,
            || process.open_thread_file(tid, "schedstat"),
            Schedule::parse,
        )
        .ok()
    }

    pub fn position(&mut self, process: &Process, tid: Tid) -> io::Result<Position> {
        self.position_reads = self.position_reads.saturating_add(1);
        let position = read(
            &mut self.position,
            || process.open_thread_file(tid, "syscall"),
            Position::parse,
        );
        self.was_blocked = matches!(position, Ok(Position::Blocked { .. }));
        position
    }

    /// Whether the last position read was that of a blocked thread.
    pub fn was_blocked(&self) -> bool {
        self.was_blocked
    }

    /// Closes what is not worth keeping, or that `spare` cannot pay for. Most threads never need
    /// `syscall` again.
    pub fn settle(&mut self, spare: &mut usize) {
        let affordable = self.counted + *spare;
        self.schedule.take_if(|_| affordable < 1);
        self.position
            .take_if(|_| affordable < 2 || self.position_reads < 4);
        self.counted = usize::from(self.schedule.is_some()) + usize::from(self.position.is_some());
        *spare = affordable - self.counted;
    }

    pub fn close(&mut self, spare: &mut usize) {
        self.schedule = None;
        self.position = None;
        *spare += std::mem::take(&mut self.counted);
    }
}

fn read<T>(
    slot: &mut Option<File>,
    open: impl FnOnce() -> io::Result<File>,
    parse: fn(&[u8]) -> Option<T>,
) -> io::Result<T> {
    let file = slot.take().map_or_else(open, Ok)?;
    let mut text = [0; 256];
    let length = file.read_at(&mut text, 0)?;
    *slot = Some(file);
    parse(&text[..length]).ok_or_else(|| io::ErrorKind::InvalidData.into())
}
