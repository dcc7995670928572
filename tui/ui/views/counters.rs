//! The counters: totals with their history, and each thread's.

use super::canvas::{Canvas, ListPane};
use super::table::{Column, LWP_WIDTH, TableRow};
use super::{parts, wording};
use crate::ui::state::pane;
use ratatui::layout::Rect;
use ratatui::style::Stylize;
use ratatui::text::Line;
use rstack_tools::analysis::counters::{self, CounterRow};
use rstack_tools::profile::Counter;

/// The widths of the texts in a line of totals, and of all of them with their gaps.
const VALUE_WIDTH: usize = 15;
const NAME_WIDTH: usize = 17;
const MEANING_WIDTH: usize = 26;
const TEXT_WIDTH: usize = VALUE_WIDTH + 2 + NAME_WIDTH + 1 + MEANING_WIDTH + 1;

const THREAD_NAME_WIDTH: usize = 12;
/// From this width of the screen on, a counter's column has room for a large count.
const ROOMY_FROM: u16 = 90;
const LARGE_COUNT_WIDTH: usize = 13;

/// A counter, with the texts that describe its total.
struct Total<'a> {
    row: &'a CounterRow,
    counter: &'a Counter,
}

pub fn draw(canvas: &mut Canvas, area: Rect) {
    let summary = canvas.state.summary();
    let (counted, missing): (Vec<Total>, Vec<Total>) = summary
        .counters
        .iter()
        .zip(summary.profile.counters.iter())
        .map(|(row, counter)| Total { row, counter })
        .partition(|total| total.counter.missing.is_none());

    let total_line = |total| total_line(total, area.width);
    let mut lines: Vec<Line> = counted.iter().map(total_line).collect();
    lines.extend(missing_lines(&missing, area.width));

    // The totals take at most two thirds of the height.
    let title = "Counters of the whole run, with a bar for each second";
    let inner = canvas.titled(area, title);
    lines.truncate(usize::from(inner.height) * 2 / 3);
    let lower = parts::below(inner, lines.len());
    canvas.lines(inner, lines);

    draw_threads(canvas, lower, &counted);
}

fn total_line(total: &Total, width: u16) -> Line<'static> {
    let CounterRow {
        value,
        name,
        meaning,
        ..
    } = total.row;
    let text = format!("{value:>VALUE_WIDTH$}  {name:<NAME_WIDTH$} {meaning:<MEANING_WIDTH$} ");

    let room = usize::from(width).saturating_sub(TEXT_WIDTH);
    let latest: Vec<u64> = total.counter.history().rev().take(room).rev().collect();
    let bars = parts::sparkline(&latest, parts::largest(&latest), room);
    Line::from(vec![text.into(), bars.cyan()])
}

/// Says why counters are missing. Neighbours that have the same reason share a sentence.
fn missing_lines(missing: &[Total], width: u16) -> Vec<Line<'static>> {
    let mut lines = Vec::new();
    for group in missing.chunk_by(|one, next| one.counter.missing == next.counter.missing) {
        let names: Vec<&str> = group.iter().map(|total| total.row.name.as_str()).collect();
        let reason = group[0].counter.missing.as_deref().unwrap_or_default();
        let text = format!("Not counted: {}: {reason}", names.join(", "));
        lines.extend(parts::wrapped(&text, width).into_iter().map(Stylize::dim));
    }
    lines
}

fn draw_threads(canvas: &mut Canvas, area: Rect, counted: &[Total]) {
    let state = canvas.state;
    let look = ListPane {
        pane: pane::MAIN,
        title: "By thread",
        if_empty: &wording::no_samples(state),
        columns: &columns(counted, state.sort_title(), area.width),
    };
    canvas.list(area, look, |row, _| {
        let thread = &state.summary().profile.threads[row.thread()];
        let mut cells = vec![thread.tid.to_string(), thread.name.clone()];
        for Total { counter, .. } in counted {
            cells.push(counters::amount(counter, counter.of_thread(row.thread())));
        }
        TableRow::new(cells)
    });
}

/// The counters that do not fit on the screen are left out.
fn columns(counted: &[Total], sort_title: &str, screen_width: u16) -> Vec<Column> {
    let mut columns = vec![
        Column::number("LWP", LWP_WIDTH),
        Column::text("NAME", THREAD_NAME_WIDTH),
    ];
    let mut used = (LWP_WIDTH + 1 + THREAD_NAME_WIDTH + 1) as u16;

    for total in counted {
        let name = &total.row.name;
        let width = if screen_width < ROOMY_FROM {
            name.len()
        } else {
            name.len().max(LARGE_COUNT_WIDTH) + 1
        };
        used += width as u16 + 1;

        let arrow_width = usize::from(name.eq_ignore_ascii_case(sort_title));
        columns.push(Column::number(&name.to_uppercase(), width + arrow_width).from(used));
    }
    columns
}
