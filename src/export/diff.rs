//! What grew and what shrank between two runs, as text.

use super::Report;
use crate::profile::diff::{self, Change, Side};
use crate::profile::tree::ROOT;
use std::io::{Result, Write};

const ROWS: usize = 20;
/// Changes below this share of the larger run are not listed.
const NOISE: f64 = 0.001;

type Measure = fn(&Change) -> [f64; 2];

pub fn write(report: &Report, base: &Report, out: &mut dyn Write) -> Result<()> {
    let trees = [base, report].map(|side| side.tree(&[side.metric], false));
    let sides = [
        Side {
            profile: base.profile,
            tree: &trees[0],
        },
        Side {
            profile: report.profile,
            tree: &trees[1],
        },
    ];
    let totals = [0, 1].map(|side| sides[side].per_second(trees[side].total(ROOT)[0]));
    writeln!(
        out,
        "Change in {}, per second of each run",
        report.metric_name()
    )?;
    for (word, side, total) in [("base", base, totals[0]), ("now", report, totals[1])] {
        writeln!(
            out,
            "  {word:<4}  {}, {:.1} s, {} per second",
            side.title(),
            side.profile.seconds(),
            report.amount(total)
        )?;
    }
    let changes = diff::changes(&sides[0], &sides[1], report.choices.full_names);
    let noise = NOISE * totals[0].max(totals[1]);
    let growth = |values: [f64; 2]| values[1] - values[0];
    let signed = |change: f64| {
        format!(
            "{}{}",
            if change > 0.0 { "+" } else { "" },
            report.amount(change)
        )
    };
    // Self time lands in libc's wrappers, and it is the total that names the caller who has
    // changed.
    let mut by_total: Vec<&Change> = changes.iter().collect();
    by_total.sort_by(|a, b| growth(b.total).total_cmp(&growth(a.total)));
    let by_self: Vec<&Change> = changes.iter().collect();
    let lists: [(&str, &[&Change], Measure); 2] = [
        ("self", &by_self, |change| change.own),
        ("total", &by_total, |change| change.total),
    ];
    for (measure, list, values) in lists {
        let grew: Vec<_> = list
            .iter()
            .filter(|change| growth(values(change)) > noise)
            .collect();
        let shrank: Vec<_> = list
            .iter()
            .rev()
            .filter(|change| growth(values(change)) < -noise)
            .collect();
        for (title, rows) in [("Grew", grew), ("Shrank", shrank)] {
            writeln!(
                out,
                "\n{title}, by {measure}\n{:>11} {:>10} {:>10}  FUNCTION",
                "CHANGE", "BASE", "NOW"
            )?;
            for change in rows.iter().take(ROWS) {
                let [before, now] = values(change);
                writeln!(
                    out,
                    "{:>11} {:>10} {:>10}  {}",
                    signed(now - before),
                    report.amount(before),
                    report.amount(now),
                    change.name
                )?;
            }
            if rows.is_empty() {
                writeln!(out, "{:>11}", "(nothing)")?;
            }
        }
    }
    Ok(())
}
