//! Any deadlock, the contended locks, and who holds and who waits for the selected one.

use super::table::Column;
use super::{Canvas, WIDE, halves, parts, split};
use ratatui::layout::Rect;
use ratatui::style::Stylize;
use ratatui::text::Line;
use rstack_tools::text::{percent, time};

pub fn draw(canvas: &mut Canvas, mut area: Rect) {
    let state = canvas.state;
    let (summary, profile) = (state.summary(), &*state.summary().profile);
    let stuck = profile
        .waits
        .deadlocks
        .iter()
        .flatten()
        .take(area.height.into())
        .flat_map(|stuck| {
            let thread = &profile.threads[stuck.thread];
            let what = parts::wrapped(
                &format!(
                    "LWP {} \"{}\" is {}",
                    thread.tid, thread.name, stuck.description
                ),
                area.width,
            );
            what.into_iter().chain([format!(
                "    in {}",
                summary.names.brief_stack(profile, stuck.stack, 2)
            )
            .bold()
            .into()])
        });
    let stuck: Vec<Line> = stuck.take(usize::from(area.height) * 3 / 5).collect();
    if !stuck.is_empty() {
        let inner = canvas.titled(area, "Deadlock");
        area = parts::below(inner, stuck.len());
        canvas.lines(inner, stuck);
    }
    let [upper, lower] = split(area, summary.locks.len());
    let columns = [
        Column::number("WAITED", 10),
        Column::number("MEAN WAITERS", 12),
        Column::number("PEAK", 5),
        Column::rest("LOCK", 1),
    ];
    canvas.list(
        (0, upper),
        "Locks",
        "No thread has been seen waiting for a lock.",
        &columns,
        |row, _| {
            let lock = &summary.locks[row.index];
            let title = profile.waits.objects[lock.object].title();
            (
                [
                    time(lock.wait_us as f64),
                    format!("{:.2}", lock.mean_waiters),
                    lock.peak_waiters.to_string(),
                    title,
                ]
                .map(Line::from)
                .into(),
                false,
            )
        },
    );
    let Some(lock) = state.list(0).row().map(|row| &summary.locks[row.index]) else {
        return;
    };
    let roles = [
        ("Held in (the code to fix), % of its wait", &lock.holders),
        ("Waiting in", &lock.waiters),
    ];
    for (pane, (area, (title, stacks))) in (1..).zip(halves(lower, WIDE / 2).into_iter().zip(roles))
    {
        let whole = stacks.iter().map(|(_, value)| value).sum();
        canvas.list(
            (pane, area),
            title,
            "Not known.",
            &[Column::number("", 6), Column::rest("", 1)],
            |row, _| {
                (
                    vec![
                        format!("{:.1}%", percent(row.extra, whole)).into(),
                        summary.names.brief_stack(profile, row.stack(), 3).into(),
                    ],
                    false,
                )
            },
        );
    }
}
