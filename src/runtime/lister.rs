//! Listing the tasks of one process, whichever runtimes it has.

use super::Scripts;
use super::go::Goroutines;
use super::memory::Target;
use super::tasks::Listing;
use super::tokio::Tokio;
use crate::elf::Svma;
use crate::module::{AddressSpace, Placed};
use crate::symbol::Symbolizer;
use rustc_hash::FxHashSet;

/// It knows a runtime once it has been shown the module that has it. It stops no thread.
pub struct TaskLister {
    space: AddressSpace,
    shown: FxHashSet<Placed>,
    /// A runtime that cannot be read has the reason.
    go: Option<Result<Goroutines, String>>,
    tokio: Option<Tokio>,
    scripts: Scripts,
}

impl TaskLister {
    pub fn new(space: AddressSpace) -> TaskLister {
        TaskLister {
            scripts: Scripts::new(space.process(), false),
            space,
            shown: FxHashSet::default(),
            go: None,
            tokio: None,
        }
    }

    /// Looks for a runtime in a module of the process.
    pub fn notice(&mut self, placed: &Placed) {
        if !self.shown.insert(placed.clone()) {
            return;
        }

        if placed.module.has_go() {
            self.go = Some(Goroutines::open(Target::of(&mut self.space), placed));
        } else if let Some(tokio) = Tokio::find(placed) {
            self.tokio = Some(tokio);
        }
        if self.scripts.python.is_none() {
            self.scripts
                .notice_in(std::iter::once(placed), &mut self.space);
        }
    }

    /// The same for all of them, the program first.
    pub fn notice_all(&mut self) {
        let program = self.space.program();
        for placed in program.iter().chain(&self.space.modules()) {
            self.notice(placed);
        }
    }

    /// Whether a module is worth noticing.
    pub fn has_runtime(placed: &Placed) -> bool {
        let module = &placed.module;
        module.has_go() || module.python().is_some() || Tokio::find(placed).is_some()
    }

    /// Whether the modules that it has been shown are all still in their places.
    pub fn is_current(&mut self) -> bool {
        self.shown.iter().all(|placed| {
            let code = placed.module.elf.code().next().unwrap_or_default();
            let found = self.space.module_at(placed.address(Svma(code.start)));
            found.as_ref() == Some(placed) && self.space.is_loaded(placed)
        })
    }

    /// How many goroutines there are. `None` if the process has no Go in it that we can read.
    pub fn count_goroutines(&self) -> Option<usize> {
        Some(self.go.as_ref()?.as_ref().ok()?.count())
    }

    pub fn list(&mut self, symbols: &mut Symbolizer) -> Listing {
        let mut listing = Listing::default();
        match &mut self.go {
            Some(Ok(go)) => go.list(&mut self.space, &mut listing),
            Some(Err(why)) => listing.shortfalls.push(why.clone()),
            None => {}
        }
        if let Some(tokio) = &mut self.tokio {
            tokio.list(&mut self.space, symbols, &mut listing);
        }
        if let Some(python) = &mut self.scripts.python {
            python.list_tasks(&mut self.space, &mut listing);
        }

        for task in &mut listing.tasks {
            if let super::TaskState::Waiting(wait) = &mut task.state
                && let (Some(address), None) = (wait.object.address, &wait.object.name)
                && let Some(placed) = self.space.module_at(address)
            {
                wait.object.name = symbols.variable(&placed.module, placed.svma(address));
            }
        }
        listing
    }
}
