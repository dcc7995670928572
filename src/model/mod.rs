//! The plain data that all layers share: frames, waits and the records of a profile. It depends on
//! no layer above.

pub mod filter;
pub mod frame;
pub mod heap;
pub mod record;
pub mod wait;

/// Things of one kind are numbered from 0, in the order in which the records introduce them.
pub type Id = u32;

/// A length of time, or a moment on the clock of [`crate::sys::clock::now`], in nanoseconds.
pub type Nanos = u64;

pub const MICROSECOND: Nanos = 1000;
pub const MILLISECOND: Nanos = 1000 * MICROSECOND;
pub const SECOND: Nanos = 1000 * MILLISECOND;
