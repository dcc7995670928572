//! The sampling loop. It runs from attaching until a pause, and leaves nothing seized and no event
//! open when it ends.
//!
//! The [`Ticker`] wakes `--rate` times a second, finds out what the target's threads have done, and
//! sends that to the recorder. A *look* at a thread reads its files in `/proc`, and its stack if it
//! is blocked. The stacks of running threads come from a *feed* of perf records, which also tells
//! of context switches, births and exits. Where perf events are not allowed there is no feed, and
//! a look stops a running thread instead.
//!
//! One tick, which is [`Ticker::tick`], goes like this:
//!
//! 1. It reads the owner words of contended locks and, now and then, the CPU clocks of the
//!    processes ([`cpu_clocks`]). These come first, so that the steps below cover all that they
//!    show.
//! 2. It reads the feed ([`feed_reader`]). A thread that has switched is marked as *due* in the
//!    [`roster`], which is the list of all that we follow.
//! 3. It starts to follow new children ([`intake`]). Only then does it unwind the feed's samples
//!    ([`samples`]), since those may be of the children's code.
//! 4. It lists new threads that no record has told of, and attaches threads to the feed where that
//!    takes events for each.
//! 5. It looks at each thread that is due ([`looks`]). A thread that has slept for a while stops
//!    being due, and costs nothing from then on. Where no record would tell of its waking, a
//!    *sweep* finds that out ([`dormant`]).
//! 6. It asks for single samples, or *probes*, that a clock cannot give: of threads that may hold a
//!    contended lock ([`holder_probes`]), and of one that waits for a CPU ([`queue_probes`]).
//!    It also takes the stacks of crashes and of new descriptors from [`tracepoints`].
//! 7. It queues all that it has observed for the recorder, plans the next tick ([`pace`]), and
//!    drops the processes that have exited ([`wrap_up`]).
//!
//! Between ticks the ticker sleeps, reads and unwinds the feed's samples, and *serves* the stops
//! that arrive late: it copies the stopped thread's stack and lets the thread go.
//!
//! A *pause* ends one ticker, and a new one goes on with the run. There is a pause when rtop is
//! suspended, and when the feed has to be reopened because the target has changed its cgroup.

mod cpu_clocks;
mod displaced;
mod dormant;
mod feed_reader;
mod holder_probes;
mod intake;
mod looks;
mod pace;
mod preemptions;
mod queue_probes;
mod readings;
mod remappings;
mod roster;
mod samples;
mod switches;
mod thread;
mod tick;
mod tracepoints;
mod wrap_up;

use super::observation::{Event, Origin};
use super::{MAX_BACKLOG, Options, Shared};
use crate::Result;
use crate::capture::{Capturer, HolderProbes};
use crate::counters::Hint;
use crate::model::{Nanos, record};
use crate::module::Catalog;
use crate::perf::{self, Access, Feed, FeedOptions};
use crate::sys::own::OwnCpus;
use crate::target::LoadFile;
use crate::target::thread::Schedule;
use crate::target::{ChildFinder, Process};
use crate::{stop, sys};
use cpu_clocks::CpuClocks;
use feed_reader::FeedReader;
use log::{debug, trace};
use pace::Pace;
use queue_probes::QueueProbes;
use roster::Roster;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::sync::mpsc::Sender;
use std::time::{Duration, Instant};
use tracepoints::Tracepoints;

/// Events are passed on this often, so that the recorder wakes seldom.
const SEND_INTERVAL: Duration = Duration::from_millis(100);
/// The rings of a feed are emptied at least this often, whatever the rate.
const FEED_INTERVAL: Duration = Duration::from_millis(20);
/// How often we check whether a recorder that is behind has caught up.
const BACKLOG_POLL_INTERVAL: Duration = Duration::from_millis(2);
/// How often we check whether a pause is over.
const PAUSE_POLL_INTERVAL: Duration = Duration::from_millis(5);

const WITHOUT_KERNEL: &str = "time in the kernel has no stack, and time waiting for a CPU is shown \
                              where the thread ran; to tell more takes root or CAP_PERFMON";

/// What stays the same through a whole run.
#[derive(Clone)]
pub struct Setup {
    /// The process that the user named or had us start.
    pub root: Arc<Process>,
    pub options: Options,
    pub catalog: Arc<Catalog>,
    pub shared: Arc<Shared>,
    /// The way to the recorder.
    pub events: Sender<Vec<Event>>,
    /// The way to the thread that reads counters.
    pub hints: Sender<Hint>,
}

/// Why a ticker has ended.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Ending {
    RunIsOver,
    /// A new ticker goes on with the run, as soon as no pause is asked for.
    Paused,
}

/// Samples until the run is over. Each stretch between pauses has a ticker and a tracer thread of
/// its own, because only the end of that thread is sure to release the target's threads.
pub fn sample(setup: &Setup) -> Result<()> {
    let shared = &setup.shared;
    let mut is_first = true;
    loop {
        // Even the shortest run gets one tick.
        if shared.should_end.load(Ordering::SeqCst) && !is_first {
            return Ok(());
        }

        // `Session::while_paused` sets its flag and then reads ours, and we do the reverse. So at
        // least one of us sees the other's.
        shared.is_tracing.store(true, Ordering::SeqCst);
        let mut ending = Ok(Ending::Paused);
        if !shared.should_pause.load(Ordering::SeqCst) {
            ending = run_ticker(setup.clone(), is_first);
            is_first = false;
        }
        shared.is_tracing.store(false, Ordering::SeqCst);

        if ending? == Ending::RunIsOver {
            return Ok(());
        }
        std::thread::sleep(PAUSE_POLL_INTERVAL);
    }
}

fn run_ticker(setup: Setup, is_first: bool) -> Result<Ending> {
    let pid = setup.root.pid();
    stop::trace(pid, move |watchdog| {
        Ticker::new(setup, watchdog, is_first)?.run()
    })?
}

/// The state of the sampling loop, from attaching until a pause or the end of the run.
struct Ticker {
    setup: Setup,
    capturer: Capturer,
    roster: Roster,
    /// `None` if perf events are not allowed or not wanted.
    perf: Option<Perf>,
    tracepoints: Tracepoints,
    cpu_clocks: CpuClocks,
    pace: Pace,
    own_cpus: OwnCpus,
    load: LoadFile,
    child_finder: ChildFinder,
    /// The events that have not been sent to the recorder yet.
    events: Vec<Event>,
    /// The kernel keeps each thread's `schedstat`.
    has_schedules: bool,
    /// When the last tick began. `None` before the first.
    last_tick: Option<Nanos>,
    /// The origin of the children that are there at the first tick.
    origin_of_first_children: Origin,
    /// The CPU time that unwinding has taken since the last tick. It has a budget of its own.
    unwinding_time: Nanos,
    /// How many ticks in a row have run out of descriptors.
    ticks_short_of_files: u32,
    /// The recorder has been told that running threads are stopped.
    has_reported_stops: bool,
}

/// The sources of samples that perf events give.
struct Perf {
    reader: FeedReader,
    queue_probes: QueueProbes,
    holder_probes: HolderProbes,
}

impl Ticker {
    /// `is_first` says that no other ticker of this run has come before.
    fn new(setup: Setup, watchdog: Arc<stop::Watchdog>, is_first: bool) -> Result<Ticker> {
        let options = &setup.options;
        let has_schedules = kernel_keeps_schedules();

        // Only a command that we have just started has no past.
        let mut origin_of_root = Origin::Old;
        if is_first && options.is_ours {
            origin_of_root = Origin::Born(options.start.at);
        }

        let mut ticker = Ticker {
            capturer: Capturer::new(options.capture, Arc::clone(&setup.catalog), watchdog),
            roster: Roster::default(),
            perf: None,
            tracepoints: Tracepoints::default(),
            cpu_clocks: CpuClocks::new(options.children),
            pace: Pace::new(options.rate_hz),
            own_cpus: OwnCpus::read(),
            load: LoadFile::open(),
            child_finder: ChildFinder::default(),
            events: Vec::new(),
            has_schedules,
            last_tick: None,
            origin_of_first_children: origin_of_root.of_offspring(),
            unwinding_time: 0,
            ticks_short_of_files: 0,
            has_reported_stops: false,
            setup,
        };
        ticker.start_perf()?;

        if !is_first {
            debug!("sampling goes on after a gap");
            let until = sys::clock::now();
            ticker.events.push(Event::Gap { until });
        }
        ticker.follow_process(Arc::clone(&ticker.setup.root), origin_of_root);
        Ok(ticker)
    }

    /// Opens the feed if the plan has one. Its failure is an error only under `--capture perf`.
    fn start_perf(&mut self) -> Result<()> {
        let plan = &self.setup.options.plan;
        let why_no_perf = match plan.perf.map(|access| self.open_feed(access)) {
            Some(Ok(feed)) => {
                self.use_feed(feed);
                return Ok(());
            }
            Some(Err(error)) => {
                debug!("cannot open the feed: {error}");
                Some(perf::why_refused(&error, false))
            }
            None => plan.why_no_perf.clone(),
        };

        debug!("sampling without a feed");
        if plan.may_stop {
            self.events.push(Event::Capture(record::Capture::Ptrace));
        }
        if let Some(why) = why_no_perf {
            self.events.push(Event::Note(plan.without_perf(&why)?));
        }
        Ok(())
    }

    fn open_feed(&self, access: Access) -> std::io::Result<Feed> {
        let options = &self.setup.options;
        let pid = self.setup.root.pid();
        if let Some(feed) = options.early_feed.take(pid) {
            return Ok(feed);
        }

        Feed::open(FeedOptions {
            access,
            rate_hz: options.rate_hz,
            pid,
            children: options.children,
            files: options.feed_files,
        })
    }

    fn use_feed(&mut self, feed: Feed) {
        let access = feed.access();
        debug!("sampling with a feed: {access:?}");
        self.perf = Some(Perf {
            reader: FeedReader::new(feed, self.setup.options.children),
            queue_probes: QueueProbes::new(access),
            holder_probes: HolderProbes::default(),
        });

        self.events.push(Event::Capture(record::Capture::Perf));
        if !access.with_kernel {
            self.events.push(Event::Note(WITHOUT_KERNEL.into()));
        }
    }

    /// Ticks until a pause or the end of the run. Either gets a last tick, which accounts for all
    /// the time up to it.
    fn run(mut self) -> Result<Ending> {
        let options = &self.setup.options;
        let deadline = options
            .duration
            .map(|length| options.start.instant + length);
        let mut last_sent: Option<Instant> = None;

        let ending = loop {
            let now = Instant::now();
            let requested = self.requested_ending(now, deadline);
            let is_due = now >= self.pace.next_tick && self.recorder_keeps_up();

            if is_due || requested.is_some() {
                let ticked = self.tick(now, requested.is_some());
                match ticked.map(|forced| forced.or(requested)) {
                    Ok(None) => {}
                    Ok(Some(ending)) => break Ok(ending),
                    Err(error) => break Err(error),
                }
            } else {
                self.read_feed_between_ticks();
            }

            if last_sent.is_none_or(|sent| now - sent >= SEND_INTERVAL) {
                self.send_events();
                last_sent = Some(now);
            }

            let is_held_up = !is_due && self.pace.next_tick <= now;
            let next_try = if is_held_up {
                trace!("a tick is put off, because the recorder is behind");
                now + BACKLOG_POLL_INTERVAL
            } else {
                self.pace.next_tick
            };
            self.sleep_until(deadline.map_or(next_try, |deadline| deadline.min(next_try)));
        };

        self.send_events();
        ending
    }

    fn requested_ending(&self, now: Instant, deadline: Option<Instant>) -> Option<Ending> {
        let shared = &self.setup.shared;
        let is_time_up = deadline.is_some_and(|deadline| now >= deadline);
        if shared.should_end.load(Ordering::SeqCst) || is_time_up {
            Some(Ending::RunIsOver)
        } else if shared.should_pause.load(Ordering::SeqCst) {
            Some(Ending::Paused)
        } else {
            None
        }
    }

    /// Sleeps, and serves the stops that arrive meanwhile. The sleep ends early after a stop, and
    /// after [`FEED_INTERVAL`] at the latest, so that the caller can empty the feed's rings.
    fn sleep_until(&mut self, until: Instant) {
        let left = until.saturating_duration_since(Instant::now());
        self.capturer.wait(left.min(FEED_INTERVAL));
    }

    /// While the recorder is behind, the rings are left to fill, and the kernel counts what it
    /// drops.
    fn read_feed_between_ticks(&mut self) {
        if self.recorder_keeps_up()
            && let Some(perf) = &mut self.perf
        {
            perf.reader.read(&mut self.roster);
            self.follow_newborn();
            self.unwind_samples();
        }
    }

    /// Unwinds the samples that wait for it, and then ends the threads whose exits have been read.
    fn unwind_samples(&mut self) {
        if let Some(perf) = &mut self.perf {
            self.unwinding_time += perf.reader.flush(&mut self.roster, &mut self.capturer);
        }
    }

    fn feed(&self) -> Option<&Feed> {
        self.perf.as_ref().map(|perf| &perf.reader.feed)
    }

    fn recorder_keeps_up(&self) -> bool {
        self.setup.shared.backlog.load(Ordering::Relaxed) < MAX_BACKLOG
    }

    fn send_events(&mut self) {
        if self.events.is_empty() {
            return;
        }

        let frames = self.events.iter().map(Event::frames).sum();
        self.setup
            .shared
            .backlog
            .fetch_add(frames, Ordering::Relaxed);
        if self
            .setup
            .events
            .send(std::mem::take(&mut self.events))
            .is_err()
        {
            trace!("events are dropped, because the recorder has ended");
        }
    }

    fn send_hint(&self, hint: Hint) {
        if self.setup.hints.send(hint).is_err() {
            trace!("a hint is dropped, because the thread that reads counters has ended");
        }
    }
}

/// Our own thread has run, so its `schedstat` is all zeros only if the kernel keeps none.
fn kernel_keeps_schedules() -> bool {
    let text = std::fs::read("/proc/thread-self/schedstat").unwrap_or_else(|error| {
        debug!("cannot read our own schedstat: {error}");
        Vec::new()
    });

    let is_kept = Schedule::parse(&text).is_some();
    if !is_kept {
        debug!("the kernel keeps no totals of running and queueing for threads");
    }
    is_kept
}
