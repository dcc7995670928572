//! Checking that a borrowed thread is back at its own work.
//!
//! The thread is not traced on its way back: a tracee is woken even by signals that it ignores,
//! which would make its own call fail. So the evidence is what `/proc` shows.

use super::Error;
use super::moment::schedule;
use crate::sys::Tid;
use crate::target::Process;
use std::time::{Duration, Instant};

const PATIENCE: Duration = Duration::from_secs(10);
/// Far more CPU time than the way back takes.
const ENOUGH_CPU_NS: u64 = 1_000_000;
/// How long a running thread must live on where its CPU time is not shown.
const ENOUGH_TIME: Duration = Duration::from_millis(100);
const POLL_INTERVAL: Duration = Duration::from_micros(100);

/// The signals that a fault in our code, or a forbidden call, would end a process with.
const FAULTS: [(i32, &str); 6] = [
    (libc::SIGSEGV, "SIGSEGV"),
    (libc::SIGBUS, "SIGBUS"),
    (libc::SIGILL, "SIGILL"),
    (libc::SIGFPE, "SIGFPE"),
    (libc::SIGTRAP, "SIGTRAP"),
    (libc::SIGSYS, "SIGSYS"),
];

/// Waits for a thread that has done our work, and will not sleep again before it is back.
pub fn await_comeback(process: &Process, tid: Tid) -> Result<(), Error> {
    let start = Instant::now();
    let cpu_time = || schedule(process, tid).map(|schedule| schedule.running_ns);
    let cpu_time_at_first = cpu_time();

    while start.elapsed() < PATIENCE {
        let is_asleep = process.stat(tid).is_some_and(|stat| stat.state == 'S');
        let has_run = match cpu_time_at_first.zip(cpu_time()) {
            Some((first, now)) => now.saturating_sub(first) >= ENOUGH_CPU_NS,
            None => start.elapsed() >= ENOUGH_TIME,
        };

        // A thread that dies runs and sleeps too, so this comes after the evidence.
        if is_dying(process, tid) {
            // A fault takes the whole process with it. A thread that ends alone has come back and
            // finished its work.
            return if lives_on(process) {
                Ok(())
            } else {
                Err(cause_of_death(process, tid))
            };
        }
        if is_asleep || has_run {
            return Ok(());
        }
        std::thread::sleep(POLL_INTERVAL.max(start.elapsed() / 10));
    }

    Err(Error::ThreadLost(format!(
        "its borrowed thread {tid} has not been seen to come back in {} s: it is stopped, or gets no CPU",
        PATIENCE.as_secs()
    )))
}

/// Fails if a thread that has not yet done our work has ended.
pub fn check_alive(process: &Process, tid: Tid) -> Result<(), Error> {
    if !is_dying(process, tid) {
        return Ok(());
    }
    if !lives_on(process) {
        return Err(cause_of_death(process, tid));
    }

    Err(Error::ThreadLost(format!(
        "its borrowed thread {tid} did not come back: it ended, as by a seccomp filter or by another thread's exec"
    )))
}

fn is_dying(process: &Process, tid: Tid) -> bool {
    let flags = (libc::PF_SIGNALED | libc::PF_DUMPCORE) as u64;
    process
        .stat(tid)
        .is_none_or(|stat| stat.is_exiting() || stat.flags & flags != 0)
}

/// The other threads of a process that is ending have a `SIGKILL` pending until they get a CPU.
fn lives_on(process: &Process) -> bool {
    let is_spared = |tid: Tid| {
        let pending = process
            .status(tid)
            .and_then(|status| u64::from_str_radix(status.words("SigPnd").next()?, 16).ok());
        pending.is_none_or(|signals| signals >> (libc::SIGKILL - 1) & 1 == 0)
            && !is_dying(process, tid)
    };

    // The thread that faults is marked a moment before it tells the others.
    std::thread::sleep(Duration::from_millis(2));
    process.live_threads().into_iter().any(is_spared)
}

fn cause_of_death(process: &Process, tid: Tid) -> Error {
    let Some(status) = await_exit_status(process) else {
        return Error::ThreadLost(format!(
            "it ended before its borrowed thread {tid} was seen to come back, and rtop could not tell whether the \
             injection was the cause"
        ));
    };

    match FAULTS
        .iter()
        .find(|&&(signal, _)| libc::WIFSIGNALED(status) && libc::WTERMSIG(status) == signal)
    {
        Some((_, name)) => Error::ThreadLost(format!(
            "its borrowed thread {tid} did not come back: the process was killed by {name}, probably because of the \
             injection"
        )),
        None => Error::Gone,
    }
}

/// `None` if its parent has collected it first.
fn await_exit_status(process: &Process) -> Option<i32> {
    let start = Instant::now();
    while start.elapsed() < PATIENCE {
        // The state is the first field after the name, and the status is the 50th.
        let text = String::from_utf8_lossy(&process.read_thread_file(process.pid(), "stat").ok()?)
            .into_owned();
        let mut fields = text.rsplit_once(')')?.1.split_ascii_whitespace();
        if fields.next()? == "Z" {
            return fields.nth(48)?.parse().ok();
        }
        std::thread::sleep(POLL_INTERVAL);
    }
    None
}
