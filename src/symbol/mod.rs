//! From addresses to functions, files, lines and inlined calls. Each distinct address is looked up
//! once.
//!
//! A name is given only where a table says that it covers the address. Otherwise there is none.
//!
//! # Why the DWARF lookup is ours
//!
//! gimli parses DWARF for us, but the lookup on top of it is not the addr2line crate's:
//!
//! - A unit is read only when an address leads to it. addr2line reads the header and the root entry
//!   of every unit before its first answer, so a dump would cost more the larger the program is.
//! - A compressed `.debug_info` is expanded only as far as needed, and of a large one only the
//!   units that are used stay in memory. addr2line needs whole sections, and expanding libc's would
//!   be most of a small dump.
//! - The same lazy reading has to follow references into a `dwz` file, split DWARF and type units,
//!   all of which are found by our own search, within the target's root.
//! - Where the linker has folded identical functions, the caller's call site tells which one was
//!   meant, and lines that disagree are left out. addr2line does not read call sites.
//! - Variables need the entries themselves ([`Die`]), by address and by name. With one reader for
//!   both, a frame's variables belong to exactly the inlined calls that its names show.

mod aliases;
mod call;
pub mod class;
mod dwarf;
pub mod jit;
mod kernel;
mod module_names;
pub mod name;
pub mod ownership;
pub mod source;
pub mod types;

pub use crate::model::record::ModuleRecord;
pub use call::{Call, Resolved, SourcePosition};
pub use dwarf::{Die, DieKey, NameKind};

use crate::elf::Svma;
use crate::module::symtab::SymbolTable;
use crate::module::{Libc, Module, ModuleCache};
use crate::sys::Tid;
use crate::target::Process;
use crate::unwind::{Frame, FrameKind};
use jit::PerfMap;
use kernel::KernelSymbols;
use module_names::ModuleNames;
use rustc_hash::FxHashMap;
use std::sync::Arc;

/// The name of the frame between a signal handler and the code that it interrupted, as gdb has it.
pub const SIGNAL_FRAME: &str = "<signal handler called>";

/// How much of the debug information is read.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Detail {
    /// Only symbol tables are read.
    Names,
    /// Lines and inlined calls are read too.
    Lines,
    /// The locations and types of variables are read too.
    Values,
}

/// Looks up names for the frames of any number of processes, and keeps what it has read.
pub struct Symbolizer {
    detail: Detail,
    modules: ModuleCache<ModuleNames>,
    /// The warnings about modules that have been retired since [`Symbolizer::take_warnings`] was
    /// last called.
    retired_warnings: Vec<String>,
    perf_maps: FxHashMap<Tid, PerfMap>,
    kernel: KernelSymbols,
    signal_frame: Arc<Resolved>,
}

impl Symbolizer {
    /// With `names_only`, debug information is not read: there are no lines and no inlined calls.
    pub fn new(names_only: bool) -> Symbolizer {
        if names_only {
            Symbolizer::with_detail(Detail::Names)
        } else {
            Symbolizer::with_detail(Detail::Lines)
        }
    }

    /// A symbolizer that also reads where variables are.
    pub fn for_values() -> Symbolizer {
        Symbolizer::with_detail(Detail::Values)
    }

    fn with_detail(detail: Detail) -> Symbolizer {
        Symbolizer {
            detail,
            modules: ModuleCache::default(),
            retired_warnings: Vec::new(),
            perf_maps: FxHashMap::default(),
            kernel: KernelSymbols::default(),
            signal_frame: Arc::new(Resolved::named(Some(SIGNAL_FRAME.into()))),
        }
    }

    fn module(&mut self, module: &Arc<Module>) -> &mut ModuleNames {
        // The cache drops retired modules when it grows, and their warnings would go with them.
        if self.modules.get(module).is_none() {
            for retired in self.modules.take_retired() {
                self.retired_warnings.extend(retired.warnings());
            }
        }

        self.modules
            .get_or_insert_with(module, || ModuleNames::new(module, self.detail))
    }

    /// Drops what has been read of modules, and lets go of them.
    pub fn forget_modules(&mut self) {
        self.modules = ModuleCache::default();
        self.retired_warnings.clear();
    }

    /// Drops the names of a process's generated code.
    pub fn forget_process(&mut self, pid: Tid) {
        self.perf_maps.remove(&pid);
    }

    pub fn at(&mut self, module: &Arc<Module>, address: Svma) -> Arc<Resolved> {
        self.module(module).resolve(address)
    }

    /// Looks up the first of `frames`. Its caller, the second, can tell which of several folded
    /// functions was meant.
    pub fn frame(&mut self, process: &Process, frames: &[Frame]) -> Arc<Resolved> {
        let frame = &frames[0];
        if let FrameKind::Kernel { name } = frame.kind {
            return self.kernel.resolve(name, frame.instruction());
        }
        if frame.is_only_script() {
            return Arc::new(Resolved::named(None));
        }
        if frame.is_signal {
            return Arc::clone(&self.signal_frame);
        }
        let Some((placed, address)) = frame.placed.as_ref().zip(frame.svma()) else {
            let perf_map = self.perf_maps.entry(process.pid()).or_default();
            return perf_map.resolve(process, frame.instruction());
        };

        let names = self.module(&placed.module);
        let resolved = names.resolve(address);
        if !resolved.shared_with.is_empty()
            && let Some(caller) = frames.get(1)
            && caller.placed == frame.placed
            && let Some(settled) = names.as_called_from(address, placed.svma(caller.address))
        {
            return settled;
        }
        resolved
    }

    /// Every name that tells what a frame is doing, innermost first: the imported function that it
    /// calls, which may have left no frame, then what is inlined, then the frame's own names.
    pub fn all_names(&mut self, frame: &Frame) -> Vec<String> {
        match &frame.placed {
            Some(placed) => self.module(&placed.module).all_names(placed, frame),
            None => Vec::new(),
        }
    }

    /// The global variable at an address: `accounts_lock`, or `server+0x40`.
    pub fn variable(&mut self, module: &Arc<Module>, address: Svma) -> Option<String> {
        self.module(module).variable(address)
    }

    /// The function or global variable that a pointer leads into.
    pub fn pointee(&mut self, module: &Arc<Module>, address: Svma) -> Option<String> {
        self.module(module).pointee(address)
    }

    /// What DWARF says of the C, C++ or Rust function whose code is at an address.
    pub fn function_entry(&mut self, module: &Arc<Module>, address: Svma) -> Option<Die> {
        self.module(module).function_entry(address)
    }

    /// What DWARF has under this plain name. The search ends early at an entry that `is_final`.
    pub fn entries_named(
        &mut self,
        module: &Arc<Module>,
        kind: NameKind,
        name: &str,
        is_final: impl Fn(&Die) -> bool,
    ) -> Vec<Die> {
        match self.module(module).debug_info() {
            Some(info) => dwarf::search(info, kind, name.as_bytes(), is_final),
            None => Vec::new(),
        }
    }

    /// An address in each call that DWARF has as inlined, of the functions whose symbols are wanted, and
    /// whether the search was done in time.
    pub fn inlined_calls(
        &mut self,
        module: &Arc<Module>,
        is_wanted: &dyn Fn(&[u8]) -> bool,
        deadline: std::time::Instant,
    ) -> (Vec<Svma>, bool) {
        match self.module(module).debug_info() {
            Some(info) => dwarf::inlined_calls(info, is_wanted, deadline),
            None => (Vec::new(), true),
        }
    }

    pub fn function_symbols(&mut self, module: &Arc<Module>) -> &SymbolTable {
        self.module(module).symbols()
    }

    pub fn has_debug_info(&mut self, module: &Arc<Module>) -> bool {
        self.module(module).debug_info().is_some()
    }

    /// Which C library the module is, or has linked in.
    pub fn libc(&mut self, module: &Arc<Module>) -> Libc {
        self.module(module).libc()
    }

    pub fn report(&mut self, module: &Arc<Module>) -> ModuleRecord {
        self.module(module).report()
    }

    /// What the user should know about the modules that were asked for, a line each. Later calls
    /// repeat most.
    pub fn take_warnings(&mut self) -> Vec<String> {
        let mut warnings = std::mem::take(&mut self.retired_warnings);
        warnings.extend(self.modules.values().flat_map(ModuleNames::warnings));
        warnings.extend(self.perf_maps.values().filter_map(PerfMap::warning));
        warnings
    }
}
