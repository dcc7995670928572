//! The terminal. Every way out restores it: a return, an error, a panic on any thread, and Ctrl-Z.

use super::keys::Action;
use crate::live::take_signal;
use crossterm::event::{self, Event, KeyEventKind};
use crossterm::{cursor, execute, style, terminal};
use ratatui::backend::CrosstermBackend;
use ratatui::style::Color;
use ratatui::{Frame, Terminal};
use rstack_tools::sys::own;
use rstack_tools::sys::signal::{Blocked, ENDING};
use rstack_tools::{Error, Result, logging};
use std::io::{self, BufWriter, IsTerminal, Stdout};
use std::mem::ManuallyDrop;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

/// Buttons and the wheel only. crossterm's own request would have every movement of the pointer
/// reported.
const MOUSE_ON: &str = "\x1b[?1000h\x1b[?1006h";
const MOUSE_OFF: &str = "\x1b[?1006l\x1b[?1000l";

/// crossterm spins through the last millisecond of every wait, and reads nothing if given no time
/// at all.
const GLANCE: Duration = Duration::from_micros(50);

static IS_ENTERED: AtomicBool = AtomicBool::new(false);

fn leave() {
    if IS_ENTERED.swap(false, Ordering::SeqCst) {
        let _ = execute!(
            io::stdout(),
            style::Print(MOUSE_OFF),
            terminal::LeaveAlternateScreen,
            cursor::Show
        );
        let _ = terminal::disable_raw_mode();
        logging::hold(false);
    }
}

pub enum Input {
    Event(Event),
    /// What a signal asks for.
    Action(Action),
}

pub struct Screen {
    /// Its `drop` prints, and so would panic once the terminal is gone.
    terminal: ManuallyDrop<Terminal<CrosstermBackend<BufWriter<Stdout>>>>,
}

impl Screen {
    fn enter() -> io::Result<Screen> {
        IS_ENTERED.store(true, Ordering::SeqCst);
        logging::hold(io::stderr().is_terminal());
        terminal::enable_raw_mode()?;
        let clear = terminal::Clear(terminal::ClearType::All);
        execute!(
            io::stdout(),
            terminal::EnterAlternateScreen,
            clear,
            cursor::Hide,
            style::Print(MOUSE_ON)
        )?;
        let out = BufWriter::with_capacity(1 << 16, io::stdout());
        Ok(Screen {
            terminal: ManuallyDrop::new(Terminal::new(CrosstermBackend::new(out))?),
        })
    }

    /// `None` if the terminal has hung up.
    pub fn with<T>(work: impl FnOnce(&mut Screen) -> io::Result<T>) -> Result<Option<T>> {
        let _signals = Blocked::while_tracing();
        let report_panic = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            leave();
            report_panic(panic);
        }));
        let result = Screen::enter().and_then(|mut screen| work(&mut screen));
        leave();
        match result {
            Err(error) if error.raw_os_error() == Some(libc::EIO) => Ok(None),
            result => result
                .map(Some)
                .map_err(Error::io("cannot use the terminal")),
        }
    }

    /// Gives the terminal back for the time of `action`, and then starts on a blank screen.
    pub fn away(&mut self, action: impl FnOnce()) -> io::Result<()> {
        leave();
        action();
        Screen::enter().map(|screen| *self = screen)
    }

    pub fn draw(&mut self, draw: impl FnOnce(&mut Frame)) -> io::Result<()> {
        self.terminal.draw(draw).map(drop)
    }

    /// A signal is noticed only between two waits.
    pub fn input(&mut self, timeout: Duration) -> io::Result<Option<Input>> {
        if !IS_ENTERED.load(Ordering::SeqCst) {
            return Err(io::Error::other("a thread of rtop has failed"));
        } else if let Some(received) = take_signal(Duration::ZERO) {
            return Ok(Some(Input::Action(if ENDING.contains(&received.signal) {
                Action::Quit
            } else {
                Action::Suspend
            })));
        }
        let mut is_ready = event::poll(GLANCE)?;
        if !is_ready {
            own::await_input(timeout);
            is_ready = event::poll(GLANCE)?;
        }
        let event = is_ready.then(event::read).transpose()?;
        Ok(event
            .filter(|event| !matches!(event, Event::Key(key) if key.kind == KeyEventKind::Release))
            .map(Input::Event))
    }
}

pub fn strip_colour(frame: &mut Frame) {
    frame
        .buffer_mut()
        .content
        .iter_mut()
        .for_each(|cell| (cell.fg, cell.bg) = (Color::Reset, Color::Reset));
}
