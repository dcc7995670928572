//! Stopping threads, and letting them go. A stopped thread is a guard: dropping it resumes the
//! thread.

use super::{Watchdog, repair, tracer};
use crate::arch::syscall::Syscall;
use crate::arch::{OtherRegisters, Registers};
use crate::sys::wait::Event;
use crate::sys::{self, Tid};
use crate::target::Process;
use crate::target::thread::Schedule;
use rustc_hash::FxHashMap;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// A thread on another CPU stops within this time. Going to sleep for it would hold it for longer.
const SPIN: Duration = Duration::from_micros(60);
/// How often each thread whose stop is due is asked by itself, in case a wait for any thread
/// overlooks it.
const ROLL_CALL_INTERVAL: Duration = Duration::from_millis(10);
/// How long we wait at the end for the stops that are still on their way.
const LAST_STOPS: Duration = Duration::from_millis(250);

pub struct Stopped {
    pub tid: Tid,
    /// `None` if the thread was killed meanwhile, or runs 32-bit code.
    pub registers: Option<Registers>,
    /// The call that it is returning from, and its result before any repair.
    pub returning: Option<(Syscall, i64)>,
    signal: i32,
    since: Instant,
}

impl Stopped {
    fn new(tid: Tid, signal: i32, since: Instant) -> Stopped {
        let registers = sys::ptrace::registers(tid).ok();
        let returning = registers
            .as_ref()
            .and_then(|registers| returning(tid, registers));

        // This comes before all else: if we are killed until it is done, the program sees the
        // `EINTR`.
        if let Some((call, result)) = returning {
            repair::repair_or_record(tid, &call, result);
        }

        HELD.set(HELD.get() + 1);
        Stopped {
            tid,
            registers: registers.as_ref().map(Registers::of_stopped),
            returning,
            signal,
            since,
        }
    }

    pub fn other_registers(&self) -> Option<OtherRegisters> {
        let mut other = OtherRegisters::of_stopped(&sys::ptrace::registers(self.tid).ok()?);
        other.set_vectors(&sys::ptrace::extended_state(self.tid).unwrap_or_default());
        Some(other)
    }

    /// Lets the thread go, and returns how long it was held.
    pub fn release(self) -> Duration {
        self.since.elapsed()
    }
}

/// The call that a stopped thread is returning from, and its result.
fn returning(tid: Tid, registers: &libc::user_regs_struct) -> Option<(Syscall, i64)> {
    let usual = Syscall::returning(registers);
    if usual.is_some() || sys::kernel::shows_positions() {
        return usual;
    }

    let mut code = [0; _];
    let start = Registers::of_stopped(registers)
        .pc()
        .checked_sub(code.len() as u64)?;
    sys::memory::read(tid, start, &mut code).ok()?;
    Syscall::returning_from_stub(registers, code)
}

impl Drop for Stopped {
    fn drop(&mut self) {
        HELD.set(HELD.get().saturating_sub(1));

        // It fails only for a thread that was killed, and that one waits for us to collect it.
        if sys::ptrace::detach(self.tid, self.signal).is_err() {
            KILLED.with_borrow_mut(|killed| killed.push(self.tid));
        }
    }
}

thread_local! {
    /// Threads that died while this tracer held them. Being a tracee is tied to our thread, and so
    /// is this.
    static KILLED: std::cell::RefCell<Vec<Tid>> = const { std::cell::RefCell::new(Vec::new()) };
    /// How many threads this tracer holds.
    static HELD: std::cell::Cell<usize> = const { std::cell::Cell::new(0) };
}

/// The threads that have been asked to stop, and have not yet.
pub struct Stops {
    /// For each, the last time at which it is known not to have been stopped.
    asked: FxHashMap<Tid, Instant>,
    watchdog: Arc<Watchdog>,
    /// Our own child. Collecting it would take its exit status from the code that started it.
    child: Option<Tid>,
    own_pid: Tid,
    own_schedule: Option<File>,
    /// A thread that was asked has lost its id, as by `exec`. It may still stop, under the
    /// leader's.
    may_have_strays: bool,
    /// When the last sweep found no thread stopped.
    swept: Instant,
    last_roll_call: Instant,
}

impl Stops {
    pub fn new(watchdog: Arc<Watchdog>) -> Stops {
        let own_schedule = File::open("/proc/thread-self/schedstat").ok();
        Stops {
            asked: FxHashMap::default(),
            watchdog,
            child: None,
            own_pid: std::process::id() as Tid,
            own_schedule,
            may_have_strays: false,
            swept: Instant::now(),
            last_roll_call: Instant::now(),
        }
    }

    pub fn is_asked(&self, tid: Tid) -> bool {
        !self.asked.is_empty() && self.asked.contains_key(&tid)
    }

    /// Asks a thread to stop, and returns it if it does so at once.
    pub fn ask(&mut self, process: &Process, tid: Tid) -> io::Result<Option<Stopped>> {
        if process.parent() == self.own_pid {
            self.child = Some(process.pid());
        }
        sys::ptrace::seize(tid)?;
        let asked = Instant::now();
        // Of a thread that took over the leader's id by `exec` in between, we are the tracer under
        // that id.
        if sys::ptrace::interrupt(tid).is_err() {
            let _ = sys::ptrace::interrupt(process.pid());
        }
        // Threads that wait for a CPU are common when others already do, and spinning only delays
        // them.
        let spin = if self.asked.is_empty() {
            SPIN
        } else {
            Duration::ZERO
        };
        loop {
            if let Some(Event::Stopped { signal }) = sys::wait::peek(tid) {
                return Ok(Some(Stopped::new(tid, signal, asked)));
            }
            if asked.elapsed() >= spin {
                break;
            }
        }
        self.asked.insert(tid, asked);
        self.entrust(tid);
        Ok(None)
    }

    /// Has the watch collect the thread if it exits.
    fn entrust(&self, tid: Tid) {
        if self.child != Some(tid) {
            crate::lock(&self.watchdog.to_reap).insert(tid);
        }
    }

    /// A thread that has stopped by now.
    #[expect(
        clippy::should_implement_trait,
        reason = "`None` is not the end: more stops may arrive"
    )]
    pub fn next(&mut self) -> Option<Stopped> {
        self.watchdog.beat();
        for tid in KILLED.take() {
            self.entrust(tid);
        }
        if self.expects_none() {
            return None;
        }
        let now = Instant::now();
        let Some((tid, Event::Stopped { signal })) = self.find_stop() else {
            self.swept = now;
            return None;
        };
        crate::lock(&self.watchdog.to_reap).remove(&tid);
        let since = self
            .asked
            .remove(&tid)
            .map_or(self.swept, |asked| asked.max(self.swept));
        Some(Stopped::new(tid, signal, since))
    }

    /// We never consume a stop, so a wait for any thread would find those that we already hold once
    /// more.
    fn find_stop(&mut self) -> Option<(Tid, Event)> {
        if HELD.get() == 0 {
            let found = sys::wait::peek_any_stop();
            if found.is_some() || self.last_roll_call.elapsed() < ROLL_CALL_INTERVAL {
                return found;
            }
        }

        let mut events = self
            .asked
            .keys()
            .filter_map(|&tid| Some((tid, sys::wait::peek(tid)?)));
        let found = events.find(|(_, event)| matches!(event, Event::Stopped { .. }));
        if found.is_none() {
            self.last_roll_call = Instant::now();
        }
        found
    }

    /// Gives up on a thread that has exited.
    pub fn forget(&mut self, tid: Tid) {
        if self.asked.remove(&tid).is_some() {
            self.may_have_strays |= sys::wait::peek(tid).is_none();
            if self.child != Some(tid) {
                sys::wait::reap(tid);
            }
        }
    }

    fn expects_none(&self) -> bool {
        self.asked.is_empty() && !self.may_have_strays
    }

    /// Sleeps until a thread may have stopped, or for at most `timeout`.
    pub fn sleep(&mut self, timeout: Duration) {
        let timeout = timeout.min(tracer::CHECK_INTERVAL);
        if self.expects_none() {
            return std::thread::sleep(timeout);
        }
        let queued_before = self.own_queued_ns();
        if sys::signal::take(&[libc::SIGCHLD], timeout).is_some() {
            // The stop woke us, so it is as old as the time for which we then waited for a CPU.
            let delay = Duration::from_nanos(self.own_queued_ns().saturating_sub(queued_before));
            self.swept = self
                .swept
                .max(Instant::now().checked_sub(delay).unwrap_or(self.swept));
        }
    }

    fn own_queued_ns(&self) -> u64 {
        let mut text = [0; 96];
        let length = self
            .own_schedule
            .as_ref()
            .and_then(|file| file.read_at(&mut text, 0).ok())
            .unwrap_or(0);
        Schedule::parse(&text[..length]).map_or(0, |schedule| schedule.queued_ns)
    }
}

impl Drop for Stops {
    /// A request interrupts the thread's call even if we leave before the thread stops. Nobody
    /// would then repair the call, or know that it was cut.
    fn drop(&mut self) {
        let start = Instant::now();
        while !self.asked.is_empty() && start.elapsed() < LAST_STOPS {
            if self.next().is_some() {
                continue;
            }

            let is_alive = |tid: Tid| std::path::Path::new(&format!("/proc/{tid}")).exists();
            self.asked
                .retain(|&tid, _| sys::wait::peek(tid) != Some(Event::Exited) && is_alive(tid));
            std::thread::sleep(Duration::from_micros(100));
        }
    }
}
