//! Any deadlock or order that can deadlock, the locks, and who holds and who waits for the selected one.

use super::canvas::{Canvas, ListPane};
use super::table::{AMOUNT_WIDTH, Column, PERCENT_WIDTH, TableRow};
use super::{layout, parts};
use crate::ui::data::summary::Summary;
use crate::ui::rows::LOCK_STACK_CALLS;
use crate::ui::state::pane;
use ratatui::layout::Rect;
use ratatui::style::Stylize;
use ratatui::text::Line;
use rstack_tools::analysis::locks::{self, Lock};
use rstack_tools::model::StackId;
use rstack_tools::model::record::Stuck;
use rstack_tools::text::{fine_time, percent, thousands, time};

/// How many calls of a deadlocked thread's stack are shown.
const DEADLOCK_CALLS: usize = 2;

pub fn draw(canvas: &mut Canvas, area: Rect) {
    let state = canvas.state;
    let locks = &state.summary().locks;

    let rest = draw_deadlocks(canvas, area);
    let rest = draw_orders(canvas, rest);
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

/// Returns the room that is left, which is all of it if no order can deadlock.
fn draw_orders(canvas: &mut Canvas, area: Rect) -> Rect {
    let summary = canvas.state.summary();
    let profile = &*summary.profile;
    let cycles = profile.lock_check.iter().flat_map(|check| &check.cycles);

    let mut lines: Vec<Line> = Vec::new();
    for cycle in cycles.take(layout::max_upper_rows(area)) {
        lines.push(locks::describe_cycle(profile, cycle).red().bold().into());
        for edge in cycle {
            let calls = summary
                .names
                .brief_stack(profile, edge.site.stack, DEADLOCK_CALLS);
            let sentence = format!("  {}, in {calls}", locks::describe_edge(profile, edge));
            lines.extend(parts::wrapped(&sentence, area.width));
        }
    }
    lines.truncate(layout::max_upper_rows(area));
    if lines.is_empty() {
        return area;
    }

    let inner = canvas.titled(area, "Orders that can deadlock");
    let rest = parts::below(inner, lines.len());
    canvas.lines(inner, lines);
    rest
}

/// Says what a deadlocked thread waits for, and where.
fn stuck_lines(summary: &Summary, stuck: &Stuck, width: u16) -> Vec<Line<'static>> {
    let profile = &*summary.profile;
    let thread = &profile.threads[stuck.thread];
    let wait = &stuck.description;
    let sentence = format!("{} is {wait}", thread.title());
    let calls = summary
        .names
        .brief_stack(profile, stuck.stack, DEADLOCK_CALLS);

    let mut lines = parts::wrapped(&sentence, width);
    lines.push(format!("    in {calls}").bold().into());
    lines
}

fn draw_locks(canvas: &mut Canvas, area: Rect) {
    let summary = canvas.state.summary();
    let is_counted = summary.profile.lock_check.is_some();

    let mut columns = vec![
        Column::number("WAITED", AMOUNT_WIDTH),
        Column::number("MEAN WAITERS", 12),
        Column::number("PEAK", 5),
    ];
    if is_counted {
        columns.push(Column::number("TAKEN", 11));
        columns.extend(["HELD", "LONGEST"].map(|title| Column::number(title, AMOUNT_WIDTH)));
    }
    columns.push(Column::rest("LOCK", 1));

    let look = ListPane {
        pane: pane::MAIN,
        title: "Locks",
        if_empty: "No thread has been seen waiting for a lock.",
        columns: &columns,
    };
    canvas.list(area, look, |row, _| {
        let lock = &summary.locks[row.index];
        let mut cells = vec![
            time(lock.wait_us as f64),
            format!("{:.2}", lock.mean_waiters),
            lock.peak_waiters.to_string(),
        ];
        if is_counted {
            let (held, longest) = lock.counts.and_then(|it| it.hold_times()).unzip();
            let taken = lock.counts.map(|it| thousands(it.acquisitions));
            let counted = [taken, held.map(fine_time), longest.map(fine_time)];
            cells.extend(counted.map(|cell| cell.unwrap_or("-".into())));
        }
        cells.push(summary.profile.waits.objects[lock.object].title());
        TableRow::new(cells)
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
