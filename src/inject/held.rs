//! Holding a process's threads still for a scan of its memory, and reading their registers.

use super::moment::{self, Moment, MomentTracker};
use super::stopping;
use crate::arch::Registers;
use crate::stop::{Stopped, Stops, Watchdog};
use crate::sys::{self, Tid};
use crate::target::Process;
use crate::target::thread::{Position, Schedule};
use rustc_hash::FxHashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// For how long we try to bring all threads to rest.
const PATIENCE: Duration = Duration::from_secs(2);

/// The threads that a stop would harm, and that are left asleep. Each has its scheduler's counts
/// from before, which change if it runs.
pub type Sleepers = FxHashMap<Tid, Option<Schedule>>;

pub struct ThreadState {
    pub tid: Tid,
    /// The general registers, as far as they are known.
    pub registers: Registers,
    /// The words of the vector registers.
    pub vectors: Vec<u64>,
    /// False for a thread that was left asleep.
    pub is_stopped: bool,
}

/// The threads that we have stopped. They resume when this is dropped.
pub struct HeldThreads<'a> {
    process: &'a Process,
    watch: MomentTracker,
    /// These are resumed before `stops` is dropped.
    held: FxHashMap<Tid, Stopped>,
    stops: Stops,
}

impl HeldThreads<'_> {
    pub fn new(process: &Process, watchdog: Arc<Watchdog>) -> HeldThreads<'_> {
        HeldThreads {
            process,
            stops: Stops::new(watchdog),
            held: FxHashMap::default(),
            watch: MomentTracker::default(),
        }
    }

    /// Stops every thread that comes to no harm by it, and returns the others.
    pub fn hold_all(&mut self) -> Result<Sleepers, String> {
        let start = Instant::now();
        loop {
            if let Some(sleepers) = self.sweep() {
                return Ok(sleepers);
            }
            if start.elapsed() > PATIENCE {
                return Err("some of its threads cannot be stopped".into());
            }
            self.release_late_stops();
        }
    }

    /// Goes through the threads once. Returns `None` unless all were at rest already, since one
    /// that was not may have started or woken another.
    fn sweep(&mut self) -> Option<Sleepers> {
        let process = self.process;
        let mut sleepers = Sleepers::default();
        let mut is_settled = true;

        for tid in process.live_threads() {
            if self.held.contains_key(&tid) {
                continue;
            }
            let schedule = moment::schedule(process, tid);
            match self.watch.look(process, tid) {
                Moment::Gone => {}
                Moment::Parked | Moment::Asleep | Moment::Running | Moment::Suspended => {
                    self.hold(tid);
                    is_settled = false;
                }
                Moment::AsleepAfterCut | Moment::Timed | Moment::MustNotStop => {
                    is_settled &= process.stat(tid).is_none_or(|stat| stat.state != 'R');
                    sleepers.insert(tid, schedule);
                }
            }
        }
        is_settled.then_some(sleepers)
    }

    fn hold(&mut self, tid: Tid) {
        match stopping::stop(&mut self.stops, self.process, tid) {
            Ok(Some(stopped)) => _ = self.held.insert(tid, stopped),
            Ok(None) => log::trace!("thread {tid} has exited, or has not stopped in time"),
            Err(error) => log::trace!("cannot stop thread {tid} for the scan: {error}"),
        }
    }

    /// Lets go of the threads that have stopped after we gave up waiting for them. It also shows
    /// the watchdog that we are not stuck.
    pub fn release_late_stops(&mut self) {
        while self.stops.next().is_some() {}
    }

    /// Whether none of the sleepers has run since it was looked at.
    pub fn have_slept_on(&self, sleepers: &Sleepers) -> bool {
        sleepers
            .iter()
            .all(|(&tid, before)| moment::schedule(self.process, tid) == *before)
    }

    pub fn states(&self, sleepers: &Sleepers) -> impl Iterator<Item = ThreadState> {
        let of_held = self.held.iter();
        let of_held = of_held.filter_map(|(&tid, stopped)| state_of_stopped(tid, stopped));
        let of_sleepers = sleepers.keys();
        of_held.chain(of_sleepers.filter_map(|&tid| state_of_sleeper(self.process, tid)))
    }
}

fn state_of_stopped(tid: Tid, stopped: &Stopped) -> Option<ThreadState> {
    // No vector register lives across a call, so those of a thread in the kernel hold only stale
    // copies.
    let vectors = if stopped.returning.is_none() {
        vector_words(tid)
    } else {
        Vec::new()
    };
    Some(ThreadState {
        tid,
        registers: stopped.registers?,
        vectors,
        is_stopped: true,
    })
}

fn vector_words(tid: Tid) -> Vec<u64> {
    let state = sys::ptrace::extended_state(tid).unwrap_or_else(|error| {
        log::debug!("cannot read the vector registers of thread {tid}: {error}");
        Vec::new()
    });
    let (words, _) = state.as_chunks();
    words.iter().map(|&word| u64::from_ne_bytes(word)).collect()
}

fn state_of_sleeper(process: &Process, tid: Tid) -> Option<ThreadState> {
    let text = process
        .read_thread_file(tid, "syscall")
        .inspect_err(|error| log::debug!("cannot read where thread {tid} sleeps: {error}"))
        .ok()?;
    let Position::Blocked { call, sp, pc } = Position::parse(&text)? else {
        return None;
    };
    Some(ThreadState {
        tid,
        registers: Registers::of_blocked(pc, sp, call.as_ref()),
        vectors: Vec::new(),
        is_stopped: false,
    })
}
