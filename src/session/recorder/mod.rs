//! Turning what the sampling thread saw into records, for the profile and for its file.

mod account;
mod blame;
mod books;
mod deadlocks;
mod holders;
mod stacks;
mod threads;

use super::events::Events;
use super::heap::{HeapRecords, Numbering};
use super::observation::{
    Blocked, Event, Found, Observation, Reading, Sample, Seen, Spacing, Tick,
};
use super::{Options, Shared};
use crate::counters::CounterReport;
use crate::inspect::wait::Explainer;
use crate::model::record::{Record, Run, State};
use crate::model::{CounterId, Id, MILLISECOND, MetricId, Nanos, SECOND, StackId, ThreadId};
use crate::module::Catalog;
use crate::profile::Profile;
use crate::recording::Writer;
use crate::sys::Tid;
use crate::target::Process;
use crate::unwind::{End, Stack};
use account::{Look, Place};
use books::Books;
use deadlocks::can_be_deadlocked;
use holders::Sighted;
use rustc_hash::{FxHashMap, FxHashSet};
use std::sync::atomic::Ordering;
use std::sync::mpsc::Receiver;
use std::sync::{Arc, Mutex};
use std::time::SystemTime;
use threads::Threads;

/// How much of the run a killed rtop may lose.
const FLUSH_INTERVAL: Nanos = 500 * MILLISECOND;
/// Measured time is shared out among its samples this often.
const SETTLE_INTERVAL: Nanos = 200 * MILLISECOND;
/// How often deadlocks are looked for, among threads that have waited at least this long.
const DEADLOCK_INTERVAL: Nanos = 250 * MILLISECOND;

pub struct Destination {
    pub profile: Arc<Mutex<Profile>>,
    pub file: Option<Writer>,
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
        records.drain(..).for_each(|record| {
            profile
                .apply(record)
                .expect("we refer only to what we have introduced")
        });
    }
}

pub fn describe_run(process: &Process, rate_hz: f64) -> Run {
    let started_unix_ms = SystemTime::UNIX_EPOCH
        .elapsed()
        .unwrap_or_default()
        .as_millis() as u64;
    Run {
        pid: process.pid(),
        command: process.command(),
        command_line: process.command_line(),
        rate_hz,
        started_unix_ms,
    }
}

pub struct Recorder {
    books: Books,
    threads: Threads,
    catalog: Arc<Catalog>,
    explainers: FxHashMap<Tid, Explainer>,
    events: Events,
    heap: HeapRecords,
    spacing: Spacing,
    settled: Nanos,
    /// In this tick: the stacks that came with watched words, and the threads that have run.
    sighted: Vec<Sighted>,
    moved: FxHashSet<Tid>,
    /// The threads whose waits could be part of a deadlock, and the cycles that have been reported.
    suspects: FxHashSet<Tid>,
    deadlocks: FxHashSet<Vec<Tid>>,
}

impl Recorder {
    pub fn new(
        root: Arc<Process>,
        catalog: Arc<Catalog>,
        options: &Options,
        event_metrics: Vec<MetricId>,
        is_heap_from_start: bool,
    ) -> Recorder {
        Recorder {
            books: Books::new(root, options.start.at),
            threads: Threads::default(),
            catalog,
            explainers: FxHashMap::default(),
            events: Events::new(options.sampled.clone(), event_metrics),
            heap: HeapRecords::new(is_heap_from_start),
            spacing: Spacing::default(),
            settled: options.start.at,
            sighted: Vec::new(),
            moved: FxHashSet::default(),
            suspects: FxHashSet::default(),
            deadlocks: FxHashSet::default(),
        }
    }

    /// Runs until the last event.
    pub fn run(
        mut self,
        batches: &Receiver<Vec<Event>>,
        mut destination: Destination,
        shared: &Shared,
    ) -> Option<Writer> {
        let (mut flushed, mut searched) = (self.books.now(), self.books.now());
        for events in batches
            .iter()
            .take_while(|events| !matches!(events[..], [Event::End]))
        {
            for event in events {
                shared.backlog.fetch_sub(event.frames(), Ordering::Relaxed);
                self.handle(event);
            }
            if let Some(list) = self.books.blame.new_watch_list() {
                *crate::lock(&shared.to_watch) = Some(list);
            }

            let now = self.books.now();
            if now >= searched + DEADLOCK_INTERVAL {
                self.find_deadlocks(DEADLOCK_INTERVAL);
                searched = now;
            }
            let is_due = now >= flushed + FLUSH_INTERVAL;
            if is_due {
                self.catch_up();
                flushed = now;
            }
            destination.take(&mut self.books.records, is_due);
        }

        self.find_deadlocks(0);
        self.close_accounts();
        self.catch_up();
        self.books.records.push(Record::End);
        destination.take(&mut self.books.records, true);
        crate::lock(&destination.profile).settle();

        // Freeing all the debug information would only delay the exports.
        std::mem::forget(self);
        destination.file
    }

    fn handle(&mut self, event: Event) {
        match event {
            Event::Process(process) => {
                self.books
                    .processes
                    .insert(process.pid(), Arc::clone(&process));
                self.explainers.insert(
                    process.pid(),
                    Explainer::new(process, Arc::clone(&self.catalog)),
                );
            }
            Event::ProcessGone(pid) => drop(self.explainers.remove(&pid)),
            Event::Tick(tick) => self.tick(tick),
            Event::Gap { until } => self.skip_to(until),
            Event::Used(used) => self.threads.add_unseen(used, self.books.now()),
            Event::Capture(capture) => self.books.records.push(Record::Capture(capture)),
            Event::Cut(cut) => {
                self.books.records.push(Record::CutCalls(1));
                self.books.note(cut.to_string());
            }
            Event::Note(note) => self.books.note(note),
            Event::Counted(report) => self.add_report(report),
            Event::Heap(report) => {
                let mut heap = std::mem::take(&mut self.heap);
                let records = heap.of(report, self);
                self.books.records.extend(records);
                self.heap = heap;
            }
            Event::End => {}
        }
    }

    /// Records what need not be recorded at once.
    fn catch_up(&mut self) {
        let root = &self.books.root;
        let pages = root
            .read_thread_file(root.live_thread(), "statm")
            .ok()
            .and_then(|text| {
                str::from_utf8(&text)
                    .ok()?
                    .split(' ')
                    .nth(1)?
                    .parse::<u64>()
                    .ok()
                    .filter(|&pages| pages > 0)
            });
        self.books
            .records
            .extend(pages.map(|pages| Record::Resident(pages * crate::sys::page_size())));
        self.books
            .symbols
            .take_warnings()
            .into_iter()
            .for_each(|warning| self.books.note(warning));
    }

    fn tick(&mut self, tick: Tick) {
        let last_tick = self.books.now();
        self.spacing = tick.spacing;
        self.books.tick(
            tick.at,
            tick.threads.saturating_sub(tick.pending),
            tick.threads,
            tick.lost,
        );
        let now = self.books.now();
        self.books.blame.pass_time(now - last_tick);

        for observation in tick.observations {
            self.observe(observation, last_tick);
        }
        if let Some(used) = tick.used {
            self.threads.add_unseen(used, now);
        }
        self.sight_holders(&tick.watched, now - last_tick);

        if now >= self.settled + SETTLE_INTERVAL {
            self.threads.settle(self.spacing, &mut self.books);
            self.settle_blame(false);
            self.settled = now;
        }
    }

    fn observe(&mut self, Observation { pid, tid, seen }: Observation, last_tick: Nanos) {
        match seen {
            Seen::Began(origin) => {
                self.threads
                    .begin(pid, tid, origin, self.books.resumed(), &self.books)
            }
            Seen::Named(name) => self.threads.rename(tid, name, &mut self.books),
            Seen::Stopped(time) => self
                .threads
                .get_mut(tid)
                .into_iter()
                .for_each(|it| it.unreported_stop += time),
            Seen::Look(reading, found) => self.add_look(pid, tid, &reading, found, last_tick),
            Seen::Sample(sample) => self.add_sample(pid, tid, sample),
            Seen::Ended { at, switched } => {
                self.end_wait(tid);
                if let Some(thread) = self.threads.get_mut(tid) {
                    thread.account.end(at, switched, self.spacing, last_tick);
                }
                self.threads.end(tid, at, self.spacing, &mut self.books);
            }
        }
    }

    fn add_look(&mut self, pid: Tid, tid: Tid, reading: &Reading, found: Found, last_tick: Nanos) {
        if !matches!(found, Found::Unchanged) {
            self.end_wait(tid);
            self.moved.insert(tid);
        }

        let look = match found {
            Found::Unchanged => Look::Unchanged,
            Found::Runnable => Look::Runnable,
            Found::Blocked(blocked) => self
                .begin_wait(pid, tid, *blocked, reading.at)
                .map_or(Look::Runnable, Look::Blocked),
        };
        if let Some(thread) = self.threads.get_mut(tid) {
            thread.account.look(reading, look, self.spacing, last_tick);
        }
        self.threads.record_episodes(tid, &mut self.books);
    }

    fn begin_wait(&mut self, pid: Tid, tid: Tid, blocked: Blocked, at: Nanos) -> Option<Place> {
        let Blocked {
            stack: frames,
            evidence,
            stopped,
            watched,
        } = blocked;
        let wait = self.explainers.get_mut(&pid)?.explain(
            &evidence,
            frames.native(),
            &mut self.books.symbols,
        );
        if frames.end == End::NotPermitted {
            self.books.note(crate::target::UNREADABLE_CALLS.into());
        } else if frames.end == End::NotInProc {
            self.books.note(crate::target::NO_POSITIONS.into());
        }

        let (stack, object) = (
            self.books.stack(pid, &frames),
            self.books.object(pid, &wait.object),
        );
        self.add_sighted(Sighted {
            pid,
            tid,
            stack,
            words: watched,
        });

        let thread = self.threads.get_mut(tid)?;
        if !stopped.is_zero() {
            thread
                .account
                .restart_in(stack, stopped.as_nanos() as Nanos);
        }
        if wait.object.kind.is_lock() {
            self.books.blame.add_waiter(object, pid, tid, &wait);
            thread.lock = Some(object);
        }
        if can_be_deadlocked(&wait) {
            self.suspects.insert(tid);
            thread.wait = Some((wait, stack, at));
        }
        Some(Place {
            stack,
            state: State::waiting_for(object),
        })
    }

    fn end_wait(&mut self, tid: Tid) {
        let Some(thread) = self.threads.get_mut(tid) else {
            return;
        };
        if let Some(lock) = thread.lock.take() {
            self.books.blame.remove_waiter(lock);
        }
        if thread.wait.take().is_some() {
            self.suspects.remove(&tid);
        }
    }

    fn add_sample(&mut self, pid: Tid, tid: Tid, sample: Sample) {
        let stack = self.books.stack(pid, &sample.stack);
        let Some(thread) = self.threads.get_mut(tid) else {
            return;
        };

        thread
            .account
            .add_sample(stack, sample.at, sample.weight, sample.purpose);
        if !sample.stopped.is_zero() {
            thread
                .account
                .stop_in(stack, sample.at, sample.stopped.as_nanos() as Nanos);
        }
        self.threads.mark_unsettled(tid);
        self.add_sighted(Sighted {
            pid,
            tid,
            stack,
            words: sample.watched,
        });
    }

    fn close_accounts(&mut self) {
        self.threads.close(self.spacing, &mut self.books);
        self.settle_blame(true);
    }

    fn skip_to(&mut self, until: Nanos) {
        self.close_accounts();
        self.threads.forget(&mut self.books);
        self.suspects.clear();

        let seconds = |time: Nanos| time as f64 / SECOND as f64;
        let (length, from) = (
            seconds(until.saturating_sub(self.books.now())),
            seconds(self.books.elapsed()),
        );
        self.books.note(format!(
            "nothing was sampled for {length:.1} s from {from:.1} s on: rtop was suspended, or the process changed its cgroup"
        ));
        self.books.skip_to(until);
    }

    fn add_report(&mut self, report: CounterReport) {
        let books = &mut self.books;
        match report {
            CounterReport::Counts { pid, tid, counts } => {
                let row = tid.map(|tid| self.threads.row_for(pid, tid, books));
                self.events.add_counts(row, counts, &mut books.records);
                if tid.is_none() && !self.explainers.contains_key(&pid) {
                    books.processes.remove(&pid);
                }
            }
            CounterReport::Sample { pid, event, sample } => {
                let (row, stack) = (
                    self.threads.row_for(pid, sample.tid, books),
                    books.stack(pid, &sample.stack),
                );
                books
                    .records
                    .push(self.events.sample(event, row, stack, sample.weight));
            }
            CounterReport::Lost { event, samples } => books.records.push(Record::Lost {
                metric: self.events.metric(event),
                samples,
            }),
            CounterReport::Missing { counter, why } => books.records.push(Record::Missing {
                counter: CounterId::from_index(counter),
                why,
            }),
            CounterReport::Note(note) => books.note(note),
        }
    }
}

impl Numbering for Recorder {
    fn thread(&mut self, tid: Tid) -> ThreadId {
        self.threads
            .row_for(self.books.root.pid(), tid, &mut self.books)
    }

    fn stack(&mut self, stack: &Stack) -> StackId {
        self.books.stack(self.books.root.pid(), stack)
    }
}
