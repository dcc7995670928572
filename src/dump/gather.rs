//! Capturing a list of threads once, within a deadline.

use crate::Refusal;
use crate::Result;
use crate::capture::{Capture, Capturer, Choice, Outcome, Plan, Settings, Source};
use crate::model::record;
use crate::module::Catalog;
use crate::sys::Tid;
use crate::sys::signal::Blocked;
use crate::target::Process;
use crate::unwind::{End, Stack};
use rustc_hash::FxHashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// How long we wait when none of the threads that were asked for a stop or a sample gives it.
const STOP_DEADLINE: Duration = Duration::from_secs(1);
/// How long `--consistent` may hold threads while it waits for the others.
const HOLD_DEADLINE: Duration = Duration::from_millis(500);

pub struct Gathered {
    pub captures: Vec<Capture>,
    pub refusal: Option<Refusal>,
    pub is_consistent: Option<bool>,
    /// How the stacks of running threads were read. `None` if there were none.
    pub capture: Option<record::Capture>,
    pub why_no_perf: Option<String>,
}

pub fn gather(
    process: &Arc<Process>,
    tids: Vec<Tid>,
    settings: Settings,
    choice: Choice,
    consistent: bool,
    catalog: &Arc<Catalog>,
) -> Result<Gathered> {
    // Only a stop can hold a thread, and a core has nothing to sample.
    let choice = if consistent || !process.can_run() {
        Choice::Ptrace
    } else {
        choice
    };
    // The first perf event in a while takes the kernel some 20 ms, which a process that sleeps
    // should not cost.
    let plan = (choice == Choice::Perf)
        .then(|| Plan::new(choice, settings.no_stop, process.live_thread()))
        .transpose()?;

    let _signals = Blocked::while_tracing();
    let (process, catalog) = (Arc::clone(process), Arc::clone(catalog));
    crate::stop::trace(process.pid(), move |watchdog| {
        // A sleeper is stopped once at most, so only in the round that counts.
        let at_first = Settings {
            all_registers: settings.all_registers && !consistent,
            ..settings
        };
        let mut round = Round {
            capturer: Capturer::new(at_first, catalog, watchdog),
            choice,
            settings,
            plan,
            captures: FxHashMap::default(),
        };
        tids.iter()
            .for_each(|&tid| round.capturer.follow(&process, tid, true));
        round.look_at(&tids, None);
        if settings.all_registers {
            round.capturer.learn_all_registers();
        }
        // The first round has loaded all that unwinding needs, so the second holds the threads only
        // briefly.
        let is_consistent = consistent.then(|| round.hold_still(&tids));
        let running = round
            .captures
            .values()
            .filter(|capture| capture.blocked.is_none());
        Gathered {
            capture: running
                .filter_map(way_of)
                .reduce(|earlier, way| way.with(Some(earlier))),
            why_no_perf: round.plan.and_then(|plan| plan.why_no_perf),
            captures: round.captures.into_values().collect(),
            refusal: round
                .capturer
                .take_new_refusals()
                .pop()
                .map(|(_, refusal)| refusal),
            is_consistent,
        }
    })
}

fn way_of(capture: &Capture) -> Option<record::Capture> {
    let stopped = (!capture.stopped.is_zero()).then_some(record::Capture::Ptrace);
    capture
        .is_sampled
        .then_some(record::Capture::Perf)
        .or(stopped)
}

struct Round {
    capturer: Capturer,
    choice: Choice,
    settings: Settings,
    /// `None` until a running thread has been met.
    plan: Option<Plan>,
    captures: FxHashMap<Tid, Capture>,
}

impl Round {
    /// Returns whether any thread had moved since it was last captured.
    fn look_at(&mut self, tids: &[Tid], deadline: Option<Instant>) -> bool {
        let (mut pending, mut moved) = (tids.to_vec(), false);
        let mut last_progress = Instant::now();
        loop {
            let before = pending.len();
            pending.retain(|&tid| match self.look(tid) {
                Outcome::Unchanged | Outcome::Runnable => false,
                Outcome::Pending => true,
                Outcome::Gone => {
                    self.captures.remove(&tid);
                    false
                }
                Outcome::Captured(capture) => {
                    moved |= !capture.stack.frames.is_empty();
                    self.keep(*capture);
                    false
                }
            });
            if pending.len() < before {
                last_progress = Instant::now();
            }
            if pending.is_empty()
                || Instant::now() >= deadline.unwrap_or(last_progress + STOP_DEADLINE)
            {
                break;
            }
            self.capturer
                .wait((last_progress.elapsed() / 8).max(Duration::from_micros(50)));
        }
        pending.iter().for_each(|&tid| {
            self.keep(Capture::new(
                tid,
                Stack::missing(self.capturer.why_pending(tid)),
            ))
        });
        moved
    }

    fn look(&mut self, tid: Tid) -> Outcome {
        if self.plan.is_none() {
            match self.capturer.look(tid, &[Source::Caller]) {
                Outcome::Runnable => {
                    self.plan = Plan::new(self.choice, self.settings.no_stop, tid).ok()
                }
                outcome => return outcome,
            }
        }

        let sources = self
            .plan
            .iter()
            .flat_map(|plan| plan.sources(self.settings.all_registers));
        self.capturer.look(tid, &sources.collect::<Vec<_>>())
    }

    fn keep(&mut self, mut capture: Capture) {
        capture.stopped += self
            .captures
            .get(&capture.tid)
            .map_or(Duration::ZERO, |earlier| earlier.stopped);
        self.captures.insert(capture.tid, capture);
    }

    /// Holds the running threads, and looks again until a whole round finds that none of the
    /// sleeping ones has run.
    fn hold_still(&mut self, tids: &[Tid]) -> bool {
        let deadline = Instant::now() + HOLD_DEADLINE;
        self.capturer.hold();
        let mut moved = true;
        while moved && Instant::now() < deadline {
            moved = self.look_at(tids, Some(deadline));
        }
        for (tid, held) in self.capturer.release() {
            self.captures
                .entry(tid)
                .and_modify(|capture| capture.stopped += held);
        }
        !moved
            && self.captures.values().all(|capture| {
                !capture.stack.frames.is_empty() || capture.stack.end == End::KernelWorker
            })
    }
}
