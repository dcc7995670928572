//! Go 1.18 and later: the stacks of its threads, and its goroutines.

mod goroutine;
mod goroutines;
mod layout;
mod stacks;
mod waits;

pub(super) use goroutines::Goroutines;
pub use stacks::{complete_stack, is_being_moved, next_stack};
