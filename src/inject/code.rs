//! Mapping our code into the target.
//!
//! `dlopen` is not used. It would allocate, would wait for any constructor that hangs, and would
//! need a path that the target can open.

use super::seccomp::{ANY, Call, exactly};
use super::{BorrowedThread, Error};
use crate::sys;
use libc::*;
use std::io;

/// The memory is writable while our code is copied in, and its code part is then made executable.
const DATA: i32 = PROT_READ | PROT_WRITE;
const CODE: i32 = PROT_READ | PROT_EXEC;
const FLAGS: i32 = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
const NO_DESCRIPTOR: i32 = -1;

/// Memory-deny-write-execute: a setting that forbids making memory executable.
const PR_GET_MDWE: u64 = 66;
const PR_MDWE_REFUSE_EXEC_GAIN: u64 = 1;

/// The system calls of [`map_code`], for the check of seccomp filters.
pub fn map_code_calls(place: Option<u64>, code_size: usize, size: usize) -> [Call; 3] {
    let mmap = [
        Some(place.unwrap_or(0)),
        exactly(size),
        exactly(DATA),
        exactly(FLAGS),
        exactly(NO_DESCRIPTOR),
    ];
    let mprotect = [ANY, exactly(code_size), exactly(CODE)];
    let munmap = [ANY, exactly(size)];

    [
        Call::new("mmap", SYS_mmap, &mmap),
        Call::new("mprotect", SYS_mprotect, &mprotect),
        Call::new("munmap", SYS_munmap, &munmap),
    ]
}

/// Maps `size` bytes, of which the first `code_size` hold `code` and the rest are writable. Returns
/// their address, which is `place` if that is given.
pub fn map_code(
    thread: &BorrowedThread,
    place: Option<u64>,
    code: &[u8],
    code_size: usize,
    size: usize,
) -> Result<u64, Error> {
    let start = map_data(thread, place.unwrap_or(0), size)?;

    let installed = match place {
        Some(place) if place != start => Err("the kernel maps nothing beside the program".into()),
        _ => install_code(thread, start, code, code_size),
    };
    if let Err(error) = installed {
        if let Err(error) = unmap(thread, start, size) {
            log::debug!("cannot unmap the unused memory at {start:#x}: {error}");
        }
        return Err(error);
    }
    Ok(start)
}

fn map_data(thread: &BorrowedThread, hint: u64, size: usize) -> Result<u64, Error> {
    let arguments = [
        hint,
        size as u64,
        DATA as u64,
        FLAGS as u64,
        NO_DESCRIPTOR as u64,
        0,
    ];
    let start = thread.syscall(SYS_mmap, arguments)?;

    // A call that a seccomp filter has answered with a signal returns its own number.
    if start == SYS_mmap as u64 {
        return Err("its seccomp filter forbids mmap".into());
    }
    Ok(start)
}

/// Copies the code to `start`, and makes it executable.
fn install_code(
    thread: &BorrowedThread,
    start: u64,
    code: &[u8],
    code_size: usize,
) -> Result<(), Error> {
    sys::memory::write(thread.tid(), start, code)?;

    let arguments = [start, code_size as u64, CODE as u64, 0, 0, 0];
    match thread.syscall(SYS_mprotect, arguments) {
        Ok(_) => Ok(()),
        Err(error) if matches!(error.raw_os_error(), Some(EACCES | EPERM)) => {
            Err(why_not_executable(thread).into())
        }
        Err(error) => Err(error.into()),
    }
}

fn unmap(thread: &BorrowedThread, start: u64, size: usize) -> io::Result<()> {
    thread.syscall(SYS_munmap, [start, size as u64, 0, 0, 0, 0])?;
    Ok(())
}

/// Finds out why `mprotect` was refused, by asking the thread whether it is under MDWE.
fn why_not_executable(thread: &BorrowedThread) -> &'static str {
    if !thread.may_call(Call::new("prctl", SYS_prctl, &[exactly(PR_GET_MDWE)])) {
        return "it may not make the agent's code executable, as under MDWE, \
                systemd's MemoryDenyWriteExecute or SELinux without execmem";
    }

    let answer = thread.syscall(SYS_prctl, [PR_GET_MDWE, 0, 0, 0, 0, 0]);
    log::debug!("the target's answer to PR_GET_MDWE is {answer:?}");

    if answer.is_ok_and(|flags| flags & PR_MDWE_REFUSE_EXEC_GAIN != 0) {
        "it runs under MDWE (PR_SET_MDWE, or systemd's MemoryDenyWriteExecute), \
         which forbids making the agent's code executable"
    } else {
        "a security module forbids making the agent's code executable, \
         as SELinux does without execmem"
    }
}
