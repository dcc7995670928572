//! The small pieces that views are made of. Only the 16 basic colours are used, as text on the
//! terminal's own background.

use ratatui::Frame;
use ratatui::layout::Rect;
use ratatui::style::Stylize;
use ratatui::text::{Line, Span};
use rstack_tools::text::{self, printable};
use unicode_width::UnicodeWidthStr;

/// Bars from no eighth of a row's height to all eight.
const BARS: [char; 9] = [' ', '▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
/// The columns that a pane's title leaves free: a space and a piece of the rule on each side.
const TITLE_MARGINS: usize = 4;

/// Draws a titled rule at the top of `area`, and returns the room below it. The pane in focus has a
/// heavy rule.
pub fn pane(frame: &mut Frame, area: Rect, title: &str, has_focus: bool) -> Rect {
    let rule = |length: usize| {
        if has_focus {
            Span::from("━".repeat(length))
        } else {
            "─".repeat(length).dim()
        }
    };

    let width = usize::from(area.width);
    let room = width.saturating_sub(TITLE_MARGINS);
    let title = format!(" {} ", text::fit(&printable(title), room));
    let rest = width.saturating_sub(title.width() + 1);

    let line = Line::from(vec![rule(1), title.bold(), rule(rest)]);
    lines(frame, area, [line]);
    below(area, 1)
}

/// What is left of `area` below its first rows.
pub fn below(area: Rect, rows: usize) -> Rect {
    let rows = rows.min(area.height.into()) as u16;
    Rect {
        y: area.y + rows,
        height: area.height - rows,
        ..area
    }
}

/// Draws one line on each row, made safe to print and cut to fit.
pub fn lines<'a>(frame: &mut Frame, area: Rect, lines: impl IntoIterator<Item = Line<'a>>) {
    for (line, row) in lines.into_iter().zip(area.rows()) {
        frame.render_widget(fitted(line, row.width.into()), row);
    }
}

/// Cuts a line to a width, and makes it safe to print: a name from the target may hold escape
/// sequences.
pub fn fitted(line: Line, width: usize) -> Line<'static> {
    let mut room = width;
    let mut spans = Vec::with_capacity(line.spans.len());
    for span in line.spans {
        let text = text::fit(&printable(&span.content), room).into_owned();
        room = room.saturating_sub(text.width());
        spans.push(Span::styled(text, span.style));
    }
    Line::from(spans).style(line.style)
}

/// Breaks text between words. A word that is too long gets a line of its own.
pub fn wrapped(text: &str, width: u16) -> Vec<Line<'static>> {
    let finish = |line: &str| Line::from(line.trim_end().to_owned());

    let mut lines = Vec::new();
    let mut line = String::new();
    for word in printable(text).split_inclusive(' ') {
        let fits = line.width() + word.trim_end().width() <= width.into();
        if !fits && !line.is_empty() {
            lines.push(finish(&line));
            line.clear();
        }
        line.push_str(word);
    }
    lines.push(finish(&line));
    lines
}

/// Bars for values on a scale from zero to `highest`, in at most `width` columns. Where values
/// share a column, the largest is shown.
pub fn sparkline(values: &[u64], highest: u64, width: usize) -> String {
    let columns = width.min(values.len());
    let column = |index: usize| {
        let start = index * values.len() / columns;
        let end = (index + 1) * values.len() / columns;
        bar(largest(&values[start..end]) as f64 / highest.max(1) as f64)
    };
    (0..columns).map(column).collect()
}

/// Returns 0 if there are no values.
pub fn largest(values: &[u64]) -> u64 {
    values.iter().copied().max().unwrap_or(0)
}

/// The top of the scale for a level, such as the resident memory. A level that hardly changes fills
/// half of the height, and so does not look full.
pub fn ceiling(values: impl Iterator<Item = u64> + Clone) -> u64 {
    let highest = values.clone().max().unwrap_or(0);
    let lowest = values.min().unwrap_or(0);
    highest.max(lowest.saturating_mul(2)).max(1)
}

/// The bar that fills a share, from 0 to 1, of one row's height.
pub fn bar(share: f64) -> char {
    let eighths = (8.0 * share.clamp(0.0, 1.0)).ceil();
    BARS[eighths as usize]
}

/// A line of keys, each with its meaning and two spaces after it.
pub fn hints(hints: &[(&str, &str)]) -> Line<'static> {
    hints
        .iter()
        .flat_map(|(key, meaning)| [key.to_string().bold(), format!(" {meaning}  ").into()])
        .collect()
}

/// A percentage without its sign. A true zero is faint.
pub fn share(part: u64, whole: u64) -> Line<'static> {
    match part {
        0 => "0.0".dim().into(),
        _ => format!("{:.1}", text::percent(part, whole)).into(),
    }
}
