//! The thread that opens events, reads counters and empties rings, within a budget of descriptors,
//! memory and time.

use super::counter::Counter;
use super::event::Event;
use super::process::ProcessCounters;
use super::samples::{self, Sample};
use super::tally::GrantedCounter;
use super::{CounterReport, Hint, Setup};
use crate::module::AddressSpace;
use crate::perf::Change;
use crate::sys::perf::{self, Ring};
use crate::sys::{self, Tid};
use crate::target::Process;
use crate::unwind::LateUnwinder;
use rustc_hash::FxHashMap;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

/// Counters are read this often, unless that would take more than one part in `READ_SHARE` of a
/// CPU.
const READ_INTERVAL: Duration = Duration::from_millis(500);
const READ_SHARE: u32 = 100;
const DRAIN_INTERVAL: Duration = Duration::from_millis(5);
/// In a process with at most this many threads, even the sleeping ones get their events at once.
const FEW_THREADS: usize = 32;
/// The most descriptors that one thread's counters take. A CPU has up to three kinds of core.
const FILES_PER_TALLY: usize = 3 * Counter::ALL.len();

const SMALLEST_RING: usize = 128 << 10;
const LARGEST_RING: usize = 8 << 20;
/// What all rings together may take of locked memory.
const RING_BUDGET: usize = 256 << 20;
/// Rings are sized for at least this many threads, since more may come.
const MIN_EXPECTED_THREADS: usize = 4;

struct Watched {
    counters: ProcessCounters,
    /// `None` if no event is sampled.
    space: Option<AddressSpace>,
}

/// The ring with one thread's samples of one event.
struct SampleRing {
    pid: Tid,
    tid: Tid,
    /// A position in [`Setup::sampled`].
    event: usize,
    ring: Ring,
    size: usize,
    /// How many dropped samples have been reported.
    lost: u64,
}

struct Watcher {
    /// Its `files` are the descriptors that are left.
    setup: Setup,
    /// `None` until the counters have been tried, on the first process.
    granted_counters: Option<Vec<GrantedCounter>>,
    processes: FxHashMap<Tid, Watched>,
    rings: Vec<SampleRing>,
    unwinder: LateUnwinder,
    /// What has not been sent yet.
    reports: Vec<CounterReport>,
}

/// Runs until it is told to end. `send` returns whether there is room for more samples.
pub fn watch(
    setup: Setup,
    hints: &Receiver<Hint>,
    mut send: impl FnMut(Vec<CounterReport>) -> bool,
) {
    let mut watcher = Watcher {
        setup,
        granted_counters: None,
        processes: FxHashMap::default(),
        rings: Vec::new(),
        unwinder: LateUnwinder::default(),
        reports: Vec::new(),
    };
    let mut next_reading = Instant::now() + READ_INTERVAL;
    let mut has_room = true;
    let mut is_over = false;

    while !is_over {
        // If there are rings, we wait for those. Otherwise we wait for hints.
        let mut ring_timeout = DRAIN_INTERVAL;
        let mut hint_timeout = Duration::ZERO;
        if watcher.rings.is_empty() {
            ring_timeout = Duration::ZERO;
            hint_timeout = next_reading.saturating_duration_since(Instant::now());
        }
        let exited = perf::wait(watcher.rings.iter().map(|ring| &ring.ring), ring_timeout);
        is_over = watcher.take_hints(hints, hint_timeout).is_break();

        // A ring that is left alone fills up, and the kernel counts what it drops.
        if has_room || is_over {
            watcher.drain(&exited);
        } else {
            std::thread::sleep(DRAIN_INTERVAL);
        }

        if is_over || Instant::now() >= next_reading {
            let before = sys::clock::own_thread();
            watcher.read_counters(is_over);
            let cost = sys::clock::own_thread() - before;
            next_reading = Instant::now() + READ_INTERVAL.max(cost * READ_SHARE);
        }
        has_room = send(std::mem::take(&mut watcher.reports));
    }
}

impl Watcher {
    /// Waits for a hint for at most `timeout`, and acts on all that are there. It breaks at the
    /// end.
    fn take_hints(&mut self, hints: &Receiver<Hint>, mut timeout: Duration) -> ControlFlow<()> {
        loop {
            match hints.recv_timeout(timeout) {
                Ok(Hint::Process(process, is_old)) => self.add_process(process, is_old),
                Ok(Hint::Active(pid, tid)) => self.activate(pid, tid),
                Err(RecvTimeoutError::Timeout) => return ControlFlow::Continue(()),
                Ok(Hint::End) | Err(RecvTimeoutError::Disconnected) => {
                    return ControlFlow::Break(());
                }
            }
            timeout = Duration::ZERO;
        }
    }

    fn is_sampling(&self) -> bool {
        !self.setup.sampled.is_empty()
    }

    fn note(&mut self, text: impl Into<String>) {
        self.reports.push(CounterReport::Note(text.into()));
    }

    /// `is_old` says that the process was there before us.
    fn add_process(&mut self, process: Arc<Process>, is_old: bool) {
        let pid = process.pid();
        if self.processes.contains_key(&pid) {
            return;
        }

        let threads = process.live_threads();
        let mut counters = ProcessCounters::new(Arc::clone(&process));
        if is_old {
            counters.count_from_now(&threads);
        }
        if self.granted_counters.is_none() {
            self.granted_counters = Some(self.probe_counters(process.live_thread()));
        }

        let new_space = || AddressSpace::new(process, Arc::clone(&self.setup.catalog));
        let space = self.is_sampling().then(new_space);
        self.processes.insert(pid, Watched { counters, space });

        // Most new children are gone before their counters would be open, and their totals are read
        // all the same.
        let is_new_child = !is_old && self.processes.len() > 1;
        if threads.len() <= FEW_THREADS && (!is_new_child || self.is_sampling()) {
            for tid in threads {
                self.activate(pid, tid);
            }
        }
    }

    /// Tries each counter on a thread. Only a hardware counter is missed if that fails, since the
    /// others are in `/proc` too.
    fn probe_counters(&mut self, tid: Tid) -> Vec<GrantedCounter> {
        let mut counters = Vec::new();
        let mut lacks_kernel = false;

        for counter in Counter::ALL {
            match Event::parse(counter.name()).and_then(|event| event.probe(tid, false)) {
                Ok(granted) => {
                    lacks_kernel |= counter.is_hardware() && !granted.with_kernel;
                    counters.push(GrantedCounter { counter, granted });
                }
                Err(why) if counter.is_hardware() => {
                    self.reports.push(CounterReport::Missing { counter, why })
                }
                Err(_) => {}
            }
        }

        if lacks_kernel {
            self.note("hardware counters leave out the kernel, which takes CAP_PERFMON");
        }
        counters
    }

    /// Opens the counters and the rings of a thread, unless it has them already.
    fn activate(&mut self, pid: Tid, tid: Tid) {
        let can_count = self.has_files_for_tally();
        let Some(Watched { counters, .. }) = self.processes.get_mut(&pid) else {
            return;
        };
        let Some(mut tally) = counters.new_tally(tid) else {
            return;
        };
        let process = Arc::clone(&counters.process);

        let granted = self.granted_counters.as_deref().unwrap_or_default();
        let is_counted = can_count && tally.open(tid, granted);
        let has_hardware = granted.iter().any(|each| each.counter.is_hardware());
        let is_alive = || process.stat(tid).is_some_and(|stat| !stat.is_exiting());
        if !is_counted && has_hardware && is_alive() {
            let note =
                "hardware counters leave out some threads, for lack of descriptors (ulimit -n)";
            self.reports.push(CounterReport::Note(note.into()));
        }
        let first_counts = counters.add(tid, tally, &mut self.setup.files);
        self.reports.push(first_counts);

        for event in 0..self.setup.sampled.len() {
            if let Err(why) = self.open_rings(&process, tid, event) {
                let name = &self.setup.sampled[event].event.name;
                self.note(format!("some threads are not sampled on {name}: {why}"));
            }
        }
    }

    /// Samples were asked for by name, so counters leave half of the descriptors to them.
    fn has_files_for_tally(&self) -> bool {
        let reserved = if self.is_sampling() {
            self.setup.files / 2 + self.rings.len()
        } else {
            0
        };
        self.setup.files >= reserved + FILES_PER_TALLY
    }

    /// Locked memory is scarce for an ordinary user, and the first thread must not take it all.
    fn fair_ring_size(&self, process: &Process) -> usize {
        let budget = RING_BUDGET.min(sys::own::lockable_memory());
        let left = budget.saturating_sub(self.rings.iter().map(|ring| ring.size).sum());

        let threads = process.thread_count();
        let expected_threads = threads.clamp(MIN_EXPECTED_THREADS, FEW_THREADS);
        let sharers = (expected_threads * self.setup.sampled.len()).max(self.rings.len());

        // The size of a ring has to be a power of two.
        1 << (left / sharers).clamp(SMALLEST_RING, LARGEST_RING).ilog2()
    }

    /// Starts to sample a thread on an event, with smaller rings if need be. `Err` says why it
    /// cannot be done.
    fn open_rings(&mut self, process: &Process, tid: Tid, event: usize) -> Result<(), String> {
        let mut size = self.fair_ring_size(process);
        if self.setup.files == 0 {
            return Err("there are too few descriptors (ulimit -n)".into());
        }

        let rings = loop {
            match samples::open(&self.setup.sampled[event], tid, size) {
                Ok(rings) => break rings,
                Err(error) if sys::is_gone(&error) => return Ok(()),
                Err(error) if size > SMALLEST_RING => {
                    log::debug!("thread {tid} cannot have a ring of {size} bytes: {error}");
                    size /= 2;
                }
                Err(error) if matches!(error.raw_os_error(), Some(libc::EPERM | libc::ENOMEM)) => {
                    return Err("there is too little locked memory (ulimit -l)".into());
                }
                Err(error) => return Err(sys::reason(&error)),
            }
        };

        self.setup.files = self.setup.files.saturating_sub(rings.len());
        for ring in rings {
            self.rings.push(SampleRing {
                pid: process.pid(),
                tid,
                event,
                ring,
                size,
                lost: 0,
            });
        }
        Ok(())
    }

    /// Empties every ring, and closes those whose threads have exited. `exited` says which, for the
    /// rings that there were before the latest hints.
    fn drain(&mut self, exited: &[bool]) {
        let mut exited = exited.iter();
        let mut rings = std::mem::take(&mut self.rings);

        rings.retain_mut(|ring| {
            let has_exited = exited.next() == Some(&true);
            if !self.drain_ring(ring) {
                return false;
            }
            if has_exited {
                self.setup.files += 1;
            }
            !has_exited
        });
        self.rings = rings;
    }

    /// Returns false if the ring's process is no longer watched.
    fn drain_ring(&mut self, ring: &mut SampleRing) -> bool {
        let SampleRing {
            pid, tid, event, ..
        } = *ring;
        let watched = self.processes.get_mut(&pid);
        let Some(space) = watched.and_then(|watched| watched.space.as_mut()) else {
            return false;
        };

        if ring.ring.waiting() == 0 {
            return true;
        }

        let granted = &self.setup.sampled[event];
        let format = granted.sample_format();
        let mut lost_by_records = ring.lost;
        self.unwinder.begin();
        ring.ring.drain(|fields| {
            match format.parse(fields, |_| true).map(|record| record.change) {
                Some(Change::Sample(raw)) => {
                    let sample = Sample::unwind(&raw, tid, granted, &mut self.unwinder, space);
                    self.reports
                        .push(CounterReport::Sample { pid, event, sample });
                }
                Some(Change::Lost(samples)) => lost_by_records += samples,
                _ => {}
            }
        });

        // The record of a loss is written only with the next sample, which may never come. So we
        // prefer the event's own count, which the kernel keeps from Linux 6.0 on.
        let lost = ring.ring.event().lost_samples().unwrap_or(lost_by_records);
        if lost > ring.lost {
            let samples = lost - ring.lost;
            self.reports.push(CounterReport::Lost { event, samples });
            ring.lost = lost;
        }
        true
    }

    /// Reads the counters of every process, and is done with those that have ended. At the last
    /// reading it is done with all.
    fn read_counters(&mut self, is_last: bool) {
        self.processes.retain(|&pid, Watched { counters, .. }| {
            counters.read(&mut self.setup.files, &mut self.reports);

            let has_rings = || self.rings.iter().any(|ring| ring.pid == pid);
            let stays = !is_last && (counters.process.thread_count() > 0 || has_rings());
            if !stays {
                self.reports.push(counters.report_rest());
            }
            stays
        });
    }
}
