//! The names of C's and C++'s locks on the heap, from the variables of their waiters.

use super::guards::Suspect;
use crate::module::Catalog;
use crate::symbol::Symbolizer;
use crate::target::Process;
use crate::value::{ValueCache, ValueReader};
use std::sync::Arc;

/// Variables take more of the debug information than names do, so they have a reader of their own.
pub(super) struct LockNames {
    symbols: Symbolizer,
    values: ValueCache,
}

impl Default for LockNames {
    fn default() -> LockNames {
        LockNames {
            symbols: Symbolizer::for_values(),
            values: ValueCache::default(),
        }
    }
}

impl LockNames {
    pub fn of_awaited(
        &mut self,
        process: &Arc<Process>,
        catalog: &Arc<Catalog>,
        waiter: &Suspect,
    ) -> Option<String> {
        let address = waiter.awaited?.address?;
        let mut reader = ValueReader::new(process, catalog, &mut self.values, &mut self.symbols);
        reader.name_lock(address, waiter.frames, waiter.registers, waiter.snapshot)
    }
}
