//! Asking threads to stop, and collecting the stops as they arrive.
//!
//! A thread stops only when it next gets a CPU, which can take long. So nothing here blocks on one
//! thread: the request is remembered, and [`Stops::next`] returns the thread once it has stopped.

use super::stopped::{self, Stopped};
use super::tracer::{self, Watchdog};
use crate::sys::wait::Event;
use crate::sys::{self, Tid};
use crate::target::Process;
use crate::target::thread::Schedule;
use rustc_hash::FxHashMap;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// A thread on another CPU stops within this time. Going to sleep for it would hold it for longer.
const SPIN: Duration = Duration::from_micros(60);
/// How often we ask about each awaited thread by its id, in case a wait for any thread overlooks
/// its stop.
const POLL_EACH_INTERVAL: Duration = Duration::from_millis(10);
/// How long we wait at the end for the stops that are still on their way, and how often we look.
const FINAL_WAIT: Duration = Duration::from_millis(250);
const FINAL_POLL_INTERVAL: Duration = Duration::from_micros(100);

/// The threads that have been asked to stop, and have not yet. It lives on the tracer thread.
pub struct Stops {
    /// For each thread, when it was asked.
    asked: FxHashMap<Tid, Instant>,
    watchdog: Arc<Watchdog>,
    /// Our own child. Reaping it would take its exit status from the code that started it.
    child: Option<Tid>,
    own_pid: Tid,
    /// The `schedstat` file of the tracer thread.
    own_schedule: Option<File>,
    /// A thread that was asked has lost its id, as by `exec`. It may still stop, under the
    /// leader's id.
    may_stop_under_other_id: bool,
    /// The last time at which no stop is known to have been waiting for us.
    none_stopped_at: Instant,
    /// When we last asked about each thread by its id, and found none stopped.
    polled_each_at: Instant,
}

impl Stops {
    pub fn new(watchdog: Arc<Watchdog>) -> Stops {
        let own_schedule = File::open("/proc/thread-self/schedstat")
            .inspect_err(|error| log::debug!("cannot open our own schedstat: {error}"))
            .ok();

        Stops {
            asked: FxHashMap::default(),
            watchdog,
            child: None,
            own_pid: std::process::id() as Tid,
            own_schedule,
            may_stop_under_other_id: false,
            none_stopped_at: Instant::now(),
            polled_each_at: Instant::now(),
        }
    }

    /// Whether the thread has been asked to stop, and its stop has not yet been collected.
    pub fn is_asked(&self, tid: Tid) -> bool {
        !self.asked.is_empty() && self.asked.contains_key(&tid)
    }

    /// Asks a thread to stop, and returns it if it does so at once. Otherwise [`Stops::next`]
    /// returns it later.
    pub fn ask(&mut self, process: &Process, tid: Tid) -> io::Result<Option<Stopped>> {
        if process.parent() == self.own_pid {
            self.child = Some(process.pid());
        }

        sys::ptrace::seize(tid)?;
        let asked_at = Instant::now();
        self.reap_on_exit(tid);
        super::leaving::while_noting_call(tid, || interrupt(process, tid));

        // If other stops are outstanding, this thread is likely to wait for a CPU as they do, and
        // spinning only delays it.
        let spin = if self.asked.is_empty() {
            SPIN
        } else {
            Duration::ZERO
        };
        loop {
            if let Some(Event::Stopped { signal }) = sys::wait::peek(tid) {
                return Ok(Some(Stopped::new(tid, signal, asked_at, &self.watchdog)));
            }
            if asked_at.elapsed() >= spin {
                break;
            }
        }

        self.asked.insert(tid, asked_at);
        Ok(None)
    }

    /// Tells the watchdog to reap the thread if it exits.
    fn reap_on_exit(&self, tid: Tid) {
        if self.child != Some(tid) {
            self.watchdog.start_reaping(tid);
        }
    }

    /// A thread that has stopped by now.
    #[expect(
        clippy::should_implement_trait,
        reason = "`None` is not the end: more stops may arrive"
    )]
    pub fn next(&mut self) -> Option<Stopped> {
        self.watchdog.beat();
        if self.expects_none() {
            return None;
        }

        let now = Instant::now();
        let Some((tid, Event::Stopped { signal })) = self.find_stop() else {
            self.none_stopped_at = now;
            return None;
        };

        let since = match self.asked.remove(&tid) {
            Some(asked_at) => asked_at.max(self.none_stopped_at),
            None => self.none_stopped_at,
        };
        Some(Stopped::new(tid, signal, since, &self.watchdog))
    }

    fn find_stop(&mut self) -> Option<(Tid, Event)> {
        // One wait for any thread is the cheapest way. But we never consume a stop, so that wait
        // would find a thread that we already hold once more.
        if !stopped::is_any_held() {
            let found = sys::wait::peek_any_stop();
            if found.is_some() || self.polled_each_at.elapsed() < POLL_EACH_INTERVAL {
                return found;
            }
        }

        for &tid in self.asked.keys() {
            if let Some(stop @ Event::Stopped { .. }) = sys::wait::peek(tid) {
                return Some((tid, stop));
            }
        }
        self.polled_each_at = Instant::now();
        None
    }

    /// Gives up on a thread that has exited, or that has not stopped in time. If the thread does
    /// stop later, [`Stops::next`] still returns it.
    pub fn forget(&mut self, tid: Tid) {
        if self.asked.remove(&tid).is_none() {
            return;
        }

        self.may_stop_under_other_id |= sys::wait::peek(tid).is_none();
        if self.child != Some(tid) {
            sys::wait::reap(tid);
        }
    }

    fn expects_none(&self) -> bool {
        self.asked.is_empty() && !self.may_stop_under_other_id
    }

    /// Sleeps until a thread may have stopped, or for at most `timeout`.
    pub fn sleep(&mut self, timeout: Duration) {
        let timeout = timeout.min(tracer::CHECK_INTERVAL);
        if self.expects_none() {
            std::thread::sleep(timeout);
            return;
        }

        let queued_before = self.own_queued_ns();
        if sys::signal::take(&[libc::SIGCHLD], timeout).is_none() {
            return;
        }

        // The stop woke us, so it is as old as the time for which we then waited for a CPU.
        let delay = Duration::from_nanos(self.own_queued_ns().saturating_sub(queued_before));
        if let Some(stopped_at) = Instant::now().checked_sub(delay) {
            self.none_stopped_at = self.none_stopped_at.max(stopped_at);
        }
    }

    /// How long the tracer thread has waited for a CPU in all, or 0 if the kernel does not say.
    fn own_queued_ns(&self) -> u64 {
        let Some(file) = &self.own_schedule else {
            return 0;
        };

        let mut text = [0; 96];
        let length = file.read_at(&mut text, 0).unwrap_or_else(|error| {
            log::trace!("cannot read our own schedstat: {error}");
            0
        });
        Schedule::parse(&text[..length]).map_or(0, |schedule| schedule.queued_ns)
    }
}

impl Drop for Stops {
    /// Waits a little for the outstanding stops. A request interrupts the thread's call even if we
    /// leave before the thread stops. Nobody would then repair the call, or know that it was cut.
    fn drop(&mut self) {
        let start = Instant::now();
        while !self.asked.is_empty() && start.elapsed() < FINAL_WAIT {
            if self.next().is_some() {
                continue;
            }

            self.asked.retain(|&tid, _| can_still_stop(tid));
            std::thread::sleep(FINAL_POLL_INTERVAL);
        }

        for tid in self.asked.keys() {
            log::debug!("thread {tid} has not stopped in time; its call is not judged");
        }
    }
}

/// Interrupts a thread that has just been seized.
fn interrupt(process: &Process, tid: Tid) {
    if sys::ptrace::interrupt(tid).is_ok() {
        return;
    }

    // A thread that has called `exec` since the seize has taken over the leader's id, and we are
    // its tracer under that id.
    if let Err(error) = sys::ptrace::interrupt(process.pid()) {
        log::debug!("cannot interrupt thread {tid}, by its own id or the leader's: {error}");
    }
}

fn can_still_stop(tid: Tid) -> bool {
    sys::wait::peek(tid) != Some(Event::Exited) && tracer::thread_exists(tid)
}

#[cfg(test)]
mod tests {
    use super::*;
    use rustix::process::{Pid, Signal, kill_process};
    use std::io::BufRead;
    use std::process::{Command, Stdio};

    /// An `exec` kills the other threads, and waits until they are reaped. Meanwhile the tracer's
    /// next seize waits for the `exec`.
    #[test]
    fn a_thread_that_is_killed_while_we_hold_it_is_reaped_without_the_tracer() {
        let mut shell = Command::new("sh")
            .args(["-c", "sleep 600 & echo $!; wait"])
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let mut lines = io::BufReader::new(shell.stdout.take().unwrap()).lines();
        let pid: Tid = lines.next().unwrap().unwrap().parse().unwrap();

        let traced = tracer::trace(pid, move |watchdog| {
            let mut stops = Stops::new(watchdog);
            let mut held = stops.ask(&Process::open(pid).unwrap(), pid).unwrap();
            while held.is_none() {
                held = stops.next();
            }
            kill_process(Pid::from_raw(pid).unwrap(), Signal::KILL).unwrap();
            shell.wait().unwrap()
        });
        assert!(traced.unwrap().success());
    }
}
