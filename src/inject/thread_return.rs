//! Checking that a borrowed thread is back at its own work.
//!
//! The thread is not traced on its way back: a tracee is woken even by signals that it ignores,
//! which would make its own call fail. So the evidence is what `/proc` shows.

use super::Error;
use super::moment::schedule;
use crate::sys::Tid;
use crate::target::Process;
use std::time::{Duration, Instant};

/// How long we wait for a thread to come back, and for a dying process to end.
const TIMEOUT: Duration = Duration::from_secs(10);
/// Far more CPU time than the way back takes.
const ENOUGH_CPU_NS: u64 = 1_000_000;
/// The same for a thread that still blocks all signals, as it does in our code. Its own code rarely
/// does, and its CPU time can jump: it is booked late, and may include a hypervisor's.
const ENOUGH_CPU_WHILE_MASKED_NS: u64 = 100_000_000;
/// How long a running thread must live on where its CPU time is not shown.
const ENOUGH_TIME: Duration = Duration::from_millis(100);
const POLL_INTERVAL: Duration = Duration::from_micros(100);
/// A thread that faults is marked as dying a moment before it tells the others. This covers that.
const FAULT_SPREAD_TIME: Duration = Duration::from_millis(2);

/// The signals that a fault in our code, or a forbidden call, would end a process with.
const FAULTS: [(i32, &str); 6] = [
    (libc::SIGSEGV, "SIGSEGV"),
    (libc::SIGBUS, "SIGBUS"),
    (libc::SIGILL, "SIGILL"),
    (libc::SIGFPE, "SIGFPE"),
    (libc::SIGTRAP, "SIGTRAP"),
    (libc::SIGSYS, "SIGSYS"),
];

/// Waits until a thread that has done our work is back at its own.
///
/// Nothing on the way back sleeps or takes long. So the thread is back once it sleeps, or has used
/// some CPU time.
pub fn await_return(process: &Process, tid: Tid) -> Result<(), Error> {
    let start = Instant::now();
    let cpu_time = || schedule(process, tid).map(|schedule| schedule.running_ns);
    let cpu_time_at_first = cpu_time();

    while start.elapsed() < TIMEOUT {
        let is_asleep = process.stat(tid).is_some_and(|stat| stat.state == 'S');
        let enough_cpu = if blocks_all_signals(process, tid) {
            ENOUGH_CPU_WHILE_MASKED_NS
        } else {
            ENOUGH_CPU_NS
        };
        let has_run = match cpu_time_at_first.zip(cpu_time()) {
            Some((first, now)) => now.saturating_sub(first) >= enough_cpu,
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
        "its borrowed thread {tid} has not been seen to come back in {} s: \
         it is stopped, or gets no CPU",
        TIMEOUT.as_secs()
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
        "its borrowed thread {tid} did not come back: \
         it ended, as by a seccomp filter or by another thread's exec"
    )))
}

fn is_dying(process: &Process, tid: Tid) -> bool {
    const KILLED: u64 = (libc::PF_SIGNALED | libc::PF_DUMPCORE) as u64;

    let Some(stat) = process.stat(tid) else {
        return true;
    };
    stat.is_exiting() || stat.flags & KILLED != 0
}

/// Whether the process goes on, although one of its threads is dying.
fn lives_on(process: &Process) -> bool {
    std::thread::sleep(FAULT_SPREAD_TIME);

    // The other threads of a process that is ending have a `SIGKILL` pending until they get a CPU.
    let is_spared = |tid: Tid| !has_kill_pending(process, tid) && !is_dying(process, tid);
    process.live_threads().into_iter().any(is_spared)
}

fn has_kill_pending(process: &Process, tid: Tid) -> bool {
    let pending = process.status(tid).and_then(|it| it.signals("SigPnd"));
    pending.is_some_and(|signals| signals & bit_of(libc::SIGKILL) != 0)
}

/// Two signals cannot be blocked, and the kernel unblocks that of a fault as it sends it.
fn blocks_all_signals(process: &Process, tid: Tid) -> bool {
    let unblockable = bit_of(libc::SIGKILL) | bit_of(libc::SIGSTOP);
    let exempt = (FAULTS.iter()).fold(unblockable, |set, (signal, _)| set | bit_of(*signal));

    let blocked = process.status(tid).and_then(|it| it.signals("SigBlk"));
    blocked.is_some_and(|signals| signals | exempt == u64::MAX)
}

fn bit_of(signal: i32) -> u64 {
    1 << (signal - 1)
}

/// The error for a process that has ended while we had borrowed this thread.
fn cause_of_death(process: &Process, tid: Tid) -> Error {
    let Some(status) = await_exit_status(process) else {
        return Error::ThreadLost(format!(
            "it ended before its borrowed thread {tid} was seen to come back, \
             and rtop could not tell whether the injection was the cause"
        ));
    };

    match fault_name(status) {
        Some(name) => Error::ThreadLost(format!(
            "its borrowed thread {tid} did not come back: \
             the process was killed by {name}, probably because of the injection"
        )),
        None => Error::Gone,
    }
}

/// The name of the signal in an exit status, if it is one of the [`FAULTS`].
fn fault_name(status: i32) -> Option<&'static str> {
    if !libc::WIFSIGNALED(status) {
        return None;
    }
    let (_, name) = FAULTS
        .iter()
        .find(|(signal, _)| *signal == libc::WTERMSIG(status))?;
    Some(name)
}

/// The status of a dying process, as `wait` would give it. `None` if its parent has collected it
/// first.
fn await_exit_status(process: &Process) -> Option<i32> {
    /// The number of fields between `state` and `exit_code` in proc_pid_stat(5).
    const BEFORE_EXIT_CODE: usize = 48;

    let start = Instant::now();
    while start.elapsed() < TIMEOUT {
        let stat = process
            .read_thread_file(process.pid(), "stat")
            .inspect_err(|error| log::debug!("cannot read the target's exit status: {error}"))
            .ok()?;
        let stat = String::from_utf8_lossy(&stat);
        let (_, after_name) = stat.rsplit_once(')')?;

        let mut fields = after_name.split_ascii_whitespace();
        let state = fields.next()?;
        if state == "Z" {
            return fields.nth(BEFORE_EXIT_CODE)?.parse().ok();
        }
        std::thread::sleep(POLL_INTERVAL);
    }
    None
}
