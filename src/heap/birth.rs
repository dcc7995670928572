//! Starting a command with the hooks in place before any of its code, or its libraries'
//! constructors, has run.

use super::{Hooks, Options, plan, refusal};
use crate::arch::Registers;
use crate::arch::syscall::Syscall;
use crate::inject::stopping::next_stop;
use crate::module::{AddressSpace, Catalog, Placed};
use crate::sys::{self, Tid, ptrace};
use crate::target::Process;
use crate::{Error, Result};
use std::io;
use std::process::{Child, Command};
use std::sync::Arc;
use std::time::Duration;

/// How long one system call of the dynamic loader may take.
const PATIENCE: Duration = Duration::from_secs(60);

/// Starts a command and hooks it. A command whose heap cannot be tracked is killed. If our own
/// checks refuse it, it has done nothing by then. If the agent fails inside it, it is no longer
/// traced, and runs until the kill arrives.
pub fn start(
    mut command: Command,
    catalog: &Arc<Catalog>,
    options: Options,
) -> Result<(Child, Arc<Process>, Hooks)> {
    ptrace::trace_from_birth(&mut command);
    let failure = format!("cannot run {}", command.get_program().display());
    let mut child = command.spawn().map_err(Error::io(failure))?;

    match hook_newborn(child.id() as Tid, catalog, options) {
        Ok((process, hooks)) => Ok((child, process, hooks)),
        Err(error) => {
            if let Err(why) = child.kill() {
                log::debug!("cannot kill process {}: {why}", child.id());
            }
            Err(error)
        }
    }
}

fn hook_newborn(
    pid: Tid,
    catalog: &Arc<Catalog>,
    options: Options,
) -> Result<(Arc<Process>, Hooks)> {
    let process = Arc::new(Process::open(pid)?);
    run_loader(&process, catalog).map_err(|why| refusal(pid, why.into()))?;

    let hooks = Hooks::install_with(&process, catalog, options, Some(pid))
        .map_err(|why| refusal(pid, why))?;
    Ok((process, hooks))
}

/// Follows the loader from one system call to the next, until it has relocated everything. The sign
/// of that is the `mprotect` with which the loader makes its own data read-only, or failing that,
/// the first system call from outside the loader. A breakpoint would be quicker, but would kill the
/// process if we died before removing it.
fn run_loader(process: &Arc<Process>, catalog: &Arc<Catalog>) -> Result<(), String> {
    let pid = process.pid();
    next_stop(pid, PATIENCE).map_err(explain)?;
    process.check_access().map_err(|error| error.to_string())?;

    let mut space = AddressSpace::new(Arc::clone(process), Arc::clone(catalog));
    let loader = match plan::find_loader(&mut space)? {
        Some(loader) => loader,
        None => self_protecting_program(&mut space)?,
    };

    // Stops at system calls alternate between entry and exit. The first stop was the exit of
    // `exec`.
    let mut is_at_exit = true;
    let mut signal = 0;
    loop {
        ptrace::run_to_syscall(pid, std::mem::take(&mut signal)).map_err(explain)?;
        match next_stop(pid, PATIENCE).map_err(explain)? {
            ptrace::SYSCALL_STOP => is_at_exit = !is_at_exit,
            other => signal = other,
        }

        let registers = ptrace::registers(pid).map_err(explain)?;
        let (call, address) = Syscall::number_and_first_argument(&registers);
        let protects_itself = call == libc::SYS_mprotect && is_mapped(&loader, address);
        let has_left_loader = !is_mapped(&loader, Registers::of_stopped(&registers).pc());
        if signal == 0 && is_at_exit && (protects_itself || has_left_loader) {
            return Ok(());
        }
    }
}

/// A static glibc protects the program's data as the loader does its own, once threads and exit
/// handlers are set up.
fn self_protecting_program(space: &mut AddressSpace) -> Result<Placed, String> {
    let program = plan::Plan::new(space, false)?.libc;
    let segment = program.module.elf.segment(object::elf::PT_GNU_RELRO);
    segment.ok_or("it is statically linked without RELRO, so attach once it runs")?;
    Ok(program)
}

/// Whether an address is in a module. A segment is mapped from the start of its first page.
fn is_mapped(placed: &Placed, address: u64) -> bool {
    let stated = placed.svma(address).0;
    let segments = placed.module.elf.segments.iter();
    segments.filter(|segment| segment.is_load()).any(|segment| {
        let first_page = segment.address & !(sys::page_size() - 1);
        (first_page..segment.addresses().end).contains(&stated)
    })
}

fn explain(error: io::Error) -> String {
    if sys::is_gone(&error) {
        "it ended while its libraries were being loaded".to_owned()
    } else {
        sys::reason(&error)
    }
}
