//! Telling, over several dumps, the threads that are stuck from those that move.

use super::data::{Dump, Thread};
use super::stack::NamedFrame;
use super::tasks::Counts;
use crate::sys::Tid;
use crate::target::thread::Schedule;
use rustc_hash::FxHashMap;

/// How often a thread that we stop is given a CPU for that alone: to stop, and to sleep again.
const RUNS_FOR_A_STOP: u64 = 2;

/// How much a thread has moved, from the least to the most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Progress {
    /// It has not run at all.
    Stuck,
    /// It has run, and was in the same functions each time: a loop, which may be a healthy one.
    SamePlace,
    Moving,
}

/// What is remembered of a thread from one dump to the next.
struct Sighting {
    schedule: Option<Schedule>,
    addresses: Vec<u64>,
    functions: Vec<Option<String>>,
    /// Our own stop made it run.
    was_stopped: bool,
    /// The most that it has moved between any two dumps so far.
    progress: Option<Progress>,
}

impl Sighting {
    fn of(thread: &Thread) -> Sighting {
        let frames = &thread.stack.frames;
        let own_function = |(_, resolved): &NamedFrame| resolved.calls.last()?.function.clone();
        let in_script = thread
            .stack
            .script_calls()
            .map(|call| call.function.clone());
        Sighting {
            schedule: thread.schedule,
            addresses: frames.iter().map(|(frame, _)| frame.address).collect(),
            functions: frames.iter().map(own_function).chain(in_script).collect(),
            was_stopped: !thread.stopped.is_zero(),
            progress: None,
        }
    }

    /// `state` is the thread's present one, as `ps` shows it.
    fn progress_since(&self, before: &Sighting, state: char) -> Progress {
        let our_runs = if before.was_stopped {
            RUNS_FOR_A_STOP
        } else {
            0
        };
        let schedules = self.schedule.zip(before.schedule);
        let has_run = schedules.is_some_and(|(now, then)| now.runs > then.runs + our_runs);

        if state != 'R' && !has_run && self.addresses == before.addresses {
            Progress::Stuck
        } else if self.functions == before.functions && !self.functions.is_empty() {
            Progress::SamePlace
        } else {
            Progress::Moving
        }
    }
}

/// The threads of the latest dump, and how they have moved up to it.
#[derive(Default)]
pub struct History {
    threads: FxHashMap<Tid, Sighting>,
    /// By pid.
    tasks: FxHashMap<Tid, Counts>,
}

impl History {
    /// Compares a dump with those before it, and marks its threads and its groups of tasks.
    pub fn add(&mut self, dump: &mut Dump) {
        for dumped in &mut dump.processes {
            let counts = self.tasks.entry(dumped.process.pid()).or_default();
            counts.add(&mut dumped.tasks);
        }

        let earlier = std::mem::take(&mut self.threads);
        let processes = dump.processes.iter_mut();

        for thread in processes.flat_map(|process| &mut process.threads) {
            let mut sighting = Sighting::of(thread);
            if let Some(before) = earlier.get(&thread.tid) {
                let latest = sighting.progress_since(before, thread.state);
                sighting.progress = before.progress.max(Some(latest));
            }

            thread.is_stuck = sighting.progress.map(|most| most == Progress::Stuck);
            self.threads.insert(thread.tid, sighting);
        }
    }

    /// `None` for a thread that only the last dump has.
    pub fn progress(&self, tid: Tid) -> Option<Progress> {
        self.threads.get(&tid)?.progress
    }
}
