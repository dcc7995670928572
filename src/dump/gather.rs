//! Capturing a list of threads once, within a deadline.

use crate::capture::{Capture, Capturer, Choice, Outcome, Settings, Source, SourcePlan};
use crate::model::record;
use crate::module::Catalog;
use crate::sys::Tid;
use crate::sys::signal::Blocked;
use crate::target::Process;
use crate::unwind::{End, Stack};
use crate::{Refusal, Result, stop};
use log::debug;
use rustc_hash::FxHashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// How long we wait when none of the threads that were asked for a stop or a sample gives it.
const STOP_DEADLINE: Duration = Duration::from_secs(1);
/// How long `--consistent` may hold threads while it waits for the others.
const HOLD_DEADLINE: Duration = Duration::from_millis(500);
/// Between two looks at pending threads, we pause for one part in so many of the time since the
/// last one answered, and for at least [`SHORTEST_PAUSE`].
const PAUSE_SHARE: u32 = 8;
const SHORTEST_PAUSE: Duration = Duration::from_micros(50);

/// How threads are to be captured.
#[derive(Clone, Copy)]
pub struct Method {
    pub settings: Settings,
    pub choice: Choice,
    /// Running threads are held until all are read.
    pub consistent: bool,
}

pub struct Gathered {
    /// In no order. Threads that have exited are left out.
    pub captures: Vec<Capture>,
    pub summary: Summary,
}

/// How the capturing went.
pub struct Summary {
    /// Whether all stacks are from one instant, if that was asked for.
    pub is_consistent: Option<bool>,
    /// How the stacks of running threads were read. `None` if there were none.
    pub capture: Option<record::Capture>,
    pub obstacles: Obstacles,
}

/// Why running threads could not be stopped, and why they could not be sampled.
pub struct Obstacles {
    pub refusal: Option<Refusal>,
    pub why_no_perf: Option<String>,
}

/// Captures the threads on a tracer thread of its own. None is seized any more when it returns.
pub fn gather(
    process: &Arc<Process>,
    tids: Vec<Tid>,
    mut method: Method,
    catalog: &Arc<Catalog>,
) -> Result<Gathered> {
    // Only a stop can hold a thread, and a core has nothing to sample.
    if method.consistent || !process.can_run() {
        method.choice = Choice::Ptrace;
    }

    // The first perf event in a while takes the kernel some 20 ms, which a process that sleeps
    // should not cost. So perf is tried up front only if its refusal is an error.
    let plan = if method.choice == Choice::Perf {
        Some(method.plan(process.live_thread())?)
    } else {
        None
    };

    // A sleeper is stopped once at most, so only in the round that counts.
    let first_settings = Settings {
        all_registers: method.settings.all_registers && !method.consistent,
        ..method.settings
    };

    let _signals = Blocked::while_tracing();
    let process = Arc::clone(process);
    let catalog = Arc::clone(catalog);
    stop::trace(process.pid(), move |watchdog| {
        let gatherer = Gatherer {
            capturer: Capturer::new(first_settings, catalog, watchdog),
            method,
            plan,
            captures: FxHashMap::default(),
        };
        gatherer.run(&process, &tids)
    })
}

impl Method {
    /// Finds out how running threads can be read, by trying perf events on this one.
    fn plan(&self, tid: Tid) -> Result<SourcePlan> {
        SourcePlan::new(self.choice, self.settings.no_stop, tid)
    }
}

/// The tracer thread's state.
struct Gatherer {
    capturer: Capturer,
    method: Method,
    /// `None` until a running thread has been met.
    plan: Option<SourcePlan>,
    /// The latest capture of each thread.
    captures: FxHashMap<Tid, Capture>,
}

impl Gatherer {
    fn run(mut self, process: &Arc<Process>, tids: &[Tid]) -> Gathered {
        for &tid in tids {
            self.capturer.follow(process, tid, true);
        }
        self.capture_all(tids, None);

        // The first round has loaded all that unwinding needs, so the second holds the threads only
        // briefly.
        if self.method.settings.all_registers {
            self.capturer.learn_all_registers();
        }
        let is_consistent = self
            .method
            .consistent
            .then(|| self.capture_all_at_once(tids));

        let running = self.captures.values().filter(|one| one.blocked.is_none());
        let capture = running
            .filter_map(how_captured)
            .reduce(|earlier, next| next.with(Some(earlier)));
        let last_refusal = self.capturer.take_new_refusals().pop();
        let obstacles = Obstacles {
            refusal: last_refusal.map(|(_, refusal)| refusal),
            why_no_perf: self.plan.and_then(|plan| plan.why_no_perf),
        };
        Gathered {
            captures: self.captures.into_values().collect(),
            summary: Summary {
                is_consistent,
                capture,
                obstacles,
            },
        }
    }

    /// One round: looks at each thread until it has answered, or the time is up. Returns whether
    /// any had moved since it was last captured, or may have.
    fn capture_all(&mut self, tids: &[Tid], deadline: Option<Instant>) -> bool {
        let mut pending = tids.to_vec();
        let mut has_any_moved = false;
        let mut last_progress = Instant::now();

        loop {
            let pending_before = pending.len();
            has_any_moved |= self.look_at_pending(&mut pending);
            if pending.len() < pending_before {
                last_progress = Instant::now();
            }

            let deadline = deadline.unwrap_or(last_progress + STOP_DEADLINE);
            if pending.is_empty() || Instant::now() >= deadline {
                break;
            }
            let pause = last_progress.elapsed() / PAUSE_SHARE;
            self.capturer.wait(pause.max(SHORTEST_PAUSE));
        }

        for tid in pending {
            let end = self.capturer.why_pending(tid);
            debug!("gave up on thread {tid}: {}", end.explanation());

            // Its stack of an earlier round says more than none.
            let missing = || Capture::new(tid, Stack::missing(end));
            self.captures.entry(tid).or_insert_with(missing);
            has_any_moved = true;
        }
        has_any_moved
    }

    /// Looks once at each thread, and leaves in `pending` those that have not answered. Returns
    /// whether any gave a new stack.
    fn look_at_pending(&mut self, pending: &mut Vec<Tid>) -> bool {
        let mut has_new_stack = false;
        pending.retain(|&tid| {
            match self.look(tid) {
                Outcome::Pending => return true,
                Outcome::Unchanged | Outcome::Runnable => {}
                Outcome::Gone => {
                    self.captures.remove(&tid);
                }
                Outcome::Captured(capture) => {
                    has_new_stack |= !capture.stack.frames.is_empty();
                    self.keep(*capture);
                }
            }
            false
        });
        has_new_stack
    }

    fn look(&mut self, tid: Tid) -> Outcome {
        // With `Source::Caller`, a running thread is only reported. The first one calls for a plan.
        if self.plan.is_none() {
            let outcome = self.capturer.look(tid, &[Source::Caller]);
            if !matches!(outcome, Outcome::Runnable) {
                return outcome;
            }
            match self.method.plan(tid) {
                Ok(plan) => self.plan = Some(plan),
                Err(error) => debug!("there is no way to read the running thread {tid}: {error}"),
            }
        }

        let sources = match &self.plan {
            Some(plan) => plan.sources(self.method.settings.all_registers),
            None => Vec::new(),
        };
        self.capturer.look(tid, &sources)
    }

    /// Replaces a thread's capture. The times for which it was stopped add up.
    fn keep(&mut self, mut capture: Capture) {
        if let Some(earlier) = self.captures.get(&capture.tid) {
            capture.stopped += earlier.stopped;
        }
        self.captures.insert(capture.tid, capture);
    }

    /// Holds the running threads, and looks again until a whole round finds that none of the
    /// sleeping ones has run. Returns whether all stacks are from one instant.
    fn capture_all_at_once(&mut self, tids: &[Tid]) -> bool {
        let deadline = Instant::now() + HOLD_DEADLINE;
        self.capturer.hold();
        let mut has_any_moved = true;
        while has_any_moved && Instant::now() < deadline {
            has_any_moved = self.capture_all(tids, Some(deadline));
        }

        for (tid, held) in self.capturer.release() {
            if let Some(capture) = self.captures.get_mut(&tid) {
                capture.stopped += held;
            }
        }

        let mut stacks = self.captures.values().map(|capture| &capture.stack);
        let was_read = |stack: &Stack| !stack.frames.is_empty() || stack.end == End::KernelWorker;
        !has_any_moved && stacks.all(was_read)
    }
}

fn how_captured(capture: &Capture) -> Option<record::Capture> {
    if capture.is_sampled {
        Some(record::Capture::Perf)
    } else if !capture.stopped.is_zero() {
        Some(record::Capture::Ptrace)
    } else {
        None
    }
}
