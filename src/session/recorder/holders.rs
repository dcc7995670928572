//! Telling from a tick's stacks, owner words and guards who held each contended lock, and recording the
//! blame.

use super::account::Settlement;
use super::blame::{HolderStack, Sighting};
use super::emitter::Emitter;
use super::sleepers::{Holding, Sleepers};
use super::threads::Threads;
use crate::capture::Words;
use crate::inspect::Inspector;
use crate::inspect::likely::Claims;
use crate::inspect::wait::{Holder, Object, OwnerField};
use crate::model::metric::LOCK_BLAME;
use crate::model::record::{LocationRecord, Record, State};
use crate::model::{Nanos, StackId};
use crate::session::observation::Tick;
use crate::sys::Tid;
use rustc_hash::{FxHashMap, FxHashSet};

pub const UNKNOWN_HOLDER: &str = "[holder unknown]";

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
    /// The running threads that have been sampled with guards.
    guarded: Vec<(Tid, Holding)>,
    pub sleepers: Sleepers,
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

    pub fn add_guards(&mut self, tid: Tid, holding: Holding) {
        self.guarded.push((tid, holding));
    }

    pub fn mark_as_run(&mut self, tid: Tid) {
        self.have_run.insert(tid);
    }

    /// Tells the blame who held each lock in a tick that stands for the time `elapsed`.
    pub fn end_tick(
        &mut self,
        tick: &Tick,
        elapsed: Nanos,
        threads: &Threads,
        emitter: &mut Emitter,
    ) {
        let now = emitter.now();
        let inspector = &mut emitter.inspector;
        let following = &mut emitter.following;
        let mut claims: FxHashMap<Tid, Claims> = FxHashMap::default();

        emitter
            .blame
            .add_sightings(now, elapsed, tick.has_wakings, |lock| {
                let pid = lock.pid;
                let named = match lock.owner_field {
                    Some(field) => self.find_holders(pid, field, &tick.watched, threads, inspector),
                    None => Sighting::Guarded(Vec::new()),
                };
                let (Some(guarded), Sighting::Missed | Sighting::Guarded(_)) =
                    (&lock.guarded, &named)
                else {
                    return named;
                };

                let claims = claims.entry(pid).or_insert_with(|| {
                    following.spend(|| self.sleepers.read_more(pid, inspector));
                    self.sleepers.claims(pid)
                });
                Sighting::Guarded(self.find_guarded(pid, guarded, claims))
            });

        self.stacks.clear();
        self.have_run.clear();
        self.guarded.clear();
    }

    /// A lock can change hands between two samples, but sleepers that claim it together conflict.
    fn find_guarded(&self, pid: Tid, lock: &Object, of_sleepers: &Claims) -> Vec<HolderStack> {
        let sleeping = of_sleepers
            .on(lock)
            .into_iter()
            .flat_map(|likely| likely.holders);
        let sleeping = sleeping.filter_map(|(tid, _)| Some((tid, self.sleepers.get(tid)?)));

        let holds = |it: &Holding| it.pid == pid && it.guards.iter().any(|guard| guard.holds(lock));
        let running = self.guarded.iter().filter(|(_, holding)| holds(holding));
        let all = sleeping.chain(running.map(|(tid, holding)| (*tid, holding)));
        all.map(|(tid, holding)| HolderStack::likely(pid, tid, holding.stack))
            .collect()
    }

    /// `watched` has the words of each process as they were when the tick began.
    fn find_holders(
        &self,
        pid: Tid,
        field: OwnerField,
        watched: &[(Tid, Words)],
        threads: &Threads,
        inspector: &mut Inspector,
    ) -> Sighting {
        if !inspector.follows(pid) {
            return Sighting::Guarded(Vec::new());
        }

        let mut holders = Vec::new();
        for seen in &self.stacks {
            if seen.pid == pid
                && let Some(value) = value_of(field, &seen.words)
                && inspector.is_holder(pid, seen.tid, field, value)
            {
                holders.push(HolderStack::named(pid, seen.tid, seen.stack));
            }
        }

        let first_words = watched.iter().find(|(of, _)| *of == pid);
        let first_value = first_words.and_then(|(_, words)| value_of(field, words));
        match first_value.and_then(|value| inspector.holder(pid, field, value)) {
            // A thread that has not run since the tick began is still where it was then.
            Some(Holder::Thread(tid)) if !self.have_run.contains(&tid) => {
                if let Some(thread) = threads.get(tid)
                    && let Some(stack) = thread.account.resting_stack()
                {
                    holders.push(HolderStack::named(pid, tid, stack));
                }
            }
            Some(Holder::Gone(_)) if holders.is_empty() => return Sighting::Guarded(Vec::new()),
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
            Some(stack) if charge.is_likely => {
                emitter.marked_id(LocationRecord::LIKELY_HOLDER, stack)
            }
            Some(stack) => stack,
            None => emitter.remark_id(UNKNOWN_HOLDER),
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
