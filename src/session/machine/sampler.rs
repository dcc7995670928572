//! The thread that empties the kernel's rings, and unwinds each sample with the code that its process
//! had at that moment.

use super::cgroups::Cgroups;
use super::own_threads::OwnThreads;
use super::processes::{Identity, Processes};
use super::scope::Scope;
use crate::model::{Nanos, SECOND};
use crate::module::{Catalog, Lookup, Owner, RecordedSpace, Shelf, Site, Unusable};
use crate::perf::{Change, RawSample, Record, WideFeed};
use crate::sys::{Tid, clock};
use crate::unwind::{self, End, Stack, Unwinder};
use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{SyncSender, TrySendError};
use std::time::Duration;

/// The rings are read this often, or sooner if one is half full.
const READ_INTERVAL: Duration = Duration::from_millis(100);
const SWEEP_INTERVAL: Nanos = SECOND / 2;

const OUTSIDERS: &str = "the processes outside this pid namespace are left out";

pub struct Sample {
    pub identity: Arc<Identity>,
    pub tid: Tid,
    pub at: Nanos,
    pub stack: Stack,
}

/// What has happened up to a moment.
#[derive(Default)]
pub struct Batch {
    pub until: Nanos,
    pub samples: Vec<Sample>,
    pub lost: u64,
    pub ended: Vec<Arc<Identity>>,
    pub notes: Vec<&'static str>,
}

pub struct Setup {
    pub feed: WideFeed,
    pub scope: Option<Scope>,
    pub own_threads: Option<OwnThreads>,
    pub catalog: Arc<Catalog>,
    pub end: Option<Nanos>,
    /// The unwinder forgets what it has learnt this often, and so lets go of old modules.
    pub renewal: Duration,
    pub should_end: Arc<AtomicBool>,
    pub batches: SyncSender<Option<Batch>>,
}

pub struct Sampler {
    setup: Setup,
    processes: Processes,
    shelf: Shelf,
    unwinder: Unwinder,
    batch: Batch,
    has_lost_changes: bool,
    swept_at: Nanos,
    renewed_at: Nanos,
}

impl Sampler {
    pub fn new(setup: Setup, cgroups: Cgroups) -> Sampler {
        Sampler {
            shelf: Shelf::new(Arc::clone(&setup.catalog)),
            setup,
            processes: Processes::new(cgroups),
            unwinder: Unwinder::default(),
            batch: Batch::default(),
            has_lost_changes: false,
            swept_at: clock::now(),
            renewed_at: clock::now(),
        }
    }

    pub fn run(mut self) {
        let end = self.setup.end.unwrap_or(Nanos::MAX);
        loop {
            if let Some(own_threads) = &mut self.setup.own_threads {
                self.batch
                    .notes
                    .extend(own_threads.update(&mut self.setup.feed));
            }
            if let Some(scope) = &mut self.setup.scope {
                self.batch.notes.extend(scope.follow(&mut self.setup.feed));
            }
            let left = Duration::from_nanos(end.saturating_sub(clock::now()));
            self.setup.feed.wait(left.min(READ_INTERVAL));

            let now = clock::now().min(end);
            self.read_until(now);
            if now == end || self.setup.should_end.load(Ordering::SeqCst) {
                self.processes.sweep(Nanos::MAX);
                self.batch.ended.append(&mut self.processes.ended);
                _ = self.setup.batches.send(Some(self.batch));
                return;
            }
            if !self.send() {
                return;
            }
            self.sweep(now);
        }
    }

    fn read_until(&mut self, now: Nanos) {
        self.has_lost_changes |= self.setup.feed.pull();
        if std::mem::take(&mut self.has_lost_changes) {
            self.skip_pulled();
        }

        let mut records = VecDeque::from(self.setup.feed.take_before(now));
        while let Some(record) = records.pop_front() {
            if let Some(pid) = self.processes.unknown_in(&record) {
                self.processes.read(pid);
                self.has_lost_changes |= self.setup.feed.pull();
                let later = records.iter().chain(self.setup.feed.pulled());
                self.processes.take_back(pid, later);
            }
            self.take_in(record);
        }

        self.batch.until = now;
        self.batch.ended.append(&mut self.processes.ended);
        if self.setup.feed.has_seen_outsiders() && !self.batch.notes.contains(&OUTSIDERS) {
            self.batch.notes.push(OUTSIDERS);
        }
    }

    /// Without all records of the code, the samples up to now could get wrong names.
    fn skip_pulled(&mut self) {
        log::debug!("records of births or of code were lost, so every process is read anew");
        for record in self.setup.feed.take_before(Nanos::MAX) {
            match record.change {
                Change::Sample(_) => self.batch.lost += 1,
                Change::Lost(count) => self.batch.lost += count,
                _ => self.processes.apply(record),
            }
        }

        self.processes.distrust();
        if let Some(own_threads) = &mut self.setup.own_threads {
            own_threads.start_anew(&mut self.setup.feed);
        }
    }

    fn take_in(&mut self, record: Record) {
        if let Some(own_threads) = &mut self.setup.own_threads {
            own_threads.note(&record);
        }

        match &record.change {
            Change::Lost(count) => self.batch.lost += count,
            Change::Sample(raw) => {
                let Record { pid, tid, at, .. } = record;
                if let Some((identity, space)) = self.processes.sampled(pid, raw) {
                    let mut stack = self.unwind(raw, pid, &space);
                    stack.add_kernel_addresses(&raw.callchain);
                    self.batch.samples.push(Sample {
                        identity,
                        tid,
                        at,
                        stack,
                    });
                }
            }
            _ => self.processes.apply(record),
        }
    }

    /// The frames in user space.
    fn unwind(&mut self, raw: &RawSample, pid: Tid, space: &RecordedSpace) -> Stack {
        // A thread has no stack of its own if it is the kernel's, or is within `exec` or `exit`.
        if raw.stack.is_empty() && !raw.callchain.is_empty() {
            return Stack::missing(End::Root);
        }
        let Some(registers) = raw.registers else {
            return Stack::missing(End::Unsupported);
        };

        let mut lookup = Lookup {
            space,
            shelf: &mut self.shelf,
            owner: Owner {
                pid,
                ancestors: &|| self.processes.ancestors(pid),
            },
            obstacle: None,
        };
        let is_in_code = lookup.site(registers.pc()) != Site::NotCode;
        if !is_in_code {
            return Stack::missing(lookup.obstacle.map_or_else(|| why_no_code(pid), end_for));
        }

        let mut stack =
            (self.unwinder).unwind(registers, raw, &mut lookup, unwind::Options::default());
        stack.end = match (stack.end, lookup.obstacle) {
            (End::Root, _) => End::Root,
            (_, Some(obstacle)) => end_for(obstacle),
            (End::Unreadable(_), None) => End::CopyLimit,
            (end, None) => end,
        };
        stack
    }

    /// Returns whether the recorder is still there. A batch that it has no room for loses its samples.
    fn send(&mut self) -> bool {
        match self
            .setup
            .batches
            .try_send(Some(std::mem::take(&mut self.batch)))
        {
            Ok(()) => true,
            Err(TrySendError::Disconnected(_)) => false,
            Err(TrySendError::Full(batch)) => {
                let mut batch = batch.unwrap_or_default();
                batch.lost += std::mem::take(&mut batch.samples).len() as u64;
                batch.notes.dedup();
                self.batch = batch;
                true
            }
        }
    }

    fn sweep(&mut self, now: Nanos) {
        if now >= self.swept_at + SWEEP_INTERVAL {
            self.swept_at = now;
            self.processes.sweep(now);
            self.shelf.sweep();
        }
        if now >= self.renewed_at + self.setup.renewal.as_nanos() as Nanos {
            self.renewed_at = now;
            self.unwinder = Unwinder::default();
        }
    }
}

fn end_for(obstacle: Unusable) -> End {
    match obstacle {
        Unusable::Gone => End::Exited,
        Unusable::NotPermitted => End::NotPermitted,
        Unusable::Foreign => End::Unsupported,
        Unusable::Generated => End::NoUnwindData,
    }
}

/// Why we know of no code at a sample's address.
fn why_no_code(pid: Tid) -> End {
    match std::fs::File::open(format!("/proc/{pid}/maps")) {
        Ok(_) => End::CodeChanged,
        Err(error) if crate::sys::is_gone(&error) => End::Exited,
        Err(_) => End::NotPermitted,
    }
}
