//! Looking for deadlocks among the waits that the looks have found.

use super::Recorder;
use crate::inspect::deadlock::{self, Waiter};
use crate::inspect::wait::{Holder, Kind, Wait};
use crate::model::Nanos;
use crate::model::record::{Record, Stuck};
use crate::sys::Tid;

pub(super) fn can_be_deadlocked(wait: &Wait) -> bool {
    let has_holder = wait.object.kind.is_lock() || wait.object.kind == Kind::Join;
    (has_holder && !wait.timed) || wait.holder == Holder::Refused
}

impl Recorder {
    /// Among the threads that have waited for `at_least`.
    pub(super) fn find_deadlocks(&mut self, at_least: Nanos) {
        let now = self.books.now();
        let has_waited = |tid: &Tid| {
            let wait = self
                .threads
                .get(*tid)
                .and_then(|thread| thread.wait.as_ref());
            wait.is_some_and(|&(_, _, since)| now.saturating_sub(since) >= at_least)
        };
        let suspects: Vec<Tid> = self.suspects.iter().copied().filter(has_waited).collect();

        for &tid in &suspects {
            let Some(thread) = self.threads.get_mut(tid) else {
                continue;
            };
            if let Some((explainer, (wait, ..))) = self
                .explainers
                .get_mut(&thread.pid)
                .zip(thread.wait.as_mut())
            {
                explainer.refresh(wait);
            }
        }
        let waiters = suspects.iter().filter_map(|&tid| {
            let thread = self.threads.get(tid)?;
            Some(Waiter {
                process: self.explainers.get(&thread.pid)?.process(),
                tid,
                wait: &thread.wait.as_ref()?.0,
            })
        });

        for cycle in deadlock::find(&waiters.collect::<Vec<_>>()) {
            if self.deadlocks.insert(cycle.clone()) {
                let stuck = cycle
                    .iter()
                    .filter_map(|&tid| self.describe_stuck(tid))
                    .collect();
                self.books.records.push(Record::Deadlock(stuck));
            }
        }
    }

    fn describe_stuck(&mut self, tid: Tid) -> Option<Stuck> {
        let row = self.threads.own_row(tid, &mut self.books)?;
        let (wait, stack, _) = self.threads.get(tid)?.wait.as_ref()?;
        Some(Stuck {
            thread: row,
            stack: *stack,
            description: wait.describe(|tid| self.threads.name_of(tid)),
        })
    }
}
