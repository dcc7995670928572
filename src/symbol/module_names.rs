//! The names of one module, put together from its symbols, its DWARF and Go's tables.

use super::aliases::{self, is_described, name_by, spell_folded, take_described};
use super::call::{Call, Resolved, SourceFile, SourcePosition};
use super::dwarf::{self, DebugInfo, Described, Die, LineTables, SharedDebugInfo};
use super::{Detail, name};
use crate::arch::code::{self, Callee};
use crate::elf::Svma;
use crate::model::record::ModuleRecord;
use crate::module::debug_file::DebugFile;
use crate::module::symtab::{Binding, Symbol, SymbolTable};
use crate::module::{Libc, Module, Placed};
use crate::text;
use crate::unwind::Frame;
use crate::unwind::cfi::Cfi;
use rustc_hash::FxHashMap;
use std::cell::{OnceCell, RefCell};
use std::rc::Rc;
use std::sync::Arc;

const OVERWRITTEN: &str =
    "its file or its debug file was truncated or overwritten as we read it, so names are missing";

pub struct ModuleNames {
    module: Arc<Module>,
    detail: Detail,
    /// The separate debug file, on this machine or downloaded.
    debug_file: Option<DebugFile>,
    /// This takes the place of the module's own table if a debug file was downloaded.
    downloaded_symbols: Option<SymbolTable>,
    debug_info: Option<SharedDebugInfo>,
    /// These are read only for a module that has no other DWARF.
    line_tables: Option<LineTables>,
    variables: OnceCell<SymbolTable>,
    libc: OnceCell<Libc>,
    cfi: Cfi,
    resolved: FxHashMap<Svma, Arc<Resolved>>,
    /// The answers of [`ModuleNames::as_called_from`], by its two arguments.
    by_caller: FxHashMap<(Svma, Svma), Option<Arc<Resolved>>>,
    /// The answers of [`ModuleNames::is_static`] for fragments, by their start.
    static_fragments: RefCell<FxHashMap<u64, bool>>,
    /// Whether some address has turned out to have no name.
    has_unnamed: bool,
}

impl ModuleNames {
    pub fn new(module: &Arc<Module>, detail: Detail) -> ModuleNames {
        let local = module.debug_file();
        let downloaded = download_if_needed(module, local, detail);
        let downloaded_symbols = downloaded
            .as_ref()
            .map(|file| SymbolTable::functions(&module.elf, Some(&file.elf)));

        let debug_file = downloaded.or_else(|| local.cloned());
        let debug_info = open_dwarf(module, debug_file.as_ref(), detail);
        let elf = debug_file.as_ref().map_or(&module.elf, |file| &file.elf);
        let has_only_lines = detail != Detail::Names && !elf.has_dwarf();
        let line_tables = has_only_lines.then(|| LineTables::read(module, elf));

        let names = ModuleNames {
            module: Arc::clone(module),
            detail,
            debug_file,
            downloaded_symbols,
            debug_info: debug_info.map(|info| Rc::new(RefCell::new(info))),
            line_tables: line_tables.flatten(),
            variables: OnceCell::new(),
            libc: OnceCell::new(),
            cfi: Cfi::new(module),
            resolved: FxHashMap::default(),
            by_caller: FxHashMap::default(),
            static_fragments: RefCell::default(),
            has_unnamed: false,
        };
        log::debug!("{}: names come from {}", module.name, names.sources());
        names
    }

    /// Where the names come from, in words for the log.
    fn sources(&self) -> String {
        let mut sources = Vec::new();
        if self.module.go().is_some() {
            sources.push("Go's tables");
        }
        if self.symbols().is_full {
            sources.push("a full symbol table");
        } else {
            sources.push("the exported symbols");
        }
        if self.debug_info.is_some() {
            sources.push("DWARF");
        }

        let sources = sources.join(" and ");
        match &self.debug_file {
            Some(file) => format!("{sources}, with the debug file {}", file.path.display()),
            None => format!("{sources}, with no debug file"),
        }
    }

    pub fn debug_info(&self) -> Option<&SharedDebugInfo> {
        self.debug_info.as_ref()
    }

    pub fn symbols(&self) -> &SymbolTable {
        self.downloaded_symbols
            .as_ref()
            .unwrap_or_else(|| self.module.symbols())
    }

    fn aliases(&self, address: Svma) -> Vec<Symbol<'_>> {
        aliases::at(self.symbols(), &self.cfi, address)
    }

    fn is_intact(&self) -> bool {
        let debug_file = self.debug_file.as_ref();
        self.module.elf.is_intact() && debug_file.is_none_or(|file| file.elf.is_intact())
    }

    pub fn function_entry(&self, address: Svma) -> Option<Die> {
        let go = self.module.go();
        if go.is_some_and(|table| table.function(address).is_some()) || !self.is_intact() {
            return None;
        }
        Die::function_at(self.debug_info.as_ref()?, address)
    }

    pub fn resolve(&mut self, address: Svma) -> Arc<Resolved> {
        if let Some(resolved) = self.resolved.get(&address) {
            return Arc::clone(resolved);
        }

        let mut resolved = self
            .by_go_table(address)
            .unwrap_or_else(|| self.by_symbols_and_dwarf(address));
        // This check comes after the lookup, because the file may change during it.
        if !self.is_intact() {
            self.module.warn(OVERWRITTEN.into());
            resolved = Resolved::named(None);
        }

        let resolved = Arc::new(resolved);
        self.resolved.insert(address, Arc::clone(&resolved));
        resolved
    }

    fn by_go_table(&self, address: Svma) -> Option<Resolved> {
        let function = self.module.go()?.function(address)?;
        if self.detail == Detail::Names {
            return Some(Resolved::named(Some(text::from_bytes(function.name()))));
        }

        let calls = function.lines(address).into_iter().map(|line| Call {
            script: None,
            function: Some(text::from_bytes(line.function)),
            at: SourcePosition {
                file: line.file.map(SourceFile::with_path),
                line: line.line,
            },
            declared: SourcePosition::default(),
        });
        Some(Resolved::of_calls(calls.collect()))
    }

    /// DWARF gives the lines and the inlined calls. The frame's own function is named by its
    /// symbol, if it has one that can be read.
    fn by_symbols_and_dwarf(&mut self, address: Svma) -> Resolved {
        let aliases = self.aliases(address);
        if let Some(stub) = aliases.first()
            && stub.binding == Binding::Stub
        {
            return Resolved::named(Some(format!("{}@plt", name::demangle(stub.name()))));
        }

        let described = self.describe(address);
        let mut folded = aliases::folded_functions(&self.module, &aliases);
        let function = aliases.first().map(|best| {
            take_described(&mut folded, &described).unwrap_or_else(|| name_by(best, &described))
        });

        let mut calls = described.calls;
        let own = calls
            .last_mut()
            .expect("there is always the frame's own function");
        if let Some(best) = aliases.first() {
            own.function = function;
            if own.declared.file.is_none() && self.is_static(best) {
                own.declared.file = Some(SourceFile::with_path(best.file()));
            }
        }
        folded.truncate(aliases::MAX_LISTED);

        let mut unnamed_start = None;
        if own.function.is_none() {
            log::trace!("{}: no name covers {:#x}", self.module.name, address.0);
            self.has_unnamed = true;
            unnamed_start = self.cfi.function(address).map(|range| Svma(range.start));
        }

        Resolved {
            calls,
            unnamed_start,
            shared_with: folded,
        }
    }

    /// Whether a symbol's function belongs to one source file. The symbol of a fragment such as
    /// `run.cold` is local even if `run` is not, and must not make it a second function.
    fn is_static(&self, symbol: &Symbol) -> bool {
        if symbol.file().is_empty() {
            return false;
        }
        let name = text::from_bytes(symbol.name());
        let Some(whole) = name::owner_of_fragment(&name) else {
            return true;
        };

        let search = || {
            let mut namesakes = self.symbols().named(whole.as_bytes());
            namesakes.any(|it| it.file() == symbol.file())
        };
        let mut known = self.static_fragments.borrow_mut();
        *known.entry(symbol.start).or_insert_with(search)
    }

    /// Where DWARF says nothing, the result is one call of which nothing is known.
    fn describe(&self, address: Svma) -> Described {
        if let Some(info) = &self.debug_info {
            if let Some(described) = dwarf::calls_at(info, address) {
                return described;
            }
            let module = &self.module.name;
            log::trace!(
                "{module}: no DWARF covers {:#x}, so symbols must do",
                address.0
            );
        }

        let tables = self.line_tables.as_ref();
        let at = tables.and_then(|tables| tables.position_at(address));
        Described::unnamed(at.unwrap_or_default())
    }

    /// Settles which of the functions that are folded at `address` was called, by what the debug
    /// information says of the call before `return_address`.
    pub fn as_called_from(&mut self, address: Svma, return_address: Svma) -> Option<Arc<Resolved>> {
        let key = (address, return_address);
        if let Some(known) = self.by_caller.get(&key) {
            return known.clone();
        }

        let shared = self.resolve(address);
        let settled = self.settle(&shared, return_address).map(Arc::new);
        self.by_caller.insert(key, settled.clone());
        settled
    }

    fn settle(&self, shared: &Resolved, return_address: Svma) -> Option<Resolved> {
        let info = self.debug_info.as_ref()?;
        let described = dwarf::callee(info, return_address)?;
        let callee = described.calls.last()?.clone();
        let is_callee = |name: &String| is_described(name, &described);

        let own = shared.calls.last()?;
        if own.function.as_ref().is_some_and(is_callee) {
            return Some(Resolved {
                shared_with: Vec::new(),
                ..shared.clone()
            });
        }

        // The lines and inlined calls that we have are another function's.
        let function = shared.shared_with.iter().find(|name| is_callee(name))?;
        let call = Call {
            script: None,
            function: Some(spell_folded(function, &described)),
            at: SourcePosition {
                file: callee.declared.file.clone(),
                line: None,
            },
            declared: callee.declared,
        };
        Some(Resolved::of_calls(vec![call]))
    }

    pub fn all_names(&mut self, placed: &Placed, frame: &Frame) -> Vec<String> {
        let instruction = placed.svma(frame.instruction());
        let resolved = self.resolve(instruction);

        // Names are shortened because type arguments say what a function works on, not what it is.
        let mut names = Vec::new();
        if frame.is_return_address
            && let Some(called) = self.symbol_called_before(placed.svma(frame.address))
        {
            names.push(name::shorten(&name::demangle(called)));
        }

        let own = resolved
            .calls
            .iter()
            .filter_map(|call| call.function.as_deref());
        names.extend(own.map(name::shorten));

        let aliases = self.aliases(instruction);
        for alias in aliases.iter().skip(1).take(aliases::MAX_LISTED) {
            names.push(name::shorten(&name::demangle(alias.name())));
        }
        names
    }

    /// The symbol that the call instruction before `return_address` goes to.
    fn symbol_called_before(&self, return_address: Svma) -> Option<&[u8]> {
        let elf = &self.module.elf;
        let before = elf.bytes_before(return_address, code::LONGEST_CALL);

        match code::call_before(before, return_address.0)? {
            Callee::Direct(target) => match code::stub_slot(elf.bytes_at(Svma(target)), target) {
                Some(slot) => self.symbols().import(Svma(slot)),
                None => self.aliases(Svma(target)).first().map(Symbol::name),
            },
            Callee::Slot(slot) => self.symbols().import(Svma(slot)),
            _ => None,
        }
    }

    pub fn variable(&self, address: Svma) -> Option<String> {
        let variables = self.variables.get_or_init(|| {
            let debug_elf = self.debug_file.as_ref().map(|file| &file.elf);
            SymbolTable::variables(&self.module.elf, debug_elf)
        });
        let symbol = variables
            .at(address)
            .min_by_key(|symbol| symbol.name().len())?;

        let name = name::demangle(symbol.name());
        Some(with_offset(
            name::without_number(&name),
            address.0 - symbol.start,
        ))
    }

    pub fn pointee(&self, address: Svma) -> Option<String> {
        let aliases = self.aliases(address);
        let Some(function) = aliases.first() else {
            return self.variable(address);
        };

        let name = name::demangle(function.name());
        Some(with_offset(&name, address.0 - function.start))
    }

    pub fn libc(&self) -> Libc {
        let identify = || Libc::of(&self.module.path, self.symbols());
        *self.libc.get_or_init(identify)
    }

    pub fn report(&self) -> ModuleRecord {
        let debug_file = self.debug_file.as_ref();
        ModuleRecord {
            debug_file: debug_file.map(|file| text::from_path(&file.path)),
            ..self.module.record()
        }
    }

    pub fn warnings(&self) -> Vec<String> {
        let module = &self.module;
        let mut warnings = Vec::new();
        for warning in module.warnings() {
            warnings.push(format!("{}: {warning}", module.name));
        }

        if self.has_unnamed && !self.symbols().is_full && module.path.is_absolute() {
            warnings.push(missing_names_warning(module));
        }
        warnings
    }
}

/// Asks debuginfod for a debug file, if what is on this machine does not give this much detail.
fn download_if_needed(
    module: &Module,
    local: Option<&DebugFile>,
    detail: Detail,
) -> Option<DebugFile> {
    let has_enough = if detail == Detail::Names {
        module.symbols().is_full
    } else {
        module.elf.has_dwarf() || local.is_some_and(|file| file.elf.has_dwarf())
    };

    // What is no file, such as `[vdso]`, has no absolute path.
    if has_enough || !module.path.is_absolute() {
        return None;
    }
    module.download(module.elf.build_id()?)
}

/// The DWARF of the debug file if there is one, or else of the module itself.
fn open_dwarf(
    module: &Arc<Module>,
    debug_file: Option<&DebugFile>,
    detail: Detail,
) -> Option<DebugInfo> {
    let elf = debug_file.map_or(&module.elf, |file| &file.elf);
    if detail == Detail::Names || !elf.has_dwarf() {
        return None;
    }
    // Go's own tables say all that its DWARF does, and need no expanding. Only C code in a Go
    // program needs DWARF.
    if module.go().is_some() && !module.symbols().has("x_cgo_init") {
        return None;
    }

    if let Some(file) = debug_file {
        return DebugInfo::open(module, file, detail);
    }
    let itself = DebugFile {
        path: module.path.clone(),
        elf: module.elf.clone(),
    };
    DebugInfo::open(module, &itself, detail)
}

fn missing_names_warning(module: &Module) -> String {
    let name = &module.name;
    let cause = if module.from_memory {
        "its file is gone or out of reach"
    } else {
        "it is stripped"
    };

    match module.build_id() {
        Some(id) => format!(
            "names are missing for {name} (build id {id}): {cause}; install its debug package, \
             give --debuginfo-path DIR, or set DEBUGINFOD_URLS"
        ),
        None => format!(
            "names are missing for {name} (no build id): {cause}; put an unstripped copy in \
             --debuginfo-path DIR"
        ),
    }
}

fn with_offset(name: &str, offset: u64) -> String {
    if offset == 0 {
        name.to_owned()
    } else {
        format!("{name}+{offset:#x}")
    }
}
