//! Choosing among several symbols for one address.
//!
//! Most aliases are just other names for one function. But a linker may also *fold* different
//! functions whose code is identical, and then any of them may be the one that was called.

use super::dwarf::Described;
use super::name;
use crate::elf::Svma;
use crate::module::Module;
use crate::module::symtab::{Binding, Symbol, SymbolTable};
use crate::text;
use crate::unwind::cfi::Cfi;

/// The most functions that are listed as sharing one piece of code.
pub const MAX_LISTED: usize = 8;
/// The most aliases that are demangled to find those.
const MAX_DEMANGLED: usize = 4 * MAX_LISTED;

/// How the names of the C library's files begin. It gives hundreds of functions a second name on
/// purpose, such as `fopen64`.
const LIBC_FILES: [&str; 3] = ["libc.so", "libm.so", "ld-"];

/// The symbols that cover an address, the one that reads best first.
pub fn at<'a>(symbols: &'a SymbolTable, cfi: &Cfi, address: Svma) -> Vec<Symbol<'a>> {
    // A symbol without a size must not run on into the next function, which may have lost its own
    // symbol.
    let ends_earlier = |symbol: &Symbol| {
        cfi.function(address)
            .is_some_and(|function| function.start > symbol.start)
    };
    let mut aliases: Vec<Symbol> = symbols
        .at(address)
        .filter(|symbol| symbol.sized || !ends_earlier(symbol))
        .collect();

    aliases.sort_by_cached_key(|symbol| {
        let name = symbol.name();
        let is_local = symbol.binding == Binding::Local;
        (is_local, leading_underscores(name), name.len(), name)
    });
    aliases
}

/// Underscores mark a name as internal, unless they are part of its mangling.
fn leading_underscores(symbol: &[u8]) -> usize {
    if name::is_mangled(symbol) {
        return 0;
    }
    symbol.iter().take_while(|&&byte| byte == b'_').count()
}

/// The names of the different functions among these aliases. The list is empty unless there are
/// several.
pub fn folded_functions(module: &Module, aliases: &[Symbol]) -> Vec<String> {
    let file = text::file_name(&module.name);
    if aliases.len() < 2 || LIBC_FILES.iter().any(|start| file.starts_with(start)) {
        return Vec::new();
    }

    let candidates = aliases.iter().filter(|symbol| is_distinct_function(symbol));
    let mut functions = Vec::new();
    for symbol in candidates.take(MAX_DEMANGLED) {
        let function = name::demangle(symbol.name());
        if !functions
            .iter()
            .any(|known: &String| are_variants(known, &function))
        {
            functions.push(function);
        }
    }

    if functions.len() < 2 {
        return Vec::new();
    }
    functions
}

/// Whether two names are one function's. A constructor or a destructor has several symbols, such as
/// `C1` and `C2`, which still differ if they could not be demangled.
fn are_variants(one: &str, other: &str) -> bool {
    let (one, other) = (one.as_bytes(), other.as_bytes());
    let common = one.iter().zip(other).take_while(|(a, b)| a == b).count();

    match (&one[..common], &one[common..], &other[common..]) {
        (_, [], []) => true,
        ([b'_', b'Z', .., b'C' | b'D'], [b'1' | b'2', rest @ ..], [b'1' | b'2', same @ ..]) => {
            rest == same
        }
        _ => false,
    }
}

/// In C, a weak symbol or one with a leading underscore is usually a deliberate alias.
fn is_distinct_function(symbol: &Symbol) -> bool {
    let name = symbol.name();
    let is_deliberate = symbol.binding == Binding::Weak || name.starts_with(b"_");
    symbol.sized && (name::is_mangled(name) || !is_deliberate)
}

/// Whether a demangled symbol is the function that DWARF describes. DWARF may give the name without
/// the parameters that the symbol has.
fn is_same_function(symbol: &str, described: &str) -> bool {
    symbol
        .strip_prefix(described)
        .is_some_and(|rest| rest.is_empty() || rest.starts_with('('))
}

/// Takes the function that is to name the frame out of the folded ones. The one that DWARF
/// describes is preferred, because the lines are its own.
pub fn take_described(folded: &mut Vec<String>, described: &Described) -> Option<String> {
    if folded.is_empty() {
        return None;
    }

    let index = folded.iter().position(|it| is_described(it, described));
    Some(spell_folded(&folded.remove(index.unwrap_or(0)), described))
}

pub fn is_described(function: &str, described: &Described) -> bool {
    let is_named = |name| is_same_function(function, name);
    described.name().is_some_and(is_named) || described.has_symbol(function)
}

/// The name of one of several folded functions. DWARF can mend only that of the one it describes.
pub fn spell_folded(function: &str, described: &Described) -> String {
    let is_better = described.has_symbol(function) && described.is_better_than(function.as_bytes());
    let name = described.name().filter(|_| is_better);
    name.unwrap_or(function).to_owned()
}

/// The name of a function that shares its code with no other.
pub fn name_by(symbol: &Symbol, described: &Described) -> String {
    match described.name() {
        Some(name) if described.is_better_than(symbol.name()) => name.to_owned(),
        _ => name::demangle(symbol.name()),
    }
}
