//! The recording: a profile's records in a file that is appended to as the run goes, or in a ring
//! that keeps only the latest. docs/formats.md has the layout, and `model::record` has the records.

mod excerpt;
mod framing;
mod read;
mod ring;
pub mod store;
mod symbolize;
mod tables;
mod write;

pub use excerpt::{Excerpt, LEAD};
pub use read::{open, read};
pub use ring::{Past, Ring};
pub use tables::Tables;
pub use write::Writer;
