//! The system calls of the agent's commands, with their arguments, for the check against a seccomp
//! filter. They must match the calls that `agent/` makes.

use super::Options;
use super::check_tables::{LOCKS_END, STRAYS_END};
use super::plan::{Hook, Plan};
use super::protocol::{CODE_SIZE, REGION_SIZE, SHARED_SIZE, SWITCH};
use super::sharing::Sharing;
use crate::inject::seccomp::{ANY, Call, exactly};
use libc::*;

const READ_WRITE: i32 = PROT_READ | PROT_WRITE;
const ZERO: Option<u64> = Some(0);
/// The size of the kernel's signal set.
const SIGSET_SIZE: usize = 8;
/// The operation by which the agent tests whether a word is writable.
const FUTEX_ADD_ZERO: i32 = FUTEX_OP_ADD << 28;

/// The calls of an attach, and those of the detach that has to follow it. `place` is where the agent
/// has to be, if that matters.
pub fn of_install(
    plan: &Plan,
    options: Options,
    sharing: Sharing,
    place: Option<u64>,
) -> Vec<Call> {
    let size = options.shared_size();
    let mut calls = crate::inject::map_code_calls(place, CODE_SIZE, REGION_SIZE).to_vec();
    calls.extend([
        advise(REGION_SIZE - SWITCH, MADV_WIPEONFORK),
        advise(size, MADV_DONTFORK).optional(),
        advise(size, MADV_DONTDUMP).optional(),
    ]);

    match sharing {
        Sharing::Anonymous => calls.push(map_shared(size, MAP_SHARED | MAP_ANONYMOUS, exactly(-1))),
        Sharing::Segment => calls.push(Call::new("shmat", SYS_shmat, &[ANY])),
        Sharing::Memfd => {
            let flags = exactly(MFD_CLOEXEC | MFD_ALLOW_SEALING);
            calls.extend([
                Call::new("memfd_create", SYS_memfd_create, &[ANY, flags]),
                map_shared(size, MAP_SHARED, ANY),
                Call::new("close", SYS_close, &[ANY]),
            ]);
        }
    }

    if options.locks {
        calls.push(Call::new("prctl", SYS_prctl, &[exactly(PR_GET_TSC), ANY]).optional());
    }
    calls.extend(of_remove(plan));
    calls
}

/// The calls of a detach.
pub fn of_remove(plan: &Plan) -> Vec<Call> {
    let set_mask = [
        exactly(SIG_SETMASK),
        ANY,
        ZERO,
        exactly(SIGSET_SIZE),
        ANY,
        ANY,
    ];
    let mut calls = vec![
        protect(READ_WRITE),
        protect(PROT_READ),
        Call::new("pselect6", SYS_pselect6, &[ZERO, ZERO, ZERO, ZERO, ANY]),
        futex(FUTEX_WAKE_OP, [ZERO, ZERO, ANY, exactly(FUTEX_ADD_ZERO)]),
        // The loader's lock.
        futex(FUTEX_WAIT, [ANY; 4]),
        futex(FUTEX_WAKE, [ANY; 4]),
        // The way back into a sleep.
        Call::new("rt_sigprocmask", SYS_rt_sigprocmask, &set_mask),
        Call::new("restart_syscall", SYS_restart_syscall, &[ANY; 6]),
    ];

    // The memory that a killed rtop has left may have any of the sizes.
    let unmap = |size| Call::new("munmap", SYS_munmap, &[ANY, exactly(size)]);
    calls.extend([SHARED_SIZE, LOCKS_END, STRAYS_END].map(unmap));

    if plan.built_in.is_some() || plan.hooks.iter().flatten().any(has_symbol_beside_code) {
        calls.push(protect(READ_WRITE | PROT_EXEC));
        calls.push(protect(PROT_READ | PROT_EXEC));
    }
    calls
}

/// The calls by which glibc's `free` gives memory back, and learns how to.
pub fn of_free() -> [Call; 7] {
    [
        ("brk", SYS_brk),
        ("mmap", SYS_mmap),
        ("munmap", SYS_munmap),
        ("madvise", SYS_madvise),
        ("openat", SYS_openat),
        ("read", SYS_read),
        ("close", SYS_close),
    ]
    .map(|(name, number)| Call::new(name, number, &[ANY; 6]))
}

/// Older linkers put the symbol table in one segment with the code.
fn has_symbol_beside_code(hook: &Hook) -> bool {
    let placed = &hook.export.placed;
    placed.module.elf.is_code(placed.svma(hook.export.value_at))
}

fn advise(size: usize, advice: i32) -> Call {
    let arguments = [ANY, exactly(size), exactly(advice)];
    Call::new("madvise", SYS_madvise, &arguments)
}

fn map_shared(size: usize, flags: i32, descriptor: Option<u64>) -> Call {
    let size = exactly(size);
    let arguments = [ZERO, size, exactly(READ_WRITE), exactly(flags), descriptor];
    Call::new("mmap", SYS_mmap, &arguments)
}

fn protect(rights: i32) -> Call {
    Call::new("mprotect", SYS_mprotect, &[ANY, ANY, exactly(rights)])
}

fn futex(operation: i32, rest: [Option<u64>; 4]) -> Call {
    let first = [ANY, exactly(operation | FUTEX_PRIVATE_FLAG)];
    Call::new("futex", SYS_futex, &[&first[..], &rest].concat())
}
