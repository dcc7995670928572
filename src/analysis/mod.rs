//! What is worked out from a profile, for the UI and for every export alike.
//!
//! Most functions here take a profile and a list of its cells, which a [`select::Filter`] has
//! chosen. None of them knows how its result will be shown.

pub mod annotate;
pub mod counters;
pub mod diff;
pub mod findings;
pub mod flat;
pub mod growth;
pub mod leaks;
pub mod locks;
pub mod names;
pub mod own_code;
pub mod select;
pub mod sums;
pub mod suppress;
pub mod threads;
pub mod tree;
