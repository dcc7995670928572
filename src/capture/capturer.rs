//! Choosing how to read each thread, and remembering what makes the next look cheap.

use super::files::ThreadFiles;
use super::reach::Reach;
use super::reader::{Reader, Subject};
use super::{Capture, Outcome, Settings, Snapshot};
use crate::arch::Registers;
use crate::arch::syscall::Syscall;
use crate::module::{AddressSpace, Catalog};
use crate::stop::{Advice, Caution, Lifeline, Stopped, Stops, calls};
use crate::sys::{self, Tid};
use crate::target::thread::{self, Position, Schedule};
use crate::target::{Process, Refusal, why_not_stoppable};
use crate::unwind::{End, Stack};
use crate::wait::Evidence;
use rustc_hash::FxHashMap;
use std::sync::Arc;
use std::time::Duration;

/// How often one capture may copy the stack anew, each time reaching further.
const MAX_COPIES: u8 = 6;

/// What a stop yielded. It is unwound once the thread runs again.
struct Served {
    snapshot: Snapshot,
    returning: Option<(Syscall, i64)>,
}

/// The registers that a stop told of a sleeping thread, and the stack that they led to.
struct Remembered {
    registers: Registers,
    addresses: Vec<u64>,
}

struct Tracked {
    tid: Tid,
    process: Arc<Process>,
    files: ThreadFiles,
    reach: Reach,
    caution: Caution,
    /// The last capture holds for as long as the schedule is this one.
    resting: Option<Schedule>,
    /// The schedule at the look that led to a stop.
    schedule: Option<Schedule>,
    wants_stop: bool,
    served: Option<Served>,
    held: Option<Stopped>,
    remembered: Option<Remembered>,
    /// Where the last look stopped it, if it did.
    stopped_at: Option<Registers>,
    /// The kernel's frames of a blocked thread, from just before we asked it to stop.
    kernel: Vec<String>,
    /// We stopped it asleep without knowing its call, so its next run or two are only the call's restart.
    restarting: bool,
    /// Stopped time that no capture has reported yet.
    stopped: Duration,
    copies: u8,
    running_looks: u32,
}

/// Lives on the tracer thread: see [`crate::stop::trace`].
pub struct Capturer {
    settings: Settings,
    catalog: Arc<Catalog>,
    subjects: FxHashMap<Tid, Subject>,
    threads: FxHashMap<Tid, Box<Tracked>>,
    reader: Reader,
    stops: Stops,
    holding: bool,
    /// Why threads of a process could not be stopped, by pid.
    refusals: FxHashMap<Tid, Refusal>,
    new_refusals: Vec<(Tid, Refusal)>,
}

impl Capturer {
    pub fn new(settings: Settings, catalog: Arc<Catalog>, lifeline: Arc<Lifeline>) -> Capturer {
        Capturer {
            settings,
            catalog,
            subjects: FxHashMap::default(),
            threads: FxHashMap::default(),
            reader: Reader::default(),
            stops: Stops::new(lifeline),
            holding: false,
            refusals: FxHashMap::default(),
            new_refusals: Vec::new(),
        }
    }

    /// `is_old` says that the thread has a past that we have not seen, and so may be in the middle of anything.
    pub fn follow(&mut self, process: &Arc<Process>, tid: Tid, is_old: bool) {
        self.subjects.entry(process.pid()).or_insert_with(|| Subject {
            space: AddressSpace::new(Arc::clone(process), Arc::clone(&self.catalog)),
            watched: Vec::new(),
        });
        self.threads.entry(tid).or_insert_with(|| {
            Box::new(Tracked {
                tid,
                process: Arc::clone(process),
                files: ThreadFiles::default(),
                reach: Reach::new(!self.settings.keep_snapshots),
                caution: Caution::new(tid, is_old && !self.settings.no_stop),
                resting: None,
                schedule: None,
                wants_stop: false,
                served: None,
                held: None,
                remembered: None,
                stopped_at: None,
                kernel: Vec::new(),
                restarting: false,
                stopped: Duration::ZERO,
                copies: 0,
                running_looks: 0,
            })
        });
    }

    /// Drops what is known of a process whose threads are all gone.
    pub fn forget_process(&mut self, pid: Tid) {
        self.subjects.remove(&pid);
    }

    pub fn space(&mut self, pid: Tid) -> Option<&mut AddressSpace> {
        self.subjects.get_mut(&pid).map(|subject| &mut subject.space)
    }

    /// Why threads could not be stopped, by pid, as far as it has not been told before.
    pub fn take_new_refusals(&mut self) -> Vec<(Tid, Refusal)> {
        std::mem::take(&mut self.new_refusals)
    }

    /// The CPU time that the scheduler has booked for a thread.
    pub fn booked_ns(&mut self, tid: Tid) -> Option<u64> {
        let thread = self.threads.get_mut(&tid)?;
        let schedule = thread.files.schedule(&thread.process, tid);
        thread.files.settle(&mut self.settings.spare_files);
        Some(schedule?.running_ns)
    }

    /// Has these 32-bit words copied along with each stack of the process.
    pub fn watch(&mut self, pid: Tid, addresses: Vec<u64>) {
        if let Some(subject) = self.subjects.get_mut(&pid) {
            subject.watched = addresses;
        }
    }

    /// Turns [`Settings::all_registers`] on, also for the threads that have not moved since they were captured.
    pub fn learn_all_registers(&mut self) {
        self.settings.all_registers = true;
        self.threads.values_mut().for_each(|thread| thread.resting = None);
    }

    /// Keeps the threads that are stopped from now on stopped, until [`Capturer::release`].
    pub fn hold(&mut self) {
        self.holding = true;
    }

    /// Lets the held threads go, and returns for how long each was held.
    pub fn release(&mut self) -> Vec<(Tid, Duration)> {
        self.holding = false;
        self.threads.values_mut().filter_map(|thread| Some((thread.tid, thread.held.take()?.release()))).collect()
    }

    /// Sleeps for at most `timeout`, and serves the stops that arrive. It may return early.
    pub fn wait(&mut self, timeout: Duration) {
        if !self.serve_arrivals() {
            self.stops.sleep(timeout);
            self.serve_arrivals();
        }
    }

    /// It never waits for the thread. A thread that is `Gone` is no longer followed.
    pub fn look(&mut self, tid: Tid) -> Outcome {
        self.serve_arrivals();
        let Some(mut thread) = self.threads.remove(&tid) else { return Outcome::Gone };
        // Each further round is for a thread that moved as it was read, or for a copy that fell short.
        let mut outcome = (0..2 * MAX_COPIES).find_map(|_| self.try_look(&mut thread)).unwrap_or(Outcome::Pending);
        if let Outcome::Captured(capture) = &mut outcome {
            capture.stopped = std::mem::take(&mut thread.stopped);
            (thread.copies, thread.wants_stop) = (0, false);
        }
        if let Outcome::Gone = outcome {
            self.stops.forget(tid);
            thread.files.close(&mut self.settings.spare_files);
        } else {
            thread.files.settle(&mut self.settings.spare_files);
            self.threads.insert(tid, thread);
        }
        outcome
    }

    /// `None` asks for another try.
    fn try_look(&mut self, thread: &mut Tracked) -> Option<Outcome> {
        if let Some(served) = thread.served.take() {
            return self.read_served(thread, served);
        }
        if thread.held.is_some() {
            return Some(Outcome::Unchanged);
        }
        if thread.process.core().is_some() {
            return self.read_dumped(thread);
        }
        let schedule = thread.files.schedule(&thread.process, thread.tid);
        if schedule.is_some() && schedule == thread.resting {
            return Some(Outcome::Unchanged);
        }
        thread.resting = None;
        self.rehearse(thread);
        match thread.files.position(&thread.process, thread.tid) {
            Ok(Position::Blocked { call, sp, pc }) => self.read_blocked(thread, schedule, call, sp, pc),
            Ok(Position::Runnable) => self.read_running(thread, schedule),
            Err(_) => self.read_blind(thread, schedule),
        }
    }

    /// A copy takes three times as long with cold caches, so one that is likely to need a stop is made once before it.
    fn rehearse(&mut self, thread: &mut Tracked) {
        let registers = thread.stopped_at.take().filter(|registers| thread.reach.is_short(registers.sp()));
        if let Some((registers, subject)) = registers.zip(self.subjects.get(&thread.process.pid())) {
            let snapshot = self.reader.copy(thread.tid, registers, &thread.reach, subject);
            self.reader.recycle(snapshot);
        }
    }

    /// To us, a thread in a core file is one that is stopped for good.
    fn read_dumped(&mut self, thread: &mut Tracked) -> Option<Outcome> {
        let Some(dumped) = thread.process.core()?.thread(thread.tid) else { return Some(Outcome::Gone) };
        let subject = self.subjects.get(&thread.process.pid())?;
        let mut snapshot = self.reader.copy(thread.tid, dumped.registers, &thread.reach, subject);
        snapshot.other_registers = self.settings.all_registers.then(|| Box::new(dumped.other_registers));
        let returning = dumped.returning;
        self.read_served(thread, Served { snapshot, returning })
    }

    fn read_blocked(
        &mut self,
        thread: &mut Tracked,
        schedule: Option<Schedule>,
        call: Option<Syscall>,
        sp: u64,
        pc: u64,
    ) -> Option<Outcome> {
        let (tid, process) = (thread.tid, Arc::clone(&thread.process));
        let Some(stat) = process.stat(tid).filter(|stat| !stat.is_exiting()) else { return Some(Outcome::Gone) };
        // A thread that we asked to stop is about to, unless it sleeps where nothing wakes it.
        if self.stops.is_asked(tid) && stat.state != 'D' {
            thread.wants_stop = true;
            return Some(Outcome::Pending);
        }
        let subject = self.subjects.get_mut(&process.pid())?;
        let registers = Registers::of_blocked(pc, sp, call.as_ref());
        let mut snapshot = self.reader.copy(tid, registers, &thread.reach, subject);
        // Having been woken since does not move it, until it is given a CPU.
        let evidence = Evidence::gather(&process, if stat.state == 'R' { 'S' } else { stat.state }, call, sp);
        let kernel = self.settings.kernel.then(|| process.read_thread_file(tid, "stack").ok()).flatten();
        let has_stayed = match schedule {
            Some(_) => thread.files.schedule(&process, tid) == schedule,
            None => thread.files.position(&process, tid).ok() == Some(Position::Blocked { call, sp, pc }),
        };
        if !has_stayed {
            self.reader.recycle(snapshot);
            return None;
        }
        thread.caution.saw_blocked(&process, call.as_ref().filter(|_| evidence.state == 'S'), schedule);
        thread.kernel = kernel.map(|text| thread::parse_kernel_stack(&text)).unwrap_or_default();
        let is_harmless = || match evidence.state {
            'S' => call.is_some_and(|call| thread.caution.may_stop_asleep(&process, &call)),
            state => state == 'T',
        };
        let may_stop =
            !self.settings.no_stop && !self.refusals.contains_key(&process.pid()) && !self.stops.is_asked(tid);
        if self.settings.all_registers && may_stop && !stat.is_kernel_worker() && is_harmless() {
            self.reader.recycle(snapshot);
            return self.stop(thread, schedule).ok()?;
        }
        let mut unwind =
            |snapshot: &Snapshot, search| self.reader.unwind(snapshot, search, &mut thread.reach, &mut subject.space);
        let mut stack =
            if stat.is_kernel_worker() { Ok(Stack::missing(End::KernelWorker)) } else { unwind(&snapshot, false) };
        if stack.as_ref().is_ok_and(|stack| stack.end == End::NeedsRegister) {
            let known =
                thread.remembered.as_ref().filter(|known| (known.registers.pc(), known.registers.sp()) == (pc, sp));
            let recalled = known.and_then(|known| {
                snapshot.registers = known.registers;
                unwind(&snapshot, false).ok().filter(|stack| stack.addresses().eq(known.addresses.iter().copied()))
            });
            snapshot.registers = registers;
            stack = match recalled {
                Some(stack) => Ok(stack),
                None if may_stop && is_harmless() => {
                    self.reader.recycle(snapshot);
                    // After a refusal the next try searches instead.
                    return self.stop(thread, schedule).ok()?;
                }
                None => unwind(&snapshot, true),
            };
        }
        let mut capture = self.finish(thread, stack, snapshot)?;
        capture.kernel = std::mem::take(&mut thread.kernel);
        (capture.name, capture.blocked, capture.schedule) = (Some(stat.name), Some(evidence), schedule);
        thread.resting = schedule.filter(|_| capture.stack.end != End::CodeChanged);
        Some(Outcome::Captured(capture))
    }

    fn read_running(&mut self, thread: &mut Tracked, schedule: Option<Schedule>) -> Option<Outcome> {
        if self.stops.is_asked(thread.tid) {
            thread.wants_stop = true;
            return Some(Outcome::Pending);
        }
        let is_kernel_worker = || thread.process.stat(thread.tid).is_some_and(|stat| stat.is_kernel_worker());
        let why_not = match thread.caution.advise(&thread.process, schedule) {
            _ if self.settings.no_stop => End::NoStop,
            Advice::Wait => return Some(Outcome::Pending),
            Advice::Refrain => End::InTransfer,
            Advice::Stop if thread.running_looks == 0 && is_kernel_worker() => {
                return Some(Outcome::Captured(Box::new(Capture::new(thread.tid, Stack::missing(End::KernelWorker)))));
            }
            Advice::Stop => match self.stop(thread, schedule) {
                Ok(outcome) => return outcome,
                Err(why_not) => why_not,
            },
        };
        let mut capture = Capture::new(thread.tid, Stack::missing(why_not));
        (capture.name, capture.schedule) = (thread.name_now_and_then(), schedule);
        Some(Outcome::Captured(Box::new(capture)))
    }

    /// For when `syscall` cannot be read, which takes more than `CAP_SYS_PTRACE` for another user's process.
    fn read_blind(&mut self, thread: &mut Tracked, schedule: Option<Schedule>) -> Option<Outcome> {
        let (tid, process) = (thread.tid, Arc::clone(&thread.process));
        let Some(stat) = process.stat(tid).filter(|stat| !stat.is_exiting()) else { return Some(Outcome::Gone) };
        if stat.state == 'R' || self.stops.is_asked(tid) {
            return self.read_running(thread, schedule);
        }
        let runs = |schedule: Option<Schedule>| schedule.map_or(0, |schedule| schedule.runs);
        thread.resting = schedule;
        if std::mem::take(&mut thread.restarting) && runs(schedule) <= runs(thread.schedule) + 2 {
            return Some(Outcome::Unchanged);
        }
        let wchan = process.read_thread_file(tid, "wchan").unwrap_or_default();
        if !self.settings.no_stop
            && calls::sleep_survives_stop(&String::from_utf8_lossy(&wchan))
            && let Ok(outcome) = self.stop(thread, schedule)
        {
            (thread.restarting, thread.resting) = (true, None);
            return outcome;
        }
        let mut capture = Capture::new(tid, Stack::missing(End::NotPermitted));
        (capture.name, capture.blocked) = (Some(stat.name), Some(Evidence::gather(&process, stat.state, None, 0)));
        Some(Outcome::Captured(Box::new(capture)))
    }

    /// `Ok` is as for [`Capturer::try_look`]. `Err` says why the thread cannot be stopped.
    fn stop(&mut self, thread: &mut Tracked, schedule: Option<Schedule>) -> Result<Option<Outcome>, End> {
        (thread.wants_stop, thread.schedule) = (true, schedule);
        match self.stops.ask(&thread.process, thread.tid) {
            Ok(Some(stopped)) => {
                self.serve(thread, stopped);
                Ok(None)
            }
            Ok(None) => Ok(Some(Outcome::Pending)),
            Err(error) if sys::is_gone(&error) => Ok(Some(Outcome::Gone)),
            Err(_) => {
                let Some(refusal) = why_not_stoppable(&thread.process, thread.tid) else {
                    return Ok(Some(Outcome::Pending));
                };
                let is_traced = matches!(refusal, Refusal::Traced { .. });
                // A tracer that left a moment ago looks like any other refusal, so that one has to come twice.
                if !is_traced && std::mem::replace(&mut thread.copies, MAX_COPIES) != MAX_COPIES {
                    return Ok(None);
                }
                if self.refusals.insert(thread.process.pid(), refusal.clone()).as_ref() != Some(&refusal) {
                    self.new_refusals.push((thread.process.pid(), refusal));
                }
                Err(if is_traced { End::Traced } else { End::NotPermitted })
            }
        }
    }

    /// Returns whether any stop had arrived.
    fn serve_arrivals(&mut self) -> bool {
        let mut any = false;
        while let Some(stopped) = self.stops.next() {
            any = true;
            if let Some(mut thread) = self.threads.remove(&stopped.tid) {
                self.serve(&mut thread, stopped);
                self.threads.insert(thread.tid, thread);
            }
        }
        any
    }

    /// All that happens while a thread is stopped.
    fn serve(&mut self, thread: &mut Tracked, stopped: Stopped) {
        if let (true, Some(registers), Some(subject)) =
            (thread.wants_stop, stopped.registers, self.subjects.get(&thread.process.pid()))
        {
            let mut snapshot = self.reader.copy(thread.tid, registers, &thread.reach, subject);
            snapshot.other_registers =
                self.settings.all_registers.then(|| stopped.other_registers().map(Box::new)).flatten();
            (thread.served, thread.stopped_at) =
                (Some(Served { snapshot, returning: stopped.returning }), Some(registers));
            if self.holding {
                return thread.held = Some(stopped);
            }
        }
        thread.stopped += stopped.release();
    }

    fn read_served(&mut self, thread: &mut Tracked, Served { snapshot, returning }: Served) -> Option<Outcome> {
        let (process, registers) = (Arc::clone(&thread.process), snapshot.registers);
        thread.caution.saw_stop(&process, returning, thread.schedule);
        let space = &mut self.subjects.get_mut(&process.pid())?.space;
        let stack = self.reader.unwind(&snapshot, false, &mut thread.reach, space);
        let Some(mut capture) = self.finish(thread, stack, snapshot) else {
            if let Some(stopped) = thread.held.take() {
                self.serve(thread, stopped);
            }
            return None;
        };
        let call = returning.filter(|&(_, result)| calls::was_waiting(result)).map(|(call, _)| call);
        (capture.name, capture.schedule) = (thread.name_now_and_then(), thread.schedule);
        capture.is_waking = returning.is_some_and(|(call, result)| calls::has_slept(&call, result));
        // A thread that job control had stopped goes back to that stop once we let go.
        let is_suspended = thread.files.was_blocked() && process.stat(thread.tid).is_some_and(|stat| stat.state == 'T');
        let kernel = std::mem::take(&mut thread.kernel);
        if call.is_some() || is_suspended {
            capture.kernel = kernel;
            capture.blocked =
                Some(Evidence::gather(&process, if is_suspended { 'T' } else { 'S' }, call, registers.sp()));
            thread.remembered = Some(Remembered { registers, addresses: capture.stack.addresses().collect() });
        }
        Some(Outcome::Captured(capture))
    }

    /// `None` if another copy is worth making.
    fn finish(
        &mut self,
        thread: &mut Tracked,
        stack: Result<Stack, Stack>,
        snapshot: Snapshot,
    ) -> Option<Box<Capture>> {
        thread.copies += 1;
        let stack = stack.map_or_else(|partial| (thread.copies >= MAX_COPIES).then_some(partial), Some);
        let capture = stack.map(|stack| {
            let value = |&address: &u64| {
                Some((address, u32::from_le_bytes(*snapshot.bytes(address..address.checked_add(4)?)?.first_chunk()?)))
            };
            let watched = self.subjects.get(&thread.process.pid()).map_or(&[][..], |subject| &subject.watched);
            Box::new(Capture {
                watched: watched.iter().filter_map(value).collect(),
                snapshot: self.settings.keep_snapshots.then(|| snapshot.compact()),
                ..Capture::new(thread.tid, stack)
            })
        });
        self.reader.recycle(snapshot);
        capture
    }
}

impl Tracked {
    /// The name of a running thread, read often at first, when threads tend to name themselves, and then seldom.
    fn name_now_and_then(&mut self) -> Option<String> {
        self.running_looks = self.running_looks.wrapping_add(1);
        let is_due = self.running_looks.is_power_of_two() || self.running_looks.is_multiple_of(64);
        is_due.then(|| Some(self.process.stat(self.tid)?.name))?
    }
}
