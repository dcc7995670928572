//! Choosing among several symbols for one address.
//!
//! Most aliases are just other names for one function. But a linker may also *fold* different
//! functions whose code is identical, and then any of them may be the one that was called.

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
        if !functions.contains(&function) {
            functions.push(function);
        }
    }

    if functions.len() < 2 {
        return Vec::new();
    }
    functions
}

/// In C, a weak symbol or one with a leading underscore is usually a deliberate alias.
fn is_distinct_function(symbol: &Symbol) -> bool {
    let name = symbol.name();
    let is_deliberate = symbol.binding == Binding::Weak || name.starts_with(b"_");
    symbol.sized && (name::is_mangled(name) || !is_deliberate)
}

/// Whether a demangled symbol is the function that DWARF describes. DWARF may give the name without
/// the parameters that the symbol has.
pub fn is_same_function(symbol: &str, described: &str) -> bool {
    symbol
        .strip_prefix(described)
        .is_some_and(|rest| rest.is_empty() || rest.starts_with('('))
}
