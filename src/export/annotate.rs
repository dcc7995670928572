//! `--annotate`: the listings of a function's source and instructions, as text.

use super::Selection;
use crate::analysis::annotate::{FunctionCosts, Listing, Row};
use crate::analysis::flat::Flat;
use crate::model::FunctionId;
use crate::module::Catalog;
use crate::text::percent;
use crate::{Error, Result};
use std::io::{self, Write};

/// How many functions one name may stand for.
const MAX_FUNCTIONS: usize = 8;
/// A listing that is longer than this shows only `CONTEXT` lines around each that has a cost.
const WHOLE_LISTING: usize = 60;
const CONTEXT: usize = 3;

/// The functions with samples that have this name, or failing that have it as a part of theirs.
pub fn find(selection: &Selection, name: &str) -> Result<Vec<FunctionId>> {
    let functions = &selection.profile.code.functions;
    let names = selection.whole_names();
    let rows = Flat::new(&selection.tree()).rows;
    let sampled = || rows.iter().filter_map(|row| row.label.function_id());

    let has_name = |&id: &FunctionId| {
        let function = &functions[id];
        function.name == name || function.short_name == name || names.of(id) == name
    };
    let mut found: Vec<FunctionId> = sampled().filter(has_name).collect();
    if found.is_empty() {
        found = sampled()
            .filter(|&id| functions[id].name.contains(name))
            .collect();
    }

    match found.len() {
        0 => Err(Error::Other(format!(
            "no function named \"{name}\" has samples of {}",
            selection.metric_name()
        ))),
        1..=MAX_FUNCTIONS => Ok(found),
        count => Err(Error::Other(format!(
            "\"{name}\" is part of the names of {count} functions; give more of it"
        ))),
    }
}

pub fn write(
    selection: &Selection,
    functions: &[FunctionId],
    catalog: &Catalog,
    out: &mut dyn Write,
) -> io::Result<()> {
    let profile = selection.profile;
    let names = selection.whole_names();
    let metric = selection.metric_name();
    let all = selection.sum(selection.metric);

    for &function in functions {
        let costs = FunctionCosts::new(profile, &selection.cells, selection.metric, function);
        let annotation = costs.annotate(profile, CONTEXT as u64, catalog);

        let name = names.of(function);
        let amount = selection.amount(annotation.whole as f64);
        let share = percent(annotation.whole, all);
        writeln!(
            out,
            "{name}: {amount} of {metric}, {share:.1}% of all; percentages below are of this \
             function's"
        )?;

        for Listing { title, rows } in annotation.sources.iter().chain(&annotation.instructions) {
            writeln!(out, "\n  SELF%  TOTAL%  {title}")?;
            write_rows(rows, annotation.whole, out)?;
        }
        writeln!(out)?;
    }
    Ok(())
}

fn write_rows(rows: &[Row], whole: u64, out: &mut dyn Write) -> io::Result<()> {
    let is_near_cost = |index: usize| {
        let near = index.saturating_sub(CONTEXT)..rows.len().min(index + CONTEXT + 1);
        rows[near].iter().any(|row| row.cost.total > 0)
    };
    let share = |value| match value {
        0 => String::new(),
        _ => format!("{:.1}%", percent(value, whole)),
    };

    for (index, Row { cost, text, .. }) in rows.iter().enumerate() {
        if rows.len() <= WHOLE_LISTING || is_near_cost(index) {
            writeln!(
                out,
                "{:>7} {:>7}  {text}",
                share(cost.own),
                share(cost.total)
            )?;
        } else if index == 0 || is_near_cost(index - 1) {
            writeln!(out, "{:>23}", "...")?;
        }
    }
    Ok(())
}
