//! Turning what the sampling thread saw into records, for the profile and for its file.

use super::blame::{Blame, Charge, Sighting};
use super::events::Events;
use super::heap::{HeapRecords, Numbering};
use super::stacks::Stacks;
use super::{Event, Options, Shared};
use crate::capture::Capture;
use crate::counter::Report;
use crate::module::Catalog;
use crate::profile::record::{Run, Stuck};
use crate::profile::{Id, LOCK_BLAME, Profile, Record, State};
use crate::recording::Writer;
use crate::symbol::Symbolizer;
use crate::sys::Tid;
use crate::target::Process;
use crate::unwind::End;
use crate::wait::deadlock::{self, Waiter};
use crate::wait::{Explainer, Holder, Kind, Object, OwnerField, Wait};
use rustc_hash::{FxHashMap, FxHashSet};
use std::sync::atomic::Ordering;
use std::sync::mpsc::Receiver;
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

/// How much of the run a killed rtop may lose, in microseconds.
const FLUSH_INTERVAL: u64 = 500_000;
/// How often deadlocks are looked for, among threads that have waited at least this long.
const DEADLOCK_INTERVAL: u64 = 250_000;
/// Beyond this many locks, and as many other things waited for, new ones are known by their kind alone.
const MAX_OBJECTS: usize = 20_000;
const MAX_NOTES: usize = 100;

pub struct Destination {
    pub profile: Arc<Mutex<Profile>>,
    pub file: Option<Writer>,
}

pub fn describe_run(process: &Process, rate_hz: f64) -> Run {
    let started_unix_ms = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64;
    Run {
        pid: process.pid(),
        command: process.command(),
        command_line: process.command_line(),
        rate_hz,
        started_unix_ms,
    }
}

struct Followed {
    id: Id,
    pid: Tid,
    name: String,
    /// Its stack and state, and since when. Without them, since when it has been unknown.
    place: Option<(Id, State)>,
    since: u64,
    wait: Option<Wait>,
    unreported_stop: Duration,
}

struct Recorder {
    root: Arc<Process>,
    heap: HeapRecords,
    catalog: Arc<Catalog>,
    symbols: Symbolizer,
    stacks: Stacks,
    blame: Blame,
    explainers: FxHashMap<Tid, Explainer>,
    threads: FxHashMap<Tid, Followed>,
    thread_count: Id,
    /// The same address in two processes is two locks.
    objects: FxHashMap<(Tid, Object), Id>,
    /// How many of them are not locks, and how many are.
    object_counts: [usize; 2],
    /// In this tick: the threads captured, with their watched words, and the watched words at its start.
    captured: FxHashMap<Tid, Vec<(u64, u32)>>,
    watched: FxHashMap<(Tid, u64), u32>,
    deadlocks: FxHashSet<Vec<Tid>>,
    notes: FxHashSet<String>,
    events: Events,
    /// The latest thread with each id. Its counts can come after its exit.
    ids: FxHashMap<Tid, Id>,
    /// Processes that have exited, until their last counts have come.
    departed: FxHashMap<Tid, Arc<Process>>,
    clock: u64,
    records: Vec<Record>,
}

pub fn record(
    options: Options,
    root: Arc<Process>,
    is_heap_from_start: bool,
    batches: &Receiver<Vec<Event>>,
    mut destination: Destination,
    catalog: Arc<Catalog>,
    shared: Arc<Shared>,
) -> Option<Writer> {
    let (rate_hz, mut recorder) = (options.rate_hz, Recorder::new(root, catalog, Events::new(options.sampled)));
    recorder.heap.is_from_start = is_heap_from_start;
    let (mut flushed, mut searched) = (0, 0);
    for events in batches.iter().take_while(|events| !matches!(events[..], [Event::End])) {
        for event in events {
            shared.backlog.fetch_sub(event.frames(), Ordering::Relaxed);
            recorder.handle(event, rate_hz);
        }
        if let Some(list) = recorder.blame.new_watch_list() {
            *crate::lock(&shared.to_watch) = Some(list);
        }
        if recorder.clock - searched >= DEADLOCK_INTERVAL {
            recorder.find_deadlocks(DEADLOCK_INTERVAL);
            searched = recorder.clock;
        }
        let is_due = recorder.clock - flushed >= FLUSH_INTERVAL;
        if is_due {
            recorder.catch_up();
            flushed = recorder.clock;
        }
        destination.take(&mut recorder.records, is_due);
    }
    recorder.find_deadlocks(0);
    let unpaid = recorder.blame.close();
    recorder.charge(unpaid);
    recorder.catch_up();
    recorder.records.push(Record::End);
    destination.take(&mut recorder.records, true);
    crate::lock(&destination.profile).settle();
    // Freeing all the debug information would only delay the exports.
    std::mem::forget(recorder);
    destination.file
}

impl Destination {
    pub fn take(&mut self, records: &mut Vec<Record>, flush: bool) {
        if let Some(file) = &mut self.file {
            records.iter().for_each(|record| file.add(record));
            if flush {
                file.flush();
            }
        }
        let mut profile = crate::lock(&self.profile);
        records.drain(..).for_each(|record| profile.apply(record).expect("we refer only to what we have introduced"));
    }
}

impl Recorder {
    fn new(root: Arc<Process>, catalog: Arc<Catalog>, events: Events) -> Recorder {
        let (stacks, blame, explainers, threads, objects, captured, watched, deadlocks, notes) = Default::default();
        let symbols = Symbolizer::new(false);
        Recorder {
            root,
            heap: HeapRecords::default(),
            catalog,
            symbols,
            stacks,
            blame,
            explainers,
            threads,
            thread_count: 0,
            objects,
            object_counts: [0; 2],
            captured,
            watched,
            deadlocks,
            notes,
            events,
            ids: FxHashMap::default(),
            departed: FxHashMap::default(),
            clock: 0,
            records: Vec::new(),
        }
    }

    fn handle(&mut self, event: Event, rate_hz: f64) {
        match event {
            Event::Process(process) => {
                drop(self.explainers.insert(process.pid(), Explainer::new(process, Arc::clone(&self.catalog))))
            }
            Event::ProcessGone(pid) => self
                .departed
                .extend(self.explainers.remove(&pid).map(|explainer| (pid, Arc::clone(explainer.process())))),
            Event::Counted(report) => self.add_report(report),
            Event::Heap(report) => {
                let mut heap = std::mem::take(&mut self.heap);
                let records = heap.of(report, self);
                self.records.extend(records);
                self.heap = heap;
            }
            Event::Captured { pid, capture, is_queued } => self.add_capture(pid, *capture, is_queued),
            Event::Pending { pid, tid } => {
                self.follow(pid, tid, None);
                self.make_unknown(tid);
            }
            Event::Gone(tid) => {
                self.leave(tid);
                self.events.forget(tid);
                if let Some(mut thread) = self.threads.remove(&tid) {
                    self.records.extend(thread.report_stop().into_iter().chain([Record::Exit(thread.id)]));
                }
            }
            Event::Watched { pid, address, value } => drop(self.watched.insert((pid, address), value)),
            Event::Tick { at, taken, due, lost } => self.tick(at, taken, due, lost),
            Event::Gap { until } => {
                self.threads.keys().copied().collect::<Vec<_>>().into_iter().for_each(|tid| self.make_unknown(tid));
                let (seconds, due) = (until.saturating_sub(self.clock) as f64 / 1e6, self.threads.len() as u32);
                self.note(format!(
                    "nothing was sampled for {seconds:.1} s from {:.1} s on: rtop was suspended or could not keep up",
                    self.clock as f64 / 1e6
                ));
                self.tick(until, 0, due, (seconds * rate_hz) as u64 * u64::from(due));
                self.threads.values_mut().for_each(|thread| thread.since = self.clock);
            }
            Event::Note(note) => self.note(note),
            Event::End => {}
        }
    }

    fn note(&mut self, note: String) {
        if self.notes.len() < MAX_NOTES && self.notes.insert(note.clone()) {
            self.records.push(Record::Note(note));
        }
    }

    /// Records what need not be recorded at once.
    fn catch_up(&mut self) {
        self.records.extend(self.threads.values_mut().filter_map(Followed::report_stop));
        let pages = self.root.read_thread_file(self.root.live_thread(), "statm").ok().and_then(|text| {
            str::from_utf8(&text).ok()?.split(' ').nth(1)?.parse::<u64>().ok().filter(|&pages| pages > 0)
        });
        self.records.extend(pages.map(|pages| Record::Resident(pages * 4096)));
        self.symbols.warnings().into_iter().for_each(|warning| self.note(warning));
    }

    fn follow(&mut self, pid: Tid, tid: Tid, mut name: Option<String>) -> &mut Followed {
        let thread = self.threads.entry(tid).or_insert_with(|| {
            let name =
                name.take().or_else(|| Some(self.explainers.get(&pid)?.process().stat(tid)?.name)).unwrap_or_default();
            self.records.push(Record::Thread { pid, tid, name: name.clone() });
            self.ids.insert(tid, self.thread_count);
            self.thread_count += 1;
            Followed {
                id: self.thread_count - 1,
                pid,
                name,
                place: None,
                since: self.clock,
                wait: None,
                unreported_stop: Duration::ZERO,
            }
        });
        if let Some(name) = name.filter(|name| *name != thread.name) {
            self.records.push(Record::Rename(thread.id, name.clone()));
            thread.name = name;
        }
        thread
    }

    /// Ends a thread's present state, and returns it if there was one.
    fn leave(&mut self, tid: Tid) -> Option<(Id, State)> {
        let thread = self.threads.get_mut(&tid)?;
        let (stack, state) = thread.place.take()?;
        if let Some(object) =
            state.object().filter(|_| thread.wait.as_ref().is_some_and(|wait| wait.object.kind.is_lock()))
        {
            self.blame.remove_waiter(object);
        }
        (thread.since, thread.wait) = (self.clock, None);
        Some((stack, state))
    }

    fn make_unknown(&mut self, tid: Tid) {
        if self.leave(tid).is_some() {
            self.records.push(Record::Unknown(self.threads[&tid].id));
        }
    }

    fn add_capture(
        &mut self,
        pid: Tid,
        Capture { tid, name, stack, blocked, stopped, watched, .. }: Capture,
        is_queued: bool,
    ) {
        let Some(explainer) = self.explainers.get_mut(&pid) else { return };
        let stand_in = (stack.end == End::NoStop).then(|| self.events.stand_in(tid)).flatten();
        let id = stand_in
            .unwrap_or_else(|| self.stacks.of(&stack, explainer.process(), &mut self.symbols, &mut self.records));
        let wait = blocked.map(|evidence| explainer.explain(&evidence, &stack.frames, &mut self.symbols));
        if stack.end == End::NotPermitted && wait.is_some() {
            self.note(crate::target::UNREADABLE_CALLS.into());
        }
        let state = match &wait {
            Some(wait) => State::waiting_for(self.object(pid, &wait.object)),
            None if is_queued => State::QUEUED,
            None => State::RUNNING,
        };
        self.follow(pid, tid, name).unreported_stop += stopped;
        let before = self.leave(tid);
        let Some(thread) = self.threads.get_mut(&tid) else { return };
        let ago = self.clock - thread.since;
        if before != Some((id, state)) {
            self.records.push(Record::Enter(thread.id, ago, id, state));
        }
        if let Some((object, wait)) = state.object().zip(wait.as_ref()).filter(|(_, wait)| wait.object.kind.is_lock()) {
            self.blame.add_waiter(object, pid, thread.id, wait, ago);
        }
        (thread.place, thread.wait) = (Some((id, state)), wait);
        self.captured.insert(tid, watched);
    }

    fn add_report(&mut self, report: Report) {
        match report {
            Report::Counts { pid, tid, counts } => {
                let thread = tid.map(|tid| self.id_of(pid, tid));
                self.events.add_counts(thread, counts, &mut self.records);
                if tid.is_none() {
                    self.departed.remove(&pid);
                }
            }
            Report::Sample { pid, event, sample } => {
                let thread = self.id_of(pid, sample.tid);
                if let Some(process) = self.explainers.get(&pid).map(Explainer::process).or(self.departed.get(&pid)) {
                    self.events.add_sample(
                        event,
                        &sample,
                        (thread, process),
                        &mut self.stacks,
                        &mut self.symbols,
                        &mut self.records,
                    );
                }
            }
            Report::Lost { event, samples } => {
                self.records.extend(self.events.metric(event).map(|metric| Record::Lost(metric, samples)))
            }
            Report::Missing { counter, why } => self.records.push(Record::Missing(counter as Id, why)),
            Report::Note(note) => self.note(note),
        }
    }

    fn id_of(&mut self, pid: Tid, tid: Tid) -> Id {
        self.ids.get(&tid).copied().unwrap_or_else(|| self.follow(pid, tid, None).id)
    }

    fn object(&mut self, pid: Tid, object: &Object) -> Id {
        let (mut key, next) =
            ((if object.address.is_some() { pid } else { 0 }, object.clone()), self.objects.len() as Id);
        let count = &mut self.object_counts[usize::from(object.kind.is_lock())];
        if *count >= MAX_OBJECTS && !self.objects.contains_key(&key) {
            key = (0, Object::of_kind(object.kind));
        }
        *self.objects.entry(key).or_insert_with_key(|(_, object)| {
            *count += 1;
            self.records.push(Record::Object(object.clone()));
            next
        })
    }

    fn tick(&mut self, at: u64, taken: u32, due: u32, lost: u64) {
        let elapsed = at.saturating_sub(self.clock);
        self.clock += elapsed;
        self.records.push(Record::Tick(elapsed, taken, due, lost));
        let charges = self.blame.tick(self.clock, elapsed, |lock, OwnerField(address)| {
            let Some(explainer) = self.explainers.get_mut(&lock.pid) else { return Sighting::Foreign };
            let named_in = |words: &[(u64, u32)]| OwnerField::owner(words.iter().find(|(at, _)| *at == address)?.1);
            let ours = self
                .captured
                .iter()
                .filter(|(tid, _)| self.threads.get(tid).is_some_and(|thread| thread.pid == lock.pid));
            let mut holders: Vec<Tid> = ours
                .filter(|&(&tid, words)| named_in(words).is_some_and(|id| explainer.own_id(tid) == Some(id)))
                .map(|(&tid, _)| tid)
                .collect();
            // A thread that was not captured anew has not run since the tick began.
            match self.watched.get(&(lock.pid, address)).map(|&value| explainer.holder(Some(value), false)) {
                Some(Holder::Thread(tid)) if !self.captured.contains_key(&tid) => holders.push(tid),
                Some(Holder::Gone(_)) if holders.is_empty() => return Sighting::Foreign,
                _ => {}
            }
            let placed = |tid| self.threads.get(tid).and_then(|thread| Some((thread.id, thread.place?.0)));
            let holders: Vec<(Id, Id)> = holders.iter().filter_map(placed).collect();
            if holders.is_empty() { Sighting::Missed } else { Sighting::Caught(holders) }
        });
        self.charge(charges);
        self.captured.clear();
        self.watched.clear();
    }

    fn charge(&mut self, charges: Vec<Charge>) {
        for Charge { object, thread, stack, time } in charges {
            let stack = stack.unwrap_or_else(|| self.stacks.remark("[holder unknown]".into(), None, &mut self.records));
            self.records.push(Record::Sample(LOCK_BLAME, thread, stack, State::waiting_for(object), time));
        }
    }

    fn find_deadlocks(&mut self, at_least: u64) {
        let is_suspect = |thread: &Followed| {
            self.clock - thread.since >= at_least
                && thread.wait.as_ref().is_some_and(|wait| {
                    !wait.timed && (wait.object.kind.is_lock() || wait.object.kind == Kind::Join)
                        || wait.holder == Holder::Refused
                })
        };
        for thread in self.threads.values_mut().filter(|thread| is_suspect(thread)) {
            if let Some((explainer, wait)) = self.explainers.get_mut(&thread.pid).zip(thread.wait.as_mut()) {
                explainer.refresh(wait);
            }
        }
        let suspects = self.threads.iter().filter(|(_, thread)| is_suspect(thread));
        let waiters = suspects.filter_map(|(&tid, thread)| {
            Some(Waiter { process: self.explainers.get(&thread.pid)?.process(), tid, wait: thread.wait.as_ref()? })
        });
        for cycle in deadlock::find(&waiters.collect::<Vec<_>>())
            .into_iter()
            .filter(|cycle| self.deadlocks.insert(cycle.clone()))
        {
            let stuck = |tid| {
                let thread = self.threads.get(tid)?;
                let description = thread.wait.as_ref()?.describe(|tid| Some(self.threads.get(&tid)?.name.clone()));
                Some(Stuck { thread: thread.id, stack: thread.place?.0, description })
            };
            self.records.push(Record::Deadlock(cycle.iter().filter_map(stuck).collect()));
        }
    }
}

impl Numbering for Recorder {
    fn thread(&mut self, tid: Tid) -> Id {
        if tid == 0 && !self.ids.contains_key(&0) {
            self.follow(self.root.pid(), 0, Some("[short-lived threads]".into()));
            self.handle(Event::Gone(0), 0.0);
        }
        self.ids.get(&tid).copied().unwrap_or_else(|| {
            let name = self.root.stat(tid).map(|stat| stat.name);
            self.follow(self.root.pid(), tid, name).id
        })
    }

    fn stack(&mut self, stack: &crate::unwind::Stack) -> Id {
        self.stacks.of(stack, &self.root, &mut self.symbols, &mut self.records)
    }
}

impl Followed {
    fn report_stop(&mut self) -> Option<Record> {
        let time = std::mem::take(&mut self.unreported_stop);
        (!time.is_zero()).then(|| Record::Stopped(self.id, time.as_nanos().div_ceil(1000) as u64))
    }
}
