//! The table of functions, and the callers and callees of the selected one.

use super::super::data::summary::Summary;
use super::table::Column;
use super::{Canvas, halves, no_samples, parts, whole};
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::Stylize;
use ratatui::text::Line;
use rstack_tools::analysis::diff::Rates;
use rstack_tools::analysis::names::Label;
use rstack_tools::text;

/// A change since the base, with its sign and a colour to match.
pub fn change(summary: &Summary, rates: Rates) -> Line<'static> {
    let text = summary.change(rates);
    if rates.now > rates.base {
        text.red()
    } else {
        text.light_blue()
    }
    .into()
}

pub fn draw(canvas: &mut Canvas, area: Rect) {
    let state = canvas.state;
    let (summary, profile, flat) = (
        state.summary(),
        &*state.summary().profile,
        &state.summary().flat,
    );
    let [upper, lower] = Layout::vertical([Constraint::Fill(2), Constraint::Fill(1)]).areas(area);
    let module = |label: Label| {
        profile
            .code
            .module_path(label.function(profile).and_then(|function| function.module))
            .map_or("", text::file_name)
            .to_owned()
            .dim()
            .into()
    };
    let [first, second, third, fourth] = match summary.changes {
        Some(_) => [
            ("ΔSELF/s", 11),
            ("SELF/s", 10),
            ("ΔTOTAL/s", 11),
            ("TOTAL/s", 10),
        ],
        None => [("SELF%", 6), ("SELF", 10), ("TOTAL%", 6), ("TOTAL", 10)],
    }
    .map(|(title, width)| Column::number(title, width));
    let columns = [
        first,
        second,
        third,
        fourth,
        Column::rest("FUNCTION", 1),
        Column::text("MODULE", 22).from(110),
    ];
    let title = summary.changes.as_ref().map_or_else(
        || format!("Functions, {}", whole(state)),
        |_| "Functions against the base, for each second of the runs".into(),
    );
    canvas.list(
        (0, upper),
        &title,
        &no_samples(state),
        &columns,
        |row, _| {
            if let Some(changes) = &summary.changes {
                let (own, total, name) = (
                    changes[row.index].own,
                    changes[row.index].total,
                    changes[row.index].name.clone(),
                );
                let [own_now, total_now] =
                    [own, total].map(|rates| summary.amount(rates.now as u64).into());
                let module = changes[row.index]
                    .label
                    .map_or("only in the base".dim().into(), module);
                return (
                    vec![
                        change(summary, own),
                        own_now,
                        change(summary, total),
                        total_now,
                        name.into(),
                        module,
                    ],
                    false,
                );
            }
            let row = &flat.rows[row.index];
            let name = format!(
                "{}{}",
                summary.names.of(row.label),
                if row.guessed { " [guessed]" } else { "" }
            );
            let [own, total] = [row.own, row.total].map(|value| {
                [
                    parts::share(value, flat.total),
                    summary.amount(value).into(),
                ]
            });
            (
                own.into_iter()
                    .chain(total)
                    .chain([name.into(), module(row.label)])
                    .collect(),
                false,
            )
        },
    );
    let function = state.function();
    let (name, total) = (
        function.map_or("", |function| summary.names.of(function)),
        flat.rows
            .iter()
            .find(|row| row.label.function_id() == function),
    );
    for (pane, (area, (title, empty))) in (1..).zip(halves(lower, 30).into_iter().zip([
        ("Callers", "None: stacks begin here."),
        ("Callees", "None."),
    ])) {
        let columns = [Column::number("", 6), Column::rest("", 1)];
        canvas.list(
            (pane, area),
            &format!("{title} of {name}"),
            empty,
            &columns,
            |row, _| {
                let share = format!(
                    "{:.1}%",
                    text::percent(row.extra, total.map_or(0, |row| row.total))
                );
                (
                    vec![
                        share.into(),
                        row.function()
                            .map_or("", |function| summary.names.of(function))
                            .to_owned()
                            .into(),
                    ],
                    false,
                )
            },
        );
    }
}
