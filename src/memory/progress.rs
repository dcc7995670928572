//! Telling how far a long job has come.

use std::sync::Mutex;
use std::time::{Duration, Instant};

/// A job that ends sooner than this says nothing.
const INTERVAL: Duration = Duration::from_secs(2);

#[derive(Clone, Copy)]
pub enum Stage {
    Reading,
    Tracing,
}

pub struct Progress {
    /// It must not block, since the target may be paused.
    tell: Box<dyn Fn(String) + Send + Sync>,
    last: Mutex<Instant>,
}

impl Progress {
    pub fn new(tell: impl Fn(String) + Send + Sync + 'static) -> Progress {
        Progress {
            tell: Box::new(tell),
            last: Mutex::new(Instant::now()),
        }
    }

    pub(super) fn begin(&self) {
        *crate::lock(&self.last) = Instant::now();
    }

    pub(super) fn report(&self, stage: Stage, done: u64, all: u64) {
        let mut last = crate::lock(&self.last);
        if last.elapsed() < INTERVAL {
            return;
        }
        *last = Instant::now();

        let work = match stage {
            Stage::Reading => "reading the memory",
            Stage::Tracing => "finding who holds the blocks",
        };
        let percent = crate::text::percent(done, all).min(99.0);
        (self.tell)(format!("{work}: {percent:.0}%"));
    }
}
