//! The code that runs inside the target: the hooks of the allocator and of locks, and the commands
//! that put them in and take them out.
//!
//! It is copied into place as it is, so it has no data, no relocations and no imports; `layout.ld`
//! checks that. It must not panic, allocate, touch `errno` or thread-local storage, or hold a lock
//! while a hook runs. A hook makes no system call of its own either, since the program may forbid
//! any of them at any time.
#![no_std]
#![deny(clippy::undocumented_unsafe_blocks)]

#[cfg_attr(target_arch = "aarch64", path = "aarch64/mod.rs")]
#[cfg_attr(target_arch = "x86_64", path = "x86_64/mod.rs")]
mod arch;
mod blocks;
mod call;
#[path = "../check_tables.rs"]
mod check_tables;
mod command;
mod handlers;
#[allow(dead_code, reason = "only rtop reads the rows")]
#[path = "../hookable.rs"]
mod hookable;
mod hooks;
mod kernel;
mod locks;
mod mappings;
mod patch;
mod precedent;
#[cfg_attr(
    target_arch = "aarch64",
    allow(dead_code, reason = "it has no detours")
)]
#[path = "../protocol.rs"]
mod protocol;
mod pthread;
mod quarantine;
mod ring;
mod sampling;
mod shared;
mod stack;
mod strays;

use arch::{region, thread_pointer};
use core::sync::atomic::AtomicU64;
use protocol::{SHORT_SPREAD, Slot, Switch, Table};

/// What lies at an offset in the region. `T` must consist of atomics, or of bytes that rtop wrote
/// before any hook ran.
#[inline(always)]
fn at<T>(offset: usize) -> &'static T {
    // SAFETY: the region stays mapped for the life of the process, and callers pass aligned offsets
    // within it.
    unsafe { &*((region() + offset) as *const T) }
}

fn table() -> &'static Table {
    at(protocol::TABLE)
}

fn switch() -> &'static Switch {
    at(protocol::SWITCH)
}

fn get(word: &AtomicU64) -> u64 {
    word.load(arch::LOADING)
}

fn set(word: &AtomicU64, value: u64) {
    word.store(value, arch::STORING);
}

/// The calling thread's sampling state, which is no GOT slot. The hooks' fast path computes the
/// same hash.
fn slot() -> &'static Slot {
    let index = (thread_pointer() as u32).wrapping_mul(SHORT_SPREAD) >> (32 - protocol::SLOT_BITS);
    at(protocol::SLOTS + index as usize * size_of::<Slot>())
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    unsafe extern "C" {
        /// Defined nowhere, so the agent links only if no path leads here.
        safe fn the_agent_must_not_panic() -> !;
    }
    the_agent_must_not_panic()
}
