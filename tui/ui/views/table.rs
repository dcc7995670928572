//! A scrolling table. Only the rows on the screen are made, however many there are.

use super::parts;
use ratatui::Frame;
use ratatui::layout::Rect;
use ratatui::style::{Style, Stylize};
use ratatui::text::{Line, Span};
use std::cell::Cell;

/// For [`Table::sorted`], a title that no column has. An empty one would mark the untitled columns.
pub const UNSORTED: &str = "\0";
/// The widths of a column of percentages, of amounts with their unit, and of changes in them.
pub const PERCENT_WIDTH: usize = 6;
pub const AMOUNT_WIDTH: usize = 10;
pub const CHANGE_WIDTH: usize = 11;
/// The width of a column of thread ids.
pub const LWP_WIDTH: usize = 7;

/// Up to this many rows beyond the selection stay in sight.
const MAX_SCROLL_MARGIN: usize = 5;

#[derive(Clone, Copy, PartialEq)]
enum ColumnKind {
    Number,
    Text,
    Picture,
}

#[derive(Clone)]
pub struct Column {
    title: String,
    kind: ColumnKind,
    width: usize,
    /// Its share of the room that the others leave, if it has no width of its own.
    weight: usize,
    /// The column is left out of a table that is narrower than this.
    min_table_width: u16,
}

impl Column {
    fn new(title: &str, kind: ColumnKind, width: usize) -> Column {
        Column {
            title: title.into(),
            kind,
            width,
            weight: 0,
            min_table_width: 0,
        }
    }

    /// A column that is aligned to the right.
    pub fn number(title: &str, width: usize) -> Column {
        Column::new(title, ColumnKind::Number, width)
    }

    pub fn text(title: &str, width: usize) -> Column {
        Column::new(title, ColumnKind::Text, width)
    }

    /// A column of bars or marks. They would read as their opposite in reverse video, so the
    /// selection leaves them alone.
    pub fn picture(title: &str, width: usize) -> Column {
        Column::new(title, ColumnKind::Picture, width)
    }

    /// A column of text that takes a share of the room that the others leave.
    pub fn rest(title: &str, weight: usize) -> Column {
        Column {
            weight,
            ..Column::text(title, 0)
        }
    }

    /// Shows the column only in a table that is at least this wide.
    pub fn from(self, min_table_width: u16) -> Column {
        Column {
            min_table_width,
            ..self
        }
    }

    pub fn only_if(self, is_shown: bool) -> Column {
        if is_shown { self } else { self.from(u16::MAX) }
    }
}

/// What one row shows.
pub struct TableRow {
    /// A cell for each column, also for those that are left out.
    pub cells: Vec<Line<'static>>,
    /// Whether the row is marked as a match of the search.
    pub is_match: bool,
}

impl TableRow {
    pub fn new(cells: impl IntoIterator<Item = impl Into<Line<'static>>>) -> TableRow {
        TableRow {
            cells: cells.into_iter().map(Into::into).collect(),
            is_match: false,
        }
    }
}

pub struct Table<'a> {
    /// If no column has a title, the table has no heading.
    pub columns: &'a [Column],
    /// The title of the column that the rows are sorted by.
    pub sorted: &'a str,
    /// How many rows there are in all.
    pub count: usize,
    pub selected: usize,
    pub has_focus: bool,
    /// The first row on the screen. Drawing moves it to keep the selection in sight.
    pub top: &'a Cell<usize>,
}

/// Where the parts of a table were drawn, for the mouse.
pub struct Drawn {
    /// The area and the index of each row in sight.
    pub rows: Vec<(Rect, usize)>,
    pub headings: Vec<Heading>,
}

pub struct Heading {
    pub area: Rect,
    pub title: String,
}

/// What stands out in a row.
#[derive(Clone, Copy)]
struct Highlight {
    /// The character before the first cell.
    mark: char,
    is_reversed: bool,
}

impl Highlight {
    const NONE: Highlight = Highlight {
        mark: ' ',
        is_reversed: false,
    };
}

impl Table<'_> {
    /// `make_row` gets the index of each row in sight, and the columns' widths.
    pub fn draw(
        self,
        frame: &mut Frame,
        area: Rect,
        make_row: impl Fn(usize, &[usize]) -> TableRow,
    ) -> Drawn {
        let widths = self.column_widths(area.width);

        let has_heading = self.columns.iter().any(|column| !column.title.is_empty());
        let headings = match area.rows().next() {
            Some(first_row) if has_heading => self.draw_headings(frame, first_row, &widths),
            _ => Vec::new(),
        };

        let body = parts::below(area, has_heading.into());
        self.scroll_to_selection(usize::from(body.height).max(1));

        let mut rows = Vec::new();
        for (index, row_area) in (self.top.get()..self.count).zip(body.rows()) {
            let row = make_row(index, &widths);
            frame.render_widget(self.row_line(index, row, &widths), row_area);
            rows.push((row_area, index));
        }
        Drawn { rows, headings }
    }

    /// The widths without the gap before each column. A column that is left out gets 0.
    fn column_widths(&self, table_width: u16) -> Vec<usize> {
        let is_shown = |column: &Column| column.min_table_width <= table_width;
        let shown = || self.columns.iter().filter(|column| is_shown(column));
        let fixed: usize = shown().map(|column| column.width + 1).sum();
        let spare = usize::from(table_width).saturating_sub(fixed);
        let weights: usize = shown().map(|column| column.weight).sum();

        let width = |column: &Column| {
            if is_shown(column) {
                column.width + spare * column.weight / weights.max(1)
            } else {
                0
            }
        };
        self.columns.iter().map(width).collect()
    }

    fn draw_headings(&self, frame: &mut Frame, area: Rect, widths: &[usize]) -> Vec<Heading> {
        let title = |column: &Column| {
            let arrow = if column.title == self.sorted {
                "▼"
            } else {
                ""
            };
            Line::from(format!("{}{arrow}", column.title))
        };
        let titles = self.columns.iter().map(title).collect();
        frame.render_widget(self.join(titles, widths, Highlight::NONE).bold(), area);

        let mut headings = Vec::new();
        let mut x = area.x;
        for (column, &width) in self.columns.iter().zip(widths) {
            if width == 0 {
                continue;
            }
            let width = width as u16 + 1;
            headings.push(Heading {
                area: Rect { x, width, ..area },
                title: column.title.clone(),
            });
            x += width;
        }
        headings
    }

    /// Scrolls as little as possible, on a screen that has room for so many rows.
    fn scroll_to_selection(&self, room: usize) {
        let margin = (room / 3).min(MAX_SCROLL_MARGIN);
        let earliest = (self.selected + margin + 1).saturating_sub(room);
        let latest = self.selected.saturating_sub(margin);
        let last_page = self.count.saturating_sub(room);

        let top = self.top.get().clamp(earliest, latest);
        self.top.set(top.min(last_page));
    }

    fn row_line(&self, index: usize, row: TableRow, widths: &[usize]) -> Line<'static> {
        let is_selected = index == self.selected;
        let mark = if row.is_match {
            '*'
        } else if is_selected {
            '>'
        } else {
            ' '
        };
        let is_reversed = is_selected && self.has_focus;

        let line = self.join(row.cells, widths, Highlight { mark, is_reversed });
        if row.is_match {
            line.bold().underlined()
        } else {
            line
        }
    }

    /// Makes one line of the cells, each cut or padded to its column.
    fn join(&self, cells: Vec<Line>, widths: &[usize], highlight: Highlight) -> Line<'static> {
        let mut spans = Vec::new();
        for ((cell, column), &width) in cells.into_iter().zip(self.columns).zip(widths) {
            if width == 0 {
                continue;
            }

            let start = spans.len();
            let gap = if start == 0 { highlight.mark } else { ' ' };
            spans.push(Span::from(gap.to_string()));
            push_cell(&mut spans, cell, column.kind, width);

            if highlight.is_reversed {
                let end = match column.kind {
                    ColumnKind::Picture => start + 1,
                    _ => spans.len(),
                };
                // The style is replaced, not added to: reversed colours would become backgrounds.
                for span in &mut spans[start..end] {
                    span.style = Style::new().reversed();
                }
            }
        }
        Line::from(spans)
    }
}

fn push_cell(spans: &mut Vec<Span<'static>>, cell: Line, kind: ColumnKind, width: usize) {
    let cell = parts::fitted(cell, width);
    let padding = Span::from(" ".repeat(width.saturating_sub(cell.width())));
    let style = cell.style;
    let content = cell.spans.into_iter().map(|span| span.patch_style(style));

    if kind == ColumnKind::Number {
        spans.push(padding);
        spans.extend(content);
    } else {
        spans.extend(content);
        spans.push(padding);
    }
}
