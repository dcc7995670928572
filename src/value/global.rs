//! Finding the global or static that a name means.

use super::data::{Place, Value};
use super::expression::Name;
use super::location::Context;
use super::{Failure, ValueReader};
use crate::elf::Svma;
use crate::module::ModuleId;
use crate::module::symtab::{Binding, SymbolTable};
use crate::module::{Module, Placed};
use crate::symbol::{Die, Sort, name};
use crate::text;
use gimli::{Operation, constants as dw};
use rustc_hash::FxHashMap;
use std::rc::Rc;
use std::sync::Arc;

/// How many of the variables that a name could mean are listed.
const LISTED: usize = 6;

/// Entries with their whole names.
type Entries = Rc<[(String, Die)]>;

#[derive(Default)]
pub struct Globals {
    symbols: FxHashMap<ModuleId, Rc<SymbolTable>>,
    entries: FxHashMap<(ModuleId, Sort, Name), Entries>,
}

impl Globals {
    /// These need no DWARF, so they tell cheaply which library is worth opening.
    fn symbols(&mut self, module: &Arc<Module>) -> Rc<SymbolTable> {
        let read = || {
            Rc::new(SymbolTable::variables(
                &module.elf,
                module.debug_file().map(|file| &file.elf),
            ))
        };
        Rc::clone(self.symbols.entry(module.id).or_insert_with(read))
    }
}

impl Name {
    fn plain(&self) -> &str {
        self.scoped.rsplit("::").next().unwrap_or_default()
    }

    fn is_end_of(&self, whole: &str) -> bool {
        whole
            .strip_suffix(&self.scoped)
            .is_some_and(|rest| rest.is_empty() || rest.ends_with("::"))
    }

    fn admits_file(&self, path: &str) -> bool {
        self.file
            .as_ref()
            .is_none_or(|file| std::path::Path::new(path).ends_with(file))
    }
}

impl ValueReader<'_> {
    /// The variable, and whether it is Rust's.
    ///
    /// It is looked for in the program, then in the libraries whose symbols have the name. Where
    /// none of them describes it, a declaration in the program gives its type and the symbol its
    /// address.
    pub(super) fn global(&mut self, name: &Name) -> Result<(Value, bool), Failure> {
        let program = self.program();
        let program = program.as_ref();
        let mut found = program
            .map(|program| self.candidates(program, Sort::Variable, name))
            .unwrap_or_default();
        let mut holders = if found.is_empty() {
            self.memory.space.modules()
        } else {
            Vec::new()
        };
        let is_it = |mangled: &[u8]| {
            name.is_end_of(
                name::demangle(mangled)
                    .split('.')
                    .next()
                    .unwrap_or_default(),
            )
        };
        holders.retain(|placed| {
            self.known
                .globals
                .symbols(&placed.module)
                .mentioning(name.plain().as_bytes())
                .any(|symbol| is_it(symbol.name()))
        });
        found.extend(
            holders
                .iter()
                .flat_map(|placed| self.candidates(placed, Sort::Variable, name)),
        );
        if let Some(program) = program.filter(|_| found.is_empty() && !holders.is_empty()) {
            found.extend(self.candidates(program, Sort::Declaration, name).pop());
        }
        let Some((placed, die)) = choose(found, name)? else {
            return Err(Failure::Meaningless(
                self.why_not_found(name, &holders, program),
            ));
        };
        if is_thread_local(&die) {
            return Err(Failure::Meaningless(format!(
                "`{}` is thread-local, and those cannot be read",
                name.scoped
            )));
        }
        let mut value = self.variable(&die, Context::global(&placed));
        // A program that uses a library's variable has a copy of it, and the library then uses that
        // one too.
        let elsewhere = holders.iter().filter(|_| !is_placed(&die));
        let mut owners = program
            .into_iter()
            .filter(|&program| *program != placed || !is_placed(&die))
            .chain(elsewhere);
        if let Some(address) = owners.find_map(|owner| self.exported_by(owner, &die)) {
            value.place = Place::Memory(address);
        }
        Ok((value, die.is_rust()))
    }

    fn why_not_found(
        &mut self,
        name: &Name,
        holders: &[Placed],
        program: Option<&Placed>,
    ) -> String {
        let undescribed = holders
            .iter()
            .map(|placed| &placed.module)
            .find(|module| !self.symbols.has_debug_info(module));
        let bare_program = program
            .map(|program| &program.module)
            .filter(|module| !self.symbols.has_debug_info(module));
        let remedy = "build it with -g, install its debug package, or give --debuginfo-path DIR";
        let scoped = &name.scoped;
        match (undescribed, bare_program) {
            _ if program.is_some_and(|program| program.module.go().is_some()) => {
                "Go's variables cannot be read".into()
            }
            (Some(module), _) => format!(
                "`{scoped}` is in {}, which has no debug information; {remedy}",
                module.name
            ),
            (_, Some(module)) => {
                format!(
                    "`{scoped}` was not found, and {} has no debug information; {remedy}",
                    module.name
                )
            }
            _ => format!("no global or static variable is named `{scoped}`"),
        }
    }

    fn exported_by(&mut self, owner: &Placed, die: &Die) -> Option<u64> {
        let name = die.linkage_name().filter(|_| is_external(die))?;
        let symbols = self.known.globals.symbols(&owner.module);
        let symbol = symbols
            .named(&name)
            .find(|symbol| symbol.binding != Binding::Local)?;
        Some(owner.address(Svma(symbol.start)))
    }

    fn candidates(&mut self, placed: &Placed, sort: Sort, name: &Name) -> Vec<Candidate> {
        let module = &placed.module;
        let search = || {
            let is_final = |die: &Die| {
                name.file.is_none()
                    && is_external(die)
                    && (is_placed(die) || sort == Sort::Declaration)
                    && die.qualified_name().as_ref() == Some(&name.scoped)
            };
            let admit = |die: Die| {
                let whole = die.qualified_name()?.replace("(anonymous namespace)::", "");
                let is_in_file = || {
                    die.declared()
                        .file
                        .is_some_and(|file| name.admits_file(&file.path))
                };
                (name.is_end_of(&whole) && (name.admits_file(&module.name) || is_in_file()))
                    .then_some((whole, die))
            };
            self.symbols
                .entries_named(module, sort, name.plain(), is_final)
                .into_iter()
                .filter_map(admit)
                .collect()
        };
        let entries = Rc::clone(
            self.known
                .globals
                .entries
                .entry((module.id, sort, name.clone()))
                .or_insert_with(search),
        );
        let candidate = |(whole, die): &(String, Die)| {
            let address =
                if let Place::Memory(address) = self.variable(die, Context::global(placed)).place {
                    Some(address)
                } else {
                    None
                };
            Candidate {
                placed: placed.clone(),
                die: die.clone(),
                whole: whole.clone(),
                address,
            }
        };
        entries.iter().map(candidate).collect()
    }
}

struct Candidate {
    placed: Placed,
    die: Die,
    whole: String,
    address: Option<u64>,
}

/// The one variable that a name means. As in the language, a name that is given whole beats one in
/// an inner scope.
fn choose(mut found: Vec<Candidate>, name: &Name) -> Result<Option<(Placed, Die)>, Failure> {
    let preferences: [&dyn Fn(&Candidate) -> bool; 3] = [
        &|it| it.whole == name.scoped,
        &|it| is_placed(&it.die),
        &|it| it.whole == name.scoped && is_external(&it.die),
    ];
    for is_preferred in preferences {
        if found.iter().any(is_preferred) {
            found.retain(is_preferred);
        }
    }
    // Each unit that includes a header describes its variables again.
    let mut seen = Vec::new();
    found.retain(|it| {
        let identity = (it.address, it.address.is_none().then(|| it.die.declared()));
        let is_new = !seen.contains(&identity);
        seen.push(identity);
        is_new
    });
    if found.len() <= 1 {
        return Ok(found.pop().map(|it| (it.placed, it.die)));
    }
    let spell = |it: &Candidate| {
        let is_by_module = found
            .iter()
            .all(|other| std::ptr::eq(other, it) || other.placed != it.placed);
        let file = it.die.declared().file.filter(|_| !is_by_module);
        let file = file
            .as_ref()
            .map_or(text::file_name(&it.placed.module.name), |file| {
                file.as_compiled()
            });
        format!("'{file}'::{}", it.whole)
    };
    let spellings: Vec<String> = found.iter().take(LISTED).map(spell).collect();
    Err(Failure::Meaningless(format!(
        "{} variables have that name; give one: {}",
        found.len(),
        spellings.join(", ")
    )))
}

fn is_external(die: &Die) -> bool {
    die.lineage().any(|die| die.flag(dw::DW_AT_external))
}

fn is_placed(die: &Die) -> bool {
    die.attribute(dw::DW_AT_location)
        .or(die.attribute(dw::DW_AT_const_value))
        .is_some()
}

fn is_thread_local(die: &Die) -> bool {
    die.expression(dw::DW_AT_location, None)
        .is_some_and(|expression| {
            let mut operations = expression.operations(die.unit().encoding());
            std::iter::from_fn(|| operations.next().ok()?)
                .any(|operation| operation == Operation::TLS)
        })
}
