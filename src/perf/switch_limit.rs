//! When a feed stops recording context switches for a while.
//!
//! Each record delays the switch that it tells of. So when the records come too fast, recording
//! pauses, and is tried again later.

use crate::model::{MILLISECOND, Nanos, SECOND};

/// The most records that one CPU may make in a second. A switch makes up to two.
const MAX_RECORDS_PER_SECOND: u64 = 60_000;
/// The rate is measured over windows of at least this length.
pub const WINDOW: Nanos = 50 * MILLISECOND;
/// Each pause is twice as long as the one before, from the first to the longest.
const FIRST_PAUSE: Nanos = SECOND;
const LONGEST_PAUSE: Nanos = 30 * SECOND;

pub struct SwitchLimit {
    paused_until: Option<Nanos>,
    next_pause: Nanos,
}

/// Whether a CPU that has made this many records in a window of this length makes too many.
pub fn is_exceeded(records: u64, elapsed: Nanos) -> bool {
    records * SECOND / elapsed.max(WINDOW) > MAX_RECORDS_PER_SECOND
}

impl SwitchLimit {
    pub fn new() -> SwitchLimit {
        SwitchLimit {
            paused_until: None,
            next_pause: FIRST_PAUSE,
        }
    }

    pub fn is_paused(&self) -> bool {
        self.paused_until.is_some()
    }

    /// Starts a pause if there were too many records, or ends one whose time is up.
    pub fn update(&mut self, now: Nanos, has_too_many: bool) {
        match self.paused_until {
            None if has_too_many => {
                let milliseconds = self.next_pause / MILLISECOND;
                log::debug!("switches come too fast, and are not recorded for {milliseconds} ms");

                self.paused_until = Some(now + self.next_pause);
                self.next_pause = LONGEST_PAUSE.min(2 * self.next_pause);
            }
            Some(until) if now >= until => self.paused_until = None,
            _ => {}
        }
    }
}
