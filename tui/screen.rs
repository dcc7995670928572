//! The terminal, and the loop that draws on it. Every way out restores it.

use crate::keys::{self, Action};
use crate::live::take_signal;
use crate::state::{Connection, State};
use crate::views;
use crossterm::event::{self, Event, KeyEventKind};
use crossterm::{cursor, execute, terminal};
use ratatui::Terminal;
use ratatui::backend::CrosstermBackend;
use rstack_tools::export::Choices;
use rstack_tools::profile::Profile;
use rstack_tools::sampler::Session;
use rstack_tools::sys::signal::{self, Blocked, ENDING};
use rstack_tools::{Error, Result, cli, lock};
use std::io;
use std::sync::Mutex;
use std::time::{Duration, Instant};

const REFRESH: Duration = Duration::from_millis(500);
/// How long a signal can go unnoticed.
const POLL: Duration = Duration::from_millis(100);

fn enter() -> io::Result<()> {
    terminal::enable_raw_mode()?;
    execute!(io::stdout(), terminal::EnterAlternateScreen, cursor::Hide)
}

fn leave() {
    let _ = execute!(io::stdout(), terminal::LeaveAlternateScreen, cursor::Show);
    let _ = terminal::disable_raw_mode();
}

/// `download` is the latest word from debuginfod, and when it came.
pub fn show(
    profile: &Mutex<Profile>,
    session: Option<&Session>,
    choices: &Choices,
    download: &Mutex<Option<(Instant, String)>>,
) -> Result<()> {
    let _signals = Blocked::while_tracing();
    let report_panic = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        leave();
        report_panic(panic);
    }));
    let state = State::new(&lock(profile), choices.clone(), cli::colour_is_allowed());
    let result = enter().and_then(|()| interact(state, profile, session, download));
    leave();
    match result {
        // The terminal has hung up, which ends a run like `q`.
        Err(error) if error.raw_os_error() == Some(libc::EIO) => Ok(()),
        result => result.map_err(Error::io("cannot use the terminal")),
    }
}

fn interact(
    mut state: State,
    profile: &Mutex<Profile>,
    session: Option<&Session>,
    download: &Mutex<Option<(Instant, String)>>,
) -> io::Result<()> {
    // Its `drop` prints, and so would panic once the terminal is gone.
    let mut terminal = std::mem::ManuallyDrop::new(Terminal::new(CrosstermBackend::new(io::stdout()))?);
    let (mut refresh_at, mut is_stale) = (Instant::now(), true);
    loop {
        let connection = match session {
            Some(session) if !session.has_ended() => Connection::Attached,
            Some(session) if session.has_target_exited() => Connection::Exited,
            // The duration is over.
            Some(_) if state.connection != Connection::Detached => return Ok(()),
            Some(_) => Connection::Detached,
            None => Connection::Recording,
        };
        if state.connection != Connection::Detached
            && std::mem::replace(&mut state.connection, connection) != connection
        {
            is_stale = true;
        }
        if Instant::now() >= refresh_at && !state.is_paused && !state.data.is_final {
            let began = Instant::now();
            state.refresh(&mut lock(profile));
            state.download = lock(download).clone().filter(|(at, _)| at.elapsed() < 4 * REFRESH).map(|(_, line)| line);
            // A huge profile is summed up less often, and an empty one as soon as it has something.
            refresh_at = began + if state.data.threads.is_empty() { POLL } else { REFRESH.max(10 * began.elapsed()) };
            is_stale = true;
        }
        if std::mem::take(&mut is_stale) {
            // The terminal may be slow, and is written to only after the profile is unlocked again.
            terminal.draw(|frame| views::draw(frame, &mut state, &lock(profile)))?;
        }
        let mut action = take_signal(Duration::ZERO)
            .map(|received| if ENDING.contains(&received.signal) { Action::Quit } else { Action::Suspend });
        if action.is_none() && event::poll(POLL)? {
            is_stale = true;
            if let Event::Key(key) = event::read()?
                && key.kind != KeyEventKind::Release
            {
                action = keys::press(key, &mut state, &lock(profile));
            }
        }
        match action {
            Some(Action::Quit) => return Ok(()),
            Some(Action::Refresh) => state.refresh(&mut lock(profile)),
            Some(Action::Detach) => {
                if let Some(session) = session.filter(|session| !session.has_ended()) {
                    session.detach();
                    state.connection = Connection::Detached;
                }
            }
            Some(Action::Suspend) => {
                leave();
                session.map_or_else(signal::suspend_self, |session| session.while_paused(signal::suspend_self));
                enter()?;
                *terminal = Terminal::new(CrosstermBackend::new(io::stdout()))?;
                is_stale = true;
            }
            None => {}
        }
    }
}
