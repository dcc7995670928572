//! Starting a command with the hooks in place before any of its code, or its libraries'
//! constructors, has run.

use super::{Hooks, Options, functions, refusal};
use crate::inject::stopping::next_stop;
use crate::module::{AddressSpace, Catalog};
use crate::sys::{self, Tid, ptrace};
use crate::target::Process;
use crate::{Error, Result};
use std::io;
use std::process::{Child, Command};
use std::sync::Arc;
use std::time::Duration;

/// How long one system call of the dynamic loader may take.
const PATIENCE: Duration = Duration::from_secs(60);

/// A command whose heap cannot be tracked is ended before it has done anything.
pub fn start(
    mut command: Command,
    catalog: &Arc<Catalog>,
    options: Options,
) -> Result<(Child, Arc<Process>, Hooks)> {
    ptrace::trace_from_birth(&mut command);
    let mut child = command.spawn().map_err(Error::io(format!(
        "cannot run {}",
        command.get_program().display()
    )))?;
    let pid = child.id() as Tid;
    let hooked = Process::open(pid).map(Arc::new).and_then(|process| {
        run_loader(&process, catalog).map_err(|why| refusal(pid, why.into()))?;
        let hooks = Hooks::install_with(&process, catalog, options, Some(pid));
        Ok((hooks.map_err(|why| refusal(pid, why))?, process))
    });
    match hooked {
        Ok((hooks, process)) => Ok((child, process, hooks)),
        Err(error) => {
            let _ = child.kill();
            Err(error)
        }
    }
}

/// Follows the loader from one system call to the next, until it has relocated everything. Its last
/// step is to protect its own data. A breakpoint would be quicker, and fatal if we died.
fn run_loader(process: &Arc<Process>, catalog: &Arc<Catalog>) -> Result<(), String> {
    let pid = process.pid();
    let failed = |error: io::Error| match sys::is_gone(&error) {
        true => "it ended while its libraries were being loaded".to_owned(),
        false => sys::reason(&error),
    };
    next_stop(pid, PATIENCE).map_err(failed)?;
    process.check_access().map_err(|error| error.to_string())?;
    let loader = functions::loader(&mut AddressSpace::new(
        Arc::clone(process),
        Arc::clone(catalog),
    ))?;
    let is_in_loader = |address: u64| {
        let mut segments = loader
            .module
            .elf
            .segments
            .iter()
            .filter(|segment| segment.is_load());
        segments.any(|segment| {
            (segment.address & !0xfff..segment.addresses().end).contains(&loader.svma(address).0)
        })
    };
    let (mut signal, mut is_leaving) = (0, true);
    loop {
        ptrace::run_to_syscall(pid, std::mem::take(&mut signal)).map_err(failed)?;
        match next_stop(pid, PATIENCE).map_err(failed)? {
            ptrace::SYSCALL_STOP => is_leaving = !is_leaving,
            other => signal = other,
        }
        let registers = ptrace::registers(pid).map_err(failed)?;
        let protects_itself =
            registers.orig_rax == libc::SYS_mprotect as u64 && is_in_loader(registers.rdi);
        if signal == 0 && is_leaving && (protects_itself || !is_in_loader(registers.rip)) {
            return Ok(());
        }
    }
}
