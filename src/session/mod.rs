//! A live run: the clock that drives captures into a profile.
//!
//! One thread, the ticker, looks at the target and does nothing else. Another, the recorder, turns
//! its observations into names, measured time and records.

mod early_feed;
mod events;
mod heap;
mod observation;
mod recorder;
mod ticker;

pub use early_feed::EarlyFeed;
pub use events::Sampled;

use crate::capture::{self, SourcePlan};
use crate::counters;
use crate::heap::Hooks;
use crate::model::Nanos;
use crate::model::record::Record;
use crate::module::Catalog;
use crate::profile::Profile;
use crate::recording::Writer;
use crate::sys::Tid;
use crate::target::Process;
use crate::{Error, Result};
use observation::Event;
use recorder::Recorder;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, mpsc};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

#[derive(Clone)]
pub struct Options {
    pub start: Start,
    pub rate_hz: f64,
    pub duration: Option<Duration>,
    pub children: bool,
    /// We started the process: its threads have no past, and its end is the end of the run.
    pub is_ours: bool,
    pub capture: capture::Settings,
    pub plan: SourcePlan,
    pub early_feed: EarlyFeed,
    pub sampled: Sampled,
    /// How many descriptors the counters and events may use, and how many the feed of samples may.
    pub event_files: usize,
    pub feed_files: usize,
    /// Each process that is followed takes a descriptor too.
    pub max_processes: usize,
}

/// When a run began, on both of the clocks that it uses.
#[derive(Clone, Copy)]
pub struct Start {
    instant: Instant,
    at: Nanos,
}

impl Start {
    pub fn now() -> Start {
        Start {
            instant: Instant::now(),
            at: crate::sys::clock::now(),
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
    /// `None` once the run is over, and else the latest tracking of the heap, if there has been
    /// any.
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
        let mut destination = recorder::Destination {
            profile: Arc::clone(&profile),
            file: recording,
        };
        let run = Record::Run(recorder::describe_run(&process, options.rate_hz));
        destination.take(
            &mut [run, Record::CutCalls(0)]
                .into_iter()
                .chain(options.sampled.introduce())
                .collect(),
            true,
        );

        let event_metrics = crate::lock(&profile).metrics.events().collect();
        let recorder_parts = (
            Arc::clone(&process),
            Arc::clone(&catalog),
            options.clone(),
            Arc::clone(&shared),
        );
        let is_heap_from_start = options.is_ours && hooks.is_some();
        let recording = spawn("recorder", move || {
            let (root, catalog, options, shared) = recorder_parts;
            Recorder::new(root, catalog, &options, event_metrics, is_heap_from_start).run(
                &arriving,
                destination,
                &shared,
            )
        })?;

        let (hints, counting) =
            start_counting(&options, &catalog, Arc::clone(&shared), events.clone())?;
        let start = options.start.instant;
        let tracking = hooks
            .map(|hooks| heap::Tracking::start(|| Ok(hooks), start, events.clone()))
            .transpose()?;
        *crate::lock(&shared.heap) = Some(tracking);
        let setup = ticker::Setup {
            root: Arc::clone(&process),
            options,
            catalog: Arc::clone(&catalog),
            shared: Arc::clone(&shared),
            events: events.clone(),
            hints,
        };
        let sampling = spawn("sampler", move || {
            let result = ticker::sample(&setup);
            let _ = setup.hints.send(counters::Hint::End);
            // If the kernel does not answer the tracer, it may not answer this thread either.
            let tracking = crate::lock(&setup.shared.heap).take().flatten();
            if result.is_ok() {
                tracking.into_iter().for_each(heap::Tracking::finish);
                join(counting);
            }
            // Taking the heap's hooks out makes stops too.
            let _ = setup.events.send(
                crate::stop::cuts::take_new()
                    .into_iter()
                    .map(Event::Cut)
                    .collect(),
            );
            let _ = setup.events.send(vec![Event::End]);
            result
        })?;
        Ok(Session {
            profile,
            shared,
            process,
            catalog,
            events,
            start,
            sampling,
            recording,
        })
    }

    /// Starts to track the heap, unless that is under way. A refusal becomes a note of the profile.
    pub fn track_heap(&self, options: crate::heap::Options) -> Result<()> {
        if let Some(slot) = crate::lock(&self.shared.heap)
            .as_mut()
            .filter(|slot| slot.as_ref().is_none_or(heap::Tracking::is_over))
        {
            let (process, catalog) = (Arc::clone(&self.process), Arc::clone(&self.catalog));
            let install = move || Hooks::install(&process, &catalog, options);
            *slot = Some(heap::Tracking::start(
                install,
                self.start,
                self.events.clone(),
            )?);
        }
        Ok(())
    }

    pub fn stop_tracking_heap(&self) {
        crate::lock(&self.shared.heap)
            .iter()
            .flatten()
            .for_each(heap::Tracking::stop);
    }

    pub fn is_tracking_heap(&self) -> bool {
        crate::lock(&self.shared.heap)
            .iter()
            .flatten()
            .any(|tracking| !tracking.is_over())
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
        Finished {
            recording: join(self.recording),
            error,
        }
    }
}

fn start_counting(
    options: &Options,
    catalog: &Arc<Catalog>,
    shared: Arc<Shared>,
    events: mpsc::Sender<Vec<Event>>,
) -> Result<(mpsc::Sender<counters::Hint>, JoinHandle<()>)> {
    let (hints, arriving) = mpsc::channel();
    let setup = counters::Setup {
        sampled: options.sampled.events.clone(),
        files: options.event_files,
        catalog: Arc::clone(catalog),
    };
    let send = move |reports: Vec<counters::CounterReport>| {
        let reports: Vec<Event> = reports.into_iter().map(Event::Counted).collect();
        let backlog = shared
            .backlog
            .fetch_add(reports.iter().map(Event::frames).sum(), Ordering::Relaxed);
        (reports.is_empty() || events.send(reports).is_ok()) && backlog < MAX_BACKLOG / 2
    };
    Ok((
        hints,
        spawn("counter", move || counters::watch(setup, &arriving, send))?,
    ))
}

fn spawn<T: Send + 'static>(
    name: &str,
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<JoinHandle<T>> {
    std::thread::Builder::new()
        .name(name.into())
        .spawn(work)
        .map_err(Error::io("cannot start a thread"))
}

fn join<T>(thread: JoinHandle<T>) -> T {
    thread
        .join()
        .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}
