//! Setting the probes that the command line asks for, before the run begins.

use crate::arguments::Arguments;
use crate::tell;
use rstack_tools::inject::birth::Newborn;
use rstack_tools::module::Catalog;
use rstack_tools::target::Process;
use rstack_tools::trace::{Probes, Reports, Request};
use rstack_tools::{Error, Result};
use std::sync::Arc;
use std::sync::mpsc::Receiver;

/// The probes, and their reports.
pub type Set = (Probes, Receiver<Reports>);

pub fn set(arguments: &Arguments, process: &Arc<Process>, catalog: &Arc<Catalog>) -> Result<Set> {
    set_after(arguments, process, catalog, || Ok(()))
}

/// The loader's system calls are counted. Names are looked up once it has loaded the libraries.
pub fn set_in_newborn(
    arguments: &Arguments,
    newborn: &mut Newborn,
    catalog: &Arc<Catalog>,
) -> Result<Set> {
    let process = Arc::clone(&newborn.process);
    let failure = |why| Error::Other(format!("cannot set probes in the command: {why}"));
    set_after(arguments, &process, catalog, || {
        newborn.load_libraries().map_err(failure)
    })
}

/// `before_names` runs before each probe that has a name to look up.
fn set_after(
    arguments: &Arguments,
    process: &Arc<Process>,
    catalog: &Arc<Catalog>,
    mut before_names: impl FnMut() -> Result<()>,
) -> Result<Set> {
    let requests = arguments.probes.requests();
    if arguments.children && !requests.is_empty() {
        tell(format_args!(
            "probes are set in process {} only, and not in its children",
            process.pid()
        ));
    }

    let (mut probes, reports) = Probes::new(process, catalog, arguments.probes.share());
    for request in requests {
        if request != Request::Syscalls {
            before_names()?;
        }
        probes.add(request)?.wait()?;
    }
    Ok((probes, reports))
}
