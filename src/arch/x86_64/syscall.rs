//! A system call in progress, and where the registers keep it.

use crate::arch::common::syscall::names;
use libc::user_regs_struct;

pub use crate::arch::common::syscall::{SYS_FUTEX_WAIT, Syscall, name};

/// Calls that the `libc` crate does not name on every target.
pub const SYS_IO_PGETEVENTS: i64 = 333;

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

/// The calls that [`name`] knows on this processor alone.
pub(crate) const OWN_NAMES: &[(i64, &str)] = names!(
    SYS_open SYS_stat SYS_lstat SYS_access SYS_readlink SYS_rename SYS_unlink SYS_mkdir SYS_rmdir
    SYS_fork SYS_vfork
);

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

impl Syscall {
    /// Whether it is the C library's `pause`.
    pub fn is_pause(&self) -> bool {
        self.number == libc::SYS_pause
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
}
