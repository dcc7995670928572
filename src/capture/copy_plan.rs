//! Which memory to copy for one thread's stack. The plan learns from the copies that fell short.
//!
//! The process's mappings are not consulted: they are slow to read and soon stale, and a copy ends
//! by itself at the first page that cannot be read, which is normally where the stack ends.

use super::Snapshot;
use crate::arch::{RED_ZONE, WORD_SIZE};
use crate::runtime;
use crate::sys::{Tid, page_size};
use crate::target::Process;
use crate::unwind::{End, Memory, Stack};
use std::ops::Range;

/// How much is copied of one stack at first, and at most.
const FIRST_LENGTH: u64 = 32 << 10;
const MAX_LENGTH: u64 = 64 << 20;
/// The length is multiplied by this after a copy that fell short.
const GROWTH: u64 = 16;
/// An address within this many lengths beyond a copy is taken to be on the same stack.
const NEARBY_LENGTHS: u64 = 4;
/// After a copy that was this many times longer than the stack, the length loses one part in
/// `SHRINKAGE`.
const WASTEFUL: u64 = 4;
const SHRINKAGE: u64 = 16;

const MAX_OTHER_STACKS: usize = 3;
/// How far the stack pointer of another stack may sink and still be within the copy.
const SLACK: u64 = 16 << 10;
/// How much is copied of the outermost frame.
const ROOT_FRAME: u64 = 512;

pub struct CopyPlan {
    /// How much is copied of each stack.
    length: u64,
    /// Pages where the stack went on, as it does below a handler on an alternate signal stack.
    /// Oldest first.
    other_stacks: Vec<u64>,
    /// Where the last stack ended. Other memory often follows it with no gap, and copying that
    /// lengthens a stop.
    top: Option<u64>,
    may_trim: bool,
}

impl CopyPlan {
    /// `may_trim` lets a copy end where the last stack did. That is wrong for snapshots that are
    /// kept: they are also read for variables, which may lie beyond the root.
    pub fn new(may_trim: bool) -> CopyPlan {
        CopyPlan {
            length: FIRST_LENGTH,
            other_stacks: Vec::new(),
            top: None,
            may_trim,
        }
    }

    /// Copies some small `extras`, and the stack that the snapshot's registers point to.
    pub fn copy(
        &self,
        process: &Process,
        tid: Tid,
        extras: Vec<Range<u64>>,
        snapshot: &mut Snapshot,
    ) {
        let sp = snapshot.registers.sp();

        let mut ranges = extras;
        for &page in &self.other_stacks {
            ranges.push(page.saturating_sub(SLACK)..page);
            ranges.push(self.range_from(page));
        }
        ranges.push(self.own_stack(sp));
        snapshot.copy(process, tid, &ranges);

        // Once a stack has overflowed, its red zone, or even its first words, lie in the guard
        // page.
        if snapshot.word(sp).is_none() {
            let next_page = sp.saturating_add(1).checked_next_multiple_of(page_size());
            let ranges = [
                self.range_from(next_page.unwrap_or(sp)),
                self.range_from(sp),
            ];
            snapshot.copy(process, tid, &ranges);
        }

        // Only a thread that has been seen to change stacks is worth another system call.
        if !self.other_stacks.is_empty()
            && let Some(start) = runtime::go::next_stack(&snapshot.registers, snapshot)
        {
            snapshot.copy(process, tid, &[self.range_from(start)]);
        }
    }

    fn range_from(&self, start: u64) -> Range<u64> {
        start..start.saturating_add(self.length)
    }

    fn own_stack(&self, sp: u64) -> Range<u64> {
        let range = self.range_from(sp.saturating_sub(RED_ZONE));
        match self.top {
            Some(top) if (sp.saturating_add(ROOT_FRAME)..range.end).contains(&top) => {
                range.start..top
            }
            _ => range,
        }
    }

    /// Whether the next copy is likely to be a short one.
    pub fn is_short(&self, sp: u64) -> bool {
        self.top
            .is_some_and(|top| top.wrapping_sub(sp) <= FIRST_LENGTH)
    }

    /// Learns that a walk needed `address`, which the snapshot lacks. Returns whether a new copy
    /// might have it.
    pub fn widen(&mut self, address: u64, snapshot: &Snapshot) -> bool {
        // The copy was trimmed, and this stack goes further than the last one.
        if let Some(top) = self.top.take()
            && snapshot.whole_ranges().any(|range| range.end == top)
        {
            return true;
        }

        let is_just_beyond = |range: &Range<u64>| {
            let distance = address.saturating_add(WORD_SIZE).wrapping_sub(range.end);
            self.is_full_length(range) && distance < NEARBY_LENGTHS * self.length
        };
        if snapshot.whole_ranges().any(is_just_beyond) {
            let before = self.length;
            self.length = (GROWTH * before).min(MAX_LENGTH);
            return self.length > before;
        }

        self.add_other_stack(address & !(page_size() - 1))
    }

    /// Returns whether the page is new.
    fn add_other_stack(&mut self, page: u64) -> bool {
        if self.other_stacks.contains(&page) {
            return false;
        }

        if self.other_stacks.len() == MAX_OTHER_STACKS {
            self.other_stacks.remove(0);
        }
        self.other_stacks.push(page);
        true
    }

    /// Learns where a walk ended. The length shrinks a little after a copy that was much longer
    /// than the stack, as happens to stacks on the heap.
    pub fn narrow(&mut self, stack: &Stack, snapshot: &Snapshot) {
        self.top = None;
        if stack.end != End::Root {
            return;
        }

        let root = stack.frames.last();
        if self.may_trim
            && self.other_stacks.is_empty()
            && stack.frames.iter().all(|frame| !frame.guessed)
        {
            self.top = root.and_then(|root| root.sp.checked_add(ROOT_FRAME));
        }

        let used = root.map_or(0, |root| root.sp.wrapping_sub(snapshot.registers.sp()));
        let was_filled = snapshot
            .whole_ranges()
            .any(|range| self.is_full_length(range));
        if was_filled && used < self.length / WASTEFUL {
            self.length = (self.length - self.length / SHRINKAGE).max(FIRST_LENGTH);
        }
    }

    fn is_full_length(&self, range: &Range<u64>) -> bool {
        range.end - range.start == self.length
    }
}
