//! The bounds of a thread's own stack.
//!
//! A mapping does not tell them. From glibc 2.42 on, a guard is a marker within the stack's
//! mapping, so the kernel merges the stacks of all threads into one, and a program may also have
//! given a thread memory from its heap.

use super::maps::{self, Mapping};
use super::process::Process;
use super::pthread;
use crate::sys::{Tid, page_size};
use std::ops::Range;

const WORD: usize = size_of::<u64>();
/// At most this much alignment lies between glibc's control block and the top of the stack.
const MAX_ALIGNMENT: u64 = 64 << 10;
/// The largest mapping without access that is taken for a guard.
const MAX_GUARD: u64 = 1 << 20;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ThreadStack {
    /// The guard is not included. The top has the thread-locals, or for the main thread the
    /// environment.
    pub range: Range<u64>,
    pub source: StackSource,
}

/// What told us the bounds of a stack.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StackSource {
    /// The main thread's mapping, which grows as it is used.
    Main,
    /// glibc's record of the thread.
    ControlBlock,
    /// A mapping with a guard below it, for threads that glibc does not know. It may be more than a
    /// stack.
    GuardedMapping,
}

impl ThreadStack {
    /// The thread's own stack, if `address` lies in it. It needs no stop.
    pub fn holding(
        address: u64,
        process: &Process,
        tid: Tid,
        mappings: &[Mapping],
    ) -> Option<ThreadStack> {
        if let Some(range) = recorded(process, tid) {
            return range.contains(&address).then_some(ThreadStack {
                range,
                source: StackSource::ControlBlock,
            });
        }

        let index = maps::position(mappings, address)?;
        let range = mappings[index].range.clone();
        if mappings[index].path.as_os_str() == "[stack]" {
            return Some(ThreadStack {
                range,
                source: StackSource::Main,
            });
        }

        let below = &mappings[index.checked_sub(1)?];
        let is_guard = !below.writable
            && below.file.is_none()
            && below.range.end - below.range.start <= MAX_GUARD;
        (is_guard && below.range.end == range.start).then_some(ThreadStack {
            range,
            source: StackSource::GuardedMapping,
        })
    }
}

/// The bounds that glibc has for the thread, without the guard. It has none for the main thread.
pub fn recorded(process: &Process, tid: Tid) -> Option<Range<u64>> {
    let block = process.control_block(tid)?;
    let mut bytes = [0; pthread::GLIBC_MAX_SIZE];
    let length = process.read(block, &mut bytes);

    let (words, _) = bytes[..length].as_chunks();
    let words: Vec<u64> = words.iter().copied().map(u64::from_ne_bytes).collect();
    let word = |address: u64| {
        words
            .get(address.wrapping_sub(block) as usize / WORD)
            .copied()
    };
    if !pthread::is_glibc_block(block, word) {
        return None;
    }

    // The search runs backwards, because the thread's `pthread_setspecific` values come earlier in
    // the block, and could look the same.
    let mut candidates = words.array_windows().enumerate().rev();
    candidates.find_map(|(index, fields)| described_stack(block, index * WORD, fields))
}

/// The stack that three words at `offset` in the control block describe, if they are glibc's fields
/// `stackblock`, `stackblock_size` and `guardsize`.
///
/// The offset of those fields differs between versions. They are recognised by describing memory at
/// whose very top the block itself lies.
fn described_stack(block: u64, offset: usize, fields: &[u64; 3]) -> Option<Range<u64>> {
    let &[start, size, guard] = fields;
    let range = start.checked_add(guard)?..start.checked_add(size)?;

    let room_above = range.end.checked_sub(block)?;
    let most_room = pthread::GLIBC_MAX_SIZE as u64 + MAX_ALIGNMENT;
    let has_block_at_top = range.start < block && (offset as u64..most_room).contains(&room_above);

    let is_plausible = start >= page_size() && guard.is_multiple_of(page_size());
    (has_block_at_top && is_plausible).then_some(range)
}
