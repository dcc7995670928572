//! A call graph in Graphviz's language. A box is a function, and an arrow the calls of another.

use super::Selection;
use crate::analysis::flat::{Flat, Row};
use crate::analysis::names::Names;
use crate::text::{self, percent};
use std::cmp::Reverse;
use std::io::{Result, Write};

/// Only so many functions are drawn, and only those and the calls with these shares of the whole.
const MAX_FUNCTIONS: usize = 100;
const MIN_FUNCTION_PERCENT: f64 = 0.5;
const MIN_CALL_PERCENT: f64 = 0.1;
const MAX_NAME_WIDTH: usize = 80;
/// The width of an arrow that has all of the metric, in points.
const WIDEST_ARROW: f64 = 6.0;

pub fn write(selection: &Selection, out: &mut dyn Write) -> Result<()> {
    let names = Names::new(selection.profile, selection.name_style());
    let flat = Flat::new(&selection.tree());
    let share = |value| percent(value, flat.total);

    let mut rows: Vec<&Row> = flat.rows.iter().collect();
    rows.retain(|row| share(row.total) >= MIN_FUNCTION_PERCENT);
    rows.sort_by_key(|row| Reverse(row.total));
    rows.truncate(MAX_FUNCTIONS);

    let title = format!(
        "{}: {} of {}; {} of {} are drawn",
        selection.title(),
        selection.amount(flat.total as f64),
        selection.metric_name(),
        rows.len(),
        text::count(flat.rows.len(), "function"),
    );
    writeln!(out, "digraph profile {{")?;
    writeln!(out, "  label=\"{}\"; labelloc=t", escape(&title))?;
    writeln!(out, "  node [shape=box, style=filled]")?;

    for (number, row) in rows.iter().enumerate() {
        let name = escape(&text::fit_name(names.of(row.label), MAX_NAME_WIDTH));
        let (total, own) = (share(row.total), share(row.own));
        let label = format!("{name}\\n{total:.1}% total, {own:.1}% self");

        // The colour is a hue, a saturation and a brightness: redder for a higher total.
        let colour = format!("0.03 {:.2} 1.0", 0.7 * total / 100.0);
        writeln!(
            out,
            "  f{number} [label=\"{label}\", fillcolor=\"{colour}\"]"
        )?;
    }

    for (caller, row) in rows.iter().enumerate() {
        for (label, value) in flat.callees(row.label) {
            let Some(callee) = rows.iter().position(|row| row.label == label) else {
                continue;
            };
            if share(value) >= MIN_CALL_PERCENT {
                let amount = selection.amount(value as f64);
                let width = (WIDEST_ARROW * share(value) / 100.0).max(1.0);
                writeln!(
                    out,
                    "  f{caller} -> f{callee} [label=\"{amount}\", penwidth={width:.1}]"
                )?;
            }
        }
    }
    writeln!(out, "}}")
}

/// Within quotes, Graphviz gives a meaning to backslashes and to HTML's entities.
fn escape(text: &str) -> String {
    text.replace('\\', "\\\\")
        .replace('"', "\\\"")
        .replace('&', "&amp;")
}
