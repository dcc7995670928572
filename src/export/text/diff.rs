//! What grew and what shrank between two runs, as text.

use crate::analysis::diff::{self, Rates};
use crate::export::Selection;
use std::io::{Result, Write};

/// How many rows each table has at most.
const ROWS: usize = 20;
/// Changes below this share of the larger run are not listed.
const NOISE: f64 = 0.001;

/// A function with either its self value or its total.
struct Row<'a> {
    name: &'a str,
    rates: Rates,
}

pub fn write(selection: &Selection, base: &Selection, out: &mut dyn Write) -> Result<()> {
    let base_tree = base.tree();
    let tree = selection.tree();
    let before = base.side(&base_tree);
    let now = selection.side(&tree);

    let totals = diff::totals(&before, &now);
    writeln!(
        out,
        "Change in {}, per second of each run",
        selection.metric_name()
    )?;
    for (word, run, total) in [("base", base, totals.base), ("now", selection, totals.now)] {
        let seconds = run.profile.seconds();
        let total = selection.amount(total);
        writeln!(
            out,
            "  {word:<4}  {}, {seconds:.1} s, {total} per second",
            run.title()
        )?;
    }

    super::probes::write_changes(selection, base, out)?;

    // Self time lands in libc's wrappers, and it is the total that names the caller who has
    // changed. So both are listed.
    let changes = diff::changes(&before, &now, selection.name_style());
    let mut by_self = Vec::new();
    let mut by_total = Vec::new();
    for change in &changes {
        by_self.push(Row {
            name: &change.name,
            rates: change.own,
        });
        by_total.push(Row {
            name: &change.name,
            rates: change.total,
        });
    }
    by_total.sort_by(|first, second| second.rates.growth().total_cmp(&first.rates.growth()));

    let noise = NOISE * totals.base.max(totals.now);
    for (measure, rows) in [("self", by_self), ("total", by_total)] {
        writeln!(out, "\nGrew, by {measure}")?;
        let grown = rows.iter().filter(|row| row.rates.growth() > noise);
        write_table(selection, grown.collect(), out)?;

        writeln!(out, "\nShrank, by {measure}")?;
        let shrunk = rows.iter().rev().filter(|row| row.rates.growth() < -noise);
        write_table(selection, shrunk.collect(), out)?;
    }
    Ok(())
}

fn write_table(selection: &Selection, rows: Vec<&Row>, out: &mut dyn Write) -> Result<()> {
    writeln!(
        out,
        "{:>11} {:>10} {:>10}  FUNCTION",
        "CHANGE", "BASE", "NOW"
    )?;
    if rows.is_empty() {
        return writeln!(out, "{:>11}", "(nothing)");
    }

    for Row { name, rates } in rows.into_iter().take(ROWS) {
        let sign = if rates.growth() > 0.0 { "+" } else { "" };
        let change = format!("{sign}{}", selection.amount(rates.growth()));
        let base = selection.amount(rates.base);
        let now = selection.amount(rates.now);
        writeln!(out, "{change:>11} {base:>10} {now:>10}  {name}")?;
    }
    Ok(())
}
