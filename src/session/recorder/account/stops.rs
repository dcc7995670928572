//! The time that our own stops cost a thread, and its waits for a CPU around them.

use super::steal::weight_of_stop;
use super::timer::{BOOKING_LAG, Timer};
use super::{Account, Look};
use crate::model::{Nanos, StackId};
use crate::session::observation::{Purpose, Spacing};

/// What is known of the wait for a CPU with which a thread goes on after a stop.
pub(super) struct Release {
    at: Nanos,
    /// Its length, if it was over at once.
    known: Option<Nanos>,
    /// How many looks have found the thread still waiting, and how far into the wait the last came.
    looks: u64,
    least: Nanos,
}

impl Account {
    /// Notes that we have held the thread for a sample. It stays in this stack until it runs again.
    /// Before the stop it was `displaced` from its CPU by our tick, which no other tick can find.
    pub fn add_stop(&mut self, stack: StackId, at: Nanos, length: Nanos, displaced: Nanos) {
        self.stopped_in = Some(stack);
        if self.sleep.is_none()
            && let Some(timer) = &mut self.timer
        {
            self.release = Some(Release {
                at: at + length,
                known: None,
                looks: 0,
                least: 0,
            });
            self.steal.held += length;
            timer.add_stop(length);
            timer.add_wake_up(displaced);
            self.pools.held.add_exact(stack, at, length + displaced);
            self.pools
                .stolen
                .add_sample(stack, at, weight_of_stop(length));
        }
    }

    /// Whether a thread gets its CPU back at once depends on how long it had run, and so on where it
    /// was stopped. An estimate from other stops would move time from one function to another.
    pub fn note_wait_after_stop(&mut self, known: Option<Nanos>) {
        if let Some(release) = &mut self.release {
            release.known = known;
        }
    }

    /// Notes that we have held the thread in its sleep, after which it runs to restart its call.
    pub fn add_stop_in_sleep(&mut self, stack: StackId, length: Nanos) {
        self.pools.held_asleep += length;
        self.pools.restarted_in = Some(stack);
    }

    /// To be called after each stop, with the [`super::MachineSteal::ratio`].
    pub fn note_steal(&mut self, ratio: f64) {
        self.steal.ratio = ratio;
    }

    /// A thread that we let go has to be given a CPU again. That wait begins right after a look, so
    /// the looks are no fair samples of it, and it is placed by its own length once it is over.
    pub(super) fn place_wait_after_stop(&mut self, timer: &mut Timer, look: Look, at: Nanos) {
        let (Some(mut release), Some(stack)) = (self.release.take(), self.stopped_in) else {
            return;
        };

        if let Look::Unchanged = look {
            release.least = at.saturating_sub(release.at);
            if release.least < BOOKING_LAG {
                release.looks += 1;
                self.release = Some(release);
            } else {
                // The timer hands out so long a wait while it lasts, and then it needs samples.
                self.add_sample(stack, at, release.looks, Purpose::Queued);
            }
            return;
        }

        let estimate = || timer.first_wait(release.least, &mut self.wait_after_stop);
        let waited = release.known.unwrap_or_else(estimate);
        let waited = waited.min(timer.pending().queued);
        timer.add_wake_up(waited);
        if release.looks == 0 {
            self.steal.wait_after_stop = waited;
        }
        let waited = self.set_aside_unwatched(waited);
        self.pools.held.add_exact(stack, at, waited);
    }

    /// A thread that has not run since we stopped it waits for a CPU in the stack of that stop. It
    /// may be the hypervisor that keeps the CPU from it.
    pub(super) fn count_runnable_look(&mut self, look: Look, at: Nanos, spacing: Spacing) {
        self.pools.runnable_looks += 1;
        match (look, self.stopped_in) {
            (Look::Unchanged, Some(stack)) => {
                if self.release.is_none() {
                    self.add_sample(stack, at, 1, Purpose::Queued);
                }
                self.pools.stolen.add_sample(stack, at, spacing.looks);
            }
            _ => self.stopped_in = None,
        }
    }
}
