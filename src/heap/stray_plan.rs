//! Which of the checks for stray writes are safe with a process's allocator, also after the detach.

use super::hookable::traits::{ALIGNS, DEFERS, FILLS, HAS_TAILS, IS_CHECKED, WIDENS, ZEROES};
use super::hookable::{Family, Hookable};
use super::{Options, exports};
use crate::model::misuse::StrayChecks;
use crate::module::{Placed, symtab};
use crate::text;
use memchr::memmem;

/// With a name that has one of these, a program learns the whole size of a block and passes no hook.
const SIZE_QUERIES: [&str; 9] = [
    "nallocx",
    "sallocx",
    "smallocx",
    "malloc_size",
    "malloc_good_size",
    "mi_good_size",
    "mi_usable_size",
    "mi_malloc_usable_size",
    "GetAllocatedSize",
];
/// A program that passes one of these to jemalloc's `mallctl` gets an arena of its own, which it can
/// reset or destroy with all its blocks.
const ARENA_REQUESTS: [&str; 2] = ["arenas.create", "arenas.extend"];
/// jemalloc, mimalloc and tcmalloc each export one of these. Their `new` and `delete` are the same as
/// their `malloc` and `free`.
const KNOWN_ALLOCATORS: [&str; 3] = ["mallocx", "mi_free", "tc_free"];

#[derive(Clone, Copy, Default)]
pub struct StrayPlan {
    pub checks: StrayChecks,
    /// The hooks run the code for stray writes, if only to fill blocks.
    is_on: bool,
    /// Only glibc's blocks may be larger than asked for. Other allocators trust the size that a sized
    /// `delete` passes them after the detach.
    widens: bool,
    covers_operators: bool,
}

impl StrayPlan {
    /// `obstacle` is why no check is possible.
    pub fn new(
        options: Options,
        obstacle: Option<&str>,
        (allocator, is_glibc): (&Placed, bool),
        modules: &[Placed],
        notes: &mut Vec<String>,
    ) -> Result<StrayPlan, String> {
        match (obstacle, options.perturb) {
            (Some(why), Some(_)) => return Err(format!("--perturb is not possible, since {why}")),
            (Some(why), None) if options.check => {
                notes.push(format!(
                    "overflows and writes after free are not looked for, since {why}"
                ));
                return Ok(StrayPlan::default());
            }
            (_, None) if !options.check => return Ok(StrayPlan::default()),
            _ => {}
        }
        notes.extend(options.perturb.map(perturb_warning));

        let mut checks = StrayChecks {
            after_free: options.check,
            overflow: options.check,
        };
        let others = modules.iter().filter(|it| *it != allocator);
        others.for_each(|module| notes.extend(restrict(&mut checks, module, allocator)));

        Ok(StrayPlan {
            checks,
            is_on: true,
            widens: checks.overflow && is_glibc,
            covers_operators: is_known(allocator),
        })
    }

    /// The traits that a function has in this run.
    pub fn traits_of(&self, function: &Hookable) -> u64 {
        match function.family {
            Family::Lock | Family::Mmap => return function.traits,
            _ if !self.is_on => return 0,
            _ if function.is_operator() && !self.covers_operators => return IS_CHECKED,
            _ => {}
        }

        let mut traits = IS_CHECKED | function.traits & (FILLS | ZEROES | ALIGNS | DEFERS);
        if self.checks.overflow && traits & (FILLS | ZEROES) != 0 {
            traits |= HAS_TAILS;
        }
        if self.widens {
            traits |= function.traits & WIDENS;
        }
        traits
    }
}

fn perturb_warning(byte: u8) -> String {
    format!(
        "--perturb fills new blocks with {:#04x} and freed ones with {byte:#04x}, which changes what a \
         program does that reads them",
        !byte
    )
}

/// A debugging build checks that `delete` and `free` are not mixed.
fn is_known(library: &Placed) -> bool {
    let has_sign = |name: &&str| exports::find(library, name).is_some();
    KNOWN_ALLOCATORS.iter().any(has_sign)
        && !text::file_name(&library.module.name).contains("debug")
}

/// Turns off the checks that a module would make wrong or harmful, and says so.
pub fn restrict(checks: &mut StrayChecks, placed: &Placed, allocator: &Placed) -> Vec<String> {
    let elf = &placed.module.elf;
    let file = text::file_name(&placed.module.name);
    let import = |test: fn(&str) -> bool| {
        let mut names = symtab::imported(elf).filter_map(|name| str::from_utf8(name).ok());
        names.find(|name| test(name) && exports::find(allocator, name).is_some())
    };

    let mut notes = Vec::new();
    let query = import(|name| SIZE_QUERIES.iter().any(|part| name.contains(part)));
    let how = query.map(|name| format!("uses {name}")).or_else(|| {
        let may_copy = exports::takes_address(elf, "malloc_usable_size");
        may_copy.then(|| "may call malloc_usable_size through a copy of its address".into())
    });
    if let Some(how) = how.filter(|_| checks.overflow) {
        checks.overflow = false;
        notes.push(format!("overflows are not looked for, since {file} {how}"));
    }

    // A module that is known from memory alone has no sections.
    let constants = elf.section(".rodata").map(|it| &it.bytes);
    let mentions =
        |it: &&str| constants.is_none_or(|all| memmem::find(all, it.as_bytes()).is_some());
    let controls = import(|name| name.contains("mallctl")).is_some();
    if checks.after_free && controls && ARENA_REQUESTS.iter().any(mentions) {
        checks.after_free = false;
        notes.push(format!(
            "writes after free are not looked for, since {file} may make arenas of its own"
        ));
    }
    notes
}
