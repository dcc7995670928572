//! Stopping one thread, and waiting for it.

use crate::stop::{Stopped, Stops};
use crate::sys::wait::Event;
use crate::sys::{self, Tid};
use crate::target::Process;
use std::io;
use std::time::{Duration, Instant};

/// How long a thread that has been asked to stop is waited for.
pub(super) const STOP_TIMEOUT: Duration = Duration::from_secs(2);
/// For this long we poll without sleeping. Then we sleep for a quarter of the time waited so far.
const SPIN: Duration = Duration::from_micros(100);
const LONGEST_SLEEP: Duration = Duration::from_millis(1);

/// Waits for a traced thread to stop, and returns the signal that it stopped with. That is 0 for a
/// stop that we asked for, and `ptrace::SYSCALL_STOP` at the entry or exit of a system call.
pub fn next_stop(tid: Tid, timeout: Duration) -> io::Result<i32> {
    let start = Instant::now();
    loop {
        match sys::wait::peek(tid) {
            Some(Event::Stopped { signal }) => return Ok(signal),
            Some(Event::Exited) => return Err(io::Error::from_raw_os_error(libc::ESRCH)),
            None => {}
        }

        let waited = start.elapsed();
        if waited > timeout {
            return Err(io::ErrorKind::TimedOut.into());
        }
        if waited < SPIN {
            std::thread::yield_now();
        } else {
            std::thread::sleep(LONGEST_SLEEP.min(waited / 4));
        }
    }
}

/// Stops a thread. `None` if it has exited, or has not stopped in time.
pub fn stop(stops: &mut Stops, process: &Process, tid: Tid) -> io::Result<Option<Stopped>> {
    if let Some(stopped) = stops.ask(process, tid)? {
        return Ok(Some(stopped));
    }

    if let Err(error) = next_stop(tid, STOP_TIMEOUT) {
        log::debug!("thread {tid} has not stopped: {error}");
        stops.forget(tid);
    }

    // Any other thread that turns up has stopped too late for an earlier request, and is let go.
    while let Some(stopped) = stops.next() {
        if stopped.tid == tid {
            return Ok(Some(stopped));
        }
    }
    Ok(None)
}
