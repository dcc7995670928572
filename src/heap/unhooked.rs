//! The ways into an allocator that the program uses and that get no hook, and what those rule out.

use super::exports;
use super::hookable::{Action, FUNCTIONS};
use crate::module::{Placed, symtab};
use crate::symbol::name::{demangle, without_clone_suffix};
use crate::text;

/// mimalloc and tcmalloc have hundreds of functions. These words are in the names of those that make or
/// end a block, unless one of the next is there too.
const ALLOCATING: [&str; 5] = ["alloc", "memalign", "new", "dup", "expand"];
const FREEING: [&str; 6] = [
    "free", "delete", "destroy", "realloc", "rezalloc", "recalloc",
];
const HARMLESS: [&str; 9] = [
    "usable_size",
    "good_size",
    "malloc_size",
    "allocated_size",
    "nallocx",
    "stats",
    "deferred",
    "mallinfo",
    "mallopt",
];
/// jemalloc's functions, by their names without a prefix. The last three are called from outside only
/// if the compiler has inlined the rest.
const JEMALLOC: [&str; 9] = [
    "xallocx",
    "memalign",
    "valloc",
    "pvalloc",
    "free_sized",
    "free_aligned_sized",
    "malloc_default",
    "free_default",
    "sdallocx_default",
];
/// An allocator that replaces these of libc's allocates in them without calling `malloc`.
const REPLACED: [&str; 3] = ["realpath", "wcsdup", "reallocf"];

#[derive(Clone)]
pub struct Unhooked {
    pub name: String,
    /// Why it could not be hooked, if it has a row.
    pub why: Option<&'static str>,
    pub frees: bool,
}

impl Unhooked {
    /// A function of which only the name is known.
    pub fn unknown(name: &str) -> Unhooked {
        Unhooked {
            name: name.to_owned(),
            why: None,
            frees: FREEING.iter().any(|word| name.contains(word)) || name.contains("dallocx"),
        }
    }

    pub fn describe(&self) -> String {
        let name = demangle(self.name.as_bytes());
        self.why
            .map_or(name.clone(), |why| format!("{name} ({why})"))
    }
}

/// Whether a function of this name makes or ends blocks of an allocator that we know.
pub fn is_way_in(name: &str) -> bool {
    let name = without_clone_suffix(name);
    if let Some(rest) = ["mi_", "_mi_", "tc_"]
        .iter()
        .find_map(|it| name.strip_prefix(it))
    {
        let has_any = |words: &[&str]| words.iter().any(|word| rest.contains(word));
        return (has_any(&ALLOCATING) || has_any(&FREEING)) && !has_any(&HARMLESS);
    }

    let stem = name.trim_start_matches("_rjem_").trim_start_matches("je_");
    JEMALLOC.contains(&stem) && (stem != name || stem == "xallocx")
}

/// Those that modules import from a library. `hooked` has the names of those that get a hook.
pub fn imported(modules: &[Placed], allocator: Option<&Placed>, hooked: &[&str]) -> Vec<Unhooked> {
    let is_replaced = |name: &str| {
        REPLACED.contains(&name) && allocator.is_some_and(|it| exports::find(it, name).is_some())
    };
    // Other libraries use these prefixes too, and none of those defines this function.
    let is_allocators = |name: &str| {
        let definer = modules.iter().find(|it| exports::find(it, name).is_some());
        let signs = ["mi_free", "tc_free", "mallocx", "je_mallocx"];
        definer.is_some_and(|it| signs.iter().any(|sign| exports::find(it, sign).is_some()))
    };
    let is_way = |name: &str| {
        let mut rows = FUNCTIONS
            .iter()
            .filter(|row| row.action != Action::Observes);
        let has_row = rows.any(|row| row.symbol == name);
        is_replaced(name)
            || ((has_row || is_way_in(name)) && !hooked.contains(&name) && is_allocators(name))
    };

    let names = modules
        .iter()
        .flat_map(|it| symtab::imported(&it.module.elf));
    let names = names.filter_map(|name| str::from_utf8(name).ok());
    names
        .filter(|name| is_way(name))
        .map(Unhooked::unknown)
        .collect()
}

/// What the user is told at the start.
pub fn note(unhooked: &[Unhooked]) -> Option<String> {
    let mut names: Vec<String> = unhooked.iter().map(Unhooked::describe).collect();
    names.sort_unstable();
    names.dedup();

    let effect = if unhooked.iter().any(|it| it.frees) {
        "blocks that are freed that way count as in use until their addresses are used again"
    } else {
        "blocks that are allocated or resized that way are missing"
    };
    let names = (!names.is_empty()).then(|| text::some_of(names, 4))?;
    Some(format!(
        "the program also reaches its allocator through {names}, where there is no hook: {effect}"
    ))
}
