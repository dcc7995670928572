//! Any deadlock, the contended locks, and who holds and who waits for the selected one.

use super::canvas::{Canvas, ListPane};
use super::table::{AMOUNT_WIDTH, Column, PERCENT_WIDTH, TableRow};
use super::{layout, parts};
use crate::ui::data::summary::Summary;
use crate::ui::rows::LOCK_STACK_CALLS;
use crate::ui::state::pane;
use ratatui::layout::Rect;
use ratatui::style::Stylize;
use ratatui::text::Line;
use rstack_tools::analysis::locks::Lock;
use rstack_tools::model::StackId;
use rstack_tools::model::record::Stuck;
use rstack_tools::text::{percent, time};

/// How many calls of a deadlocked thread's stack are shown.
const DEADLOCK_CALLS: usize = 2;

pub fn draw(canvas: &mut Canvas, area: Rect) {
    let state = canvas.state;
    let locks = &state.summary().locks;

    let rest = draw_deadlocks(canvas, area);
    let [upper, lower] = layout::list_and_rest(rest, locks.len());
    draw_locks(canvas, upper);
    if let Some(row) = state.main_row() {
        draw_holders_and_waiters(canvas, lower, &locks[row.index]);
    }
}

/// Returns the room that is left, which is all of it if there is no deadlock.
fn draw_deadlocks(canvas: &mut Canvas, area: Rect) -> Rect {
    let summary = canvas.state.summary();
    let stuck_threads = summary.profile.waits.stuck();
    let lines: Vec<Line> = stuck_threads
        .flat_map(|stuck| stuck_lines(summary, stuck, area.width))
        .take(layout::max_upper_rows(area))
        .collect();
    if lines.is_empty() {
        return area;
    }

    let mut deadlocks = summary.profile.waits.deadlocks.iter();
    let is_likely = deadlocks.all(|deadlock| deadlock.is_likely);
    let inner = canvas.titled(
        area,
        if is_likely {
            "Likely deadlock"
        } else {
            "Deadlock"
        },
    );
    let rest = parts::below(inner, lines.len());
    canvas.lines(inner, lines);
    rest
}

/// Says what a deadlocked thread waits for, and where.
fn stuck_lines(summary: &Summary, stuck: &Stuck, width: u16) -> Vec<Line<'static>> {
    let profile = &*summary.profile;
    let thread = &profile.threads[stuck.thread];
    let wait = &stuck.description;
    let sentence = format!("LWP {} \"{}\" is {wait}", thread.tid, thread.name);
    let calls = summary
        .names
        .brief_stack(profile, stuck.stack, DEADLOCK_CALLS);

    let mut lines = parts::wrapped(&sentence, width);
    lines.push(format!("    in {calls}").bold().into());
    lines
}

fn draw_locks(canvas: &mut Canvas, area: Rect) {
    let summary = canvas.state.summary();
    let look = ListPane {
        pane: pane::MAIN,
        title: "Locks",
        if_empty: "No thread has been seen waiting for a lock.",
        columns: &[
            Column::number("WAITED", AMOUNT_WIDTH),
            Column::number("MEAN WAITERS", 12),
            Column::number("PEAK", 5),
            Column::rest("LOCK", 1),
        ],
    };
    canvas.list(area, look, |row, _| {
        let lock = &summary.locks[row.index];
        TableRow::new([
            time(lock.wait_us as f64),
            format!("{:.2}", lock.mean_waiters),
            lock.peak_waiters.to_string(),
            summary.profile.waits.objects[lock.object].title(),
        ])
    });
}

fn draw_holders_and_waiters(canvas: &mut Canvas, area: Rect, lock: &Lock) {
    let [first, second] = layout::halves(area, layout::WIDE / 2);
    let held_in = "Held in (the code to fix), % of its wait";
    draw_stacks(canvas, first, pane::HOLDERS, held_in, &lock.holders);
    draw_stacks(canvas, second, pane::WAITERS, "Waiting in", &lock.waiters);
}

fn draw_stacks(
    canvas: &mut Canvas,
    area: Rect,
    pane: usize,
    title: &str,
    stacks: &[(StackId, u64)],
) {
    let summary = canvas.state.summary();
    let profile = &*summary.profile;
    let whole = stacks.iter().map(|(_, value)| value).sum();
    let look = ListPane {
        pane,
        title,
        if_empty: "Not known.",
        columns: &[Column::number("", PERCENT_WIDTH), Column::rest("", 1)],
    };
    canvas.list(area, look, |row, _| {
        let share = format!("{:.1}%", percent(row.value, whole));
        let calls = summary
            .names
            .brief_stack(profile, row.stack(), LOCK_STACK_CALLS);
        let is_likely = profile.code.is_of_likely_holder(row.stack());
        let mark = if is_likely { "(likely) " } else { "" };
        TableRow::new([share, format!("{mark}{calls}")])
    });
}
