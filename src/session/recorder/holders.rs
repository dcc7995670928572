//! Telling from a tick's stacks and owner words who held each contended lock, and recording the
//! blame.

use super::Recorder;
use super::blame::{Charge, Contended, Sighting};
use crate::capture::Words;
use crate::inspect::wait::{Holder, OwnerField};
use crate::model::metric::LOCK_BLAME;
use crate::model::record::{Record, State};
use crate::model::{Nanos, StackId};
use crate::sys::Tid;

/// A stack, with the watched words as they were at its instant.
pub(super) struct Sighted {
    pub pid: Tid,
    pub tid: Tid,
    pub stack: StackId,
    pub words: Words,
}

impl Recorder {
    pub(super) fn add_sighted(&mut self, sighted: Sighted) {
        if !sighted.words.is_empty() {
            self.sighted.push(sighted);
        }
    }

    pub(super) fn sight_holders(&mut self, watched: &[(Tid, Words)], elapsed: Nanos) {
        let value_in = |words: &Words, address| {
            words
                .iter()
                .find(|&&(at, _)| at == address)
                .map(|&(_, value)| value)
        };
        let sight = |lock: &Contended, OwnerField(address)| {
            let Some(explainer) = self.explainers.get_mut(&lock.pid) else {
                return Sighting::Foreign;
            };

            let holds = |sighted: &&Sighted| {
                let owner = value_in(&sighted.words, address).and_then(OwnerField::owner);
                sighted.pid == lock.pid
                    && owner.is_some_and(|owner| explainer.own_id(sighted.tid) == Some(owner))
            };
            let mut holders: Vec<(Tid, StackId)> = self
                .sighted
                .iter()
                .filter(holds)
                .map(|it| (it.tid, it.stack))
                .collect();

            // A thread that has not run since the tick began is still where it was then.
            let at_first = watched
                .iter()
                .find(|(pid, _)| *pid == lock.pid)
                .and_then(|(_, words)| value_in(words, address));
            match at_first.map(|value| explainer.holder(Some(value), false)) {
                Some(Holder::Thread(tid)) if !self.moved.contains(&tid) => {
                    let stack = self
                        .threads
                        .get(tid)
                        .and_then(|thread| thread.account.resting_stack());
                    holders.extend(stack.map(|stack| (tid, stack)));
                }
                Some(Holder::Gone(_)) if holders.is_empty() => return Sighting::Foreign,
                _ => {}
            }
            if holders.is_empty() {
                Sighting::Missed
            } else {
                Sighting::Caught(holders)
            }
        };

        let now = self.books.now();
        self.books.blame.sight(now, elapsed, sight);
        self.sighted.clear();
        self.moved.clear();
    }

    pub(super) fn settle_blame(&mut self, is_final: bool) {
        let (now, books) = (self.books.now(), &mut self.books);
        books.records.extend(
            books
                .blame
                .take_peaks()
                .map(|(object, count)| Record::Waiters { object, count }),
        );

        for Charge {
            lock,
            pid,
            tid,
            stack,
            microseconds,
        } in books.blame.settle(now, is_final)
        {
            let row = self.threads.row_for(pid, tid, books);
            let stack = stack.unwrap_or_else(|| books.remark("[holder unknown]"));
            books.records.push(Record::Sample {
                metric: LOCK_BLAME,
                thread: row,
                stack,
                state: State::waiting_for(lock),
                value: microseconds,
            });
        }
    }
}
