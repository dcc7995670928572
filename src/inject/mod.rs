//! Running our code in a thread of the target.

pub mod borrow;
pub mod moment;
