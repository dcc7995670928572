//! Where a process has the [hookable functions](super::hookable), and how each is to be hooked.
//!
//! Each allocation must pass one hook only. So a function is hooked for its result only if it does
//! the work itself: a C++ runtime's `new` calls `malloc`, and is left alone.

use super::exports::{self, Export};
use super::hookable::{FUNCTIONS, Hookable, Role, Support};
use super::read_word;
use crate::module::{AddressSpace, Placed};
use crate::{sys, text};
use std::ops::Range;
use std::sync::Arc;

/// How many modules of the loader's list are looked at.
const MAX_MODULES: usize = 4096;
/// The offset of the list's first entry in glibc's `struct r_debug`.
const R_MAP: u64 = 8;
/// The offsets of the dynamic section and of the next entry in its `struct link_map`.
const L_LD: u64 = 16;
const L_NEXT: u64 = 24;

/// How the file names of C++ runtimes start.
const CXX_RUNTIMES: [&str; 3] = ["libstdc++.", "libc++.", "libc++abi."];
/// Entry points of allocators that a program can link in beside libc's.
const BUILT_IN_ALLOCATORS: [&str; 4] = ["_rjem_malloc", "je_malloc", "mi_malloc", "tc_malloc"];

const NOT_GLIBC: &str = "its C library is not glibc (musl?), and only glibc's loader is supported";

/// How one function is hooked in one process.
pub struct Hook {
    pub export: Export,
    /// The address that the hook calls when it needs the result.
    pub callee: u64,
    pub role: Role,
    /// The agent is told of an unwanted hook too, so that it undoes one from an earlier attach.
    pub is_wanted: bool,
}

/// What the agent needs to know of a process.
pub struct Plan {
    /// One for each row of [`FUNCTIONS`]. It is `None` if the function cannot be hooked here.
    pub hooks: Vec<Option<Hook>>,
    pub loader: Placed,
    pub libc: Placed,
    /// The module whose `malloc` the program uses.
    pub allocator: Placed,
    /// The modules that were loaded when we came.
    pub modules: Vec<Placed>,
    pub dl_iterate_phdr: Range<u64>,
    pub cxa_atexit: u64,
    /// Every `new` and `delete` is the allocator's or a C++ runtime's.
    pub has_plain_new: bool,
    /// What will not be seen.
    pub notes: Vec<String>,
}

impl Plan {
    /// With `wants_intents`, a C++ runtime's operators are hooked too, so that the family of each
    /// block is known. An error says why the process cannot be tracked.
    pub fn new(space: &mut AddressSpace, wants_intents: bool) -> Result<Plan, String> {
        let loader = find_loader(space)?;
        let modules = modules_in_lookup_order(space, &loader).ok_or(NOT_GLIBC)?;
        let resolve = |symbol: &str| {
            let mut modules = modules.iter();
            modules.find_map(|placed| exports::find(placed, symbol))
        };

        let libc = resolve("gnu_get_libc_version").ok_or(NOT_GLIBC)?.placed;
        let allocator = resolve("malloc").ok_or("it has no malloc")?.placed;
        let program = &modules[0];
        if allocator == *program {
            return Err(
                "its allocator is built into the program, where calls to it cannot be hooked"
                    .into(),
            );
        }

        let exports: Vec<_> = FUNCTIONS.iter().map(|row| resolve(row.symbol)).collect();
        let custom_new = module_with_custom_new(&exports, &allocator);
        let policy = Policy {
            allocator: &allocator,
            libc: &libc,
            wants_intents: wants_intents && custom_new.is_none(),
        };
        let hooks: Vec<_> = (FUNCTIONS.iter().zip(exports))
            .map(|(function, export)| policy.hook(function, export?))
            .collect();
        check_required(&hooks, &allocator)?;

        let in_libc = |name| exports::find(&libc, name).ok_or(format!("its libc has no {name}"));
        Ok(Plan {
            notes: notes(custom_new.as_ref(), program),
            dl_iterate_phdr: in_libc("dl_iterate_phdr")?.code,
            cxa_atexit: in_libc("__cxa_atexit")?.code.start,
            has_plain_new: custom_new.is_none(),
            hooks,
            loader,
            libc,
            allocator,
            modules,
        })
    }
}

/// What decides how a function is hooked, besides its row and who defines it.
struct Policy<'a> {
    allocator: &'a Placed,
    libc: &'a Placed,
    wants_intents: bool,
}

impl Policy<'_> {
    fn hook(&self, function: &Hookable, export: Export) -> Option<Hook> {
        if export.is_indirect {
            log::debug!("{} is not hooked: it is an IFUNC", function.symbol);
            return None;
        }

        let is_in_allocator = export.placed == *self.allocator;
        let mut hook = Hook {
            callee: export.code.start,
            role: function.role,
            is_wanted: true,
            export,
        };
        if function.is_operator() && !is_in_allocator {
            hook.role = Role::Intent;
            hook.is_wanted = self.wants_intents;
        } else if let Some(symbol) = function.nothrow_form {
            let Some(nothrow_form) = exports::find(self.allocator, symbol) else {
                log::debug!("{} is not hooked: there is no {symbol}", function.symbol);
                return None;
            };
            hook.callee = nothrow_form.code.start;
        } else if function.support == Support::Extension {
            hook.is_wanted = is_in_allocator && self.allocator != self.libc;
        }
        Some(hook)
    }
}

/// The dynamic loader, which the kernel names in the auxiliary vector.
pub fn find_loader(space: &mut AddressSpace) -> Result<Placed, String> {
    let process = space.process();
    let vector = process
        .read_thread_file(process.live_thread(), "auxv")
        .map_err(|error| sys::reason(&error))?;

    let (words, _) = vector.as_chunks::<8>();
    let (pairs, _) = words.as_chunks::<2>();
    let mut entries = pairs.iter().map(|pair| pair.map(u64::from_ne_bytes));
    let base = entries
        .find(|&[key, _]| key == libc::AT_BASE)
        .map_or(0, |[_, value]| value);

    space
        .module_at(base)
        .ok_or("it is statically linked, so its calls to the allocator cannot be hooked".into())
}

/// The loader's own list, in which the program comes first. `None` if the loader is not glibc's.
fn modules_in_lookup_order(space: &mut AddressSpace, loader: &Placed) -> Option<Vec<Placed>> {
    let process = Arc::clone(space.process());
    let pointer_at = |base: u64, offset: u64| {
        read_word(&process, base.wrapping_add(offset)).filter(|&pointer| pointer != 0)
    };

    let r_debug = exports::find(loader, "_r_debug")?.code.start;
    let first = pointer_at(r_debug, R_MAP);
    let links = std::iter::successors(first, |&link| pointer_at(link, L_NEXT));
    let modules = links
        .take(MAX_MODULES)
        .filter_map(|link| space.module_at(pointer_at(link, L_LD)?));
    Some(modules.collect())
}

/// A module that defines a `new` or `delete`, and is neither the allocator nor a C++ runtime.
fn module_with_custom_new(exports: &[Option<Export>], allocator: &Placed) -> Option<Placed> {
    let is_runtime = |placed: &Placed| {
        let name = file_name(placed);
        CXX_RUNTIMES.iter().any(|prefix| name.starts_with(prefix))
    };

    for (function, export) in FUNCTIONS.iter().zip(exports) {
        if let Some(Export { placed, .. }) = export
            && function.is_operator()
            && placed != allocator
            && !is_runtime(placed)
        {
            return Some(placed.clone());
        }
    }
    None
}

fn check_required(hooks: &[Option<Hook>], allocator: &Placed) -> Result<(), String> {
    for (function, hook) in FUNCTIONS.iter().zip(hooks) {
        let definer = hook.as_ref().map(|hook| &hook.export.placed);
        if function.support == Support::Required && definer != Some(allocator) {
            return Err(format!(
                "{} does not define all of malloc, free and realloc as plain functions",
                file_name(allocator)
            ));
        }
    }
    Ok(())
}

fn notes(custom_new: Option<&Placed>, program: &Placed) -> Vec<String> {
    let mut notes = Vec::new();
    if let Some(placed) = custom_new {
        notes.push(format!(
            "{} has its own operator new: it is tracked only where it calls malloc, and is not \
             checked for mismatches",
            file_name(placed)
        ));
    }
    if let Some(name) = built_in_allocator(program) {
        notes.push(format!(
            "the program has a built-in allocator ({name}), whose blocks are not tracked"
        ));
    }
    notes
}

fn built_in_allocator(program: &Placed) -> Option<&'static str> {
    let module = &program.module;
    if module.go().is_some() {
        return Some("Go's");
    }
    BUILT_IN_ALLOCATORS
        .into_iter()
        .find(|name| module.symbols().has(name))
}

fn file_name(placed: &Placed) -> &str {
    text::file_name(&placed.module.name)
}
