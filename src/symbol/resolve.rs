//! The names of one module, put together from its symbols, its DWARF and Go's tables.

use super::dwarf::DebugInfo;
use super::{Call, Detail, Die, Place, Resolved, SourceFile, name};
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

/// The most functions that are listed as sharing one piece of code.
const MAX_SHARERS: usize = 8;

pub struct ModuleNames {
    module: Arc<Module>,
    /// The separate debug file, on this machine or downloaded.
    debug_file: Option<DebugFile>,
    /// Set if a downloaded file has symbols that the module's own table lacks.
    downloaded_symbols: Option<SymbolTable>,
    debug_info: Option<Rc<RefCell<DebugInfo>>>,
    variables: OnceCell<SymbolTable>,
    libc: OnceCell<Libc>,
    cfi: Cfi,
    resolved: FxHashMap<Svma, Arc<Resolved>>,
    by_caller: FxHashMap<(usize, Svma), Option<Arc<Resolved>>>,
    has_unnamed: bool,
    names_only: bool,
}

impl ModuleNames {
    pub fn new(module: &Arc<Module>, detail: Detail) -> ModuleNames {
        let names_only = detail == Detail::Names;
        let local = module.debug_file().cloned();
        let has_dwarf =
            module.elf.has_dwarf() || local.as_ref().is_some_and(|file| file.elf.has_dwarf());
        let lacks = if names_only {
            !module.symbols().is_full
        } else {
            !has_dwarf
        };
        let downloaded = module
            .elf
            .build_id()
            .filter(|_| lacks && module.path.is_absolute())
            .and_then(|id| module.download(id));
        let downloaded_symbols = downloaded
            .as_ref()
            .map(|file| SymbolTable::functions(&module.elf, Some(&file.elf)));
        let debug_file = downloaded.or(local);
        let with_dwarf = debug_file.clone().unwrap_or_else(|| DebugFile {
            path: module.path.clone(),
            elf: module.elf.clone(),
        });
        // Go's own tables say all that its DWARF does, and need no expanding. Only C code in it
        // needs DWARF.
        let is_wanted = !names_only
            && with_dwarf.elf.has_dwarf()
            && (module.go().is_none() || module.symbols().has("x_cgo_init"));
        let debug_info = is_wanted
            .then(|| DebugInfo::open(module, &with_dwarf, detail == Detail::Values))
            .flatten();
        ModuleNames {
            module: Arc::clone(module),
            debug_info: debug_info.map(|info| Rc::new(RefCell::new(info))),
            debug_file,
            downloaded_symbols,
            variables: OnceCell::new(),
            libc: OnceCell::new(),
            cfi: Cfi::new(module),
            resolved: FxHashMap::default(),
            by_caller: FxHashMap::default(),
            has_unnamed: false,
            names_only,
        }
    }

    pub fn debug_info(&self) -> Option<&Rc<RefCell<DebugInfo>>> {
        self.debug_info.as_ref()
    }

    pub fn function_entry(&self, address: Svma) -> Option<Die> {
        let is_go = self
            .module
            .go()
            .is_some_and(|table| table.function(address).is_some());
        let info = Rc::clone(
            self.debug_info
                .as_ref()
                .filter(|_| !is_go && self.is_intact())?,
        );
        let (unit, offset) = info.borrow_mut().function_at(address)?;
        Some(Die {
            info,
            entry: unit.unit.entry(offset).ok()?,
            unit,
        })
    }

    fn is_intact(&self) -> bool {
        self.module.elf.is_intact()
            && self
                .debug_file
                .as_ref()
                .is_none_or(|file| file.elf.is_intact())
    }

    pub fn symbols(&self) -> &SymbolTable {
        self.downloaded_symbols
            .as_ref()
            .unwrap_or_else(|| self.module.symbols())
    }

    pub fn resolve(&mut self, address: Svma) -> Arc<Resolved> {
        if let Some(resolved) = self.resolved.get(&address) {
            return Arc::clone(resolved);
        }
        let mut resolved = self
            .by_go_table(address)
            .unwrap_or_else(|| self.by_symbols_and_dwarf(address));
        if !self.is_intact() {
            self.module.warn(
                "its file or its debug file was truncated or overwritten as we read it, so names are missing".into(),
            );
            resolved = Resolved::named(None);
        }
        let resolved = Arc::new(resolved);
        self.resolved.insert(address, Arc::clone(&resolved));
        resolved
    }

    fn by_go_table(&self, address: Svma) -> Option<Resolved> {
        let function = self.module.go()?.function(address)?;
        if self.names_only {
            return Some(Resolved::named(Some(text::from_bytes(function.name()))));
        }
        let calls = function.lines(address).into_iter().map(|line| Call {
            function: Some(text::from_bytes(line.function)),
            at: Place {
                file: line.file.map(whole_path),
                line: line.line,
            },
            declared: Place::default(),
        });
        Some(Resolved {
            calls: calls.collect(),
            ..Resolved::default()
        })
    }

    /// The symbols that cover an address, the one that reads best first.
    fn aliases(&self, address: Svma) -> Vec<Symbol<'_>> {
        // A symbol without a size must not run on into the next function, which may have lost its
        // own symbol.
        let is_cut_off = |symbol: &Symbol| {
            self.cfi
                .function(address)
                .is_some_and(|function| function.start > symbol.start)
        };
        let mut aliases: Vec<Symbol> = self
            .symbols()
            .at(address)
            .filter(|symbol| symbol.sized || !is_cut_off(symbol))
            .collect();
        aliases.sort_by_cached_key(|symbol| {
            let name = symbol.name();
            let underscores = if is_mangled(name) {
                0
            } else {
                name.iter().take_while(|&&byte| byte == b'_').count()
            };
            (
                symbol.binding == Binding::Local,
                underscores,
                name.len(),
                name,
            )
        });
        aliases
    }

    fn by_symbols_and_dwarf(&mut self, address: Svma) -> Resolved {
        let aliases = self.aliases(address);
        if let Some(stub) = aliases
            .first()
            .filter(|symbol| symbol.binding == Binding::Stub)
        {
            return Resolved::named(Some(format!("{}@plt", name::demangle(stub.name()))));
        }
        let mut calls = self
            .debug_info
            .as_ref()
            .and_then(|info| info.borrow_mut().calls(address))
            .unwrap_or_else(|| vec![Call::default()]);
        let own = calls
            .last_mut()
            .expect("there is always the frame's own function");
        let mut rivals = self.rivals(&aliases);
        // Of folded functions, the one that DWARF describes goes with its lines.
        let described = rivals.iter().position(|rival| {
            own.function
                .as_ref()
                .is_some_and(|name| is_same_function(rival, name))
        });
        if let Some(best) = aliases.first() {
            own.function = Some(if rivals.is_empty() {
                name::demangle(best.name())
            } else {
                rivals.remove(described.unwrap_or(0))
            });
            if own.declared.file.is_none() && !best.file().is_empty() {
                own.declared.file = Some(whole_path(best.file()));
            }
        }
        rivals.truncate(MAX_SHARERS);
        let is_unnamed = own.function.is_none();
        self.has_unnamed |= is_unnamed;
        let unnamed_start = is_unnamed
            .then(|| {
                self.cfi
                    .function(address)
                    .map(|function| Svma(function.start))
            })
            .flatten();
        Resolved {
            calls,
            unnamed_start,
            shared_with: rivals,
        }
    }

    /// The different functions among aliases, if there are several. Most aliases are just other
    /// names for one.
    fn rivals(&self, aliases: &[Symbol]) -> Vec<String> {
        let is_own_function = |symbol: &&Symbol| {
            let name = symbol.name();
            symbol.sized
                && (is_mangled(name)
                    || (symbol.binding != Binding::Weak && !name.starts_with(b"_")))
        };
        // libc gives hundreds of functions a second name on purpose, such as `fopen64`.
        let is_libc = ["libc.so", "libm.so", "ld-"]
            .iter()
            .any(|start| text::file_name(&self.module.name).starts_with(start));
        let mut rivals: Vec<String> = Vec::new();
        for name in aliases
            .iter()
            .filter(is_own_function)
            .take(4 * MAX_SHARERS)
            .map(|symbol| name::demangle(symbol.name()))
        {
            if !rivals.contains(&name) {
                rivals.push(name);
            }
        }
        if rivals.len() > 1 && !is_libc {
            rivals
        } else {
            Vec::new()
        }
    }

    /// Settles which of several folded functions a frame is, by what its caller's debug information
    /// says it calls.
    pub fn as_called_from(
        &mut self,
        shared: &Arc<Resolved>,
        return_address: Svma,
    ) -> Option<Arc<Resolved>> {
        let settle = || {
            let callee = self
                .debug_info
                .as_ref()?
                .borrow_mut()
                .callee(return_address)?;
            let is_callee = |name: &&String| {
                callee
                    .function
                    .as_ref()
                    .is_some_and(|callee| is_same_function(name, callee))
            };
            if shared
                .calls
                .last()?
                .function
                .iter()
                .any(|name| is_callee(&name))
            {
                return Some(Arc::new(Resolved {
                    shared_with: Vec::new(),
                    ..Resolved::clone(shared)
                }));
            }
            // The lines and inlined calls that we have are another function's.
            let function = Some(shared.shared_with.iter().find(is_callee)?.clone());
            let at = Place {
                file: callee.declared.file.clone(),
                line: None,
            };
            Some(Arc::new(Resolved {
                calls: vec![Call {
                    function,
                    at,
                    declared: callee.declared,
                }],
                ..Resolved::default()
            }))
        };
        self.by_caller
            .entry((Arc::as_ptr(shared).addr(), return_address))
            .or_insert_with(settle)
            .clone()
    }

    pub fn all_names(&mut self, placed: &Placed, frame: &Frame) -> Vec<String> {
        let instruction = placed.svma(frame.instruction());
        let resolved = self.resolve(instruction);

        let (elf, address) = (&self.module.elf, placed.svma(frame.address));
        let callee = code::call_before(elf.bytes_before(address, code::LONGEST_CALL), address.0)
            .filter(|_| frame.is_return_address);
        let called = match callee {
            Some(Callee::Direct(target)) => {
                match code::stub_slot(elf.bytes_at(Svma(target)), target) {
                    Some(slot) => self.symbols().import(Svma(slot)),
                    None => self.aliases(Svma(target)).first().map(Symbol::name),
                }
            }
            Some(Callee::Slot(slot)) => self.symbols().import(Svma(slot)),
            _ => None,
        };
        let own = resolved
            .calls
            .iter()
            .filter_map(|call| call.function.clone());
        let aliases = self
            .aliases(instruction)
            .into_iter()
            .skip(1)
            .take(MAX_SHARERS)
            .map(|symbol| name::demangle(symbol.name()));
        // Type arguments name what a function works on, not what it is.
        called
            .map(name::demangle)
            .into_iter()
            .chain(own)
            .chain(aliases)
            .map(|whole| name::shorten(&whole))
            .collect()
    }

    pub fn variable(&self, address: Svma) -> Option<String> {
        let variables = self.variables.get_or_init(|| {
            SymbolTable::variables(
                &self.module.elf,
                self.debug_file.as_ref().map(|file| &file.elf),
            )
        });
        let symbol = variables
            .at(address)
            .min_by_key(|symbol| symbol.name().len())?;
        let name = name::demangle(symbol.name());
        // gcc numbers the static variables of functions.
        let name = name
            .rsplit_once('.')
            .filter(|(_, number)| number.parse::<u32>().is_ok())
            .map_or(&*name, |(name, _)| name);
        Some(with_offset(name, address.0 - symbol.start))
    }

    pub fn pointee(&self, address: Svma) -> Option<String> {
        match self.aliases(address).first() {
            Some(function) => Some(with_offset(
                &name::demangle(function.name()),
                address.0 - function.start,
            )),
            None => self.variable(address),
        }
    }

    pub fn libc(&self) -> Libc {
        *self
            .libc
            .get_or_init(|| Libc::of(&self.module.path, self.symbols()))
    }

    pub fn report(&self) -> ModuleRecord {
        let debug_file = self
            .debug_file
            .as_ref()
            .map(|file| text::from_path(&file.path));
        ModuleRecord {
            path: self.module.name.clone(),
            build_id: self.module.build_id(),
            debug_file,
        }
    }

    pub fn warnings(&self) -> Vec<String> {
        let Module {
            name, from_memory, ..
        } = &*self.module;
        let mut warnings: Vec<String> = self
            .module
            .warnings()
            .iter()
            .map(|warning| format!("{name}: {warning}"))
            .collect();
        if self.has_unnamed && !self.symbols().is_full && self.module.path.is_absolute() {
            let cause = if *from_memory {
                "its file is gone or out of reach"
            } else {
                "it is stripped"
            };
            warnings.push(match self.module.build_id() {
                Some(id) => format!(
                    "names are missing for {name} (build id {id}): {cause}; install its debug package, \
                     give --debuginfo-path DIR, or set DEBUGINFOD_URLS"
                ),
                None => format!("names are missing for {name} (no build id): {cause}; put an unstripped copy in --debuginfo-path DIR"),
            });
        }
        warnings
    }
}

fn with_offset(name: &str, offset: u64) -> String {
    if offset == 0 {
        name.to_owned()
    } else {
        format!("{name}+{offset:#x}")
    }
}

fn is_mangled(name: &[u8]) -> bool {
    name.starts_with(b"_Z") || name.starts_with(b"_R")
}

/// DWARF may give a name without the parameters that the symbol has.
fn is_same_function(symbol: &str, described: &str) -> bool {
    symbol
        .strip_prefix(described)
        .is_some_and(|rest| rest.is_empty() || rest.starts_with('('))
}

fn whole_path(path: &[u8]) -> Arc<SourceFile> {
    Arc::new(SourceFile {
        path: text::from_bytes(path),
        relative_from: 0,
    })
}
