//! Telling time on a CPU from time spent waiting for one.

use crate::target::thread::Schedule;

/// Decides whether a sample of a runnable thread counts as running or as waiting for a CPU.
///
/// Nothing tells which it is at one instant, but the scheduler tells how the thread's recent time was divided.
#[derive(Default)]
pub struct QueueShare {
    before: Option<Schedule>,
    running: f64,
    queued: f64,
    owed: f64,
}

impl QueueShare {
    pub fn observe(&mut self, schedule: Option<Schedule>) {
        let Some(now) = schedule else { return };
        // At first sight, the thread's whole life is the best guess, and should fade as fast as one tick would.
        let before = self.before.replace(now).unwrap_or_default();
        let (running, queued) = (
            now.running_ns.saturating_sub(before.running_ns) as f64,
            now.queued_ns.saturating_sub(before.queued_ns) as f64,
        );
        let scale = if before.runs == 0 { 1e6 / (running + queued).max(1e6) } else { 1.0 };
        (self.running, self.queued) = (0.75 * self.running + scale * running, 0.75 * self.queued + scale * queued);
    }

    /// The samples of a thread that is waking are the first to count as queued. The share stays the scheduler's.
    pub fn is_queued(&mut self, is_waking: bool) -> bool {
        self.owed += self.queued / (self.running + self.queued).max(1.0);
        let is_queued = self.owed >= if is_waking { -3.0 } else { 0.5 };
        self.owed -= f64::from(u8::from(is_queued));
        is_queued
    }
}
