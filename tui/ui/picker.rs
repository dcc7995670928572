//! Bare `rtop`: choosing a process from a list.

use super::data::summary::matcher;
use super::keys::{self, Action};
use super::processes::{self, ListedProcess};
use super::terminal::{self, Input, Screen};
use super::views::table::{Column, Table, TableRow};
use super::views::{self, parts};
use crossterm::event::{Event, KeyCode, KeyEvent, MouseButton, MouseEvent, MouseEventKind};
use ratatui::Frame;
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::Stylize;
use ratatui::text::Line;
use rstack_tools::sys::{Tid, signal};
use rstack_tools::{Result, cli, text};
use std::cell::{Cell, RefCell};
use std::cmp::Reverse;
use std::io;
use std::time::Duration;

/// How long a signal or a new list can go unnoticed.
pub(super) const POLL: Duration = Duration::from_millis(50);
/// The use of the CPU is compared in steps of half a percent. Memory decides within a step.
const CPU_SORT_STEPS: f64 = 200.0;

const HINTS: [(&str, &str); 4] = [
    ("Enter", "attach"),
    ("/", "search"),
    ("s", "sort"),
    ("q", "quit"),
];

/// The process that the user has settled on, or `None` to leave without one.
type Decision = Option<Tid>;

#[derive(Clone, Copy, Default)]
enum SortKey {
    #[default]
    Cpu,
    Resident,
    Threads,
    Pid,
    Command,
}

impl SortKey {
    fn next(self) -> SortKey {
        match self {
            SortKey::Cpu => SortKey::Resident,
            SortKey::Resident => SortKey::Threads,
            SortKey::Threads => SortKey::Pid,
            SortKey::Pid => SortKey::Command,
            SortKey::Command => SortKey::Cpu,
        }
    }

    fn column_title(self) -> &'static str {
        match self {
            SortKey::Cpu => "CPU%",
            SortKey::Resident => "RSS",
            SortKey::Threads => "THREADS",
            SortKey::Pid => "PID",
            SortKey::Command => "COMMAND",
        }
    }

    fn sort(self, rows: &mut [&ListedProcess]) {
        let cpu_step = |entry: &ListedProcess| (CPU_SORT_STEPS * entry.cpu) as u64;
        match self {
            SortKey::Cpu => rows.sort_by_key(|entry| Reverse((cpu_step(entry), entry.resident))),
            SortKey::Resident => rows.sort_by_key(|entry| Reverse(entry.resident)),
            SortKey::Threads => rows.sort_by_key(|entry| Reverse(entry.threads)),
            SortKey::Pid => rows.sort_by_key(|entry| entry.pid),
            SortKey::Command => rows.sort_by_key(|entry| &entry.command),
        }
    }
}

/// The list, and where the user is in it.
#[derive(Default)]
pub struct Picker {
    pub entries: Vec<ListedProcess>,
    /// The selection is kept by pid, so that it follows its process when the order changes. `None`
    /// selects the first row.
    selected_pid: Option<Tid>,
    search: String,
    is_typing: bool,
    sort_key: SortKey,
    /// The index of the first row on the screen.
    top: Cell<usize>,
    /// Where each row was last drawn, and its index.
    drawn_rows: RefCell<Vec<(Rect, usize)>>,
}

/// Lets the user choose a process. Returns `None` if they leave without one.
pub fn choose() -> Result<Option<Tid>> {
    Ok(Screen::with(run)?.flatten())
}

fn run(screen: &mut Screen) -> io::Result<Decision> {
    let lists = processes::watch()?;
    let mut picker = Picker::default();
    let mut needs_drawing = true;

    loop {
        if let Some(entries) = lists.try_iter().last() {
            picker.entries = entries;
            needs_drawing = true;
        }
        if needs_drawing {
            screen.draw(|frame| picker.draw(frame, cli::colour_is_allowed()))?;
            needs_drawing = false;
        }

        let Some(input) = screen.input(POLL)? else {
            continue;
        };
        needs_drawing = true;

        match global_action(&input) {
            Some(Action::Suspend) => screen.while_released(signal::suspend_self)?,
            Some(Action::Redraw) => screen.reset()?,
            Some(_) => return Ok(None),
            None => {
                if let Some(decision) = picker.apply(input) {
                    return Ok(decision);
                }
            }
        }
    }
}

/// What a signal asks for, or one of the keys that mean the same everywhere.
pub(super) fn global_action(input: &Input) -> Option<Action> {
    match input {
        Input::Action(action) => Some(action.clone()),
        Input::Event(Event::Key(key)) => keys::global(*key),
        Input::Event(_) => None,
    }
}

/// The key that a use of the mouse in a list amounts to. A click selects a row, and a second click on
/// it is Enter. `select` returns whether its row was selected before.
pub(super) fn key_for_mouse(
    mouse: MouseEvent,
    drawn_rows: &[(Rect, usize)],
    select: impl FnOnce(usize) -> bool,
) -> Option<KeyCode> {
    match mouse.kind {
        MouseEventKind::ScrollDown => Some(KeyCode::Down),
        MouseEventKind::ScrollUp => Some(KeyCode::Up),
        MouseEventKind::Down(MouseButton::Left) => {
            let &(_, index) = drawn_rows.iter().find(|(area, _)| area.y == mouse.row)?;
            select(index).then_some(KeyCode::Enter)
        }
        _ => None,
    }
}

impl Picker {
    /// The processes that match the search, in order.
    fn rows(&self) -> Vec<&ListedProcess> {
        let mut rows: Vec<&ListedProcess> = self.entries.iter().collect();
        if let Some(matcher) = matcher(&self.search) {
            rows.retain(|entry| {
                matcher.is_match(&entry.command)
                    || self.search == entry.user
                    || entry.pid.to_string().starts_with(&self.search)
            });
        }

        self.sort_key.sort(&mut rows);
        rows
    }

    fn selected_index(&self, rows: &[&ListedProcess]) -> usize {
        let is_selected = |entry: &&ListedProcess| Some(entry.pid) == self.selected_pid;
        rows.iter().position(is_selected).unwrap_or(0)
    }

    fn apply(&mut self, input: Input) -> Option<Decision> {
        let key = match input {
            Input::Event(Event::Key(key)) => key,
            Input::Event(Event::Mouse(mouse)) => self.click(mouse)?.into(),
            _ => return None,
        };
        self.press(key)
    }

    fn click(&mut self, mouse: MouseEvent) -> Option<KeyCode> {
        let drawn = self.drawn_rows.borrow().clone();
        key_for_mouse(mouse, &drawn, |index| {
            let pid = self.rows().get(index).map(|entry| entry.pid);
            std::mem::replace(&mut self.selected_pid, pid) == pid
        })
    }

    /// Acts on a key. Returns `Some` once the user has decided.
    pub fn press(&mut self, key: KeyEvent) -> Option<Decision> {
        if self.is_typing && keys::edit(key, &mut self.search) {
            self.selected_pid = None;
            return None;
        }

        let rows = self.rows();
        let selected = self.selected_index(&rows);
        let page = self.drawn_rows.borrow().len().max(1);
        if let Some(distance) = keys::distance(key, page) {
            let index = selected.saturating_add_signed(distance);
            self.selected_pid = rows.get(index).or(rows.last()).map(|entry| entry.pid);
            return None;
        }

        match key.code {
            KeyCode::Enter => {
                let entry = rows.get(selected)?;
                if entry.refusal.is_none() {
                    return Some(Some(entry.pid));
                }
            }
            KeyCode::Esc if self.is_typing => {
                self.is_typing = false;
                self.search.clear();
            }
            KeyCode::Char('q') | KeyCode::Esc | KeyCode::F(10) => return Some(None),
            KeyCode::Char('/') | KeyCode::F(3 | 4) => self.is_typing = true,
            KeyCode::Char('s') | KeyCode::F(6) => {
                self.sort_key = self.sort_key.next();
                self.selected_pid = None;
            }
            _ => {}
        }
        None
    }

    pub fn draw(&self, frame: &mut Frame, colour: bool) {
        let rows = self.rows();
        let selected = self.selected_index(&rows);
        let refusal = match rows.get(selected).and_then(|entry| entry.refusal.as_ref()) {
            Some(why) => parts::wrapped(&format!("Cannot attach: {why}"), frame.area().width),
            None => Vec::new(),
        };

        let heights = [
            Constraint::Fill(1),
            Constraint::Length(refusal.len() as u16),
            Constraint::Length(1),
        ];
        let [list_area, refusal_area, footer_area] = Layout::vertical(heights).areas(frame.area());
        self.draw_list(frame, list_area, &rows, selected);
        parts::lines(frame, refusal_area, refusal);
        frame.render_widget(self.footer(footer_area.width), footer_area);

        if !colour {
            terminal::strip_colour(frame);
        }
    }

    fn draw_list(&self, frame: &mut Frame, area: Rect, rows: &[&ListedProcess], selected: usize) {
        let attachable = self.entries.iter().filter(|entry| entry.refusal.is_none());
        let title = format!(
            "Choose a process: rtop can attach to {} of {}",
            attachable.count(),
            self.entries.len()
        );
        let area = parts::pane(frame, area, &title, true);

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
            sorted: self.sort_key.column_title(),
            count: rows.len(),
            selected,
            has_focus: true,
            top: &self.top,
        };
        let drawn = table.draw(frame, area, |index, _| TableRow::new(cells(rows[index])));
        self.drawn_rows.replace(drawn.rows);
    }

    fn footer(&self, width: u16) -> Line<'static> {
        if self.is_typing {
            views::overlay::prompt("Search", &self.search, "Enter attach  Esc clear", width)
        } else {
            parts::hints(&HINTS)
        }
    }
}

/// A cell for each column. They are dim for a process that cannot be attached to.
fn cells(entry: &ListedProcess) -> Vec<Line<'static>> {
    let can_attach = entry.refusal.is_none();
    let texts = [
        entry.pid.to_string(),
        entry.user.clone(),
        format!("{:.1}", 100.0 * entry.cpu),
        text::size(entry.resident as f64),
        entry.threads.to_string(),
        if can_attach { "yes" } else { "no" }.into(),
        entry.command.clone(),
    ];

    if can_attach {
        texts.map(Line::from).into()
    } else {
        texts.map(|text| Line::from(text.dim())).into()
    }
}
