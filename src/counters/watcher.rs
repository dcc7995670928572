//! The thread that opens events, reads counters and empties rings, within a budget of descriptors,
//! memory and time.

use super::event::{Event, Granted};
use super::samples::{self, SMALLEST_RING, Sample};
use super::tally::{self, COUNTERS, Count, SOFTWARE, Software, Tally};
use crate::module::{AddressSpace, Catalog};
use crate::perf::Change;
use crate::sys::perf::{self, Ring};
use crate::sys::{self, Tid};
use crate::target::Process;
use crate::unwind::LateUnwinder;
use rustc_hash::FxHashMap;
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
const LARGEST_RING: usize = 8 << 20;
/// What all rings together may take of locked memory.
const RING_BUDGET: usize = 256 << 20;

pub enum Hint {
    /// With whether it was there before us, so that its counts do not start from its birth.
    Process(Arc<Process>, bool),
    /// A thread of a process has run.
    Active(Tid, Tid),
    End,
}

pub enum Report {
    /// Without a thread, what the process has used in threads that were never read.
    Counts {
        pid: Tid,
        tid: Option<Tid>,
        counts: Vec<Count>,
    },
    /// `event` is a position in [`Setup::sampled`].
    Sample {
        pid: Tid,
        event: usize,
        sample: Sample,
    },
    Lost {
        event: usize,
        samples: u64,
    },
    /// Why a counter cannot be had.
    Missing {
        counter: usize,
        why: String,
    },
    Note(String),
}

pub struct Setup {
    pub sampled: Vec<Granted>,
    pub files: usize,
    pub catalog: Arc<Catalog>,
}

struct Watched {
    process: Arc<Process>,
    space: Option<AddressSpace>,
    /// The threads that have not run yet, as they were when we came.
    baselines: FxHashMap<Tid, Software>,
    active: FxHashMap<Tid, Tally>,
    /// For task-clock and page faults: the whole process's count when we came, its latest, and its
    /// threads' sum.
    whole: [[u64; 3]; 2],
}

struct Source {
    pid: Tid,
    tid: Tid,
    event: usize,
    ring: Ring,
    size: usize,
}

struct Watcher {
    setup: Setup,
    /// By counter. Empty until the first process has been tried.
    counted: Vec<Option<Granted>>,
    processes: FxHashMap<Tid, Watched>,
    sources: Vec<Source>,
    unwinder: LateUnwinder,
    reports: Vec<Report>,
}

/// Runs until it is told to end. `send` returns whether there is room for more samples.
pub fn watch(setup: Setup, hints: &Receiver<Hint>, mut send: impl FnMut(Vec<Report>) -> bool) {
    let mut watcher = Watcher {
        setup,
        counted: Vec::new(),
        processes: FxHashMap::default(),
        sources: Vec::new(),
        unwinder: LateUnwinder::default(),
        reports: Vec::new(),
    };
    let (mut next_reading, mut is_over, mut has_room) =
        (Instant::now() + READ_INTERVAL, false, true);
    while !is_over {
        let exited = perf::wait(
            watcher.sources.iter().map(|source| &source.ring),
            if watcher.sources.is_empty() {
                Duration::ZERO
            } else {
                DRAIN_INTERVAL
            },
        );
        let mut timeout = if watcher.sources.is_empty() {
            next_reading.saturating_duration_since(Instant::now())
        } else {
            Duration::ZERO
        };
        while !is_over {
            match hints.recv_timeout(std::mem::take(&mut timeout)) {
                Ok(Hint::Process(process, is_old)) => watcher.adopt(process, is_old),
                Ok(Hint::Active(pid, tid)) => watcher.activate(pid, tid),
                Err(RecvTimeoutError::Timeout) => break,
                Ok(Hint::End) | Err(RecvTimeoutError::Disconnected) => is_over = true,
            }
        }
        // A ring that is left alone fills up, and the kernel counts what it drops.
        match has_room || is_over {
            true => watcher.drain(&exited),
            false => std::thread::sleep(DRAIN_INTERVAL),
        }
        if is_over || Instant::now() >= next_reading {
            let before = sys::clock::own_thread();
            watcher.read_counters(is_over);
            next_reading = Instant::now()
                + READ_INTERVAL.max((sys::clock::own_thread() - before) * READ_SHARE);
        }
        has_room = send(std::mem::take(&mut watcher.reports));
    }
}

/// The task-clock and page faults of a whole process, with the threads that have exited.
fn whole_counts(process: &Process) -> [Option<u64>; 2] {
    [
        sys::clock::of_process(process.pid()).map(|time| time.as_nanos() as u64),
        process.faults(),
    ]
}

/// The counters that [`whole_counts`] gives.
const WHOLE: [usize; 2] = [0, 3];

impl Watcher {
    fn adopt(&mut self, process: Arc<Process>, is_old: bool) {
        let pid = process.pid();
        if self.processes.contains_key(&pid) {
            return;
        }
        let threads = process.live_threads();
        let whole = whole_counts(&process).map(|count| {
            count
                .filter(|_| is_old)
                .map_or([0; 3], |count| [count, count, 0])
        });
        let baselines = threads
            .iter()
            .filter(|_| is_old)
            .filter_map(|&tid| Some((tid, tally::from_proc(&process, tid)?)))
            .collect();
        if self.counted.is_empty() {
            self.probe(process.live_thread());
        }
        let space = (!self.setup.sampled.is_empty())
            .then(|| AddressSpace::new(Arc::clone(&process), Arc::clone(&self.setup.catalog)));
        self.processes.insert(
            pid,
            Watched {
                process,
                space,
                baselines,
                active: FxHashMap::default(),
                whole,
            },
        );
        // Most new children are gone before their counters would be open, and their totals are read
        // all the same.
        let is_new_child = !is_old && self.processes.len() > 1 && self.setup.sampled.is_empty();
        if threads.len() <= FEW_THREADS && !is_new_child {
            threads.into_iter().for_each(|tid| self.activate(pid, tid));
        }
    }

    fn probe(&mut self, tid: Tid) {
        let results: Vec<_> = COUNTERS
            .iter()
            .map(|name| Event::parse(name).and_then(|event| event.probe(tid, false)))
            .collect();
        self.reports
            .extend(
                results
                    .iter()
                    .enumerate()
                    .skip(SOFTWARE)
                    .filter_map(|(counter, result)| {
                        Some(Report::Missing {
                            counter,
                            why: result.as_ref().err()?.clone(),
                        })
                    }),
            );
        if results
            .iter()
            .skip(SOFTWARE)
            .flatten()
            .any(|granted| !granted.with_kernel)
        {
            self.reports.push(Report::Note(
                "hardware counters leave out the kernel, which takes CAP_PERFMON".into(),
            ));
        }
        self.counted = results.into_iter().map(Result::ok).collect();
    }

    fn activate(&mut self, pid: Tid, tid: Tid) {
        let Some(watched) = self
            .processes
            .get_mut(&pid)
            .filter(|watched| !watched.active.contains_key(&tid))
        else {
            return;
        };
        let mut tally = Tally::new(watched.baselines.remove(&tid));
        // Samples were asked for by name, so counters leave half of the descriptors to them.
        let reserved = if self.setup.sampled.is_empty() {
            0
        } else {
            self.setup.files / 2 + self.sources.len()
        };
        let is_counted =
            self.setup.files >= reserved + 3 * COUNTERS.len() && tally.open(tid, &self.counted);
        let (process, is_alive) = (Arc::clone(&watched.process), || {
            watched
                .process
                .stat(tid)
                .is_some_and(|stat| !stat.is_exiting())
        });
        if !is_counted && self.counted.iter().skip(SOFTWARE).any(Option::is_some) && is_alive() {
            self.reports.push(Report::Note(
                "hardware counters leave out some threads, for lack of descriptors (ulimit -n)"
                    .into(),
            ));
        }
        // What a new thread has done so far is in `/proc` only, and is lost if it exits before the
        // next reading.
        let counts = tally.read(&process, tid).0;
        self.setup.files = self.setup.files.saturating_sub(tally.files());
        watched.active.insert(tid, tally);
        watched.report(tid, counts, &mut self.reports);
        (0..self.setup.sampled.len()).for_each(|event| self.open_rings(&process, tid, event));
    }

    fn open_rings(&mut self, process: &Process, tid: Tid, event: usize) {
        let granted = &self.setup.sampled[event];
        // Locked memory is scarce for an ordinary user, and the first thread must not take it all.
        let left = RING_BUDGET
            .min(sys::own::lockable_memory())
            .saturating_sub(self.sources.iter().map(|source| source.size).sum());
        let sharers = (process.thread_count().clamp(4, FEW_THREADS) * self.setup.sampled.len())
            .max(self.sources.len());
        let mut size = 1 << (left / sharers).clamp(SMALLEST_RING, LARGEST_RING).ilog2();
        let why = loop {
            if self.setup.files == 0 {
                break "there are too few descriptors (ulimit -n)".to_owned();
            }
            match samples::open(granted, tid, size) {
                Ok(rings) => {
                    self.setup.files = self.setup.files.saturating_sub(rings.len());
                    return self.sources.extend(rings.into_iter().map(|ring| Source {
                        pid: process.pid(),
                        tid,
                        event,
                        ring,
                        size,
                    }));
                }
                Err(error) if sys::is_gone(&error) => return,
                Err(_) if size > SMALLEST_RING => size /= 2,
                Err(error) if matches!(error.raw_os_error(), Some(libc::EPERM | libc::ENOMEM)) => {
                    break "there is too little locked memory (ulimit -l)".to_owned();
                }
                Err(error) => break sys::reason(&error),
            }
        };
        self.reports.push(Report::Note(format!(
            "some threads are not sampled on {}: {why}",
            granted.event.name
        )));
    }

    /// `exited` is by source, as far as it goes.
    fn drain(&mut self, exited: &[bool]) {
        let mut exited = exited.iter();
        self.sources.retain_mut(
            |&mut Source {
                 pid,
                 tid,
                 event,
                 ref mut ring,
                 ..
             }| {
                let is_over = exited.next() == Some(&true);
                let Some(space) = self
                    .processes
                    .get_mut(&pid)
                    .and_then(|watched| watched.space.as_mut())
                else {
                    return false;
                };

                let granted = &self.setup.sampled[event];
                self.unwinder.begin();
                ring.drain(|fields| {
                    match granted
                        .sample_format()
                        .parse(fields, |_| true)
                        .map(|record| record.change)
                    {
                        Some(Change::Sample(raw)) => {
                            let sample =
                                Sample::unwind(&raw, tid, granted, &mut self.unwinder, space);
                            self.reports.push(Report::Sample { pid, event, sample });
                        }
                        Some(Change::Lost(samples)) => {
                            self.reports.push(Report::Lost { event, samples })
                        }
                        _ => {}
                    }
                });

                self.setup.files += usize::from(is_over);
                !is_over
            },
        );
    }

    fn read_counters(&mut self, is_last: bool) {
        self.processes.retain(|&pid, watched| {
            let whole = whole_counts(&watched.process);
            for tid in watched.active.keys().copied().collect::<Vec<_>>() {
                let Some(mut tally) = watched.active.remove(&tid) else {
                    continue;
                };
                self.setup.files += tally.files();
                let (counts, is_there) = tally.read(&watched.process, tid);
                watched.report(tid, counts, &mut self.reports);
                if is_there {
                    self.setup.files -= tally.files();
                    watched.active.insert(tid, tally);
                }
            }
            watched
                .whole
                .iter_mut()
                .zip(whole)
                .for_each(|([_, latest, _], now)| *latest = now.unwrap_or(0).max(*latest));
            let stays = !is_last
                && (watched.process.thread_count() > 0
                    || self.sources.iter().any(|source| source.pid == pid));
            if !stays {
                let rest = |(counter, [first, latest, read]): (usize, [u64; 3])| Count {
                    counter,
                    value: latest.saturating_sub(first + read),
                    is_scaled: false,
                };
                self.reports.push(Report::Counts {
                    pid,
                    tid: None,
                    counts: WHOLE.into_iter().zip(watched.whole).map(rest).collect(),
                });
            }
            stays
        });
    }
}

impl Watched {
    fn report(&mut self, tid: Tid, counts: Vec<Count>, reports: &mut Vec<Report>) {
        for (counter, [_, _, read]) in WHOLE.into_iter().zip(&mut self.whole) {
            *read += counts
                .iter()
                .filter(|count| count.counter == counter)
                .map(|count| count.value)
                .sum::<u64>();
        }
        reports.push(Report::Counts {
            pid: self.process.pid(),
            tid: Some(tid),
            counts,
        });
    }
}
