//! The time for which a hypervisor has kept a running thread's CPU from it.
//!
//! The scheduler books that time neither as running nor as waiting, so without the records of
//! switches it would pass for sleep. Looks find such a thread able to run. What they find beyond the
//! scheduler's totals is taken to be stolen, as far as the machine's own account of that allows.

use crate::model::{MICROSECOND, MILLISECOND, Nanos};
use crate::target::thread::Schedule;

/// Looks that are further apart say nothing of the time between them.
const LONGEST_GAP: Nanos = 100 * MILLISECOND;
/// With each reading of the machine's account, the earlier ones keep this share of their weight.
const MEMORY: f64 = 0.8;
/// A stop is over within this time, unless something delays it.
const USUAL_STOP: Nanos = 100 * MICROSECOND;

/// A thread cannot stop while its CPU is taken away, so the slow stops show where that happens.
pub(super) fn weight_of_stop(length: Nanos) -> u64 {
    length.saturating_sub(USUAL_STOP) + MICROSECOND
}

/// How much time the whole machine has lately had stolen, for each unit that it has used.
#[derive(Default)]
pub struct MachineSteal {
    /// The time that was used and the time that was stolen: at the last reading, and lately.
    totals: Option<[u64; 2]>,
    recent: [f64; 2],
    is_wanted: bool,
}

impl MachineSteal {
    pub fn ratio(&mut self) -> f64 {
        self.is_wanted = true;
        let [used, stolen] = self.recent;
        stolen / used.max(1.0)
    }

    /// Reads the machine's account, if the ratio has been asked for since the last call.
    pub fn update(&mut self) {
        let is_wanted = std::mem::take(&mut self.is_wanted) || self.totals.is_none();
        let now = is_wanted.then(read_totals).flatten();
        if let Some((now, before)) = now.zip(self.totals) {
            for (index, recent) in self.recent.iter_mut().enumerate() {
                *recent = MEMORY * *recent + now[index].saturating_sub(before[index]) as f64;
            }
        }
        self.totals = now.or(self.totals);
    }
}

fn read_totals() -> Option<[u64; 2]> {
    let text = std::fs::read_to_string("/proc/stat").ok()?;
    let fields = text.lines().next()?.split_whitespace().skip(1);
    let ticks: Vec<u64> = fields.map_while(|field| field.parse().ok()).collect();
    let &[user, nice, system, _idle, _iowait, _irq, _softirq, stolen] = ticks.first_chunk()?;
    Some([user + nice + system, stolen])
}

/// The estimate for one thread.
#[derive(Default)]
pub(super) struct ThreadSteal {
    /// The latest [`MachineSteal::ratio`].
    pub ratio: f64,
    last_look: Option<(Nanos, Schedule)>,
    /// For how long our stop has held the thread since that look, and how long it then waited for a
    /// CPU. No look can fall in either.
    pub held: Nanos,
    pub wait_after_stop: Nanos,
    /// The time for which the looks have found it able to run, less what the scheduler has booked.
    excess: i64,
    /// How much more the machine's account allows.
    allowed: Nanos,
}

impl ThreadSteal {
    pub fn add_look(&mut self, at: Nanos, schedule: Option<Schedule>, is_runnable: bool) {
        let wait = std::mem::take(&mut self.wait_after_stop);
        let unseen = std::mem::take(&mut self.held) + wait;
        let last = std::mem::replace(&mut self.last_look, schedule.map(|it| (at, it)));
        let Some(((last_at, before), now)) = last.zip(schedule) else {
            return;
        };

        let gap = at.saturating_sub(last_at);
        let running = now.running_ns.saturating_sub(before.running_ns);
        let queued = now.queued_ns.saturating_sub(before.queued_ns + wait);
        if gap.max(running).max(queued) > LONGEST_GAP {
            return;
        }

        if is_runnable {
            self.excess += gap.saturating_sub(unseen) as i64;
        }
        self.excess -= (running + queued) as i64;
        self.allowed += (running as f64 * self.ratio) as Nanos;
    }

    /// Takes out up to `most` of the time that is held to be stolen.
    pub fn take(&mut self, most: Nanos) -> Nanos {
        let taken = most.min(self.allowed).min(self.excess.max(0) as Nanos);
        self.allowed -= taken;
        self.excess -= taken as i64;
        taken
    }
}
