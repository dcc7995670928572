//! The counters: totals with their history, and each thread's.

use super::table::Column;
use super::{Canvas, no_samples, parts};
use ratatui::layout::Rect;
use ratatui::style::Stylize;
use ratatui::text::Line;
use rstack_tools::analysis::counters::{self, CounterRow};
use rstack_tools::profile::Counter;

pub fn draw(canvas: &mut Canvas, area: Rect) {
    let state = canvas.state;
    let (summary, profile) = (state.summary(), &*state.summary().profile);
    let inner = canvas.titled(
        area,
        "Counters of the whole run, with a bar for each second",
    );
    let (counted, missing): (Vec<_>, Vec<_>) = summary
        .counters
        .iter()
        .zip(profile.counters.iter())
        .partition(|(_, counter)| counter.missing.is_none());
    let mut lines: Vec<Line> = Vec::new();
    for (
        CounterRow {
            value,
            name,
            meaning,
        },
        counter,
    ) in &counted
    {
        let width = usize::from(area.width).saturating_sub(62);
        let seconds: Vec<u64> = counter.history().rev().take(width).rev().collect();
        let bars = parts::sparkline(&seconds, seconds.iter().copied().max().unwrap_or(0), width);
        lines.push(Line::from(vec![
            format!("{value:>15}  {name:<17} {meaning:<26} ").into(),
            bars.cyan(),
        ]));
    }
    for alike in missing.chunk_by(|a, b| a.1.missing == b.1.missing) {
        let names: Vec<&str> = alike
            .iter()
            .map(|(CounterRow { name, .. }, _)| name.as_str())
            .collect();
        let text = format!(
            "Not counted: {}: {}",
            names.join(", "),
            alike[0].1.missing.as_deref().unwrap_or_default()
        );
        lines.extend(
            parts::wrapped(&text, area.width)
                .into_iter()
                .map(Stylize::dim),
        );
    }
    let lower = parts::below(inner, lines.len().min(usize::from(inner.height) * 2 / 3));
    canvas.lines(
        Rect {
            height: inner.height - lower.height,
            ..inner
        },
        lines,
    );
    let (mut columns, mut used) = (vec![Column::number("LWP", 7), Column::text("NAME", 12)], 21);
    for (CounterRow { name, .. }, _) in &counted {
        let width = if area.width < 90 {
            name.len()
        } else {
            name.len().max(13) + 1
        };
        used += width as u16 + 1;
        columns.push(
            Column::number(
                &name.to_uppercase(),
                width + usize::from(name.eq_ignore_ascii_case(state.sort_name())),
            )
            .from(used),
        );
    }
    canvas.list(
        (0, lower),
        "By thread",
        &no_samples(state),
        &columns,
        |row, _| {
            let thread = &profile.threads[row.thread()];
            let values = counted.iter().map(|(_, counter): &(_, &Counter)| {
                counters::amount(counter, counter.of_thread(row.thread()))
            });
            (
                [thread.tid.to_string(), thread.name.clone()]
                    .into_iter()
                    .chain(values)
                    .map(Line::from)
                    .collect(),
                false,
            )
        },
    );
}
