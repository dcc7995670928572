//! The thread that makes our ptrace requests, and the watch that is kept on it.
//!
//! A seized thread can be let go only while it is stopped, or by the end of its tracer. So the
//! tracer is a thread of its own: when it ends, the kernel releases every thread whose stop is
//! still on its way.

use crate::sys::{self, Tid};
use crate::{Error, Result};
use rustc_hash::FxHashSet;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex};
use std::time::Duration;

pub(super) const CHECK_INTERVAL: Duration = Duration::from_millis(50);
/// After this long in one system call, the tracer is given up.
const PATIENCE: Duration = Duration::from_secs(10);

/// What the tracer and its watch share.
#[derive(Default)]
pub struct Watchdog {
    moved: AtomicBool,
    pub(super) to_reap: Mutex<FxHashSet<Tid>>,
}

impl Watchdog {
    /// Tells the watch that the tracer is not stuck in a system call.
    pub fn beat(&self) {
        self.moved.store(true, Ordering::Relaxed);
    }
}

/// Runs `work` on a new tracer thread. When this returns `Ok`, no thread of any target is seized.
pub fn trace<T: Send + 'static>(
    pid: Tid,
    work: impl FnOnce(Arc<Watchdog>) -> T + Send + 'static,
) -> Result<T> {
    let watchdog = Arc::new(Watchdog::default());
    let (sender, result) = mpsc::channel();
    let theirs = Arc::clone(&watchdog);
    let tracer = std::thread::Builder::new()
        .name("tracer".into())
        .spawn(move || {
            sys::own::prefer_low_latency();
            let _ = sender.send((work(theirs), std::fs::read_link("/proc/thread-self")));
        });
    let tracer = tracer.map_err(Error::io("cannot start a thread"))?;
    // Time is counted in checks, so that time for which we were suspended does not count.
    let mut stalled = Duration::ZERO;
    while stalled < PATIENCE {
        match result.recv_timeout(CHECK_INTERVAL) {
            Ok((value, entry)) => {
                let _ = tracer.join();
                // A join returns a moment before the kernel lets the thread's tracees go.
                let entry = entry
                    .ok()
                    .filter(|_| !crate::lock(&watchdog.to_reap).is_empty());
                while entry
                    .as_ref()
                    .is_some_and(|entry| std::path::Path::new("/proc").join(entry).exists())
                {
                    std::thread::yield_now();
                }
                return Ok(value);
            }
            Err(RecvTimeoutError::Disconnected) => {
                std::panic::resume_unwind(tracer.join().expect_err("it sent nothing"))
            }
            Err(RecvTimeoutError::Timeout) => stalled += CHECK_INTERVAL,
        }
        if watchdog.moved.swap(false, Ordering::Relaxed) {
            stalled = Duration::ZERO;
        }
        // An `exec` waits for its process's other threads to be reaped, and a seize waits for the
        // `exec`.
        crate::lock(&watchdog.to_reap).retain(|&tid| {
            sys::wait::reap(tid);
            std::path::Path::new(&format!("/proc/{tid}")).exists()
        });
    }
    Err(Error::Unresponsive {
        pid,
        seconds: PATIENCE.as_secs(),
    })
}
