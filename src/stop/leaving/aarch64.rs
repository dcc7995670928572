//! On aarch64, the kernel has acted on a call's result before the thread stops. A call that it restarts
//! is already rewound. Any other has its result in place of its first argument, and nothing shows a
//! tracer that argument. We can rewind such a call only if the code has kept a copy of it, or if we saw
//! the thread asleep in the call. We then also have to decide what a signal does to it.

use crate::arch::syscall::{self, Place, Syscall};
use crate::arch::{Registers, frame};
use crate::stop::calls::{RESTART_UNLESS_HANDLED, will_restart};
use crate::sys::{self, Tid, ptrace};
use crate::target::Status;
use crate::target::thread::Position;
use libc::user_regs_struct;
use rustc_hash::FxHashMap;
use std::cell::RefCell;
use std::time::{Duration, Instant};
use std::{fs, io};

/// Whether a call that a stop ends can be made again, even if the thread was running when we asked.
pub const REPAIRS_EVERY_CALL: bool = false;

/// How far below the stack pointer a signal frame is looked for. One with SVE's longest vectors fits.
const SIGNAL_FRAME_REACH: u64 = 16 << 10;
/// In less than this, no thread wakes, leaves its call and makes it again.
const TOO_BRIEF_TO_WAKE: Duration = Duration::from_micros(30);
/// A thread's loop may make other calls on one descriptor after another. It makes these on one object.
const ON_ONE_OBJECT: [i64; 8] = [
    libc::SYS_epoll_pwait,
    libc::SYS_epoll_pwait2,
    libc::SYS_io_uring_enter,
    libc::SYS_io_getevents,
    syscall::SYS_IO_PGETEVENTS,
    libc::SYS_rt_sigtimedwait,
    libc::SYS_semop,
    libc::SYS_semtimedop,
];

thread_local! {
    /// Where each thread slept when this tracer last asked it to stop.
    static SLEEPS: RefCell<FxHashMap<Tid, Position>> = RefCell::default();
}

/// Has `interrupt` ask a seized thread to stop, and notes the call that this will end.
pub fn while_noting_call(tid: Tid, interrupt: impl FnOnce()) {
    let text = fs::read(format!("/proc/{tid}/task/{tid}/syscall"));
    let read_at = Instant::now();
    interrupt();
    let was_brief = read_at.elapsed() < TOO_BRIEF_TO_WAKE;

    let position = text.ok().and_then(|text| Position::parse(&text));
    SLEEPS.with_borrow_mut(|sleeps| match position {
        Some(
            position @ Position::Blocked {
                call: Some(call), ..
            },
        ) if was_brief || ON_ONE_OBJECT.contains(&call.number) => sleeps.insert(tid, position),
        _ => sleeps.remove(&tid),
    });
}

/// The call that a stopped thread is returning from, and its result. A thread that is just about to make
/// a call looks the same as one that will make it again.
pub fn returning_call(tid: Tid, saved: &user_regs_struct) -> Option<(Syscall, i64)> {
    let sleep = SLEEPS.with_borrow_mut(|sleeps| sleeps.remove(&tid));
    let place = Place::of(saved.pc, |address| read_array(tid, address))?;
    let (mut call, result) = place.call(&Registers::of_stopped(saved));
    if place == Place::Before {
        return Some((call, result));
    }

    call.args[0] = match sleep {
        Some(Position::Blocked {
            call: Some(seen),
            sp,
            pc,
        }) if (pc, sp, seen.number, &seen.args[1..])
            == (saved.pc, saved.sp, call.number, &call.args[1..]) =>
        {
            // The thread may have made the call again since, on another object. To rewind it with the
            // wrong one would be worse than to cut it.
            match copy_of_first_argument(tid, saved) {
                Some(copy) if copy as u32 != seen.args[0] as u32 => Syscall::LOST,
                _ => seen.args[0],
            }
        }
        // At the end of `rt_sigreturn` a thread has the registers with which a signal had ended its call.
        // That was not our doing, and the program has to see it.
        _ if result == -i64::from(libc::EINTR) && has_signal_frame(tid, saved) => Syscall::LOST,
        _ => copy_of_first_argument(tid, saved).unwrap_or(Syscall::LOST),
    };
    Some((call, result))
}

fn copy_of_first_argument(tid: Tid, saved: &user_regs_struct) -> Option<u64> {
    let code: [u8; syscall::CODE_AROUND] =
        read_array(tid, saved.pc.checked_sub(syscall::CODE_AROUND as u64 / 2)?)?;
    syscall::first_argument_by_code(&code, saved, |address| read_array(tid, address))
}

/// The registers of a stopped thread, as they are while it is in that call.
pub fn registers_in_call(saved: &user_regs_struct, returning: Option<(Syscall, i64)>) -> Registers {
    let mut registers = Registers::of_stopped(saved);
    if returning.is_some_and(|(_, result)| will_restart(result)) {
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
        if call.args[0] == Syscall::LOST {
            return Err(io::Error::other("its first argument is lost"));
        }
        let after = ptrace::registers(tid)?;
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
    Some(Signals {
        caught: status.signals("SigCgt")?,
        blocked: status.signals("SigBlk")?,
        pending: status.signals("SigPnd")? | status.signals("ShdPnd")?,
    })
}

fn will_run_handler(tid: Tid, signal: i32) -> bool {
    let taken = if (1..=64).contains(&signal) {
        1 << (signal - 1)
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
