//! The thread that makes our ptrace requests, and the watchdog that looks after it.
//!
//! A seized thread can be let go only while it is stopped, or by the end of its tracer. So the
//! tracer is a thread of its own: when it ends, the kernel releases every thread whose stop is
//! still on its way.
//!
//! The thread that calls [`trace`] is the watchdog meanwhile. It gives up on a tracer that hangs in
//! a system call, and it reaps seized threads that exit. The tracer cannot be left to reap them: an
//! `exec` in the target waits until its other threads are reaped, and a seize waits for the `exec`.

use crate::sys::{self, Tid};
use crate::{Error, Result};
use rustc_hash::FxHashSet;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex};
use std::time::Duration;

/// How often the watchdog looks at the tracer and at the threads to reap.
pub(super) const CHECK_INTERVAL: Duration = Duration::from_millis(50);
/// After this long without a beat, the tracer is given up.
const STALL_TIMEOUT: Duration = Duration::from_secs(10);

/// What the tracer tells the watchdog.
#[derive(Default)]
pub struct Watchdog {
    has_beaten: AtomicBool,
    /// The threads that are seized, whether they have stopped or not.
    to_reap: Mutex<FxHashSet<Tid>>,
}

impl Watchdog {
    /// Tells the watchdog that the tracer is not stuck in a system call.
    pub fn beat(&self) {
        self.has_beaten.store(true, Ordering::Relaxed);
    }

    /// From now on, the watchdog reaps this thread if it exits.
    pub(super) fn start_reaping(&self, tid: Tid) {
        crate::lock(&self.to_reap).insert(tid);
    }

    pub(super) fn stop_reaping(&self, tid: Tid) {
        crate::lock(&self.to_reap).remove(&tid);
    }

    fn has_seized_threads(&self) -> bool {
        !crate::lock(&self.to_reap).is_empty()
    }

    fn reap_exited(&self) {
        crate::lock(&self.to_reap).retain(|&tid| {
            sys::wait::reap(tid);
            thread_exists(tid)
        });
    }
}

/// What the tracer sends as it ends.
struct Finished<T> {
    value: T,
    /// The tracer's own directory, relative to `/proc`.
    directory: io::Result<PathBuf>,
}

/// Runs `work` on a new tracer thread. When this returns `Ok`, no thread of any target is seized.
pub fn trace<T: Send + 'static>(
    pid: Tid,
    work: impl FnOnce(Arc<Watchdog>) -> T + Send + 'static,
) -> Result<T> {
    let watchdog = Arc::new(Watchdog::default());
    let (sender, receiver) = mpsc::channel();

    let shared_watchdog = Arc::clone(&watchdog);
    let run = move || {
        sys::own::prefer_low_latency();
        let value = work(shared_watchdog);

        let directory = std::fs::read_link("/proc/thread-self");
        if sender.send(Finished { value, directory }).is_err() {
            log::debug!("the tracer of process {pid} has finished after it was given up");
        }
    };
    let tracer = crate::spawn("tracer", run)?;

    // Time is counted in checks, so that time for which we were suspended does not count.
    let mut stalled = Duration::ZERO;
    while stalled < STALL_TIMEOUT {
        match receiver.recv_timeout(CHECK_INTERVAL) {
            Ok(finished) => {
                // Nothing that can panic is left for the tracer to do.
                let _ = tracer.join();
                if watchdog.has_seized_threads() {
                    await_release(finished.directory);
                }
                return Ok(finished.value);
            }
            Err(RecvTimeoutError::Disconnected) => {
                std::panic::resume_unwind(tracer.join().expect_err("it sent nothing"))
            }
            Err(RecvTimeoutError::Timeout) => stalled += CHECK_INTERVAL,
        }

        if watchdog.has_beaten.swap(false, Ordering::Relaxed) {
            stalled = Duration::ZERO;
        }
        watchdog.reap_exited();
    }

    Err(Error::Unresponsive {
        pid,
        seconds: STALL_TIMEOUT.as_secs(),
    })
}

/// Waits until the tracer has left `/proc`. A join returns a moment before the kernel lets the
/// thread's tracees go.
fn await_release(tracer_directory: io::Result<PathBuf>) {
    let directory = match tracer_directory {
        Ok(directory) => Path::new("/proc").join(directory),
        Err(error) => {
            log::debug!("cannot wait for the end of the tracer: /proc/thread-self: {error}");
            return;
        }
    };

    while directory.exists() {
        std::thread::yield_now();
    }
}

/// Whether `/proc` has the thread, if only as a zombie.
pub(super) fn thread_exists(tid: Tid) -> bool {
    Path::new(&format!("/proc/{tid}")).exists()
}
