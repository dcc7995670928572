//! The time before a pause, from whose hits those of the pause are estimated.
//!
//! A thread that waits for its work makes as many calls with the probe as without it. One that never waits
//! makes fewer, so for that thread the burst counts as shorter by what the probe has cost it.

use super::throttle::Throttle;
use crate::model::Nanos;
use crate::sys::Tid;
use crate::target::Process;
use crate::target::thread::Schedule;
use rustc_hash::FxHashMap;

/// So many of the threads with the most hits are looked at.
const MAX_THREADS: usize = 16;
/// A thread never waits if it could run for this share of the burst. The scheduler's figures lag.
const BUSY_SHARE: f64 = 0.85;
/// Our figure for the cost is too rough to take off more than this share.
pub const MAX_CORRECTION: f64 = 0.5;

pub struct Burst {
    pub start: Nanos,
    /// By thread, what it had been charged, and for how long it had been able to run.
    before: FxHashMap<Tid, (Nanos, Option<Nanos>)>,
}

pub struct EndedBurst {
    length: Nanos,
    /// The share of the burst that the probe took, of the threads that never waited.
    corrections: FxHashMap<Tid, f64>,
    /// The largest share that it took of any thread.
    pub load: f64,
}

fn time_runnable(process: &Process, tid: Tid) -> Option<Nanos> {
    let schedule = Schedule::parse(&process.read_thread_file(tid, "schedstat").ok()?)?;
    Some(schedule.running_ns + schedule.queued_ns)
}

impl Burst {
    pub fn begin(start: Nanos, throttle: &Throttle, process: &Process) -> Burst {
        let note = |(tid, charged)| (tid, (charged, time_runnable(process, tid)));
        let before = throttle
            .debtors(MAX_THREADS)
            .into_iter()
            .map(note)
            .collect();
        Burst { start, before }
    }

    pub fn end(&self, now: Nanos, throttle: &Throttle, process: &Process) -> EndedBurst {
        let length = (now - self.start).max(1);
        let mut ended = EndedBurst {
            length,
            corrections: FxHashMap::default(),
            load: 0.0,
        };

        for (tid, charged) in throttle.debtors(MAX_THREADS) {
            let (earlier, runnable) = self.before.get(&tid).copied().unwrap_or_default();
            let load = charged.saturating_sub(earlier) as f64 / length as f64;
            ended.load = ended.load.max(load);

            let both = runnable.zip(time_runnable(process, tid));
            if both.is_some_and(|(then, now)| {
                now.saturating_sub(then) as f64 > BUSY_SHARE * length as f64
            }) {
                ended.corrections.insert(tid, load.min(MAX_CORRECTION));
            }
        }
        ended
    }
}

impl EndedBurst {
    /// How many times its hits of the burst a thread is taken to make in a pause of this length.
    pub fn factor(&self, tid: Tid, pause: Nanos) -> f64 {
        let correction = self.corrections.get(&tid).unwrap_or(&0.0);
        pause as f64 / (self.length as f64 * (1.0 - correction))
    }
}
