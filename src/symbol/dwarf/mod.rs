//! A module's DWARF, read one unit at a time.
//!
//! Only the units that an address or a search leads to are read, so the cost does not grow with the
//! size of the program. Corruption costs the unit that has it, and leaves a warning on the module.

#![expect(
    clippy::arc_with_non_send_sync,
    reason = "gimli wants the supplement in an `Arc`"
)]

mod body;
mod calls;
mod debug_info;
mod die;
mod headers;
mod index;
mod inlined;
mod language;
mod line_tables;
mod lines;
mod naming;
mod outline;
mod ranges;
mod search;
mod sections;
mod split;
mod type_units;
mod unit;
mod units;

pub use calls::{Described, callee, calls_at};
pub use debug_info::{DebugInfo, SharedDebugInfo};
pub use die::{Die, DieKey};
pub use index::NameKind;
pub use inlined::inlined_calls;
pub use line_tables::{LineTables, embedded_sources};
pub use search::search;

use crate::elf::{Reader, Svma};
use crate::module::Module;
use std::fmt::Display;

/// The sections of one file: a module, a debug file, a `dwz` supplement or a `.dwo` file.
type Dwarf = gimli::Dwarf<Reader>;
type UnitHeader = gimli::UnitHeader<Reader>;
/// A debugging information entry with its attributes, but without the unit that gives them meaning.
type RawDie = gimli::DebuggingInformationEntry<Reader>;

/// How many references are followed from one entry, and how many scopes outwards.
const MAX_HOPS: usize = 16;

const CORRUPT: &str =
    "its debug information is corrupt, so some lines and inlined calls are missing";

/// Tells the user that the module's DWARF is corrupt, and the log why.
fn report_corruption(module: &Module, cause: impl Display) {
    log::debug!("{}: corrupt DWARF: {cause}", module.name);
    module.warn(CORRUPT.into());
}

/// Whether a range starts in real code. The linker leaves what it discards at address 0 or 1.
fn is_live(module: &Module, start: u64) -> bool {
    start > 1 && module.elf.is_code(Svma(start))
}
