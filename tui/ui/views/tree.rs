//! The call tree, from the roots down or from the innermost functions up.

use super::table::Column;
use super::{Canvas, functions, no_samples, parts, whole};
use ratatui::layout::Rect;
use ratatui::style::Stylize;
use ratatui::text::Line;

pub fn draw(canvas: &mut Canvas, area: Rect) {
    let state = canvas.state;
    let (summary, paths, is_bottom_up) = (
        state.summary(),
        state.summary().tree(),
        state.summary().bottom_up.is_some(),
    );
    let columns = [
        Column::number(if is_bottom_up { "SELF%" } else { "TOTAL%" }, 6),
        Column::number(if is_bottom_up { "SELF" } else { "TOTAL" }, 10),
        Column::number("SELF%", 6).from(if is_bottom_up { u16::MAX } else { 60 }),
        Column::number("Δ/s", 11).from(if paths.rates.is_some() { 0 } else { u16::MAX }),
        Column::rest(
            if is_bottom_up {
                "FUNCTION, and below it its callers"
            } else {
                "FUNCTION, and below it its callees"
            },
            1,
        ),
    ];
    let title = format!(
        "{} tree, {}",
        if is_bottom_up {
            "Bottom-up"
        } else {
            "Top-down"
        },
        whole(state)
    );
    canvas.list(
        (0, area),
        &title,
        &no_samples(state),
        &columns,
        |row, widths| {
            let (node, total) = (row.index, paths.total(row.index));
            let mark = match state.is_open(paths, node) {
                _ if paths.tree.children[node].is_empty() => "· ",
                true => "▾ ",
                false => "▸ ",
            };
            // Beyond half of the column, the depth is given as a number.
            let (depth, deepest) = (row.extra as usize, widths[4] / 4);
            let indent = if depth > deepest {
                format!(
                    "{:>1$} ",
                    format!("[{depth}]"),
                    (2 * deepest).saturating_sub(1)
                )
            } else {
                "│ ".repeat(depth)
            };
            let name = format!(
                "{}{}",
                summary.names.of(paths.tree.nodes[node].label),
                if paths.tree.guessed[node] {
                    " [guessed]"
                } else {
                    ""
                }
            );
            let cells = vec![
                parts::share(total, summary.flat.total),
                summary.amount(total).into(),
                parts::share(paths.tree.own(node)[0], summary.flat.total),
                paths
                    .rates
                    .as_ref()
                    .map(|rates| functions::change(summary, rates[node]))
                    .unwrap_or_default(),
                Line::from(vec![indent.dim(), mark.into(), name.into()]),
            ];
            (cells, false)
        },
    );
}
