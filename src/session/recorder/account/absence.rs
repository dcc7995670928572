//! The times in which no tick came, though one was due.
//!
//! Whatever keeps us from a CPU often keeps the target's threads waiting too. No look finds such a
//! wait, and the samples of other times cannot speak for it, so it gets no stack.

use crate::model::{MILLISECOND, Nanos};
use crate::session::observation::Spacing;
use std::ops::Range;

/// The time between two ticks is an absence if it is longer than both of these.
const LEAST_TICKS: u64 = 6;
const LEAST_LENGTH: Nanos = 30 * MILLISECOND;

/// Our latest absence.
#[derive(Clone, Default)]
pub struct Absence(Range<Nanos>);

impl Absence {
    pub fn add_tick(&mut self, since_last: Range<Nanos>, spacing: Spacing) {
        let length = since_last.end - since_last.start;
        if length > LEAST_LENGTH.max(LEAST_TICKS * spacing.looks) {
            self.0 = since_last;
        }
    }

    /// The part of the absence that lies after this moment.
    pub(super) fn after(&self, moment: Nanos) -> Unwatched {
        Unwatched(self.0.end.saturating_sub(moment.max(self.0.start)))
    }
}

/// How much of one thread's latest waits for a CPU may have passed in our absence.
#[derive(Default)]
pub(super) struct Unwatched(Nanos);

impl Unwatched {
    /// The part of a wait that is taken to be unwatched. A short wait is left to the samples.
    pub fn take(&mut self, wait: Nanos) -> Nanos {
        let taken = if wait > LEAST_LENGTH {
            wait.min(self.0)
        } else {
            0
        };
        self.0 -= taken;
        taken
    }
}
