//! Which functions are hooked, and where a process has them.
//!
//! Each allocation must pass one hook only. So a function is hooked for its result only if it does
//! the work itself: a C++ runtime's `new` calls `malloc`, and is left alone.

use super::exports::{self, Export};
use super::protocol::{FIRST_FREE, FIRST_OTHER, FUNCTION_COUNT, role};
use crate::module::{AddressSpace, Placed};
use crate::text;
use std::ops::Range;

/// How many modules of the loader's list are looked at.
const MAX_MODULES: usize = 4096;

/// In the order that [`super::protocol`] calls for.
pub const FUNCTIONS: [(&str, u64); FUNCTION_COUNT] = [
    ("malloc", role::SIZE_FIRST),
    ("valloc", role::SIZE_FIRST),
    ("pvalloc", role::SIZE_FIRST),
    ("mallocx", role::SIZE_FIRST),
    ("_Znwm", role::SIZE_FIRST),
    ("_Znam", role::SIZE_FIRST),
    ("_ZnwmRKSt9nothrow_t", role::SIZE_FIRST),
    ("_ZnamRKSt9nothrow_t", role::SIZE_FIRST),
    ("_ZnwmSt11align_val_t", role::SIZE_FIRST),
    ("_ZnamSt11align_val_t", role::SIZE_FIRST),
    ("_ZnwmSt11align_val_tRKSt9nothrow_t", role::SIZE_FIRST),
    ("_ZnamSt11align_val_tRKSt9nothrow_t", role::SIZE_FIRST),
    ("free", role::FREE),
    ("free_sized", role::FREE),
    ("free_aligned_sized", role::FREE),
    ("dallocx", role::FREE),
    ("sdallocx", role::FREE),
    ("tc_free", role::FREE),
    ("_ZdlPv", role::FREE),
    ("_ZdaPv", role::FREE),
    ("_ZdlPvm", role::FREE),
    ("_ZdaPvm", role::FREE),
    ("_ZdlPvRKSt9nothrow_t", role::FREE),
    ("_ZdaPvRKSt9nothrow_t", role::FREE),
    ("_ZdlPvSt11align_val_t", role::FREE),
    ("_ZdaPvSt11align_val_t", role::FREE),
    ("_ZdlPvmSt11align_val_t", role::FREE),
    ("_ZdaPvmSt11align_val_t", role::FREE),
    ("_ZdlPvSt11align_val_tRKSt9nothrow_t", role::FREE),
    ("_ZdaPvSt11align_val_tRKSt9nothrow_t", role::FREE),
    ("realloc", role::REALLOC),
    ("calloc", role::PRODUCT),
    ("reallocarray", role::REALLOCARRAY),
    ("rallocx", role::REALLOC),
    ("memalign", role::SIZE_SECOND),
    ("aligned_alloc", role::SIZE_SECOND),
    ("posix_memalign", role::POSIX_MEMALIGN),
    ("mmap", role::MMAP),
    ("mmap64", role::MMAP),
    ("munmap", role::MUNMAP),
    ("mremap", role::MREMAP),
    ("mprotect", role::MPROTECT),
    ("madvise", role::MADVISE),
];
/// These are hooked only in a library that replaces libc's allocator. Anywhere else they end in
/// `malloc` or `free`.
const EXTENSIONS: [&str; 7] = [
    "mallocx",
    "free_sized",
    "free_aligned_sized",
    "dallocx",
    "sdallocx",
    "tc_free",
    "rallocx",
];
const NOTHROW: &str = "RKSt9nothrow_t";
/// Entry points of allocators that a program can link in beside libc's.
const OWN_ALLOCATORS: [&str; 4] = ["_rjem_malloc", "je_malloc", "mi_malloc", "tc_malloc"];

/// The functions that belong together: a block must be freed by the family that allocated it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    Malloc,
    New,
    NewArray,
}

impl Family {
    pub fn of(function: usize) -> Family {
        match FUNCTIONS.get(function).and_then(|(name, _)| name.get(..4)) {
            Some("_Znw" | "_Zdl") => Family::New,
            Some("_Zna" | "_Zda") => Family::NewArray,
            _ => Family::Malloc,
        }
    }

    /// What it allocates and frees with.
    pub fn names(self) -> [&'static str; 2] {
        [["malloc", "free"], ["new", "delete"], ["new[]", "delete[]"]][self as usize]
    }
}

pub struct Hook {
    pub export: Export,
    pub callee: u64,
    pub role: u64,
    pub is_wanted: bool,
}

/// What the agent needs to know of a process.
pub struct Plan {
    /// By the index in [`FUNCTIONS`].
    pub hooks: Vec<Option<Hook>>,
    pub loader: Placed,
    pub libc: Placed,
    pub allocator: Placed,
    /// Those that were loaded when we came.
    pub modules: Vec<Placed>,
    /// `dl_iterate_phdr` and `__cxa_atexit`.
    pub iterate: Range<u64>,
    pub at_exit: u64,
    /// Every `new` and `delete` is the allocator's or a C++ runtime's.
    pub has_plain_new: bool,
    /// What will not be seen.
    pub notes: Vec<String>,
}

pub fn loader(space: &mut AddressSpace) -> Result<Placed, String> {
    let process = space.process();
    let vector = process
        .read_thread_file(process.live_thread(), "auxv")
        .map_err(|error| crate::sys::reason(&error))?;
    let mut entries = vector
        .as_chunks::<8>()
        .0
        .as_chunks::<2>()
        .0
        .iter()
        .map(|entry| entry.map(u64::from_ne_bytes));
    let base = entries
        .find(|&[key, _]| key == libc::AT_BASE)
        .map_or(0, |[_, value]| value);
    space
        .module_at(base)
        .ok_or("it is statically linked, so its calls to the allocator cannot be hooked".into())
}

/// In the order in which the loader looks for symbols.
fn modules(space: &mut AddressSpace, loader: &Placed) -> Option<Vec<Placed>> {
    let process = std::sync::Arc::clone(space.process());
    let word = |address: u64| {
        process
            .read_array(address)
            .map(u64::from_ne_bytes)
            .filter(|&word| word != 0)
    };
    // A `link_map` has its dynamic section at 16, and the next one at 24.
    let first = word(
        exports::find(loader, "_r_debug")?
            .code
            .start
            .wrapping_add(8),
    );
    let links = std::iter::successors(first, |link| word(link.wrapping_add(24))).take(MAX_MODULES);
    Some(
        links
            .filter_map(|link| space.module_at(word(link.wrapping_add(16))?))
            .collect(),
    )
}

fn file_name(placed: &Placed) -> &str {
    text::file_name(&placed.module.name)
}

pub fn plan(space: &mut AddressSpace, wants_intents: bool) -> Result<Plan, String> {
    const NOT_GLIBC: &str =
        "its C library is not glibc (musl?), and only glibc's loader is supported";
    let loader = loader(space)?;
    let modules = modules(space, &loader).ok_or(NOT_GLIBC)?;
    let find = |name: &str| {
        modules
            .iter()
            .find_map(|placed| exports::find(placed, name))
    };
    let libc = find("gnu_get_libc_version").ok_or(NOT_GLIBC)?.placed;
    let in_libc = |name| exports::find(&libc, name).ok_or(format!("its libc has no {name}"));
    let allocator = find("malloc").ok_or("it has no malloc")?.placed;
    if allocator == modules[0] {
        return Err(
            "its allocator is built into the program, where calls to it cannot be hooked".into(),
        );
    }
    let exports: Vec<Option<Export>> = FUNCTIONS.iter().map(|(name, _)| find(name)).collect();
    let is_runtime = |placed: &Placed| {
        ["libstdc++.", "libc++.", "libc++abi."]
            .iter()
            .any(|name| file_name(placed).starts_with(name))
    };
    let operators = exports
        .iter()
        .zip(FUNCTIONS)
        .filter(|(_, (name, _))| name.starts_with("_Z"));
    let replacer = operators
        .filter_map(|(export, _)| Some(export.as_ref()?.placed.clone()))
        .find(|placed| *placed != allocator && !is_runtime(placed));
    let hook = |(export, (name, role)): (Option<Export>, (&str, u64))| {
        let export = export.filter(|export| !export.is_indirect)?;
        let (real, is_own) = (export.code.start, export.placed == allocator);
        let (callee, role, is_wanted) = match name.get(..3) {
            Some("_Zn" | "_Zd") if !is_own => {
                (real, role::INTENT, wants_intents && replacer.is_none())
            }
            Some("_Zn") if !name.ends_with(NOTHROW) => (
                exports::find(&allocator, &format!("{name}{NOTHROW}"))?
                    .code
                    .start,
                role,
                true,
            ),
            _ => (
                real,
                role,
                !EXTENSIONS.contains(&name) || (is_own && allocator != libc),
            ),
        };
        Some(Hook {
            export,
            callee,
            role,
            is_wanted,
        })
    };
    let hooks: Vec<Option<Hook>> = exports.into_iter().zip(FUNCTIONS).map(hook).collect();
    if [0, FIRST_FREE, FIRST_OTHER].iter().any(|&index| {
        hooks[index]
            .as_ref()
            .is_none_or(|hook| hook.export.placed != allocator)
    }) {
        return Err(format!(
            "{} does not define all of malloc, free and realloc as plain functions",
            file_name(&allocator)
        ));
    }
    let replaced = replacer.as_ref().map(|placed| {
        format!(
            "{} has its own operator new: it is tracked only where it calls malloc, and is not checked for mismatches",
            file_name(placed)
        )
    });
    Ok(Plan {
        notes: replaced
            .into_iter()
            .chain(own_allocator(&modules[0]))
            .collect(),
        iterate: in_libc("dl_iterate_phdr")?.code,
        at_exit: in_libc("__cxa_atexit")?.code.start,
        has_plain_new: replacer.is_none(),
        hooks,
        loader,
        libc,
        allocator,
        modules,
    })
}

fn own_allocator(program: &Placed) -> Option<String> {
    let module = &program.module;
    let name = match module.go() {
        Some(_) => "Go's",
        None => OWN_ALLOCATORS
            .into_iter()
            .find(|name| module.symbols().has(name))?,
    };
    Some(format!(
        "the program has a built-in allocator ({name}), whose blocks are not tracked"
    ))
}
