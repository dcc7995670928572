//! The UI's loop: it takes in new figures, draws, waits for a key, and does what the key asks for.

use super::data::summary::Scope;
use super::data::{Query, Source, Worker};
use super::jobs::{self, Jobs, Outcome};
use super::keys::{self, Action};
use super::state::{Connection, Overlay, State, View};
use super::terminal::{Input, Screen};
use super::views;
use crossterm::event::Event;
use rstack_tools::export::{self, Choices, Format};
use rstack_tools::session::Session;
use rstack_tools::sys::{self, Tid, signal};
use rstack_tools::trace::Request;
use rstack_tools::{Result, cli, heap, lock};
use std::io;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

/// How long a signal or new figures can go unnoticed.
const POLL: Duration = Duration::from_millis(100);
/// The same while the figures for a key are being waited for.
const EAGER_POLL: Duration = Duration::from_millis(10);
/// After a key, drawing waits this long for the new figures, so that a small profile never shows
/// stale ones.
const WAIT_FOR_FIGURES: Duration = Duration::from_millis(15);
/// How long the latest line about a download stays on the screen.
const DOWNLOAD_SHOWN_FOR: Duration = Duration::from_secs(2);
/// Our own use of the CPU is averaged over this long.
const OWN_CPU_INTERVAL: Duration = Duration::from_secs(2);

/// The run that is being watched.
pub struct Live<'a> {
    pub session: &'a Session,
    /// How the heap is tracked if the user starts that.
    pub heap: heap::Options,
    /// Whether threads may be stopped, which `--no-stop` forbids.
    pub may_stop: bool,
    /// Whether the command line has asked for probes.
    pub has_probes: bool,
    pub download: &'a Mutex<Option<DownloadProgress>>,
}

/// The latest line about a download from debuginfod, and when it came.
pub struct DownloadProgress {
    pub at: Instant,
    pub line: String,
}

/// Shows the UI until the user quits, the run's duration is over or the terminal hangs up. `live`
/// is `None` for a recording.
pub fn show(source: Source, live: Option<Live>) -> Result<()> {
    Screen::with(|screen| Ui::new(source, live)?.run(screen))?;
    Ok(())
}

/// How much CPU time rtop had used at some moment.
struct CpuReading {
    at: Instant,
    used: Duration,
}

impl CpuReading {
    fn now() -> CpuReading {
        CpuReading {
            at: Instant::now(),
            used: sys::clock::of_process(std::process::id() as Tid).unwrap_or_default(),
        }
    }
}

/// What a look at the session has found.
enum RunStatus {
    Unchanged,
    /// The connection or the tracking of the heap has changed.
    Changed,
    /// Sampling has ended by itself while the target lives on, as it does after `--duration`.
    Over,
}

struct Ui<'a> {
    state: State,
    worker: Worker,
    source: Source,
    live: Option<Live<'a>>,
    jobs: Jobs,
    own_cpu: CpuReading,
    needs_drawing: bool,
}

impl<'a> Ui<'a> {
    /// Returns once the first figures are there.
    fn new(source: Source, live: Option<Live<'a>>) -> io::Result<Ui<'a>> {
        let query = Query {
            scope: Scope {
                metric: source.choices.metric.clone(),
                whole_names: source.choices.full_names,
                hides_idle: source.choices.hides_idle,
                is_brief: source.choices.folding.applies(true),
                ..Scope::default()
            },
            subject: None,
            is_paused: false,
        };
        let (worker, data) = Worker::start(source.clone(), query)?;

        let connection = match live {
            Some(_) => Connection::Attached,
            None => Connection::Recording,
        };
        let mut state = State::new(data, connection, cli::colour_is_allowed());
        if source.base.is_some() || lock(&source.profile).run.is_of_many {
            state.switch_to(View::Functions);
        } else if let Some(live) = &live
            && live.session.is_tracking_heap()
        {
            state.switch_to(View::Heap);
        } else if live.as_ref().is_some_and(|it| it.heap.locks) {
            state.switch_to(View::Locks);
        } else if live.as_ref().is_some_and(|it| it.has_probes)
            || state.tabs().contains(&View::Calls)
        {
            state.switch_to(View::Calls);
        }

        Ok(Ui {
            state,
            worker,
            source,
            live,
            jobs: Jobs::new(),
            own_cpu: CpuReading::now(),
            needs_drawing: true,
        })
    }

    fn run(mut self, screen: &mut Screen) -> io::Result<()> {
        let mut wait_for_figures = Duration::ZERO;
        loop {
            match self.observe_run() {
                RunStatus::Unchanged => {}
                RunStatus::Changed => self.needs_drawing = true,
                RunStatus::Over => return Ok(()),
            }
            self.take_figures(wait_for_figures)?;
            wait_for_figures = Duration::ZERO;
            self.take_outcomes();

            if self.needs_drawing {
                screen.draw(|frame| views::draw(frame, &self.state))?;
                self.needs_drawing = false;
            }

            let timeout = if self.state.is_waiting() {
                EAGER_POLL
            } else {
                POLL
            };
            let Some(input) = screen.input(timeout)? else {
                continue;
            };

            let query_before = self.state.query();
            let action = self.apply(input);
            self.needs_drawing = true;
            if self.state.query() != query_before {
                wait_for_figures = WAIT_FOR_FIGURES;
            }

            match action {
                None => {}
                Some(Action::Quit) => return Ok(()),
                Some(Action::Suspend) => screen.while_released(|| self.suspend())?,
                Some(Action::Redraw) => screen.reset()?,
                Some(Action::Export(format, path)) => self.export(format, path),
                Some(action) => self.act_on_target(action),
            }
        }
    }

    /// Copies into the state how the run is going.
    fn observe_run(&mut self) -> RunStatus {
        let Some(live) = &self.live else {
            return RunStatus::Unchanged;
        };
        let state = &mut self.state;
        let old_connection = state.connection;
        let was_tracking_heap = state.is_tracking_heap;

        if live.session.has_ended() {
            if live.session.has_target_exited() {
                state.connection = Connection::Exited;
            } else if state.connection == Connection::Attached {
                return RunStatus::Over;
            } else {
                state.connection = Connection::Detached;
            }
        }
        state.is_tracking_heap = live.session.is_tracking_heap();

        state.download = match &*lock(live.download) {
            Some(latest) if latest.at.elapsed() < DOWNLOAD_SHOWN_FOR => Some(latest.line.clone()),
            _ => None,
        };

        if self.own_cpu.at.elapsed() >= OWN_CPU_INTERVAL {
            let before = std::mem::replace(&mut self.own_cpu, CpuReading::now());
            let used = self.own_cpu.used - before.used;
            state.own_cpu = Some(used.as_secs_f64() / before.at.elapsed().as_secs_f64());
        }

        if state.connection == old_connection && state.is_tracking_heap == was_tracking_heap {
            RunStatus::Unchanged
        } else {
            RunStatus::Changed
        }
    }

    /// Asks for the figures that the state needs, and takes any that come within `timeout`.
    fn take_figures(&mut self, timeout: Duration) -> io::Result<()> {
        self.worker.ask(self.state.query());
        if let Some(data) = self.worker.answer(timeout)? {
            self.state.show(data);
            self.needs_drawing = true;
        }
        Ok(())
    }

    fn take_outcomes(&mut self) {
        for outcome in self.jobs.finished() {
            match outcome {
                Outcome::Message(message) => self.state.message = Some(message),
                Outcome::Text { title, lines } => {
                    self.state.message = None;
                    self.state.overlay = Some(Overlay::Text(title, lines));
                }
            }
            self.needs_drawing = true;
        }
    }

    /// Lets the input change the state, and returns what it asks for beyond that.
    fn apply(&mut self, input: Input) -> Option<Action> {
        match input {
            Input::Action(action) => Some(action),
            Input::Event(Event::Key(key)) => keys::press(key, &mut self.state),
            Input::Event(Event::Mouse(mouse)) => keys::click(mouse, &mut self.state),
            Input::Event(_) => None,
        }
    }

    /// Suspends rtop at a moment when it holds no thread of the target, and returns once continued.
    fn suspend(&self) {
        match &self.live {
            Some(live) => live.session.while_paused(signal::suspend_self),
            None => signal::suspend_self(),
        }
    }

    /// Starts to write what is shown to a file.
    fn export(&mut self, format: Format, path: PathBuf) {
        if export::file::is_stdout(&path) {
            self.state.message = Some("Give the path of a file".into());
            return;
        }

        let summary = Arc::clone(&self.state.data.summary);
        let base = self.source.base.clone();
        let choices = Choices {
            metric: self.state.scope.metric.clone(),
            full_names: self.state.scope.whole_names,
            ..self.source.choices.clone()
        };

        self.state.message = Some("Writing…".into());
        self.start_job(move || jobs::export(&summary, base.as_deref(), &choices, format, &path));
    }

    /// Carries out an action that needs a live target. For a recording it does nothing.
    fn act_on_target(&mut self, action: Action) {
        let Some(live) = &self.live else {
            return;
        };

        match action {
            Action::Detach => {
                live.session.detach();
                self.state.connection = Connection::Detaching;
            }
            Action::StartHeap | Action::Arguments(..) if !live.may_stop => {
                self.state.message = Some("That stops a thread, which --no-stop forbids".into());
            }
            Action::StartHeap | Action::StopHeap if live.heap.locks => {
                let message =
                    "With --lock-check, only --heap at the start tracks the heap, until the end";
                self.state.message = Some(message.into());
            }
            Action::StartHeap => {
                let failure = live.session.track_heap(live.heap).err();
                self.state.message = failure.map(|error| error.to_string());
            }
            Action::StopHeap => live.session.stop_tracking_heap(),
            Action::Arguments(pid, tid) => {
                let catalog = Arc::clone(&self.source.catalog);
                self.start_job(move || jobs::stack_with_arguments(pid, tid, &catalog));
            }
            Action::Memory(pid) => {
                let (catalog, progress) = (Arc::clone(&self.source.catalog), self.jobs.progress());
                self.start_job(move || jobs::explain_memory(pid, &catalog, &progress));
            }
            Action::Trace(name, qualified) => {
                match live
                    .session
                    .toggle_trace(&name, Request::Function(qualified))
                {
                    Ok(Some(arming)) => {
                        self.state.message = Some(format!("Looking for {name}…"));
                        self.start_job(move || jobs::await_probe(arming, &name));
                    }
                    Ok(None) => self.state.message = Some(format!("{name} is no longer traced")),
                    Err(error) => self.state.message = Some(error.to_string()),
                }
            }
            Action::Quit | Action::Suspend | Action::Redraw | Action::Export(..) => {}
        }
    }

    fn start_job(&mut self, job: impl FnOnce() -> Result<Outcome> + Send + 'static) {
        if let Err(error) = self.jobs.start(job) {
            self.state.message = Some(format!("cannot start a thread: {}", sys::reason(&error)));
        }
    }
}
