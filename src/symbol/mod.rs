//! From addresses to functions, files, lines and inlined calls. Each distinct address is looked up
//! once.
//!
//! A name is given only where a table says that it covers the address. Otherwise there is none.

mod die;
mod dwarf;
mod headers;
mod index;
mod jit;
mod kernel;
mod lines;
pub mod name;
mod ranges;
mod resolve;
mod search;
mod sections;
mod unit;

pub use crate::model::record::ModuleRecord;
pub use die::Die;
pub use index::Sort;

use crate::elf::Svma;
use crate::model::record::{CallRecord, LocationRecord};
use crate::module::symtab::SymbolTable;
use crate::module::{Libc, Module, ModuleCache};
use crate::sys::Tid;
use crate::target::Process;
use crate::unwind::{Frame, FrameKind};
use jit::PerfMap;
use kernel::KernelSymbols;
use resolve::ModuleNames;
use rustc_hash::FxHashMap;
use std::sync::Arc;

/// The name of the frame between a signal handler and the code that it interrupted, as gdb has it.
pub const SIGNAL_FRAME: &str = "<signal handler called>";

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct SourceFile {
    pub path: String,
    /// Where the part that is relative to the directory of the build starts.
    relative_from: usize,
}

impl SourceFile {
    pub fn as_compiled(&self) -> &str {
        &self.path[self.relative_from..]
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Place {
    pub file: Option<Arc<SourceFile>>,
    pub line: Option<u32>,
}

impl Place {
    /// With what it lacks taken from `other`.
    fn or(self, other: Place) -> Place {
        Place {
            file: self.file.or(other.file),
            line: self.line.or(other.line),
        }
    }
}

/// One function in a frame: the frame's own, or one that was inlined there.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Call {
    pub function: Option<String>,
    /// What the function is executing.
    pub at: Place,
    /// Where the function is defined, which tells static functions of one name apart.
    pub declared: Place,
}

/// All that is known of one address.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Resolved {
    /// Innermost first, and never empty. The last is the function that the frame belongs to.
    pub calls: Vec<Call>,
    /// Where a function without a name starts.
    pub unnamed_start: Option<Svma>,
    /// Other functions that the linker folded into this same code. Any of them may be the one that
    /// was called.
    pub shared_with: Vec<String>,
}

impl Resolved {
    /// Gives these names to a location of a recording.
    pub fn write_to(&self, location: &mut LocationRecord) {
        let path = |place: &Place| place.file.as_ref().map(|file| file.path.clone());
        let calls = self.calls.iter().map(|call| CallRecord {
            function: call.function.clone(),
            file: path(&call.at),
            line: call.at.line,
            declared_file: path(&call.declared),
            declared_line: call.declared.line,
        });
        location.calls = calls.collect();
        location.start = self.unnamed_start.map(|start| start.0);

        let own_name = location
            .calls
            .last_mut()
            .and_then(|own| own.function.as_mut());
        if let Some(name) = own_name.filter(|_| !self.shared_with.is_empty()) {
            *name += &format!(
                " [identical code shared with {}]",
                self.shared_with.join(", ")
            );
        }
    }

    fn named(function: Option<String>) -> Resolved {
        Resolved {
            calls: vec![Call {
                function,
                ..Call::default()
            }],
            ..Resolved::default()
        }
    }
}

/// How much of the debug information is read.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Detail {
    Names,
    Lines,
    Values,
}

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
        let signal_frame = Arc::new(Resolved::named(Some(SIGNAL_FRAME.into())));
        let detail = if names_only {
            Detail::Names
        } else {
            Detail::Lines
        };
        Symbolizer {
            detail,
            modules: ModuleCache::default(),
            retired_warnings: Vec::new(),
            perf_maps: FxHashMap::default(),
            kernel: KernelSymbols::default(),
            signal_frame,
        }
    }

    /// One that also reads where variables are.
    pub fn for_values() -> Symbolizer {
        Symbolizer {
            detail: Detail::Values,
            ..Symbolizer::new(false)
        }
    }

    fn module(&mut self, module: &Arc<Module>) -> &mut ModuleNames {
        if self.modules.get(module).is_none() {
            let retired = self.modules.take_retired();
            self.retired_warnings
                .extend(retired.flat_map(|names| names.warnings()));
        }
        self.modules
            .get_or_insert_with(module, || ModuleNames::new(module, self.detail))
    }

    pub fn at(&mut self, module: &Arc<Module>, address: Svma) -> Arc<Resolved> {
        self.module(module).resolve(address)
    }

    /// The first of `frames`. Its caller, the second, can tell which of several folded functions
    /// was meant.
    pub fn frame(&mut self, process: &Process, frames: &[Frame]) -> Arc<Resolved> {
        let frame = &frames[0];
        if let FrameKind::Kernel { name } = frame.kind {
            return self.kernel.resolve(name, frame.instruction());
        }
        if frame.is_signal {
            return Arc::clone(&self.signal_frame);
        }
        let Some((placed, address)) = frame.placed.as_ref().zip(frame.svma()) else {
            return self
                .perf_maps
                .entry(process.pid())
                .or_default()
                .resolve(process, frame.instruction());
        };
        let names = self.module(&placed.module);
        let resolved = names.resolve(address);
        let caller = frames
            .get(1)
            .filter(|caller| !resolved.shared_with.is_empty() && caller.placed == frame.placed);
        caller
            .and_then(|caller| names.as_called_from(&resolved, placed.svma(caller.address)))
            .unwrap_or(resolved)
    }

    /// Every name that tells what a frame is doing, innermost first: the imported function that it
    /// calls, which may have left no frame, then what is inlined, then the frame's own names.
    pub fn all_names(&mut self, frame: &Frame) -> Vec<String> {
        frame
            .placed
            .as_ref()
            .map(|placed| self.module(&placed.module).all_names(placed, frame))
            .unwrap_or_default()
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
        sort: Sort,
        name: &str,
        is_final: impl Fn(&Die) -> bool,
    ) -> Vec<Die> {
        self.module(module)
            .debug_info()
            .map(|info| search::search(info, sort, name.as_bytes(), is_final))
            .unwrap_or_default()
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
