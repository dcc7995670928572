//! The pane with the frames of one stack, in the views whose rows each have a stack.

use super::canvas::{Canvas, ListPane};
use super::table::{Column, TableRow};
use crate::ui::data::summary::Summary;
use crate::ui::state::{State, pane};
use ratatui::layout::Rect;
use ratatui::style::Stylize;
use rstack_tools::profile::Line;
use rstack_tools::text;

/// The index of the column of names.
const NAME_COLUMN: usize = 1;
const MIN_NAME_WIDTH: usize = 40;
const MAX_LOCATION_WIDTH: usize = 40;
const MODULE_WIDTH: usize = 24;
/// The width of the screen from which the modules have a column of their own.
const MODULE_FROM: u16 = 140;
/// The room that all columns but the names need, generously.
const OTHER_COLUMNS_WIDTH: usize = 80;

pub fn draw(canvas: &mut Canvas, area: Rect, title: &str) {
    let state = canvas.state;
    let frames = state.frames();
    let look = ListPane {
        pane: pane::FRAMES,
        title,
        if_empty: "",
        columns: &columns(state.summary(), &frames, area.width),
    };
    canvas.list(area, look, |row, widths| {
        frame_row(
            state,
            row.index,
            &frames[row.index],
            area.width,
            widths[NAME_COLUMN],
        )
    });
}

fn columns(summary: &Summary, frames: &[Line], width: u16) -> [Column; 4] {
    let widest_number = if frames.len() > 100 { "#100" } else { "#99" };

    // On a wide screen the names do not take all the room, so that the locations stay close.
    let names = frames.iter().map(|frame| summary.names.of(frame.function));
    let longest_name = names.map(str::len).fold(MIN_NAME_WIDTH, usize::max);
    let names = if longest_name + OTHER_COLUMNS_WIDTH < width.into() {
        Column::text("", longest_name + 2)
    } else {
        Column::rest("", 1)
    };

    [
        Column::text("", widest_number.len()),
        names,
        Column::text("", usize::from(width / 3).min(MAX_LOCATION_WIDTH)),
        Column::text("", MODULE_WIDTH).from(MODULE_FROM),
    ]
}

/// The frames that are not in the program's own code are faint.
fn frame_row(
    state: &State,
    number: usize,
    frame: &Line,
    width: u16,
    name_width: usize,
) -> TableRow {
    let summary = state.summary();
    let code = &summary.profile.code;
    let module_path = code.module_path(code.functions[frame.function].module);
    let module = module_path.map_or("", text::file_name);
    let location = match (code.file(frame.file), frame.line) {
        (Some(file), Some(line)) => format!("{}:{line}", text::file_name(file)),
        _ if width < MODULE_FROM => module.into(),
        _ => String::new(),
    };

    let cells = [
        format!("#{number}"),
        text::fit_name(summary.names.of(frame.function), name_width).into(),
        location,
        module.into(),
    ];
    let mut row = if frame.is_own {
        TableRow::new(cells)
    } else {
        TableRow::new(cells.map(|cell| cell.dim()))
    };
    row.is_match = state.search.matches_function(frame.function);
    row
}
