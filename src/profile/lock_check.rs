//! What `--lock-check` has found.

use super::{Invalid, Profile, check};
use crate::model::ObjectId;
use crate::model::lock::{Counts, Edge};
use std::collections::BTreeMap;

const MAX_GAPS: usize = 16;

#[derive(Clone, Default)]
pub struct LockCheck {
    /// The cycles that can deadlock. Each has at least two edges.
    pub cycles: Vec<Vec<Edge>>,
    /// Those of the profile's time.
    pub counts: BTreeMap<ObjectId, Counts>,
    /// Why something may have been missed. Each goes on from a mention of the locks.
    pub gaps: Vec<String>,
}

impl Profile {
    fn lock_check_mut(&mut self) -> Result<&mut LockCheck, Invalid> {
        self.lock_check.as_mut().ok_or(Invalid)
    }

    pub(super) fn add_lock_gap(&mut self, why: String) -> Result<(), Invalid> {
        let gaps = &mut self.lock_check_mut()?.gaps;
        if gaps.len() < MAX_GAPS && !gaps.contains(&why) {
            gaps.push(why.clone());
            self.quality.notes.push(format!("locks: {why}"));
        }
        Ok(())
    }

    pub(super) fn add_lock_order(&mut self, cycle: Vec<Edge>) -> Result<(), Invalid> {
        check(cycle.len() >= 2)?;
        for edge in &cycle {
            check(self.waits.objects.has(edge.held) && self.waits.objects.has(edge.taken))?;
            check(self.threads.has(edge.site.thread) && self.code.stacks.has(edge.site.stack))?;
        }
        self.lock_check_mut()?.cycles.push(cycle);
        Ok(())
    }

    pub(super) fn add_lock_counts(&mut self, all: Vec<(ObjectId, Counts)>) -> Result<(), Invalid> {
        check(all.iter().all(|&(lock, _)| self.waits.objects.has(lock)))?;
        let is_in_window = self.clock.is_in_window();

        let sums = &mut self.lock_check_mut()?.counts;
        for (lock, counts) in all.into_iter().filter(|_| is_in_window) {
            sums.entry(lock).or_default().add(&counts);
        }
        Ok(())
    }
}
