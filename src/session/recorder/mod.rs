//! Turning what the other threads have seen into records, for the sinks.
//!
//! The [`Recorder`] only passes each event to the parts that it concerns:
//!
//! - [`waits`] explains each sleep that a look finds, and each spinning, for the parts below.
//! - [`threads`] keeps an [`account`] of each thread's time, and gives it one of the [`rows`].
//! - [`holders`] finds who holds the contended locks, and [`blame`] charges the waiting to them.
//!   [`sleepers`] has the guards of the threads that are asleep.
//! - [`wakers`] charges blocked time to what ends it, and [`wake_blame`] records that.
//! - [`spins`] has the locks that threads spin for.
//! - [`deadlocks`] searches among the waits that last.
//! - [`stays`] finds the long times that a running thread spends in one call.
//! - [`census`] reads the memory, the [`descriptors`] and the titles of the processes.
//! - [`counters`], [`heap`], [`probes`] and [`tasks`] translate the reports of those threads.
//!
//! All of them write through the [`emitter`], which has the run's [`clock`] and numbers its
//! stacks and [`objects`].

mod account;
mod blame;
mod census;
mod clock;
mod counters;
mod deadlocks;
mod descriptors;
mod emitter;
mod heap;
mod holders;
mod lock_check;
mod objects;
mod probes;
mod rows;
mod sleepers;
mod spins;
mod stays;
mod tasks;
mod threads;
mod waits;
mod wake_blame;
mod wakers;

use super::events::SampledEvents;
use super::observation::{
    Event, Found, Observation, Purpose, Reading, Sample, Seen, Spacing, Tick, Traced,
};
use super::sink::{Flush, Sinks};
use super::{Finished, Shared};
use crate::inspect::Inspector;
use crate::model::record::{Crash, Record, State};
use crate::model::{MILLISECOND, MetricId, Nanos, SECOND};
use crate::module::Catalog;
use crate::symbol::Symbolizer;
use crate::sys::Tid;
use crate::target::{EndingReader, Process};
use crate::unwind::End;
use account::{Absence, Look, MachineSteal, Settlement};
use census::Census;
use counters::CounterRecords;
use deadlocks::DeadlockSearch;
use emitter::Emitter;
use heap::HeapRecords;
use holders::{HolderSearch, record_blame};
use probes::ProbeRecords;
use stays::Sighting;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::sync::mpsc::{Receiver, Sender};
use tasks::TaskRecords;
use threads::Threads;
use wake_blame::WakeBlameRecords;
use wakers::Wakers;

/// How much of the run a killed rtop may lose.
const FLUSH_INTERVAL: Nanos = 500 * MILLISECOND;
/// Measured time is shared out among its samples this often.
const SETTLE_INTERVAL: Nanos = 200 * MILLISECOND;
/// So many records are delivered without waiting for the end of their batch.
const MANY_RECORDS: usize = 8192;

/// What a recorder needs to know of its run.
pub struct Setup {
    /// The process that the user named or had us start.
    pub root: Arc<Process>,
    pub catalog: Arc<Catalog>,
    pub start: Nanos,
    pub sampled: SampledEvents,
    /// The metric of each sampled event.
    pub event_metrics: Vec<MetricId>,
    /// `None` if the run learns of no wake-ups.
    pub wake_blame: Option<MetricId>,
    pub follows_children: bool,
    /// The heap's hooks were in place before the program began.
    pub is_heap_from_start: bool,
    /// Only the latest part of the run is kept, and other runs may follow it.
    pub is_endless: bool,
    pub task_hints: Sender<super::tasks::Hint>,
    pub probe_reports: Receiver<crate::trace::Reports>,
}

pub struct Recorder {
    emitter: Emitter,
    threads: Threads,
    holders: HolderSearch,
    deadlocks: DeadlockSearch,
    wake_blame: Option<WakeBlameRecords>,
    counters: CounterRecords,
    heap: HeapRecords,
    tasks: TaskRecords,
    probes: ProbeRecords,
    census: Census,
    ending: EndingReader,
    /// The spacing of the latest tick.
    spacing: Spacing,
    absence: Absence,
    steal: MachineSteal,
    last_settlement: Nanos,
    last_flush: Option<Nanos>,
    is_endless: bool,
}

impl Recorder {
    pub fn new(setup: Setup) -> Recorder {
        let inspector = Inspector::new(setup.catalog, Symbolizer::new(false));
        let mut emitter = Emitter::new(Arc::clone(&setup.root), inspector, setup.start);
        emitter.task_hints.send_to(setup.task_hints);
        emitter.wakers = setup.wake_blame.map(|_| Wakers::new(setup.start));
        Recorder {
            wake_blame: setup.wake_blame.map(WakeBlameRecords::new),
            census: Census::new(setup.follows_children),
            ending: EndingReader::new(setup.root),
            emitter,
            threads: Threads::default(),
            holders: HolderSearch::default(),
            deadlocks: DeadlockSearch::new(setup.start),
            counters: CounterRecords::new(setup.sampled, setup.event_metrics),
            heap: HeapRecords::new(setup.is_heap_from_start),
            tasks: TaskRecords::default(),
            probes: ProbeRecords::new(setup.probe_reports),
            spacing: Spacing::default(),
            absence: Absence::default(),
            steal: MachineSteal::default(),
            last_settlement: setup.start,
            last_flush: None,
            is_endless: setup.is_endless,
        }
    }

    /// Runs until [`Event::End`], or until nothing can send events any more.
    pub fn run(
        mut self,
        batches: &Receiver<Vec<Event>>,
        mut sinks: Sinks,
        shared: &Shared,
    ) -> Finished {
        self.steal.update();
        self.probes.receive(&mut self.threads, &mut self.emitter);
        for events in batches {
            if matches!(events[..], [Event::End]) {
                break;
            }
            for event in events {
                shared.backlog.fetch_sub(event.frames(), Ordering::Relaxed);
                self.handle(event);
                if self.emitter.records.len() >= MANY_RECORDS {
                    sinks.deliver(&mut self.emitter.records, Flush::Later);
                }
            }
            self.end_batch(&mut sinks, shared);
        }

        self.probes.receive(&mut self.threads, &mut self.emitter);
        self.probes.record_slow_calls(true, &mut self.emitter);
        self.emitter.task_hints.close();
        self.deadlocks
            .search_all(&self.holders.sleepers, &mut self.threads, &mut self.emitter);
        self.close_accounts();
        self.record_census_and_warnings();
        self.emitter.push(Record::End);
        sinks.deliver(&mut self.emitter.records, Flush::Now);

        // Freeing all the debug information would only delay the exports. They can use the stacks' room.
        if !self.is_endless {
            drop(std::mem::take(&mut self.emitter.stacks));
            std::mem::forget(self);
        }
        sinks.finish()
    }

    fn end_batch(&mut self, sinks: &mut Sinks, shared: &Shared) {
        self.probes.receive(&mut self.threads, &mut self.emitter);
        self.probes.record_slow_calls(false, &mut self.emitter);
        if let Some(list) = self.emitter.blame.new_watch_list() {
            *crate::lock(&shared.to_watch) = Some(list);
        }
        self.deadlocks
            .search_if_due(&self.holders.sleepers, &mut self.threads, &mut self.emitter);

        let now = self.emitter.now();
        let mut flush = Flush::Later;
        // The children are not known before the first tick.
        let is_due = self
            .last_flush
            .is_none_or(|last| now >= last + FLUSH_INTERVAL);
        if is_due && self.emitter.clock().elapsed() > 0 {
            self.record_census_and_warnings();
            self.last_flush = Some(now);
            flush = Flush::Now;
        }
        if self.census.descriptors.asks_for_openings() {
            shared.wants_openings.store(true, Ordering::Relaxed);
        }
        let is_spinning = self.emitter.spins.is_recent(now);
        shared.wants_snapshots.store(is_spinning, Ordering::Relaxed);
        sinks.deliver(&mut self.emitter.records, flush);
    }

    fn handle(&mut self, event: Event) {
        let emitter = &mut self.emitter;
        match event {
            Event::Process(process) => emitter.follow(&process),
            Event::ProcessGone(pid) => {
                emitter.inspector.forget(pid);
                emitter.task_hints.forget_process(pid);
                self.tasks.forget_process(pid, emitter);
                self.holders.sleepers.forget_process(pid);
                if pid == emitter.root.pid() {
                    emitter.push(Record::Ended(self.ending.read()));
                }
            }

            Event::Tick(tick) => self.add_tick(tick),
            Event::Gap { until } => self.add_gap(until),
            Event::Used(used) => self.threads.add_unseen(used, emitter.now()),

            Event::Capture(capture) => emitter.push(Record::Capture(capture)),
            Event::Cut(cut) => {
                emitter.push(Record::CutCalls(1));
                emitter.note(cut.to_string());
            }

            Event::Crash(traced) => self.add_crash(&traced),
            Event::Opened(Traced {
                pid, number, stack, ..
            }) => {
                let stack = emitter.stack_id(pid, &stack);
                let descriptors = &mut self.census.descriptors;
                descriptors.add_opening(pid, number, stack, emitter.now());
            }

            Event::Note(note) => emitter.note(note),
            Event::Counted(report) => self.counters.add(report, &mut self.threads, emitter),
            Event::Heap(pid, report) => self.heap.add(pid, report, &mut self.threads, emitter),
            Event::Tasks(listed) => self.tasks.add(listed, &mut self.threads, emitter),
            Event::End => {}
        }
    }

    fn record_census_and_warnings(&mut self) {
        self.census.take(&mut self.emitter);
        for warning in self.emitter.inspector.take_warnings() {
            self.emitter.note(warning);
        }
    }

    fn add_crash(&mut self, traced: &Traced) {
        let emitter = &mut self.emitter;
        let crash = Crash {
            thread: self.threads.row_for(traced.pid, traced.tid, emitter),
            signal: traced.number,
            stack: emitter.stack_id(traced.pid, &traced.stack),
        };
        emitter.push(Record::Crash(crash));
    }

    fn add_tick(&mut self, mut tick: Tick) {
        let last_tick = self.emitter.now();
        let taken = tick.threads.saturating_sub(tick.pending);
        self.emitter.tick(tick.at, taken, tick.threads, tick.lost);
        self.spacing = tick.spacing;

        let now = self.emitter.now();
        let elapsed = now - last_tick;
        self.emitter.blame.pass_time(elapsed);
        self.absence.add_tick(last_tick..now, self.spacing);

        for observation in std::mem::take(&mut tick.observations) {
            self.observe(observation, last_tick);
        }
        if let Some(used) = tick.used {
            self.threads.add_unseen(used, now);
        }
        let emitter = &mut self.emitter;
        if let Some(wakers) = &mut emitter.wakers {
            wakers.end_tick(now, self.spacing.looks, &mut emitter.blame);
        }
        self.holders
            .end_tick(&tick, elapsed, &self.threads, emitter);

        if now >= self.last_settlement + SETTLE_INTERVAL {
            self.threads.settle(self.spacing, emitter);
            self.settle_blame(Settlement::Interim);
            self.steal.update();
            self.last_settlement = now;
        }
    }

    fn settle_blame(&mut self, settlement: Settlement) {
        record_blame(settlement, &mut self.threads, &mut self.emitter);
        if let Some(records) = &mut self.wake_blame {
            records.add(settlement, &mut self.threads, &mut self.emitter);
        }
    }

    fn observe(&mut self, Observation { pid, tid, seen }: Observation, last_tick: Nanos) {
        match seen {
            Seen::Began(origin) => {
                // The wait of an earlier thread with this id is not the new thread's.
                self.deadlocks.end_wait(tid);
                self.holders.sleepers.end_wait(pid, tid);
                self.threads.begin(pid, tid, origin, &self.emitter);
            }
            Seen::Named(name) => self.threads.rename(tid, name, &mut self.emitter),
            Seen::Stopped(length) => {
                if let Some(thread) = self.threads.get_mut(tid) {
                    thread.unreported_stop += length;
                }
            }

            Seen::Look(reading, found) => self.add_look(pid, tid, &reading, found, last_tick),
            Seen::Sample(sample) => self.add_sample(pid, tid, sample),
            Seen::Woken(waking) => {
                if let Some(wakers) = &mut self.emitter.wakers {
                    wakers.add_waking(tid, waking);
                }
            }

            Seen::Ended { at, switched } => {
                self.end_wait(pid, tid);
                self.probes.end_thread(tid);
                if let Some(wakers) = &mut self.emitter.wakers {
                    wakers.end_thread(tid);
                }
                if let Some(thread) = self.threads.get_mut(tid) {
                    thread.account.end(at, switched, self.spacing, last_tick);
                }
                self.threads.end(tid, at, self.spacing, &mut self.emitter);
            }
        }
    }

    fn add_look(&mut self, pid: Tid, tid: Tid, reading: &Reading, found: Found, last_tick: Nanos) {
        if !matches!(found, Found::Unchanged) {
            self.end_wait(pid, tid);
            self.holders.mark_as_run(tid);
        }

        let look = match found {
            Found::Unchanged => Look::Unchanged,
            Found::Runnable => Look::Runnable,
            Found::Blocked(blocked) => match self.begin_wait(pid, tid, *blocked, reading.at) {
                Some(site) => Look::Blocked(site),
                None => Look::Runnable,
            },
        };
        if let (Look::Runnable, Some(wakers)) = (look, &mut self.emitter.wakers) {
            wakers.add_look(pid, tid, reading.at, None);
        }
        if let Some(thread) = self.threads.get_mut(tid) {
            thread.account.note_absence(&self.absence, reading);
            thread.account.look(reading, look, self.spacing, last_tick);
        }
        self.threads.record_episodes(tid, &mut self.emitter);
    }

    fn add_sample(&mut self, pid: Tid, tid: Tid, mut sample: Sample) {
        let stack = self.emitter.stack_id(pid, &sample.stack);
        let Some(thread) = self.threads.get_mut(tid) else {
            return;
        };

        let account = &mut thread.account;
        account.add_sample(stack, sample.at, sample.weight, sample.purpose);
        if !sample.stopped.is_zero() {
            let stopped = sample.stopped.as_nanos() as Nanos;
            account.add_stop(stack, sample.at, stopped, sample.displaced);
            account.note_wait_after_stop(sample.wait_after_stop);
            account.note_steal(self.steal.ratio());
        }
        self.threads.mark_unsettled(tid);
        let state = match sample.purpose {
            Purpose::Running | Purpose::Runnable => Some(State::RUNNING),
            Purpose::Queued | Purpose::Woken => Some(State::QUEUED),
            Purpose::BrieflyQueued | Purpose::Blame => None,
        };
        state.inspect(|&it| self.probes.add_sighting(tid, sample.at, stack, it));
        self.look_for_locks(pid, tid, stack, &mut sample);
        if let Some(wakers) = &mut self.emitter.wakers {
            wakers.add_sample(pid, tid, sample.at, stack);
        }

        // A stack that is cut cannot be compared with the others from its root on.
        let is_by_clock = matches!(sample.purpose, Purpose::Running | Purpose::Runnable);
        if is_by_clock && sample.stack.end == End::Root {
            let seen = Sighting {
                stack,
                at: sample.at,
                is_running: true,
            };
            let period = self.spacing.running;
            self.threads
                .add_sighting(tid, seen, period, &mut self.emitter);
        }
    }

    fn close_accounts(&mut self) {
        self.threads.close(self.spacing, &mut self.emitter);
        self.settle_blame(Settlement::Final);
    }

    /// Records that nothing is known of any thread from the last tick to `until`.
    fn add_gap(&mut self, until: Nanos) {
        self.close_accounts();
        self.threads.forget(&mut self.emitter);
        self.deadlocks.forget_waits();
        self.holders.sleepers.forget_waits();
        if let Some(wakers) = &mut self.emitter.wakers {
            wakers.forget_threads();
        }

        let seconds = |time: Nanos| time as f64 / SECOND as f64;
        let length = seconds(until.saturating_sub(self.emitter.now()));
        let from = match self.is_endless {
            true => crate::text::utc(crate::sys::clock::unix_ms_at(self.emitter.now())),
            false => format!("{:.1} s", seconds(self.emitter.clock().elapsed())),
        };
        self.emitter.note(format!(
            "nothing was sampled for {length:.1} s from {from} on: rtop was suspended, or the \
             process changed its cgroup"
        ));
        self.emitter.skip_to(until);
    }
}
