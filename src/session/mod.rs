//! A live run: the clock that drives captures into a profile.
//!
//! The ticker looks at the target and does nothing else. It runs on a tracer thread, which the
//! sampler thread starts and watches. The recorder thread turns the ticker's observations into
//! names, measured time and records, and gives those to the sinks. More threads report to the
//! recorder: one reads counters, and others track the heap and run probes if that is asked for.

mod early_feed;
mod events;
mod heap;
pub mod machine;
mod observation;
mod recorder;
mod sink;
mod stacks;
mod task_groups;
mod tasks;
mod ticker;

pub use early_feed::EarlyFeed;
pub use events::SampledEvents;
pub use sink::{Destination, Sink};

use crate::capture::{self, SourcePlan};
use crate::counters;
use crate::heap::Hooks;
use crate::model::Nanos;
use crate::model::record::{Record, Run};
use crate::module::Catalog;
use crate::profile::{Metrics, Profile};
use crate::recording::Writer;
use crate::sys::Tid;
use crate::target::Process;
use crate::trace::{Arming, Probes, Reports, Request};
use crate::{Error, Result, join, spawn};
use heap::HeapTracking;
use log::debug;
use observation::Event;
use recorder::Recorder;
use sink::{Flush, Sinks};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, mpsc};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

/// The ticker puts its ticks off while this many stack frames wait for the recorder to name them.
const MAX_BACKLOG: usize = 2_000_000;
/// How often we check whether the ticker has let go of the target for a pause.
const RELEASE_POLL_INTERVAL: Duration = Duration::from_millis(1);

/// What a run is to sample, and with which means.
#[derive(Clone)]
pub struct Options {
    pub start: Start,
    pub rate_hz: f64,
    pub duration: Option<Duration>,
    /// The descendants of the process are followed too.
    pub children: bool,
    /// Those that an earlier run has followed, until the ticker takes them. Some may have lost their
    /// parents since.
    pub known_children: Arc<Mutex<Vec<Process>>>,
    /// We started the process: its threads have no past, and its end is the end of the run.
    pub is_ours: bool,
    pub capture: capture::Settings,
    pub plan: SourcePlan,
    pub early_feed: EarlyFeed,
    pub sampled: SampledEvents,
    /// How many descriptors the counters and events may use, and how many the feed of samples may.
    pub event_files: usize,
    pub feed_files: usize,
    /// There are descriptors for tracepoints, which show crashes, wakers and who opens descriptors.
    pub may_use_tracepoints: bool,
    /// Each process that is followed takes a descriptor too.
    pub max_processes: usize,
}

impl Options {
    /// Whether the run has the metric `wake-blame`.
    pub fn learns_wakers(&self) -> bool {
        self.may_use_tracepoints && crate::sys::tracefs::has_our_ids()
    }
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

/// The owner words of contended locks, or the locks themselves if they have none, which the ticker reads. Each is a pid and an address.
type WatchList = Vec<(Tid, u64)>;

/// What the threads of a session tell each other, apart from events.
#[derive(Default)]
struct Shared {
    should_end: AtomicBool,
    should_pause: AtomicBool,
    /// The ticker may have threads of the target seized.
    is_tracing: AtomicBool,
    has_target_exited: AtomicBool,
    /// How many frames wait to be named.
    backlog: AtomicUsize,
    heap: Mutex<HeapTracking>,
    /// `None` once the run is over.
    probes: Mutex<Option<Probes>>,
    /// A new list from the recorder, until the ticker takes it.
    to_watch: Mutex<Option<WatchList>>,
    /// The recorder asks for the stacks that open descriptors, until the ticker takes the request.
    wants_openings: AtomicBool,
    /// The recorder needs the registers and bytes of all samples, since threads spin for locks.
    wants_snapshots: AtomicBool,
}

/// A run that is under way on threads of its own.
pub struct Session {
    pub profile: Arc<Mutex<Profile>>,
    pub process: Arc<Process>,
    pub catalog: Arc<Catalog>,
    shared: Arc<Shared>,
    events: mpsc::Sender<Vec<Event>>,
    start: Instant,
    sampler: JoinHandle<Result<()>>,
    recorder: JoinHandle<Finished>,
}

/// What a run leaves behind, apart from its profile.
#[derive(Default)]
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
        destination: Destination,
        hooks: Option<Hooks>,
        (probes, probe_reports): (Probes, mpsc::Receiver<Reports>),
    ) -> Result<Session> {
        let profile = Arc::new(Mutex::new(profile));
        let is_endless = destination.is_endless();
        let mut opening = opening_records(&process, &options);
        let metrics = metrics_of(&opening);
        let mut sinks = Sinks::new(destination, &profile);
        sinks.begin(options.start.at);
        sinks.deliver(&mut opening, Flush::Now);

        let shared = Arc::new(Shared {
            probes: Mutex::new(Some(probes)),
            ..Shared::default()
        });
        let (events, arriving) = mpsc::channel();
        let recorder_setup = recorder::Setup {
            task_hints: start_task_lister(&catalog, events.clone())?,
            root: Arc::clone(&process),
            catalog: Arc::clone(&catalog),
            start: options.start.at,
            sampled: options.sampled.clone(),
            event_metrics: metrics.events().collect(),
            wake_blame: metrics.wake_blame(),
            is_endless,
            probe_reports,
            follows_children: options.children,
            is_heap_from_start: options.is_ours && hooks.is_some(),
        };
        let recorder = start_recorder(recorder_setup, arriving, sinks, Arc::clone(&shared))?;
        let (hints, counter) =
            start_counter(&options, &catalog, Arc::clone(&shared), events.clone())?;

        let start = options.start.instant;
        if let Some(hooks) = hooks {
            let setup = heap::Setup {
                options: hooks.options,
                catalog: Arc::clone(&catalog),
                start,
                events: events.clone(),
            };
            crate::lock(&shared.heap).start(&process, Some(hooks), setup)?;
        }

        let ticker_setup = ticker::Setup {
            root: Arc::clone(&process),
            options,
            catalog: Arc::clone(&catalog),
            shared: Arc::clone(&shared),
            events: events.clone(),
            hints,
        };
        let sampler = spawn("sampler", move || sample_to_end(&ticker_setup, counter))?;
        Ok(Session {
            profile,
            process,
            catalog,
            shared,
            events,
            start,
            sampler,
            recorder,
        })
    }

    /// Starts to track the heap, unless that is under way. A refusal becomes a note of the profile.
    pub fn track_heap(&self, options: crate::heap::Options) -> Result<()> {
        let setup = heap::Setup {
            options,
            catalog: Arc::clone(&self.catalog),
            start: self.start,
            events: self.events.clone(),
        };
        crate::lock(&self.shared.heap).start(&self.process, None, setup)
    }

    pub fn stop_tracking_heap(&self) {
        crate::lock(&self.shared.heap).stop();
    }

    pub fn is_tracking_heap(&self) -> bool {
        crate::lock(&self.shared.heap).follows_heap()
    }

    /// Starts to trace a function, unless the one of this whole name is traced: then it ends that.
    pub fn toggle_trace(&self, name: &str, request: Request) -> Result<Option<Arming>> {
        let mut probes = crate::lock(&self.shared.probes);
        let probes = probes
            .as_mut()
            .ok_or_else(|| Error::Other("the run is over".into()))?;
        (!probes.remove_function(name))
            .then(|| probes.add(request))
            .transpose()
    }

    /// Whether sampling has ended by itself.
    pub fn has_ended(&self) -> bool {
        self.sampler.is_finished()
    }

    pub fn has_target_exited(&self) -> bool {
        self.shared.has_target_exited.load(Ordering::SeqCst)
    }

    /// Runs `action` while no thread of the target is seized, as suspending ourselves requires.
    pub fn while_paused(&self, action: impl FnOnce()) {
        self.shared.should_pause.store(true, Ordering::SeqCst);
        while self.shared.is_tracing.load(Ordering::SeqCst) {
            std::thread::sleep(RELEASE_POLL_INTERVAL);
        }
        match &*crate::lock(&self.shared.probes) {
            Some(probes) => probes.while_suspended(action),
            None => action(),
        }
        self.shared.should_pause.store(false, Ordering::SeqCst);
    }

    /// Asks sampling to end. Names are still being looked up until [`Session::is_drained`].
    pub fn detach(&self) {
        self.shared.should_end.store(true, Ordering::SeqCst);
    }

    /// Whether the recorder has given the sinks its last record.
    pub fn is_drained(&self) -> bool {
        self.recorder.is_finished()
    }

    pub fn cancel_downloads(&self) {
        if let Some(debuginfod) = &self.catalog.search.debuginfod {
            debuginfod.cancel();
        }
    }

    /// Ends the run, and waits until all of it has been recorded.
    pub fn finish(self) -> Finished {
        self.detach();
        let sampled = join(self.sampler);
        let mut finished = join(self.recorder);
        finished.error = sampled.err();
        // Each thread has had an arena of its own, in which the exports would not find what it has freed.
        crate::sys::own::return_free_memory();
        finished
    }
}

/// The records that describe a run, and introduce its counters and metrics.
fn opening_records(process: &Process, options: &Options) -> Vec<Record> {
    let run = Run {
        pid: process.pid(),
        command: process.command(),
        command_line: process.command_line(),
        rate_hz: options.rate_hz,
        started_unix_ms: crate::sys::clock::unix_ms_at(options.start.at),
        is_of_many: false,
    };

    let mut records = vec![Record::Run(run), Record::CutCalls(0)];
    options.sampled.introduce(&mut records);
    if options.learns_wakers() {
        records.push(Record::Wakers);
    }
    records
}

fn metrics_of(opening: &[Record]) -> Metrics {
    let mut profile = Profile::default();
    for record in opening {
        let applied = profile.apply(record.clone());
        applied.expect("the opening records refer to nothing");
    }
    profile.metrics
}

fn start_recorder(
    setup: recorder::Setup,
    arriving: mpsc::Receiver<Vec<Event>>,
    sinks: Sinks,
    shared: Arc<Shared>,
) -> Result<JoinHandle<Finished>> {
    let record = move || Recorder::new(setup).run(&arriving, sinks, &shared);
    spawn("recorder", record)
}

/// Starts the thread that lists tasks, and returns the way to it.
fn start_task_lister(
    catalog: &Arc<Catalog>,
    events: mpsc::Sender<Vec<Event>>,
) -> Result<mpsc::Sender<tasks::Hint>> {
    let (hints, arriving) = mpsc::channel();
    let catalog = Arc::clone(catalog);
    spawn("tasks", move || tasks::watch(catalog, &arriving, &events))?;
    Ok(hints)
}

/// Starts the thread that reads counters, and returns the way to it.
fn start_counter(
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
    let send = move |reports| send_counter_reports(reports, &events, &shared);
    let thread = spawn("counter", move || counters::watch(setup, &arriving, send))?;
    Ok((hints, thread))
}

/// Returns whether the recorder has room for more. The counter thread may fill only half of the
/// backlog, so that it does not hold up the ticker.
fn send_counter_reports(
    reports: Vec<counters::CounterReport>,
    events: &mpsc::Sender<Vec<Event>>,
    shared: &Shared,
) -> bool {
    let batch: Vec<Event> = reports.into_iter().map(Event::Counted).collect();
    let frames = batch.iter().map(Event::frames).sum();
    let backlog = shared.backlog.fetch_add(frames, Ordering::Relaxed);

    let is_delivered = batch.is_empty() || events.send(batch).is_ok();
    is_delivered && backlog < MAX_BACKLOG / 2
}

/// Samples until the run is over, and then ends the other threads, the recorder last.
fn sample_to_end(setup: &ticker::Setup, counter: JoinHandle<()>) -> Result<()> {
    let result = ticker::sample(setup);

    if setup.hints.send(counters::Hint::End).is_err() {
        debug!("the counter thread has ended before the run");
    }
    let probes = crate::lock(&setup.shared.probes).take();
    let probes = probes.map(Probes::close).unwrap_or_default();
    let trackers = crate::lock(&setup.shared.heap).close();
    // If the kernel does not answer the tracer, it may not answer these threads either.
    if result.is_ok() {
        trackers.into_iter().for_each(heap::Tracker::finish);
        probes.into_iter().for_each(join);
        join(counter);
    }

    // Taking the heap's hooks out makes stops too, which may have cut calls short.
    let cuts = crate::stop::cuts::take_new().into_iter().map(Event::Cut);
    for batch in [cuts.collect(), vec![Event::End]] {
        if setup.events.send(batch).is_err() {
            debug!("the recorder has ended before the run");
        }
    }
    result
}
