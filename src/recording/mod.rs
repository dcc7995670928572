//! The recording: a profile's records in a file that is appended to as the run goes.
//! docs/formats.md has the layout, and `model::record` has the records.

mod framing;
mod read;
pub mod store;
mod symbolize;
mod write;

pub use read::{open, read};
pub use write::Writer;
