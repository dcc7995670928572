//! Bare `rtop`: choosing a process from a list.

use super::data::summary::matcher;
use super::keys::{self, Action};
use super::processes::{self, Entry};
use super::terminal::{self, Input, Screen};
use super::views::table::{Column, Table};
use super::views::{self, parts};
use crossterm::event::{Event, KeyCode, KeyEvent, MouseButton, MouseEventKind};
use ratatui::Frame;
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::Stylize;
use ratatui::text::Line;
use rstack_tools::sys::{Tid, signal};
use rstack_tools::{Result, cli, text};
use std::cell::{Cell, RefCell};
use std::cmp::Reverse;
use std::time::Duration;

const SORTS: [&str; 5] = ["CPU%", "RSS", "THREADS", "PID", "COMMAND"];

#[derive(Default)]
pub struct Picker {
    pub entries: Vec<Entry>,
    chosen: Option<Tid>,
    search: String,
    is_typing: bool,
    sort: usize,
    top: Cell<usize>,
    /// Where the rows were last drawn.
    drawn: RefCell<Vec<(Rect, usize)>>,
}

/// `None` if the user leaves without one.
pub fn choose() -> Result<Option<Tid>> {
    let chosen = Screen::with(|screen| {
        let (lists, mut picker, mut is_stale) = (processes::watch()?, Picker::default(), true);
        loop {
            if let Some(entries) = lists.try_iter().last() {
                (picker.entries, is_stale) = (entries, true);
            }
            if std::mem::take(&mut is_stale) {
                screen.draw(|frame| picker.draw(frame, cli::colour_is_allowed()))?;
            }
            let Some(input) = screen.input(Duration::from_millis(50))? else {
                continue;
            };
            is_stale = true;
            let key = match input {
                Input::Action(action) => Err(action),
                Input::Event(Event::Key(key)) => keys::global(key).map_or(Ok(key), Err),
                Input::Event(Event::Mouse(mouse)) => Ok(picker.click(mouse.kind, mouse.row).into()),
                Input::Event(_) => continue,
            };
            match key.map(|key| picker.press(key)) {
                Ok(Some(outcome)) => return Ok(outcome),
                Ok(None) => {}
                Err(Action::Suspend) => screen.away(signal::suspend_self)?,
                Err(Action::Redraw) => screen.away(|| {})?,
                Err(_) => return Ok(None),
            }
        }
    });
    chosen.map(Option::flatten)
}

impl Picker {
    /// The rows, and which is selected.
    fn rows(&self) -> (Vec<&Entry>, usize) {
        let matcher = matcher(&self.search);
        let passes = |entry: &&Entry| {
            matcher.as_ref().is_none_or(|matcher| {
                matcher.is_match(&entry.command)
                    || self.search == entry.user
                    || entry.pid.to_string().starts_with(&self.search)
            })
        };
        let mut rows: Vec<&Entry> = self.entries.iter().filter(passes).collect();
        match SORTS[self.sort] {
            "CPU%" => {
                rows.sort_by_key(|entry| Reverse(((200.0 * entry.cpu) as u64, entry.resident)))
            }
            "RSS" => rows.sort_by_key(|entry| Reverse(entry.resident)),
            "THREADS" => rows.sort_by_key(|entry| Reverse(entry.threads)),
            "PID" => rows.sort_by_key(|entry| entry.pid),
            _ => rows.sort_by_key(|entry| &entry.command),
        }
        let selected = rows
            .iter()
            .position(|entry| Some(entry.pid) == self.chosen)
            .unwrap_or(0);
        (rows, selected)
    }

    /// The key that a use of the mouse amounts to.
    fn click(&mut self, kind: MouseEventKind, row: u16) -> KeyCode {
        let index = self
            .drawn
            .borrow()
            .iter()
            .find(|(area, _)| area.y == row)
            .map(|&(_, index)| index);
        match (
            kind,
            index.and_then(|index| Some(self.rows().0.get(index)?.pid)),
        ) {
            (MouseEventKind::ScrollDown, _) => KeyCode::Down,
            (MouseEventKind::ScrollUp, _) => KeyCode::Up,
            (MouseEventKind::Down(MouseButton::Left), Some(pid))
                if self.chosen.replace(pid) == Some(pid) =>
            {
                KeyCode::Enter
            }
            _ => KeyCode::Null,
        }
    }

    /// `Some` once the user has decided.
    pub fn press(&mut self, key: KeyEvent) -> Option<Option<Tid>> {
        if self.is_typing && keys::edit(key, &mut self.search) {
            self.chosen = None;
            return None;
        }
        let (rows, selected) = self.rows();
        if let Some(distance) = keys::distance(key, self.drawn.borrow().len().max(1))
            .map(|distance| selected.saturating_add_signed(distance))
        {
            self.chosen = rows.get(distance).or(rows.last()).map(|entry| entry.pid);
            return None;
        }
        match key.code {
            KeyCode::Enter => {
                return rows
                    .get(selected)
                    .filter(|entry| entry.refusal.is_none())
                    .map(|entry| Some(entry.pid));
            }
            KeyCode::Esc if self.is_typing => {
                (self.is_typing, self.search) = (false, String::new())
            }
            KeyCode::Char('q') | KeyCode::Esc | KeyCode::F(10) => return Some(None),
            KeyCode::Char('/') | KeyCode::F(3 | 4) => self.is_typing = true,
            KeyCode::Char('s') | KeyCode::F(6) => {
                (self.sort, self.chosen) = ((self.sort + 1) % SORTS.len(), None)
            }
            _ => {}
        }
        None
    }

    pub fn draw(&self, frame: &mut Frame, colour: bool) {
        let (rows, selected) = self.rows();
        let refusal = rows
            .get(selected)
            .and_then(|entry| entry.refusal.as_ref())
            .map(|why| format!("Cannot attach: {why}"));
        let refusal = refusal
            .map(|why| parts::wrapped(&why, frame.area().width))
            .unwrap_or_default();
        let heights = [
            Constraint::Fill(1),
            Constraint::Length(refusal.len() as u16),
            Constraint::Length(1),
        ];
        let [list, why, footer] = Layout::vertical(heights).areas(frame.area());
        let open = self
            .entries
            .iter()
            .filter(|entry| entry.refusal.is_none())
            .count();
        let list = parts::pane(
            frame,
            list,
            &format!(
                "Choose a process: rtop can attach to {open} of {}",
                self.entries.len()
            ),
            true,
        );
        let columns = [
            Column::number("PID", 7),
            Column::text("USER", 9).from(70),
            Column::number("CPU%", 6),
            Column::number("RSS", 10),
            Column::number("THREADS", 8),
            Column::text("ATTACH", 6),
            Column::rest("COMMAND", 1),
        ];
        let table = Table {
            columns: &columns,
            sorted: SORTS[self.sort],
            count: rows.len(),
            selected,
            has_focus: true,
            top: &self.top,
        };
        let drawn = table.draw(frame, list, |index, _| {
            let entry = rows[index];
            let cells = [
                entry.pid.to_string(),
                entry.user.clone(),
                format!("{:.1}", 100.0 * entry.cpu),
                text::size(entry.resident as f64),
                entry.threads.to_string(),
                if entry.refusal.is_some() { "no" } else { "yes" }.into(),
                entry.command.clone(),
            ];
            (
                cells
                    .map(|cell| {
                        if entry.refusal.is_some() {
                            Line::from(cell.dim())
                        } else {
                            cell.into()
                        }
                    })
                    .into(),
                false,
            )
        });
        self.drawn.replace(drawn.rows);
        parts::lines(frame, why, refusal);
        match self.is_typing {
            true => frame.render_widget(
                views::overlay::prompt(
                    "Search",
                    &self.search,
                    "Enter attach  Esc clear",
                    footer.width,
                ),
                footer,
            ),
            false => frame.render_widget(
                parts::hints(&[
                    ("Enter", "attach"),
                    ("/", "search"),
                    ("s", "sort"),
                    ("q", "quit"),
                ]),
                footer,
            ),
        }
        if !colour {
            terminal::strip_colour(frame);
        }
    }
}
