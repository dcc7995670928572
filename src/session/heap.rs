//! The thread that tracks the heap. A run has at most one at a time, and none after its end.

use super::observation::Event;
use crate::Result;
use crate::heap::{self, HeapReport, Hooks};
use log::trace;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::Sender;
use std::thread::JoinHandle;
use std::time::Instant;

/// How far a run has got with tracking the heap.
#[derive(Default)]
pub enum HeapTracking {
    #[default]
    NotStarted,
    /// The latest tracker, which may have ended since.
    Started(Tracker),
    /// No tracker may start any more, since nothing would wait for it to take its hooks out.
    RunIsOver,
}

impl HeapTracking {
    pub fn is_under_way(&self) -> bool {
        matches!(self, HeapTracking::Started(tracker) if !tracker.has_ended())
    }

    pub fn can_start(&self) -> bool {
        match self {
            HeapTracking::NotStarted => true,
            HeapTracking::Started(tracker) => tracker.has_ended(),
            HeapTracking::RunIsOver => false,
        }
    }

    /// Asks the tracker to end, if there is one.
    pub fn stop(&self) {
        if let HeapTracking::Started(tracker) = self {
            tracker.stop();
        }
    }

    /// Marks the run as over, and gives up the latest tracker.
    pub fn close(&mut self) -> Option<Tracker> {
        match std::mem::replace(self, HeapTracking::RunIsOver) {
            HeapTracking::Started(tracker) => Some(tracker),
            HeapTracking::NotStarted | HeapTracking::RunIsOver => None,
        }
    }
}

/// A thread that sends the heap's reports to the recorder.
pub struct Tracker {
    should_stop: Arc<AtomicBool>,
    thread: JoinHandle<()>,
}

impl Tracker {
    /// `install` runs on the new thread, since it may have to wait for a harmless moment.
    pub fn start(
        install: impl FnOnce() -> Result<Hooks> + Send + 'static,
        start: Instant,
        events: Sender<Vec<Event>>,
    ) -> Result<Tracker> {
        let send = move |reports: Vec<HeapReport>| {
            let batch = reports.into_iter().map(Event::Heap).collect();
            if events.send(batch).is_err() {
                trace!("reports of the heap are dropped, since the recorder has ended");
            }
        };

        let should_stop = Arc::new(AtomicBool::new(false));
        let stop_flag = Arc::clone(&should_stop);
        let thread = super::spawn("heap", move || match install() {
            Ok(hooks) => heap::track(hooks, start, &stop_flag, send),
            Err(error) => send(vec![HeapReport::Note(error.to_string())]),
        })?;
        Ok(Tracker {
            should_stop,
            thread,
        })
    }

    fn has_ended(&self) -> bool {
        self.thread.is_finished()
    }

    fn stop(&self) {
        self.should_stop.store(true, Ordering::SeqCst);
    }

    /// Stops tracking, and returns once the hooks are out of the target.
    pub fn finish(self) {
        self.stop();
        super::join(self.thread);
    }
}
