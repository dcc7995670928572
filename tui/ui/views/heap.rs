//! The live bytes beside the resident memory over time, and the allocation sites by growth.

use super::canvas::{Canvas, ListPane};
use super::table::{AMOUNT_WIDTH, Column, TableRow};
use super::{frames, layout, parts};
use crate::ui::data::summary::Summary;
use crate::ui::rows::SortKey;
use crate::ui::state::{State, pane};
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::{Color, Stylize};
use ratatui::text::Line;
use rstack_tools::analysis::growth::Site;
use rstack_tools::profile::Point;
use rstack_tools::profile::heap::Heap;
use rstack_tools::text::{self, size, thousands};

/// The charts get a fifth of the height, within these limits.
const MIN_CHART_HEIGHT: u16 = 2;
const MAX_CHART_HEIGHT: u16 = 9;
const MAX_MISUSES: usize = 3;
/// How many calls of a site's stack are shown.
const SITE_CALLS: usize = 3;
const GROWTH_WIDTH: usize = 12;
const MAX_HISTORY_WIDTH: usize = 24;
/// The index of the HISTORY column.
const HISTORY_COLUMN: usize = 1;
/// The widths of the screen from which these columns are shown.
const HISTORY_FROM: u16 = 70;
const BLOCKS_FROM: u16 = 110;

const SITES_TITLE: &str = "Allocation sites";
const NO_SITES: &str = "No allocation has been seen: the program makes none or too few to sample, \
    or has an allocator of its own.";

pub fn draw(canvas: &mut Canvas, area: Rect) {
    let state = canvas.state;
    let summary = state.summary();
    let chart_height = (area.height / 5).clamp(MIN_CHART_HEIGHT, MAX_CHART_HEIGHT);
    let [charts, rest] =
        Layout::vertical([Constraint::Length(chart_height), Constraint::Fill(1)]).areas(area);

    let heap = summary.profile.heap.as_ref();
    let live = heap.map(live_bytes).unwrap_or_default();
    let resident = &summary.profile.resident.points;
    let [left, right] = layout::side_by_side(charts);
    draw_chart(canvas, left, "Live", &live, Color::Magenta);
    draw_chart(canvas, right, "RSS", resident, Color::Cyan);

    let Some(heap) = heap else {
        let inner = canvas.titled(rest, SITES_TITLE);
        return canvas.paragraphs(inner, why_untracked(state));
    };

    let mut remarks = remarks(state, heap, rest.width);
    remarks.truncate(usize::from(rest.height) / 2);
    let lists = parts::below(rest, remarks.len());
    canvas.lines(rest, remarks);

    let [upper, lower] = layout::list_and_rest(lists, summary.sites.len());
    draw_sites(canvas, upper, heap);
    frames::draw(canvas, lower, "Allocated in");
}

/// The bytes in use at each snapshot of the heap, and now.
fn live_bytes(heap: &Heap) -> Vec<Point> {
    let now = heap.now();
    let snapshots = heap.snapshots.iter().chain([&now]);
    snapshots
        .map(|snapshot| Point {
            at: snapshot.at,
            value: snapshot.cells.iter().map(|(_, bytes)| bytes).sum(),
        })
        .collect()
}

/// Draws a level over the run's time, from zero up.
fn draw_chart(canvas: &mut Canvas, area: Rect, name: &str, points: &[Point], colour: Color) {
    let values = points.iter().map(|point| point.value);
    let title = match points.last() {
        Some(latest) => {
            let highest = size(values.clone().max().unwrap_or(0) as f64);
            format!("{name} {}, at most {highest}", size(latest.value as f64))
        }
        None => name.into(),
    };
    let area = canvas.titled(area, &title);

    let summary = canvas.state.summary();
    let end = summary.profile.time().end;
    let start = end.saturating_sub((summary.seconds * 1e6) as u64);
    let ceiling = parts::ceiling(values);
    // The height of a column, in rows, is that of the last point before the column's end.
    let height_of = |column: u16| {
        let at = start + (end - start) * u64::from(column + 1) / u64::from(area.width);
        let known = points[..points.partition_point(|point| point.at <= at)].last();
        let share = known.map_or(0.0, |point| point.value as f64 / ceiling as f64);
        share * f64::from(area.height)
    };

    let row = |rows_below: u16| {
        let bar = |column| parts::bar(height_of(column) - f64::from(rows_below));
        let bars: String = (0..area.width).map(bar).collect();
        Line::from(bars.fg(colour))
    };
    canvas.lines(area, (0..area.height).rev().map(row));
}

/// The note that says why the last attempt to track the heap failed, unless it is tracked now.
fn refusal(state: &State) -> Option<&str> {
    if state.is_tracking_heap {
        return None;
    }
    let mut notes = state.summary().profile.quality.notes.iter();
    let note = notes.rfind(|note| note.starts_with("cannot track the heap"))?;
    Some(note)
}

fn why_untracked(state: &State) -> &str {
    if let Some(refusal) = refusal(state) {
        refusal
    } else if state.is_tracking_heap {
        "Waiting for a moment at which a thread can be borrowed without harm…"
    } else if state.is_attached() {
        "The heap is not being tracked. Press H to start, or o to see what it holds already."
    } else {
        "The heap was not tracked in this run. rtop --heap does that."
    }
}

/// The lines above the sites: how the heap is tracked, any warnings, and the first misuses.
fn remarks(state: &State, heap: &Heap, width: u16) -> Vec<Line<'static>> {
    let is_stopped = !heap.is_tracking && state.is_attached();
    let stopped = if is_stopped { "Stopped. " } else { "" };
    let mut lines = parts::wrapped(&format!("{stopped}Heap: {}", heap.method()), width);
    if let Some(warning) = heap.warning() {
        lines.extend(parts::wrapped(&warning, width));
    }
    if let Some(refusal) = refusal(state) {
        lines.extend(parts::wrapped(refusal, width));
    }

    let summary = state.summary();
    let profile = &*summary.profile;
    for misuse in heap.misuses.iter().take(MAX_MISUSES) {
        lines.push(misuse.title().red().bold().into());
        for (step, site) in misuse.steps() {
            let calls = summary.names.brief_stack(profile, site.stack, SITE_CALLS);
            lines.push(format!("  {step} in {calls}").into());
        }
    }
    lines
}

fn draw_sites(canvas: &mut Canvas, area: Rect, heap: &Heap) {
    let summary = canvas.state.summary();
    let history_width = usize::from(area.width / 10).min(MAX_HISTORY_WIDTH);

    // The column that the sites are sorted by is always shown.
    let sort_key = canvas.state.sort_key();
    let blocks_from = match sort_key {
        Some(SortKey::Blocks) => 0,
        _ => BLOCKS_FROM,
    };
    let shows_mapped =
        sort_key == Some(SortKey::Mapped) || summary.sites.iter().any(|site| site.mapped > 0);

    let look = ListPane {
        pane: pane::MAIN,
        title: SITES_TITLE,
        if_empty: NO_SITES,
        columns: &[
            Column::number("GROWTH", GROWTH_WIDTH),
            Column::picture("HISTORY", history_width).from(HISTORY_FROM),
            Column::number("IN USE", AMOUNT_WIDTH),
            Column::number("BLOCKS", AMOUNT_WIDTH).from(blocks_from),
            Column::number("ALLOCATED", AMOUNT_WIDTH),
            Column::number("MMAP", AMOUNT_WIDTH).only_if(shows_mapped),
            Column::number("LEAKED", AMOUNT_WIDTH).only_if(heap.leaks.is_some()),
            Column::rest("SITE", 1),
        ],
    };
    canvas.list(area, look, |row, widths| {
        site_row(summary, &summary.sites[row.index], widths[HISTORY_COLUMN])
    });
}

fn site_row(summary: &Summary, site: &Site, history_width: usize) -> TableRow {
    let growth = if site.grows_steadily() {
        text::rate(site.growth()).red().bold()
    } else {
        text::rate(site.growth()).into()
    };
    let levels = site.history.levels();
    let history = parts::sparkline(&levels, parts::largest(&levels), history_width);
    let calls = summary
        .names
        .brief_stack(&summary.profile, site.stack, SITE_CALLS);

    TableRow::new([
        growth,
        history.magenta(),
        size(site.live.bytes as f64).into(),
        thousands(site.live.objects).into(),
        size(site.allocated.bytes as f64).into(),
        size(site.mapped as f64).into(),
        size(site.leaked as f64).into(),
        calls.into(),
    ])
}
