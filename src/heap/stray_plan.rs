//! Which of the checks for stray writes are safe with a process's allocator, also after the detach.

use super::hookable::traits::{DEFERS, FILLS, HAS_TAILS, IS_CHECKED, WIDENS, ZEROES};
use super::hookable::{Family, Hookable};
use super::{Options, exports};
use crate::model::misuse::StrayChecks;
use crate::module::{Placed, symtab};
use crate::text;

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
/// With these, a program can allocate from an arena of its own, and destroy that with all its blocks.
const OWN_ARENAS: [&str; 2] = ["mallocx", "je_mallocx"];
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
    /// `obstacle` is why no check is possible, and `library` is the allocator unless that is glibc's.
    pub fn new(
        options: Options,
        obstacle: Option<&str>,
        library: Option<&Placed>,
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

        let mut checks = StrayChecks::default();
        if options.check {
            let mut is_possible = |what: &str, test: &dyn Fn(&str) -> bool| {
                let name = library.and_then(|library| first_import(modules, library, test));
                let note =
                    |name| format!("{what} are not looked for, since the program uses {name}");
                notes.extend(name.as_ref().map(note));
                name.is_none()
            };
            let is_query = |name: &str| SIZE_QUERIES.iter().any(|part| name.contains(part));
            checks.overflow = is_possible("overflows", &is_query);
            checks.after_free = is_possible("writes after free", &|it| OWN_ARENAS.contains(&it));
        }

        Ok(StrayPlan {
            checks,
            is_on: true,
            widens: checks.overflow && library.is_none(),
            covers_operators: library.is_some_and(is_known),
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

        let mut traits = IS_CHECKED | function.traits & (FILLS | ZEROES | DEFERS);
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

/// The first name that passes the test, of those that other modules take from the library.
fn first_import(
    modules: &[Placed],
    library: &Placed,
    test: &dyn Fn(&str) -> bool,
) -> Option<String> {
    let others = modules.iter().filter(|it| *it != library);
    let names = others.flat_map(|it| symtab::imported(&it.module.elf));
    let mut names = names.filter_map(|name| str::from_utf8(name).ok());
    let found = names.find(|name| test(name) && exports::find(library, name).is_some());
    found.map(str::to_owned)
}
