//! The clock that drives captures into a profile.
//!
//! One thread looks at the target and does nothing else. Another turns what it saw into names and records.

mod blame;
mod dormant;
mod events;
mod family;
mod heap;
mod pace;
mod queue;
mod recorder;
mod stacks;
mod stint;

pub use events::Sampled;

use crate::capture::{self, Capture};
use crate::counter;
use crate::heap::Hooks;
use crate::module::Catalog;
use crate::profile::{Profile, Record};
use crate::recording::Writer;
use crate::sys::Tid;
use crate::target::Process;
use crate::{Error, Result};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, mpsc};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

#[derive(Clone)]
pub struct Options {
    pub rate_hz: f64,
    pub duration: Option<Duration>,
    pub children: bool,
    /// We started the process: its threads have no past, and its end is the end of the run.
    pub is_ours: bool,
    pub capture: capture::Settings,
    pub sampled: Sampled,
    /// How many descriptors perf_event may use.
    pub event_files: usize,
}

/// What the sampling thread tells the other.
enum Event {
    Process(Arc<Process>),
    ProcessGone(Tid),
    /// `is_queued`: its time counts as spent waiting for a CPU.
    Captured {
        pid: Tid,
        capture: Box<Capture>,
        is_queued: bool,
    },
    /// A later capture will stand for this time too.
    Pending {
        pid: Tid,
        tid: Tid,
    },
    Gone(Tid),
    /// A watched word of a process, as it was when the tick began.
    Watched {
        pid: Tid,
        address: u64,
        value: u32,
    },
    /// The events since the last tick describe the time up to `at`.
    Tick {
        at: u64,
        taken: u32,
        due: u32,
        lost: u64,
    },
    /// Nothing is known of any thread from the last tick until this time.
    Gap {
        until: u64,
    },
    Note(String),
    Counted(counter::Report),
    Heap(crate::heap::Report),
    /// A tracer that was given up never drops its end of the channel.
    End,
}

impl Event {
    /// What it adds to the backlog.
    fn frames(&self) -> usize {
        match self {
            Event::Captured { capture, .. } => capture.stack.frames.len() + 1,
            Event::Counted(counter::Report::Sample { sample, .. }) => sample.stack.frames.len() + 1,
            _ => 0,
        }
    }
}

/// With this many frames waiting for their names, sampling waits too.
const MAX_BACKLOG: usize = 2_000_000;

#[derive(Default)]
struct Shared {
    should_end: AtomicBool,
    should_pause: AtomicBool,
    is_tracing: AtomicBool,
    has_target_exited: AtomicBool,
    /// How many frames wait to be named.
    backlog: AtomicUsize,
    /// `None` once the run is over, and else the latest tracking of the heap, if there has been any.
    heap: Mutex<Option<Option<heap::Tracking>>>,
    /// A new list of words to watch, by pid.
    to_watch: Mutex<Option<Vec<(Tid, u64)>>>,
}

pub struct Session {
    pub profile: Arc<Mutex<Profile>>,
    shared: Arc<Shared>,
    pub process: Arc<Process>,
    pub catalog: Arc<Catalog>,
    events: mpsc::Sender<Vec<Event>>,
    start: Instant,
    sampling: JoinHandle<Result<()>>,
    recording: JoinHandle<Option<Writer>>,
}

pub struct Finished {
    pub recording: Option<Writer>,
    /// Why sampling ended before it should have. The profile is good up to there.
    pub error: Option<Error>,
}

impl Session {
    /// Signals must be blocked: see [`crate::sys::signal::Blocked::while_tracing`].
    pub fn start(
        process: Arc<Process>,
        options: Options,
        catalog: Arc<Catalog>,
        profile: Profile,
        recording: Option<Writer>,
        hooks: Option<Hooks>,
    ) -> Result<Session> {
        let (profile, shared) = (Arc::new(Mutex::new(profile)), Arc::new(Shared::default()));
        let (events, arriving) = mpsc::channel();
        let mut destination = recorder::Destination { profile: Arc::clone(&profile), file: recording };
        let run = Record::Run(recorder::describe_run(&process, options.rate_hz));
        destination.take(&mut [run].into_iter().chain(options.sampled.introduce()).collect(), true);
        let (their_options, their_catalog, their_shared) = (options.clone(), Arc::clone(&catalog), Arc::clone(&shared));
        let (root, is_from_start) = (Arc::clone(&process), options.is_ours && hooks.is_some());
        let recording = spawn("recorder", move || {
            recorder::record(their_options, root, is_from_start, &arriving, destination, their_catalog, their_shared)
        })?;
        let (hints, counting) = start_counting(&options, &catalog, Arc::clone(&shared), events.clone())?;
        let start = Instant::now();
        let tracking = hooks.map(|hooks| heap::Tracking::start(|| Ok(hooks), start, events.clone())).transpose()?;
        *crate::lock(&shared.heap) = Some(tracking);
        let setup = stint::Setup {
            root: Arc::clone(&process),
            options,
            catalog: Arc::clone(&catalog),
            shared: Arc::clone(&shared),
            events: events.clone(),
            hints,
            start,
        };
        let sampling = spawn("sampler", move || {
            let result = stint::sample(&setup);
            let _ = setup.hints.send(counter::Hint::End);
            // If the kernel does not answer the tracer, it may not answer this thread either.
            let tracking = crate::lock(&setup.shared.heap).take().flatten();
            if result.is_ok() {
                tracking.into_iter().for_each(heap::Tracking::finish);
                join(counting);
            }
            let _ = setup.events.send(vec![Event::End]);
            result
        })?;
        Ok(Session { profile, shared, process, catalog, events, start, sampling, recording })
    }

    /// Starts to track the heap, unless that is under way. A refusal becomes a note of the profile.
    pub fn track_heap(&self, options: crate::heap::Options) -> Result<()> {
        if let Some(slot) =
            crate::lock(&self.shared.heap).as_mut().filter(|slot| slot.as_ref().is_none_or(heap::Tracking::is_over))
        {
            let (process, catalog) = (Arc::clone(&self.process), Arc::clone(&self.catalog));
            let install = move || Hooks::install(&process, &catalog, options);
            *slot = Some(heap::Tracking::start(install, self.start, self.events.clone())?);
        }
        Ok(())
    }

    pub fn stop_tracking_heap(&self) {
        crate::lock(&self.shared.heap).iter().flatten().for_each(heap::Tracking::stop);
    }

    pub fn is_tracking_heap(&self) -> bool {
        crate::lock(&self.shared.heap).iter().flatten().any(|tracking| !tracking.is_over())
    }

    /// Whether sampling has ended by itself.
    pub fn has_ended(&self) -> bool {
        self.sampling.is_finished()
    }

    pub fn has_target_exited(&self) -> bool {
        self.shared.has_target_exited.load(Ordering::SeqCst)
    }

    /// Runs `action` while no thread of the target is seized, as suspending ourselves requires.
    pub fn while_paused(&self, action: impl FnOnce()) {
        self.shared.should_pause.store(true, Ordering::SeqCst);
        while self.shared.is_tracing.load(Ordering::SeqCst) {
            std::thread::sleep(Duration::from_millis(1));
        }
        action();
        self.shared.should_pause.store(false, Ordering::SeqCst);
    }

    /// Asks sampling to end. Names are still being looked up until [`Session::is_drained`].
    pub fn detach(&self) {
        self.shared.should_end.store(true, Ordering::SeqCst);
    }

    pub fn is_drained(&self) -> bool {
        self.recording.is_finished()
    }

    pub fn cancel_downloads(&self) {
        if let Some(debuginfod) = &self.catalog.search.debuginfod {
            debuginfod.cancel();
        }
    }

    pub fn finish(self) -> Finished {
        self.detach();
        let error = join(self.sampling).err();
        Finished { recording: join(self.recording), error }
    }
}

fn start_counting(
    options: &Options,
    catalog: &Arc<Catalog>,
    shared: Arc<Shared>,
    events: mpsc::Sender<Vec<Event>>,
) -> Result<(mpsc::Sender<counter::Hint>, JoinHandle<()>)> {
    let (hints, arriving) = mpsc::channel();
    let setup =
        counter::Setup { sampled: options.sampled.all(), files: options.event_files, catalog: Arc::clone(catalog) };
    let send = move |reports: Vec<counter::Report>| {
        let reports: Vec<Event> = reports.into_iter().map(Event::Counted).collect();
        let backlog = shared.backlog.fetch_add(reports.iter().map(Event::frames).sum(), Ordering::Relaxed);
        (reports.is_empty() || events.send(reports).is_ok()) && backlog < MAX_BACKLOG / 2
    };
    Ok((hints, spawn("counter", move || counter::watch(setup, &arriving, send))?))
}

fn spawn<T: Send + 'static>(name: &str, work: impl FnOnce() -> T + Send + 'static) -> Result<JoinHandle<T>> {
    std::thread::Builder::new().name(name.into()).spawn(work).map_err(Error::io("cannot start a thread"))
}

fn join<T>(thread: JoinHandle<T>) -> T {
    thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}
