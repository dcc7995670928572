//! The scan for leaks: which tracked blocks nothing points to.
//!
//! The process is paused while every value that may point to a block is collected. The rest is done
//! once it runs again. Blocks that we do not know of cannot be told from other memory, so all
//! memory outside the tracked blocks is a root.

mod graph;
mod in_kernel;
mod memory;
mod pause;
mod pointers;
mod stacks;
mod verdict;

pub use pause::{Scan, scan};
pub use pointers::Granules;
pub use verdict::{LostBlocks, find};
