//! From captured threads to their names, waits, holders and deadlocks. Both programs go through
//! here.

pub mod deadlock;
pub mod wait;
