//! The bounds of a thread's own stack.
//!
//! A mapping does not tell them. From glibc 2.42 on, a guard is a marker within the stack's
//! mapping, so the kernel merges the stacks of all threads into one, and a program may also have
//! given a thread memory from its heap.

use super::Process;
use super::maps::{self, Mapping};
use crate::sys::page_size;
use crate::sys::{self, Tid};
use std::ops::Range;

/// glibc's `struct pthread` is at most this large, and at most this much alignment lies between it
/// and the stack's top.
const CONTROL_BLOCK_BYTES: usize = 2560;
const MAX_ALIGNMENT: u64 = 64 << 10;
/// Where it has `header.self`, and its head of the list of robust mutexes. Neither has moved since
/// glibc 2.4.
const SELF_AT: usize = 16;
const ROBUST_HEAD_AT: u64 = 736;
/// The largest mapping without access that is taken for a guard.
const MAX_GUARD: u64 = 1 << 20;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ThreadStack {
    /// Without the guard. Its top has the thread-locals, or for the main thread the environment.
    pub range: Range<u64>,
    pub source: StackSource,
}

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
    in_control_block(process, thread_pointer(process, tid)?)
}

/// Only a stop tells the register of a live thread. But glibc gives the kernel an address within
/// the same block.
fn thread_pointer(process: &Process, tid: Tid) -> Option<u64> {
    match process.core() {
        Some(core) => Some(core.thread(tid)?.other_registers.thread_pointer),
        None => sys::memory::robust_list_head(tid)
            .ok()?
            .checked_sub(ROBUST_HEAD_AT),
    }
}

/// The fields `stackblock`, `stackblock_size` and `guardsize` follow each other, at an offset that
/// differs between versions. They are known by describing memory at whose very top the block itself
/// lies. The main thread has none.
fn in_control_block(process: &Process, block: u64) -> Option<Range<u64>> {
    let mut bytes = [0; CONTROL_BLOCK_BYTES];
    let length = process.read(block, &mut bytes);
    let words: Vec<u64> = bytes[..length]
        .as_chunks()
        .0
        .iter()
        .map(|&word| u64::from_ne_bytes(word))
        .collect();
    if words.get(SELF_AT / 8) != Some(&block) {
        return None;
    }

    let as_stack = |(index, &[start, size, guard]): (usize, &[u64; 3])| {
        let range = start.checked_add(guard)?..start.checked_add(size)?;
        let room_above = range.end.checked_sub(block)?;
        let fits =
            (8 * index as u64..CONTROL_BLOCK_BYTES as u64 + MAX_ALIGNMENT).contains(&room_above);
        (fits && start >= page_size() && guard.is_multiple_of(page_size()) && range.start < block)
            .then_some(range)
    };
    // The thread's `pthread_setspecific` values come earlier, and could look the same.
    words.array_windows().enumerate().rev().find_map(as_stack)
}
