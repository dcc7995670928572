//! What is remembered of one thread from one look to the next.

use super::sleeps::KnownSleeps;
use crate::arch::Registers;
use crate::arch::syscall::Syscall;
use crate::capture::copy_plan::CopyPlan;
use crate::capture::files::ThreadFiles;
use crate::capture::join::Joins;
use crate::capture::{Settings, Snapshot, Verdict, Words};
use crate::model::Nanos;
use crate::perf::Probe;
use crate::runtime::ScriptFrames;
use crate::stop::{Backoff, Stopped};
use crate::sys::{self, Tid};
use crate::target::Process;
use crate::target::thread::{Position, Schedule, Stat};
use std::sync::Arc;
use std::time::Duration;

pub struct Tracked {
    pub tid: Tid,
    pub process: Arc<Process>,
    pub files: ThreadFiles,

    // What earlier captures have taught.
    pub copy_plan: CopyPlan,
    pub backoff: Backoff,
    pub sleeps: KnownSleeps,
    pub joins: Joins,
    /// The last name that an interpreter has had for it.
    pub script_name: Option<String>,
    /// `None` until it has been asked.
    is_kernel_worker: Option<bool>,

    pub look: Look,
    pub progress: Progress,
    pub stop: StopState,
    /// The sample that we wait for.
    pub probe: Option<PendingSample>,
}

/// What the latest look at a thread began with.
#[derive(Default)]
pub struct Look {
    pub at: Nanos,
    pub schedule: Option<Schedule>,
    pub was_runnable: bool,
}

/// How far the captures of a thread have come.
#[derive(Default)]
pub struct Progress {
    /// How many copies the present capture has taken.
    pub copies: u8,
    /// How many captures have been finished.
    pub captures: u32,
    /// The last capture holds for as long as the thread's schedule is this one.
    pub valid_while: Option<Schedule>,
}

pub struct PendingSample {
    pub probe: Probe,
    /// The thread's schedule when we asked for the sample.
    pub schedule: Option<Schedule>,
    /// An interpreter's frames and the watched words, from just before we asked.
    pub script: Option<ScriptFrames>,
    pub watched: Words,
}

/// All that concerns stopping a thread.
#[derive(Default)]
pub struct StopState {
    pub phase: StopPhase,
    /// The thread itself, while [`super::Capturer::hold`] keeps it stopped.
    pub held: Option<Stopped>,
    /// Where the last look stopped it, if it did.
    pub last_registers: Option<Registers>,
    /// Stopped time that no capture has reported yet.
    pub unreported: Duration,
}

/// How far the stop for the present capture has come.
#[derive(Default)]
#[expect(
    clippy::large_enum_variant,
    reason = "a box would be allocated at each stop"
)]
pub enum StopPhase {
    /// A stop that arrives now is let go at once.
    #[default]
    Unwanted,
    /// A stop that arrives is served. The request lasts until the capture is finished, since a copy
    /// may have to be made again.
    Requested(Request),
    /// The stop has come, and its copy waits to be unwound.
    Served(Request, Served),
}

/// A stop that has been asked for.
#[derive(Clone, Copy)]
pub struct Request {
    /// The schedule just before it.
    pub schedule: Option<Schedule>,
    pub found: Found,
}

/// How a look found a thread.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Found {
    Blocked,
    Runnable,
}

/// What a stop yielded. It is unwound once the thread runs again.
pub struct Served {
    pub snapshot: Snapshot,
    pub script: Option<ScriptFrames>,
    /// The call that the thread was returning from, and its result.
    pub returning: Option<(Syscall, i64)>,
    pub verdict: Verdict,
    /// The schedule while it was stopped.
    pub schedule: Option<Schedule>,
    pub at: Nanos,
    /// See [`crate::capture::Capture::queued_for_stop`].
    pub queued_for_stop: std::time::Duration,
}

impl StopPhase {
    pub fn request(&self) -> Option<Request> {
        match *self {
            StopPhase::Unwanted => None,
            StopPhase::Requested(request) | StopPhase::Served(request, _) => Some(request),
        }
    }

    pub fn take_served(&mut self) -> Option<Served> {
        let StopPhase::Served(request, _) = *self else {
            return None;
        };
        match std::mem::replace(self, StopPhase::Requested(request)) {
            StopPhase::Served(_, served) => Some(served),
            _ => None,
        }
    }
}

impl Tracked {
    /// `is_old` is as for [`super::Capturer::follow`].
    pub fn new(process: &Arc<Process>, tid: Tid, is_old: bool, settings: &Settings) -> Tracked {
        Tracked {
            tid,
            process: Arc::clone(process),
            files: ThreadFiles::default(),
            copy_plan: CopyPlan::new(!settings.keep_snapshots),
            backoff: Backoff::new(tid, is_old && !settings.no_stop),
            sleeps: KnownSleeps::default(),
            joins: Joins::default(),
            script_name: None,
            is_kernel_worker: None,
            look: Look::default(),
            progress: Progress::default(),
            stop: StopState::default(),
            probe: None,
        }
    }

    pub fn read_schedule(&mut self) -> Option<Schedule> {
        self.files.schedule(&self.process, self.tid)
    }

    pub fn read_position(&mut self) -> std::io::Result<Position> {
        self.files.position(&self.process, self.tid)
    }

    /// `None` if the thread has exited, or is about to.
    pub fn read_live_stat(&self) -> Option<Stat> {
        self.process
            .stat(self.tid)
            .filter(|stat| !stat.is_exiting())
    }

    pub fn begin_look(&mut self) {
        let schedule = self.read_schedule();
        self.look = Look {
            at: sys::clock::now(),
            schedule,
            was_runnable: false,
        };
    }

    /// Whether the thread has not been on a CPU since this look began and found it at `position`.
    pub fn has_stayed(&mut self, position: Position) -> bool {
        if self.look.schedule.is_some() {
            self.read_schedule() == self.look.schedule
        } else {
            self.read_position().is_ok_and(|now| now == position)
        }
    }

    /// Makes the present capture wait for a stop.
    pub fn request_stop(&mut self, found: Found) {
        // A thread that has got a CPU since the look began is running by now, and counts as such.
        let schedule = match found {
            Found::Runnable => self.read_schedule(),
            Found::Blocked => self.look.schedule,
        };
        self.stop.phase = StopPhase::Requested(Request { schedule, found });
    }

    /// As [`Tracked::request_stop`], for a stop that is already on its way. If it was asked for by
    /// the present capture, that request stands.
    pub fn await_stop(&mut self, found: Found) {
        if let StopPhase::Unwanted = self.stop.phase {
            self.request_stop(found);
        }
    }

    /// A worker has no stack to sample, and its stop would never arrive.
    pub fn is_kernel_worker(&mut self) -> bool {
        let ask = || {
            let stat = self.process.stat(self.tid);
            stat.is_some_and(|stat| stat.is_kernel_worker())
        };
        *self.is_kernel_worker.get_or_insert_with(ask)
    }
}
