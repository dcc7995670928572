//! A user's desk: the UI on a screen in memory, with a keyboard and a mouse.

use super::scene::Scene;
use crate::ui::data::summary::Scope;
use crate::ui::data::{Query, Source, Worker};
use crate::ui::keys::{self, Action};
use crate::ui::state::{Connection, State};
use crate::ui::views;
use crossterm::event::{KeyCode, KeyModifiers, MouseButton, MouseEvent, MouseEventKind};
use ratatui::backend::TestBackend;
use ratatui::buffer::Buffer;
use ratatui::{Frame, Terminal};
use rstack_tools::export::Choices;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use unicode_width::UnicodeWidthStr;

/// The columns and the rows of the screen, unless a test changes them.
pub const DEFAULT_SIZE: (u16, u16) = (80, 24);
const WORKER_TIMEOUT: Duration = Duration::from_secs(60);

/// Returns what `draw` leaves on an empty screen of this size.
pub fn drawn((width, height): (u16, u16), draw: impl FnOnce(&mut Frame)) -> Buffer {
    let mut terminal = Terminal::new(TestBackend::new(width, height)).unwrap();
    terminal.draw(draw).unwrap().buffer.clone()
}

/// The characters of a screen, without the spaces at the ends of its rows.
pub fn text(buffer: &Buffer) -> String {
    let mut text = String::new();
    for cells in buffer.content.chunks(buffer.area.width.max(1).into()) {
        let mut row = String::new();
        for (column, cell) in cells.iter().enumerate() {
            // A wide character covers the next cell.
            let is_covered = row.width() > column;
            if !is_covered {
                row += cell.symbol();
            }
        }
        text += row.trim_end();
        text.push('\n');
    }
    text
}

/// The key that a letter stands for. Enter is `\n`, Esc `\x1b`, and Tab `\t`.
pub fn key(letter: char) -> KeyCode {
    match letter {
        '\n' => KeyCode::Enter,
        '\x1b' => KeyCode::Esc,
        '\t' => KeyCode::Tab,
        letter => KeyCode::Char(letter),
    }
}

/// The methods that give input return the screen after it, as text.
pub struct Desk {
    pub state: State,
    pub worker: Worker,
    pub size: (u16, u16),
    /// What the input has asked for so far. None of it is carried out.
    pub actions: Vec<Action>,
}

impl Desk {
    pub fn new(scene: Scene) -> Desk {
        Desk::against(scene, None)
    }

    /// With a base, the UI shows a diff.
    pub fn against(scene: Scene, base: Option<Scene>) -> Desk {
        let source = Source {
            profile: Arc::new(Mutex::new(scene.profile())),
            base: base.map(|base| Arc::new(base.profile())),
            choices: Choices {
                metric: "wall".into(),
                ..Choices::default()
            },
            catalog: Arc::default(),
        };
        let query = Query {
            scope: Scope {
                metric: "wall".into(),
                ..Scope::default()
            },
            subject: None,
            is_paused: false,
        };
        let (worker, data) = Worker::start(source, query).unwrap();

        Desk {
            state: State::new(data, Connection::Attached, true),
            worker,
            size: DEFAULT_SIZE,
            actions: Vec::new(),
        }
    }

    /// Waits for the figures of what is chosen, and returns the screen.
    pub fn buffer(&mut self) -> Buffer {
        self.worker.ask(self.state.query());
        while self.state.is_waiting() {
            // The screen between a key and its figures has to be drawn too.
            self.draw();
            let data = self.worker.answer(WORKER_TIMEOUT).unwrap().unwrap();
            self.state.show(data);
        }
        self.draw()
    }

    fn draw(&self) -> Buffer {
        drawn(self.size, |frame| views::draw(frame, &self.state))
    }

    pub fn press(&mut self, letters: &str) -> String {
        for letter in letters.chars() {
            // What a key does depends on the figures and on the last drawing.
            self.buffer();
            if let Some(action) = keys::press(key(letter).into(), &mut self.state) {
                self.actions.push(action);
            }
        }
        text(&self.buffer())
    }

    pub fn mouse(&mut self, kind: MouseEventKind, (column, row): (u16, u16)) -> String {
        let event = MouseEvent {
            kind,
            column,
            row,
            modifiers: KeyModifiers::NONE,
        };
        if let Some(action) = keys::click(event, &mut self.state) {
            self.actions.push(action);
        }
        text(&self.buffer())
    }

    /// Clicks on the first place where the screen has this text.
    pub fn click(&mut self, part: &str) -> String {
        let screen = text(&self.buffer());
        for (row, line) in (0..).zip(screen.lines()) {
            if let Some(start) = line.find(part) {
                let column = line[..start].width() as u16;
                return self.mouse(MouseEventKind::Down(MouseButton::Left), (column, row));
            }
        }
        panic!("no {part} in\n{screen}");
    }
}
