//! A stopped thread whose state is saved, and the calls that it can be made to run.
#![expect(non_upper_case_globals, reason = "libc's names for system calls")]

use super::free_stack::{FrameSlot, HEADROOM};
use super::seccomp::{ANY, Call, Filters, Verdict};
use super::stopping::{STOP_TIMEOUT, next_stop};
use super::{Error, Gadgets, processor};
use crate::arch::syscall::{SYS_IO_PGETEVENTS, Syscall};
use crate::arch::{Registers, call, frame};
use crate::module::Placed;
use crate::stop::{calls, leaving};
use crate::sys::{Tid, ptrace};
use crate::target::Process;
use libc::*;
use std::io;
use std::ops::Range;

const ALL_SIGNALS: u64 = u64::MAX;
/// A system call reports an error as a result from minus this to -1.
const MAX_ERRNO: i64 = 4095;

/// What a borrowed thread is about to do, as far as it limits the choice of the thread.
#[derive(Clone)]
pub struct Requirements {
    pub gadgets: Gadgets,
    /// The dynamic loader. Our code takes the loader's lock, so the thread must not be in it.
    /// A static program has none.
    pub loader: Option<Placed>,
    /// Other code that the thread must not be in.
    pub avoided: Vec<Range<u64>>,
    /// Every system call that the thread will make.
    pub calls: Vec<Call>,
    /// The user has given `--force`. A thread whose timeout would start over is then accepted in
    /// the second half of the search, and so is, at any time, a seccomp filter of unknown effect.
    pub force: bool,
}

/// A stopped thread whose state is saved in a signal frame on its stack.
///
/// At every step, the thread would restore itself if we died. Dropping this does nothing: whoever
/// stopped the thread lets it go.
pub struct BorrowedThread {
    tid: Tid,
    gadgets: Gadgets,
    filters: Filters,
    /// The registers with which it goes on with its own work. If it was in a system call, they make
    /// that call again.
    own_registers: user_regs_struct,
    own_signal_mask: u64,
    /// The thread was in a sleep, such as `nanosleep`, whose deadline the kernel has saved so that
    /// `restart_syscall` can finish it.
    has_time_left: bool,
    /// Where it has stopped, and the system call in which it slept there.
    registers: Registers,
    interrupted_call: Option<Syscall>,
    frame_address: u64,
}

impl BorrowedThread {
    /// Saves the state of a thread that the caller has stopped.
    ///
    /// `Error::Refused` says why this thread will not do. It is then as it was.
    pub fn new(
        process: &Process,
        tid: Tid,
        requirements: &Requirements,
    ) -> Result<BorrowedThread, Error> {
        let gadgets = requirements.gadgets;
        let filters = Filters::of(process, tid);
        check_filters(&filters, requirements)?;

        let stopped = ptrace::registers(tid)?;
        let extended = processor::vector_state(tid)?;
        let slot = find_frame_slot(process, tid, &stopped, frame::size(&extended))?;
        let returning = leaving::returning_call(tid, &stopped);
        let mut interrupted = InterruptedCall::of(returning);
        let hides_time_left = interrupted.is_some_and(|it| processor::hides_time_left(&it.syscall));
        if hides_time_left {
            processor::check_way_back_into_sleep(process, &stopped)?;
        }

        // A call such as `ppoll` replaces the signal mask while it waits. The frame needs the mask
        // that comes back afterwards, and older kernels do not tell it. But they put it back before
        // they run the call again, so the thread is let run to the entry of that call.
        //
        // Where the registers do not say whether a sleep goes on as `restart_syscall`, that entry does.
        let is_reentering =
            hides_time_left || interrupted.is_some_and(|call| has_temporary_mask(&call.syscall));
        if is_reentering {
            run_to_syscall_stop(tid)?;
        }
        if let Some(call) = interrupted.as_mut().filter(|_| hides_time_left) {
            let (number, _) = Syscall::number_and_first_argument(&ptrace::registers(tid)?);
            call.has_time_left = number == SYS_restart_syscall;
        }
        let mask = ptrace::signal_mask(tid)?;

        let restarting = call::resuming(&stopped, interrupted.map(|call| call.syscall.number));
        let frame = frame::restoring(
            slot.address,
            &restarting,
            &extended,
            mask,
            gadgets.sigreturn,
        )
        .ok_or("its vector registers cannot be saved")?;
        slot.write(tid, &frame)?;

        // `rt_sigreturn` makes the kernel forget how much of a sleep is left, so the frame starts
        // the sleep over, or fails it with `EINTR` if it had already become `restart_syscall`. That
        // happens only if we lose hold of the thread, as by dying. Otherwise `give_back` or the
        // function of `call` avoids `rt_sigreturn`, and goes on with `restart_syscall`.
        let has_time_left = interrupted.is_some_and(|call| call.has_time_left);
        let own_registers = if has_time_left {
            call::resuming(&stopped, Some(SYS_restart_syscall))
        } else {
            restarting
        };

        let thread = BorrowedThread {
            tid,
            gadgets,
            filters,
            own_registers,
            own_signal_mask: mask,
            has_time_left,
            registers: leaving::registers_in_call(&stopped, returning),
            interrupted_call: interrupted.map(|call| call.syscall),
            frame_address: slot.address,
        };
        if is_reentering {
            thread.skip_entered_call()?;
        }
        Ok(thread)
    }

    /// Takes a thread that is stopped at the entry of its own call out of the kernel again. The
    /// call would block, so a harmless `gettid` runs in its place.
    fn skip_entered_call(&self) -> io::Result<()> {
        let gettid = self.syscall_registers(SYS_gettid, [0; 6]);
        self.divert(&call::already_entered(&gettid))?;
        processor::replace_entered_call(self.tid, SYS_gettid)?;
        run_to_syscall_stop(self.tid)
    }

    pub fn tid(&self) -> Tid {
        self.tid
    }

    pub fn registers(&self) -> Registers {
        self.registers
    }

    pub fn interrupted_call(&self) -> Option<Syscall> {
        self.interrupted_call
    }

    /// Whether a call that was not among the requirements is sure to get past the thread's filters.
    pub fn may_call(&self, call: Call) -> bool {
        self.filters.judge(&[call]) == Verdict::Passes
    }

    /// Makes the thread run a system call, and stop again.
    pub fn syscall(&self, number: i64, arguments: [u64; 6]) -> io::Result<u64> {
        self.divert(&self.syscall_registers(number, arguments))?;

        // The thread stops once at the entry of the call, and once at its exit.
        run_to_syscall_stop(self.tid)?;
        run_to_syscall_stop(self.tid)?;

        let result = call::result(&ptrace::registers(self.tid)?);
        if (-MAX_ERRNO..0).contains(&result) {
            return Err(io::Error::from_raw_os_error(-result as i32));
        }
        Ok(result as u64)
    }

    /// Sets the thread to call a function once it is let go, with all signals blocked.
    ///
    /// The function must leave zeros below its stack pointer, so that the stack still counts as
    /// unused. This method adds a fifth argument to the caller's four. If that is 0, the function
    /// simply returns, into `rt_sigreturn`. If it is 1, the function must restore the frame itself
    /// and go on with `restart_syscall`, so that the thread's sleep keeps the time that is left.
    pub fn call(&self, function: u64, [first, second, third, fourth]: [u64; 4]) -> io::Result<()> {
        let arguments = [first, second, third, fourth, self.has_time_left.into()];
        let registers = call::function(&self.own_registers, function, self.way_back(), arguments);
        self.divert(&registers)
    }

    /// Sets the thread to go on with its own work once it is let go.
    pub fn give_back(&self) -> io::Result<()> {
        if processor::CALLS_LOSE_VECTORS && self.interrupted_call.is_none() {
            let sigreturn = self.gadgets.sigreturn;
            return self.divert(&call::function(
                &self.own_registers,
                sigreturn,
                self.way_back(),
                [0; 5],
            ));
        }

        // The mask comes first. If we died between the two in the other order, the thread would go
        // on with all signals blocked.
        ptrace::set_signal_mask(self.tid, self.own_signal_mask)?;
        ptrace::set_registers(self.tid, &self.own_registers)
    }

    /// The stack pointer with which our code runs, and the address that it returns to.
    fn way_back(&self) -> (u64, u64) {
        (self.frame_address, self.gadgets.sigreturn)
    }

    /// Registers that make a system call, and then return into the frame.
    fn syscall_registers(&self, number: i64, arguments: [u64; 6]) -> user_regs_struct {
        call::syscall(
            &self.own_registers,
            self.gadgets.syscall_and_return,
            self.way_back(),
            number,
            arguments,
        )
    }

    /// Gives the thread registers that lead to the frame, and blocks its signals.
    fn divert(&self, registers: &user_regs_struct) -> io::Result<()> {
        // The registers come first, since only the frame gives the thread its own mask back.
        ptrace::set_registers(self.tid, registers)?;
        ptrace::set_signal_mask(self.tid, ALL_SIGNALS)
    }
}

/// A system call that our stop has interrupted, and that the kernel would run again.
#[derive(Clone, Copy)]
struct InterruptedCall {
    syscall: Syscall,
    /// It would go on as `restart_syscall`, with the time that is left.
    has_time_left: bool,
}

impl InterruptedCall {
    fn of(returning: Option<(Syscall, i64)>) -> Option<InterruptedCall> {
        let (syscall, result) = returning?;
        calls::will_restart(result).then_some(InterruptedCall {
            syscall,
            has_time_left: result == calls::RESTART_WITH_TIME_LEFT,
        })
    }
}

/// Refuses a thread whose seccomp filters may stop one of the caller's system calls, or of ours.
fn check_filters(filters: &Filters, requirements: &Requirements) -> Result<(), Error> {
    let own_calls = [
        Call::new("rt_sigreturn", SYS_rt_sigreturn, &[ANY; 6]),
        Call::new("gettid", SYS_gettid, &[]),
    ];
    let all_calls = [&requirements.calls[..], &own_calls].concat();

    match filters.judge(&all_calls) {
        Verdict::Passes => Ok(()),
        Verdict::Unknown(why) if requirements.force => {
            log::debug!("going ahead by --force, although {why}");
            Ok(())
        }
        Verdict::Unknown(why) | Verdict::Forbidden(why) => Err(Error::Refused(why)),
    }
}

fn find_frame_slot(
    process: &Process,
    tid: Tid,
    registers: &user_regs_struct,
    frame_size: usize,
) -> Result<FrameSlot, Error> {
    let sp = Registers::of_stopped(registers).sp();
    FrameSlot::find(process, tid, sp, frame_size).ok_or_else(|| {
        let needed = (HEADROOM as usize + frame_size).div_ceil(1 << 10);
        Error::Refused(format!(
            "no thread that may be stopped has {needed} KiB at the end of its own stack \
             that it has never used"
        ))
    })
}

/// Lets the thread run until it next enters or leaves a system call.
///
/// If a signal comes first, the thread is let go with it and finishes by itself. The error is then
/// `Interrupted`.
fn run_to_syscall_stop(tid: Tid) -> io::Result<()> {
    ptrace::run_to_syscall(tid, 0)?;
    match next_stop(tid, STOP_TIMEOUT)? {
        ptrace::SYSCALL_STOP => Ok(()),
        signal => {
            ptrace::detach(tid, signal)?;
            Err(io::ErrorKind::Interrupted.into())
        }
    }
}

/// Whether the call replaces the thread's signal mask while it waits, or may.
fn has_temporary_mask(call: &Syscall) -> bool {
    let mask_argument = match call.number {
        SYS_rt_sigsuspend => 0,
        SYS_ppoll => 3,
        SYS_epoll_pwait | SYS_epoll_pwait2 | SYS_io_uring_enter => 4,
        SYS_pselect6 | SYS_IO_PGETEVENTS => 5,
        _ => return false,
    };
    call.args[mask_argument] != 0
}
