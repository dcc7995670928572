//! The probes in the text report: traced functions, watched variables, and system calls.

use super::parts::{thread_title, write_omitted};
use crate::analysis::probes::{self, ProbeRow, describe_site};
use crate::analysis::sums::ranked;
use crate::export::Selection;
use crate::model::probe::ProbeKind;
use crate::profile::{Probe, Profile};
use crate::text::{self, fine_time, percent, printable, thousands};
use std::io::{Result, Write};

/// How many rows each table has at most.
const CALLERS: usize = 5;
const SLOWEST: usize = 5;
const WRITERS: usize = 10;
const SYSCALLS: usize = 20;
const STACKS: usize = 10;
const BAR_WIDTH: f64 = 40.0;
const QUANTILES: [(&str, f64); 4] = [
    ("median", 0.5),
    ("p90", 0.9),
    ("p99", 0.99),
    ("p99.9", 0.999),
];

pub fn write(selection: &Selection, out: &mut dyn Write) -> Result<()> {
    let profile = selection.unfolded;
    let all_rows = probes::rows(profile, &selection.cells);
    for (id, probe) in profile.probes.all.entries() {
        let rows = Vec::from_iter(all_rows.iter().filter(|it| it.probe == id));
        match probe.about.kind {
            ProbeKind::Function => write_function(profile, probe, rows[0], out)?,
            ProbeKind::Writes => write_writers(profile, probe, rows[0], out)?,
            ProbeKind::Syscalls => {
                write_syscalls(profile, probe, &rows, out)?;
                write_unclosed(selection, out)?;
            }
        }
        for caveat in probes::caveats(probe, &rows) {
            writeln!(out, "  Note: {}", printable(&caveat))?;
        }
    }
    Ok(())
}

fn write_title(
    what: &str,
    place: &str,
    profile: &Profile,
    row: &ProbeRow,
    out: &mut dyn Write,
) -> Result<()> {
    writeln!(
        out,
        "\n{what} {} [{}]: {} in {}, {:.1} a second",
        printable(&row.name),
        printable(place),
        row.count_in_words(profile),
        text::time(profile.probes.all[row.probe].coverage.time() as f64),
        row.per_second(profile)
    )
}

fn write_function(
    profile: &Profile,
    probe: &Probe,
    row: &ProbeRow,
    out: &mut dyn Write,
) -> Result<()> {
    let module = text::file_name(probe.about.place.as_deref().unwrap_or_default());
    write_title("Calls of", module, profile, row, out)?;
    write_latencies(row, out)?;

    let sites = row.sites.iter();
    let callers =
        ranked(sites.map(|it| (describe_site(profile, row.kind, it.stack), it.tally.count)));
    for (caller, count) in callers.iter().take(CALLERS) {
        let share = percent(*count, row.total.count);
        writeln!(
            out,
            "  {:>10} {share:>5.1}% from {caller}",
            thousands(*count)
        )?;
    }
    write_omitted(callers.len(), CALLERS, "caller", out)?;

    if !row.slowest.is_empty() {
        writeln!(out, "  The slowest, with what the samples show meanwhile")?;
    }
    for call in row.slowest.iter().take(SLOWEST) {
        writeln!(
            out,
            "  {:>10} at {:.2} s in {}, from {}",
            fine_time(call.length),
            call.start as f64 / 1e6,
            thread_title(&profile.threads[call.thread]),
            describe_site(profile, row.kind, call.stack)
        )?;
        for doing in &call.meanwhile {
            let share = probes::share_of_call(doing, call);
            writeln!(
                out,
                "{share:>16.0}% {}",
                probes::describe_doing(profile, doing)
            )?;
        }
    }
    Ok(())
}

fn write_latencies(row: &ProbeRow, out: &mut dyn Write) -> Result<()> {
    let total = &row.total;
    if total.latencies.is_empty() {
        return match total.count {
            0 => Ok(()),
            _ => writeln!(out, "  Could not tell how long they take"),
        };
    }

    write!(out, " ")?;
    for (name, share) in QUANTILES {
        write!(
            out,
            " {name} {},",
            fine_time(total.quantile(share).unwrap_or(0))
        )?;
    }
    writeln!(
        out,
        " longest {}; {} in all",
        fine_time(total.longest),
        fine_time(total.time)
    )?;

    let bars = row.histogram();
    let highest = bars.iter().map(|(_, count)| *count).max().unwrap_or(1);
    for (lengths, count) in bars {
        let bar = "#".repeat((BAR_WIDTH * count as f64 / highest as f64).ceil() as usize);
        let (from, to) = (fine_time(lengths.start), fine_time(lengths.end));
        let line = format!("  {from:>10} to {to:>8} {:>10} {bar}", thousands(count));
        writeln!(out, "{}", line.trim_end())?;
    }
    Ok(())
}

fn write_writers(
    profile: &Profile,
    probe: &Probe,
    row: &ProbeRow,
    out: &mut dyn Write,
) -> Result<()> {
    let place = probe.about.place.as_deref().unwrap_or_default();
    write_title("Writes to", place, profile, row, out)?;

    let writers = ranked(row.sites.iter().map(|site| {
        let thread = site.thread.map(|it| thread_title(&profile.threads[it]));
        let place = describe_site(profile, row.kind, site.stack);
        let how = printable(&site.label);
        (
            format!("{how:<6} by {} in {place}", thread.unwrap_or_default()),
            site.tally.count,
        )
    }));
    for (writer, count) in writers.iter().take(WRITERS) {
        writeln!(out, "  {:>10} {writer}", thousands(*count))?;
    }
    write_omitted(writers.len(), WRITERS, "writer", out)
}

fn write_syscalls(
    profile: &Profile,
    probe: &Probe,
    rows: &[&ProbeRow],
    out: &mut dyn Write,
) -> Result<()> {
    let calls = rows
        .iter()
        .fold(0, |sum, it| it.total.count.saturating_add(sum));
    let calls = probes::hedged(probe, calls);
    let time = text::time(probe.coverage.time() as f64);
    writeln!(
        out,
        "\nSystem calls: {calls} in {time}; times are by the wall clock, waits included"
    )?;
    if rows.is_empty() {
        return Ok(());
    }

    writeln!(
        out,
        "  {:>10} {:>10} {:>9} {:>9}  {:<18} ERRORS",
        "TIME", "CALLS", "MEAN", "LONGEST", "NAME"
    )?;
    for row in rows.iter().take(SYSCALLS) {
        let line = format!(
            "  {:>10} {:>10} {:>9} {:>9}  {:<18} {}",
            fine_time(row.total.time),
            thousands(row.total.count),
            fine_time(row.total.time / row.total.count.max(1)),
            fine_time(row.total.longest),
            printable(&row.name),
            printable(&row.errors_in_words())
        );
        writeln!(out, "{}", line.trim_end())?;
    }
    write_omitted(rows.len(), SYSCALLS, "system call", out)?;

    let sites = rows.iter().flat_map(|row| row.sites.iter());
    let places = probes::by_place(sites, |it| {
        format!(
            "{} in {}",
            printable(&it.label),
            describe_site(profile, ProbeKind::Syscalls, it.stack)
        )
    });
    writeln!(out, "  By where they are made")?;
    for (place, tally) in places.iter().take(STACKS) {
        writeln!(
            out,
            "  {:>10} {:>10}  {place}",
            fine_time(tally.time),
            thousands(tally.count)
        )?;
    }
    write_omitted(places.len(), STACKS, "place", out)
}

fn write_unclosed(selection: &Selection, out: &mut dyn Write) -> Result<()> {
    let profile = selection.unfolded;
    let unclosed = probes::unclosed(profile, &selection.cells);
    if !unclosed.is_empty() {
        writeln!(out, "  Descriptors that were opened and not closed")?;
    }
    for entry in unclosed.iter().take(STACKS) {
        let place = describe_site(profile, ProbeKind::Syscalls, entry.stack);
        let example = entry
            .example
            .as_ref()
            .map(|it| format!(", such as {}", printable(it)));
        let count = thousands(entry.count.into());
        writeln!(
            out,
            "  {count:>10} in {place}{}",
            example.unwrap_or_default()
        )?;
    }
    write_omitted(unclosed.len(), STACKS, "stack", out)
}

/// Compares the functions that both runs have traced.
pub fn write_changes(now: &Selection, base: &Selection, out: &mut dyn Write) -> Result<()> {
    let base_rows = probes::rows(base.unfolded, &base.cells);
    for row in probes::rows(now.unfolded, &now.cells) {
        let is_same = |it: &&ProbeRow| it.kind == ProbeKind::Function && it.name == row.name;
        let Some(earlier) = base_rows.iter().find(is_same) else {
            continue;
        };

        writeln!(out, "\nCalls of {}", printable(&row.name))?;
        for (word, row, profile) in [
            ("base", earlier, base.unfolded),
            ("now", &row, now.unfolded),
        ] {
            let [median, tail] =
                [0.5, 0.99].map(|it| row.total.quantile(it).map_or("?".into(), fine_time));
            let (count, rate) = (row.count_in_words(profile), row.per_second(profile));
            writeln!(
                out,
                "  {word:<4}  {count}, {rate:.1} a second, median {median}, p99 {tail}"
            )?;
        }
    }
    Ok(())
}
