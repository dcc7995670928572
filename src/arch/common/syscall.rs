//! A system call in progress, and the calls that every processor has.

use crate::arch::syscall::{OWN_NAMES, SYS_IO_PGETEVENTS};

pub const SYS_FUTEX_WAIT: i64 = 455;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Syscall {
    pub number: i64,
    pub args: [u64; 6],
}

impl Syscall {
    /// The address that it waits on, if it may be a wait on a futex. A restarted call still has the
    /// arguments of the original one.
    pub fn futex(&self) -> Option<u64> {
        let may_be_futex = [libc::SYS_futex, libc::SYS_restart_syscall].contains(&self.number);
        may_be_futex.then_some(crate::arch::without_tag(self.args[0]))
    }

    /// An argument of C type `int`, whose upper half is garbage.
    pub fn int(&self, index: usize) -> i32 {
        self.args[index] as i32
    }
}

/// Pairs of a call's number and the name of its constant.
macro_rules! names {
    ($($call:ident)*) => { &[$((libc::$call, stringify!($call))),*] };
}
pub(crate) use names;

const NAMES: &[(i64, &str)] = names!(
    SYS_openat SYS_openat2 SYS_close SYS_fstat SYS_newfstatat SYS_statx SYS_statfs SYS_faccessat
    SYS_getdents64 SYS_renameat SYS_renameat2 SYS_unlinkat SYS_truncate SYS_ftruncate SYS_fallocate
    SYS_fsync SYS_fdatasync SYS_sync SYS_syncfs SYS_sync_file_range SYS_msync SYS_ioctl SYS_fcntl
    SYS_splice SYS_tee SYS_vmsplice SYS_copy_file_range SYS_mmap SYS_munmap SYS_mremap SYS_mprotect
    SYS_madvise SYS_brk SYS_mlock SYS_mlockall SYS_clone SYS_clone3 SYS_execve SYS_exit
    SYS_exit_group SYS_msgrcv SYS_msgsnd SYS_io_getevents SYS_io_submit SYS_io_uring_enter
    SYS_getrandom SYS_mount SYS_umount2 SYS_membarrier SYS_read SYS_readv SYS_pread64 SYS_preadv
    SYS_preadv2 SYS_recvfrom SYS_recvmsg SYS_recvmmsg SYS_write SYS_writev SYS_pwrite64 SYS_pwritev
    SYS_pwritev2 SYS_sendto SYS_sendmsg SYS_sendmmsg SYS_sendfile
);

/// The name of a call that can block, among those that a stop can cut or that have no kind of wait
/// of their own.
pub fn name(number: i64) -> Option<&'static str> {
    if number == SYS_IO_PGETEVENTS {
        return Some("io_pgetevents");
    }

    let mut names = NAMES.iter().chain(OWN_NAMES);
    let (_, constant) = names.find(|&&(known, _)| known == number)?;
    constant.strip_prefix("SYS_")
}
