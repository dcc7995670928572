//! Learning with one system call that none of a process's long-sleeping threads has run, where no
//! record would tell.
//!
//! The process's CPU clock is the sum of its threads', to the nanosecond. If it has grown by
//! exactly what the threads that we look at have used, the others have used nothing.

use super::budget::Expense;
use super::roster::{Dormancy, Roster};
use crate::capture::Capturer;
use crate::sys::{self, Tid};

/// With fewer dormant threads, looking at each is about as cheap.
const MIN_DORMANT: usize = 32;
/// The kernel adds up every thread to read the clock. That may take one part in this many of a CPU.
const CLOCK_SHARE: u64 = 200;
/// The same for looking at every thread, once the clock has shown that one has run.
const SWEEP_SHARE: u64 = 20;

/// The threads of a member that may have run though they are not due. The caller must look at all
/// of them, and then call [`end_sweep`].
pub fn suspects(roster: &mut Roster, pid: Tid, capturer: &mut Capturer) -> Vec<Tid> {
    let Some(member) = roster.members.get_mut(&pid) else {
        return Vec::new();
    };
    let expense = Expense::begin();
    let (due, dormant): (Vec<Tid>, Vec<Tid>) =
        member.tids.iter().partition(|tid| roster.due.contains(tid));
    if dormant.len() < MIN_DORMANT + 4 * due.len() {
        return dormant;
    }

    let of_dormant: u64 = dormant
        .iter()
        .filter_map(|tid| roster.threads.get(tid))
        .map(|thread| thread.booked)
        .sum();
    let mut of_due = || {
        due.iter()
            .filter_map(|&tid| capturer.booked_ns(tid))
            .sum::<u64>()
    };
    // The sum is exact only if none of its terms changed while it was taken.
    let measure = |_| {
        let (before, all) = (of_due(), sys::clock::of_process(pid)?.as_nanos() as u64);
        (of_due() == before).then(|| all.wrapping_sub(before + of_dormant))
    };
    let unaccounted = (0..3).find_map(measure);

    let dormancy = &mut member.dormancy;
    dormancy.budget.charge(expense, CLOCK_SHARE);
    if unaccounted.is_some() && dormancy.unaccounted.contains(&unaccounted) {
        dormancy.unaccounted = [unaccounted; 2];
        return Vec::new();
    }
    dormancy.unaccounted = [unaccounted, dormancy.unaccounted[0]];
    dormant
}

pub fn end_sweep(dormancy: &mut Dormancy, threads: usize, expense: Expense) {
    if threads >= MIN_DORMANT {
        dormancy.budget.charge(expense, SWEEP_SHARE);
    }
}
