//! Drawing. It reads the state, and changes only where lists are scrolled to and what can be
//! clicked.

mod counters;
mod flame;
mod functions;
mod header;
mod heap;
mod locks;
pub mod overlay;
pub mod parts;
mod source;
mod stacks;
pub mod table;
mod threads;
mod tree;

use super::state::{Row, State, Target, View};
use ratatui::Frame;
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::text::Line;
use table::{Column, Table};

/// From this width on, panes stand side by side.
const WIDE: u16 = 160;

pub fn draw(frame: &mut Frame, state: &State) {
    state.targets.borrow_mut().clear();
    state.width.set(frame.area().width);
    let [screen, footer] =
        Layout::vertical([Constraint::Fill(1), Constraint::Length(1)]).areas(frame.area());
    let mut canvas = Canvas { frame, state };
    let body = header::draw(&mut canvas, screen);
    let view = match state.place.view {
        View::Threads => threads::draw,
        View::Functions => functions::draw,
        View::Tree => tree::draw,
        View::Flame => flame::draw,
        View::Locks => locks::draw,
        View::Heap => heap::draw,
        View::Counters => counters::draw,
        View::Source => source::draw,
        View::Stacks => stacks::draw,
    };
    view(&mut canvas, body);
    overlay::draw(&mut canvas, footer);
    if !state.colour {
        super::terminal::strip_colour(frame);
    }
}

pub struct Canvas<'a, 'b> {
    frame: &'a mut Frame<'b>,
    state: &'a State,
}

impl Canvas<'_, '_> {
    fn target(&self, area: Rect, target: Target) {
        self.state.targets.borrow_mut().push((area, target));
    }

    /// A titled pane that the keys do not move in. Returns the room below the title.
    fn titled(&mut self, area: Rect, title: &str) -> Rect {
        parts::pane(self.frame, area, title, false)
    }

    fn lines<'c>(&mut self, area: Rect, lines: impl IntoIterator<Item = Line<'c>>) {
        parts::lines(self.frame, area, lines);
    }

    fn say(&mut self, area: Rect, text: &str) {
        let area = area.inner(ratatui::layout::Margin::new(1, 0));
        self.lines(
            area,
            text.split('\n')
                .flat_map(|paragraph| parts::wrapped(paragraph, area.width)),
        );
    }

    /// One of the view's lists. `empty` is said in its place if it has no rows.
    fn list(
        &mut self,
        (pane, area): (usize, Rect),
        title: &str,
        empty: &str,
        columns: &[Column],
        cells: impl Fn(Row, &[usize]) -> (Vec<Line<'static>>, bool),
    ) {
        let (state, has_focus) = (self.state, self.state.place.pane == pane);
        let list = state.list(pane);
        let position = (list.rows.len() + 2 > area.height.into())
            .then(|| format!(" ({}/{})", list.selected + 1, list.rows.len()));
        self.target(area, Target::Pane(pane));
        let area = parts::pane(
            self.frame,
            area,
            &format!("{title}{}", position.unwrap_or_default()),
            has_focus,
        );
        if list.rows.is_empty() {
            return self.say(area, if state.is_waiting() { "…" } else { empty });
        }
        let sorted = if pane == 0 && !state.sort_name().is_empty() {
            state.sort_name()
        } else {
            "\0"
        };
        let table = Table {
            columns,
            sorted,
            count: list.rows.len(),
            selected: list.selected,
            has_focus,
            top: &state.cursor(pane).top,
        };
        let drawn = table.draw(self.frame, area, |index, widths| {
            let (cells, is_match) = cells(list.rows[index], widths);
            (cells, is_match || state.is_match(pane, list.rows[index]))
        });
        if has_focus {
            state.page.set(drawn.rows.len().max(1));
        }
        drawn
            .rows
            .into_iter()
            .for_each(|(area, index)| self.target(area, Target::Row(pane, list.rows[index].id)));
        for (area, title) in drawn.titles.into_iter().filter(|_| pane == 0) {
            state
                .sort_names()
                .iter()
                .position(|name| *name == title)
                .into_iter()
                .for_each(|sort| self.target(area, Target::Sort(sort)));
        }
    }
}

/// Room for a list of so many rows, and for a pane below it. A short list leaves its room to that
/// pane.
fn split(area: Rect, rows: usize) -> [Rect; 2] {
    let height = (rows.max(2) + 2).min(usize::from(area.height) * 3 / 5);
    Layout::vertical([Constraint::Length(height as u16), Constraint::Fill(1)]).areas(area)
}

/// Two panes, side by side if each gets at least `width` columns.
fn halves(area: Rect, width: u16) -> [Rect; 2] {
    let halves = [Constraint::Fill(1); 2];
    if area.width >= 2 * width {
        Layout::horizontal(halves).spacing(1).areas(area)
    } else {
        Layout::vertical(halves).areas(area)
    }
}

/// Why a view of the metric has nothing to show.
fn no_samples(state: &State) -> String {
    let advice = match &state.scope {
        _ if state.summary().profile.cells.is_empty() => return "No samples yet.".into(),
        scope if scope.thread.is_some() || !scope.pattern.is_empty() => {
            "Esc brings back all threads"
        }
        scope if scope.hides_idle => "i shows the idle threads",
        scope if scope.window.is_some() => "t widens the time window",
        _ => "m changes the metric",
    };
    format!(
        "No samples of {} here. {advice}.",
        state.summary().profile.metrics[state.summary().metric].name
    )
}

/// "% of all 14.49 s of wall".
fn whole(state: &State) -> String {
    let summary = state.summary();
    format!(
        "% of all {} of {}",
        summary.amount(summary.flat.total),
        summary.profile.metrics[summary.metric].name
    )
}
