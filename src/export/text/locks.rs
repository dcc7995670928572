//! The locks' parts of the text report: deadlocks, orders that can deadlock, contention and counts.

use super::parts::{thread_title, write_omitted, write_stack};
use crate::analysis::names::Names;
use crate::analysis::{locks, sums};
use crate::export::Selection;
use crate::profile::{Deadlock, Profile};
use crate::text::{self, fine_time, percent, printable, time};
use std::cmp::Reverse;
use std::io::{Result, Write};

/// How many rows each part has at most.
const LOCKS: usize = 5;
const COUNTED_LOCKS: usize = 10;
const STACKS_OF_LOCK: usize = 3;

pub fn write_deadlocks(profile: &Profile, names: &Names, out: &mut dyn Write) -> Result<()> {
    for Deadlock { cycle, is_likely } in &profile.waits.deadlocks {
        let verdict = if *is_likely {
            "Likely deadlock"
        } else {
            "Deadlock"
        };
        writeln!(out, "\n{verdict} of {}", text::count(cycle.len(), "thread"))?;
        for stuck in cycle {
            let thread = thread_title(&profile.threads[stuck.thread]);
            writeln!(out, "  {thread} is {}", printable(&stuck.description))?;
            writeln!(
                out,
                "      in {}",
                names.brief_stack(profile, stuck.stack, 1)
            )?;
        }
    }
    Ok(())
}

pub fn write_contended(selection: &Selection, names: &Names, out: &mut dyn Write) -> Result<()> {
    let profile = selection.profile;
    let mut locks = locks::locks(profile, &selection.cells);
    locks.retain(|lock| lock.wait_us > 0);
    if locks.is_empty() {
        return Ok(());
    }

    writeln!(
        out,
        "\nLocks, by time waited; percentages are of each lock's wait"
    )?;
    for lock in locks.iter().take(LOCKS) {
        writeln!(
            out,
            "  {}: {} waited, {:.2} waiters on average, {} at most",
            printable(&profile.waits.objects[lock.object].title()),
            time(lock.wait_us as f64),
            lock.mean_waiters,
            lock.peak_waiters
        )?;

        for (role, stacks) in [("waiting in", &lock.waiters), ("held in", &lock.holders)] {
            let whole = stacks.iter().map(|(_, time)| time).sum();
            let brief = stacks.iter().map(|&(stack, time)| {
                let is_likely = profile.code.is_of_likely_holder(stack);
                let role = if is_likely { "likely held in" } else { role };
                ((role, names.brief_stack(profile, stack, 2)), time)
            });
            for ((role, stack), time) in sums::ranked(brief).into_iter().take(STACKS_OF_LOCK) {
                writeln!(out, "    {:>5.1}% {role:<10} {stack}", percent(time, whole))?;
            }
        }
    }
    write_omitted(locks.len(), LOCKS, "lock", out)
}

pub fn write_orders(profile: &Profile, names: &Names, out: &mut dyn Write) -> Result<()> {
    let Some(check) = &profile.lock_check else {
        return Ok(());
    };

    for cycle in &check.cycles {
        let locks = locks::describe_cycle(profile, cycle);
        writeln!(out, "\nLock order: {}", printable(&locks))?;
        for edge in cycle {
            writeln!(out, "  {}", printable(&locks::describe_edge(profile, edge)))?;
            write_stack(profile, names, edge.site.stack, out)?;
        }
    }

    if check.cycles.is_empty() && check.counts.is_empty() {
        writeln!(
            out,
            "\nCould not tell the order of locks: none of pthread's was taken, and those of Rust and \
             Go are not checked"
        )?;
    } else if check.cycles.is_empty() {
        writeln!(out, "\nNo order of locks that can deadlock was seen")?;
    }
    for gap in &check.gaps {
        writeln!(out, "  Of the locks, {}", printable(gap))?;
    }
    Ok(())
}

pub fn write_counted(profile: &Profile, out: &mut dyn Write) -> Result<()> {
    let mut counted = Vec::from_iter(profile.lock_check.iter().flat_map(|it| &it.counts));
    counted.sort_by_key(|(_, counts)| Reverse((counts.held, counts.acquisitions)));
    if counted.is_empty() {
        return Ok(());
    }

    writeln!(out, "\nLocks, by time held")?;
    writeln!(
        out,
        "{:>13} {:>10} {:>10} {:>10}  LOCK",
        "TAKEN", "HELD", "MEAN", "LONGEST"
    )?;
    for &(&lock, counts) in counted.iter().take(COUNTED_LOCKS) {
        let [held, mean, longest] = match counts.hold_times() {
            Some((held, longest)) => [held, held / counts.timed, longest].map(fine_time),
            None => ["-"; 3].map(String::from),
        };
        let taken = text::thousands(counts.acquisitions);
        let title = profile.waits.objects[lock].title();
        write!(
            out,
            "{taken:>13} {held:>10} {mean:>10} {longest:>10}  {}",
            printable(&title)
        )?;

        match counts.acquisitions.saturating_sub(counts.timed) {
            0 => writeln!(out)?,
            untimed => writeln!(out, "; {} not timed", text::thousands(untimed))?,
        }
    }
    write_omitted(counted.len(), COUNTED_LOCKS, "lock", out)
}
