//! Mapping our code into the target.
//!
//! `dlopen` is not used. It would allocate, would wait for any constructor that hangs, and would
//! need a path that the target can open.

use super::seccomp::{ANY, Call, exactly};
use super::{BorrowedThread, Error};
use crate::sys;
use libc::*;

const DATA: i32 = PROT_READ | PROT_WRITE;
const CODE: i32 = PROT_READ | PROT_EXEC;
const FLAGS: i32 = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
const NO_DESCRIPTOR: i32 = -1;

const PR_GET_MDWE: u64 = 66;
const PR_MDWE_REFUSE_EXEC_GAIN: u64 = 1;

/// The system calls of [`map_code`].
pub fn map_code_calls(code_size: usize, size: usize) -> [Call; 3] {
    let mapping = [
        exactly(0),
        exactly(size),
        exactly(DATA),
        exactly(FLAGS),
        exactly(NO_DESCRIPTOR),
    ];
    [
        Call::new("mmap", SYS_mmap, &mapping),
        Call::new(
            "mprotect",
            SYS_mprotect,
            &[ANY, exactly(code_size), exactly(CODE)],
        ),
        Call::new("munmap", SYS_munmap, &[ANY, exactly(size)]),
    ]
}

/// Maps `size` bytes, of which the first `code_size` hold `code` and the rest are writable. Returns
/// their address.
pub fn map_code(
    thread: &BorrowedThread,
    code: &[u8],
    code_size: usize,
    size: usize,
) -> Result<u64, Error> {
    let start = thread.syscall(
        SYS_mmap,
        [
            0,
            size as u64,
            DATA as u64,
            FLAGS as u64,
            NO_DESCRIPTOR as u64,
            0,
        ],
    )?;
    // A call that a seccomp filter has answered with a signal returns its own number.
    if start == SYS_mmap as u64 {
        return Err("its seccomp filter forbids mmap".into());
    }

    let written = sys::memory::write(thread.tid(), start, code).map_err(Error::from);
    let protected = written.and_then(|()| {
        let result = thread.syscall(
            SYS_mprotect,
            [start, code_size as u64, CODE as u64, 0, 0, 0],
        );
        result.map_err(|error| match error.raw_os_error() {
            Some(EACCES | EPERM) => why_not_executable(thread).into(),
            _ => error.into(),
        })
    });

    if protected.is_err() {
        let _ = thread.syscall(SYS_munmap, [start, size as u64, 0, 0, 0, 0]);
    }
    protected.map(|_| start)
}

fn why_not_executable(thread: &BorrowedThread) -> &'static str {
    let may_ask = thread.may_call(Call::new("prctl", SYS_prctl, &[exactly(PR_GET_MDWE)]));
    let answer = may_ask.then(|| thread.syscall(SYS_prctl, [PR_GET_MDWE, 0, 0, 0, 0, 0]));

    match answer {
        Some(Ok(flags)) if flags & PR_MDWE_REFUSE_EXEC_GAIN != 0 => {
            "it runs under MDWE (PR_SET_MDWE, or systemd's MemoryDenyWriteExecute), which forbids making the agent's \
             code executable"
        }
        Some(_) => {
            "a security module forbids making the agent's code executable, as SELinux does without execmem"
        }
        None => {
            "it may not make the agent's code executable, as under MDWE, systemd's MemoryDenyWriteExecute or SELinux \
             without execmem"
        }
    }
}
