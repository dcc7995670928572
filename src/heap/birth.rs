//! Putting the hooks into a command before any of its code, or its libraries' constructors, has run.

use super::{Hooks, Options, plan, refusal};
use crate::Result;
use crate::inject::birth::Newborn;
use crate::module::{AddressSpace, Catalog};
use std::process::Child;
use std::sync::Arc;

/// Hooks a command and lets it go. A command whose heap cannot be tracked is killed. If our own
/// checks refuse it, it has done nothing by then. If the agent fails inside it, it is no longer
/// traced, and runs until the kill arrives.
pub fn hook_newborn(
    mut newborn: Newborn,
    catalog: &Arc<Catalog>,
    options: Options,
) -> Result<(Child, Hooks)> {
    let pid = newborn.process.pid();
    set_up(&mut newborn, catalog, options).map_err(|why| refusal(pid, options, why.into()))?;
    let hooks = Hooks::install_with(&newborn.process, catalog, options, Some(pid))
        .map_err(|why| refusal(pid, options, why))?;
    Ok((newborn.into_child(), hooks))
}

/// A static glibc protects the program's data as the loader does its own, once threads and exit
/// handlers are set up.
fn set_up(newborn: &mut Newborn, catalog: &Arc<Catalog>, options: Options) -> Result<(), String> {
    let mut space = AddressSpace::new(Arc::clone(&newborn.process), Arc::clone(catalog));
    if !matches!(space.loader(), Ok(None)) {
        return newborn.load_libraries();
    }

    let program = plan::Plan::new(&mut space, options)?.libc;
    let segment = program.module.elf.segment(object::elf::PT_GNU_RELRO);
    segment.ok_or("it is statically linked without RELRO, so attach once it runs")?;
    newborn.run_until_protected(&program)
}
