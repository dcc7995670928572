//! Reading the memory of a process that runs on meanwhile, or that is paused for it.

use super::progress::{Progress, Stage};
use super::reading::{self, Plan, Reading};
use crate::inject::held::HeldThreads;
use crate::inject::moment;
use crate::stop::{self, Watchdog};
use crate::sys::Tid;
use crate::sys::signal::{self, Blocked};
use crate::target::Process;
use crate::target::thread::Schedule;
use crate::{Error, Result};
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// After this long, a paused process goes on while the rest is read.
pub const MAX_PAUSE: Duration = Duration::from_secs(10);

pub struct Attempt {
    pub reading: io::Result<Reading>,
    /// Whether any thread may have run meanwhile.
    pub has_run: bool,
    pub paused: Duration,
}

/// `size` is how many bytes there are to read, roughly.
pub fn while_running(process: &Process, plan: &Plan, size: u64, progress: &Progress) -> Attempt {
    let before = schedules(process);
    let mut done = 0;
    let reading = reading::read(process, plan, &[], &mut |bytes| {
        done += bytes;
        progress.report(Stage::Reading, done, size);
    });

    // A thread that is on a CPU does not show that in its counts until the kernel's next tick.
    let is_asleep = |&(tid, counts): &(Tid, Option<Schedule>)| {
        counts.is_some() && process.stat(tid).is_some_and(|it| it.state != 'R')
    };
    let has_slept = || before.iter().all(is_asleep) && schedules(process) == before;
    Attempt {
        reading,
        has_run: process.can_run() && !has_slept(),
        paused: Duration::ZERO,
    }
}

fn schedules(process: &Process) -> Vec<(Tid, Option<Schedule>)> {
    let threads = process.live_threads().into_iter();
    threads
        .map(|tid| (tid, moment::schedule(process, tid)))
        .collect()
}

/// It shows no progress, since a write to a full pipe would keep the process paused.
pub fn while_paused(process: &Arc<Process>, plan: &Plan) -> Result<Attempt> {
    let (process, plan) = (Arc::clone(process), plan.clone());
    let pid = process.pid();

    let _signals = Blocked::while_tracing();
    stop::trace(pid, move |watchdog| read_held(&process, &plan, watchdog))?
        .map_err(|why| Error::Other(format!("cannot pause process {pid}: {why}")))
}

fn read_held(process: &Process, plan: &Plan, watchdog: Arc<Watchdog>) -> Result<Attempt, String> {
    let start = Instant::now();
    let mut threads = HeldThreads::new(process, Arc::clone(&watchdog));
    let sleepers = threads.hold_all()?;
    let states: Vec<_> = threads.states(&sleepers).collect();

    let mut threads = Some(threads);
    let mut cut_short = None;
    let reading = reading::read(process, plan, &states, &mut |_| {
        watchdog.beat();
        threads.iter_mut().for_each(HeldThreads::release_late_stops);
        if (start.elapsed() > MAX_PAUSE || signal::is_ending_pending()) && threads.take().is_some()
        {
            cut_short = Some(start.elapsed());
        }
    });

    Ok(Attempt {
        reading,
        has_run: !threads.is_some_and(|threads| threads.have_slept_on(&sleepers)),
        paused: cut_short.unwrap_or(start.elapsed()),
    })
}
