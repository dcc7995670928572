//! `struct pthread`, the control block that the C library keeps for each thread, and where that and the
//! thread-locals are in relation to the thread pointer.

#[cfg(target_arch = "aarch64")]
mod aarch64;
#[cfg(target_arch = "x86_64")]
mod x86_64;

#[cfg(target_arch = "aarch64")]
pub use aarch64::*;
#[cfg(target_arch = "x86_64")]
pub use x86_64::*;

/// Reads the word at an address.
pub trait Words: Fn(u64) -> Option<u64> {}

impl<F: Fn(u64) -> Option<u64>> Words for F {}
