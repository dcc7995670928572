//! The text report's tables of functions: the flat profile, and callers and callees.

use super::parts::write_omitted;
use crate::analysis::flat::{Flat, Row};
use crate::analysis::names::{Label, Names};
use crate::analysis::sums;
use crate::export::Selection;
use crate::model::filter::Folding;
use crate::text::{self, percent};
use rustc_hash::FxHashSet;
use std::cmp::Reverse;
use std::io::{Result, Write};

/// How many functions the flat profile has at most.
const FUNCTIONS: usize = 40;
/// How many functions are shown with their callers and callees, and with how many of each.
const CALL_GRAPHS: usize = 15;
const RELATIVES: usize = 5;

/// The two columns of a value: its share of the whole, and its amount.
fn share_and_amount(selection: &Selection, flat: &Flat, value: u64) -> String {
    format!(
        "{:>6.1}% {:>10}",
        percent(value, flat.total),
        selection.amount(value as f64)
    )
}

pub fn write_flat_profile(
    selection: &Selection,
    flat: &Flat,
    names: &Names,
    out: &mut dyn Write,
) -> Result<()> {
    let metric = selection.metric_name();
    if flat.total == 0 {
        return writeln!(out, "\nNo samples of {metric}");
    }

    let all = selection.amount(flat.total as f64);
    writeln!(
        out,
        "\nFlat profile of {metric}; percentages are of all {all}"
    )?;
    if selection.profile.metrics[selection.metric].is_event() {
        write_event_quality(selection, flat.total, out)?;
    }

    writeln!(
        out,
        "{:>7} {:>10} {:>7} {:>10}  FUNCTION",
        "SELF%", "SELF", "TOTAL%", "TOTAL"
    )?;
    let telling = telling_rows(selection, flat);
    let shown = shown_rows(&telling);
    for row in &shown {
        let own = share_and_amount(selection, flat, row.own);
        let total = share_and_amount(selection, flat, row.total);
        let mark = if row.guessed { " [guessed]" } else { "" };
        writeln!(out, "{own} {total}  {}{mark}", names.of(row.label))?;
    }
    write_omitted(flat.rows.len(), shown.len(), "function", out)
}

/// Tells how much of an event's samples the table cannot explain.
fn write_event_quality(selection: &Selection, total: u64, out: &mut dyn Write) -> Result<()> {
    let &Selection {
        profile, metric, ..
    } = selection;
    let cuts = sums::by_cut(profile, &selection.cells, metric);
    let cut = percent(cuts.iter().map(|(_, value)| value).sum(), total);
    let kernel = percent(sums::in_kernel(profile, &selection.cells, metric), total);
    let lost = text::count(profile.quality.lost_samples_of(metric) as usize, "sample");
    writeln!(
        out,
        "{kernel:.1}% in the kernel; {cut:.1}% with a cut stack; {lost} lost"
    )
}

/// The rows without those of wrappers: the functions of libraries that do nothing themselves, and
/// that the user's code does not call. If there is no such code, a wrapper calls only one function.
fn telling_rows(selection: &Selection, flat: &Flat) -> Vec<Row> {
    let code = &selection.profile.code;
    let keeps_all = selection.choices.folding == Folding::Never;
    let is_library = |label: Label| label.function_id().is_some_and(|id| !code.is_own(id));

    let mut kept = FxHashSet::default();
    let mut callers = FxHashSet::default();
    for (caller, callee) in flat.calls() {
        if !code.has_own_code && !callers.insert(caller) {
            kept.insert(caller);
        } else if !is_library(caller) {
            kept.insert(callee);
        }
    }
    let is_wrapper =
        |row: &Row| row.own == 0 && is_library(row.label) && !kept.contains(&row.label);

    let rows = flat.rows.iter().copied();
    rows.filter(|row| keeps_all || !is_wrapper(row)).collect()
}

/// Many small rows of self time must not push out the callers that hold most of the total. So up to
/// half of the table goes to the highest totals, and the rest to the highest self values.
fn shown_rows(rows: &[Row]) -> Vec<&Row> {
    let half = FUNCTIONS / 2;
    let mut totals: Vec<u64> = rows.iter().map(|row| row.total).collect();
    totals.sort_unstable_by_key(|&total| Reverse(total));
    let threshold = totals.get(half).copied().unwrap_or(0);
    let is_large = |row: &&Row| row.total > threshold;

    let reserved = rows.iter().skip(half).filter(is_large).count();
    let (by_self, rest) = rows.split_at(rows.len().min(FUNCTIONS - reserved));
    by_self.iter().chain(rest.iter().filter(is_large)).collect()
}

pub fn write_call_graph(
    selection: &Selection,
    flat: &Flat,
    names: &Names,
    out: &mut dyn Write,
) -> Result<()> {
    if flat.rows.is_empty() {
        return Ok(());
    }
    writeln!(
        out,
        "\nCallers (<) and callees (>), by total {}; only --trace gives call counts",
        selection.metric_name()
    )?;

    let line = |mark: &str, label: Label, value: u64| {
        format!(
            "{}  {mark}{}",
            share_and_amount(selection, flat, value),
            names.of(label)
        )
    };
    let mut rows = telling_rows(selection, flat);
    rows.sort_by_key(|row| Reverse(row.total));

    for row in rows.into_iter().take(CALL_GRAPHS) {
        writeln!(out)?;
        for (caller, value) in flat.callers(row.label).take(RELATIVES) {
            writeln!(out, "{}", line("  < ", caller, value))?;
        }
        writeln!(out, "{}", line("", row.label, row.total))?;
        for (callee, value) in flat.callees(row.label).take(RELATIVES) {
            writeln!(out, "{}", line("  > ", callee, value))?;
        }
    }
    Ok(())
}
