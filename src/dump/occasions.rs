//! Dumps of more than the given processes as they are now: with their descendants, and at a crash.

use super::{Dump, Dumper, Options};
use crate::module::Catalog;
use crate::stop::crash::{self, Outcome};
use crate::sys::{self, Tid};
use crate::target::{ChildFinder, Process};
use crate::{Error, Refusal, Result};
use std::sync::Arc;

/// A descendant that exits before it is read is left out, and is no error.
pub fn with_children(dumper: &mut Dumper, roots: &[Arc<Process>]) -> Dump {
    sys::own::raise_file_limit();
    let root_pids: Vec<Tid> = roots.iter().map(|root| root.pid()).collect();

    let mut processes = roots.to_vec();
    let mut errors = Vec::new();
    for pid in ChildFinder::all_below(&root_pids) {
        match Process::open(pid) {
            Ok(child) => processes.push(Arc::new(child)),
            Err(Error::NoSuchPid(_)) => {}
            Err(error) => errors.push(error),
        }
    }

    let mut dump = dumper.dump(&processes);
    dump.errors.append(&mut errors);
    dump.errors.retain(|error| match error {
        Error::Exited(pid)
        | Error::Refused {
            pid,
            refusal: Refusal::Zombie { .. },
        } => root_pids.contains(pid),
        _ => true,
    });
    dump
}

/// Waits for a fatal signal, and dumps the process as it is then. It is an error if the process ends
/// in another way. `on_watch` is called once no such signal can be missed.
pub fn at_crash(
    process: &Arc<Process>,
    options: Options,
    catalog: Arc<Catalog>,
    on_watch: impl FnOnce() + Send + 'static,
) -> Result<Dump> {
    process.check_access()?;
    if !crate::stop::leaving::REPAIRS_EVERY_CALL {
        return Err(Error::Other(format!(
            "cannot wait for a crash on {}: a traced thread is woken even by signals that it ignores, and \
             its call could not always be repaired; read the core instead",
            crate::arch::NAME
        )));
    }

    let read = |crashed| Dumper::new(options, catalog).dump(&[Arc::new(crashed)]);

    let pid = process.pid();
    match crash::watch(Arc::clone(process), on_watch, read)? {
        Outcome::Crashed(dump) => Ok(dump),
        Outcome::Ended(ending) => Err(Error::Other(format!("no crash: process {pid} {ending}"))),
        Outcome::Interrupted => Err(Error::Other(format!("no crash: process {pid} goes on"))),
    }
}
