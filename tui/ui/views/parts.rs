//! The small pieces that views are made of. Only the 16 basic colours are used, as text on the
//! terminal's own background.

use ratatui::Frame;
use ratatui::layout::Rect;
use ratatui::style::Stylize;
use ratatui::text::{Line, Span};
use rstack_tools::text::{self, printable};
use unicode_width::UnicodeWidthStr;

const BARS: [char; 9] = [' ', '▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];

/// Draws a titled rule at the top of `area`, and returns the room below it. The pane in focus has a
/// heavy rule.
pub fn pane(frame: &mut Frame, area: Rect, title: &str, has_focus: bool) -> Rect {
    let rule = if has_focus { "━" } else { "─" };
    let title = format!(
        " {} ",
        text::fit(&printable(title), usize::from(area.width).saturating_sub(4))
    );
    let rest = rule.repeat(usize::from(area.width).saturating_sub(title.width() + 1));
    let rule = |text: String| {
        if has_focus {
            Span::from(text)
        } else {
            text.dim()
        }
    };
    lines(
        frame,
        area,
        [Line::from(vec![
            rule(if has_focus { "━" } else { "─" }.into()),
            title.bold(),
            rule(rest),
        ])],
    );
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

/// One on each row, made safe to print and cut to fit.
pub fn lines<'a>(frame: &mut Frame, area: Rect, lines: impl IntoIterator<Item = Line<'a>>) {
    for (line, row) in lines.into_iter().zip(area.rows()) {
        frame.render_widget(fitted(line, row.width.into()), row);
    }
}

pub fn fitted(line: Line, width: usize) -> Line<'static> {
    let mut left = width;
    let spans = line.spans.into_iter().map(|span| {
        let text = text::fit(&printable(&span.content), left).into_owned();
        left -= text.width().min(left);
        Span::styled(text, span.style)
    });
    Line::from(spans.collect::<Vec<_>>()).style(line.style)
}

/// Text broken between words.
pub fn wrapped(text: &str, width: u16) -> Vec<Line<'static>> {
    let mut lines = vec![String::new()];
    for word in printable(text).split_inclusive(' ') {
        match lines.last_mut() {
            Some(line)
                if line.is_empty() || line.width() + word.trim_end().width() <= width.into() =>
            {
                line.push_str(word)
            }
            _ => lines.push(word.into()),
        }
    }
    lines
        .into_iter()
        .map(|line| line.trim_end().to_owned().into())
        .collect()
}

/// The values from zero to `highest`, squeezed into at most `width` columns.
pub fn sparkline(values: &[u64], highest: u64, width: usize) -> String {
    let columns = width.min(values.len());
    let column = |index: usize| {
        values[index * values.len() / columns..(index + 1) * values.len() / columns]
            .iter()
            .max()
    };
    (0..columns)
        .map(|index| bar(column(index).copied().unwrap_or(0) as f64 / highest.max(1) as f64))
        .collect()
}

/// The top of the scale for a level. One that hardly changes fills half of the height, and so does
/// not look full.
pub fn ceiling(values: impl Iterator<Item = u64> + Clone) -> u64 {
    values
        .clone()
        .max()
        .max(values.min().map(|lowest| lowest.saturating_mul(2)))
        .unwrap_or(0)
        .max(1)
}

/// The part of one row's height that a share from 0 to 1 fills.
pub fn bar(share: f64) -> char {
    BARS[(8.0 * share.clamp(0.0, 1.0)).ceil() as usize]
}

pub fn hints(hints: &[(&str, &str)]) -> Line<'static> {
    hints
        .iter()
        .flat_map(|(key, meaning)| [key.to_string().bold(), format!(" {meaning}  ").into()])
        .collect()
}

pub fn share(part: u64, whole: u64) -> Line<'static> {
    match part {
        0 => "0.0".dim().into(),
        _ => format!("{:.1}", text::percent(part, whole)).into(),
    }
}
