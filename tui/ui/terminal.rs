//! The terminal. Every way out restores it: a return, an error, a panic on any thread, and Ctrl-Z.

use super::keys::Action;
use crate::signals;
use crossterm::event::{self, Event, KeyEventKind};
use crossterm::{cursor, execute, style, terminal};
use ratatui::backend::CrosstermBackend;
use ratatui::style::Color;
use ratatui::{Frame, Terminal};
use rstack_tools::sys::own;
use rstack_tools::sys::signal::Blocked;
use rstack_tools::{Error, Result, logging};
use std::io::{self, BufWriter, IsTerminal, Stdout};
use std::mem::ManuallyDrop;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

/// These ask for the buttons and the wheel only. crossterm's own request would have every movement
/// of the pointer reported too.
const MOUSE_ON: &str = "\x1b[?1000h\x1b[?1006h";
const MOUSE_OFF: &str = "\x1b[?1006l\x1b[?1000l";

/// The timeout for asking crossterm whether it has an event. It cannot do our waiting, because it
/// spins through the last millisecond of every wait. Given no time at all, it reads nothing.
const BRIEF_POLL: Duration = Duration::from_micros(50);

const OUTPUT_BUFFER_BYTES: usize = 1 << 16;

/// Whether the terminal is set up for the UI. This is global so that the panic hook can restore it.
static IS_ENTERED: AtomicBool = AtomicBool::new(false);
static IS_TOLD_TO_END: AtomicBool = AtomicBool::new(false);

/// Restores the terminal, unless that has been done.
fn leave() {
    if !IS_ENTERED.swap(false, Ordering::SeqCst) {
        return;
    }

    let restored = execute!(
        io::stdout(),
        style::Print(MOUSE_OFF),
        terminal::LeaveAlternateScreen,
        cursor::Show
    );
    if let Err(error) = restored {
        log::debug!("cannot restore the screen: {error}");
    }
    if let Err(error) = terminal::disable_raw_mode() {
        log::debug!("cannot restore the terminal's mode: {error}");
    }

    logging::hold(false);
}

pub enum Input {
    Event(Event),
    /// What a signal asks for.
    Action(Action),
}

/// The terminal while the UI has it: in raw mode, on the alternate screen.
pub struct Screen {
    /// This is never dropped, because its `drop` prints, and so panics once the terminal is gone.
    terminal: ManuallyDrop<Terminal<CrosstermBackend<BufWriter<Stdout>>>>,
}

impl Screen {
    fn enter() -> io::Result<Screen> {
        IS_ENTERED.store(true, Ordering::SeqCst);
        logging::hold(io::stderr().is_terminal());

        terminal::enable_raw_mode()?;
        execute!(
            io::stdout(),
            terminal::EnterAlternateScreen,
            terminal::Clear(terminal::ClearType::All),
            cursor::Hide,
            style::Print(MOUSE_ON)
        )?;

        let out = BufWriter::with_capacity(OUTPUT_BUFFER_BYTES, io::stdout());
        let terminal = Terminal::new(CrosstermBackend::new(out))?;
        Ok(Screen {
            terminal: ManuallyDrop::new(terminal),
        })
    }

    /// Takes the terminal over for the time of `work`. Returns `None` if the terminal has hung up.
    pub fn with<T>(work: impl FnOnce(&mut Screen) -> io::Result<T>) -> Result<Option<T>> {
        let _signals = Blocked::while_tracing();

        // The message of a panic would vanish with the alternate screen, so that is left first.
        let report_panic = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            leave();
            report_panic(panic);
        }));

        let result = Screen::enter().and_then(|mut screen| work(&mut screen));
        leave();

        match result {
            Ok(value) => Ok(Some(value)),
            Err(error) if error.raw_os_error() == Some(libc::EIO) => {
                log::debug!("the terminal has hung up: {error}");
                Ok(None)
            }
            Err(error) => Err(Error::io("cannot use the terminal")(error)),
        }
    }

    /// Gives the terminal back for the time of `action`, and then starts on a blank screen.
    pub fn while_released(&mut self, action: impl FnOnce()) -> io::Result<()> {
        leave();
        action();
        *self = Screen::enter()?;
        Ok(())
    }

    /// Sets the terminal up afresh, so that the next drawing covers whatever else was written.
    pub fn reset(&mut self) -> io::Result<()> {
        self.while_released(|| {})
    }

    pub fn draw(&mut self, draw: impl FnOnce(&mut Frame)) -> io::Result<()> {
        self.terminal.draw(draw)?;
        Ok(())
    }

    /// Waits at most `timeout` for input. A signal does not end the wait: the next call notices it.
    pub fn input(&mut self, timeout: Duration) -> io::Result<Option<Input>> {
        // The panic hook has restored the terminal, on another thread.
        if !IS_ENTERED.load(Ordering::SeqCst) {
            return Err(io::Error::other("a thread of rtop has failed"));
        }

        if let Some(received) = signals::take(Duration::ZERO) {
            let action = if signals::is_ending(received) {
                IS_TOLD_TO_END.store(true, Ordering::SeqCst);
                Action::Quit
            } else {
                Action::Suspend
            };
            return Ok(Some(Input::Action(action)));
        }

        if !event::poll(BRIEF_POLL)? {
            own::await_input(timeout);
            if !event::poll(BRIEF_POLL)? {
                return Ok(None);
            }
        }

        match event::read()? {
            Event::Key(key) if key.kind == KeyEventKind::Release => Ok(None),
            event => Ok(Some(Input::Event(event))),
        }
    }
}

/// Whether a signal has closed a screen, which then must not be followed by another.
pub fn has_been_told_to_end() -> bool {
    IS_TOLD_TO_END.load(Ordering::SeqCst)
}

/// Takes the colours out of what has been drawn, and leaves bold and the other attributes.
pub fn strip_colour(frame: &mut Frame) {
    for cell in &mut frame.buffer_mut().content {
        cell.fg = Color::Reset;
        cell.bg = Color::Reset;
    }
}
