//! Starting a command, and holding it before any of its code, or its libraries' constructors, has run.

use super::stopping::next_stop;
use crate::arch::Registers;
use crate::arch::syscall::Syscall;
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

/// A command that is held. It is killed if this is dropped, and has done nothing by then.
pub struct Newborn {
    child: Option<Child>,
    pub process: Arc<Process>,
    /// The dynamic loader, for as long as it has not done its work.
    loader: Option<Placed>,
}

impl Newborn {
    /// Returns with the command held at the end of its `exec`.
    pub fn spawn(mut command: Command, catalog: &Arc<Catalog>) -> Result<Newborn> {
        ptrace::trace_from_birth(&mut command);
        let failure = format!("cannot run {}", command.get_program().display());
        let mut child = command.spawn().map_err(Error::io(&failure))?;
        let pid = child.id() as Tid;
        let process = Process::open(pid).inspect_err(|_| kill(&mut child))?;

        let mut newborn = Newborn {
            child: Some(child),
            process: Arc::new(process),
            loader: None,
        };
        next_stop(pid, PATIENCE).map_err(Error::io(&failure))?;
        newborn.process.check_access()?;
        let mut space = AddressSpace::new(Arc::clone(&newborn.process), Arc::clone(catalog));
        newborn.loader = space.loader().map_err(Error::io(&failure))?;
        Ok(newborn)
    }

    /// Lets the loader, if there is one, load and relocate the libraries.
    pub fn load_libraries(&mut self) -> Result<(), String> {
        match self.loader.take() {
            Some(loader) => self.run_until_protected(&loader),
            None => Ok(()),
        }
    }

    /// Follows a module from one system call to the next, until the `mprotect` with which it makes its own
    /// data read-only, or failing that, the first system call from outside it. A breakpoint would be
    /// quicker, but would kill the process if we died before removing it.
    pub fn run_until_protected(&self, module: &Placed) -> Result<(), String> {
        let pid = self.process.pid();

        // Stops at system calls alternate between entry and exit. The first stop was the exit of
        // `exec`.
        let mut is_at_exit = true;
        let mut signal = 0;
        let mut address = 0;
        loop {
            ptrace::run_to_syscall(pid, std::mem::take(&mut signal)).map_err(explain)?;
            match next_stop(pid, PATIENCE).map_err(explain)? {
                ptrace::SYSCALL_STOP => is_at_exit = !is_at_exit,
                other => signal = other,
            }

            let registers = ptrace::registers(pid).map_err(explain)?;
            let (call, first_argument) = Syscall::number_and_first_argument(&registers);
            // At the exit, the result may have taken the argument's place.
            if !is_at_exit {
                address = first_argument;
            }
            let protects_itself = call == libc::SYS_mprotect && is_mapped(module, address);
            let has_left = !is_mapped(module, Registers::of_stopped(&registers).pc());
            if signal == 0 && is_at_exit && (protects_itself || has_left) {
                return Ok(());
            }
        }
    }

    pub fn release(self) -> Result<Child> {
        let failure = Error::io("cannot let the command go");
        ptrace::detach(self.process.pid(), 0).map_err(failure)?;
        Ok(self.into_child())
    }

    /// For a command that something else has let go.
    pub fn into_child(mut self) -> Child {
        self.child.take().expect("it is there until now")
    }
}

impl Drop for Newborn {
    fn drop(&mut self) {
        self.child.iter_mut().for_each(kill);
    }
}

fn kill(child: &mut Child) {
    if let Err(why) = child.kill() {
        log::debug!("cannot kill process {}: {why}", child.id());
    }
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
