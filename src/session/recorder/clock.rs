//! The run's clock. It has whole microseconds since the run began, and moves only at a tick or over
//! a gap. A record gives a moment as `ago`, which is its distance back from this clock.

use crate::model::{MICROSECOND, Micros, Nanos};

pub struct RunClock {
    /// When the run began, on the system's clock.
    start: Nanos,
    /// Where the clock stands, and where it stood at the end of the last gap.
    position: Micros,
    resumed: Micros,
}

impl RunClock {
    pub fn new(start: Nanos) -> RunClock {
        RunClock {
            start,
            position: 0,
            resumed: 0,
        }
    }

    /// The moment that the clock stands at, on the system's clock.
    pub fn now(&self) -> Nanos {
        self.start + self.position * MICROSECOND
    }

    pub fn elapsed(&self) -> Nanos {
        self.position * MICROSECOND
    }

    /// When the run began, or went on after its last gap.
    pub fn resumed_at(&self) -> Nanos {
        self.start + self.resumed * MICROSECOND
    }

    /// For how long the run has gone on without a gap.
    pub fn since_resumed(&self) -> Micros {
        self.position - self.resumed
    }

    /// How long ago a moment was. One outside the time since the last gap counts as the nearer end
    /// of that time.
    pub fn ago(&self, at: Nanos) -> Micros {
        self.position - self.since_start(at).clamp(self.resumed, self.position)
    }

    pub fn since_start(&self, at: Nanos) -> Micros {
        at.saturating_sub(self.start) / MICROSECOND
    }

    /// Moves the clock forward to a moment, and returns by how much.
    pub fn advance_to(&mut self, at: Nanos) -> Micros {
        let elapsed = at.saturating_sub(self.now()) / MICROSECOND;
        self.position += elapsed;
        elapsed
    }

    /// Notes that a gap ends where the clock stands.
    pub fn resume(&mut self) {
        self.resumed = self.position;
    }
}

pub fn round_to_micros(length: Nanos) -> Micros {
    (length + MICROSECOND / 2) / MICROSECOND
}
