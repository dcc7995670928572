//! The groups of goroutines and async tasks at the latest listing, and the frames of the selected one.

use super::canvas::{Canvas, ListPane};
use super::table::{Column, TableRow};
use super::{frames, layout};
use crate::ui::state::pane;
use ratatui::layout::Rect;
use ratatui::style::Stylize;
use rstack_tools::analysis::places::Place;
use rstack_tools::text::thousands;

pub fn draw(canvas: &mut Canvas, area: Rect) {
    let state = canvas.state;
    let summary = state.summary();
    let profile = &*summary.profile;
    let [upper, lower] = layout::list_and_rest(area, summary.tasks.len());

    let look = ListPane {
        pane: pane::MAIN,
        title: &format!(
            "{} tasks, by where they are",
            thousands(profile.tasks.count())
        ),
        if_empty: "There are none now.",
        columns: &[
            Column::number("TASKS", "1,000,000".len()),
            Column::number("GROWTH", "+1000.0/s".len()),
            Column::rest("IN", 1),
            Column::rest("DOING", 1),
        ],
    };
    canvas.list(upper, look, |row, _| {
        let row = &summary.tasks[row.index];
        let place = Place::of(&profile.code, row.group.stack).without_entry();
        let cells = [
            thousands(row.group.count.into()),
            row.growth(),
            place.describe(profile),
            row.activity(profile),
        ];
        match row.group.is_system {
            true => TableRow::new(cells.map(|cell| cell.dim())),
            false => TableRow::new(cells),
        }
    });

    let creator = state
        .main_row()
        .and_then(|row| summary.tasks[row.index].group.creator);
    let title = match creator {
        Some(stack) => format!(
            "Created by {}",
            Place::of(&profile.code, stack).describe(profile)
        ),
        None => "Frames, innermost first".into(),
    };
    frames::draw(canvas, lower, &title);
}
