//! Globals and statics by name, and the expressions that start from them.

use super::data::{Place, Value};
use super::expression::{Expression, Name, Path, Step};
use super::library::Contents;
use super::location::Context;
use super::print::Limits;
use super::types::{Kind, Length};
use super::{Inspector, Missing};
use crate::module::symtab::{Binding, SymbolTable};
use crate::module::{Module, Placed, Svma};
use crate::symbol::{Die, name};
use crate::text;
use gimli::{Operation, constants as dw};
use rustc_hash::FxHashMap;
use std::rc::Rc;

/// How many pointers and wrappers one step sees through.
const MAX_LAYERS: usize = 16;
/// How many of the variables that a name could mean are listed.
const LISTED: usize = 6;

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    /// The expression does not fit the program.
    #[error("{0}")]
    Meaningless(String),
    /// It leads nowhere at this moment, as through a null pointer.
    #[error("{0}")]
    Unreadable(String),
}

impl From<Missing> for Failure {
    fn from(why: Missing) -> Failure {
        Failure::Unreadable(format!("a value on the way is {why}"))
    }
}

#[derive(Default)]
pub struct Globals {
    symbols: FxHashMap<u32, Rc<SymbolTable>>,
    entries: FxHashMap<(u32, Name), Rc<[(String, Die)]>>,
}

impl Globals {
    /// These need no DWARF, so they tell cheaply which library is worth opening.
    fn symbols(&mut self, module: &'static Module) -> Rc<SymbolTable> {
        let read = || Rc::new(SymbolTable::variables(&module.elf, module.debug_file().map(|file| &file.elf)));
        Rc::clone(self.symbols.entry(module.id).or_insert_with(read))
    }
}

impl Name {
    fn plain(&self) -> &str {
        self.scoped.rsplit("::").next().unwrap_or_default()
    }

    fn is_end_of(&self, whole: &str) -> bool {
        whole.strip_suffix(&self.scoped).is_some_and(|rest| rest.is_empty() || rest.ends_with("::"))
    }

    fn admits_file(&self, path: &str) -> bool {
        self.file.as_ref().is_none_or(|file| std::path::Path::new(path).ends_with(file))
    }
}

impl Inspector<'_> {
    /// The value of an expression as it is now.
    pub fn evaluate(&mut self, expression: &Expression) -> Result<String, Failure> {
        self.memory.start_over(None);
        let (value, is_rust) = self.walk(&expression.path)?;
        if value.of.size != Some(0) {
            self.check_address(&value)?;
        }
        Ok(self.print(&value, is_rust, Limits::GLOBAL))
    }

    fn check_address(&mut self, value: &Value) -> Result<(), Failure> {
        match value.place {
            Place::Memory(address) if self.memory.read(address, 1).is_err() => {
                Err(Failure::Unreadable(format!("the memory at {address:#x} cannot be read")))
            }
            _ => Ok(()),
        }
    }

    /// The value, and whether it is Rust's.
    fn walk(&mut self, path: &Path) -> Result<(Value, bool), Failure> {
        let (mut value, is_rust) = self.global(&path.name)?;
        for step in &path.steps {
            value = match step {
                Step::Member(name) => self.member_named(value, name)?,
                Step::Index(index) => self.element(value, *index)?,
                Step::IndexBy(path) => {
                    let (index, _) = self.walk(path)?;
                    let index = self.through(index, "the index is not an integer", |it, index| {
                        let is_integer = matches!(
                            index.of.kind,
                            Kind::Integer { .. } | Kind::Character { .. } | Kind::Enumeration { .. }
                        );
                        Ok(is_integer.then(|| it.number(index)).transpose()?)
                    })?;
                    self.element(value, index as i64)?
                }
                Step::Dereference => self.through(value, "`*` needs a pointer", |it, value| it.pointee(value))?,
            };
            if matches!(value.of.kind, Kind::Opaque) {
                return Err(Failure::Meaningless("it leads to `void` or to a function, which has no value".into()));
            }
        }
        Ok((value, is_rust))
    }

    fn pointee(&mut self, value: &Value) -> Result<Option<Value>, Failure> {
        match (self.contents(value).transpose()?, &value.of.kind) {
            (Some(Contents::Pointee(target)), _) => Ok(Some(target)),
            (_, Kind::Pointer { is_reference: false, .. }) => self.check_address(value).map(|()| self.target(value)),
            (_, Kind::Array { element, .. }) => Ok(Some(Value { of: Rc::clone(element), place: value.place.clone() })),
            _ => Ok(None),
        }
    }

    /// Tries `step` on a value, and then on what it wraps or points to.
    fn through<T>(
        &mut self,
        mut value: Value,
        otherwise: &str,
        step: impl Fn(&mut Self, &Value) -> Result<Option<T>, Failure>,
    ) -> Result<T, Failure> {
        let mut is_changeable = false;
        for _ in 0..MAX_LAYERS {
            if let Some(found) = step(self, &value)? {
                return Ok(found);
            }
            value = match (self.contents(&value).transpose()?, self.variant(&value).transpose()?) {
                (Some(Contents::Inner(inner) | Contents::Pointee(inner)), _) => inner,
                (_, Some(variant)) => {
                    is_changeable = true;
                    variant
                }
                _ if matches!(value.of.kind, Kind::Pointer { .. }) => {
                    self.check_address(&value)?;
                    self.target(&value).ok_or(Missing::Unavailable)?
                }
                _ => break,
            };
        }
        let why = match (&value.of.kind, value.of.name.as_str()) {
            (Kind::Incomplete, name) => format!("the debug information does not define the type {name}"),
            (_, "") => otherwise.to_owned(),
            (_, name) => format!("{otherwise}: the type is {name}"),
        };
        // An enum may hold another variant next time.
        Err(if is_changeable { Failure::Unreadable(why) } else { Failure::Meaningless(why) })
    }

    fn member_named(&mut self, value: Value, name: &str) -> Result<Value, Failure> {
        let in_tuple = format!("__{name}");
        let stored = if name.starts_with(|c: char| c.is_ascii_digit()) { &in_tuple } else { name };
        self.through(value, &format!("there is no member `{name}`"), |it, value| {
            // What a smart pointer holds comes before its own workings.
            if matches!(it.contents(value), Some(Ok(Contents::Pointee(_) | Contents::Inner(_)))) {
                return Ok(None);
            }
            let is_entered = |member: &super::types::Member| member.is_base || member.name.is_none();
            Ok(it.search(value, is_entered, |member, _| member.name.as_deref() == Some(stored)))
        })
    }

    fn element(&mut self, value: Value, index: i64) -> Result<Value, Failure> {
        self.through(value, "`[]` needs an array, a vector or a pointer", |it, value| {
            let (first, count) = match (it.contents(value).transpose()?, &value.of.kind) {
                (Some(Contents::Elements(first, count, _)), _) => (Some(first), Some(count)),
                (Some(Contents::Pointee(first)), _)
                    if value.of.name.contains("[]") && !value.of.name.contains("Box<") =>
                {
                    (Some(first), None)
                }
                (Some(_), _) => (None, None),
                // A length of 0 or 1 at the end of a struct is an old way to write a flexible array.
                (_, Kind::Array { length: Length::Known(count @ 2..), .. }) => (it.pointee(value)?, Some(*count)),
                _ => (it.pointee(value)?, None),
            };
            match count.filter(|&count| index < 0 || index as u64 >= count) {
                Some(count) => {
                    Err(Failure::Unreadable(format!("index {index} is out of bounds: the length is {count}")))
                }
                None => Ok(first.map(|first| first.nth(index as u64))),
            }
        })
    }

    /// Looks in the program, and then in the libraries whose symbols have the name.
    fn global(&mut self, name: &Name) -> Result<(Value, bool), Failure> {
        let space = &mut self.memory.space;
        let program = space.process().entry().and_then(|entry| space.module_at(entry));
        let mut found = program.map(|program| self.candidates(program, name)).unwrap_or_default();
        let mut undescribed = None;
        if found.is_empty() {
            for placed in self.memory.space.modules() {
                let symbols = self.known.globals.symbols(placed.module);
                let is_it = |mangled| name.is_end_of(name::demangle(mangled).split('.').next().unwrap_or_default());
                if symbols.mentioning(name.plain().as_bytes()).any(|symbol| is_it(symbol.name())) {
                    found.extend(self.candidates(placed, name));
                    undescribed =
                        undescribed.or(Some(placed.module).filter(|module| !self.symbols.has_debug_info(module)));
                }
            }
        }
        let (placed, die) = match choose(found, name)? {
            Some(chosen) => chosen,
            None => return Err(Failure::Meaningless(self.why_not_found(name, undescribed, program))),
        };
        if is_thread_local(&die) {
            return Err(Failure::Meaningless(format!("`{}` is thread-local, and those cannot be read", name.scoped)));
        }
        let mut value = self.variable(&die, Context::global(placed));
        if let Some(copy) = program.filter(|&program| program != placed).and_then(|program| self.copy_in(program, &die))
        {
            value.place = Place::Memory(copy);
        }
        Ok((value, die.is_rust()))
    }

    fn why_not_found(&mut self, name: &Name, undescribed: Option<&Module>, program: Option<Placed>) -> String {
        let bare_program = program.map(|program| program.module).filter(|module| !self.symbols.has_debug_info(module));
        let remedy = "build it with -g, install its debug package, or give --debuginfo-path DIR";
        let scoped = &name.scoped;
        match (undescribed, bare_program) {
            (Some(module), _) => format!("`{scoped}` is in {}, which has no debug information; {remedy}", module.name),
            (_, Some(module)) => {
                format!("`{scoped}` was not found, and {} has no debug information; {remedy}", module.name)
            }
            _ => format!("no global or static variable is named `{scoped}`"),
        }
    }

    /// A program that uses a library's variable has a copy of it, and the library then uses that one too.
    fn copy_in(&mut self, program: Placed, die: &Die) -> Option<u64> {
        let name = die.linkage_name().filter(|_| is_external(die))?;
        let symbols = self.known.globals.symbols(program.module);
        let copy = symbols.named(name).find(|symbol| symbol.binding != Binding::Local)?;
        Some(program.address(Svma(copy.start)))
    }

    fn candidates(&mut self, placed: Placed, name: &Name) -> Vec<Candidate> {
        let module = placed.module;
        let search = || {
            let is_final = |die: &Die| {
                name.file.is_none()
                    && is_external(die)
                    && is_placed(die)
                    && die.qualified_name().as_ref() == Some(&name.scoped)
            };
            let admit = |die: Die| {
                let whole = die.qualified_name()?.replace("(anonymous namespace)::", "");
                let is_in_file = || die.declared().file.is_some_and(|file| name.admits_file(&file.path));
                (name.is_end_of(&whole) && (name.admits_file(&module.name) || is_in_file())).then_some((whole, die))
            };
            self.symbols.variable_entries(module, name.plain(), is_final).into_iter().filter_map(admit).collect()
        };
        let entries = Rc::clone(self.known.globals.entries.entry((module.id, name.clone())).or_insert_with(search));
        let candidate = |(whole, die): &(String, Die)| {
            let address = if let Place::Memory(address) = self.variable(die, Context::global(placed)).place {
                Some(address)
            } else {
                None
            };
            Candidate { placed, die: die.clone(), whole: whole.clone(), address }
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

/// The one variable that a name means. As in the language, a name that is given whole beats one in an inner scope.
fn choose(mut found: Vec<Candidate>, name: &Name) -> Result<Option<(Placed, Die)>, Failure> {
    let preferences: [&dyn Fn(&Candidate) -> bool; 3] =
        [&|it| it.whole == name.scoped, &|it| is_placed(&it.die), &|it| {
            it.whole == name.scoped && is_external(&it.die)
        }];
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
        let is_by_module = found.iter().all(|other| std::ptr::eq(other, it) || other.placed != it.placed);
        let file = it.die.declared().file.filter(|_| !is_by_module);
        let file = file.as_ref().map_or(text::file_name(&it.placed.module.name), |file| file.as_compiled());
        format!("'{file}'::{}", it.whole)
    };
    let spellings: Vec<String> = found.iter().take(LISTED).map(spell).collect();
    Err(Failure::Meaningless(format!("{} variables have that name; give one: {}", found.len(), spellings.join(", "))))
}

fn is_external(die: &Die) -> bool {
    die.lineage().any(|die| die.flag(dw::DW_AT_external))
}

fn is_placed(die: &Die) -> bool {
    die.attribute(dw::DW_AT_location).or(die.attribute(dw::DW_AT_const_value)).is_some()
}

fn is_thread_local(die: &Die) -> bool {
    die.expression(dw::DW_AT_location, None).is_some_and(|expression| {
        let mut operations = expression.operations(die.unit().encoding());
        std::iter::from_fn(|| operations.next().ok()?).any(|operation| operation == Operation::TLS)
    })
}
