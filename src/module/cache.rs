//! What a layer has worked out about each module, kept until the module is retired.

use super::{Module, ModuleId};
use rustc_hash::FxHashMap;
use std::sync::Arc;

/// Whatever outlives a stack and holds a module, or bytes of its files, belongs in one of these.
/// Otherwise a long run keeps every file mapped that it has ever seen.
pub struct ModuleCache<T> {
    entries: FxHashMap<ModuleId, (Arc<Module>, T)>,
}

impl<T> Default for ModuleCache<T> {
    fn default() -> Self {
        ModuleCache {
            entries: FxHashMap::default(),
        }
    }
}

impl<T> ModuleCache<T> {
    pub fn get(&self, module: &Module) -> Option<&T> {
        self.entries.get(&module.id).map(|(_, value)| value)
    }

    /// The cache grows only here, so this is where it drops the modules that have been retired.
    pub fn get_or_insert_with(&mut self, module: &Arc<Module>, make: impl FnOnce() -> T) -> &mut T {
        if !self.entries.contains_key(&module.id) {
            self.take_retired().for_each(drop);
        }

        let entry = self.entries.entry(module.id);
        let (_, value) = entry.or_insert_with(|| (Arc::clone(module), make()));
        value
    }

    /// Removes the values of retired modules, as far as the iterator is run.
    pub fn take_retired(&mut self) -> impl Iterator<Item = T> {
        let retired = self
            .entries
            .extract_if(|_, (module, _)| module.is_retired());
        retired.map(|(_, (_, value))| value)
    }

    /// In the order in which the modules were loaded.
    pub fn values(&self) -> impl Iterator<Item = &T> {
        let mut entries: Vec<_> = self.entries.iter().collect();
        entries.sort_by_key(|(id, _)| **id);
        entries.into_iter().map(|(_, (_, value))| value)
    }
}
