//! The threads, each with its timeline, and the stack of the selected one.

use super::canvas::{Canvas, ListPane};
use super::table::{Column, LWP_WIDTH, PERCENT_WIDTH, TableRow};
use super::{frames, layout, parts, wording};
use crate::ui::data::summary::{Summary, ThreadRow};
use crate::ui::state::{State, pane};
use ratatui::layout::Rect;
use ratatui::style::{Color, Stylize};
use ratatui::text::{Line, Span};
use rstack_tools::analysis::threads::Activity;
use rstack_tools::model::metric::{CPU, LOCK_WAIT, RUN_QUEUE, WALL};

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
/// The legend is left out unless it leaves this many columns for the pane's title.
const TITLE_WIDTH: u16 = 32;
/// In a timeline, any other activity counts this many times as much as idleness.
const BUSY_WEIGHT: u64 = 3;

/// How an activity is drawn.
struct Mark {
    symbol: &'static str,
    colour: Color,
    name: &'static str,
}

/// The marks in the order of [`Activity`].
const MARKS: [Mark; 5] = [
    Mark::new("█", Color::Green, "running"),
    Mark::new("░", Color::Magenta, "runnable"),
    Mark::new("×", Color::Red, "lock"),
    Mark::new("~", Color::LightBlue, "I/O"),
    Mark::new("·", Color::Reset, "idle"),
];

impl Mark {
    const fn new(symbol: &'static str, colour: Color, name: &'static str) -> Mark {
        Mark {
            symbol,
            colour,
            name,
        }
    }

    fn span(&self) -> Span<'static> {
        self.symbol.fg(self.colour)
    }
}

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
    draw_legend(canvas, upper);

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
    let timeline_title = format!("LAST {seconds:.0} s");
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
            let mark = &MARKS[Activity::of(profile, latest.state) as usize];
            Span::from(profile.waits.describe(latest.state)).fg(mark.colour)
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
        timeline(row, widths[TIMELINE_COLUMN]),
        now.into(),
        calls.into(),
    ])
}

fn timeline(row: &ThreadRow, width: usize) -> Line<'static> {
    let moments = row.timeline.len();
    let column = |index: usize| {
        let start = index * moments / width;
        let end = ((index + 1) * moments / width).max(start + 1);
        let covered = row.timeline.get(start..end).unwrap_or_default();
        dominant_mark(covered).map_or(Span::from(" "), Mark::span)
    };
    (0..width).map(column).collect()
}

/// The mark of the activity that most of these moments went to, if the thread was seen in them.
/// Idleness needs three quarters of the time, or it would hide short bursts of work.
fn dominant_mark(moments: &[[u32; MARKS.len()]]) -> Option<&'static Mark> {
    let time = |activity: usize| -> u64 {
        let times = moments.iter().map(|moment| u64::from(moment[activity]));
        times.sum()
    };
    let weighted_time = |&activity: &usize| {
        let is_idle = activity == Activity::Idle as usize;
        time(activity) * if is_idle { 1 } else { BUSY_WEIGHT }
    };

    let dominant = (0..MARKS.len()).max_by_key(weighted_time)?;
    (time(dominant) > 0).then_some(&MARKS[dominant])
}

/// Explains the marks, at the right end of the pane's title.
fn draw_legend(canvas: &mut Canvas, area: Rect) {
    let explain = |mark: &Mark| [" ".into(), mark.span(), format!(" {} ", mark.name).into()];
    let legend: Line = MARKS.iter().flat_map(explain).collect();

    let width = legend.width() as u16;
    if let Some(x) = area.width.checked_sub(width + 1)
        && x >= TITLE_WIDTH
    {
        canvas.lines(Rect { x, width, ..area }, [legend]);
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
    let doing = summary.profile.waits.describe(latest.state);
    Some(format!("LWP {} is {doing}", thread.tid))
}
