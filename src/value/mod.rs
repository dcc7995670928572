//! Arguments, locals and globals, from DWARF and memory alone. No code runs in the target, and
//! nothing is written.
//!
//! A value is shown only where the debug information places it and the bytes there are known. All
//! else reads `<optimized out>` or `<unavailable>`.

mod call_site;
mod data;
mod evaluate;
pub mod expression;
mod frames;
mod global;
mod library;
mod location;
mod memory;
mod number;
mod print;
mod scope;
mod types;

pub use data::Missing;
pub use evaluate::Failure;
pub use frames::{Variable, Variables, Wanted};

use crate::capture::Snapshot;
use crate::module::{AddressSpace, Catalog, Placed};
use crate::symbol::Symbolizer;
use crate::target::Process;
use crate::unwind::Unwinder;
use memory::Memory;
use std::sync::Arc;

/// What has been worked out from debug information. It serves any process, at any time.
#[derive(Default)]
pub struct Knowledge {
    types: types::Types,
    functions: scope::Functions,
    tail_calls: call_site::TailCalls,
    globals: global::Globals,
    unwinder: Unwinder,
}

/// Reads the values of one process, for one dump.
pub struct ValueReader<'a> {
    known: &'a mut Knowledge,
    symbols: &'a mut Symbolizer,
    memory: Memory<'a>,
}

impl<'a> ValueReader<'a> {
    /// `symbols` must come from [`Symbolizer::for_values`].
    pub fn new(
        process: &Arc<Process>,
        catalog: &Arc<Catalog>,
        known: &'a mut Knowledge,
        symbols: &'a mut Symbolizer,
    ) -> ValueReader<'a> {
        ValueReader {
            known,
            symbols,
            memory: Memory::new(AddressSpace::new(Arc::clone(process), Arc::clone(catalog))),
        }
    }

    /// The main program, as opposed to its libraries.
    fn program(&mut self) -> Option<Placed> {
        let space = &mut self.memory.space;
        space.module_at(space.process().entry()?)
    }

    fn snapshot(&self) -> Option<&'a Snapshot> {
        self.memory.snapshot
    }
}

fn little_endian(bytes: &[u8]) -> u128 {
    bytes
        .iter()
        .take(16)
        .rfold(0, |number, &byte| number << 8 | u128::from(byte))
}
