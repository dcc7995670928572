//! Finding the global or static that a name means.

use super::ValueReader;
use super::data::{Storage, Value};
use super::error::{Failure, Missing};
use super::expression::Name;
use super::locate::Context;
use super::print::Syntax;
use super::thread_local;
use crate::elf::Svma;
use crate::module::symtab::{Binding, SymbolTable};
use crate::module::{Module, ModuleCache, Placed};
use crate::prefer;
use crate::symbol::name::demangle;
use crate::symbol::{Die, NameKind, Symbolizer};
use crate::text;
use gimli::{Operation, constants as dw};
use rustc_hash::FxHashMap;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;

/// How many of the variables that a name could mean are listed.
const MAX_LISTED: usize = 6;
/// What the statics are called that Rust's `thread_local!` has made, in one release or another.
const RUST_THREAD_LOCALS: [&str; 2] = ["__RUST_STD_INTERNAL_VAL", "VAL"];

/// A variable that a name may mean.
#[derive(Clone)]
struct Namesake {
    qualified_name: String,
    die: Die,
}

/// A namesake in one process.
struct Candidate {
    placed: Placed,
    qualified_name: String,
    die: Die,
    /// For a thread-local, its offset stands in.
    address: Option<u64>,
}

/// The results of the searches in one module.
type Searches = FxHashMap<(NameKind, Name), Rc<[Namesake]>>;

#[derive(Default)]
pub struct Globals {
    symbols: ModuleCache<SymbolTable>,
    searches: ModuleCache<Searches>,
}

impl Globals {
    /// Symbols need no DWARF, so they tell cheaply which library is worth opening.
    pub(super) fn symbols(&mut self, module: &Arc<Module>) -> &SymbolTable {
        self.symbols.get_or_insert_with(module, || {
            SymbolTable::variables(&module.elf, module.debug_file().map(|file| &file.elf))
        })
    }

    fn has_symbol(&mut self, module: &Arc<Module>, name: &Name) -> bool {
        let is_named = |symbol: &[u8]| {
            // Compilers append a suffix such as `.3` to the static variables of functions.
            let demangled = demangle(symbol);
            let bare = demangled.split('.').next().unwrap_or_default();
            name.is_end_of(key_of_thread_local(bare))
        };

        let mut symbols = self.symbols(module).mentioning(name.plain().as_bytes());
        if symbols.any(|symbol| is_named(symbol.name())) {
            return true;
        }
        let thread_locals = thread_local::symbols(module);
        thread_locals.iter().any(|(symbol, _)| is_named(symbol))
    }

    fn namesakes(
        &mut self,
        symbols: &mut Symbolizer,
        module: &Arc<Module>,
        kind: NameKind,
        name: &Name,
    ) -> Rc<[Namesake]> {
        let searches = self.searches.get_or_insert_with(module, Searches::default);
        let found = searches
            .entry((kind, name.clone()))
            .or_insert_with(|| search(symbols, module, kind, name).into());
        Rc::clone(found)
    }
}

fn search(
    symbols: &mut Symbolizer,
    module: &Arc<Module>,
    kind: NameKind,
    name: &Name,
) -> Vec<Namesake> {
    // A module has only one external variable of a name, and nothing else would be preferred to it.
    let is_final = |die: &Die| {
        name.file.is_none()
            && is_external(die)
            && (die.has_storage() || kind == NameKind::Declaration)
            && die.qualified_name().as_ref() == Some(&name.scoped)
    };
    let is_in_file = |die: &Die| {
        let file = die.declared().file;
        file.is_some_and(|file| name.admits_file(&file.path))
    };

    let is_of_threads =
        |die: &Die| is_thread_local(die) || !thread_local::by_symbol(module, die).is_empty();

    let mut dies = symbols.entries_named(module, kind, name.plain(), is_final);
    if dies.is_empty() && kind == NameKind::Variable {
        let hidden =
            RUST_THREAD_LOCALS.map(|it| symbols.entries_named(module, kind, it, |_| false));
        dies.extend(hidden.into_iter().flatten().filter(is_of_threads));
    }

    dies.retain(|die| !is_thread_local(die) || thread_local::offset(module, die).is_some());

    let mut namesakes = Vec::new();
    for die in dies {
        let Some(mut qualified_name) = die.qualified_name() else {
            continue;
        };
        if die.is_rust() && !name.is_end_of(&qualified_name) && is_of_threads(&die) {
            qualified_name = key_of_thread_local(&qualified_name).into();
        }
        let qualified_name = qualified_name.replace("(anonymous namespace)::", "");

        if name.is_end_of(&qualified_name) && (name.admits_file(&module.name) || is_in_file(&die)) {
            namesakes.push(Namesake {
                qualified_name,
                die,
            });
        }
    }
    namesakes
}

/// The name that `thread_local!` was given: `app::DEPTH` for `app::DEPTH::{constant#0}::{closure#1}::VAL`.
fn key_of_thread_local(mut name: &str) -> &str {
    while let Some((outer, last)) = name.rsplit_once("::")
        && (last.starts_with('{') || RUST_THREAD_LOCALS.contains(&last))
    {
        name = outer;
    }
    name
}

impl Name {
    /// The name without any scope.
    fn plain(&self) -> &str {
        self.scoped.rsplit("::").next().unwrap_or_default()
    }

    /// Whether the name is this one, perhaps with outer scopes left out.
    fn is_end_of(&self, qualified: &str) -> bool {
        qualified
            .strip_suffix(&self.scoped)
            .is_some_and(|rest| rest.is_empty() || rest.ends_with("::"))
    }

    fn admits_file(&self, path: &str) -> bool {
        let file = self.file.as_ref();
        file.is_none_or(|file| Path::new(path).ends_with(file))
    }
}

impl ValueReader<'_> {
    /// The variable that a name means, and the syntax of its language.
    ///
    /// It is looked for in the program, then in the libraries whose symbols have the name. Where
    /// none of them describes it, a declaration in the program gives its type and the symbol its
    /// address.
    pub(super) fn global(&mut self, name: &Name) -> Result<(Value, Syntax), Failure> {
        let program = self.program();
        let program = program.as_ref();

        let mut found = match program {
            Some(program) => self.candidates(program, NameKind::Variable, name),
            None => Vec::new(),
        };

        let mut holders = Vec::new();
        if found.is_empty() {
            holders = self.memory.space.modules();
            holders.retain(|placed| self.cache.globals.has_symbol(&placed.module, name));
            for holder in &holders {
                found.extend(self.candidates(holder, NameKind::Variable, name));
            }
        }

        if found.is_empty()
            && !holders.is_empty()
            && let Some(program) = program
            && let Some(declared) = self.candidates(program, NameKind::Declaration, name).pop()
        {
            found.push(declared);
        }

        let is_alone = found.len() == 1;
        let Some(chosen) = choose(found, name)? else {
            let why = self.why_not_found(name, &holders, program);
            return Err(Failure::Meaningless(why));
        };
        let mut value = self.variable(&chosen.die, Context::global(&chosen.placed));
        let by_symbol = thread_local::by_symbol(&chosen.placed.module, &chosen.die);
        match by_symbol[..] {
            [] => {}
            [offset] if is_alone || is_external(&chosen.die) => {
                value.storage = match self.thread_locals(&chosen.placed) {
                    Ok(start) => Storage::Memory(start.wrapping_add(offset)),
                    Err(why) => Storage::Nowhere(why),
                };
            }
            _ => value.storage = Storage::Nowhere(Missing::Unavailable),
        }

        if is_thread_local(&chosen.die) || !by_symbol.is_empty() {
            if program.is_some_and(|program| is_replaced_by(program, &chosen)) {
                value.storage = Storage::Nowhere(Missing::Unavailable);
            }
        } else if let Some(address) = self.address_by_symbol(&chosen, &holders, program) {
            value.storage = Storage::Memory(address);
        }
        Ok((value, Syntax::of(&chosen.die)))
    }

    fn candidates(&mut self, placed: &Placed, kind: NameKind, name: &Name) -> Vec<Candidate> {
        let globals = &mut self.cache.globals;
        let namesakes = globals.namesakes(self.symbols, &placed.module, kind, name);

        let mut candidates = Vec::new();
        for Namesake {
            qualified_name,
            die,
        } in namesakes.iter().cloned()
        {
            // Only the variable that is chosen makes the expression one for each thread.
            let address = match is_thread_local(&die) {
                true => {
                    thread_local::offset(&placed.module, &die).map(|it| placed.address(Svma(it)))
                }
                false => self
                    .variable(&die, Context::global(placed))
                    .storage
                    .address()
                    .ok(),
            };
            candidates.push(Candidate {
                placed: placed.clone(),
                qualified_name,
                die,
                address,
            });
        }
        candidates
    }

    /// The address of a variable where its DWARF gives none, or not the one in use. A program that
    /// uses a library's variable has a copy of it, and the library then uses that one too.
    fn address_by_symbol(
        &mut self,
        variable: &Candidate,
        holders: &[Placed],
        program: Option<&Placed>,
    ) -> Option<u64> {
        let die = &variable.die;
        if !die.has_storage() {
            let mut owners = program.into_iter().chain(holders);
            return owners.find_map(|owner| self.exported_by(owner, die));
        }

        let program = program.filter(|&program| *program != variable.placed)?;
        self.exported_by(program, die)
    }

    fn exported_by(&mut self, owner: &Placed, die: &Die) -> Option<u64> {
        let name = die.linkage_name()?;
        if !is_external(die) {
            return None;
        }

        let mut symbols = self.cache.globals.symbols(&owner.module).named(&name);
        let symbol = symbols.find(|symbol| symbol.binding != Binding::Local)?;
        Some(owner.address(Svma(symbol.start)))
    }

    fn why_not_found(
        &mut self,
        name: &Name,
        holders: &[Placed],
        program: Option<&Placed>,
    ) -> String {
        const REMEDY: &str =
            "build it with -g, install its debug package, or give --debuginfo-path DIR";

        let mut lacks_dwarf = |placed: &&Placed| !self.symbols.has_debug_info(&placed.module);
        let bare_holder = holders.iter().find(&mut lacks_dwarf);
        let bare_program = program.filter(lacks_dwarf);

        let name = &name.scoped;
        if program.is_some_and(|program| program.module.go().is_some()) {
            "Go's variables cannot be read".into()
        } else if let Some(holder) = bare_holder {
            let module = &holder.module.name;
            format!("`{name}` is in {module}, which has no debug information; {REMEDY}")
        } else if let Some(program) = bare_program {
            let module = &program.module.name;
            format!("`{name}` was not found, and {module} has no debug information; {REMEDY}")
        } else {
            format!("no global or static variable is named `{name}`")
        }
    }
}

/// The one variable that a name means. As in the language, a name that is given whole beats one in
/// an inner scope.
fn choose(mut found: Vec<Candidate>, name: &Name) -> Result<Option<Candidate>, Failure> {
    let is_exact = |candidate: &Candidate| candidate.qualified_name == name.scoped;
    prefer(&mut found, is_exact);
    prefer(&mut found, |candidate| candidate.die.has_storage());
    prefer(&mut found, |candidate| {
        is_exact(candidate) && is_external(&candidate.die)
    });
    drop_duplicates(&mut found);

    if found.len() <= 1 {
        return Ok(found.pop());
    }

    let listed = found.iter().take(MAX_LISTED);
    let spellings: Vec<String> = listed.map(|one| unambiguous_name(one, &found)).collect();
    Err(Failure::Meaningless(format!(
        "{} variables have that name; give one: {}",
        found.len(),
        spellings.join(", ")
    )))
}

/// Each unit that includes a header describes its variables again. A variable is known by its
/// address or, if it has none, by where it is declared.
fn drop_duplicates(candidates: &mut Vec<Candidate>) {
    let mut addresses = Vec::new();
    let mut positions = Vec::new();
    candidates.retain(|candidate| match candidate.address {
        Some(address) => push_if_new(&mut addresses, address),
        None => push_if_new(&mut positions, candidate.die.declared()),
    });
}

fn push_if_new<T: PartialEq>(seen: &mut Vec<T>, item: T) -> bool {
    let is_new = !seen.contains(&item);
    if is_new {
        seen.push(item);
    }
    is_new
}

/// How the user can name one candidate: by its module if it is the only one there, or else by its
/// source file.
fn unambiguous_name(candidate: &Candidate, all: &[Candidate]) -> String {
    let in_same_module = all.iter().filter(|other| other.placed == candidate.placed);
    let shares_module = in_same_module.count() > 1;

    let declared = candidate.die.declared();
    let file = match &declared.file {
        Some(file) if shares_module => file.as_compiled(),
        _ => text::file_name(&candidate.placed.module.name),
    };
    format!("'{file}'::{}", candidate.qualified_name)
}

fn is_external(variable: &Die) -> bool {
    variable
        .with_origins()
        .any(|die| die.flag(dw::DW_AT_external))
}

fn is_thread_local(variable: &Die) -> bool {
    let mut operations = variable.location_operations();
    operations.any(|operation| operation == Operation::TLS)
}

/// A library may use the program's thread-local in place of its own of that name.
fn is_replaced_by(program: &Placed, variable: &Candidate) -> bool {
    let name = variable.die.linkage_name();
    let is_namesake = |(symbol, _): &(Vec<u8>, u64)| name.as_deref() == Some(symbol);
    *program != variable.placed
        && is_external(&variable.die)
        && thread_local::symbols(&program.module)
            .iter()
            .any(is_namesake)
}
