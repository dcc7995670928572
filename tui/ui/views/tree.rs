//! The call tree, from the roots down or from the innermost functions up.

use super::canvas::{Canvas, ListPane};
use super::table::{AMOUNT_WIDTH, CHANGE_WIDTH, Column, PERCENT_WIDTH, TableRow};
use super::{parts, wording};
use crate::ui::data::summary::Summary;
use crate::ui::state::{Row, State, pane};
use ratatui::layout::Rect;
use ratatui::style::Stylize;
use ratatui::text::Line;

/// The width of the screen from which a top-down tree shows each function's own share.
const OWN_SHARE_FROM: u16 = 60;
/// The index of the FUNCTION column.
const FUNCTION_COLUMN: usize = 4;
/// The width of one level of indentation.
const INDENT_WIDTH: usize = 2;

pub fn draw(canvas: &mut Canvas, area: Rect) {
    let state = canvas.state;
    let summary = state.summary();
    let direction = match summary.bottom_up {
        Some(_) => "Bottom-up",
        None => "Top-down",
    };

    let look = ListPane {
        pane: pane::MAIN,
        title: &format!("{direction} tree, {}", wording::percent_of_all(summary)),
        if_empty: &wording::no_samples(state),
        columns: &columns(summary),
    };
    canvas.list(area, look, |row, widths| {
        node_row(state, row, widths[FUNCTION_COLUMN])
    });
}

fn columns(summary: &Summary) -> [Column; 5] {
    let own_share = Column::number("SELF%", PERCENT_WIDTH);
    let change = Column::number("Δ/s", CHANGE_WIDTH).only_if(summary.tree().rates.is_some());

    if summary.bottom_up.is_some() {
        // Here a node's total is a part of what the innermost function spent itself.
        [
            Column::number("SELF%", PERCENT_WIDTH),
            Column::number("SELF", AMOUNT_WIDTH),
            own_share.only_if(false),
            change,
            Column::rest("FUNCTION, and below it its callers", 1),
        ]
    } else {
        [
            Column::number("TOTAL%", PERCENT_WIDTH),
            Column::number("TOTAL", AMOUNT_WIDTH),
            own_share.from(OWN_SHARE_FROM),
            change,
            Column::rest("FUNCTION, and below it its callees", 1),
        ]
    }
}

fn node_row(state: &State, row: Row, function_width: usize) -> TableRow {
    let summary = state.summary();
    let paths = summary.tree();
    let tree = &paths.tree;
    let node = row.index;

    let indent = indentation(row.indent, function_width);
    let fold_mark = if tree.children[node].is_empty() {
        "· "
    } else if state.is_open(paths, node) {
        "▾ "
    } else {
        "▸ "
    };
    let room = function_width.saturating_sub(indent.chars().count() + INDENT_WIDTH);
    let name = wording::function_name(summary, tree.nodes[node].label, tree.guessed[node], room);
    let change = match &paths.rates {
        Some(rates) => wording::change(summary, rates[node]),
        None => Line::default(),
    };

    TableRow::new([
        parts::share(paths.total(node), summary.flat.total),
        summary.amount(paths.total(node)).into(),
        parts::share(tree.own(node)[0], summary.flat.total),
        change,
        Line::from(vec![indent.dim(), fold_mark.into(), name.into()]),
    ])
}

/// The indentation takes at most half of the column. Beyond that, the depth is given as a number.
fn indentation(levels: usize, column_width: usize) -> String {
    let max_levels = column_width / 2 / INDENT_WIDTH;
    if levels <= max_levels {
        return "│ ".repeat(levels);
    }

    let number = format!("[{levels}]");
    let width = (INDENT_WIDTH * max_levels).saturating_sub(1);
    format!("{number:>width$} ")
}
