//! The terminal UI: the loop between the state, the keys and the drawing, and what the keys set in
//! motion.

mod data;
mod flame;
mod keys;
mod moves;
pub mod picker;
mod processes;
mod rows;
mod state;
mod terminal;
#[cfg(test)]
mod tests;
mod views;

pub use data::Source;

use crossterm::event::Event;
use data::summary::Scope;
use data::{Query, Worker};
use keys::Action;
use rstack_tools::export::{self, Choices, Selection};
use rstack_tools::session::Session;
use rstack_tools::sys::{self, Tid, signal};
use rstack_tools::target::Process;
use rstack_tools::{Result, cli, dump, heap, lock, text};
use state::{Connection, Overlay, State, View};
use std::io;
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use terminal::{Input, Screen};

/// How long a signal or new figures can go unnoticed, and the same while figures are being waited
/// for.
const POLL: Duration = Duration::from_millis(100);
const EAGER_POLL: Duration = Duration::from_millis(10);
/// A key's screen waits this long for its figures, so that a small profile never shows stale ones.
const GRACE: Duration = Duration::from_millis(15);

/// The run that is being watched.
pub struct Live<'a> {
    pub session: &'a Session,
    /// For when the user starts to track the heap.
    pub heap: heap::Options,
    pub may_stop: bool,
    /// The latest word from debuginfod, and when it came.
    pub download: &'a Mutex<Option<(Instant, String)>>,
}

/// What a job in the background has come to.
enum Done {
    Message(String),
    Text(String, Vec<String>),
}

pub fn show(source: Source, live: Option<Live>) -> Result<()> {
    Screen::with(|screen| {
        let scope = Scope {
            metric: source.choices.metric.clone(),
            whole_names: source.choices.full_names,
            ..Scope::default()
        };
        let (worker, data) = Worker::start(
            source.clone(),
            Query {
                scope,
                subject: None,
                is_paused: false,
            },
        )?;
        let mut state = State::new(
            data,
            live.as_ref()
                .map_or(Connection::Recording, |_| Connection::Attached),
            cli::colour_is_allowed(),
        );
        if source.base.is_some() {
            state.switch_to(View::Functions);
        } else if live
            .as_ref()
            .is_some_and(|live| live.session.is_tracking_heap())
        {
            state.switch_to(View::Heap);
        }
        let (jobs, done) = mpsc::channel();
        Ui {
            state,
            worker,
            source,
            live,
            jobs,
            cpu_mark: (Instant::now(), own_cpu()),
        }
        .run(screen, &done)
    })
    .map(drop)
}

fn own_cpu() -> Duration {
    sys::clock::of_process(std::process::id() as Tid).unwrap_or_default()
}

struct Ui<'a> {
    state: State,
    worker: Worker,
    source: Source,
    live: Option<Live<'a>>,
    jobs: Sender<Done>,
    cpu_mark: (Instant, Duration),
}

impl Ui<'_> {
    fn run(mut self, screen: &mut Screen, done: &mpsc::Receiver<Done>) -> io::Result<()> {
        let (mut is_stale, mut grace) = (true, Duration::ZERO);
        loop {
            let Some(has_changed) = self.observe() else {
                return Ok(());
            };
            self.worker.ask(self.state.query());
            if let Some(data) = self.worker.answer(std::mem::take(&mut grace))? {
                self.state.show(data);
                is_stale = true;
            }
            for done in done.try_iter() {
                (self.state.message, is_stale) = (None, true);
                match done {
                    Done::Message(message) => self.state.message = Some(message),
                    Done::Text(title, lines) => {
                        self.state.overlay = Some(Overlay::Text(title, lines))
                    }
                }
            }
            if std::mem::take(&mut is_stale) || has_changed {
                screen.draw(|frame| views::draw(frame, &self.state))?;
            }
            let Some(input) = screen.input(if self.state.is_waiting() {
                EAGER_POLL
            } else {
                POLL
            })?
            else {
                continue;
            };
            let asked = self.state.query();
            let action = match input {
                Input::Action(action) => Some(action),
                Input::Event(Event::Key(key)) => keys::press(key, &mut self.state),
                Input::Event(Event::Mouse(mouse)) => keys::click(mouse, &mut self.state),
                Input::Event(_) => None,
            };
            (is_stale, grace) = (
                true,
                if self.state.query() == asked {
                    Duration::ZERO
                } else {
                    GRACE
                },
            );
            match (action, &self.live) {
                (Some(Action::Quit), _) => return Ok(()),
                (Some(Action::Suspend), Some(live)) => {
                    screen.away(|| live.session.while_paused(signal::suspend_self))?
                }
                (Some(Action::Suspend), None) => screen.away(signal::suspend_self)?,
                (Some(Action::Redraw), _) => screen.away(|| {})?,
                (Some(action), _) => self.act(action),
                (None, _) => {}
            }
        }
    }

    /// Takes in how the run is going, and returns whether that has changed. `None` once its
    /// duration is over.
    fn observe(&mut self) -> Option<bool> {
        let (Some(live), state) = (&self.live, &mut self.state) else {
            return Some(false);
        };
        let before = (state.connection, state.is_tracking_heap);
        state.connection = match state.connection {
            _ if !live.session.has_ended() => state.connection,
            _ if live.session.has_target_exited() => Connection::Exited,
            Connection::Attached => return None,
            _ => Connection::Detached,
        };
        state.is_tracking_heap = live.session.is_tracking_heap();
        state.download = lock(live.download)
            .clone()
            .filter(|(at, _)| at.elapsed() < Duration::from_secs(2))
            .map(|(_, line)| line);
        if self.cpu_mark.0.elapsed() >= Duration::from_secs(2) {
            let (then, used) = std::mem::replace(&mut self.cpu_mark, (Instant::now(), own_cpu()));
            state.own_cpu =
                Some((self.cpu_mark.1 - used).as_secs_f64() / then.elapsed().as_secs_f64());
        }
        Some(before != (state.connection, state.is_tracking_heap))
    }

    fn in_background(&mut self, job: impl FnOnce() -> Result<Done> + Send + 'static) {
        let jobs = self.jobs.clone();
        let work =
            move || _ = jobs.send(job().unwrap_or_else(|error| Done::Message(error.to_string())));
        if let Err(error) = std::thread::Builder::new().name("job".into()).spawn(work) {
            self.state.message = Some(format!("cannot start a thread: {}", sys::reason(&error)));
        }
    }

    fn act(&mut self, action: Action) {
        match (action, &self.live) {
            (Action::Export(_, path), _) if export::file::is_stdout(&path) => {
                self.state.message = Some("Give the path of a file".into())
            }
            (Action::Export(format, path), _) => {
                let (summary, base) = (
                    Arc::clone(&self.state.data.summary),
                    self.source.base.clone(),
                );
                let choices = Choices {
                    metric: self.state.scope.metric.clone(),
                    full_names: self.state.scope.whole_names,
                    ..self.source.choices.clone()
                };
                self.state.message = Some("Writing…".into());
                self.in_background(move || {
                    let report = Selection {
                        profile: &summary.profile,
                        choices: &choices,
                        cells: summary.cells.clone(),
                        metric: summary.metric,
                    };
                    let base = base
                        .as_deref()
                        .and_then(|base| Selection::new(base, &choices).ok());
                    export::file::write(&path, |out| format.write(&report, base.as_ref(), out))?;
                    Ok(Done::Message(format!("Wrote {}", text::from_path(&path))))
                });
            }
            (Action::Detach, Some(live)) => {
                live.session.detach();
                self.state.connection = Connection::Detaching;
            }
            (Action::StartHeap | Action::Arguments(..), Some(live)) if !live.may_stop => {
                self.state.message = Some("That stops a thread, which --no-stop forbids".into());
            }
            (Action::StartHeap, Some(live)) => {
                self.state.message = live
                    .session
                    .track_heap(live.heap)
                    .err()
                    .map(|error| error.to_string())
            }
            (Action::StopHeap, Some(live)) => live.session.stop_tracking_heap(),
            (Action::Arguments(pid, tid), Some(_)) => {
                let catalog = Arc::clone(&self.source.catalog);
                self.in_background(move || {
                    let _awake = signal::defer_suspension();
                    let lines =
                        dump::frames_with_arguments(&Arc::new(Process::open(pid)?), tid, &catalog)?;
                    Ok(Done::Text(format!("LWP {tid}, a moment ago"), lines))
                });
            }
            _ => {}
        }
    }
}
