//! Records for what the probes report, and what the samples show of a thread during its slow calls.

use super::emitter::Emitter;
use super::threads::Threads;
use crate::analysis::sums::ranked;
use crate::model::probe::{Doing, Hits, ProbeKind, SlowCall, Unclosed};
use crate::model::record::{Record, State};
use crate::model::{Id, MICROSECOND, MILLISECOND, Nanos, ProbeId, StackId, ThreadId};
use crate::sys::Tid;
use crate::trace::{Key, Report, Reports, Slow};
use rustc_hash::FxHashMap;
use std::collections::VecDeque;
use std::sync::mpsc::Receiver;

/// The samples of a moment have all come once the run's clock is so far past it.
const SAMPLE_DELAY: Nanos = 50 * MILLISECOND;
/// So many sightings of each thread are kept, and so many of all threads that have exited.
const MAX_SIGHTINGS: usize = 1024;
const MAX_EXITED: usize = 1024;
const MAX_DOINGS: usize = 4;

pub struct ProbeRecords {
    reports: Receiver<Reports>,
    /// By the number that their reports have.
    probes: FxHashMap<usize, Probe>,
    /// The slow calls whose samples may not have come yet.
    waiting: Vec<(SlowCall, Slow)>,
    /// They are kept only while some function is traced.
    sightings: FxHashMap<Tid, VecDeque<Sighting>>,
    exited: VecDeque<Tid>,
    traced_functions: usize,
}

struct Probe {
    id: ProbeId,
    kind: ProbeKind,
    /// By their keys.
    stacks: Vec<StackId>,
}

#[derive(Clone, Copy)]
struct Sighting {
    at: Nanos,
    stack: StackId,
    state: State,
}

impl Probe {
    fn place(&self, key: Key, threads: &mut Threads, emitter: &mut Emitter) -> (ThreadId, StackId) {
        let mut stack = self.stacks[key.stack.0 as usize];
        if self.kind == ProbeKind::Syscalls {
            let text = format!("[system call {}]", key.label);
            stack = (emitter.stacks).remark(Some(stack), text, None, &mut emitter.records);
        }
        let pid = emitter.root.pid();
        match self.kind {
            ProbeKind::Writes => (threads.distinct_row_for(pid, key.tid, emitter), stack),
            _ => (threads.row_for(pid, key.tid, emitter), stack),
        }
    }
}

impl ProbeRecords {
    pub fn new(reports: Receiver<Reports>) -> ProbeRecords {
        ProbeRecords {
            reports,
            probes: FxHashMap::default(),
            waiting: Vec::new(),
            sightings: FxHashMap::default(),
            exited: VecDeque::new(),
            traced_functions: 0,
        }
    }

    pub fn add_sighting(&mut self, tid: Tid, at: Nanos, stack: StackId, state: State) {
        if self.traced_functions > 0 {
            let sightings = self.sightings.entry(tid).or_default();
            if sightings.len() >= MAX_SIGHTINGS {
                sightings.pop_front();
            }
            sightings.push_back(Sighting { at, stack, state });
        }
    }

    pub fn end_thread(&mut self, tid: Tid) {
        self.exited.push_back(tid);
        if self.exited.len() > MAX_EXITED {
            self.exited.pop_front().map(|it| self.sightings.remove(&it));
        }
    }

    /// Takes in the reports that have come.
    pub fn receive(&mut self, threads: &mut Threads, emitter: &mut Emitter) {
        while let Ok((number, reports)) = self.reports.try_recv() {
            for report in reports {
                self.add(number, report, threads, emitter);
            }
        }
    }

    /// Records the slow calls whose samples have come, or at the end all.
    pub fn record_slow_calls(&mut self, is_last: bool, emitter: &mut Emitter) {
        let now = emitter.now();
        let is_due = |(_, it): &mut (_, Slow)| is_last || it.start + it.length + SAMPLE_DELAY < now;
        for (mut call, slow) in self.waiting.extract_if(.., is_due) {
            let sightings = self.sightings.get(&slow.key.tid);
            if let Some(sightings) = sightings.filter(|_| slow.has_thread_to_itself) {
                call.meanwhile = doings(sightings, &slow);
            }
            emitter.push(Record::SlowCall(call));
        }
    }

    fn add(&mut self, number: usize, report: Report, threads: &mut Threads, emitter: &mut Emitter) {
        if let Report::Began(about) = &report {
            let probe = Probe {
                id: ProbeId::from_index(self.probes.len()),
                kind: about.kind,
                stacks: Vec::new(),
            };
            self.probes.insert(number, probe);
            self.traced_functions += usize::from(about.kind == ProbeKind::Function);
        }
        let own = self.probes.get_mut(&number).expect("a probe begins first");
        let probe = own.id;

        let record = match report {
            Report::Began(about) => Record::Probe(about),
            Report::Stack(stack) => {
                return own.stacks.push(match own.kind {
                    ProbeKind::Function => emitter.entry_stack_id(&stack),
                    _ => emitter.stack_id(emitter.root.pid(), &stack),
                });
            }
            Report::Hits(key, tally) => {
                let (thread, stack) = own.place(key, threads, emitter);
                let label = key.label.into();
                Record::Hits(Hits {
                    probe,
                    thread,
                    stack,
                    label,
                    tally,
                })
            }
            Report::Slow(slow) => {
                let (thread, stack) = own.place(slow.key, threads, emitter);
                let call = SlowCall {
                    probe,
                    thread,
                    stack,
                    start: emitter.clock().since_start(slow.start),
                    length: slow.length,
                    meanwhile: Vec::new(),
                };
                return self.waiting.push((call, slow));
            }
            Report::Covered(coverage) => Record::Covered { probe, coverage },
            Report::Remark(text) => Record::Remark { probe, text },
            Report::Unclosed(list) => {
                let entry = |(key, count, example)| {
                    let (thread, stack) = own.place(key, threads, emitter);
                    Unclosed {
                        thread,
                        stack,
                        count,
                        example,
                    }
                };
                Record::Unclosed(list.into_iter().map(entry).collect())
            }
            Report::Ended => {
                self.traced_functions -= usize::from(own.kind == ProbeKind::Function);
                Record::ProbeEnd(probe)
            }
        };
        emitter.push(record);
    }
}

/// Each sighting within the call stands for the time up to the next, and the first also for that before
/// it. A sleep is sighted only once, as it is first found.
fn doings(sightings: &VecDeque<Sighting>, call: &Slow) -> Vec<Doing> {
    let time = call.start..call.start + call.length;
    let mut within = Vec::from_iter(sightings.iter().copied().filter(|it| time.contains(&it.at)));
    within.sort_by_key(|it| it.at);
    let may_lack_start = sightings.len() == MAX_SIGHTINGS && sightings[0].at > time.start;
    if let Some(first) = within.first_mut().filter(|_| !may_lack_start) {
        first.at = time.start;
    }

    let ends = within.iter().skip(1).map(|it| it.at).chain([time.end]);
    let lengths = Vec::from_iter(within.iter().zip(ends).map(|(it, end)| (it, end - it.at)));

    // Samples of running code seldom have the very same stack, so each state is shown by its commonest.
    let doing = |(state, length): (State, Nanos)| {
        let own = lengths.iter().filter(|(it, _)| it.state == state);
        Doing {
            stack: ranked(own.map(|&(it, length)| (it.stack, length)))[0].0,
            state,
            length: length / MICROSECOND,
        }
    };
    let states = ranked(lengths.iter().map(|&(it, length)| (it.state, length)));
    states.into_iter().take(MAX_DOINGS).map(doing).collect()
}
