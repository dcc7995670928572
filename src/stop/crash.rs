//! Waiting for a process to crash, and holding it at that instant.
//!
//! We are the tracer of every thread meanwhile. So a thread stops for each signal and for each
//! thread that it starts, and we let it go on at once. A signal that the program ignores would not
//! even have woken it without us, so the call that such a signal interrupts is repaired.

use super::stopped::{Stopped, repair_call};
use super::tracer::{CHECK_INTERVAL, Watchdog, trace};
use crate::model::ending::Ending;
use crate::sys::ptrace::{self, Cause};
use crate::sys::signal::{self, Blocked};
use crate::sys::{self, Tid};
use crate::target::{Crashed, FatalSignal, Process, SavedThread, Status, why_not_stoppable};
use crate::{Error, Result};
use rustc_hash::FxHashSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// How long we wait for the other threads to stop after the crash.
const STOP_DEADLINE: Duration = Duration::from_secs(1);
const POLL_INTERVAL: Duration = Duration::from_millis(1);
/// A process ignores these unless it has a handler for them.
const IGNORED_BY_DEFAULT: [i32; 4] = [libc::SIGCHLD, libc::SIGCONT, libc::SIGURG, libc::SIGWINCH];

/// How a wait for a crash has ended.
pub enum Outcome<T> {
    /// This is what was read of the process before it died.
    Crashed(T),
    /// The process has ended in another way.
    Ended(Ending),
    /// A signal has told us to give up. The process goes on as if we had not been there.
    Interrupted,
}

/// Waits until the process gets a signal that would end it with a core, and has `read` read it. The
/// process then gets its signal. `on_watch` is called once no such signal can be missed.
pub fn watch<T: Send + 'static>(
    process: Arc<Process>,
    on_watch: impl FnOnce() + Send + 'static,
    read: impl FnOnce(Process) -> T + Send + 'static,
) -> Result<Outcome<T>> {
    let _signals = Blocked::while_tracing();
    trace(process.pid(), move |watchdog| {
        let watch = Watch { process, watchdog };
        watch.seize_all()?;

        // A full pipe must not keep us from the threads that stop.
        spawn(on_watch)?;
        match watch.pass_signals() {
            Outcome::Crashed(signal) => watch.hold_and_read(signal, read),
            Outcome::Ended(ending) => Ok(Outcome::Ended(ending)),
            Outcome::Interrupted => Ok(Outcome::Interrupted),
        }
    })?
}

fn spawn<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<std::thread::JoinHandle<T>> {
    let thread = std::thread::Builder::new().spawn(work);
    thread.map_err(Error::io("cannot start a thread"))
}

/// What the process does with a signal.
#[derive(PartialEq)]
enum Disposition {
    Handled,
    Ignored,
    Default,
}

struct Watch {
    process: Arc<Process>,
    watchdog: Arc<Watchdog>,
}

impl Watch {
    /// The threads are listed until there is no new one, since one that is not seized yet can start
    /// another.
    fn seize_all(&self) -> Result<()> {
        let mut tried = FxHashSet::default();
        loop {
            let mut tids = self.process.live_threads();
            tids.retain(|&tid| tried.insert(tid));
            if tids.is_empty() {
                break;
            }

            let mut has_seized = false;
            for tid in tids {
                has_seized |= self.seize(tid)?;
            }
            if !has_seized {
                break;
            }
        }

        for &tid in &tried {
            self.watchdog.stop_reaping(tid);
        }
        Ok(())
    }

    /// Returns false for a thread that has exited, or that a seized one has started.
    fn seize(&self, tid: Tid) -> Result<bool> {
        self.watchdog.beat();
        let Err(error) = ptrace::seize_with_offspring(tid) else {
            if tid != self.process.pid() {
                self.watchdog.start_reaping(tid);
            }
            return Ok(true);
        };

        let status = self.process.status(tid);
        let tracer = status.and_then(|status| status.number::<Tid>("TracerPid"));
        let is_alive = self.process.stat(tid).is_some_and(|it| !it.is_exiting());
        if !is_alive || tracer == Some(sys::own::tid()) {
            return Ok(false);
        }

        let pid = self.process.pid();
        Err(match why_not_stoppable(&self.process, tid) {
            Some(refusal) => Error::Refused { pid, refusal },
            None => Error::io(format!("cannot trace process {pid}"))(error),
        })
    }

    /// Lets the threads go on from each of their stops, until one has a fatal signal.
    fn pass_signals(&self) -> Outcome<FatalSignal> {
        let awaited = [&signal::ENDING[..], &[libc::SIGCHLD]].concat();
        loop {
            self.watchdog.beat();
            let found = sys::wait::peek_any();
            match found {
                Some((tid, Some(status))) => {
                    sys::wait::reap(tid);
                    if tid == self.process.pid() {
                        return Outcome::Ended(Ending(Some(status)));
                    }
                }
                Some((tid, None)) => {
                    if let Some(signal) = self.pass_stop(tid) {
                        return Outcome::Crashed(signal);
                    }
                }
                // A main thread that had exited before we came tells us nothing.
                None if self.process.thread_count() == 0 => return Outcome::Ended(Ending(None)),
                None => {}
            }

            let timeout = found.map_or(CHECK_INTERVAL, |_| Duration::ZERO);
            if signal::take(&awaited, timeout).is_some_and(|it| it.signal != libc::SIGCHLD) {
                return Outcome::Interrupted;
            }
        }
    }

    /// Lets a thread go on, unless it has a fatal signal.
    fn pass_stop(&self, tid: Tid) -> Option<FatalSignal> {
        let result = match ptrace::stop_cause(tid)? {
            Cause::JobControl => ptrace::listen(tid),
            Cause::Clone => ptrace::resume(tid, 0),
            // It is a new process, which was started in the way of a thread.
            Cause::Trap if self.process.stat(tid).is_none() => ptrace::detach(tid, 0),
            Cause::Trap => {
                repair_call(tid);
                ptrace::resume(tid, 0)
            }
            Cause::Signal { number, code, word } => {
                let disposition = self.disposition(tid, number);
                if disposition == Disposition::Default
                    && let Some(mut signal) = FatalSignal::new(number, tid)
                {
                    signal.explain(code, word);
                    if !self.is_immune_to(signal, code) {
                        return Some(signal);
                    }
                    repair_call(tid);
                }

                if disposition == Disposition::Ignored {
                    repair_call(tid);
                }
                ptrace::resume(tid, number)
            }
        };

        if let Err(error) = result {
            log::debug!("cannot let thread {tid} go on: {error}");
        }
        None
    }

    fn disposition(&self, tid: Tid, number: i32) -> Disposition {
        let status = self.process.status(tid);
        let is_in = |set| {
            status
                .as_ref()
                .is_some_and(|it| has_signal(it, set, number))
        };

        if is_in("SigCgt") {
            Disposition::Handled
        } else if is_in("SigIgn") || IGNORED_BY_DEFAULT.contains(&number) {
            Disposition::Ignored
        } else {
            Disposition::Default
        }
    }

    /// The first process of a container cannot be killed by the signals that others send it.
    fn is_immune_to(&self, signal: FatalSignal, code: i32) -> bool {
        const FIRST: Option<Tid> = Some(1);
        let is_sent = code <= libc::SI_USER;
        is_sent && signal.sender != FIRST && self.process.own_tid(self.process.pid()) == FIRST
    }

    fn hold_and_read<T: Send + 'static>(
        &self,
        signal: FatalSignal,
        read: impl FnOnce(Process) -> T + Send + 'static,
    ) -> Result<Outcome<T>> {
        // The calls that these last stops cut never return, so they are not reported. The crashed
        // thread is the first to be let go, so that the others get no further.
        let cuts = super::cuts::take_new();
        let mut held = vec![Stopped::new(
            signal.tid,
            signal.number,
            Instant::now(),
            &self.watchdog,
        )];
        held.extend(self.stop_others(signal.tid));
        super::cuts::replace_new(cuts);

        let threads = held.iter().filter_map(saved).collect();
        let process = Process::of_crashed(Crashed { signal, threads })?;
        let reader = spawn(move || read(process))?;
        while !reader.is_finished() {
            self.watchdog.beat();
            if signal::take(&signal::ENDING, POLL_INTERVAL).is_some() {
                return Ok(Outcome::Interrupted);
            }
        }

        drop(held);
        match reader.join() {
            Ok(value) => Ok(Outcome::Crashed(value)),
            Err(panic) => std::panic::resume_unwind(panic),
        }
    }

    fn stop_others(&self, crashed: Tid) -> Vec<Stopped> {
        let mut pending = self.process.live_threads();
        pending.retain(|&tid| tid != crashed && ptrace::interrupt(tid).is_ok());

        let began = Instant::now();
        let mut held = Vec::new();
        while !pending.is_empty() && began.elapsed() < STOP_DEADLINE {
            pending.retain(|&tid| {
                let signal = match ptrace::stop_cause(tid) {
                    Some(Cause::Signal { number, .. }) => number,
                    Some(_) => 0,
                    None => return true,
                };
                held.push(Stopped::new(tid, signal, began, &self.watchdog));
                false
            });
            std::thread::sleep(POLL_INTERVAL);
        }
        held
    }
}

/// Whether a set of signals in a thread's `status` has this one.
fn has_signal(status: &Status, set: &str, number: i32) -> bool {
    let mask = status.words(set).next();
    let mask = mask.and_then(|mask| u128::from_str_radix(mask, 16).ok());
    mask.is_some_and(|mask| (mask << 1).checked_shr(number as u32).unwrap_or(0) & 1 == 1)
}

fn saved(stopped: &Stopped) -> Option<(Tid, SavedThread)> {
    let thread = SavedThread {
        registers: stopped.registers?,
        other_registers: stopped.other_registers()?,
        returning: stopped.returning,
    };
    Some((stopped.tid, thread))
}
