//! On aarch64, the kernel has acted on a call's result before the thread stops. A call that it restarts
//! is already rewound. Any other has its result in place of its first argument, and we have to rewind it
//! ourselves, and to decide what a signal does to it.
#![expect(non_upper_case_globals, reason = "libc's names for system calls")]

use crate::arch::syscall::{self, Place, Syscall};
use crate::arch::{Registers, frame};
use crate::stop::calls::{INTERRUPTED, RESTART_UNLESS_HANDLED};
use crate::stop::descriptor::Descriptor;
use crate::stop::table::{self, Kind};
use crate::sys::{self, Tid, ptrace};
use crate::target::Status;
use crate::target::thread::Position;
use libc::*;
use std::{fs, io};

/// How far below the stack pointer a signal frame is looked for. One with SVE's longest vectors fits.
const SIGNAL_FRAME_REACH: u64 = 16 << 10;
/// The signals that only a thread's own instructions raise, so that no call ends because of them.
const FAULTS: u64 = bit(SIGSEGV) | bit(SIGBUS) | bit(SIGILL) | bit(SIGFPE) | bit(SIGTRAP);
/// glibc's own, for cancelling a thread and for `setuid`. Their handlers run on the thread's stack.
const OF_GLIBC: u64 = bit(32) | bit(33);

const fn bit(signal: i32) -> u64 {
    1 << (signal - 1)
}

fn position_file(tid: Tid) -> String {
    format!("/proc/{tid}/task/{tid}/syscall")
}

/// Fails if a call that a stop of this thread cuts could not be repaired.
pub fn check_repairable(tid: Tid) -> io::Result<()> {
    match fs::File::open(position_file(tid)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        opened => opened.map(drop),
    }
}

/// The call that a stopped thread is returning from, and its result.
pub fn returning_call(tid: Tid, saved: &user_regs_struct) -> Option<(Syscall, i64)> {
    let place = Place::of(saved.pc, |address| read_array(tid, address))?;
    let (mut call, result) = place.call(&Registers::of_stopped(saved));
    let first_argument = last_first_argument(tid, call.number)
        .inspect_err(|error| log::debug!("cannot tell the call of thread {tid}: {error}"))
        .ok();

    match place {
        // With another argument, the thread has only just come to this call.
        Place::Before if first_argument.is_some_and(|it| it != call.args[0]) => return None,
        Place::Before => {}
        Place::After => {
            call.args[0] = first_argument.unwrap_or(Syscall::LOST);
            if result == INTERRUPTED
                && !can_be_first_argument(tid, &call)
                && has_signal_frame(tid, saved)
            {
                return None;
            }
        }
    }
    Some((call, result))
}

/// The first argument of the last system call that the thread has made. The kernel keeps it, but only
/// `/proc` shows it, and only for a thread that counts as being in a call.
///
/// If we die meanwhile, the number stays set. The kernel then acts on it only if the thread's result is
/// one of its `ERESTART` codes, and it has replaced those already.
fn last_first_argument(tid: Tid, number: i64) -> io::Result<u64> {
    let number_before = ptrace::syscall_number(tid)?;
    ptrace::set_syscall_number(tid, number.max(0))?;
    let text = fs::read(position_file(tid));
    ptrace::set_syscall_number(tid, number_before)?;

    match Position::parse(&text?) {
        Some(Position::Blocked {
            call: Some(call), ..
        }) => Ok(call.args[0]),
        _ => Err(io::Error::other("/proc shows no call")),
    }
}

/// The registers of a stopped thread, as they are while it is in that call.
pub fn registers_in_call(saved: &user_regs_struct, returning: Option<(Syscall, i64)>) -> Registers {
    let mut registers = Registers::of_stopped(saved);
    if returning.is_some_and(|(_, result)| crate::stop::calls::will_restart(result)) {
        Place::Before.move_into_call(&mut registers);
    }
    registers
}

/// A call that we have rewound.
pub struct Restart {
    /// The registers as the call has left them, if a signal's handler has to end it after all.
    interrupted: Option<user_regs_struct>,
    first_argument: u64,
}

impl Restart {
    /// `code` is one of the kernel's `ERESTART` results, and says what a handler does to the call.
    pub fn arrange(tid: Tid, call: &Syscall, code: i64) -> io::Result<Restart> {
        let after = ptrace::registers(tid)?;
        if !is_last_call(tid, call, &after) {
            return Err(io::Error::other(
                "the thread may be back from a signal's handler",
            ));
        }
        ptrace::set_registers(tid, &syscall::rewound(&after, call.args[0]))?;

        // A call such as `epoll_pwait` still has its own signal mask in force. A signal that only this
        // mask lets through must wait until the call has begun again, or the call would sleep on after
        // the handler. ptrace reports the usual mask from Linux 5.1 on, and setting that puts it back. A
        // signal that the thread has already taken would be queued again, for ever.
        let usual = ptrace::signal_mask(tid)?;
        if ptrace::stop_signal(tid) == Some(0) && signals(tid).is_some_and(|it| it.blocked != usual)
        {
            ptrace::set_signal_mask(tid, usual)?;
        }

        Ok(Restart {
            interrupted: (code == RESTART_UNLESS_HANDLED).then_some(after),
            first_argument: call.args[0],
        })
    }

    /// Comes just before the thread goes on with `signal`. If a handler is about to run, the call fails
    /// with `EINTR`, as it would have without us.
    pub fn settle(self, tid: Tid, signal: i32) {
        let Some(interrupted) = self.interrupted.filter(|_| will_run_handler(tid, signal)) else {
            return;
        };

        // A thread that has been borrowed has other registers by now, and must keep them.
        let rewound = syscall::rewound(&interrupted, self.first_argument);
        let is_as_left = |now| frame::saved_form(&now) == frame::saved_form(&rewound);
        if ptrace::registers(tid).is_ok_and(is_as_left)
            && let Err(error) = ptrace::set_registers(tid, &interrupted)
        {
            log::debug!("cannot let the call of thread {tid} fail for its signal: {error}");
        }
    }
}

/// Whether the call is sure to be the last that the thread has made.
///
/// A thread that stops at the end of `rt_sigreturn` has the registers with which a signal had ended the
/// call. But the first argument that the kernel keeps is then whatever the handler has left in x0.
fn is_last_call(tid: Tid, call: &Syscall, after: &user_regs_struct) -> bool {
    if call.args[0] == Syscall::LOST || has_signal_frame(tid, after) {
        return false;
    }

    // A handler may have run on an alternate stack, and nothing tells us where that is.
    let has_handlers = || signals(tid).is_none_or(|it| it.caught & !FAULTS & !OF_GLIBC != 0);
    can_be_first_argument(tid, call) || !has_handlers()
}

/// Whether the first argument is known to be one that the call could have worked on.
fn can_be_first_argument(tid: Tid, call: &Syscall) -> bool {
    let is_open_on = |name: &str| {
        let link = fs::read_link(format!("/proc/{tid}/fd/{}", call.int(0)));
        link.is_ok_and(|link| link.as_os_str() == name)
    };
    let is_of_kind = |kind: &Kind| {
        let descriptor = Descriptor::new(tid, call.int(0));
        descriptor.kind().is_some() && descriptor.is(*kind)
    };

    match call.number {
        SYS_epoll_pwait | SYS_epoll_pwait2 => is_open_on("anon_inode:[eventpoll]"),
        SYS_io_uring_enter => is_open_on("anon_inode:[io_uring]"),
        SYS_ioctl => is_of_kind(&Kind::Terminal),
        SYS_fallocate => is_of_kind(&Kind::File),
        SYS_recvmmsg | SYS_sendmmsg => is_of_kind(&Kind::Socket),
        SYS_rt_sigtimedwait => {
            let awaited = read_array(tid, call.args[0]).map_or(0, u64::from_le_bytes);
            let unblockable = bit(SIGKILL) | bit(SIGSTOP);
            awaited != 0
                && ptrace::signal_mask(tid).is_ok_and(|it| awaited & !it & !unblockable == 0)
        }
        _ => table::candidates(call)
            .flat_map(|row| row.on)
            .any(is_of_kind),
    }
}

/// Whether a signal frame with just these registers lies below the stack pointer.
fn has_signal_frame(tid: Tid, registers: &user_regs_struct) -> bool {
    const STEP: usize = 4 << 10;

    // The stack may end anywhere below, so shorter and shorter parts are tried.
    let lowest = registers.sp.saturating_sub(SIGNAL_FRAME_REACH) & !(STEP as u64 - 1);
    let below = (lowest..registers.sp).step_by(STEP).find_map(|start| {
        let mut bytes = vec![0; (registers.sp - start) as usize];
        let length = sys::memory::read(tid, start, &mut bytes).ok()?;
        (length == bytes.len()).then_some(bytes)
    });

    // The kernel adds bits of its own to the last word, which is the processor's state.
    let saved = frame::saved_form(registers);
    let general = &saved[..saved.len() - size_of::<u64>()];
    below.is_some_and(|bytes| memchr::memmem::find(&bytes, general).is_some())
}

/// Sets of a thread's signals.
struct Signals {
    caught: u64,
    blocked: u64,
    /// Those for its whole process are included.
    pending: u64,
}

fn signals(tid: Tid) -> Option<Signals> {
    let status = Status::read(&format!("/proc/{tid}/task/{tid}/status")).ok()?;
    let set = |key| u64::from_str_radix(status.words(key).next()?, 16).ok();
    Some(Signals {
        caught: set("SigCgt")?,
        blocked: set("SigBlk")?,
        pending: set("SigPnd")? | set("ShdPnd")?,
    })
}

fn will_run_handler(tid: Tid, signal: i32) -> bool {
    let taken = if (1..=64).contains(&signal) {
        bit(signal)
    } else {
        0
    };
    signals(tid).is_some_and(|it| (it.pending & !it.blocked | taken) & it.caught != 0)
}

fn read_array<const SIZE: usize>(tid: Tid, address: u64) -> Option<[u8; SIZE]> {
    let mut bytes = [0; SIZE];
    let length = sys::memory::read(tid, address, &mut bytes).ok()?;
    (length == SIZE).then_some(bytes)
}
