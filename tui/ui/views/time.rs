//! The timelines of the threads across the whole screen, and the list of stalls.

use super::canvas::{Canvas, ListPane};
use super::table::{AMOUNT_WIDTH, Column, LWP_WIDTH, TableRow};
use super::{layout, timeline};
use crate::ui::data::summary::Summary;
use crate::ui::data::threads::ThreadRow;
use crate::ui::state::{ClickTarget, pane};
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::Stylize;
use ratatui::text::Line;
use rstack_tools::analysis::stalls::Stall;
use rstack_tools::analysis::threads::IoWaits;
use rstack_tools::model::Micros;
use rstack_tools::text::{self, printable};
use std::cmp::Reverse;
use unicode_width::UnicodeWidthStr;

const NAME_WIDTH: usize = 10;
/// The columns before a timeline: the thread's id and its name, each with a space after it.
const LABEL_WIDTH: u16 = (LWP_WIDTH + NAME_WIDTH + 2) as u16;
/// The rows that the timelines take besides their own: the title and the axis.
const HEADING_ROWS: usize = 2;
/// The axis has a time every so many columns.
const AXIS_STEP: u16 = 15;

pub fn draw(canvas: &mut Canvas, area: Rect) {
    let threads = canvas.state.summary().threads.len();
    let height = (threads + HEADING_ROWS).min(layout::max_upper_rows(area)) as u16;
    let [upper, lower] =
        Layout::vertical([Constraint::Length(height), Constraint::Fill(1)]).areas(area);

    draw_timelines(canvas, upper);
    draw_stalls(canvas, lower);
}

/// The thread of the selected stall comes first, then the others that have stalls, then the busiest.
fn draw_timelines(canvas: &mut Canvas, area: Rect) {
    let summary = canvas.state.summary();
    let selected = canvas.state.selected_stall().map(|stall| stall.cell.thread);
    let mut rows: Vec<&ThreadRow> = summary.threads.iter().collect();
    rows.sort_by_cached_key(|row| {
        let has_stall = row.timeline.iter().any(|slot| slot.has_stall);
        let active = row.totals.active_time(IoWaits::Active).checked_ilog2();
        Reverse((Some(row.id) == selected, has_stall, active))
    });

    let room = usize::from(area.height).saturating_sub(HEADING_ROWS);
    let title = format!("{} of {} threads", rows.len().min(room), rows.len());
    let inner = canvas.titled(area, &title);
    timeline::draw_legend(canvas, area);

    let width = inner.width.saturating_sub(LABEL_WIDTH);
    let lanes = rows.iter().take(room).map(|row| lane(summary, row, width));
    canvas.lines(inner, [axis(summary, width)].into_iter().chain(lanes));

    for column in 0..width {
        let x = inner.x + LABEL_WIDTH + column;
        let target = ClickTarget::Moment(moment_at(summary, column, width));
        canvas.on_click(
            Rect {
                x,
                width: 1,
                ..inner
            },
            target,
        );
    }
}

/// When a column begins, in a timeline of this width.
fn moment_at(summary: &Summary, column: u16, width: u16) -> Micros {
    let time = &summary.recent;
    let offset = (time.end - time.start) as f64 * f64::from(column) / f64::from(width);
    time.start + offset as Micros
}

fn axis(summary: &Summary, width: u16) -> Line<'static> {
    let mut text = " ".repeat(LABEL_WIDTH.into());
    for column in (0..width.saturating_sub(AXIS_STEP / 2)).step_by(AXIS_STEP.into()) {
        let time = format!("▏{:.2} s", moment_at(summary, column, width) as f64 / 1e6);
        text += &format!("{time:<0$}", usize::from(AXIS_STEP));
    }
    text.trim_end().to_owned().dim().into()
}

fn lane(summary: &Summary, row: &ThreadRow, width: u16) -> Line<'static> {
    let thread = &summary.profile.threads[row.id];
    let name = text::fit(&printable(&thread.name), NAME_WIDTH).into_owned();
    let padding = " ".repeat(NAME_WIDTH.saturating_sub(name.width()));

    let mut line = timeline::marks(row, width.into());
    let label = format!("{:>LWP_WIDTH$} {name}{padding} ", thread.tid);
    line.spans.insert(0, label.into());
    line
}

fn draw_stalls(canvas: &mut Canvas, area: Rect) {
    let summary = canvas.state.summary();
    let look = ListPane {
        pane: pane::MAIN,
        title: "Stalls, the longest first",
        if_empty: "No thread that is normally busy has paused for 100 ms or more in this time.",
        columns: &[
            Column::number("LENGTH", AMOUNT_WIDTH - 2),
            Column::number("AT", AMOUNT_WIDTH - 2),
            Column::number("LWP", LWP_WIDTH),
            Column::rest("CAUSE", 1),
        ],
    };
    canvas.list(area, look, |row, _| {
        let stall = &summary.diagnosis.stalls[row.index];
        TableRow::new([
            text::time(stall.length() as f64),
            format!("{:.2} s", stall.time.start as f64 / 1e6),
            summary.profile.threads[stall.cell.thread].tid.to_string(),
            cause(summary, stall),
        ])
    });
}

fn cause(summary: &Summary, stall: &Stall) -> String {
    let profile = &*summary.profile;
    let activities = &summary.diagnosis.activities;
    let place = |stack| activities.place(profile, stack).describe(profile);

    let doing = activities.describe(profile, stall.cell);
    let own_place = stall.place(profile, activities).describe(profile);
    match stall.holder {
        Some((_, stack)) => format!("held in {}: {doing} in {own_place}", place(stack)),
        None => format!("{own_place}, {doing}"),
    }
}
