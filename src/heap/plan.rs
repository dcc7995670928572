//! Where a process has the [hookable functions](super::hookable), and how each is to be hooked.
//!
//! Each allocation must pass one hook only. So a function is hooked for its result only if it does
//! the work itself: a C++ runtime's `new` calls `malloc`, and is left alone.

use super::Options;
use super::built_in::{BuiltIn, Scope};
use super::exports::{self, Export};
use super::hookable::{FUNCTIONS, Family, Hookable, Role, Support, USABLE_SIZE};
use super::stray_plan::StrayPlan;
use super::unhooked::{self, Unhooked};
use crate::elf::Svma;
use crate::module::{AddressSpace, Libc, Placed};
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

const NOT_GLIBC: &str = "its C library is not glibc (musl?), and the hooks rely on glibc's loader and its record of each thread's stack";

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
    /// One for each row of [`FUNCTIONS`]. It is `None` unless the function is reached through slots.
    pub hooks: Vec<Option<Hook>>,
    pub built_in: Option<BuiltIn>,
    /// A static program has no loader, and is its own libc.
    pub loader: Option<Placed>,
    pub libc: Placed,
    /// The library whose `malloc` the program uses, unless that is libc.
    pub allocator_library: Option<Placed>,
    /// The modules that were loaded when we came.
    pub modules: Vec<Placed>,
    pub dl_iterate_phdr: Option<Range<u64>>,
    pub cxa_atexit: u64,
    pub strays: StrayPlan,
    /// Every `new` and `delete` has a hook that tells its family.
    pub has_plain_new: bool,
    pub unhooked: Vec<Unhooked>,
    /// What will not be seen.
    pub notes: Vec<String>,
}

impl Plan {
    /// An error says why the process cannot be hooked as the options ask.
    pub fn new(space: &mut AddressSpace, options: Options) -> Result<Plan, String> {
        let mut plan = match space.loader().map_err(|error| sys::reason(&error))? {
            Some(loader) => Plan::of_dynamic(space, loader, options)?,
            None if options.locks => {
                return Err(
                    "it is statically linked, so its calls of locks pass no GOT entry".into(),
                );
            }
            None => Plan::of_static(space.program().ok_or("its program cannot be found")?)?,
        };
        if !options.heap {
            plan.notes.clear();
            return Ok(plan);
        }

        if let Some(built_in) = &plan.built_in {
            plan.unhooked.extend(built_in.unhooked.iter().cloned());
            plan.has_plain_new = false;
        }
        plan.notes.extend(unhooked::note(&plan.unhooked));
        plan.notes.extend(plan.note_on_unseen_allocator());
        let mut entries = plan.built_in.iter().flat_map(|it| &it.entries);
        if entries.any(|it| FUNCTIONS[it.row].role == Role::WordsFirst) {
            let note =
                "the program asks mimalloc for small blocks in whole words, and they count so";
            plan.notes.push(note.into());
        }
        if options.check && plan.built_in.is_some() {
            let note = "with a built-in allocator, frees are not checked for mismatches";
            plan.notes.push(note.into());
        }
        if options.check && !plan.unhooked.is_empty() {
            let note = "frees are not checked, since a block without a hook would look freed twice";
            plan.notes.push(note.into());
        }
        plan.add_strays(options)?;
        Ok(plan)
    }

    fn add_strays(&mut self, options: Options) -> Result<(), String> {
        let allocator = self.allocator_library.as_ref().unwrap_or(&self.libc);
        let measure = self.hooks[USABLE_SIZE].as_mut();
        let measure = measure.filter(|hook| hook.export.placed == *allocator);

        let obstacle = if self.built_in.is_some() {
            Some("the allocator is built into the program")
        } else if !self.unhooked.is_empty() {
            Some("some of the allocator's functions have no hook")
        } else if measure.is_none() {
            Some("the allocator has no malloc_usable_size")
        } else {
            None
        };
        let allocator = (allocator, self.allocator_library.is_none());
        self.strays = StrayPlan::new(options, obstacle, allocator, &self.modules, &mut self.notes)?;
        if let Some(measure) = measure {
            measure.is_wanted = self.strays.checks.overflow;
        }
        Ok(())
    }

    fn of_dynamic(
        space: &mut AddressSpace,
        loader: Placed,
        options: Options,
    ) -> Result<Plan, String> {
        let modules = modules_in_lookup_order(space, &loader).ok_or(NOT_GLIBC)?;
        let resolve = |symbol: &str| {
            let mut modules = modules.iter();
            modules.find_map(|placed| exports::find(placed, symbol))
        };

        let libc = resolve("gnu_get_libc_version").ok_or(NOT_GLIBC)?.placed;
        let allocator = resolve("malloc").ok_or("it has no malloc")?.placed;
        let program = &modules[0];
        let is_built_in = allocator == *program;
        let scope = if is_built_in {
            Scope::Everything
        } else {
            Scope::Prefixed
        };
        let built_in = options.heap.then(|| BuiltIn::find(program, scope));
        let built_in = built_in.transpose()?.flatten();

        // The calls of a function that the program has pass no slot, or pass its detour after that.
        let mut exports: Vec<_> = FUNCTIONS.iter().map(|row| resolve(row.symbol)).collect();
        if options.locks {
            check_locks_are_glibcs(&exports, &libc)?;
        }
        if built_in.is_some() {
            exports
                .iter_mut()
                .for_each(|it| _ = it.take_if(|it| it.placed == *program));
        }
        let custom_new = module_with_custom_new(&exports, &allocator);
        let policy = Policy {
            allocator: &allocator,
            libc: &libc,
            options,
            wants_intents: options.check && custom_new.is_none() && built_in.is_none(),
        };
        let hooks: Vec<_> = (FUNCTIONS.iter().zip(exports))
            .map(|(function, export)| policy.hook(function, export?))
            .collect();
        if options.heap && (built_in.is_none() || !is_built_in) {
            check_required(&hooks, &allocator)?;
        }

        let rows = FUNCTIONS.iter().zip(&hooks);
        let wanted = rows.filter(|(_, hook)| hook.as_ref().is_some_and(|it| it.is_wanted));
        let hooked: Vec<&str> = wanted.map(|(row, _)| row.symbol).collect();

        let replacement = Some(allocator).filter(|it| *it != libc);
        let in_libc = |name| exports::find(&libc, name).ok_or(format!("its libc has no {name}"));
        Ok(Plan {
            notes: Vec::from_iter(custom_new.as_ref().map(note_on_custom_new)),
            unhooked: unhooked::imported(&modules, replacement.as_ref(), &hooked),
            dl_iterate_phdr: Some(in_libc("dl_iterate_phdr")?.code),
            cxa_atexit: in_libc("__cxa_atexit")?.code.start,
            strays: StrayPlan::default(),
            has_plain_new: custom_new.is_none(),
            allocator_library: replacement.filter(|_| !is_built_in),
            loader: Some(loader),
            hooks,
            built_in,
            libc,
            modules,
        })
    }

    fn of_static(program: Placed) -> Result<Plan, String> {
        let symbols = program.module.symbols();
        let libc = Libc::of(&program.module.path, symbols);
        if libc == Libc::Musl {
            return Err(NOT_GLIBC.into());
        }
        let cxa_atexit = symbols
            .defined("__cxa_atexit")
            .filter(|_| libc == Libc::Glibc);
        let cxa_atexit = cxa_atexit.ok_or(
            "it is statically linked, and has no symbols of glibc by which to find its allocator",
        )?;

        Ok(Plan {
            hooks: FUNCTIONS.iter().map(|_| None).collect(),
            built_in: Some(BuiltIn::find(&program, Scope::Everything)?.ok_or("it has no malloc")?),
            loader: None,
            allocator_library: None,
            modules: vec![program.clone()],
            dl_iterate_phdr: None,
            cxa_atexit: program.address(Svma(cxa_atexit.start)),
            strays: StrayPlan::default(),
            has_plain_new: false,
            unhooked: Vec::new(),
            notes: Vec::new(),
            libc: program,
        })
    }

    fn note_on_unseen_allocator(&self) -> Option<String> {
        let program = &self.modules.first()?.module;
        if program.go().is_some() {
            return Some(
                "the program has a built-in allocator (Go's), whose blocks are not tracked".into(),
            );
        }

        if program.symbols().is_full {
            let mut rows = FUNCTIONS
                .iter()
                .filter(|it| it.is_malloc() && it.prefixed_by().is_some());
            let row = rows.find(|it| {
                self.built_in.is_none() && program.symbols().defined(it.symbol).is_some()
            })?;
            return Some(format!(
                "the program's {} is not tracked, since nothing else shows that it is {}'s",
                row.symbol,
                row.prefixed_by()?
            ));
        }

        let name = program.allocators_by_text().next()?;
        Some(format!(
            "the program has a built-in allocator ({name}), whose blocks are not tracked without the \
             program's symbols: install its debug package, or give --debuginfo-path DIR"
        ))
    }
}

/// What decides how a function is hooked, besides its row and who defines it.
struct Policy<'a> {
    allocator: &'a Placed,
    libc: &'a Placed,
    options: Options,
    /// A C++ runtime's operators are hooked too, so that the family of each block is known.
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
        if function.family == Family::Lock {
            hook.is_wanted = self.options.locks;
            // A library's own `mtx_lock` is built on pthread's.
            return is_glibc(&hook.export.placed, self.libc).then_some(hook);
        } else if function.role == Role::Measure {
            hook.is_wanted = false;
        } else if function.is_operator() && !is_in_allocator {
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

        // The hooks of locks copy stacks too, and so have to know of guard pages.
        hook.is_wanted &= self.options.heap || function.family == Family::Mmap;
        Some(hook)
    }
}

fn is_glibc(placed: &Placed, libc: &Placed) -> bool {
    placed == libc || file_name(placed).starts_with("libpthread")
}

/// The hooks read and write the fields of glibc's locks.
fn check_locks_are_glibcs(exports: &[Option<Export>], libc: &Placed) -> Result<(), String> {
    for (function, export) in FUNCTIONS.iter().zip(exports) {
        if let Some(Export { placed, .. }) = export
            && function.symbol.starts_with("pthread_")
            && !is_glibc(placed, libc)
        {
            return Err(format!(
                "{} replaces its {}",
                file_name(placed),
                function.symbol
            ));
        }
    }
    Ok(())
}

/// The loader's own list, in which the program comes first. `None` if the loader is not glibc's.
fn modules_in_lookup_order(space: &mut AddressSpace, loader: &Placed) -> Option<Vec<Placed>> {
    let process = Arc::clone(space.process());
    let pointer_at = |base: u64, offset: u64| {
        process
            .read_word(base.wrapping_add(offset))
            .filter(|&pointer| pointer != 0)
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

fn note_on_custom_new(placed: &Placed) -> String {
    format!(
        "{} has its own operator new: it is tracked only where it calls malloc, and is not checked \
         for mismatches",
        file_name(placed)
    )
}

fn file_name(placed: &Placed) -> &str {
    text::file_name(&placed.module.name)
}
