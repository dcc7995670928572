//! The threads, each with its timeline, and the stack of the selected one.

use super::super::data::summary::ThreadRow;
use super::table::Column;
use super::{Canvas, no_samples, parts, split, stacks};
use ratatui::layout::Rect;
use ratatui::style::{Color, Style, Stylize};
use ratatui::text::{Line, Span};
use rstack_tools::analysis::threads::Activity;
use rstack_tools::model::metric::{CPU, LOCK_WAIT, RUN_QUEUE, WALL};

/// By activity: its mark, its colour and its name.
const MARKS: [(&str, Color, &str); 5] = [
    ("█", Color::Green, "running"),
    ("░", Color::Magenta, "runnable"),
    ("×", Color::Red, "lock"),
    ("~", Color::LightBlue, "I/O"),
    ("·", Color::Reset, "idle"),
];

/// Each column shows what most of its time went to. Idleness has to have three quarters of it.
fn timeline(row: &ThreadRow, width: usize) -> Line<'static> {
    let moments = row.timeline.len();
    let column = |index: usize| {
        let start = index * moments / width;
        let parts = row
            .timeline
            .get(start..((index + 1) * moments / width).max(start + 1))
            .unwrap_or_default();
        let sum = |activity: usize| {
            parts
                .iter()
                .map(|part| u64::from(part[activity]))
                .sum::<u64>()
        };
        let weight = |&activity: &usize| {
            sum(activity)
                * if activity == Activity::Idle as usize {
                    1
                } else {
                    3
                }
        };
        let most = (0..MARKS.len())
            .max_by_key(weight)
            .filter(|&most| sum(most) > 0);
        most.map_or(Span::from(" "), |most| MARKS[most].0.fg(MARKS[most].1))
    };
    (0..width).map(column).collect()
}

pub fn draw(canvas: &mut Canvas, area: Rect) {
    let state = canvas.state;
    let (summary, profile) = (state.summary(), &*state.summary().profile);
    let [upper, lower] = split(area, summary.threads.len());
    let seconds = (summary.recent.end - summary.recent.start) as f64 / 1e6;
    let columns = [
        Column::number("LWP", 7),
        Column::text("NAME", if area.width < 100 { 12 } else { 15 }),
        Column::number("CPU%", 5),
        Column::number("QUEUE%", 7).from(100),
        Column::number("LOCK%", 6),
        Column::picture(
            &format!("LAST {seconds:.0} s"),
            usize::from(area.width / 4).saturating_sub(6).min(60),
        )
        .from(60),
        Column::rest("NOW", 1),
        Column::rest("IN", 1).from(140),
    ];
    canvas.list(
        (0, upper),
        &format!("Threads by {}", state.sort_name().to_lowercase()),
        &no_samples(state),
        &columns,
        |row, widths| {
            let (ours, thread) = (&summary.threads[row.index], &profile.threads[row.thread()]);
            let [cpu, queue, lock] = [CPU, RUN_QUEUE, LOCK_WAIT]
                .map(|metric| parts::share(ours.totals.values[metric], ours.totals.values[WALL]));
            let now = match ours.place.filter(|_| !thread.has_exited) {
                Some(cell) => Span::styled(
                    profile.waits.describe(cell.state),
                    Style::new().fg(MARKS[Activity::of(profile, cell.state) as usize].1),
                ),
                None => if thread.has_exited { "exited" } else { "" }.dim(),
            };
            let gist = ours
                .place
                .filter(|_| widths[7] > 0)
                .map(|cell| summary.names.brief_stack(profile, cell.stack, 2))
                .unwrap_or_default();
            (
                vec![
                    thread.tid.to_string().into(),
                    thread.name.clone().into(),
                    cpu,
                    queue,
                    lock,
                    timeline(ours, widths[5]),
                    now.into(),
                    gist.into(),
                ],
                false,
            )
        },
    );
    let legend: Line = MARKS
        .iter()
        .flat_map(|&(mark, colour, name)| [" ".into(), mark.fg(colour), format!(" {name} ").into()])
        .collect();
    if let Some(x) = area
        .width
        .checked_sub(legend.width() as u16 + 1)
        .filter(|&x| x >= 32)
    {
        canvas.lines(
            Rect {
                x,
                width: area.width - x - 1,
                ..upper
            },
            [legend],
        );
    }
    let selected = state.list(0).row().and_then(|row| {
        Some((
            &profile.threads[row.thread()],
            summary.threads[row.index].place?,
        ))
    });
    let title = selected.map_or("Stack".into(), |(thread, cell)| match thread.has_exited {
        true => format!("LWP {}, when it was last seen", thread.tid),
        false => format!(
            "LWP {} is {}",
            thread.tid,
            profile.waits.describe(cell.state)
        ),
    });
    stacks::frames(canvas, lower, &title);
}
