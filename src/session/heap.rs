//! The threads that track the heap: one for the process of the run, and one for each child that is
//! followed. None starts after the run's end.

use super::observation::Event;
use crate::Result;
use crate::heap::{self, HeapReport, Hooks};
use crate::module::Catalog;
use crate::target::Process;
use log::{debug, trace};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::Sender;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

/// Each takes 13 MiB that it shares with us, and two of our threads.
const MAX_CHILDREN: usize = 64;
/// A child is left alone for so long. Most that exit or call `exec` have done so by then.
const LEAST_AGE: Duration = Duration::from_millis(200);

/// What every tracker of a run has in common.
#[derive(Clone)]
pub struct Setup {
    pub options: heap::Options,
    pub catalog: Arc<Catalog>,
    pub start: Instant,
    pub events: Sender<Vec<Event>>,
}

#[derive(Default)]
pub struct HeapTracking {
    /// It is there from a start until a stop.
    setup: Option<Setup>,
    /// The trackers that have not been seen to end.
    trackers: Vec<Tracker>,
    /// The children that are followed, tracked or not.
    children: Vec<Arc<Process>>,
    /// No tracker may start any more, since nothing would wait for it to take its hooks out.
    is_run_over: bool,
}

impl HeapTracking {
    pub fn follows_heap(&self) -> bool {
        self.is_under_way() && self.setup.as_ref().is_none_or(|it| it.options.heap)
    }

    fn is_under_way(&self) -> bool {
        self.trackers.iter().any(|it| !it.thread.is_finished())
    }

    /// Starts on a process and its children, unless tracking is under way. `hooks` may be in place.
    pub fn start(
        &mut self,
        process: &Arc<Process>,
        hooks: Option<Hooks>,
        setup: Setup,
    ) -> Result<()> {
        if self.is_run_over || self.is_under_way() {
            return Ok(());
        }

        let tracker = Tracker::start(process, Origin::Root(hooks.map(Box::new)), setup.clone())?;
        self.trackers = vec![tracker];
        self.setup = Some(setup);
        for child in self.children.clone() {
            self.track_child(&child);
        }
        Ok(())
    }

    pub fn add_child(&mut self, child: &Arc<Process>) {
        self.children.push(Arc::clone(child));
        self.track_child(child);
    }

    pub fn forget_child(&mut self, pid: crate::sys::Tid) {
        self.children.retain(|child| child.pid() != pid);
    }

    fn track_child(&mut self, child: &Arc<Process>) {
        let Some(setup) = self.setup.as_ref().filter(|_| !self.is_run_over) else {
            return;
        };

        self.trackers.retain(|it| !it.thread.is_finished());
        let started = match self.trackers.len() {
            ..=MAX_CHILDREN => {
                Tracker::start(child, Origin::Child, setup.clone()).map_err(|it| it.to_string())
            }
            _ => Err(format!("the limit is {MAX_CHILDREN} at a time")),
        };
        match started {
            Ok(tracker) => self.trackers.push(tracker),
            Err(why) => {
                let note = format!("the heaps of some children are not tracked: {why}");
                send(&setup.events, vec![Event::Note(note)]);
            }
        }
    }

    /// Asks the trackers to end.
    pub fn stop(&mut self) {
        self.setup = None;
        for tracker in &self.trackers {
            tracker.should_stop.store(true, Ordering::SeqCst);
        }
    }

    /// Marks the run as over, and gives up the trackers, which have been asked to end.
    pub fn close(&mut self) -> Vec<Tracker> {
        self.is_run_over = true;
        self.stop();
        std::mem::take(&mut self.trackers)
    }
}

enum Origin {
    /// The process of the run, with its hooks if they are in place already.
    Root(Option<Box<Hooks>>),
    Child,
}

/// A thread that sends the reports on one process's heap to the recorder.
pub struct Tracker {
    should_stop: Arc<AtomicBool>,
    thread: JoinHandle<()>,
}

impl Tracker {
    /// The hooks are installed on the new thread, since that may have to wait for a harmless moment.
    fn start(process: &Arc<Process>, origin: Origin, setup: Setup) -> Result<Tracker> {
        let should_stop = Arc::new(AtomicBool::new(false));
        let (process, stop_flag) = (Arc::clone(process), Arc::clone(&should_stop));
        let thread = crate::spawn("heap", move || track(&process, origin, &setup, &stop_flag))?;
        Ok(Tracker {
            should_stop,
            thread,
        })
    }

    /// Returns once the hooks are out of the target.
    pub fn finish(self) {
        crate::join(self.thread);
    }
}

fn track(process: &Arc<Process>, origin: Origin, setup: &Setup, should_stop: &AtomicBool) {
    let report = |reports: Vec<HeapReport>| {
        let batch = reports.into_iter().map(|it| Event::Heap(process.pid(), it));
        send(&setup.events, batch.collect());
    };
    let install = || Hooks::install(process, &setup.catalog, setup.options);

    let is_child = matches!(origin, Origin::Child);
    let hooks = match origin {
        Origin::Root(hooks) => hooks.map_or_else(install, |hooks| Ok(*hooks)),
        Origin::Child => {
            std::thread::sleep(LEAST_AGE.saturating_sub(process.age().unwrap_or_default()));
            if should_stop.load(Ordering::SeqCst) {
                return;
            }
            install()
        }
    };
    match hooks {
        Ok(hooks) => heap::track(hooks, is_child, setup.start, should_stop, report),
        Err(error) if is_child && !process.find_live_thread() => debug!("{error}"),
        Err(error) => report(vec![HeapReport::Note(error.to_string())]),
    }
}

fn send(events: &Sender<Vec<Event>>, batch: Vec<Event>) {
    if events.send(batch).is_err() {
        trace!("reports of the heap are dropped, since the recorder has ended");
    }
}
