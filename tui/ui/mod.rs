//! The terminal UI. Keys change a state, `data` sums the profile up for that state, and `views`
//! draws it. `event_loop` ties the three together.

mod data;
mod event_loop;
mod flame;
mod jobs;
mod keys;
mod moves;
pub mod overview;
pub mod picker;
mod processes;
mod rows;
mod state;
mod terminal;
#[cfg(test)]
mod tests;
mod views;
mod zoom;

pub use data::Source;
pub use event_loop::{DownloadProgress, Live, show};
