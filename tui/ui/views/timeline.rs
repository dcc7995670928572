//! A thread's timeline as one row of marks, and their legend.

use super::canvas::Canvas;
use crate::ui::data::threads::{Slot, ThreadRow};
use ratatui::layout::Rect;
use ratatui::style::{Color, Stylize};
use ratatui::text::{Line, Span};
use rstack_tools::analysis::activity::Activity;

/// The legend is left out unless it leaves this many columns for the pane's title.
const TITLE_WIDTH: u16 = 23;
/// Any other activity counts this many times as much as idleness.
const BUSY_WEIGHT: u64 = 3;

/// How an activity is drawn.
struct Mark {
    symbol: &'static str,
    colour: Color,
    name: &'static str,
}

/// The marks in the order of [`Activity`].
const MARKS: [Mark; Activity::COUNT] = [
    Mark::new("█", Color::Green, "run"),
    Mark::new("░", Color::Magenta, "queue"),
    Mark::new("×", Color::Red, "lock"),
    Mark::new("~", Color::LightBlue, "I/O"),
    Mark::new("·", Color::Reset, "idle"),
    Mark::new("-", Color::Cyan, "wait"),
];
const STALL: Mark = Mark::new("!", Color::Red, "stall");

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

pub fn colour_of(activity: Activity) -> Color {
    MARKS[activity as usize].colour
}

/// A column that has any part of a stall shows that, so a stall never averages away.
pub fn marks(row: &ThreadRow, width: usize) -> Line<'static> {
    let slots = row.timeline.len();
    let column = |index: usize| {
        let start = index * slots / width;
        let end = ((index + 1) * slots / width).max(start + 1);
        let covered = row.timeline.get(start..end).unwrap_or_default();

        if covered.iter().any(|slot| slot.has_stall) {
            return STALL.span().bold().reversed();
        }
        dominant_mark(covered).map_or(Span::from(" "), Mark::span)
    };
    (0..width).map(column).collect()
}

/// The mark of the activity that most of these slots went to, if the thread was seen in them.
/// Idleness needs three quarters of the time, or it would hide short bursts of work.
fn dominant_mark(slots: &[Slot]) -> Option<&'static Mark> {
    let time = |activity: usize| -> u64 {
        let times = slots.iter().map(|slot| u64::from(slot.times[activity]));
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
pub fn draw_legend(canvas: &mut Canvas, area: Rect) {
    let explain = |mark: &Mark| [" ".into(), mark.span(), format!(" {}", mark.name).into()];
    let marks = MARKS.iter().chain([&STALL]).flat_map(explain);
    let legend: Line = marks.chain([" ".into()]).collect();

    let width = legend.width() as u16;
    if let Some(x) = area.width.checked_sub(width + 1)
        && x >= TITLE_WIDTH
    {
        canvas.lines(Rect { x, width, ..area }, [legend]);
    }
}
