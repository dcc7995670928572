//! A process as `/proc` or a core file shows it: threads, mappings, memory and namespaces. Nothing
//! here stops a thread.
//!
//! [`Process`] is the one interface. Behind it, `live` and `core` each implement the trait in
//! `source`. No other code asks which of the two it has; it asks what the process can tell.

mod access;
pub mod auxv;
mod children;
mod core;
pub mod descriptors;
mod ending;
mod find;
mod live;
mod load;
pub mod locals;
pub mod maps;
mod permission;
mod process;
pub mod pthread;
pub mod ranges;
pub mod resident;
mod shortage;
mod signal;
pub mod smaps;
mod source;
pub mod stack;
mod status;
pub mod thread;

pub use self::core::CorePaths;
pub use access::{NO_POSITIONS, UNREADABLE_CALLS, why_not_stoppable};
pub use children::ChildFinder;
pub use ending::EndingReader;
pub use find::{find_process, is_pid};
pub use load::LoadFile;
pub use permission::user_name;
pub use process::Process;
pub use shortage::DescriptorShortage;
pub use signal::FatalSignal;
pub use source::{Crashed, SavedThread};
pub use status::Status;
