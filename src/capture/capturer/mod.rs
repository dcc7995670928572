//! Looking at threads, and remembering what makes the next look cheap.

mod blocked;
mod running;

use super::files::ThreadFiles;
use super::join::Joins;
use super::reach::Reach;
use super::reader::{Reader, Subject};
use super::{Capture, Outcome, Settings, Snapshot, Source, Verdict};
use crate::Refusal;
use crate::arch::Registers;
use crate::model::Nanos;
use crate::module::{AddressSpace, Catalog};
use crate::perf::{Probe, RawSample};
use crate::stop::{Backoff, Stopped, Stops, Watchdog};
use crate::sys::{self, Tid};
use crate::target::thread::{Position, Schedule};
use crate::target::{Process, Shortage};
use crate::unwind::{End, LateUnwinder, Stack};
use blocked::KnownSleeps;
use running::{Request, Served};
use rustc_hash::FxHashMap;
use std::sync::Arc;
use std::time::Duration;

/// How often one capture may copy the stack anew, each time reaching further.
const MAX_COPIES: u8 = 6;

/// What is known of one thread.
struct Tracked {
    pub tid: Tid,
    pub process: Arc<Process>,
    pub files: ThreadFiles,
    pub reach: Reach,
    pub backoff: Backoff,
    pub sleeps: KnownSleeps,
    pub joins: Joins,
    /// The schedule at the latest look, and the time of that.
    pub schedule: Option<Schedule>,
    pub looked_at: Nanos,
    /// That look found it able to run.
    pub was_runnable: bool,
    /// The last capture holds for as long as the schedule is this one.
    pub resting: Option<Schedule>,
    /// The stop that we wait for, and what it has yielded once it has come.
    pub request: Option<Request>,
    pub served: Option<Served>,
    pub held: Option<Stopped>,
    /// The sample that we wait for, with the schedule when we asked for it.
    pub probe: Option<(Probe, Option<Schedule>)>,
    /// Where the last look stopped it, if it did.
    pub stopped_at: Option<Registers>,
    /// Stopped time that no capture has reported yet.
    pub stopped: Duration,
    /// How many copies the present capture has taken.
    pub copies: u8,
    pub captures: u32,
    /// `None` until it has been asked.
    pub is_kernel_worker: Option<bool>,
}

/// Lives on the tracer thread: see [`crate::stop::trace`].
pub struct Capturer {
    settings: Settings,
    catalog: Arc<Catalog>,
    subjects: FxHashMap<Tid, Subject>,
    threads: FxHashMap<Tid, Box<Tracked>>,
    reader: Reader,
    late: LateUnwinder,
    stops: Stops,
    holding: bool,
    /// How many threads have a probe open.
    probes: usize,
    /// Why threads of a process could not be stopped, by pid.
    refusals: FxHashMap<Tid, Refusal>,
    new_refusals: Vec<(Tid, Refusal)>,
}

impl Capturer {
    pub fn new(settings: Settings, catalog: Arc<Catalog>, watchdog: Arc<Watchdog>) -> Capturer {
        Capturer {
            settings,
            catalog,
            subjects: FxHashMap::default(),
            threads: FxHashMap::default(),
            reader: Reader::default(),
            late: LateUnwinder::default(),
            stops: Stops::new(watchdog),
            holding: false,
            probes: 0,
            refusals: FxHashMap::default(),
            new_refusals: Vec::new(),
        }
    }

    pub fn follow_process(&mut self, process: &Arc<Process>) {
        self.subjects
            .entry(process.pid())
            .or_insert_with(|| Subject {
                space: AddressSpace::new(Arc::clone(process), Arc::clone(&self.catalog)),
                watched: Vec::new(),
            });
    }

    /// `is_old` says that the thread has a past that we have not seen, and so may be in the middle
    /// of anything.
    pub fn follow(&mut self, process: &Arc<Process>, tid: Tid, is_old: bool) {
        self.follow_process(process);
        self.threads.entry(tid).or_insert_with(|| {
            Box::new(Tracked {
                tid,
                process: Arc::clone(process),
                files: ThreadFiles::default(),
                reach: Reach::new(!self.settings.keep_snapshots),
                backoff: Backoff::new(tid, is_old && !self.settings.no_stop),
                sleeps: KnownSleeps::default(),
                joins: Joins::default(),
                schedule: None,
                looked_at: 0,
                was_runnable: false,
                resting: None,
                request: None,
                served: None,
                held: None,
                probe: None,
                stopped_at: None,
                stopped: Duration::ZERO,
                copies: 0,
                captures: 0,
                is_kernel_worker: None,
            })
        });
    }

    /// Drops what is known of a thread that has exited.
    pub fn forget(&mut self, tid: Tid) {
        if let Some(mut thread) = self.threads.remove(&tid) {
            self.drop_probe(&mut thread);
            self.stops.forget(tid);
            thread.files.close(&mut self.settings.spare_files);
        }
    }

    /// Drops what is known of a process whose threads are all gone.
    pub fn forget_process(&mut self, pid: Tid) {
        self.subjects.remove(&pid);
        self.refusals.remove(&pid);
    }

    /// Keeps no file open between looks from now on.
    pub fn close_files(&mut self) {
        for thread in self.threads.values_mut() {
            thread.files.close(&mut self.settings.spare_files);
        }
        self.settings.spare_files = 0;
    }

    pub fn space(&mut self, pid: Tid) -> Option<&mut AddressSpace> {
        self.subjects
            .get_mut(&pid)
            .map(|subject| &mut subject.space)
    }

    /// Why threads could not be stopped, by pid, as far as it has not been told before.
    pub fn take_new_refusals(&mut self) -> Vec<(Tid, Refusal)> {
        std::mem::take(&mut self.new_refusals)
    }

    /// The scheduler's account of a thread at the latest look.
    pub fn schedule(&self, tid: Tid) -> Option<Schedule> {
        self.threads.get(&tid)?.schedule
    }

    /// Whether a look since this time has found the thread able to run.
    pub fn was_runnable(&self, tid: Tid, since: Nanos) -> bool {
        self.threads
            .get(&tid)
            .is_some_and(|thread| thread.was_runnable && thread.looked_at >= since)
    }

    /// The CPU time that the scheduler has booked for a thread by now.
    pub fn booked_ns(&mut self, tid: Tid) -> Option<u64> {
        let thread = self.threads.get_mut(&tid)?;
        let schedule = thread.files.schedule(&thread.process, tid);
        thread.files.settle(&mut self.settings.spare_files);
        Some(schedule?.running_ns)
    }

    /// Why a thread that is still pending has no stack yet.
    pub fn why_pending(&self, tid: Tid) -> End {
        if self.stops.is_asked(tid) || self.probes == 0 {
            End::StopTimedOut
        } else {
            End::NotScheduled
        }
    }

    /// Has these 32-bit words copied along with each stack of the process.
    pub fn watch(&mut self, pid: Tid, addresses: Vec<u64>) {
        if let Some(subject) = self.subjects.get_mut(&pid) {
            subject.watched = addresses;
        }
    }

    /// Turns [`Settings::all_registers`] on, also for the threads that have not moved since they
    /// were captured.
    pub fn learn_all_registers(&mut self) {
        self.settings.all_registers = true;
        self.threads
            .values_mut()
            .for_each(|thread| thread.resting = None);
    }

    /// Keeps the threads that are stopped from now on stopped, until [`Capturer::release`].
    pub fn hold(&mut self) {
        self.holding = true;
    }

    /// Lets the held threads go, and returns for how long each was held.
    pub fn release(&mut self) -> Vec<(Tid, Duration)> {
        self.holding = false;
        self.threads
            .values_mut()
            .filter_map(|thread| Some((thread.tid, thread.held.take()?.release())))
            .collect()
    }

    /// Sleeps for at most `timeout`, and serves the stops that arrive. It may return early.
    pub fn wait(&mut self, timeout: Duration) {
        if !self.serve_arrivals() {
            self.stops.sleep(timeout);
            self.serve_arrivals();
        }
    }

    /// Has the next samples check that their modules are still in their places.
    pub fn doubt_modules(&mut self) {
        self.late.begin();
    }

    /// The stack of a thread's sample. `pid` is the process whose code it ran, which may be its
    /// parent.
    pub fn unwind_sample(&mut self, pid: Tid, tid: Tid, sample: &RawSample) -> Stack {
        let Some(subject) = self.subjects.get_mut(&pid) else {
            return Stack::missing(End::Exited);
        };
        match self.threads.get_mut(&tid) {
            Some(thread) => thread
                .joins
                .unwind(sample, tid, &mut self.late, &mut subject.space),
            None => Joins::default().unwind(sample, tid, &mut self.late, &mut subject.space),
        }
    }

    /// It never waits for the thread. If the thread can run, the first of the `sources` that serves
    /// gives its stack. A thread that is `Gone` is no longer followed.
    pub fn look(&mut self, tid: Tid, sources: &[Source]) -> Outcome {
        self.serve_arrivals();
        let Some(mut thread) = self.threads.remove(&tid) else {
            return Outcome::Gone;
        };

        // Each further round is for a thread that moved as it was read, or for a copy that fell
        // short.
        let shortage = Shortage::watch();
        let outcome = (0..2 * MAX_COPIES).find_map(|_| self.try_look(&mut thread, sources));
        let mut outcome = outcome
            .filter(|outcome| !(matches!(outcome, Outcome::Gone) && shortage.has_occurred()));

        if let Some(Outcome::Captured(capture)) = &mut outcome {
            capture.stopped = std::mem::take(&mut thread.stopped);
            thread.copies = 0;
            thread.request = None;
            thread.captures = thread.captures.wrapping_add(1);
            self.drop_probe(&mut thread);
        }

        thread.files.settle(&mut self.settings.spare_files);
        self.threads.insert(tid, thread);
        if let Some(Outcome::Gone) = outcome {
            self.forget(tid);
        }
        outcome.unwrap_or(Outcome::Pending)
    }

    /// `None` asks for another try.
    fn try_look(&mut self, thread: &mut Tracked, sources: &[Source]) -> Option<Outcome> {
        if let Some(served) = thread.served.take() {
            return self.read_served(thread, served);
        }
        if let Some(probed) = thread.probe.as_mut().and_then(|(probe, _)| probe.take()) {
            return self.read_probed(thread, probed.sample);
        }
        if thread.held.is_some() {
            return Some(Outcome::Unchanged);
        }
        if !thread.process.can_run() {
            return self.read_dumped(thread);
        }

        thread.schedule = thread.files.schedule(&thread.process, thread.tid);
        thread.looked_at = sys::clock::now();
        thread.was_runnable = false;
        if thread.schedule.is_some() && thread.schedule == thread.resting {
            return Some(Outcome::Unchanged);
        }
        thread.resting = None;

        self.warm_caches(thread);
        match thread.files.position(&thread.process, thread.tid) {
            Ok(Position::Blocked { call, sp, pc }) => self.read_blocked(thread, call, sp, pc),
            Ok(Position::Runnable) => self.read_running(thread, sources),
            Err(_) => self.read_blind(thread, sources),
        }
    }

    /// A copy takes three times as long with cold caches, so one that is likely to need a stop is
    /// made once before it.
    fn warm_caches(&mut self, thread: &mut Tracked) {
        let registers = thread
            .stopped_at
            .take()
            .filter(|registers| thread.reach.is_short(registers.sp()));
        if let Some((registers, subject)) = registers.zip(self.subjects.get(&thread.process.pid()))
        {
            let snapshot = self
                .reader
                .copy(thread.tid, registers, &thread.reach, subject);
            self.reader.recycle(snapshot);
        }
    }

    /// To us, a thread in a core file is one that is stopped for good.
    fn read_dumped(&mut self, thread: &mut Tracked) -> Option<Outcome> {
        let Some(dumped) = thread.process.saved_thread(thread.tid) else {
            return Some(Outcome::Gone);
        };
        let subject = self.subjects.get(&thread.process.pid())?;

        let mut snapshot = self
            .reader
            .copy(thread.tid, dumped.registers, &thread.reach, subject);
        snapshot.other_registers = self
            .settings
            .all_registers
            .then(|| Box::new(dumped.other_registers));
        let served = Served {
            snapshot,
            returning: dumped.returning,
            verdict: Verdict::Runnable,
            schedule: None,
            at: 0,
        };
        self.read_served(thread, served)
    }

    /// `None` if another copy is worth making. `stack` is as [`Reader::unwind`] gives it.
    fn finish(
        &mut self,
        thread: &mut Tracked,
        stack: Result<Stack, Stack>,
        snapshot: Snapshot,
    ) -> Option<Box<Capture>> {
        thread.copies += 1;
        let stack = stack.map_or_else(
            |partial| (thread.copies >= MAX_COPIES).then_some(partial),
            Some,
        );

        let capture = stack.map(|stack| {
            let value = |&address: &u64| {
                Some((
                    address,
                    u32::from_le_bytes(
                        *snapshot
                            .bytes(address..address.checked_add(4)?)?
                            .first_chunk()?,
                    ),
                ))
            };
            let watched = self
                .subjects
                .get(&thread.process.pid())
                .map_or(&[][..], |subject| &subject.watched);
            Box::new(Capture {
                watched: watched.iter().filter_map(value).collect(),
                snapshot: self.settings.keep_snapshots.then(|| snapshot.compact()),
                schedule: thread.schedule,
                ..Capture::new(thread.tid, stack)
            })
        });

        self.reader.recycle(snapshot);
        capture
    }
}
