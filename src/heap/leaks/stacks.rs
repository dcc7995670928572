//! The part of a thread's stack below its stack pointer, where calls that have returned leave stale
//! pointers.
//!
//! That part is not always dead. A coroutine or a signal handler can run on an array in a frame of
//! the thread's own stack, and the frames of the thread's suspended calls are then below the stack
//! pointer.

use crate::arch::{RED_ZONE, Registers};
use crate::module::{AddressSpace, Placed};
use crate::sys::Tid;
use crate::target::Process;
use crate::target::maps::Mapping;
use crate::target::stack::{StackSource, ThreadStack};
use crate::unwind::{End, Memory, Options, Unwinder};
use std::ops::Range;

/// The most of a stack that is copied. What lies below a deeper one stays in doubt.
const MAX_COPY: u64 = 1 << 20;

/// A thread on its own stack, as it was during the pause.
pub struct PausedStack {
    pub bounds: Range<u64>,
    registers: Registers,
    /// From the stack pointer up.
    copy: Vec<u8>,
}

impl PausedStack {
    /// `None` unless the thread is on its own stack, whose bounds are known.
    pub fn copy(
        process: &Process,
        tid: Tid,
        registers: Registers,
        mappings: &[Mapping],
    ) -> Option<PausedStack> {
        let stack = ThreadStack::holding(registers.sp(), process, tid, mappings)?;
        if stack.source == StackSource::GuardedMapping {
            return None;
        }
        let bounds = stack.range;

        let mut copy = vec![0; (bounds.end - registers.sp()).min(MAX_COPY) as usize];
        let length = process.read(registers.sp(), &mut copy);
        copy.truncate(length);
        Some(PausedStack {
            bounds,
            registers,
            copy,
        })
    }

    /// The part of the stack that the current call does not use.
    pub fn below(&self) -> Range<u64> {
        self.bounds.start..self.registers.sp().saturating_sub(RED_ZONE)
    }

    /// Whether the thread's calls lead all the way up to where glibc started it. Then none is
    /// suspended further down.
    pub fn is_dead_below(
        &self,
        unwinder: &mut Unwinder,
        space: &mut AddressSpace,
        libc: &Placed,
    ) -> bool {
        let stack = unwinder.unwind(self.registers, self, space, Options::default());

        // The root is `_start` or `clone`, and calls glibc. The root of a coroutine calls the
        // program's code.
        let starter = stack.frames.iter().rev().nth(1);
        let starter = starter.and_then(|frame| frame.placed.as_ref());
        let is_glibc = |placed: &Placed| placed == libc || is_libpthread(placed);
        stack.end == End::Root && starter.is_some_and(is_glibc)
    }
}

/// Before glibc 2.34, threads start in a library of their own.
fn is_libpthread(placed: &Placed) -> bool {
    let name = placed.module.path.file_name();
    name.is_some_and(|name| name.as_encoded_bytes().starts_with(b"libpthread"))
}

impl Memory for PausedStack {
    fn word(&self, address: u64) -> Option<u64> {
        crate::arch::word_in_copy(&self.copy, self.registers.sp(), address)
    }
}
