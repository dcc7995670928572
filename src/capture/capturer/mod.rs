//! Looking at threads, and remembering what makes the next look cheap.
//!
//! A look never waits. It makes a few tries, each of which reads the thread in one of three ways:
//! where it sleeps (`blocked`), from a perf sample (`running`), or by a stop (`stopping`). A try
//! returns an `Option<Outcome>`, in which `None` asks for another try.

mod blocked;
mod running;
mod scripts;
mod sleeps;
mod stopping;
mod tracked;

use super::join::Joins;
use super::reader::{Reader, TrackedProcess, Unwound};
use super::{Capture, Outcome, Settings, Snapshot, Source, Verdict};
use crate::Refusal;
use crate::arch::Registers;
use crate::model::Nanos;
use crate::module::{AddressSpace, Catalog};
use crate::perf::{Probe, RawSample};
use crate::runtime::{ScriptFrames, Scripts};
use crate::stop::{Stops, Watchdog};
use crate::sys::Tid;
use crate::target::thread::{Position, Schedule};
use crate::target::{DescriptorShortage, Process};
use crate::unwind::{End, LateUnwinder, Options, Stack};
use rustc_hash::FxHashMap;
use std::sync::Arc;
use std::time::Duration;
use tracked::{Served, StopPhase, Tracked};

/// How often one capture may copy the stack anew, each time reaching further.
const MAX_COPIES: u8 = 6;
/// A copy can take two tries: one to ask for a stop or a sample, and one to read it.
const MAX_TRIES: u8 = 2 * MAX_COPIES;

/// A try with one source. `Err` says why this source gives no stack.
type Attempt = Result<Option<Outcome>, End>;

/// Captures the threads of any number of processes. It lives on the tracer thread: see
/// [`crate::stop::trace`].
pub struct Capturer {
    settings: Settings,
    catalog: Arc<Catalog>,
    processes: FxHashMap<Tid, TrackedProcess>,
    /// A thread is taken out of here while it is being looked at.
    threads: FxHashMap<Tid, Box<Tracked>>,
    reader: Reader,
    late: LateUnwinder,
    stops: Stops,
    /// Threads that stop are kept stopped.
    is_holding: bool,
    /// How many threads have a probe open.
    open_probes: usize,
    /// Probes that are not armed, with their threads. The oldest comes first.
    spare_probes: Vec<(Tid, Probe)>,
    /// Why threads of a process could not be stopped, by pid.
    refusals: FxHashMap<Tid, Refusal>,
    new_refusals: Vec<(Tid, Refusal)>,
}

impl Capturer {
    pub fn new(settings: Settings, catalog: Arc<Catalog>, watchdog: Arc<Watchdog>) -> Capturer {
        Capturer {
            settings,
            catalog,
            processes: FxHashMap::default(),
            threads: FxHashMap::default(),
            reader: Reader::default(),
            late: LateUnwinder::default(),
            stops: Stops::new(watchdog),
            is_holding: false,
            open_probes: 0,
            spare_probes: Vec::new(),
            refusals: FxHashMap::default(),
            new_refusals: Vec::new(),
        }
    }

    pub fn follow_process(&mut self, process: &Arc<Process>) {
        let track = || TrackedProcess {
            space: AddressSpace::new(Arc::clone(process), Arc::clone(&self.catalog)),
            watched: Vec::new(),
            scripts: Scripts::new(process, self.settings.script_variables),
        };
        self.processes.entry(process.pid()).or_insert_with(track);
    }

    /// Makes a thread ready to be looked at. `is_old` says that it has a past that we have not
    /// seen, and so may be in the middle of anything.
    pub fn follow(&mut self, process: &Arc<Process>, tid: Tid, is_old: bool) {
        self.follow_process(process);

        let track = || Box::new(Tracked::new(process, tid, is_old, &self.settings));
        self.threads.entry(tid).or_insert_with(track);
    }

    /// Drops what is known of a thread that has exited.
    pub fn forget(&mut self, tid: Tid) {
        if let Some(mut thread) = self.threads.remove(&tid) {
            self.drop_probe(&mut thread);
            self.take_spare_probe(tid);
            self.stops.forget(tid);
            if let Some(scripts) = self.scripts_of(&thread) {
                scripts.forget_thread(tid);
            }
            thread.files.close(&mut self.settings.spare_files);
        }
    }

    /// Drops what is known of a process whose threads are all gone.
    pub fn forget_process(&mut self, pid: Tid) {
        self.processes.remove(&pid);
        self.refusals.remove(&pid);
    }

    /// Keeps no file open between looks from now on.
    pub fn close_files(&mut self) {
        for thread in self.threads.values_mut() {
            thread.files.close(&mut self.settings.spare_files);
        }
        self.settings.spare_files = 0;
        self.spare_probes.clear();
    }

    pub fn space(&mut self, pid: Tid) -> Option<&mut AddressSpace> {
        Some(&mut self.processes.get_mut(&pid)?.space)
    }

    /// Why threads could not be stopped, by pid, as far as it has not been told before.
    pub fn take_new_refusals(&mut self) -> Vec<(Tid, Refusal)> {
        std::mem::take(&mut self.new_refusals)
    }

    /// The scheduler's account of a thread at the latest look.
    pub fn schedule(&self, tid: Tid) -> Option<Schedule> {
        self.threads.get(&tid)?.look.schedule
    }

    /// Whether a look since this time has found the thread able to run.
    pub fn was_runnable(&self, tid: Tid, since: Nanos) -> bool {
        let thread = self.threads.get(&tid);
        thread.is_some_and(|thread| thread.look.was_runnable && thread.look.at >= since)
    }

    /// The CPU time that the scheduler has booked for a thread by now.
    pub fn cpu_time_ns(&mut self, tid: Tid) -> Option<u64> {
        let thread = self.threads.get_mut(&tid)?;
        let schedule = thread.read_schedule();
        thread.files.fit_budget(&mut self.settings.spare_files);
        Some(schedule?.running_ns)
    }

    /// Why a thread that is still pending has no stack yet.
    pub fn why_pending(&self, tid: Tid) -> End {
        if self.stops.is_asked(tid) || self.open_probes == 0 {
            End::StopTimedOut
        } else {
            End::NotScheduled
        }
    }

    /// From now on, these 32-bit words are copied along with each stack of the process.
    pub fn watch(&mut self, pid: Tid, addresses: Vec<u64>) {
        if let Some(process) = self.processes.get_mut(&pid) {
            process.watched = addresses;
        }
    }

    /// Changes [`Settings::keep_snapshots`].
    pub fn keep_snapshots(&mut self, keeps: bool) {
        self.settings.keep_snapshots = keeps;
    }

    /// Turns [`Settings::all_registers`] on, also for the threads that have not moved since they
    /// were captured.
    pub fn learn_all_registers(&mut self) {
        self.settings.all_registers = true;
        for thread in self.threads.values_mut() {
            thread.progress.valid_while = None;
        }
    }

    /// Keeps the threads that are stopped from now on stopped, until [`Capturer::release`].
    pub fn hold(&mut self) {
        self.is_holding = true;
    }

    /// Lets the held threads go, and returns for how long each was held.
    pub fn release(&mut self) -> Vec<(Tid, Duration)> {
        self.is_holding = false;

        let mut released = Vec::new();
        for thread in self.threads.values_mut() {
            if let Some(stopped) = thread.stop.held.take() {
                released.push((thread.tid, stopped.release()));
            }
        }
        released
    }

    /// Sleeps for at most `timeout`, and serves the stops that arrive. It may return early.
    pub fn wait(&mut self, timeout: Duration) {
        if !self.serve_arrivals() {
            self.stops.sleep(timeout);
            self.serve_arrivals();
        }
    }

    /// Makes the next samples check again that their modules are still in their places.
    pub fn recheck_modules(&mut self) {
        self.late.begin();
    }

    /// The stack of a thread's sample. `pid` is the process whose code it ran, which may be its
    /// parent.
    pub fn unwind_sample(&mut self, pid: Tid, tid: Tid, sample: &RawSample) -> Stack {
        let Some(process) = self.processes.get_mut(&pid) else {
            return Stack::missing(End::Exited);
        };

        let joins = match self.threads.get_mut(&tid) {
            Some(thread) => &mut thread.joins,
            None => &mut Joins::default(),
        };
        let stack = joins.unwind(sample, tid, &mut self.late, &mut process.space);
        process.scripts.notice(&stack.frames, &mut process.space);
        stack
    }

    /// Captures a thread if that is possible without waiting for it.
    ///
    /// If the thread can run, the first of the `sources` that serves gives its stack. A thread that
    /// is `Gone` is no longer followed.
    pub fn look(&mut self, tid: Tid, sources: &[Source]) -> Outcome {
        self.serve_arrivals();
        let Some(mut thread) = self.threads.remove(&tid) else {
            return Outcome::Gone;
        };

        // Each further try is for a thread that moved as it was read, or for a copy that fell
        // short.
        let shortage = DescriptorShortage::watch();
        let mut outcome = match (0..MAX_TRIES).find_map(|_| self.try_look(&mut thread, sources)) {
            // A thread whose files we lack the descriptors to open only seems to be gone.
            Some(Outcome::Gone) if shortage.has_occurred() => Outcome::Pending,
            Some(outcome) => outcome,
            None => Outcome::Pending,
        };

        if let Outcome::Captured(capture) = &mut outcome {
            capture.script_name = self.name_in_script(&mut thread);
            capture.stopped = std::mem::take(&mut thread.stop.unreported);
            thread.stop.phase = StopPhase::Unwanted;
            thread.progress.copies = 0;
            thread.progress.captures = thread.progress.captures.wrapping_add(1);
            self.drop_probe(&mut thread);
        }

        thread.files.fit_budget(&mut self.settings.spare_files);
        self.threads.insert(tid, thread);
        if let Outcome::Gone = outcome {
            self.forget(tid);
        }
        outcome
    }

    fn try_look(&mut self, thread: &mut Tracked, sources: &[Source]) -> Option<Outcome> {
        // What an earlier try or look has asked for may have come.
        if let Some(served) = thread.stop.phase.take_served() {
            return self.read_served(thread, served);
        }
        if let Some(pending) = &mut thread.probe
            && let Some(probed) = pending.probe.take()
        {
            return self.read_probed(thread, probed);
        }

        if thread.stop.held.is_some() {
            return Some(Outcome::Unchanged);
        }
        if !thread.process.can_run() {
            return self.read_saved(thread);
        }

        thread.begin_look();
        if thread.look.schedule.is_some() && thread.look.schedule == thread.progress.valid_while {
            return Some(Outcome::Unchanged);
        }
        thread.progress.valid_while = None;

        self.warm_caches(thread);
        match thread.read_position() {
            Ok(Position::Blocked { call, sp, pc }) => self.read_blocked(thread, call, sp, pc),
            Ok(Position::Runnable) => self.read_running(thread, sources),
            Err(_) => self.read_without_position(thread, sources),
        }
    }

    /// A copy takes three times as long with cold caches, so one that is likely to need a stop is
    /// made once before it.
    fn warm_caches(&mut self, thread: &mut Tracked) {
        if let Some(registers) = thread.stop.last_registers.take()
            && thread.copy_plan.is_short(registers.sp())
            && let Some(snapshot) = self.copy(thread, registers)
        {
            self.reader.recycle(snapshot);
        }
    }

    /// To us, a thread in a core file is one that is stopped for good.
    fn read_saved(&mut self, thread: &mut Tracked) -> Option<Outcome> {
        let Some(saved) = thread.process.saved_thread(thread.tid) else {
            return Some(Outcome::Gone);
        };

        let mut snapshot = self.copy(thread, saved.registers)?;
        if self.settings.all_registers {
            snapshot.other_registers = Some(Box::new(saved.other_registers));
        }
        let served = Served {
            snapshot,
            script: self.read_stopped_script(thread, saved.returning),
            returning: saved.returning,
            verdict: Verdict::Runnable,
            schedule: None,
            at: 0,
            queued_for_stop: Duration::ZERO,
        };
        self.read_served(thread, served)
    }

    /// `None` if the process is no longer followed.
    fn copy(&mut self, thread: &Tracked, registers: Registers) -> Option<Snapshot> {
        let process = self.processes.get(&thread.process.pid())?;
        Some(
            self.reader
                .copy(thread.tid, registers, &thread.copy_plan, process),
        )
    }

    /// `None` if the process is no longer followed.
    fn unwind(
        &mut self,
        thread: &mut Tracked,
        snapshot: &Snapshot,
        options: Options,
    ) -> Option<Unwound> {
        let space = &mut self.processes.get_mut(&thread.process.pid())?.space;
        Some(
            self.reader
                .unwind(snapshot, options, &mut thread.copy_plan, space),
        )
    }

    /// Makes a capture of a copy and its stack. `None` if another copy is worth making.
    fn finish(
        &mut self,
        thread: &mut Tracked,
        unwound: Unwound,
        snapshot: Snapshot,
        script: Option<ScriptFrames>,
    ) -> Option<Box<Capture>> {
        thread.progress.copies += 1;
        let may_improve = self.shows_new_interpreter(thread, unwound.stack())
            || matches!(unwound, Unwound::Partial(_));
        if may_improve && thread.progress.copies < MAX_COPIES {
            self.reader.recycle(snapshot);
            return None;
        }

        let process = self.processes.get(&thread.process.pid());
        let mut stack = unwound.into_stack();
        if let Some((process, script)) = process.zip(script) {
            process.scripts.weave(script, &mut stack);
        }

        let watched = process.map_or(&[][..], |process| &process.watched);
        let keeps_snapshot = self.settings.keep_snapshots || !watched.is_empty();
        let capture = Box::new(Capture {
            watched: snapshot.words(watched),
            snapshot: keeps_snapshot.then(|| snapshot.compact()),
            schedule: thread.look.schedule,
            ..Capture::new(thread.tid, stack)
        });

        self.reader.recycle(snapshot);
        Some(capture)
    }
}
