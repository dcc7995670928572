//! Arguments, locals and globals, from DWARF and memory alone. No code runs in the target, and
//! nothing is written.
//!
//! A value is shown only where the debug information places it and the bytes there are known. All
//! else reads `<optimized out>` or `<unavailable>`.

mod data;
mod dynamic;
mod error;
mod evaluate;
pub mod expression;
mod frames;
mod global;
mod key;
mod library;
mod locate;
mod lock_name;
mod memory;
mod print;
mod scope;
mod steps;
mod thread_local;
mod type_name;

pub use error::{Failure, Missing};
pub use frames::{Variable, Variables, WantedVariables};

use crate::module::{AddressSpace, Catalog, Placed};
use crate::symbol::Symbolizer;
use crate::symbol::types::{self, little_endian};
use crate::sys::Tid;
use crate::target::Process;
use crate::unwind::Unwinder;
use memory::Memory;
use std::sync::Arc;

/// The size of a pointer and of a general register, in bytes.
const WORD_SIZE: usize = size_of::<u64>();

/// What has been worked out from debug information. It serves any process, at any time, and lets go
/// of what it knows of a module once that is retired.
#[derive(Default)]
pub struct ValueCache {
    types: types::Types,
    functions: scope::Functions,
    tail_calls: locate::TailCalls,
    globals: global::Globals,
    dynamic_types: dynamic::DynamicTypes,
    unwinder: Unwinder,
}

/// Reads the values of one process, for one dump.
pub struct ValueReader<'a> {
    cache: &'a mut ValueCache,
    symbols: &'a mut Symbolizer,
    memory: Memory<'a>,
    /// Whose thread-local variables are meant.
    thread: Option<Tid>,
    has_met_thread_local: bool,
}

impl<'a> ValueReader<'a> {
    /// `symbols` must come from [`Symbolizer::for_values`].
    pub fn new(
        process: &Arc<Process>,
        catalog: &Arc<Catalog>,
        cache: &'a mut ValueCache,
        symbols: &'a mut Symbolizer,
    ) -> ValueReader<'a> {
        let space = AddressSpace::new(Arc::clone(process), Arc::clone(catalog));
        ValueReader {
            cache,
            symbols,
            memory: Memory::new(space),
            thread: None,
            has_met_thread_local: false,
        }
    }

    /// The main program, as opposed to its libraries.
    fn program(&mut self) -> Option<Placed> {
        self.memory.space.program()
    }
}
