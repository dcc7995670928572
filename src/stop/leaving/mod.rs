//! The system call that a stopped thread is leaving: finding out which it is, and having it made again.
//! The kernel shows a tracer more of that on some processors than on others.

#[cfg(target_arch = "aarch64")]
mod aarch64;
#[cfg(target_arch = "x86_64")]
mod x86_64;

#[cfg(target_arch = "aarch64")]
pub use aarch64::*;
#[cfg(target_arch = "x86_64")]
pub use x86_64::*;
