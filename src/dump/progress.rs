//! Telling, over several dumps, the threads that are stuck from those that move.

use super::{Dump, Thread};
use crate::sys::Tid;
use crate::target::thread::Schedule;
use rustc_hash::FxHashMap;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Progress {
    /// It has not run at all.
    Stuck,
    /// It has run, and was in the same functions each time: a loop, which may be a healthy one.
    SamePlace,
    Moving,
}

struct Seen {
    schedule: Option<Schedule>,
    addresses: Vec<u64>,
    functions: Vec<Option<String>>,
    /// Our own stop made it run.
    was_stopped: bool,
    progress: Option<Progress>,
}

impl Seen {
    fn of(thread: &Thread) -> Seen {
        Seen {
            schedule: thread.schedule,
            addresses: thread
                .frames
                .iter()
                .map(|(frame, _)| frame.address)
                .collect(),
            functions: thread
                .frames
                .iter()
                .map(|(_, resolved)| resolved.calls.last().and_then(|call| call.function.clone()))
                .collect(),
            was_stopped: !thread.stopped.is_zero(),
            progress: None,
        }
    }

    fn progress_since(&self, before: &Seen, is_blocked: bool) -> Progress {
        let our_runs = if before.was_stopped { 2 } else { 0 };
        let has_run = self
            .schedule
            .zip(before.schedule)
            .is_some_and(|(now, then)| now.runs > then.runs + our_runs);
        match () {
            _ if is_blocked && !has_run && self.addresses == before.addresses => Progress::Stuck,
            _ if self.functions == before.functions && !self.functions.is_empty() => {
                Progress::SamePlace
            }
            _ => Progress::Moving,
        }
    }
}

#[derive(Default)]
pub struct History(FxHashMap<Tid, Seen>);

impl History {
    /// Compares a dump with those before it, and marks its threads.
    pub fn add(&mut self, dump: &mut Dump) {
        let before = std::mem::take(&mut self.0);
        for thread in dump
            .processes
            .iter_mut()
            .flat_map(|process| &mut process.threads)
        {
            let mut seen = Seen::of(thread);
            seen.progress = before.get(&thread.tid).and_then(|before| {
                before
                    .progress
                    .max(Some(seen.progress_since(before, thread.state != 'R')))
            });
            thread.is_stuck = seen.progress.map(|progress| progress == Progress::Stuck);
            self.0.insert(thread.tid, seen);
        }
    }

    /// `None` for a thread that only the last dump has.
    pub fn progress(&self, tid: Tid) -> Option<Progress> {
        self.0.get(&tid)?.progress
    }
}
