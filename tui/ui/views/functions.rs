//! The table of functions, and the callers and callees of the selected one.

use super::canvas::{Canvas, ListPane};
use super::table::{AMOUNT_WIDTH, CHANGE_WIDTH, Column, PERCENT_WIDTH, TableRow};
use super::{layout, parts, wording};
use crate::ui::data::summary::Summary;
use crate::ui::state::pane;
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::Stylize;
use ratatui::text::Line;
use rstack_tools::analysis::diff::Change;
use rstack_tools::analysis::flat;
use rstack_tools::analysis::names::Label;
use rstack_tools::text;

/// The index of the FUNCTION column.
const FUNCTION_COLUMN: usize = 4;
const MODULE_WIDTH: usize = 22;
/// The width of the screen from which the modules are shown.
const MODULE_FROM: u16 = 110;
/// Callers and callees stand side by side if each gets this width.
const MIN_CALLS_WIDTH: u16 = 30;

pub fn draw(canvas: &mut Canvas, area: Rect) {
    let [upper, lower] = Layout::vertical([Constraint::Fill(2), Constraint::Fill(1)]).areas(area);
    match &canvas.state.summary().changes {
        Some(changes) => draw_changes(canvas, upper, changes),
        None => draw_functions(canvas, upper),
    }
    draw_callers_and_callees(canvas, lower);
}

fn draw_functions(canvas: &mut Canvas, area: Rect) {
    let summary = canvas.state.summary();
    let look = ListPane {
        pane: pane::MAIN,
        title: &format!("Functions, {}", wording::percent_of_all(summary)),
        if_empty: &wording::no_samples(canvas.state),
        columns: &[
            Column::number("SELF%", PERCENT_WIDTH),
            Column::number("SELF", AMOUNT_WIDTH),
            Column::number("TOTAL%", PERCENT_WIDTH),
            Column::number("TOTAL", AMOUNT_WIDTH),
            Column::rest("FUNCTION", 1),
            Column::text("MODULE", MODULE_WIDTH).from(MODULE_FROM),
        ],
    };
    canvas.list(area, look, |row, widths| {
        function_row(
            summary,
            &summary.flat.rows[row.index],
            widths[FUNCTION_COLUMN],
        )
    });
}

fn function_row(summary: &Summary, function: &flat::Row, name_width: usize) -> TableRow {
    TableRow::new([
        parts::share(function.own, summary.flat.total),
        summary.amount(function.own).into(),
        parts::share(function.total, summary.flat.total),
        summary.amount(function.total).into(),
        wording::function_name(summary, function.label, function.guessed, name_width).into(),
        module_cell(summary, function.label),
    ])
}

/// Draws the table of a diff.
fn draw_changes(canvas: &mut Canvas, area: Rect, changes: &[Change]) {
    let summary = canvas.state.summary();
    let look = ListPane {
        pane: pane::MAIN,
        title: "Functions against the base, for each second of the runs",
        if_empty: &wording::no_samples(canvas.state),
        columns: &[
            Column::number("ΔSELF/s", CHANGE_WIDTH),
            Column::number("SELF/s", AMOUNT_WIDTH),
            Column::number("ΔTOTAL/s", CHANGE_WIDTH),
            Column::number("TOTAL/s", AMOUNT_WIDTH),
            Column::rest("FUNCTION", 1),
            Column::text("MODULE", MODULE_WIDTH).from(MODULE_FROM),
        ],
    };
    canvas.list(area, look, |row, _| {
        change_row(summary, &changes[row.index])
    });
}

fn change_row(summary: &Summary, change: &Change) -> TableRow {
    let module = match change.label {
        Some(label) => module_cell(summary, label),
        None => "only in the base".dim().into(),
    };
    TableRow::new([
        wording::change(summary, change.own),
        summary.amount(change.own.now as u64).into(),
        wording::change(summary, change.total),
        summary.amount(change.total.now as u64).into(),
        change.name.clone().into(),
        module,
    ])
}

fn module_cell(summary: &Summary, label: Label) -> Line<'static> {
    let profile = &*summary.profile;
    let module = label.function(profile).and_then(|function| function.module);
    let name = profile.code.module_path(module).map_or("", text::file_name);
    name.to_owned().dim().into()
}

fn draw_callers_and_callees(canvas: &mut Canvas, area: Rect) {
    let summary = canvas.state.summary();
    let selected = canvas.state.selected_function();
    let name = selected.map_or("", |function| summary.names.of(function));
    let mut functions = summary.flat.rows.iter();
    let total = functions
        .find(|row| row.label.function_id() == selected)
        .map_or(0, |row| row.total);

    let columns = &[Column::number("", PERCENT_WIDTH), Column::rest("", 1)];
    let callers = ListPane {
        pane: pane::CALLERS,
        title: &format!("Callers of {name}"),
        if_empty: "None: stacks begin here.",
        columns,
    };
    let callees = ListPane {
        pane: pane::CALLEES,
        title: &format!("Callees of {name}"),
        if_empty: "None.",
        columns,
    };

    let [left, right] = layout::halves(area, MIN_CALLS_WIDTH);
    for (area, look) in [(left, callers), (right, callees)] {
        canvas.list(area, look, |row, _| {
            let share = format!("{:.1}%", text::percent(row.value, total));
            let name = row.function().map_or("", |id| summary.names.of(id));
            TableRow::new([share, name.to_owned()])
        });
    }
}
