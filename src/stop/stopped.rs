//! A stopped thread is a guard: dropping it resumes the thread.

use super::leaving::{self, Restart, returning_call};
use super::repair;
use super::tracer::Watchdog;
use crate::arch::syscall::Syscall;
use crate::arch::{OtherRegisters, Registers};
use crate::sys::{self, Tid};
use std::cell::Cell;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

// The kernel ties a tracee to the thread that seized it, so this belongs to one tracer thread too.
thread_local! {
    /// How many threads this tracer holds.
    static HELD: Cell<usize> = const { Cell::new(0) };
}

/// Whether the calling tracer holds a stopped thread.
pub(super) fn is_any_held() -> bool {
    HELD.get() != 0
}

/// A thread that we hold. Its system call has already been repaired, or recorded as cut.
pub struct Stopped {
    pub tid: Tid,
    /// `None` if the thread was killed meanwhile, or runs 32-bit code.
    pub registers: Option<Registers>,
    /// The call that it is returning from, and its result before any repair.
    pub returning: Option<(Syscall, i64)>,
    /// It is there if we have arranged for that call to be made again.
    restart: Option<Restart>,
    /// The signal that it was about to receive and gets back when it goes on, or 0.
    signal: i32,
    /// The earliest time at which it can have stopped.
    since: Instant,
    watchdog: Arc<Watchdog>,
}

impl Stopped {
    pub(super) fn new(tid: Tid, signal: i32, since: Instant, watchdog: &Arc<Watchdog>) -> Stopped {
        let registers = read_registers(tid);
        let returning = registers
            .as_ref()
            .and_then(|registers| returning_call(tid, registers));

        // The repair comes before all else: if we are killed before it is done, the program sees
        // the `EINTR`.
        let restart =
            returning.and_then(|(call, result)| repair::repair_or_record(tid, &call, result));

        HELD.set(HELD.get() + 1);
        Stopped {
            tid,
            registers: registers.map(|saved| leaving::registers_in_call(&saved, returning)),
            returning,
            restart,
            signal,
            since,
            watchdog: Arc::clone(watchdog),
        }
    }

    /// The registers that unwinding does not need, such as the vector registers.
    pub fn other_registers(&self) -> Option<OtherRegisters> {
        let tid = self.tid;
        let mut other = OtherRegisters::of_stopped(&read_registers(tid)?);

        let extended_state = sys::ptrace::extended_state(tid).unwrap_or_else(|error| {
            log::trace!("cannot read the vector registers of thread {tid}: {error}");
            Vec::new()
        });
        other.set_vectors(&extended_state);
        #[cfg(target_arch = "aarch64")]
        if let Ok(pointer) = sys::ptrace::thread_pointer(tid) {
            other.thread_pointer = pointer;
        }
        Some(other)
    }

    /// Lets the thread go, and returns how long it was held.
    pub fn release(self) -> Duration {
        self.since.elapsed()
    }
}

impl Drop for Stopped {
    fn drop(&mut self) {
        HELD.set(HELD.get().saturating_sub(1));

        if let Some(restart) = self.restart.take() {
            restart.settle(self.tid, self.signal);
        }

        // A detach fails only for a thread that was killed, and the watchdog has yet to reap that.
        match sys::ptrace::detach(self.tid, self.signal) {
            Ok(()) => self.watchdog.stop_reaping(self.tid),
            Err(error) => log::debug!("cannot detach from thread {}: {error}", self.tid),
        }
    }
}

/// Deals with the call of a thread that has stopped for our sake alone, and that we do not hold.
pub(super) fn repair_call(tid: Tid) {
    let registers = read_registers(tid);
    if let Some((call, result)) = registers.and_then(|it| returning_call(tid, &it)) {
        repair::repair_or_record(tid, &call, result);
    }
}

fn read_registers(tid: Tid) -> Option<libc::user_regs_struct> {
    let log_failure = |error: &io::Error| {
        log::trace!("cannot read the registers of thread {tid}: {error}");
    };
    sys::ptrace::registers(tid).inspect_err(log_failure).ok()
}
