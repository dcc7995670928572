//! The threads, each with its timeline, and the stack of the selected one.

use super::canvas::{Canvas, ListPane};
use super::table::{Column, LWP_WIDTH, PERCENT_WIDTH, TableRow};
use super::{frames, layout, parts, timeline, wording};
use crate::ui::data::summary::Summary;
use crate::ui::data::threads::ThreadRow;
use crate::ui::state::{State, pane};
use ratatui::layout::Rect;
use ratatui::style::Stylize;
use ratatui::text::Span;
use rstack_tools::model::metric::{CPU, LOCK_WAIT, RUN_QUEUE, WALL};
use rstack_tools::profile::Cell;

/// The longest name that the kernel keeps, and how much of it a narrow screen shows.
const WHOLE_NAME_WIDTH: usize = 15;
const SHORT_NAME_WIDTH: usize = 12;
const MAX_TIMELINE_WIDTH: usize = 60;
/// The widths of the screen from which these are shown.
const TIMELINE_FROM: u16 = 60;
const WHOLE_NAME_FROM: u16 = 100;
const QUEUE_FROM: u16 = 100;
const STACK_FROM: u16 = 140;
/// The indices of the columns whose cells depend on their width.
const TIMELINE_COLUMN: usize = 5;
const STACK_COLUMN: usize = 7;
/// How many calls of a thread's latest stack its row shows.
const STACK_CALLS: usize = 2;

pub fn draw(canvas: &mut Canvas, area: Rect) {
    let state = canvas.state;
    let summary = state.summary();
    let [upper, lower] = layout::list_and_rest(area, summary.threads.len());

    let look = ListPane {
        pane: pane::MAIN,
        title: &format!("Threads by {}", state.sort_title().to_lowercase()),
        if_empty: &wording::no_samples(state),
        columns: &columns(summary, area.width),
    };
    canvas.list(upper, look, |row, widths| {
        thread_row(summary, &summary.threads[row.index], widths)
    });
    timeline::draw_legend(canvas, upper);

    let title = stack_title(state).unwrap_or_else(|| "Stack".into());
    frames::draw(canvas, lower, &title);
}

fn columns(summary: &Summary, width: u16) -> [Column; 8] {
    let name_width = if width < WHOLE_NAME_FROM {
        SHORT_NAME_WIDTH
    } else {
        WHOLE_NAME_WIDTH
    };
    let seconds = (summary.recent.end - summary.recent.start) as f64 / 1e6;
    let timeline_title = if summary.recent.end == summary.known.end {
        format!("LAST {seconds:.0} s")
    } else {
        "THE WINDOW".into()
    };
    // The timeline gets a little less than a quarter of the screen.
    let timeline_width = usize::from(width / 4).saturating_sub(6);

    [
        Column::number("LWP", LWP_WIDTH),
        Column::text("NAME", name_width),
        Column::number("CPU%", 5),
        Column::number("QUEUE%", 7).from(QUEUE_FROM),
        Column::number("LOCK%", PERCENT_WIDTH),
        Column::picture(&timeline_title, timeline_width.min(MAX_TIMELINE_WIDTH))
            .from(TIMELINE_FROM),
        Column::rest("NOW", 1),
        Column::rest("IN", 1).from(STACK_FROM),
    ]
}

fn thread_row(summary: &Summary, row: &ThreadRow, widths: &[usize]) -> TableRow {
    let profile = &*summary.profile;
    let thread = &profile.threads[row.id];
    let share = |metric| parts::share(row.totals.values[metric], row.totals.values[WALL]);

    let now = match row.place {
        _ if thread.has_exited => "exited".dim(),
        Some(latest) => {
            let activity = summary.diagnosis.activities.of(profile, latest);
            Span::from(doing(summary, latest)).fg(timeline::colour_of(activity))
        }
        None => "".dim(),
    };
    let calls = match row.place {
        Some(latest) if widths[STACK_COLUMN] > 0 => {
            summary
                .names
                .brief_stack(profile, latest.stack, STACK_CALLS)
        }
        _ => String::new(),
    };

    TableRow::new([
        thread.tid.to_string().into(),
        thread.name.clone().into(),
        share(CPU),
        share(RUN_QUEUE),
        share(LOCK_WAIT),
        timeline::marks(row, widths[TIMELINE_COLUMN]),
        now.into(),
        calls.into(),
    ])
}

/// The stack can tell more of a wait than its object does.
fn doing(summary: &Summary, cell: Cell) -> String {
    let activities = &summary.diagnosis.activities;
    match activities.clue(cell.stack) {
        Some(_) => activities.describe(&summary.profile, cell),
        None => summary.profile.waits.describe(cell.state),
    }
}

/// Returns `None` if no thread is selected, or if it has never been seen.
fn stack_title(state: &State) -> Option<String> {
    let summary = state.summary();
    let row = state.main_row()?;
    let thread = &summary.profile.threads[row.thread()];
    let latest = summary.threads[row.index].place?;

    if thread.has_exited {
        return Some(format!("LWP {}, when it was last seen", thread.tid));
    }
    let doing = doing(summary, latest);
    Some(match summary.profile.processes.titles.get(&thread.pid) {
        Some(title) => format!("LWP {} ({title}) is {doing}", thread.tid),
        None => format!("LWP {} is {doing}", thread.tid),
    })
}
