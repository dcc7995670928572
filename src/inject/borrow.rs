//! Choosing a thread that can run our code without harm, and stopping it.

use super::moment::{Moment, Watch};
use super::stopping::stop;
use super::{BorrowedThread, Error, Requirements, seccomp};
use crate::arch::Registers;
use crate::module::{AddressSpace, Catalog};
use crate::stop::{self, Stopped, Stops, calls};
use crate::sys::wait::Event;
use crate::sys::{self, Tid, ptrace};
use crate::target::{Process, Status, why_not_stoppable};
use crate::unwind::{Memory, Options, Unwinder};
use rustc_hash::FxHashSet;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// How long a thread that can be borrowed is waited for.
const PATIENCE: Duration = Duration::from_secs(5);
const POLL_INTERVAL: Duration = Duration::from_micros(500);
/// So many threads are considered at a time.
const CANDIDATES: usize = 24;
/// Our own sampler may have held a thread a moment ago, which looks like any other refusal of a
/// stop.
const MAX_FAILED_STOPS: u32 = 20;
/// How much of a stack is searched for the loader. Further out, the loader holds its locks only
/// while it runs the program's code, and they are recursive.
const SEARCHED_DEPTH: u64 = 8 << 10;

/// Refuses, without a stop, a process that our system calls or our way of returning might end.
pub fn check_process(process: &Process, force: bool) -> Result<(), Error> {
    // A thread that we borrowed there has come back with other settings than it had.
    if !sys::kernel::shows_positions() {
        return Err(
            "this kernel (gVisor?) has no /proc/PID/task/TID/syscall, without which no thread can be borrowed safely"
                .into(),
        );
    }

    let statuses: Vec<Status> = process
        .live_threads()
        .into_iter()
        .filter_map(|tid| process.status(tid))
        .collect();
    if statuses.iter().any(|status| {
        status
            .words("x86_Thread_features")
            .any(|feature| feature == "shstk")
    }) {
        return Err("it uses a shadow stack, which forbids borrowing a thread".into());
    }

    Ok(seccomp::check_modes(&statuses, force)?)
}

/// Borrows a thread at a harmless moment. Unless `work` succeeds, and so has sent it somewhere, it
/// is given back.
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
            space: AddressSpace::new(Arc::clone(&process), Arc::clone(&catalog)),
            process,
            catalog,
            requirements,
            stops: Stops::new(watchdog),
            watch: Watch::default(),
            unwinder: Unwinder::default(),
            best: Moment::Gone,
            rejected: FxHashSet::default(),
            rejection: None,
            failed_stops: 0,
            was_in_wrong_place: false,
        };
        search.run(work)
    });
    traced.map_err(|error| error.to_string())?
}

struct Search {
    process: Arc<Process>,
    catalog: Arc<Catalog>,
    requirements: Requirements,
    space: AddressSpace,
    stops: Stops,
    watch: Watch,
    unwinder: Unwinder,
    /// The best moment that any thread was seen in.
    best: Moment,
    /// Threads that will not do later either, and the latest reason.
    rejected: FxHashSet<Tid>,
    rejection: Option<String>,
    failed_stops: u32,
    was_in_wrong_place: bool,
}

impl Search {
    fn run<T>(
        &mut self,
        mut work: impl FnMut(&BorrowedThread) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let start = Instant::now();
        while start.elapsed() < PATIENCE {
            // A thread that stops late is let go at once.
            while self.stops.next().is_some() {}

            let worst = match start.elapsed() > PATIENCE / 2 {
                false => Moment::Running,
                true if self.requirements.force => Moment::Timed,
                true => Moment::AsleepAfterCut,
            };
            for tid in self.candidates(worst)? {
                if self.stops.is_asked(tid) || self.watch.look(&self.process, tid) > worst {
                    continue;
                }
                if let Some(value) = self.attempt(tid, &mut work)? {
                    return Ok(value);
                }
            }
            std::thread::sleep(POLL_INTERVAL);
        }
        Err(self.why_none().into())
    }

    /// Some of the threads that are in no worse a moment than `worst`. The best comes first.
    fn candidates(&mut self, worst: Moment) -> Result<Vec<Tid>, Error> {
        let mut threads = self.process.live_threads();
        if threads.is_empty() && !self.process.find_live_thread() {
            return Err(Error::Gone);
        }

        threads.retain(|tid| !self.rejected.contains(tid));
        if let Some(why) = self.rejection.take_if(|_| threads.is_empty()) {
            return Err(why.into());
        }

        fastrand::shuffle(&mut threads);
        threads.truncate(CANDIDATES);
        let mut moments: Vec<_> = threads
            .into_iter()
            .map(|tid| (self.watch.look(&self.process, tid), tid))
            .collect();
        moments.sort_by_key(|&(moment, _)| moment);
        self.best = moments
            .iter()
            .map(|&(moment, _)| moment)
            .fold(self.best, Moment::min);

        Ok(moments
            .into_iter()
            .filter(|&(moment, _)| moment <= worst)
            .map(|(_, tid)| tid)
            .collect())
    }

    /// `None` if another thread, or another moment, may do better.
    fn attempt<T>(
        &mut self,
        tid: Tid,
        work: &mut impl FnMut(&BorrowedThread) -> Result<T, Error>,
    ) -> Result<Option<T>, Error> {
        let _awake = sys::signal::defer_suspension();
        let Some(stopped) = self.stop(tid)? else {
            return Ok(None);
        };

        if !self.is_in_right_place(&stopped) {
            let returning = stopped.returning;
            drop(stopped);
            self.watch.saw_stop(&self.process, tid, returning);
            self.was_in_wrong_place = true;
            self.space = AddressSpace::new(Arc::clone(&self.process), Arc::clone(&self.catalog));
            return Ok(None);
        }

        let done = match BorrowedThread::new(&self.process, tid, &self.requirements) {
            Ok(thread) => work(&thread).inspect_err(|_| _ = thread.give_back()),
            Err(Error::Refused(why)) => {
                self.rejected.insert(tid);
                self.rejection = Some(why);
                return Ok(None);
            }
            Err(error) => Err(error),
        };

        let error = match done {
            Ok(value) => return Ok(Some(value)),
            Err(Error::Io(error)) if error.kind() == io::ErrorKind::Interrupted => return Ok(None),
            Err(error) => error,
        };

        // A call that a seccomp filter kills for merely seems to fail, until the thread is let go.
        drop(stopped);
        super::await_comeback(&self.process, tid)?;
        match error {
            Error::Io(error) if sys::is_gone(&error) => Ok(None),
            Error::Io(error) => Err(format!(
                "its thread {tid} cannot take the agent: {}",
                sys::reason(&error)
            )
            .into()),
            error => Err(error),
        }
    }

    fn stop(&mut self, tid: Tid) -> Result<Option<Stopped>, Error> {
        if let Ok(stopped) = stop(&mut self.stops, &self.process, tid) {
            return Ok(stopped);
        }

        let Some(refusal) = why_not_stoppable(&self.process, tid) else {
            return Ok(None);
        };
        self.failed_stops += 1;
        if self.failed_stops > MAX_FAILED_STOPS {
            Err(refusal.to_string().into())
        } else {
            Ok(None)
        }
    }

    fn is_in_right_place(&mut self, stopped: &Stopped) -> bool {
        let Some(registers) = stopped.registers else {
            return false;
        };
        let is_failing = stopped.returning.is_some_and(|(call, result)| {
            result == -i64::from(libc::EINTR) && !calls::needs_restart(&call, result)
        });
        let has_signal = sys::wait::peek(stopped.tid) != Some(Event::Stopped { signal: 0 });
        if is_failing
            || has_signal
            || is_in_restartable_sequence(&self.process, stopped.tid, &registers)
        {
            return false;
        }

        let memory = InnermostFrames {
            process: &self.process,
            sp: registers.sp(),
        };
        let stack = self
            .unwinder
            .unwind(registers, &memory, &mut self.space, Options::default());
        let Requirements {
            loader, avoided, ..
        } = &self.requirements;
        !stack.frames.iter().any(|frame| {
            frame.placed.as_ref() == Some(loader)
                || avoided
                    .iter()
                    .any(|code| code.contains(&frame.instruction()))
        })
    }

    fn why_none(&mut self) -> String {
        if let Some(why) = self.rejection.take() {
            return why;
        }
        if let Some(error) = self
            .watch
            .unknown_timeout
            .take()
            .filter(|_| self.best >= Moment::Timed)
        {
            return unknown_timeout_message(&error, self.best == Moment::Timed);
        }

        match self.best {
            Moment::Timed => {
                "its threads sleep with timeouts that would start over, and none woke in 5 s (--force accepts that)"
            }
            Moment::Suspended => "it is stopped",
            Moment::Engaged | Moment::Gone => "all its threads are in system calls that must not be interrupted",
            _ if self.was_in_wrong_place => "for 5 s, no thread was found outside the dynamic loader",
            _ => "no thread could be caught at a harmless moment in 5 s (--force accepts more of them)",
        }
        .into()
    }
}

fn unknown_timeout_message(error: &io::Error, can_be_forced: bool) -> String {
    let cause = match error.raw_os_error() {
        Some(libc::ENOSYS) => "that needs pidfd_getfd, of Linux 5.6".into(),
        _ => format!("pidfd_getfd: {}", sys::reason(error)),
    };
    let remedy = if can_be_forced {
        " (--force accepts that)"
    } else {
        ""
    };

    format!(
        "no thread woke in 5 s, and rtop cannot tell whether the socket or terminal that one waits on has a timeout \
         ({cause}), which a stop would make start over{remedy}"
    )
}

/// The kernel restarts such a sequence only if it finds the thread inside it.
fn is_in_restartable_sequence(process: &Process, tid: Tid, registers: &Registers) -> bool {
    /// `rseq_cs` in `struct rseq`, and `start_ip` and `post_commit_offset` in `struct rseq_cs`.
    const CURRENT: u64 = 8;
    const START: u64 = 8;
    const LENGTH: u64 = 16;

    let word = |base: u64, offset: u64| {
        process
            .read_array(base.wrapping_add(offset))
            .map(u64::from_ne_bytes)
    };
    let Some(sequence) = ptrace::rseq_area(tid).and_then(|area| word(area, CURRENT)) else {
        return false;
    };
    let bounds = word(sequence, START).zip(word(sequence, LENGTH));
    bounds.is_some_and(|(start, length)| registers.pc().wrapping_sub(start) < length)
}

struct InnermostFrames<'a> {
    process: &'a Process,
    sp: u64,
}

impl Memory for InnermostFrames<'_> {
    fn word(&self, address: u64) -> Option<u64> {
        let is_near = address.abs_diff(self.sp) < SEARCHED_DEPTH;
        is_near
            .then(|| self.process.read_array(address))?
            .map(u64::from_ne_bytes)
    }
}
