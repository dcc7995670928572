//! A stopped thread whose state is saved, and the calls that it can be made to run.
#![expect(non_upper_case_globals, reason = "libc's names for system calls")]

use super::free_stack::{FramePlace, HEADROOM};
use super::seccomp::{ANY, Call, Filters, Verdict};
use super::stopping::{STOP_PATIENCE, next_stop};
use super::{Error, Gadgets};
use crate::arch::syscall::{SYS_IO_PGETEVENTS, Syscall};
use crate::arch::{call, frame};
use crate::module::Placed;
use crate::stop::calls;
use crate::sys::{Tid, ptrace};
use crate::target::Process;
use libc::*;
use std::io;
use std::ops::Range;

const ALL_SIGNALS: u64 = u64::MAX;
const MAX_ERRNO: i64 = 4095;

/// What a borrowed thread is about to do, as far as it limits the choice of the thread.
#[derive(Clone)]
pub struct Requirements {
    pub gadgets: Gadgets,
    /// It takes the loader's lock, so it must not be in the loader, nor in any of the `avoided`
    /// code.
    pub loader: Placed,
    pub avoided: Vec<Range<u64>>,
    /// Every system call that it will make.
    pub calls: Vec<Call>,
    /// A timeout may start over if there is no other way, and a seccomp filter of unknown effect is
    /// accepted.
    pub force: bool,
}

/// At every step, the thread would restore itself if we died. Whoever stopped it lets it go.
pub struct BorrowedThread {
    tid: Tid,
    gadgets: Gadgets,
    filters: Filters,
    /// What it goes on with, a system call that it was in being due again.
    resumed: user_regs_struct,
    /// It was in a sleep of which the kernel remembers the time that is left.
    has_time_left: bool,
    mask: u64,
    frame: u64,
}

impl BorrowedThread {
    /// `Error::Refused` says why this thread will not do. It is then as it was.
    pub fn new(
        process: &Process,
        tid: Tid,
        requirements: &Requirements,
    ) -> Result<BorrowedThread, Error> {
        let gadgets = requirements.gadgets;
        let filters = Filters::of(process, tid);
        let own_calls = [
            Call::new("rt_sigreturn", SYS_rt_sigreturn, &[ANY; 6]),
            Call::new("gettid", SYS_gettid, &[]),
        ];
        match filters.judge(&[&requirements.calls[..], &own_calls].concat()) {
            Verdict::Forbidden(why) => return Err(why.into()),
            Verdict::Unknown(why) if !requirements.force => return Err(why.into()),
            Verdict::Passes | Verdict::Unknown(_) => {}
        }

        let stopped = ptrace::registers(tid)?;
        let extended = ptrace::extended_state(tid)?;
        let place = FramePlace::find(process, tid, &stopped, frame::size(&extended)).ok_or_else(|| {
            let needed = (HEADROOM as usize + frame::size(&extended)).div_ceil(1 << 10);
            format!("no thread that may be stopped has {needed} KiB at the end of its own stack that it has never used")
        })?;

        let interrupted =
            Syscall::returning(&stopped).filter(|&(_, result)| calls::will_restart(result));
        let mut resumed = call::resuming(&stopped, interrupted.map(|(call, _)| call.number));

        // Only the kernel knows the mask that comes back after such a call, and older ones do not
        // tell. But they put it back before they run the call again, so the thread is taken there.
        let reenters = interrupted.is_some_and(|(call, _)| has_temporary_mask(&call));
        if reenters {
            run_to_syscall_stop(tid)?;
        }

        let mask = ptrace::signal_mask(tid)?;
        let bytes = frame::restoring(place.address, &resumed, &extended, mask, gadgets.sigreturn);
        place.write(tid, &bytes.ok_or("its vector registers cannot be saved")?)?;

        // The frame starts such a sleep over, since `rt_sigreturn` makes the kernel forget it. It
        // serves only if we die.
        let has_time_left =
            interrupted.is_some_and(|(_, result)| result == calls::RESTART_WITH_TIME_LEFT);
        if has_time_left {
            resumed = call::resuming(&stopped, Some(SYS_restart_syscall));
        }

        let thread = BorrowedThread {
            tid,
            gadgets,
            filters,
            resumed,
            has_time_left,
            mask,
            frame: place.address,
        };
        if reenters {
            thread.set_registers(&call::already_entered(
                &thread.syscall_registers(SYS_gettid, [0; 6]),
            ))?;
            run_to_syscall_stop(tid)?;
        }
        Ok(thread)
    }

    pub fn tid(&self) -> Tid {
        self.tid
    }

    /// Whether a call that was not among the requirements is sure to get past the thread's filters.
    pub fn may_call(&self, call: Call) -> bool {
        self.filters.judge(&[call]) == Verdict::Passes
    }

    /// Has the thread make a system call, and stop again.
    pub fn syscall(&self, number: i64, arguments: [u64; 6]) -> io::Result<u64> {
        self.set_registers(&self.syscall_registers(number, arguments))?;
        for _ in ["entry", "exit"] {
            run_to_syscall_stop(self.tid)?;
        }

        match call::result(&ptrace::registers(self.tid)?) {
            error if (-MAX_ERRNO..0).contains(&error) => {
                Err(io::Error::from_raw_os_error(-error as i32))
            }
            result => Ok(result as u64),
        }
    }

    /// Sets the thread to call a function once it is let go, with all signals blocked.
    ///
    /// The function must leave zeros below its stack pointer, so that the stack still counts as
    /// unused. A fifth argument of 1 asks it to restore the frame itself, and to go on with
    /// `restart_syscall`.
    pub fn call(&self, function: u64, [first, second, third, fourth]: [u64; 4]) -> io::Result<()> {
        let arguments = [first, second, third, fourth, self.has_time_left.into()];
        self.set_registers(&call::function(
            &self.resumed,
            function,
            self.frame,
            arguments,
        ))
    }

    /// Sets the thread to go on with its own work.
    pub fn give_back(&self) -> io::Result<()> {
        ptrace::set_signal_mask(self.tid, self.mask)?;
        ptrace::set_registers(self.tid, &self.resumed)
    }

    fn syscall_registers(&self, number: i64, arguments: [u64; 6]) -> user_regs_struct {
        call::syscall(
            &self.resumed,
            self.gadgets.syscall_and_return,
            self.frame,
            number,
            arguments,
        )
    }

    fn set_registers(&self, registers: &user_regs_struct) -> io::Result<()> {
        ptrace::set_registers(self.tid, registers)?;
        // Only now is the thread sure to get its own mask back.
        ptrace::set_signal_mask(self.tid, ALL_SIGNALS)
    }
}

/// If a signal comes first, the thread is let go with it and finishes by itself. The error is then
/// `Interrupted`.
fn run_to_syscall_stop(tid: Tid) -> io::Result<()> {
    ptrace::run_to_syscall(tid, 0)?;
    match next_stop(tid, STOP_PATIENCE)? {
        ptrace::SYSCALL_STOP => Ok(()),
        signal => ptrace::detach(tid, signal).and(Err(io::ErrorKind::Interrupted.into())),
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
