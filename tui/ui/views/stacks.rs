//! The stacks of a thread, a lock or an allocation site, and the frames of one stack.

use super::table::Column;
use super::{Canvas, no_samples, split};
use ratatui::layout::Rect;
use ratatui::style::Stylize;
use ratatui::text::Line;
use rstack_tools::analysis::own_code::is_own;
use rstack_tools::text;

pub fn draw(canvas: &mut Canvas, area: Rect) {
    let state = canvas.state;
    let (summary, detail) = (state.summary(), state.detail());
    let stacks = detail.map_or(&[][..], |detail| &detail.stacks);
    let [upper, lower] = split(area, stacks.len());
    let widest = stacks
        .iter()
        .take(200)
        .map(|row| row.what.len())
        .max()
        .unwrap_or(0)
        .clamp(5, usize::from(area.width / 3).max(5));
    let columns = [
        Column::number("%", 5),
        Column::number("AMOUNT", 10),
        Column::text("WHILE", widest),
        Column::rest("IN", 1),
    ];
    let title = format!("Stacks of {}", detail.map_or("", |detail| &detail.title));
    canvas.list(
        (0, upper),
        &title,
        &no_samples(state),
        &columns,
        |row, _| {
            let row = &stacks[row.index];
            let gist = summary.names.brief_stack(&summary.profile, row.stack, 4);
            (
                [
                    format!("{:.1}", row.share),
                    row.amount.clone(),
                    row.what.clone(),
                    gist,
                ]
                .map(Line::from)
                .into(),
                false,
            )
        },
    );
    frames(canvas, lower, "Frames, innermost first");
}

/// The second pane of a view whose rows each have a stack. The runtime's frames are faint.
pub fn frames(canvas: &mut Canvas, area: Rect, title: &str) {
    let state = canvas.state;
    let (summary, profile, frames) = (state.summary(), &*state.summary().profile, state.frames());
    let place = usize::from(area.width / 3).min(40);
    // On a wide screen, the places stay close to the names.
    let longest = frames
        .iter()
        .map(|line| summary.names.of(line.function).len())
        .max()
        .unwrap_or(0)
        .max(40);
    let columns = [
        Column::text("", 3 + usize::from(frames.len() > 100)),
        if longest + 80 < area.width.into() {
            Column::text("", longest + 2)
        } else {
            Column::rest("", 1)
        },
        Column::text("", place),
        Column::text("", 24).from(140),
    ];
    canvas.list((1, area), title, "", &columns, |row, _| {
        let line = &frames[row.index];
        let module = profile
            .code
            .module_path(profile.code.functions[line.function].module)
            .map_or("", text::file_name);
        let place = profile
            .code
            .file(line.file)
            .zip(line.line)
            .map(|(file, number)| format!("{}:{number}", text::file_name(file)));
        let place = place.unwrap_or_else(|| if area.width < 140 { module } else { "" }.into());
        let cells = [
            format!("#{}", row.index),
            summary.names.of(line.function).into(),
            place,
            module.into(),
        ];
        (
            cells
                .map(|cell| {
                    if is_own(profile, line) {
                        Line::from(cell)
                    } else {
                        cell.dim().into()
                    }
                })
                .into(),
            state.matches(line.function),
        )
    });
}
