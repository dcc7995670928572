//! The text report: findings, probes and where the time went, then the method, stalls, deadlocks, the heap,
//! flat profiles, locks, counters, threads, and callers and callees.

mod answer;
pub mod diff;
mod functions;
mod heap;
mod locks;
mod parts;
mod probes;
mod programs;
mod tasks;

use super::Selection;
use crate::analysis::counters::{self, CounterRow};
use crate::analysis::flat::Flat;
use crate::analysis::names::Names;
use crate::analysis::sums;
use crate::analysis::threads::{self, IoWaits};
use crate::model::metric::{CPU, LOCK_WAIT, RUN_QUEUE, WALL};
use crate::profile::Profile;
use crate::text::{self, percent, printable, time};
use answer::Answer;
use parts::write_omitted;
use std::cmp::Reverse;
use std::io::{Result, Write};

/// How many threads are listed.
const THREADS: usize = 20;
/// A smaller percentage would be shown as 0.0.
const MIN_PERCENT: f64 = 0.05;

pub fn write(selection: &Selection, out: &mut dyn Write) -> Result<()> {
    let profile = selection.profile;
    let names = Names::new(profile, selection.name_style());

    if profile.run.is_of_many {
        return write_of_many(selection, &names, out);
    }

    let threads = text::count(profile.real_threads().count(), "thread");
    let seconds = profile.seconds();
    write!(
        out,
        "Profile of {}: {seconds:.2} s, {threads}",
        selection.title()
    )?;
    match profile.ending() {
        Some(ending) => writeln!(out, "; it {ending}")?,
        None => writeln!(out)?,
    }

    let answer = Answer::new(selection);
    answer.write_findings(out)?;
    probes::write(selection, out)?;
    answer.write_where_time_went(out)?;
    writeln!(out)?;
    write_method(profile, out)?;
    write_cut_stacks(selection, out)?;
    write_holdings(profile, out)?;

    answer.write_stalls(out)?;
    locks::write_deadlocks(profile, &names, out)?;
    locks::write_orders(profile, &names, out)?;
    tasks::write(profile, out)?;
    heap::write(selection, &names, out)?;

    let flat = Flat::new(&selection.tree());
    functions::write_flat_profile(selection, &flat, &names, out)?;
    for metric in profile
        .metrics
        .events()
        .filter(|&event| event != selection.metric)
    {
        let event = selection.with_metric(metric);
        functions::write_flat_profile(&event, &Flat::new(&event.tree()), &names, out)?;
    }

    locks::write_contended(selection, &names, out)?;
    locks::write_counted(profile, out)?;
    write_counters(selection, out)?;
    write_threads(selection, out)?;
    functions::write_call_graph(selection, &flat, &names, out)
}

/// The report on a run of many processes, which has only their CPU time.
fn write_of_many(selection: &Selection, names: &Names, out: &mut dyn Write) -> Result<()> {
    let profile = selection.profile;
    let (seconds, cpu) = (profile.seconds(), selection.sum(CPU));
    writeln!(
        out,
        "Profile of {}: {seconds:.2} s, {}{} on a CPU ({:.2} CPUs)",
        selection.title(),
        if profile.quality.lost_samples > 0 {
            "at least "
        } else {
            ""
        },
        time(cpu as f64),
        cpu as f64 / profile.duration().max(1) as f64
    )?;

    Answer::new(selection).write_findings(out)?;
    programs::write(selection, out)?;
    writeln!(
        out,
        "\nBlocked time is not measured here; `rtop PID` has it for one process"
    )?;
    write_method(profile, out)?;
    write_cut_stacks(selection, out)?;

    let flat = Flat::new(&selection.tree());
    functions::write_flat_profile(selection, &flat, names, out)?;
    functions::write_call_graph(selection, &flat, names, out)
}

/// Tells how the run was sampled, and what that did to the target.
fn write_method(profile: &Profile, out: &mut dyn Write) -> Result<()> {
    let quality = &profile.quality;
    let achieved = profile.achieved_hz();
    write!(
        out,
        "Sampled at {achieved:.1} Hz of {} asked for",
        profile.run.rate_hz
    )?;
    if let Some(capture) = quality.capture {
        write!(out, "; running threads were read {}", capture.phrase())?;
    }
    if quality.lost_samples > 0 {
        write!(
            out,
            "; {} lost",
            text::count(quality.lost_samples as usize, "sample")
        )?;
    }
    writeln!(out)?;

    if let Some(cut @ 1..) = quality.cut_calls {
        writeln!(
            out,
            "Our stops cut {} short",
            text::count(cut as usize, "system call")
        )?;
    }
    Ok(())
}

/// Tells how much of the chosen metric lacks a whole stack.
fn write_cut_stacks(selection: &Selection, out: &mut dyn Write) -> Result<()> {
    let whole = selection.sum(selection.metric);
    let metric = selection.metric_name();
    for (end, value) in sums::by_cut(selection.profile, &selection.cells, selection.metric) {
        let share = percent(value, whole);
        if share >= MIN_PERCENT {
            let end = printable(end);
            writeln!(
                out,
                "{share:.1}% of {metric} has no stack, or one that is cut: {end}"
            )?;
        }
    }
    Ok(())
}

/// Tells what the processes held at the start and at the end.
fn write_holdings(profile: &Profile, out: &mut dyn Write) -> Result<()> {
    let bytes: fn(u64) -> String = |bytes| text::size(bytes as f64);
    let levels = [
        ("RSS", &profile.resident, bytes),
        ("threads", &profile.processes.thread_counts, text::thousands),
        (
            "descriptors",
            &profile.processes.descriptor_counts,
            text::thousands,
        ),
    ];

    let mut parts = Vec::new();
    for (name, series, format) in levels {
        if let (Some(first), Some(last)) = (series.points.first(), series.latest()) {
            let mut values = vec![format(first.value), format(last)];
            values.dedup();
            parts.push(format!("{name} {}", values.join(" to ")));
        }
    }
    if parts.is_empty() {
        return Ok(());
    }
    writeln!(out, "Over the run: {}", parts.join(", "))
}

fn write_counters(selection: &Selection, out: &mut dyn Write) -> Result<()> {
    let profile = selection.profile;
    if profile.counters.is_empty() {
        return Ok(());
    }

    writeln!(out, "\nCounters")?;
    let rows = counters::rows(profile, &selection.shown_threads());
    let (counted, missing): (Vec<_>, Vec<_>) = rows.into_iter().partition(|row| row.is_counted);
    for CounterRow {
        value,
        name,
        meaning,
        ..
    } in counted
    {
        let line = format!("{value:>18}  {name:<18} {meaning}");
        writeln!(out, "{}", line.trim_end())?;
    }

    // A row without a reason has that of the row before it.
    for alike in missing.chunk_by(|_, next| next.meaning.is_empty()) {
        let names: Vec<&str> = alike.iter().map(|row| &*row.name).collect();
        let why = &alike[0].meaning;
        let line = format!("  not counted: {}; {why}", names.join(", "));
        writeln!(out, "{}", line.trim_end_matches([';', ' ']))?;
    }
    Ok(())
}

fn write_threads(selection: &Selection, out: &mut dyn Write) -> Result<()> {
    let profile = selection.profile;
    let totals = threads::totals(profile, &selection.cells);
    let mut rows: Vec<_> = profile.threads.iter().zip(totals).collect();
    rows.retain(|(_, totals)| totals.values[WALL] > 0);
    // The table has no column for I/O, so that does not count towards its order.
    rows.sort_by_key(|(_, totals)| Reverse(totals.active_time(IoWaits::Inactive)));
    if rows.is_empty() {
        return Ok(());
    }

    writeln!(out, "\nThreads; percentages are of each thread's time")?;
    writeln!(
        out,
        "{:>9} {:>10} {:>6} {:>6} {:>6} {:>9}  NAME",
        "LWP", "WALL", "CPU", "QUEUE", "LOCKS", "STOPPED"
    )?;
    for (thread, totals) in rows.iter().take(THREADS) {
        let wall = totals.values[WALL];
        let [cpu, queue, lock] =
            [CPU, RUN_QUEUE, LOCK_WAIT].map(|metric| percent(totals.values[metric], wall));
        writeln!(
            out,
            "{:>9} {:>10} {cpu:>5.1}% {queue:>5.1}% {lock:>5.1}% {:>9}  {}",
            thread.tid,
            time(wall as f64),
            time(thread.stopped_us as f64),
            printable(profile.name_of(thread))
        )?;
    }
    write_omitted(rows.len(), THREADS, "thread", out)
}
