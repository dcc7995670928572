//! Finding the code of the function that a name means.

use super::inlined;
use super::name::{Fit, Name};
use crate::elf::Svma;
use crate::module::symtab::{Binding, Symbol, SymbolTable};
use crate::module::{AddressSpace, Placed};
use crate::prefer;
use crate::symbol::Symbolizer;
use crate::symbol::name::{demangle, is_rust, owner_of_fragment, without_clone_suffix};
use crate::text;
use crate::unwind::cfi::Cfi;
use std::ops::Range;

/// The most symbols that may fit a name, and the most copies that one function may have.
const MAX_CANDIDATES: usize = 4096;
const MAX_COPIES: usize = 256;
const MAX_LISTED: usize = 6;

/// Its addresses are as the module's file states them.
pub struct Function {
    pub placed: Placed,
    pub name: String,
    /// The code that is called. Compilers make copies of a function, for types and for constants.
    pub entries: Vec<Range<u64>>,
    /// The code that they have split off, and that the entries jump to.
    pub parts: Vec<Range<u64>>,
    pub is_go: bool,
    pub remarks: Vec<String>,
}

#[derive(Clone, Copy, PartialEq)]
enum Role {
    Plain,
    /// Its code only chooses the real function, as the program is loaded.
    Chooser,
    /// The rest of a function whose start can be inlined.
    Part,
    Cold,
    Go,
}

#[derive(Clone)]
struct Candidate {
    placed: Placed,
    name: String,
    symbol: String,
    range: Range<u64>,
    role: Role,
    fit: Fit,
    is_local: bool,
}

pub fn find(
    given: &str,
    space: &mut AddressSpace,
    symbols: &mut Symbolizer,
) -> Result<Function, String> {
    let name = Name::parse(given);
    let mut all = Vec::new();
    for placed in space.modules() {
        all.extend(candidates(&name, &placed, placed.module.symbols()));
    }
    // Only now may debug files be downloaded.
    if all.is_empty() {
        for placed in space.modules() {
            all.extend(candidates(
                &name,
                &placed,
                symbols.function_symbols(&placed.module),
            ));
        }
    }
    all.retain(|it| {
        name.admits_module(&it.placed.module.name)
            || source_of(it, symbols).is_some_and(|path| name.admits_source(&path))
    });

    let entries = choose(all.clone(), space, symbols)?;
    let Some(first) = entries.first() else {
        return Err(why_not_found(&name, space, symbols));
    };
    let is_part = |it: &&Candidate| {
        it.placed == first.placed
            && it.name == first.name
            && matches!(it.role, Role::Part | Role::Cold)
    };
    let mut function = Function {
        placed: first.placed.clone(),
        name: first.name.clone(),
        entries: entries.iter().map(|it| it.range.clone()).collect(),
        parts: all
            .iter()
            .filter(is_part)
            .map(|it| it.range.clone())
            .collect(),
        is_go: first.role == Role::Go,
        remarks: Vec::new(),
    };

    if let Some(chooser) = entries.iter().find(|it| it.role == Role::Chooser) {
        follow_choice(&mut function, chooser, space)?;
    }
    let resolved = symbols.at(&function.placed.module, Svma(function.entries[0].start));
    let sharers = resolved.calls.last().and_then(|it| it.function.as_ref());
    let sharers = sharers.into_iter().chain(&resolved.shared_with);
    let sharers = Vec::from_iter(sharers.filter(|it| **it != function.name).cloned());
    if !resolved.shared_with.is_empty() {
        let sharers = text::some_of(sharers, MAX_LISTED);
        let remark = format!("it shares its code with {sharers}, whose calls count too");
        function.remarks.push(remark);
    }

    let remark = inlined::remark(&function.placed.module, &function.name, symbols);
    function.remarks.extend(remark);
    Ok(function)
}

fn candidates(name: &Name, placed: &Placed, table: &SymbolTable) -> Vec<Candidate> {
    let keyword = name.keyword();
    let go = placed.module.go();

    let of_symbol = |symbol: Symbol| {
        let is_go = go.is_some_and(|it| it.function(Svma(symbol.start)).is_some());
        // A symbol without a size may be that of data.
        if symbol.binding == Binding::Stub || !symbol.sized || is_go {
            return None;
        }
        let (whole, raw) = (demangle(symbol.name()), text::from_bytes(symbol.name()));
        let is_raw = without_clone_suffix(&raw) == name.text;
        Some(Candidate {
            fit: is_raw.then_some(Fit::Whole).or_else(|| name.fit(&whole))?,
            placed: placed.clone(),
            name: whole,
            range: symbol.range(),
            role: role_of(&symbol, &raw),
            is_local: symbol.binding == Binding::Local,
            symbol: raw,
        })
    };
    let native = table.mentioning(keyword.as_bytes()).filter_map(of_symbol);

    let of_go = go
        .into_iter()
        .flat_map(|it| it.functions())
        .filter_map(|function| {
            let whole = text::from_bytes(function.name());
            // A wrapper between Go's two calling conventions has the name of what it calls.
            let is_wrapper =
                || function.lines(Svma(function.range.start))[0].file == Some(b"<autogenerated>");
            Some(Candidate {
                fit: whole.contains(&keyword).then(|| name.fit(&whole))??,
                is_local: is_wrapper(),
                placed: placed.clone(),
                symbol: whole.clone(),
                name: whole,
                range: function.range,
                role: Role::Go,
            })
        });
    native.chain(of_go).take(MAX_CANDIDATES).collect()
}

fn role_of(symbol: &Symbol, raw: &str) -> Role {
    let suffix = &raw[without_clone_suffix(raw).len()..];
    match () {
        _ if symbol.is_indirect => Role::Chooser,
        _ if owner_of_fragment(raw).is_some() => Role::Cold,
        _ if suffix.contains(".part") => Role::Part,
        _ => Role::Plain,
    }
}

/// The file that defines it.
fn source_of(candidate: &Candidate, symbols: &mut Symbolizer) -> Option<String> {
    let resolved = symbols.at(&candidate.placed.module, Svma(candidate.range.start));
    let own = resolved.calls.last()?;
    let file = own.declared.file.as_ref().or(own.at.file.as_ref())?;
    Some(file.path.clone())
}

/// The entries of the one function that fits best, if there is any.
fn choose(
    mut found: Vec<Candidate>,
    space: &mut AddressSpace,
    symbols: &mut Symbolizer,
) -> Result<Vec<Candidate>, String> {
    found.retain(|it| it.role != Role::Cold);
    let best = found.iter().map(|it| it.fit).min();
    found.retain(|it| Some(it.fit) == best);
    let program = space.program();
    prefer(&mut found, |it| Some(&it.placed) == program.as_ref());
    prefer(&mut found, |it| !it.placed.module.is_loader());
    // Of libraries that export the same symbol, one gets the calls.
    if let Some(first) = found.first() {
        let bound = bound_addresses(&first.symbol, space);
        let is_bound = |it: &&Candidate| bound.contains(&it.placed.address(Svma(it.range.start)));
        let in_use = found
            .iter()
            .find(is_bound)
            .map(|it| (it.placed.clone(), it.name.clone()));
        if let Some((placed, name)) = in_use {
            found.retain(|it| it.placed == placed || it.name != name);
        }
    }

    // A function that the whole program can call hides a static one of its name, but not its own copies.
    let is_hidden = |it: &Candidate| {
        let is_copy = without_clone_suffix(&it.symbol) != it.symbol;
        let namesakes = || found.iter().filter(|other| other.name == it.name);
        let is_beside_entry = namesakes().any(|other| other.role != Role::Part);
        let hides = |other: &Candidate| !other.is_local && (!is_copy || other.placed != it.placed);
        (it.role == Role::Part && is_beside_entry) || (it.is_local && namesakes().any(hides))
    };
    let mut found = Vec::from_iter(found.iter().filter(|it| !is_hidden(it)).cloned());
    found.sort_by_key(|it| (it.placed.bias, it.range.start));
    found.dedup_by(|one, other| one.placed == other.placed && one.range.start == other.range.start);
    if found.len() > MAX_COPIES {
        return Err(format!(
            "more than {MAX_COPIES} functions have that name; give more of it"
        ));
    }

    let mut spellings = spellings(&found, symbols);
    spellings.sort();
    spellings.dedup();
    match spellings.len() {
        ..=1 => Ok(found),
        count => Err(format!(
            "{count} functions have that name; give one: {}",
            text::some_of(spellings, MAX_LISTED)
        )),
    }
}

/// For each, a name that means only it and its copies.
fn spellings(found: &[Candidate], symbols: &mut Symbolizer) -> Vec<String> {
    // Without debug information, each copy of a Rust function seems to have a file of its own.
    let source = |it: &Candidate| source_of(it, symbols).filter(|_| !is_rust(&it.symbol));
    let sources = Vec::from_iter(found.iter().map(source));

    let spell = |(one, source): (&Candidate, &Option<String>)| {
        let namesakes = || {
            found
                .iter()
                .zip(&sources)
                .filter(|(it, _)| it.name == one.name)
        };
        let file = if namesakes().any(|(it, _)| it.placed != one.placed) {
            Some(text::file_name(&one.placed.module.name))
        } else if namesakes().any(|(it, other)| other != source && it.role != Role::Chooser) {
            source.as_deref().filter(|_| one.is_local)
        } else {
            None
        };
        file.map_or(one.name.clone(), |file| format!("'{file}'::{}", one.name))
    };
    found.iter().zip(&sources).map(spell).collect()
}

/// Where the modules that import a symbol now go for it.
fn bound_addresses(symbol: &str, space: &mut AddressSpace) -> Vec<u64> {
    let mut addresses = Vec::new();
    for importer in space.modules() {
        for slot in importer.module.symbols().slots_of(symbol.as_bytes()) {
            addresses.extend(space.process().read_word(importer.address(slot)));
        }
    }
    addresses
}

/// Makes the function the one that a chooser has picked, which the slots of its callers tell.
fn follow_choice(
    function: &mut Function,
    chooser: &Candidate,
    space: &mut AddressSpace,
) -> Result<(), String> {
    let chosen = bound_addresses(&chooser.symbol, space);
    let start_of_function = |address: u64| {
        let placed = space.module_at(address)?;
        let start = placed.svma(address);
        let is_stub = placed
            .module
            .symbols()
            .at(start)
            .any(|it| it.binding == Binding::Stub);
        let range = Cfi::new(&placed.module).function(start)?;
        let is_known = placed == chooser.placed && function.entries.contains(&range);
        (range.start == start.0 && !is_stub && !is_known).then_some((placed, range))
    };
    let (placed, range) = chosen
        .into_iter()
        .find_map(start_of_function)
        .ok_or("it has a variant for each processor, and no call has shown yet which is in use")?;

    let remark = "it stands for a variant for this processor, whose calls by other names count too";
    function.remarks.push(remark.into());
    (function.placed, function.entries, function.parts) = (placed, vec![range], Vec::new());
    Ok(())
}

fn why_not_found(name: &Name, space: &mut AddressSpace, symbols: &mut Symbolizer) -> String {
    let Some(program) = space.program() else {
        return "the process has exited, or its program cannot be read".into();
    };

    let module = &program.module;
    if let Some(places) = inlined::places(module, name, symbols) {
        format!("it has no code of its own, since it is inlined in {places}; trace a caller")
    } else if symbols.function_symbols(module).is_full || module.go().is_some() {
        "no function of the program or of its loaded libraries has that name".into()
    } else {
        format!(
            "no function has that name, and {} is stripped; install its debug package, or give \
             --debuginfo-path DIR",
            module.name
        )
    }
}
