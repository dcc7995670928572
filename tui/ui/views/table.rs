//! A scrolling table. Only the rows on the screen are made, however many there are.

use super::parts;
use ratatui::Frame;
use ratatui::layout::Rect;
use ratatui::style::{Style, Stylize};
use ratatui::text::{Line, Span};
use std::cell::Cell;

#[derive(Clone)]
pub struct Column {
    title: String,
    width: usize,
    /// Its share of the room that the others leave, if it has no width of its own.
    weight: usize,
    is_number: bool,
    /// Its marks would read as their opposite in reverse video, so the selection leaves them alone.
    is_picture: bool,
    /// It is left out of a table that is narrower than this.
    needs: u16,
}

impl Column {
    pub fn number(title: &str, width: usize) -> Column {
        Column {
            title: title.into(),
            width,
            weight: 0,
            is_number: true,
            is_picture: false,
            needs: 0,
        }
    }

    pub fn text(title: &str, width: usize) -> Column {
        Column {
            is_number: false,
            ..Column::number(title, width)
        }
    }

    pub fn picture(title: &str, width: usize) -> Column {
        Column {
            is_picture: true,
            ..Column::text(title, width)
        }
    }

    pub fn rest(title: &str, weight: usize) -> Column {
        Column {
            weight,
            ..Column::text(title, 0)
        }
    }

    pub fn from(self, needs: u16) -> Column {
        Column { needs, ..self }
    }
}

pub struct Table<'a> {
    /// If none has a title, there is no heading.
    pub columns: &'a [Column],
    /// The title of the column that the rows are sorted by.
    pub sorted: &'a str,
    pub count: usize,
    pub selected: usize,
    pub has_focus: bool,
    pub top: &'a Cell<usize>,
}

/// Where things were drawn.
pub struct Drawn {
    pub rows: Vec<(Rect, usize)>,
    pub titles: Vec<(Rect, String)>,
}

impl Table<'_> {
    /// `row` gets an index and the columns' widths. It gives a cell for each column, and whether
    /// the row matches a search.
    pub fn draw(
        self,
        frame: &mut Frame,
        area: Rect,
        row: impl Fn(usize, &[usize]) -> (Vec<Line<'static>>, bool),
    ) -> Drawn {
        let shown = || {
            self.columns
                .iter()
                .filter(|column| column.needs <= area.width)
        };
        let spare =
            usize::from(area.width).saturating_sub(shown().map(|column| column.width + 1).sum());
        let weights = shown().map(|column| column.weight).sum::<usize>().max(1);
        let width = |column: &Column| {
            if column.needs <= area.width {
                column.width + spare * column.weight / weights
            } else {
                0
            }
        };
        let widths: Vec<usize> = self.columns.iter().map(width).collect();
        let joined = |mark: char, is_reversed: bool, cells: Vec<Line>| {
            let mut spans = Vec::new();
            for ((cell, column), &width) in cells
                .into_iter()
                .zip(self.columns)
                .zip(&widths)
                .filter(|(_, width)| **width > 0)
            {
                let cell = parts::fitted(cell, width);
                let (padding, style) = (
                    Span::from(" ".repeat(width.saturating_sub(cell.width()))),
                    cell.style,
                );
                let (before, after) = if column.is_number {
                    (Some(padding), None)
                } else {
                    (None, Some(padding))
                };
                let first = spans.len();
                spans.push(Span::from(
                    if spans.is_empty() { mark } else { ' ' }.to_string(),
                ));
                spans.extend(
                    before
                        .into_iter()
                        .chain(cell.spans.into_iter().map(|span| span.patch_style(style)))
                        .chain(after),
                );
                if is_reversed {
                    // Colours would turn into backgrounds.
                    let end = if column.is_picture {
                        first + 1
                    } else {
                        spans.len()
                    };
                    spans[first..end]
                        .iter_mut()
                        .for_each(|span| span.style = Style::new().reversed());
                }
            }
            Line::from(spans)
        };
        let (mut drawn, mut x) = (
            Drawn {
                rows: Vec::new(),
                titles: Vec::new(),
            },
            area.x,
        );
        let has_heading = self.columns.iter().any(|column| !column.title.is_empty());
        if let Some(place) = area.rows().next().filter(|_| has_heading) {
            let title = |column: &Column| match column.title == self.sorted {
                true => Line::from(format!("{}▼", column.title)),
                false => column.title.clone().into(),
            };
            frame.render_widget(
                joined(' ', false, self.columns.iter().map(title).collect()).bold(),
                place,
            );
            for (column, &width) in self
                .columns
                .iter()
                .zip(&widths)
                .filter(|(_, width)| **width > 0)
            {
                drawn.titles.push((
                    Rect {
                        x,
                        width: width as u16 + 1,
                        ..place
                    },
                    column.title.clone(),
                ));
                x += width as u16 + 1;
            }
        }
        let body = parts::below(area, has_heading.into());
        let room = usize::from(body.height).max(1);
        // A few rows beyond the selection stay in sight.
        let margin = (room / 3).min(5);
        let top = self.top.get().clamp(
            (self.selected + margin + 1).saturating_sub(room),
            self.selected.saturating_sub(margin),
        );
        self.top.set(top.min(self.count.saturating_sub(room)));
        for (index, place) in (self.top.get()..self.count).zip(body.rows()) {
            let (cells, is_match) = row(index, &widths);
            let is_selected = index == self.selected;
            let mark = [(is_match, '*'), (is_selected, '>')]
                .into_iter()
                .find(|(is_so, _)| *is_so);
            let line = joined(
                mark.map_or(' ', |(_, mark)| mark),
                is_selected && self.has_focus,
                cells,
            );
            frame.render_widget(
                if is_match {
                    line.bold().underlined()
                } else {
                    line
                },
                place,
            );
            drawn.rows.push((place, index));
        }
        drawn
    }
}
