//! The diagnostic log of `-v`, on standard error.
//!
//! A line may be logged while we hold a thread of the target, and standard error may be a pipe that
//! nobody reads. So logging never writes: it queues the line for a thread of its own, and drops it
//! if the queue is full.
//!
//! `debug!` is for what happens once for a run, a process, a thread or a file. `trace!` is for what
//! can happen at every sample.

use crate::sys::signal::Blocked;
use crate::{lock, text};
use log::{LevelFilter, Log, Metadata, Record};
use std::io::{self, Write};
use std::sync::{Condvar, Mutex, OnceLock};
use std::time::Instant;

const MAX_QUEUED_LINES: usize = 10_000;
/// The log of a library such as ureq could show credentials.
const OUR_CRATES: [&str; 3] = ["rstack_tools", "rstack", "rtop"];

static LOGGER: OnceLock<Logger> = OnceLock::new();

struct Logger {
    program: &'static str,
    start: Instant,
    queue: Mutex<Queue>,
    queue_changed: Condvar,
}

#[derive(Default)]
struct Queue {
    lines: Vec<String>,
    dropped: usize,
    is_held: bool,
}

/// Writes the rest of the log when it is dropped.
pub struct Flush(());

impl Drop for Flush {
    fn drop(&mut self) {
        log::logger().flush();
    }
}

/// `verbosity` is how often `-v` was given.
pub fn start(program: &'static str, verbosity: u8) -> Flush {
    let level = match verbosity {
        0 => return Flush(()),
        1 => LevelFilter::Debug,
        _ => LevelFilter::Trace,
    };

    let logger = LOGGER.get_or_init(|| Logger {
        program,
        start: Instant::now(),
        queue: Mutex::default(),
        queue_changed: Condvar::new(),
    });
    if log::set_logger(logger).is_ok() {
        log::set_max_level(level);
    }

    // The new thread inherits the mask, and so leaves our signals to the threads that wait for
    // them. If it cannot be started, the log comes at the end.
    let _signals = Blocked::while_tracing();
    let _ = std::thread::Builder::new().name("log".into()).spawn(|| {
        crate::sys::signal::block_saving();
        logger.write_for_ever()
    });
    Flush(())
}

/// Keeps lines in the queue while the UI has the terminal that they would go to, or lets them out
/// again.
pub fn hold(is_held: bool) {
    if let Some(logger) = LOGGER.get() {
        lock(&logger.queue).is_held = is_held;
        logger.queue_changed.notify_one();
    }
}

impl Logger {
    fn write_for_ever(&self) {
        loop {
            let is_idle = |queue: &mut Queue| queue.is_held || queue.lines.is_empty();
            drop(self.queue_changed.wait_while(lock(&self.queue), is_idle));
            self.flush();
        }
    }
}

impl Log for Logger {
    fn enabled(&self, metadata: &Metadata) -> bool {
        let mut path = metadata.target().split("::");
        path.next().is_some_and(|name| OUR_CRATES.contains(&name))
    }

    fn log(&self, record: &Record) {
        if !self.enabled(record.metadata()) {
            return;
        }

        let seconds = self.start.elapsed().as_secs_f64();
        let layer = record.target().split("::").nth(1).unwrap_or("main");
        let message = record.args().to_string();
        let line = format!(
            "{}: [{seconds:.4} {layer}] {}\n",
            self.program,
            text::printable(&message)
        );

        let mut queue = lock(&self.queue);
        if queue.lines.len() < MAX_QUEUED_LINES {
            queue.lines.push(line);
        } else {
            queue.dropped += 1;
        }
        self.queue_changed.notify_one();
    }

    fn flush(&self) {
        // Locking this first keeps the lines in order, and has the last flush wait for the
        // thread's.
        let mut stderr = io::stderr().lock();

        let mut queue = lock(&self.queue);
        let mut lines = std::mem::take(&mut queue.lines);
        let dropped = std::mem::take(&mut queue.dropped);
        drop(queue);

        if dropped > 0 {
            lines.push(format!(
                "{}: the log fell behind, and lacks {}\n",
                self.program,
                text::count(dropped, "line")
            ));
        }
        // There is nowhere to report that standard error has failed.
        let _ = stderr.write_all(lines.concat().as_bytes());
    }
}
