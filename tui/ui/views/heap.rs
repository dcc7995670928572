//! The live bytes beside the resident memory over time, and the allocation sites by growth.

use super::super::state::Connection;
use super::table::Column;
use super::{Canvas, parts, split, stacks};
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::{Color, Stylize};
use ratatui::text::Line;
use rstack_tools::profile::Point;
use rstack_tools::profile::heap::Heap;
use rstack_tools::text::{self, size, thousands};
use std::ops::Range;

pub fn draw(canvas: &mut Canvas, area: Rect) {
    let state = canvas.state;
    let (summary, profile) = (state.summary(), &*state.summary().profile);
    let [graphs, rest] = Layout::vertical([
        Constraint::Length((area.height / 5).clamp(2, 9)),
        Constraint::Fill(1),
    ])
    .areas(area);
    let [left, right] = Layout::horizontal([Constraint::Fill(1); 2])
        .spacing(1)
        .areas(graphs);
    let now = profile.heap.as_ref().map(Heap::now);
    let snapshots = profile
        .heap
        .iter()
        .flat_map(|heap| &heap.snapshots)
        .chain(&now);
    let live: Vec<Point> = snapshots
        .map(|snapshot| Point {
            at: snapshot.at,
            value: snapshot.cells.iter().map(|(_, bytes)| bytes).sum(),
        })
        .collect();
    let time = profile
        .time()
        .end
        .saturating_sub((summary.seconds * 1e6) as u64)..profile.time().end;
    chart(canvas, left, "Live", &live, time.clone(), Color::Magenta);
    chart(
        canvas,
        right,
        "RSS",
        &profile.resident.points,
        time,
        Color::Cyan,
    );
    let refusal = profile
        .quality
        .notes
        .iter()
        .rfind(|note| note.starts_with("cannot track the heap"))
        .filter(|_| !state.is_tracking_heap);
    let Some(heap) = &profile.heap else {
        let text = match state.connection {
            _ if state.is_tracking_heap => {
                "Waiting for a moment at which a thread can be borrowed without harm…"
            }
            Connection::Attached => "The heap is not being tracked. Press H to start.",
            _ => "The heap was not tracked in this run. rtop --heap does that.",
        };
        let area = canvas.titled(rest, "Allocation sites");
        return canvas.say(area, refusal.map_or(text, String::as_str));
    };
    let stopped = if heap.is_tracking || state.connection != Connection::Attached {
        ""
    } else {
        "Stopped. "
    };
    let remarks = [format!("{stopped}Heap: {}", heap.method())]
        .into_iter()
        .chain(heap.warning())
        .chain(refusal.cloned());
    let misuses = heap.misuses.iter().take(3).flat_map(|misuse| {
        let places = misuse.steps().map(|(what, site)| {
            Line::from(format!(
                "  {what} in {}",
                summary.names.brief_stack(profile, site.stack, 3)
            ))
        });
        [misuse.title().red().bold().into()]
            .into_iter()
            .chain(places)
    });
    let remarks: Vec<Line> = remarks
        .flat_map(|remark| parts::wrapped(&remark, rest.width))
        .chain(misuses)
        .take(usize::from(rest.height) / 2)
        .collect();
    let [upper, lower] = split(parts::below(rest, remarks.len()), summary.sites.len());
    canvas.lines(rest, remarks);
    let optional = |is_there: bool, width: u16| if is_there { width } else { u16::MAX };
    let columns = [
        Column::number("GROWTH", 12),
        Column::picture("HISTORY", usize::from(area.width / 10).min(24)).from(70),
        Column::number("IN USE", 10),
        Column::number("BLOCKS", 10).from(if state.sort_name() == "BLOCKS" {
            0
        } else {
            110
        }),
        Column::number("ALLOCATED", 10),
        Column::number("MMAP", 10).from(optional(
            state.sort_name() == "MMAP" || summary.sites.iter().any(|site| site.mapped > 0),
            0,
        )),
        Column::number("LEAKED", 10).from(optional(heap.leaks.is_some(), 0)),
        Column::rest("SITE", 1),
    ];
    let empty = "No allocation has been seen: the program makes none or too few to sample, or has an allocator of its own.";
    canvas.list(
        (0, upper),
        "Allocation sites",
        empty,
        &columns,
        |row, widths| {
            let site = &summary.sites[row.index];
            let growth = if site.trend.is_steady {
                text::rate(site.trend.rate).red().bold()
            } else {
                text::rate(site.trend.rate).into()
            };
            let history = parts::sparkline(
                &site.history,
                site.history.iter().copied().max().unwrap_or(0),
                widths[1],
            );
            let [live, allocated, mapped, leaked] = [
                site.live.bytes,
                site.allocated.bytes,
                site.mapped,
                site.leaked,
            ]
            .map(|bytes| size(bytes as f64).into());
            let gist = summary.names.brief_stack(profile, site.stack, 3);
            (
                vec![
                    growth.into(),
                    history.magenta().into(),
                    live,
                    thousands(site.live.objects).into(),
                    allocated,
                    mapped,
                    leaked,
                    gist.into(),
                ],
                false,
            )
        },
    );
    stacks::frames(canvas, lower, "Allocated in");
}

/// A value over the run's time, from zero up.
fn chart(
    canvas: &mut Canvas,
    area: Rect,
    name: &str,
    points: &[Point],
    time: Range<u64>,
    colour: Color,
) {
    let highest = points.iter().map(|point| point.value).max().unwrap_or(0);
    let title = points.last().map_or(name.into(), |now| {
        format!(
            "{name} {}, at most {}",
            size(now.value as f64),
            size(highest as f64)
        )
    });
    let (area, ceiling) = (
        canvas.titled(area, &title),
        parts::ceiling(points.iter().map(|point| point.value)),
    );
    let share = |column: u16| {
        let at =
            time.start + (time.end - time.start) * u64::from(column + 1) / u64::from(area.width);
        let known = points[..points.partition_point(|point| point.at <= at)].last();
        known.map_or(0.0, |point| point.value as f64 / ceiling as f64)
    };
    let row = |below: u16| {
        (0..area.width)
            .map(|column| parts::bar(share(column) * f64::from(area.height) - f64::from(below)))
            .collect::<String>()
    };
    canvas.lines(
        area,
        (0..area.height)
            .rev()
            .map(|below| row(below).fg(colour).into()),
    );
}
