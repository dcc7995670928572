//! A system call in progress, and where the registers keep it.

use libc::user_regs_struct;

/// Calls that the `libc` crate does not name on every target.
pub const SYS_IO_PGETEVENTS: i64 = 333;
pub const SYS_FUTEX_WAIT: i64 = 455;

/// The calls that x86-64 has and newer processors lack. Those have only the successors: `ppoll`,
/// `pselect6`, `epoll_pwait`, `clone`, `pipe2` and `dup3`.
pub mod legacy {
    pub const POLL: i64 = libc::SYS_poll;
    pub const SELECT: i64 = libc::SYS_select;
    pub const EPOLL_WAIT: i64 = libc::SYS_epoll_wait;
    pub const PAUSE: i64 = libc::SYS_pause;
    pub const VFORK: i64 = libc::SYS_vfork;
    pub const PIPE: i64 = libc::SYS_pipe;
    pub const DUP2: i64 = libc::SYS_dup2;
}

/// The calls that take an array of `pollfd` and its length.
pub const POLLS: [i64; 2] = [libc::SYS_poll, libc::SYS_ppoll];

/// The calls that return a new descriptor.
pub const OPENING_CALLS: [i64; 18] = [
    libc::SYS_open,
    libc::SYS_openat,
    libc::SYS_openat2,
    libc::SYS_creat,
    libc::SYS_socket,
    libc::SYS_accept,
    libc::SYS_accept4,
    libc::SYS_dup,
    libc::SYS_epoll_create,
    libc::SYS_epoll_create1,
    libc::SYS_eventfd,
    libc::SYS_eventfd2,
    libc::SYS_timerfd_create,
    libc::SYS_inotify_init,
    libc::SYS_inotify_init1,
    libc::SYS_memfd_create,
    libc::SYS_pidfd_open,
    libc::SYS_io_uring_setup,
];

/// The offset in `user_regs_struct` of the register that holds a call's result.
pub const RESULT_REGISTER: usize = std::mem::offset_of!(user_regs_struct, rax);
/// The same for two others. The kernel's own `pt_regs` begins alike.
pub const PC_REGISTER: usize = std::mem::offset_of!(user_regs_struct, rip);
pub const SP_REGISTER: usize = std::mem::offset_of!(user_regs_struct, rsp);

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
        may_be_futex.then_some(self.args[0])
    }

    /// The number and the first argument of the call at whose entry or exit a thread is stopped.
    pub fn number_and_first_argument(registers: &user_regs_struct) -> (i64, u64) {
        (registers.orig_rax as i64, registers.rdi)
    }

    /// The call that a stopped thread is returning from, with its result so far.
    pub fn returning(registers: &user_regs_struct) -> Option<(Syscall, i64)> {
        // `syscall` leaves its return address in rcx. Once the kernel has rewound rip for a
        // restart, or has set up a signal handler, `orig_rax` still names the call but rax is no
        // longer its result.
        let number = registers.orig_rax as i64;
        if number < 0 || registers.rcx != registers.rip {
            return None;
        }

        let &user_regs_struct {
            rdi,
            rsi,
            rdx,
            r10,
            r8,
            r9,
            ..
        } = registers;
        let args = [rdi, rsi, rdx, r10, r8, r9];
        Some((Syscall { number, args }, registers.rax as i64))
    }

    /// As [`Syscall::returning`], for a call that gVisor has rewritten. `code` is the bytes before
    /// the program counter.
    ///
    /// gVisor replaces `mov $NUMBER, %eax; syscall` with `jmp *ADDRESS`, to a stub of its own that
    /// leaves rcx alone.
    pub fn returning_from_stub(
        registers: &user_regs_struct,
        code: [u8; 7],
    ) -> Option<(Syscall, i64)> {
        const JUMP: [u8; 3] = [0xff, 0x24, 0x25];
        if !code.starts_with(&JUMP) {
            return None;
        }

        Syscall::returning(&user_regs_struct {
            rcx: registers.rip,
            ..*registers
        })
    }

    /// An argument of C type `int`, whose upper half is garbage.
    pub fn int(&self, index: usize) -> i32 {
        self.args[index] as i32
    }
}

/// The name of a call that can block, among those that a stop can cut or that have no kind of wait
/// of their own.
pub fn name(number: i64) -> Option<&'static str> {
    macro_rules! names {
        ($($call:ident)*) => { [$((libc::$call, stringify!($call))),*] };
    }
    if number == SYS_IO_PGETEVENTS {
        return Some("io_pgetevents");
    }

    let names = names!(
        SYS_open SYS_openat SYS_openat2 SYS_close SYS_stat SYS_fstat SYS_lstat SYS_newfstatat
        SYS_statx SYS_statfs SYS_access SYS_faccessat SYS_getdents64 SYS_readlink SYS_rename
        SYS_renameat SYS_renameat2 SYS_unlink SYS_unlinkat SYS_mkdir SYS_rmdir SYS_truncate
        SYS_ftruncate SYS_fallocate SYS_fsync SYS_fdatasync SYS_sync SYS_syncfs SYS_sync_file_range
        SYS_msync SYS_ioctl SYS_fcntl SYS_splice SYS_tee SYS_vmsplice SYS_copy_file_range SYS_mmap
        SYS_munmap SYS_mremap SYS_mprotect SYS_madvise SYS_brk SYS_mlock SYS_mlockall SYS_fork
        SYS_vfork SYS_clone SYS_clone3 SYS_execve SYS_exit SYS_exit_group SYS_msgrcv SYS_msgsnd
        SYS_io_getevents SYS_io_submit SYS_io_uring_enter SYS_getrandom SYS_mount SYS_umount2
        SYS_membarrier SYS_read SYS_readv SYS_pread64 SYS_preadv SYS_preadv2 SYS_recvfrom
        SYS_recvmsg SYS_recvmmsg SYS_write SYS_writev SYS_pwrite64 SYS_pwritev SYS_pwritev2
        SYS_sendto SYS_sendmsg SYS_sendmmsg SYS_sendfile
    );
    let (_, constant) = names.iter().find(|&&(known, _)| known == number)?;
    constant.strip_prefix("SYS_")
}
