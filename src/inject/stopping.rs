//! Stopping one thread, and waiting for it.

use crate::stop::{Stopped, Stops};
use crate::sys::wait::Event;
use crate::sys::{self, Tid};
use crate::target::Process;
use std::io;
use std::time::{Duration, Instant};

/// How long a thread that has been asked to stop is waited for.
pub(super) const STOP_PATIENCE: Duration = Duration::from_secs(2);

/// Waits for a traced thread to stop, and returns the signal that it stopped with.
pub fn next_stop(tid: Tid, patience: Duration) -> io::Result<i32> {
    let start = Instant::now();
    loop {
        match sys::wait::peek(tid) {
            Some(Event::Stopped { signal }) => return Ok(signal),
            Some(Event::Exited) => return Err(io::Error::from_raw_os_error(libc::ESRCH)),
            None if start.elapsed() > patience => return Err(io::ErrorKind::TimedOut.into()),
            None if start.elapsed() < Duration::from_micros(100) => std::thread::yield_now(),
            None => std::thread::sleep(start.elapsed().min(Duration::from_millis(4)) / 4),
        }
    }
}

/// Stops a thread. `None` if it has exited, or has not stopped in time.
pub fn stop(stops: &mut Stops, process: &Process, tid: Tid) -> io::Result<Option<Stopped>> {
    let stopped = stops.ask(process, tid)?;
    Ok(stopped.or_else(|| {
        let _ = next_stop(tid, STOP_PATIENCE).inspect_err(|_| stops.forget(tid));
        std::iter::from_fn(|| stops.next()).find(|stopped| stopped.tid == tid)
    }))
}
