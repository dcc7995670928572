//! What a stop does to each system call, as data. `docs/calls.md` has the same table in words.
//!
//! To the call, a stop looks like a signal without a handler: the kernel's `signal_pending` is
//! true. The comments name the kernel functions that test for it. Each row has a mode in
//! `fixtures/harm/calls.c`, which shows that it is right.

#![expect(
    non_upper_case_globals,
    reason = "libc names the calls `SYS_read` and so on"
)]

use crate::arch::syscall::{SYS_FUTEX_WAIT, SYS_IO_PGETEVENTS, Syscall, legacy};
use crate::sys::descriptor::SocketTimeout;
use libc::*;

/// What a stop does to some calls, under some conditions.
pub struct Row {
    /// The name by which the fixture refers to the row.
    pub name: &'static str,
    pub effect: Effect,
    pub(super) calls: &'static [i64],
    /// A further test of the call's arguments.
    pub(super) when: fn(&Syscall) -> bool,
    /// The kinds of descriptor that the row is about. If there are none, it is about all.
    pub(super) on: &'static [Kind],
}

/// What a stop does to a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect {
    /// The kernel runs the call again by itself.
    Restarts(Timeout),
    /// The call fails with `EINTR` having done nothing, and we have it run again.
    Fails(Timeout),
    /// The call ends early, but its work can be done twice, so we have it run again from the start.
    LosesWork,
    /// A blocking call that is asked for more than this many bytes, messages or events returns the
    /// count so far. If that is none, it restarts, or fails with `EINTR` and we have it run again.
    Shortens { above: u64 },
    /// The call fails with `EINTR`, and may have done something that must not be done twice.
    Breaks,
}

/// Where a call has a relative timeout, which starts over when the call runs again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Timeout {
    /// It has none, or the kernel keeps the deadline.
    Kept,
    /// In this argument, unless it is negative.
    Milliseconds(usize),
    /// Behind this argument, unless it is null.
    Pointer(usize),
    /// Possibly in the extended argument of `io_uring_enter`.
    RingArgument,
    /// In this option of the socket.
    Socket(SocketTimeout),
    /// In the terminal's `VTIME`.
    Terminal,
}

/// What a descriptor refers to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    /// A regular file, a block device or `/dev/null`. Only a fatal signal ends a read or a write of
    /// these.
    File,
    Pipe,
    /// An eventfd, a timerfd, a signalfd or another of the kernel's anonymous files.
    Event,
    Socket,
    /// A socket that can take or give a part of a buffer. It is a `Socket` too.
    Stream,
    Terminal,
    /// `/dev/zero`, `/dev/full`, `/dev/random` or `/dev/urandom`.
    Generator,
    /// Any other character device. Its driver may do anything.
    Device,
}

const IORING_ENTER_GETEVENTS: i32 = 1;

const READS: &[i64] = &[SYS_read, SYS_readv, SYS_pread64, SYS_preadv, SYS_preadv2];
const WRITES: &[i64] = &[
    SYS_write,
    SYS_writev,
    SYS_pwrite64,
    SYS_pwritev,
    SYS_pwritev2,
];
const SENDS: &[i64] = &[SYS_write, SYS_writev, SYS_pwritev2, SYS_sendto, SYS_sendmsg];
const PIPE_CALLS: &[i64] = &[SYS_read, SYS_readv, SYS_write, SYS_writev];
const AIO_WAITS: &[i64] = &[SYS_io_getevents, SYS_IO_PGETEVENTS];
const SOCKET_INPUT: &[i64] = &[
    SYS_read,
    SYS_readv,
    SYS_preadv2,
    SYS_recvfrom,
    SYS_recvmsg,
    SYS_recvmmsg,
    SYS_accept,
    SYS_accept4,
];
const SOCKET_OUTPUT: &[i64] = &[
    SYS_write,
    SYS_writev,
    SYS_pwritev2,
    SYS_sendto,
    SYS_sendmsg,
    SYS_sendmmsg,
    SYS_connect,
];
const SLEEPS: &[i64] = &[
    SYS_nanosleep,
    SYS_clock_nanosleep,
    SYS_restart_syscall,
    legacy::PAUSE,
    SYS_rt_sigsuspend,
];

const RESTARTS: Effect = Effect::Restarts(Timeout::Kept);
const SHORTENS: Effect = Effect::Shortens { above: 1 };

/// The first row that fits a call is the one that holds. A call that is too small to be shortened,
/// or that does not block, goes on to the later rows.
pub static ROWS: &[Row] = &[
    // ---- Calls that a stop can shorten.
    //
    // `pipe_write` puts up to `PIPE_BUF` bytes into the pipe at once.
    row(
        "pipe write",
        WRITES,
        Effect::Shortens {
            above: PIPE_BUF as u64,
        },
    )
    .on(&[Kind::Pipe]),
    // `sk_stream_wait_memory`, which even a small write reaches when it fills the send buffer.
    row("stream write", SENDS, SHORTENS).on(&[Kind::Stream]),
    // `n_tty_write` and `iterate_tty_write` test between pieces, whether or not they have to wait.
    row("terminal write", WRITES, SHORTENS).on(&[Kind::Terminal, Kind::Generator, Kind::Device]),
    // `n_tty_read`, while it waits for `VMIN` bytes.
    row("terminal read", READS, SHORTENS).on(&[Kind::Terminal, Kind::Device]),
    // `tcp_recvmsg_locked` and `unix_stream_read_generic`.
    row("whole receive", &[SYS_recvfrom, SYS_recvmsg], SHORTENS)
        .when(waits_for_all)
        .on(&[Kind::Stream]),
    // `do_recvmmsg`, which also keeps the interruption as the socket's error for the next call.
    row("recvmmsg", &[SYS_recvmmsg], SHORTENS).when(|call| call.int(3) & MSG_WAITFORONE == 0),
    // `__sys_sendmmsg`. On a stream, even a single message can be sent in part.
    row("sendmmsg", &[SYS_sendmmsg], Effect::Shortens { above: 0 }),
    // `splice_from_pipe_next` tests before each buffer, so these are cut between regular files too.
    row("file copy", &[SYS_sendfile, SYS_copy_file_range], SHORTENS),
    // The same. A splice into a pipe moves what fits and returns, with or without us.
    row("splice", &[SYS_splice], SHORTENS).on(&[
        Kind::File,
        Kind::Socket,
        Kind::Terminal,
        Kind::Device,
    ]),
    // `read_events` returns the events that it has, although they are fewer than `min_nr`.
    row("aio batch", AIO_WAITS, SHORTENS),
    // `io_uring_enter` hides an interrupted wait if it has submitted something, or if any
    // completion is ready.
    row(
        "io_uring batch",
        &[SYS_io_uring_enter],
        Effect::Shortens { above: 0 },
    )
    .when(hides_interrupted_wait),
    //
    // ---- Calls that lose their work.
    //
    // `get_random_bytes_user` and `read_zero` test after each page.
    row("getrandom", &[SYS_getrandom], Effect::LosesWork),
    row("generated read", READS, Effect::LosesWork).on(&[Kind::Generator]),
    // `shmem_fallocate` of older kernels frees what it has allocated, and fails.
    row("fallocate", &[SYS_fallocate], Effect::LosesWork).when(moves_no_data),
    //
    // ---- Calls that fail with `EINTR`.
    //
    // signal(7) lists most of these, under "Interruption of system calls and library functions by
    // stop signals".
    row(
        "epoll_wait",
        &[legacy::EPOLL_WAIT, SYS_epoll_pwait],
        Effect::Fails(Timeout::Milliseconds(3)),
    ),
    row(
        "epoll_pwait2",
        &[SYS_epoll_pwait2],
        Effect::Fails(Timeout::Pointer(3)),
    ),
    row(
        "sigtimedwait",
        &[SYS_rt_sigtimedwait],
        Effect::Fails(Timeout::Pointer(2)),
    ),
    row("semop", &[SYS_semop], Effect::Fails(Timeout::Kept)),
    row(
        "semtimedop",
        &[SYS_semtimedop],
        Effect::Fails(Timeout::Pointer(3)),
    ),
    row("aio wait", AIO_WAITS, Effect::Fails(Timeout::Pointer(4))),
    row(
        "io_uring wait",
        &[SYS_io_uring_enter],
        Effect::Fails(Timeout::RingArgument),
    ),
    // `sock_intr_errno` fails a socket that has a timeout, and restarts any other.
    row(
        "socket input",
        SOCKET_INPUT,
        Effect::Fails(Timeout::Socket(SocketTimeout::Recv)),
    )
    .on(&[Kind::Socket]),
    row(
        "socket output",
        SOCKET_OUTPUT,
        Effect::Fails(Timeout::Socket(SocketTimeout::Send)),
    )
    .on(&[Kind::Socket]),
    // `tty_ioctl` tests after it has waited for the output to drain, and before it does anything
    // else.
    row("terminal drain", &[SYS_ioctl], Effect::Fails(Timeout::Kept)).when(drains_terminal),
    // `send_break` fails after a break that was too short. To run it again would put a second one
    // on the line.
    row("terminal break", &[SYS_ioctl], Effect::Breaks).when(sends_break),
    //
    // ---- Calls that the kernel restarts by itself.
    //
    row(
        "futex",
        &[SYS_futex, SYS_futex_waitv, SYS_FUTEX_WAIT],
        RESTARTS,
    ),
    row("sleep", SLEEPS, RESTARTS),
    row(
        "poll",
        &[legacy::POLL, SYS_ppoll, legacy::SELECT, SYS_pselect6],
        RESTARTS,
    ),
    row("child", &[SYS_wait4, SYS_waitid], RESTARTS),
    row("file lock", &[SYS_flock, SYS_fcntl], RESTARTS),
    row(
        "message queue",
        &[
            SYS_msgrcv,
            SYS_msgsnd,
            SYS_mq_timedreceive,
            SYS_mq_timedsend,
        ],
        RESTARTS,
    ),
    row("pipe or event", PIPE_CALLS, RESTARTS).on(&[Kind::Pipe, Kind::Event]),
    row("terminal line", READS, Effect::Restarts(Timeout::Terminal)).on(&[Kind::Terminal]),
];

const fn row(name: &'static str, calls: &'static [i64], effect: Effect) -> Row {
    Row {
        name,
        effect,
        calls,
        when: |_| true,
        on: &[],
    }
}

impl Row {
    const fn when(self, when: fn(&Syscall) -> bool) -> Row {
        Row { when, ..self }
    }

    const fn on(self, on: &'static [Kind]) -> Row {
        Row { on, ..self }
    }
}

/// The rows that can hold for a call, as far as its registers tell.
pub(super) fn candidates(call: &Syscall) -> impl Iterator<Item = &'static Row> {
    ROWS.iter()
        .filter(|row| row.calls.contains(&call.number) && (row.when)(call))
}

fn waits_for_all(call: &Syscall) -> bool {
    message_flags(call) & MSG_WAITALL != 0
}

/// Whether an `io_uring_enter` would report success although its wait was interrupted.
fn hides_interrupted_wait(call: &Syscall) -> bool {
    let to_submit = call.int(1);
    let min_complete = call.int(2);
    let waits = call.int(3) & IORING_ENTER_GETEVENTS != 0 && min_complete > 0;

    waits && (to_submit > 0 || min_complete > 1)
}

/// Whether a `fallocate` can be done twice. One that shifts the contents of the file cannot.
fn moves_no_data(call: &Syscall) -> bool {
    call.int(1) & (FALLOC_FL_COLLAPSE_RANGE | FALLOC_FL_INSERT_RANGE) == 0
}

/// `tcdrain` is `TCSBRK` with an argument. The kernel itself restarts the draining forms of
/// `tcsetattr`.
fn drains_terminal(call: &Syscall) -> bool {
    match call.int(1) as Ioctl {
        TCSBRK => call.args[2] != 0,
        request => [TIOCSBRK, TIOCSETD, TCSETSW, TCSETSF, TCSETSW2, TCSETSF2].contains(&request),
    }
}

fn sends_break(call: &Syscall) -> bool {
    match call.int(1) as Ioctl {
        TCSBRK => call.args[2] == 0,
        request => request == TCSBRKP,
    }
}

/// The `MSG_` flags of a socket call, and none for any other.
pub fn message_flags(call: &Syscall) -> i32 {
    match call.number {
        SYS_sendmsg | SYS_recvmsg => call.int(2),
        SYS_sendto | SYS_recvfrom | SYS_sendmmsg | SYS_recvmmsg => call.int(3),
        _ => 0,
    }
}
