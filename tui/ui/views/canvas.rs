//! What the views draw on: the frame, together with the state that records what can be clicked.

use super::layout::LIST_HEADING_ROWS;
use super::parts;
use super::table::{Column, Drawn, Table, TableRow, UNSORTED};
use crate::ui::rows::{List, SortKey};
use crate::ui::state::{ClickArea, ClickTarget, Row, State, pane};
use ratatui::Frame;
use ratatui::layout::{Margin, Rect};
use ratatui::text::Line;

pub struct Canvas<'a, 'b> {
    pub frame: &'a mut Frame<'b>,
    pub state: &'a State,
}

/// How one of a view's panes looks. Its rows come from the state.
pub struct ListPane<'a> {
    pub pane: usize,
    pub title: &'a str,
    /// What is said in place of the list if it has no rows.
    pub if_empty: &'a str,
    pub columns: &'a [Column],
}

impl Canvas<'_, '_> {
    pub fn on_click(&self, area: Rect, target: ClickTarget) {
        let mut areas = self.state.geometry.click_areas.borrow_mut();
        areas.push(ClickArea { area, target });
    }

    /// Draws the title of a part that the keys do not move in. Returns the room below it.
    pub fn titled(&mut self, area: Rect, title: &str) -> Rect {
        parts::pane(self.frame, area, title, false)
    }

    pub fn lines<'c>(&mut self, area: Rect, lines: impl IntoIterator<Item = Line<'c>>) {
        parts::lines(self.frame, area, lines);
    }

    /// Draws text with a margin, broken between words.
    pub fn paragraphs(&mut self, area: Rect, text: &str) {
        let area = area.inner(Margin::new(1, 0));
        let wrap = |paragraph| parts::wrapped(paragraph, area.width);
        self.lines(area, text.split('\n').flat_map(wrap));
    }

    /// Draws a pane. `make_row` gets each row that is in sight, and the columns' widths.
    pub fn list(
        &mut self,
        area: Rect,
        look: ListPane,
        make_row: impl Fn(Row, &[usize]) -> TableRow,
    ) {
        let state = self.state;
        let pane = look.pane;
        let has_focus = state.position.pane == pane;
        let list = state.list(pane);

        let mut title = look.title.to_owned();
        if list.rows.len() + LIST_HEADING_ROWS > area.height.into() {
            title += &format!(" ({}/{})", list.selected + 1, list.rows.len());
        }
        self.on_click(area, ClickTarget::Pane(pane));
        let area = parts::pane(self.frame, area, &title, has_focus);

        if list.rows.is_empty() {
            let text = if state.is_waiting() {
                "…"
            } else {
                look.if_empty
            };
            return self.paragraphs(area, text);
        }

        let sorted = match pane {
            pane::MAIN => state.sort_key().map_or(UNSORTED, SortKey::title),
            _ => UNSORTED,
        };
        let table = Table {
            columns: look.columns,
            sorted,
            count: list.rows.len(),
            selected: list.selected,
            has_focus,
            top: &state.cursor(pane).top,
        };
        let drawn = table.draw(self.frame, area, |index, widths| {
            let row = list.rows[index];
            let mut table_row = make_row(row, widths);
            table_row.is_match = table_row.is_match || state.is_match(pane, row);
            table_row
        });

        if has_focus {
            state.geometry.page_rows.set(drawn.rows.len().max(1));
        }
        self.make_clickable(pane, &list, drawn);
    }

    /// Lets a click select a row, or sort by a heading.
    fn make_clickable(&self, pane: usize, list: &List, drawn: Drawn) {
        for (area, index) in drawn.rows {
            let id = list.rows[index].id;
            self.on_click(area, ClickTarget::Row { pane, id });
        }

        if pane != pane::MAIN {
            return;
        }
        let keys = self.state.sort_keys();
        for heading in drawn.headings {
            if let Some(index) = keys.iter().position(|key| key.title() == heading.title) {
                self.on_click(heading.area, ClickTarget::Sort(index));
            }
        }
    }
}
