//! A scrolling list. Only the rows on the screen are made, however many there are.

use crate::state::Cursor;
use ratatui::Frame;
use ratatui::layout::Rect;
use ratatui::style::Stylize;
use ratatui::text::Line;
use rstack_tools::text;
use unicode_width::UnicodeWidthStr;

pub struct List<'a> {
    pub heading: String,
    pub count: usize,
    /// The row to mark and to keep in sight.
    pub selected: Option<usize>,
    pub cursor: &'a mut Cursor,
}

impl List<'_> {
    /// Returns how many rows there is room for.
    pub fn draw(self, frame: &mut Frame, area: Rect, row: impl Fn(usize) -> Line<'static>) -> usize {
        let room = usize::from(area.height).saturating_sub(1).max(1);
        let selected = self.selected.unwrap_or(0);
        self.cursor.top =
            self.cursor.top.min(self.count.saturating_sub(room)).clamp((selected + 1).saturating_sub(room), selected);
        let rows = (self.cursor.top..self.count).map(|index| match Some(index) == self.selected {
            // Colours would turn into backgrounds.
            true => Line::from(row(index).to_string()).reversed(),
            false => row(index),
        });
        for (line, place) in std::iter::once(Line::from(self.heading).bold()).chain(rows).zip(area.rows()) {
            frame.render_widget(line, place);
        }
        room
    }
}

/// Untrusted text in exactly `width` columns.
pub fn column(text: &str, width: usize) -> String {
    let printable = text::printable(text);
    let fitted = text::fit(&printable, width);
    format!("{fitted}{}", " ".repeat(width.saturating_sub(fitted.width())))
}
