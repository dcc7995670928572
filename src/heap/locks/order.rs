//! Which cycles among the orders of locks are reported, and when.

use super::search::Search;
use super::takings::{LockId, Step, Takings};
use crate::heap::misuse::MAX_REPORTS;
use crate::sys::Tid;
use rustc_hash::FxHashSet;

/// So many cycles can wait to be reported.
const MAX_PENDING: usize = 1000;

/// A cycle that is not reported yet. A thread of it may have held another step's outer lock since before
/// the attach, which shows only when it releases that.
struct Pending {
    steps: Vec<Step>,
    /// The position in the ring at which no thread was seen to hold such a lock.
    clear_at: Option<u64>,
}

#[derive(Default)]
pub struct Orders {
    pub takings: Takings,
    /// The takings up to this number have been searched from.
    searched: u64,
    pending: Vec<Pending>,
    reported_locks: FxHashSet<Vec<LockId>>,
    reported_stacks: FxHashSet<Vec<u32>>,
    pub has_given_up: bool,
}

impl Orders {
    /// The cycles that are now sure. Each set of locks is given once, and so is each set of stacks.
    ///
    /// The records before the position `tail` have been added. `may_hold` looks whether a thread holds
    /// the lock with a key, and `head` gives the position of the next record.
    pub fn new_cycles(
        &mut self,
        tail: u64,
        may_hold: impl Fn(Tid, u64) -> bool,
        head: impl Fn() -> u64,
    ) -> Vec<Vec<Step>> {
        self.search();

        let mut cycles = Vec::new();
        for mut pending in std::mem::take(&mut self.pending) {
            if !self.takings.can_all_coincide(&pending.steps) || !self.is_news(&pending.steps) {
                continue;
            }

            let doubts = self.takings.doubts(&pending.steps);
            if doubts.is_empty() || pending.clear_at.is_some_and(|it| it <= tail) {
                let (locks, stacks) = identity(&pending.steps);
                self.reported_locks.insert(locks);
                self.reported_stacks.insert(stacks);
                cycles.push(pending.steps);
                continue;
            }

            if pending.clear_at.is_none() && !doubts.iter().any(|&(tid, key)| may_hold(tid, key)) {
                pending.clear_at = Some(head());
            }
            self.pending.push(pending);
        }
        cycles
    }

    pub fn has_pending(&self) -> bool {
        !self.pending.is_empty()
    }

    fn search(&mut self) {
        if self.searched == self.takings.count {
            return;
        }

        let mut search = Search::new(&self.takings);
        let mut found = search.run(self.searched);
        self.has_given_up |= search.has_given_up;
        self.searched = self.takings.count;
        self.takings.forget_ended_lives();

        found.retain(|steps| self.is_news(steps));
        let found = found.into_iter().take(MAX_PENDING - self.pending.len());
        self.pending.extend(found.map(|steps| Pending {
            steps,
            clear_at: None,
        }));
    }

    fn is_news(&self, cycle: &[Step]) -> bool {
        let (locks, stacks) = identity(cycle);
        self.reported_locks.len() < MAX_REPORTS
            && !self.reported_locks.contains(&locks)
            && !self.reported_stacks.contains(&stacks)
    }
}

/// The locks of a cycle and its stacks, each as a set.
fn identity(cycle: &[Step]) -> (Vec<LockId>, Vec<u32>) {
    let mut locks = Vec::from_iter(cycle.iter().map(|step| step.held.lock));
    let mut stacks = Vec::from_iter(cycle.iter().map(|step| step.taking.site.stack));
    locks.sort_unstable();
    stacks.sort_unstable();
    stacks.dedup();
    (locks, stacks)
}
