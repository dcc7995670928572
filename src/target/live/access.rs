//! Whether a running process can be inspected. None of these checks touches the process.

use super::Live;
use crate::sys::{self, Tid};
use crate::target::permission;
use crate::target::shortage::DescriptorShortage;
use crate::target::source::Source;
use crate::{Error, Refusal, Result, elf};
use std::fs::{self, File};
use std::os::unix::fs::FileExt;

/// Checks that the process's stacks can be read.
pub fn check(process: &Live) -> Result<()> {
    let shortage = DescriptorShortage::watch();
    let error = match find_refusal(process) {
        Ok(None) => return Ok(()),
        Ok(Some(refusal)) => Error::Refused {
            pid: process.pid(),
            refusal,
        },
        Err(error) => error,
    };

    // Any conclusion is wrong if a file could not be opened for lack of descriptors.
    shortage.check()?;
    Err(error)
}

fn find_refusal(process: &Live) -> Result<Option<Refusal>> {
    let pid = process.pid();
    let exited = || Error::Exited(pid);

    let our_pid = std::process::id();
    if fs::read_link("/proc/self").ok() != Some(our_pid.to_string().into()) {
        return Ok(Some(Refusal::ForeignProc));
    }
    if pid == our_pid as Tid {
        return Ok(Some(Refusal::Ourselves));
    }
    if process.stat(pid).ok_or_else(exited)?.is_kernel_thread() {
        return Ok(Some(Refusal::KernelThread));
    }

    if !process.await_live_thread() {
        let status = process.status(pid).ok_or_else(exited)?;
        let parent = status.number("PPid").ok_or_else(exited)?;
        if process.counts_several_threads() && process.threads().is_empty() {
            return Ok(Some(Refusal::UnlistedThreads));
        }
        return Ok(Some(Refusal::Zombie { parent }));
    }

    let probed = probe_memory(process.live_thread());
    if matches!(probed, Some(libc::EPERM | libc::EACCES | libc::ENOSYS)) {
        return Ok(Some(permission::why_denied(process).ok_or_else(exited)?));
    }
    if is_foreign_program(process) {
        return Ok(Some(Refusal::Not64Bit));
    }
    Ok(None)
}

/// The error number of a read at address 0. The kernel checks permission before it looks at the
/// address, so `EFAULT` means that we may read.
fn probe_memory(tid: Tid) -> Option<i32> {
    sys::memory::read(tid, 0, &mut [0]).err()?.raw_os_error()
}

fn is_foreign_program(process: &Live) -> bool {
    let mut start = [0; elf::IDENTIFYING_BYTES];
    let read = File::open(process.path("exe")).and_then(|file| file.read_exact_at(&mut start, 0));
    if let Err(error) = read {
        let pid = process.pid();
        log::debug!("process {pid}: its program is unreadable, and taken to be 64-bit: {error}");
        return false;
    }
    elf::is_for_another_machine(&start)
}

/// The error for a pid that `/proc` does not show.
pub fn why_absent(pid: Tid) -> Error {
    let exists = probe_memory(pid) == Some(libc::EPERM);
    if exists && proc_hides_processes() {
        Error::Refused {
            pid,
            refusal: Refusal::Hidden,
        }
    } else {
        Error::NoSuchPid(pid.to_string())
    }
}

fn proc_hides_processes() -> bool {
    fs::read_to_string("/proc/self/mounts")
        .inspect_err(|error| log::debug!("cannot read /proc/self/mounts: {error}"))
        .is_ok_and(|mounts| mounts.contains("hidepid="))
}
