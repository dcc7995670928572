//! A process as `/proc` or a core file shows it: threads, mappings, memory and namespaces. Nothing
//! here stops a thread.

mod access;
mod core;
mod find;
pub mod maps;
mod process;
pub mod resident;
mod shortage;
pub mod stack;
pub mod thread;

pub use self::core::{CorePaths, FatalSignal, SavedThread};
pub use access::{NO_POSITIONS, UNREADABLE_CALLS, user_name, why_not_stoppable};
pub use find::find_process;
pub use process::{Process, Status};

/// An entry of the auxiliary vector, which the kernel gave the program at its start.
fn auxiliary_value(vector: &[u8], key: u64) -> Option<u64> {
    let pairs = vector
        .as_chunks()
        .0
        .as_chunks()
        .0
        .iter()
        .map(|pair: &[_; 2]| pair.map(u64::from_le_bytes));
    pairs
        .filter_map(|[found, value]| (found == key).then_some(value))
        .next()
}
pub use shortage::Shortage;
