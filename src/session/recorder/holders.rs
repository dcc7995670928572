//! Telling from a tick's stacks and owner words who held each contended lock, and recording the
//! blame.

use super::account::Settlement;
use super::blame::{HolderStack, Sighting};
use super::emitter::Emitter;
use super::threads::Threads;
use crate::capture::Words;
use crate::inspect::Inspector;
use crate::inspect::wait::{Holder, OwnerField};
use crate::model::metric::LOCK_BLAME;
use crate::model::record::{Record, State};
use crate::model::{Nanos, StackId};
use crate::sys::Tid;
use rustc_hash::FxHashSet;

/// A thread's stack, with the watched owner words as they were at its instant.
struct StackWithWords {
    pid: Tid,
    tid: Tid,
    stack: StackId,
    words: Words,
}

/// Collects what one tick shows of the holders of locks.
#[derive(Default)]
pub struct HolderSearch {
    stacks: Vec<StackWithWords>,
    /// The threads that have run since the last look at them.
    have_run: FxHashSet<Tid>,
}

impl HolderSearch {
    /// `words` are the watched words as they were at the instant of the stack.
    pub fn add_stack(&mut self, pid: Tid, tid: Tid, stack: StackId, words: Words) {
        if !words.is_empty() {
            self.stacks.push(StackWithWords {
                pid,
                tid,
                stack,
                words,
            });
        }
    }

    pub fn mark_as_run(&mut self, tid: Tid) {
        self.have_run.insert(tid);
    }

    /// Tells the blame who held each lock in a tick that stands for the time `elapsed`. `watched`
    /// has the words of each process as they were when the tick began.
    pub fn end_tick(
        &mut self,
        watched: &[(Tid, Words)],
        elapsed: Nanos,
        threads: &Threads,
        emitter: &mut Emitter,
    ) {
        let now = emitter.now();
        let inspector = &mut emitter.inspector;
        let find_holders = |pid, field| self.find_holders(pid, field, watched, threads, inspector);
        emitter.blame.add_sightings(now, elapsed, find_holders);

        self.stacks.clear();
        self.have_run.clear();
    }

    fn find_holders(
        &self,
        pid: Tid,
        field: OwnerField,
        watched: &[(Tid, Words)],
        threads: &Threads,
        inspector: &mut Inspector,
    ) -> Sighting {
        if !inspector.follows(pid) {
            return Sighting::NotFollowed;
        }

        let mut holders = Vec::new();
        for seen in &self.stacks {
            if seen.pid == pid
                && let Some(value) = value_of(field, &seen.words)
                && inspector.is_holder(pid, seen.tid, value)
            {
                holders.push(HolderStack {
                    tid: seen.tid,
                    stack: seen.stack,
                });
            }
        }

        let first_words = watched.iter().find(|(of, _)| *of == pid);
        let first_value = first_words.and_then(|(_, words)| value_of(field, words));
        match first_value.and_then(|value| inspector.holder(pid, value)) {
            // A thread that has not run since the tick began is still where it was then.
            Some(Holder::Thread(tid)) if !self.have_run.contains(&tid) => {
                if let Some(thread) = threads.get(tid)
                    && let Some(stack) = thread.account.resting_stack()
                {
                    holders.push(HolderStack { tid, stack });
                }
            }
            Some(Holder::Gone(_)) if holders.is_empty() => return Sighting::NotFollowed,
            _ => {}
        }

        if holders.is_empty() {
            Sighting::Missed
        } else {
            Sighting::Caught(holders)
        }
    }
}

fn value_of(OwnerField(field): OwnerField, words: &Words) -> Option<u32> {
    let word = words.iter().find(|&&(address, _)| address == field);
    word.map(|&(_, value)| value)
}

/// Records how many threads have waited for each lock, and whose stacks that time is charged to.
pub fn record_blame(settlement: Settlement, threads: &mut Threads, emitter: &mut Emitter) {
    for (object, count) in emitter.blame.take_peaks() {
        emitter.records.push(Record::Waiters { object, count });
    }

    let now = emitter.now();
    for charge in emitter.blame.settle(now, settlement) {
        let row = threads.row_for(charge.pid, charge.tid, emitter);
        let stack = match charge.stack {
            Some(stack) => stack,
            None => emitter.remark_id("[holder unknown]"),
        };
        emitter.push(Record::Sample {
            metric: LOCK_BLAME,
            thread: row,
            stack,
            state: State::waiting_for(charge.lock),
            value: charge.length,
        });
    }
}
