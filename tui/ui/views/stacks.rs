//! The stacks of a thread, a lock or an allocation site, and the frames of the selected one.

use super::canvas::{Canvas, ListPane};
use super::table::{AMOUNT_WIDTH, Column, TableRow};
use super::{frames, layout, wording};
use crate::ui::data::detail::StackRow;
use crate::ui::state::pane;
use ratatui::layout::Rect;

/// How many calls of each stack are shown.
const STACK_CALLS: usize = 4;
/// How many of the first rows decide the width of the column of states.
const MEASURED_ROWS: usize = 200;
const STATE_TITLE: &str = "WHILE";

pub fn draw(canvas: &mut Canvas, area: Rect) {
    let state = canvas.state;
    let summary = state.summary();
    let detail = state.detail();
    let stacks = detail.map_or(&[][..], |detail| &detail.stacks);
    let [upper, lower] = layout::list_and_rest(area, stacks.len());

    let look = ListPane {
        pane: pane::MAIN,
        title: &format!("Stacks of {}", detail.map_or("", |detail| &detail.title)),
        if_empty: &wording::no_samples(state),
        columns: &[
            Column::number("%", "100.0".len()),
            Column::number("AMOUNT", AMOUNT_WIDTH),
            Column::text(STATE_TITLE, state_width(stacks, area.width)),
            Column::rest("IN", 1),
        ],
    };
    let profile = &*summary.profile;
    canvas.list(upper, look, |row, _| {
        let row = &stacks[row.index];
        TableRow::new([
            format!("{:.1}", row.share),
            row.amount.clone(),
            row.what.clone(),
            summary.names.brief_stack(profile, row.stack, STACK_CALLS),
        ])
    });

    frames::draw(canvas, lower, "Frames, innermost first");
}

/// The column of states is as wide as its text, up to a third of the screen.
fn state_width(stacks: &[StackRow], screen_width: u16) -> usize {
    let measured = stacks.iter().take(MEASURED_ROWS);
    let longest = measured.map(|row| row.what.len()).max().unwrap_or(0);
    let limit = usize::from(screen_width / 3);
    longest.min(limit).max(STATE_TITLE.len())
}
