//! The clock of a run, and the window of time that a profile counts.

use super::{Invalid, MAX_TOTAL, check};
use crate::model::Micros;
use std::ops::Range;

#[derive(Clone)]
pub(super) struct Clock {
    pub now: Micros,
    /// Only what falls in this time is counted.
    pub window: Range<Micros>,
}

impl Clock {
    pub fn new(window: Range<Micros>) -> Clock {
        Clock { now: 0, window }
    }

    pub fn advance(&mut self, elapsed: Micros) -> Result<(), Invalid> {
        let later = self.now.checked_add(elapsed).ok_or(Invalid)?;
        check(later < MAX_TOTAL)?;
        self.now = later;
        Ok(())
    }

    /// The moment that lies `ago` before now.
    pub fn before(&self, ago: Micros) -> Result<Micros, Invalid> {
        self.now.checked_sub(ago).ok_or(Invalid)
    }

    /// The part of `time` that is in the window. It may be empty, but never runs backwards.
    pub fn clip(&self, time: Range<Micros>) -> Range<Micros> {
        let start = time.start.max(self.window.start);
        let end = time.end.min(self.window.end).max(start);
        start..end
    }

    /// Whether a record of the moment `at` counts. A record tells of the time that has led up to
    /// it, so the window's end is included, and its start is not, unless that is the run's start.
    pub fn counts(&self, at: Micros) -> bool {
        (self.window.start < at || self.window.start == 0) && at <= self.window.end
    }

    pub fn is_in_window(&self) -> bool {
        self.counts(self.now)
    }

    /// Returns `amount` if a record counts now, and otherwise zero.
    pub fn if_in_window<T: Default>(&self, amount: T) -> T {
        if self.is_in_window() {
            amount
        } else {
            T::default()
        }
    }
}
