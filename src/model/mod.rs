//! The plain data that all layers share: frames, waits and the records of a profile. It depends on
//! no layer above.

pub mod ending;
pub mod filter;
pub mod frame;
pub mod heap;
mod id;
pub mod lock;
pub mod metric;
pub mod misuse;
pub mod probe;
pub mod record;
pub mod script;
mod stack;
mod state;
mod table;
pub mod task;
pub mod wait;

pub use id::{
    CellId, CounterId, FileId, FunctionId, Id, LocationId, MetricId, ModuleIndex, ObjectId,
    ProbeId, StackId, ThreadId,
};
pub use stack::StackNode;
pub use table::Table;

/// A length of time, or a moment counted from the start of a run, in microseconds. Records and
/// profiles keep their times in this unit.
pub type Micros = u64;

pub const MICROS_PER_SECOND: Micros = 1_000_000;

/// A length of time, or a moment on the clock of [`crate::sys::clock::now`], in nanoseconds.
pub type Nanos = u64;

pub const MICROSECOND: Nanos = 1000;
pub const MILLISECOND: Nanos = 1000 * MICROSECOND;
pub const SECOND: Nanos = 1000 * MILLISECOND;
