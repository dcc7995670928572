//! Learning with one system call that none of a process's long-sleeping threads has run, where no
//! record would tell.
//!
//! A thread is *dormant* if it is not due, and a *sweep* looks at all such threads of a process.
//! The process's CPU clock is the sum of its threads', to the nanosecond. If that clock has grown
//! by exactly what the due threads have used, the dormant ones have used nothing, and the sweep is
//! skipped. A process with few dormant threads is swept without this check.

use super::roster::{Dormancy, Roster};
use crate::budget::CpuTimer;
use crate::capture::Capturer;
use crate::model::Nanos;
use crate::sys::{self, Tid};
use log::trace;

/// With fewer dormant threads, looking at each is about as cheap.
const MIN_DORMANT: usize = 32;
/// Checking the clock reads each due thread too, which costs about as much as so many looks.
const LOOKS_FOR_A_DUE_THREAD: usize = 4;
/// How often the clock is tried while the due threads keep running.
const CLOCK_ATTEMPTS: usize = 3;
/// The kernel adds up every thread to read the clock. That may take one part in this many of a CPU.
const CLOCK_SHARE: u64 = 200;
/// The same for looking at every thread, once the clock has shown that one has run.
const SWEEP_SHARE: u64 = 20;

/// The threads of a process that may have run though they are not due. The caller must look at all
/// of them, and then call [`charge_sweep`].
pub fn threads_to_sweep(roster: &mut Roster, pid: Tid, capturer: &mut Capturer) -> Vec<Tid> {
    let Some(followed) = roster.processes.get_mut(&pid) else {
        return Vec::new();
    };
    let timer = CpuTimer::start();
    let (due, dormant): (Vec<Tid>, Vec<Tid>) = followed
        .tids
        .iter()
        .partition(|tid| roster.due.contains(tid));
    if dormant.len() < MIN_DORMANT + LOOKS_FOR_A_DUE_THREAD * due.len() {
        return dormant;
    }

    let dormant_threads = dormant.iter().filter_map(|tid| roster.threads.get(tid));
    let of_dormant: Nanos = dormant_threads.map(|thread| thread.cpu_time).sum();
    let unaccounted =
        (0..CLOCK_ATTEMPTS).find_map(|_| unaccounted_time(pid, &due, of_dormant, capturer));
    let dormancy = &mut followed.dormancy;
    dormancy.budget.charge(timer, CLOCK_SHARE);

    let has_none_run = unaccounted.is_some() && dormancy.unaccounted.contains(&unaccounted);
    if has_none_run {
        dormancy.unaccounted = [unaccounted; 2];
        return Vec::new();
    }

    trace!(
        "one of the {} dormant threads of process {pid} may have run",
        dormant.len()
    );
    dormancy.unaccounted = [unaccounted, dormancy.unaccounted[0]];
    dormant
}

/// The process's CPU clock, less the present CPU time of its due threads and less `of_dormant`.
/// `None` if the clock cannot be read, or if a due thread's CPU time changed during the reads,
/// since the difference is then not exact.
fn unaccounted_time(
    pid: Tid,
    due: &[Tid],
    of_dormant: Nanos,
    capturer: &mut Capturer,
) -> Option<Nanos> {
    let mut read_due = || -> Nanos {
        due.iter()
            .filter_map(|&tid| capturer.cpu_time_ns(tid))
            .sum()
    };

    let of_due = read_due();
    let of_process = sys::clock::of_process(pid)?.as_nanos() as Nanos;
    let is_exact = read_due() == of_due;
    is_exact.then(|| of_process.wrapping_sub(of_due + of_dormant))
}

/// Puts the next sweep off, after one of so many threads. A small one is free.
pub fn charge_sweep(dormancy: &mut Dormancy, threads: usize, sweep: CpuTimer) {
    if threads >= MIN_DORMANT {
        dormancy.budget.charge(sweep, SWEEP_SHARE);
    }
}
