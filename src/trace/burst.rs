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
    threads: FxHashMap<Tid, Thread>,
    /// The largest share that the probe took of any thread.
    pub load: f64,
}

struct Thread {
    /// The share of the burst that the probe took, if the thread never waited.
    correction: Option<f64>,
    /// For how long it had been able to run at the last estimate.
    runnable: Nanos,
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
            threads: FxHashMap::default(),
            load: 0.0,
        };

        for (tid, charged) in throttle.debtors(MAX_THREADS) {
            let (earlier, runnable) = self.before.get(&tid).copied().unwrap_or_default();
            let load = charged.saturating_sub(earlier) as f64 / length as f64;
            ended.load = ended.load.max(load);

            let Some(now) = time_runnable(process, tid) else {
                continue;
            };
            let busy = runnable.map_or(0.0, |then| now.saturating_sub(then) as f64 / length as f64);
            let never_waited = busy > BUSY_SHARE || load > MAX_CORRECTION;
            let thread = Thread {
                correction: never_waited.then_some(load.min(MAX_CORRECTION)),
                runnable: now,
            };
            ended.threads.insert(tid, thread);
        }
        ended
    }
}

impl EndedBurst {
    /// How many times its hits of the burst each thread is taken to have made in the part of the pause that
    /// ends now. A thread that never waited makes none while it sleeps, and no thread does without running.
    pub fn factors(&mut self, pause: Nanos, process: &Process) -> impl Fn(Tid) -> f64 + use<> {
        let mut times = FxHashMap::default();
        for (&tid, thread) in &mut self.threads {
            let now = time_runnable(process, tid).unwrap_or(thread.runnable);
            let runnable = now.saturating_sub(std::mem::replace(&mut thread.runnable, now));
            let time = match thread.correction {
                Some(correction) => runnable.min(pause) as f64 / (1.0 - correction),
                None if runnable == 0 => 0.0,
                None => pause as f64,
            };
            times.insert(tid, time);
        }

        let length = self.length as f64;
        move |tid| times.get(&tid).unwrap_or(&(pause as f64)) / length
    }
}
