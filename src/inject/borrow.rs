//! The search for a thread that can run our code without harm.
//!
//! It goes in rounds. Each round looks at some threads, and tries those that are in a good enough
//! moment, the best first. Halfway to the deadline, worse moments are accepted.

use super::location::LocationCheck;
use super::moment::{Moment, MomentTracker};
use super::thread_return::await_return;
use super::{BorrowedThread, Error, Requirements, seccomp, stopping};
use crate::module::Catalog;
use crate::stop::{self, Stopped, Stops};
use crate::sys::{self, Tid};
use crate::target::{Process, Status, why_not_stoppable};
use rustc_hash::FxHashSet;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// How long we search. The messages below, and the manual, repeat this number.
const SEARCH_TIMEOUT: Duration = Duration::from_secs(5);
const POLL_INTERVAL: Duration = Duration::from_micros(500);
/// A round looks at this many threads at most, chosen at random.
const THREADS_PER_ROUND: usize = 24;
/// A stop may be refused only because our own sampler held the thread at that instant, which looks
/// like any other refusal. So we give up only after this many.
const MAX_FAILED_STOPS: u32 = 20;

/// Refuses, without a stop, a process that our system calls or our way of returning might end.
pub fn check_process(process: &Process, force: bool) -> Result<(), Error> {
    // Under gVisor, a borrowed thread comes back with other settings than it had.
    if !sys::kernel::has_proc_syscall() {
        let why = "this kernel (gVisor?) has no /proc/PID/task/TID/syscall, \
                   without which no thread can be borrowed safely";
        return Err(why.into());
    }

    let statuses: Vec<Status> = process
        .live_threads()
        .into_iter()
        .filter_map(|tid| process.status(tid))
        .collect();
    // The processor would fault at the return into our frame, which no call has led up to.
    if statuses.iter().any(Status::has_shadow_stack) {
        return Err("it uses a shadow stack, which forbids borrowing a thread".into());
    }

    seccomp::check_modes(&statuses, force).map_err(Error::Refused)
}

/// Borrows a thread at a harmless moment, and hands it to `work`.
///
/// If `work` succeeds, the thread is let go to run what `work` has set it to. If `work` fails, the
/// thread is given back to its own work. `work` is called again, perhaps with another thread, if a
/// signal or the thread's exit has come between.
pub fn borrow<T: Send + 'static>(
    process: &Arc<Process>,
    catalog: &Arc<Catalog>,
    requirements: Requirements,
    work: impl FnMut(&BorrowedThread) -> Result<T, Error> + Send + 'static,
) -> Result<T, Error> {
    check_process(process, requirements.force)?;

    let pid = process.pid();
    let process = Arc::clone(process);
    let catalog = Arc::clone(catalog);
    let traced = stop::trace(pid, move |watchdog| {
        let mut search = Search {
            location: LocationCheck::new(Arc::clone(&process), catalog),
            process,
            requirements,
            stops: Stops::new(watchdog),
            watch: MomentTracker::default(),
            rejected: FxHashSet::default(),
            last_rejection: None,
            failed_stops: 0,
            best_moment: Moment::Gone,
            has_met_obstacle: false,
        };
        search.run(work)
    });
    traced.map_err(|error| Error::Refused(error.to_string()))?
}

struct Search {
    process: Arc<Process>,
    requirements: Requirements,
    location: LocationCheck,
    stops: Stops,
    watch: MomentTracker,
    /// Threads that will not do later either, as for their seccomp filter or their full stack.
    rejected: FxHashSet<Tid>,
    /// Why the latest of those was rejected.
    last_rejection: Option<String>,
    failed_stops: u32,
    /// The best moment that any thread was seen in. It serves to explain a failure.
    best_moment: Moment,
    /// A thread was stopped where it could not be borrowed. This too serves to explain a failure.
    has_met_obstacle: bool,
}

impl Search {
    fn run<T>(
        &mut self,
        mut work: impl FnMut(&BorrowedThread) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let start = Instant::now();
        while start.elapsed() < SEARCH_TIMEOUT {
            // A thread that stops too late for an earlier round is let go at once.
            while self.stops.next().is_some() {}

            let worst = self.worst_acceptable(start.elapsed());
            for tid in self.candidates(worst)? {
                // The thread is looked at once more, since the others have taken time.
                if self.stops.is_asked(tid) || self.watch.look(&self.process, tid) > worst {
                    continue;
                }
                if let Some(value) = self.try_thread(tid, &mut work)? {
                    return Ok(value);
                }
            }
            std::thread::sleep(POLL_INTERVAL);
        }
        Err(Error::Refused(self.why_none_was_found()))
    }

    fn worst_acceptable(&self, searched_for: Duration) -> Moment {
        if searched_for <= SEARCH_TIMEOUT / 2 {
            Moment::Running
        } else if self.requirements.force {
            Moment::Timed
        } else {
            Moment::AsleepAfterCut
        }
    }

    /// Some of the threads that are in no worse a moment than `worst`. The best comes first.
    fn candidates(&mut self, worst: Moment) -> Result<Vec<Tid>, Error> {
        let mut threads = self.process.live_threads();
        if threads.is_empty() && !self.process.find_live_thread() {
            return Err(Error::Gone);
        }

        threads.retain(|tid| !self.rejected.contains(tid));
        if threads.is_empty()
            && let Some(why) = self.last_rejection.take()
        {
            return Err(Error::Refused(why));
        }

        fastrand::shuffle(&mut threads);
        threads.truncate(THREADS_PER_ROUND);

        let mut candidates = Vec::new();
        for tid in threads {
            let moment = self.watch.look(&self.process, tid);
            self.best_moment = self.best_moment.min(moment);
            if moment <= worst {
                candidates.push((moment, tid));
            }
        }

        candidates.sort_by_key(|&(moment, _)| moment);
        Ok(candidates.into_iter().map(|(_, tid)| tid).collect())
    }

    /// Stops a thread, and runs `work` on it if it will do. The thread is let go on return.
    ///
    /// `None` if another thread, or another moment, may do better.
    fn try_thread<T>(
        &mut self,
        tid: Tid,
        work: &mut impl FnMut(&BorrowedThread) -> Result<T, Error>,
    ) -> Result<Option<T>, Error> {
        // Ctrl-Z must not suspend us while we hold the thread.
        let _no_suspension = sys::signal::defer_suspension();
        let Some(stopped) = self.stop(tid)? else {
            return Ok(None);
        };

        if let Some(obstacle) = self.location.obstacle(&stopped, &self.requirements) {
            self.pass_over(stopped);
            log::trace!("thread {tid} cannot be borrowed where it is: {obstacle:?}");
            return Ok(None);
        }

        let outcome = match BorrowedThread::new(&self.process, tid, &self.requirements) {
            Ok(thread) => work(&thread).inspect_err(|_| give_back(&thread)),
            Err(Error::Refused(why)) => {
                log::debug!("thread {tid} cannot be borrowed: {why}");
                self.rejected.insert(tid);
                self.last_rejection = Some(why);
                return Ok(None);
            }
            Err(error) => Err(error),
        };

        match outcome {
            Ok(value) => Ok(Some(value)),
            Err(Error::Io(error)) if error.kind() == io::ErrorKind::Interrupted => {
                log::debug!("a signal came to thread {tid} while it was borrowed");
                Ok(None)
            }
            Err(error) => {
                self.handle_failure(stopped, error)?;
                Ok(None)
            }
        }
    }

    /// `None` if the thread has not stopped, and the search should go on.
    fn stop(&mut self, tid: Tid) -> Result<Option<Stopped>, Error> {
        match stopping::stop(&mut self.stops, &self.process, tid) {
            Ok(stopped) => return Ok(stopped),
            Err(error) => log::debug!("cannot stop thread {tid}: {error}"),
        }

        let Some(refusal) = why_not_stoppable(&self.process, tid) else {
            return Ok(None);
        };
        self.failed_stops += 1;
        if self.failed_stops > MAX_FAILED_STOPS {
            return Err(Error::Refused(refusal.to_string()));
        }
        Ok(None)
    }

    /// Lets go of a thread that cannot be borrowed where it is. It may be tried again.
    fn pass_over(&mut self, stopped: Stopped) {
        let tid = stopped.tid;
        let returning = stopped.returning;
        drop(stopped);

        self.watch.saw_stop(&self.process, tid, returning);
        self.has_met_obstacle = true;
        self.location.reload_mappings();
    }

    /// Lets go of a thread on which the work has failed. `Ok` says that the search may go on,
    /// because the thread has merely exited.
    fn handle_failure(&self, stopped: Stopped, error: Error) -> Result<(), Error> {
        let tid = stopped.tid;
        log::debug!("the work on borrowed thread {tid} has failed: {error}");

        // A call that a seccomp filter kills for merely seems to fail, until the thread is let go.
        // The death of the process is then the error to report.
        drop(stopped);
        await_return(&self.process, tid)?;

        match error {
            Error::Io(error) if sys::is_gone(&error) => Ok(()),
            Error::Io(error) => {
                let reason = sys::reason(&error);
                Err(format!("its thread {tid} cannot take the agent: {reason}").into())
            }
            error => Err(error),
        }
    }

    fn why_none_was_found(&mut self) -> String {
        if let Some(why) = self.last_rejection.take() {
            return why;
        }
        if self.best_moment >= Moment::Timed
            && let Some(error) = &self.watch.unknown_timeout
        {
            return unknown_timeout_message(error, self.best_moment);
        }

        let why = match self.best_moment {
            Moment::Timed => {
                "its threads sleep with timeouts that would start over, and none woke in 5 s \
                 (--force accepts that)"
            }
            Moment::Suspended => "it is stopped",
            Moment::MustNotStop | Moment::Gone => {
                "all its threads are in system calls that must not be interrupted"
            }
            _ if self.has_met_obstacle => "for 5 s, no thread was found outside the dynamic loader",
            _ => {
                "no thread could be caught at a harmless moment in 5 s \
                 (--force accepts more of them)"
            }
        };
        why.to_owned()
    }
}

/// If this fails, the thread is dead or has been let go, and restores itself from its frame.
fn give_back(thread: &BorrowedThread) {
    if let Err(error) = thread.give_back() {
        log::debug!(
            "cannot give thread {} its state back: {error}",
            thread.tid()
        );
    }
}

fn unknown_timeout_message(error: &io::Error, best_moment: Moment) -> String {
    let cause = match error.raw_os_error() {
        Some(libc::ENOSYS) => "that needs pidfd_getfd, of Linux 5.6".into(),
        _ => format!("pidfd_getfd: {}", sys::reason(error)),
    };
    let remedy = match best_moment {
        Moment::Timed => " (--force accepts that)",
        _ => "",
    };

    format!(
        "no thread woke in 5 s, and rtop cannot tell whether the socket or terminal that one \
         waits on has a timeout ({cause}), which a stop would make start over{remedy}"
    )
}
