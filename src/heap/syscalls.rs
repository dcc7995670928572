//! The system calls of the agent's commands, with their arguments, for the check against a seccomp
//! filter.

use super::functions::Plan;
use super::protocol::{CODE_SIZE, REGION_SIZE, SHARED_SIZE, SWITCH};
use super::sharing::Sharing;
use crate::inject::seccomp::{ANY, Call, exactly};
use libc::*;

const READ_WRITE: i32 = PROT_READ | PROT_WRITE;

/// Those of an attach, and those of the detach that has to follow it.
pub fn of_install(plan: &Plan, sharing: Sharing) -> Vec<Call> {
    let advise = |size: usize, advice: i32| {
        Call::new(
            "madvise",
            SYS_madvise,
            &[ANY, exactly(size), exactly(advice)],
        )
    };
    let map = |flags: i32, descriptor| {
        Call::new(
            "mmap",
            SYS_mmap,
            &[
                exactly(0),
                exactly(SHARED_SIZE),
                exactly(READ_WRITE),
                exactly(flags),
                descriptor,
            ],
        )
    };

    let mut calls = crate::inject::map_code_calls(CODE_SIZE, REGION_SIZE).to_vec();
    calls.extend([
        advise(REGION_SIZE - SWITCH, MADV_WIPEONFORK),
        advise(SHARED_SIZE, MADV_DONTFORK).optional(),
        advise(SHARED_SIZE, MADV_DONTDUMP).optional(),
    ]);
    calls.extend(match sharing {
        Sharing::Anonymous => vec![map(MAP_SHARED | MAP_ANONYMOUS, exactly(-1))],
        Sharing::Segment => vec![Call::new("shmat", SYS_shmat, &[ANY])],
        Sharing::Memfd => vec![
            Call::new(
                "memfd_create",
                SYS_memfd_create,
                &[ANY, exactly(MFD_CLOEXEC | MFD_ALLOW_SEALING)],
            ),
            map(MAP_SHARED, ANY),
            Call::new("close", SYS_close, &[ANY]),
        ],
    });
    calls.extend(of_remove(plan));
    calls
}

pub fn of_remove(plan: &Plan) -> Vec<Call> {
    const ADD_ZERO: i32 = FUTEX_OP_ADD << 28;

    let protect = |rights: i32| Call::new("mprotect", SYS_mprotect, &[ANY, ANY, exactly(rights)]);
    let futex = |operation: i32, [a, b, c, d]: [Option<u64>; 4]| {
        Call::new(
            "futex",
            SYS_futex,
            &[ANY, exactly(operation | FUTEX_PRIVATE_FLAG), a, b, c, d],
        )
    };

    let mut calls = vec![
        protect(READ_WRITE),
        protect(PROT_READ),
        Call::new("munmap", SYS_munmap, &[ANY, exactly(SHARED_SIZE)]),
        Call::new(
            "pselect6",
            SYS_pselect6,
            &[exactly(0), exactly(0), exactly(0), exactly(0), ANY],
        ),
        futex(
            FUTEX_WAKE_OP,
            [exactly(0), exactly(0), ANY, exactly(ADD_ZERO)],
        ),
        // The loader's lock.
        futex(FUTEX_WAIT, [ANY; 4]),
        futex(FUTEX_WAKE, [ANY; 4]),
        // The way back into a sleep.
        Call::new(
            "rt_sigprocmask",
            SYS_rt_sigprocmask,
            &[exactly(SIG_SETMASK), ANY, exactly(0), exactly(8), ANY, ANY],
        ),
        Call::new("restart_syscall", SYS_restart_syscall, &[ANY; 6]),
    ];

    // Older linkers put the symbol table in one segment with the code.
    let mut exports = plan.hooks.iter().flatten().map(|hook| &hook.export);
    if exports.any(|export| {
        export
            .placed
            .module
            .elf
            .is_code(export.placed.svma(export.value_at))
    }) {
        calls.extend([
            protect(READ_WRITE | PROT_EXEC),
            protect(PROT_READ | PROT_EXEC),
        ]);
    }
    calls
}
