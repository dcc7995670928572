//! How the views divide their room.

use ratatui::layout::{Constraint, Layout, Rect};

/// From this width on, panes with long lines stand side by side.
pub const WIDE: u16 = 160;
/// The rows that a list takes besides its own: the pane's title and the columns' titles.
pub const LIST_HEADING_ROWS: usize = 2;
/// Even an empty list gets this many rows, to say why it is empty.
const MIN_LIST_ROWS: usize = 2;

/// The most rows that the upper part of an area may take from the rest: three fifths.
pub fn max_upper_rows(area: Rect) -> usize {
    usize::from(area.height) * 3 / 5
}

/// Room for a list of so many rows, and for a pane below it. A short list leaves its room to that
/// pane.
pub fn list_and_rest(area: Rect, rows: usize) -> [Rect; 2] {
    let wanted = rows.max(MIN_LIST_ROWS) + LIST_HEADING_ROWS;
    let height = wanted.min(max_upper_rows(area)) as u16;
    Layout::vertical([Constraint::Length(height), Constraint::Fill(1)]).areas(area)
}

pub fn side_by_side(area: Rect) -> [Rect; 2] {
    let layout = Layout::horizontal([Constraint::Fill(1); 2]);
    layout.spacing(1).areas(area)
}

/// Two equal panes: side by side if each gets `min_width` columns, or else one above the other.
pub fn halves(area: Rect, min_width: u16) -> [Rect; 2] {
    if area.width >= 2 * min_width {
        side_by_side(area)
    } else {
        Layout::vertical([Constraint::Fill(1); 2]).areas(area)
    }
}
