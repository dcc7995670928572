//! Which memory to copy for one thread's stack. It learns from the copies that fell short.
//!
//! The process's mappings are not consulted: they are slow to read and soon stale, and a copy ends
//! by itself at the first page that cannot be read, which is normally where the stack ends.

use super::Snapshot;
use crate::arch::{FP, RED_ZONE};
use crate::sys::Tid;
use crate::sys::page_size;
use crate::target::Process;
use crate::unwind::{End, Memory, Stack};
use std::ops::Range;

const FIRST_LENGTH: u64 = 32 << 10;
/// The most that is copied of one stack.
const MAX_LENGTH: u64 = 64 << 20;
const MAX_OTHER_STACKS: usize = 3;
/// How far the stack pointer of another stack may sink and still be within the copy.
const SLACK: u64 = 16 << 10;
/// How much is copied of the outermost frame.
const ROOT_FRAME: u64 = 512;

pub struct Reach {
    length: u64,
    /// Pages where the stack went on, as it does below a handler on an alternate signal stack.
    /// Oldest first.
    elsewhere: Vec<u64>,
    /// Where the last stack ended. Other memory often follows it with no gap, and copying that
    /// lengthens a stop.
    top: Option<u64>,
    may_trim: bool,
}

impl Reach {
    /// Snapshots that are kept are also read for variables, which may lie beyond the root, so they
    /// may not be trimmed.
    pub fn new(may_trim: bool) -> Reach {
        Reach {
            length: FIRST_LENGTH,
            elsewhere: Vec::new(),
            top: None,
            may_trim,
        }
    }

    /// Copies the small `extras`, and the stack that the snapshot's registers point to.
    pub fn copy(
        &self,
        process: &Process,
        tid: Tid,
        mut extras: Vec<Range<u64>>,
        snapshot: &mut Snapshot,
    ) {
        let from = |start: u64| start..start.saturating_add(self.length);
        let sp = snapshot.registers.sp();
        for &page in &self.elsewhere {
            extras.extend([page.saturating_sub(SLACK)..page, from(page)]);
        }
        let own = from(sp.saturating_sub(RED_ZONE));
        extras.push(
            own.start
                ..self
                    .top
                    .filter(|&top| (sp.saturating_add(ROOT_FRAME)..own.end).contains(&top))
                    .unwrap_or(own.end),
        );
        snapshot.copy(process, tid, &extras);
        // Once a stack has overflowed, its red zone, or even its first words, lie in the guard
        // page.
        if snapshot.word(sp).is_none() {
            snapshot.copy(
                process,
                tid,
                &[
                    from(
                        sp.saturating_add(1)
                            .checked_next_multiple_of(page_size())
                            .unwrap_or(sp),
                    ),
                    from(sp),
                ],
            );
        }
        // Go's system stack leads to another goroutine's stack each time, so no place can be
        // remembered for it.
        if !self.elsewhere.is_empty()
            && let Some(exit) = where_frame_pointers_leave(snapshot)
        {
            snapshot.copy(process, tid, &[from(exit)]);
        }
    }

    /// Takes in that a walk needed `address`. Returns whether a new copy might have it.
    pub fn widen(&mut self, address: u64, snapshot: &Snapshot) -> bool {
        if self
            .top
            .take()
            .is_some_and(|top| snapshot.whole_ranges().any(|range| range.end == top))
        {
            return true;
        }
        let just_beyond = |range: &Range<u64>| {
            range.end - range.start == self.length
                && address.saturating_add(8).wrapping_sub(range.end) < 4 * self.length
        };
        if snapshot.whole_ranges().any(just_beyond) {
            let before = self.length;
            self.length = (16 * before).min(MAX_LENGTH);
            return self.length > before;
        }
        let page = address & !(page_size() - 1);
        if self.elsewhere.contains(&page) {
            return false;
        }
        if self.elsewhere.len() == MAX_OTHER_STACKS {
            self.elsewhere.remove(0);
        }
        self.elsewhere.push(page);
        true
    }

    /// Whether the next copy is likely to be a short one.
    pub fn is_short(&self, sp: u64) -> bool {
        self.top
            .is_some_and(|top| top.wrapping_sub(sp) <= FIRST_LENGTH)
    }

    /// Takes in where a walk ended. The length shrinks a little after a copy that was much longer
    /// than the stack, as happens to stacks on the heap.
    pub fn narrow(&mut self, stack: &Stack, snapshot: &Snapshot) {
        if stack.end != End::Root {
            return self.top = None;
        }
        let used = stack
            .frames
            .last()
            .map_or(0, |root| root.sp.wrapping_sub(snapshot.registers.sp()));
        let is_plain = self.may_trim
            && self.elsewhere.is_empty()
            && stack.frames.iter().all(|frame| !frame.guessed);
        self.top = stack
            .frames
            .last()
            .filter(|_| is_plain)
            .and_then(|root| root.sp.checked_add(ROOT_FRAME));
        let was_filled = snapshot
            .whole_ranges()
            .any(|range| range.end - range.start == self.length);
        if was_filled && used < self.length / 4 {
            self.length = (self.length - self.length / 16).max(FIRST_LENGTH);
        }
    }
}

fn where_frame_pointers_leave(snapshot: &Snapshot) -> Option<u64> {
    let chain = std::iter::successors(snapshot.registers.get(FP), |&fp| snapshot.word(fp));
    chain
        .take(256)
        .find(|&fp| snapshot.word(fp).is_none())
        .filter(|&fp| fp >= page_size() && fp % 8 == 0)
}
