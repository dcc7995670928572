//! The time that our own stops cost a thread, and its waits for a CPU around them.

use super::steal::weight_of_stop;
use super::timer::Timer;
use super::{Account, Look};
use crate::model::{Nanos, StackId};
use crate::session::observation::{Purpose, Spacing};

impl Account {
    /// Notes that we have held the thread for a sample. It stays in this stack until it runs again.
    /// Before the stop it was `displaced` from its CPU by our tick, which no other tick can find.
    pub fn add_stop(&mut self, stack: StackId, at: Nanos, length: Nanos, displaced: Nanos) {
        self.stopped_in = Some(stack);
        if self.sleep.is_none()
            && let Some(timer) = &mut self.timer
        {
            self.is_just_released = true;
            self.steal.held += length;
            timer.add_stop(length);
            timer.add_wake_up(displaced);
            self.pools.held.add_exact(stack, at, length + displaced);
            self.pools
                .stolen
                .add_sample(stack, at, weight_of_stop(length));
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
    /// unless it lasts until the next, no sample can fall in it.
    pub(super) fn place_wait_after_stop(&mut self, timer: &mut Timer, look: Look, at: Nanos) {
        if std::mem::take(&mut self.is_just_released)
            && !matches!(look, Look::Unchanged)
            && let Some(stack) = self.stopped_in
        {
            let waited = timer.first_wake_up(0, None, &mut self.wait_after_stop);
            timer.add_wake_up(waited);
            self.steal.wait_after_stop = waited;
            let waited = self.set_aside_unwatched(waited);
            self.pools.held.add_exact(stack, at, waited);
        }
    }

    /// A thread that has not run since we stopped it waits for a CPU in the stack of that stop. It
    /// may be the hypervisor that keeps the CPU from it.
    pub(super) fn count_runnable_look(&mut self, look: Look, at: Nanos, spacing: Spacing) {
        self.pools.runnable_looks += 1;
        match (look, self.stopped_in) {
            (Look::Unchanged, Some(stack)) => {
                self.add_sample(stack, at, 1, Purpose::Queued);
                self.pools.stolen.add_sample(stack, at, spacing.looks);
            }
            _ => self.stopped_in = None,
        }
    }
}
