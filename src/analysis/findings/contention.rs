//! Contended locks, and the code that is to blame for them.

use super::slow::MIN_LOCK_WAITERS;
use super::{Finder, Finding, FindingKind, Subject};
use crate::analysis::activity::Activity;
use crate::analysis::clues::Clue;
use crate::analysis::locks::{self, Lock};
use crate::analysis::sums::ranked;
use crate::model::{ObjectId, StackId};

/// How many of a lock's stacks are merged to find the code to blame.
const MAX_LOCK_STACKS: usize = 200;
/// A chain of holders is followed through at most so many locks.
const MAX_CHAIN: usize = 4;

impl Finder<'_> {
    fn is_in_deadlock(&self, lock: ObjectId) -> bool {
        let profile = self.profile;
        let stuck = profile.waits.stuck();
        stuck
            .filter_map(|stuck| profile.threads[stuck.thread].last)
            .any(|cell| profile.cells[cell].state.object() == Some(lock))
    }

    /// The lock with the longest wait, apart from those in a deadlock.
    pub(super) fn contended_lock(&self) -> Option<Finding> {
        let is_contended = |lock: &&Lock| {
            lock.mean_waiters >= MIN_LOCK_WAITERS && !self.is_in_deadlock(lock.object)
        };
        let mut cells = self.case.cells.to_vec();
        cells.retain(|&cell| !self.is_of_tasks(cell));
        let locks = locks::locks(self.profile, &cells);
        let lock = locks.iter().find(is_contended)?;

        let waiters = lock.mean_waiters;
        let chain = self.chain_from(lock, &locks);
        let name = self.lock_name(lock);
        let wait = if lock.spin_us > lock.wait_us / 2 {
            "spin"
        } else {
            "wait"
        };
        let (text, stack) = match chain[..] {
            [] => {
                let stack = self.heaviest_stack(&lock.waiters)?;
                let place = self.describe_place(stack);
                let text = match self.profile.waits.objects[lock.object].kind {
                    kind if kind.is_spinning() => {
                        format!("{waiters:.1} threads spin for a lock in {place}")
                    }
                    _ => format!(
                        "{waiters:.1} threads {wait} for {name} in {place}, and its holder is unknown"
                    ),
                };
                (text, stack)
            }
            [(_, stack)] => {
                let held = self.describe_holder(stack);
                (
                    format!("{waiters:.1} threads {wait} for {name}, {held}"),
                    stack,
                )
            }
            [.., (_, stack)] => {
                let link = |&(lock, stack): &(&Lock, StackId)| {
                    format!("{}, {}", self.lock_name(lock), self.describe_holder(stack))
                };
                let code = &self.profile.code;
                let is_likely = chain.iter().any(|&(_, it)| code.is_of_likely_holder(it));
                let likely = if is_likely { "likely " } else { "" };
                let links = Vec::from_iter(chain.iter().map(link)).join(", which waits for ");
                let place = self.describe_place(stack);
                (
                    format!(
                        "{waiters:.1} threads are {likely}held up by {place}: they wait for {links}"
                    ),
                    stack,
                )
            }
        };

        let mut finding = Finding::new(FindingKind::Lock, text);
        finding.stack = Some(stack);
        Some(finding.about(Subject::Lock(lock.object)))
    }

    pub(super) fn lock_name(&self, lock: &Lock) -> String {
        self.profile.waits.objects[lock.object].name_or_title()
    }

    /// "held in flush at log.c:41", for a blamed stack.
    pub(super) fn describe_holder(&self, stack: StackId) -> String {
        let held = self.profile.code.how_held(stack);
        format!("{held} in {}", self.describe_place(stack))
    }

    /// A lock with the stack that is most to blame for it, then the lock that this stack waits for,
    /// and so on for as long as the holders are known.
    fn chain_from<'l>(&self, first: &'l Lock, all: &'l [Lock]) -> Vec<(&'l Lock, StackId)> {
        let code = &self.profile.code;
        let mut chain: Vec<(&Lock, StackId)> = Vec::new();
        let mut next = Some(first);

        while chain.len() < MAX_CHAIN
            && let Some(lock) = next
            && let Some(stack) = self.heaviest_stack(&lock.holders)
            && !code.is_remark(stack)
        {
            chain.push((lock, stack));

            // The stack of a likely holder has one more frame at its root.
            let frames = |stack| {
                code.stack_and_callers(stack)
                    .map(|it| code.stacks[it].location)
            };
            let is_same = |&(waiter, _): &(StackId, u64)| {
                frames(waiter)
                    .zip(frames(stack))
                    .all(|(one, other)| one == other)
            };
            let is_new = |lock: &&Lock| chain.iter().all(|(known, _)| known.object != lock.object);
            let is_awaited = |lock: &&Lock| lock.waiters.iter().take(MAX_LOCK_STACKS).any(is_same);
            next = all.iter().filter(is_new).find(is_awaited);
        }
        chain
    }

    /// The heaviest stack of the heaviest place. `stacks` have the heaviest first.
    fn heaviest_stack(&self, stacks: &[(StackId, u64)]) -> Option<StackId> {
        let stacks = stacks.iter().take(MAX_LOCK_STACKS);
        let key = |stack| self.place(stack).key();
        let places = ranked(stacks.clone().map(|&(stack, time)| (key(stack), time)));
        let (heaviest, _) = places.first()?;
        stacks
            .map(|&(stack, _)| stack)
            .find(|&stack| key(stack) == *heaviest)
    }

    /// Waits in one place, for many locks or for ones that we cannot tell apart.
    pub(super) fn contended_place(&self) -> Option<Finding> {
        let mut spots = self.spots.iter();
        let spot = spots.find(|spot| {
            let row = spot.cell.thread;
            let is_thread = self.profile.tasks.runtime_of_row(row).is_none();
            spot.activity == Activity::Lock && is_thread && !self.is_deadlocked(row)
        })?;
        let waiters = self.mean_threads(spot.time);
        if waiters < MIN_LOCK_WAITERS {
            return None;
        }

        let lock = match self.activities.clue(spot.cell.stack) {
            Some(Clue::Lock(lock)) => lock.title(),
            _ => "locks",
        };
        let place = spot.place.describe(self.profile);
        let text = format!("{waiters:.1} threads wait for {lock} in {place}");
        Some(Finding::new(FindingKind::Lock, text).at(spot.cell.thread, spot.cell.stack))
    }
}
