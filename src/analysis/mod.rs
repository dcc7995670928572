//! What is worked out from a profile, for the UI and for every export alike.
//!
//! Most functions here take a profile and a list of its cells, which a [`select::Filter`] has
//! chosen. None of them knows how its result will be shown. [`findings::Diagnosis`] draws the
//! conclusions from the rest.

pub mod activity;
pub mod annotate;
pub mod clues;
pub mod counters;
pub mod diff;
pub mod findings;
pub mod flat;
pub mod growth;
pub mod leaks;
pub mod locks;
pub mod names;
pub mod places;
pub mod probes;
pub mod programs;
mod rows;
pub mod select;
pub mod spots;
pub mod stalls;
pub mod sums;
pub mod suppress;
pub mod tasks;
pub mod threads;
pub mod tree;
