//! Whether a borrowed thread can call glibc's `free`. It would wait for ever for a lock that it holds
//! itself, so it must be proved to be outside the allocator.

use super::{exports, syscalls};
use crate::arch::syscall::Syscall;
use crate::inject::BorrowedThread;
use crate::module::{AddressSpace, Placed};
use crate::target::Process;
use crate::unwind::{End, Memory, Options, Unwinder};
use std::sync::Arc;

/// These call other code, or sleep, while they hold the allocator's locks.
const HOLDERS: [&str; 3] = ["fork", "malloc_stats", "malloc_info"];

pub fn may_free(thread: &BorrowedThread, libc: &Placed, space: &mut AddressSpace) -> bool {
    if !syscalls::of_free()
        .into_iter()
        .all(|call| thread.may_call(call))
    {
        return false;
    }

    let process = Arc::clone(space.process());
    let memory = Live(&process);
    let stack = Unwinder::default().unwind(thread.registers(), &memory, space, Options::default());

    let holders = Vec::from_iter(HOLDERS.iter().filter_map(|name| exports::find(libc, name)));
    let is_holder = |address| holders.iter().any(|it| it.code.contains(&address));
    let mut frames = stack.frames.iter();
    let is_plain = frames.all(|it| !it.is_signal && !it.guessed && !is_holder(it.instruction()));

    // The allocator's own functions have no symbols, so a thread that runs in libc may be in one. So
    // may one that runs in the vDSO or in generated code.
    let is_outside = match thread.interrupted_call() {
        Some(call) => is_no_call_of_allocator(&call),
        None => stack.frames.first().is_some_and(|top| {
            top.placed
                .as_ref()
                .is_some_and(|it| it != libc && it.module.name.starts_with('/'))
        }),
    };
    stack.end == End::Root && is_plain && is_outside
}

/// The allocator sleeps only for a lock of its own.
fn is_no_call_of_allocator(call: &Syscall) -> bool {
    let operation = call.args[1] as i32 & !libc::FUTEX_PRIVATE_FLAG;
    let waits_for_lock = call.number == libc::SYS_futex && operation == libc::FUTEX_WAIT;
    !waits_for_lock && call.number != libc::SYS_clone
}

struct Live<'a>(&'a Process);

impl Memory for Live<'_> {
    fn word(&self, address: u64) -> Option<u64> {
        self.0.read_word(address)
    }
}
