//! The text report: deadlocks, a flat profile, locks, threads, and callers and callees.

use super::{Report, more};
use crate::profile::flat::{Flat, Row};
use crate::profile::names::Names;
use crate::profile::{CPU, Id, LOCK_WAIT, Profile, RUN_QUEUE, WALL, counters, locks, select};
use crate::text::{self, percent, printable, time};
use std::io::{Result, Write};

/// How many rows each part has at most.
const FUNCTIONS: usize = 40;
const LOCKS: usize = 5;
const THREADS: usize = 20;
const CALL_GRAPHS: usize = 15;
const RELATIVES: usize = 5;

pub fn write(report: &Report, out: &mut dyn Write) -> Result<()> {
    let (profile, names) = (
        report.profile,
        Names::new(report.profile, report.choices.full_names),
    );
    let sum = |metric| profile.sum(metric, &report.cells);
    writeln!(
        out,
        "Profile of {}: {:.2} s, {}",
        report.title(),
        profile.seconds(),
        text::count(profile.threads.len(), "thread")
    )?;
    method(profile, out)?;
    let (wall, cpu, queue, lock) = (sum(WALL), sum(CPU), sum(RUN_QUEUE), sum(LOCK_WAIT));
    let parts = [
        (cpu, "running"),
        (queue, "waiting for a CPU"),
        (lock, "waiting for locks"),
        (wall.saturating_sub(cpu + queue + lock), "in other waits"),
    ];
    let scope = if report.choices.filter.is_empty() {
        "Thread time"
    } else {
        "Thread time that passes the filters"
    };
    writeln!(
        out,
        "{scope}: {}",
        parts
            .map(|(value, what)| format!("{} {what}", time(value as f64)))
            .join(", ")
    )?;
    let is_worth_a_line =
        |&(end, value): &(&str, u64)| end != "root" && percent(value, wall) >= 0.05;
    for (end, value) in select::by_end(profile, &report.cells, WALL)
        .into_iter()
        .filter(is_worth_a_line)
    {
        writeln!(
            out,
            "{:.1}% of that time has no stack, or one that is cut: {}",
            percent(value, wall),
            printable(end)
        )?;
    }
    for cycle in &profile.deadlocks {
        writeln!(out, "\nDeadlock of {}", text::count(cycle.len(), "thread"))?;
        for stuck in cycle {
            let thread = &profile.threads[stuck.thread as usize];
            writeln!(
                out,
                "  LWP {} \"{}\" is {}",
                thread.tid,
                printable(&thread.name),
                printable(&stuck.description)
            )?;
            writeln!(out, "      in {}", names.gist(profile, stuck.stack, 1))?;
        }
    }
    super::heap::write(report, &names, out)?;
    let flat = Flat::new(&report.tree(&[report.metric], false));
    flat_profile(report, &flat, &names, out)?;
    for event in profile
        .events()
        .filter(|&event| event != report.metric)
        .map(|event| report.with_metric(event))
    {
        flat_profile(
            &event,
            &Flat::new(&event.tree(&[event.metric], false)),
            &names,
            out,
        )?;
    }
    contention(report, &names, out)?;
    if !profile.counters.is_empty() {
        writeln!(out, "\nCounters")?;
    }
    for (value, name, meaning) in counters::rows(profile, &report.choices.filter.threads(profile)) {
        writeln!(
            out,
            "{}",
            format!("{value:>18}  {name:<18} {meaning}").trim_end()
        )?;
    }
    threads(report, out)?;
    call_graph(report, &flat, &names, out)
}

/// How the run was sampled, and what that did to the target.
fn method(profile: &Profile, out: &mut dyn Write) -> Result<()> {
    write!(
        out,
        "Sampled at {:.1} Hz of {} asked for",
        profile.achieved_hz(),
        profile.run.rate_hz
    )?;
    if let Some(capture) = profile.capture {
        write!(out, "; running threads were read {}", capture.phrase())?;
    }
    if profile.lost_samples > 0 {
        write!(
            out,
            "; {} lost",
            text::count(profile.lost_samples as usize, "sample")
        )?;
    }
    writeln!(out)?;

    match profile.cut_calls.unwrap_or(0) {
        0 => Ok(()),
        cut => writeln!(
            out,
            "Our stops cut {} short",
            text::count(cut as usize, "system call")
        ),
    }
}

fn flat_profile(report: &Report, flat: &Flat, names: &Names, out: &mut dyn Write) -> Result<()> {
    if flat.total == 0 {
        return writeln!(out, "\nNo samples of {}", report.metric_name());
    }
    writeln!(
        out,
        "\nFlat profile of {}; percentages are of all {}",
        report.metric_name(),
        report.amount(flat.total as f64)
    )?;
    let Report {
        profile,
        cells,
        metric,
        ..
    } = report;
    if profile.events().contains(metric) {
        let cut = select::by_end(profile, cells, *metric)
            .into_iter()
            .filter(|&(end, _)| end != "root")
            .map(|(_, value)| value)
            .sum();
        let (kernel, lost) = (
            select::in_kernel(profile, cells, *metric),
            profile.lost_by_metric.get(metric).copied().unwrap_or(0),
        );
        let [kernel, cut] = [kernel, cut].map(|value| percent(value, flat.total));
        writeln!(
            out,
            "{kernel:.1}% in the kernel; {cut:.1}% with a cut stack; {} lost",
            text::count(lost as usize, "sample")
        )?;
    }
    writeln!(
        out,
        "{:>7} {:>10} {:>7} {:>10}  FUNCTION",
        "SELF%", "SELF", "TOTAL%", "TOTAL"
    )?;
    // Many small rows of self time must not push out the callers that hold most of the total.
    let mut totals: Vec<u64> = flat.rows.iter().map(|row| row.total).collect();
    totals.sort_unstable_by(|a, b| b.cmp(a));
    let large = totals.get(FUNCTIONS / 2).copied().unwrap_or(0);
    let room = FUNCTIONS
        - flat
            .rows
            .iter()
            .skip(FUNCTIONS / 2)
            .filter(|row| row.total > large)
            .count();
    let shown: Vec<&Row> = flat
        .rows
        .iter()
        .enumerate()
        .filter(|&(rank, row)| rank < room || row.total > large)
        .map(|(_, row)| row)
        .collect();
    for row in &shown {
        let [own, total] = [row.own, row.total].map(|value| {
            format!(
                "{:>6.1}% {:>10}",
                percent(value, flat.total),
                report.amount(value as f64)
            )
        });
        writeln!(
            out,
            "{own} {total}  {}{}",
            names.of(row.label),
            if row.guessed { " [guessed]" } else { "" }
        )?;
    }
    more(out, flat.rows.len(), shown.len(), "function")
}

fn contention(report: &Report, names: &Names, out: &mut dyn Write) -> Result<()> {
    let (profile, locks) = (report.profile, locks::locks(report.profile, &report.cells));
    if !locks.is_empty() {
        writeln!(
            out,
            "\nLocks, by time waited; percentages are of each lock's wait"
        )?;
    }
    for lock in locks.iter().take(LOCKS) {
        let title = profile.objects[lock.object as usize].title();
        writeln!(
            out,
            "  {}: {} waited, {:.2} waiters on average, {} at most",
            printable(&title),
            time(lock.wait_us as f64),
            lock.mean_waiters,
            lock.peak_waiters
        )?;
        for (role, stacks) in [("waiting in", &lock.waiters), ("held in", &lock.holders)] {
            let whole = stacks.iter().map(|(_, value)| value).sum();
            for (gist, value) in select::ranked(
                stacks
                    .iter()
                    .map(|&(stack, value)| (names.gist(profile, stack, 2), value)),
            )
            .into_iter()
            .take(3)
            {
                writeln!(out, "    {:>5.1}% {role:<10} {gist}", percent(value, whole))?;
            }
        }
    }
    more(out, locks.len(), LOCKS, "lock")
}

fn threads(report: &Report, out: &mut dyn Write) -> Result<()> {
    let profile = report.profile;
    let mut rows: Vec<_> = profile
        .threads
        .iter()
        .zip(select::by_thread(profile, &report.cells))
        .filter(|(_, values)| values[WALL as usize] > 0)
        .collect();
    rows.sort_by_key(|(_, values)| {
        std::cmp::Reverse(
            [CPU, RUN_QUEUE, LOCK_WAIT]
                .map(|metric| values[metric as usize])
                .iter()
                .sum::<u64>(),
        )
    });
    if !rows.is_empty() {
        writeln!(
            out,
            "\nThreads; percentages are of each thread's time\n{:>9} {:>10} {:>6} {:>6} {:>6} {:>9}  NAME",
            "LWP", "WALL", "CPU", "QUEUE", "LOCKS", "STOPPED"
        )?;
    }
    for (thread, values) in rows.iter().take(THREADS) {
        let wall = values[WALL as usize];
        let shares = [CPU, RUN_QUEUE, LOCK_WAIT]
            .map(|metric| format!("{:>5.1}%", percent(values[metric as usize], wall)));
        writeln!(
            out,
            "{:>9} {:>10} {} {:>9}  {}",
            thread.tid,
            time(wall as f64),
            shares.join(" "),
            time(thread.stopped_us as f64),
            printable(&thread.name)
        )?;
    }
    more(out, rows.len(), THREADS, "thread")
}

fn call_graph(report: &Report, flat: &Flat, names: &Names, out: &mut dyn Write) -> Result<()> {
    let mut rows: Vec<&Row> = flat.rows.iter().collect();
    rows.sort_by_key(|row| std::cmp::Reverse(row.total));
    if !rows.is_empty() {
        writeln!(
            out,
            "\nCallers (<) and callees (>), by total {}; a sampled profile knows no call counts",
            report.metric_name()
        )?;
    }
    let line = |out: &mut dyn Write, mark: &str, (label, value): (Id, u64)| {
        writeln!(
            out,
            "{:>6.1}% {:>10}  {mark}{}",
            percent(value, flat.total),
            report.amount(value as f64),
            names.of(label)
        )
    };
    for row in rows.into_iter().take(CALL_GRAPHS) {
        writeln!(out)?;
        flat.callers(row.label)
            .take(RELATIVES)
            .try_for_each(|caller| line(out, "  < ", caller))?;
        line(out, "", (row.label, row.total))?;
        flat.callees(row.label)
            .take(RELATIVES)
            .try_for_each(|callee| line(out, "  > ", callee))?;
    }
    Ok(())
}
