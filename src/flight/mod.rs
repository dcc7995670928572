//! The flight recorder: it keeps the latest part of an endless run, saves that as an *incident* when
//! a trigger fires, and pushes each interval to a server.
//!
//! It is the one sink of its runs. They follow each other, since a target restarts and since a run is
//! renewed to shed all that it has gathered. Times are those of the system's monotonic clock.

mod folder;
mod gauges;
mod incident;
mod stalls;
mod stretch;
mod trigger;
mod writer;

pub use folder::{Folder, Limits, replace_privately};
pub use incident::Reporting;
pub use trigger::{Gauge, Trigger};

use crate::model::ending::Ending;
use crate::model::record::{Record, Stuck};
use crate::model::{MICROS_PER_SECOND, MICROSECOND, Micros, Nanos};
use crate::push::{self, Pusher};
use crate::recording::{LEAD, Past, Ring, Tables};
use crate::session::{Finished, Sink};
use crate::sys::{Tid, clock};
use crate::{Result, lock};
use gauges::Gauges;
use incident::{Cause, Firing};
use rustc_hash::FxHashSet;
use stalls::StallWatch;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use stretch::Stretch;
use writer::Writer;

/// An incident has so much of the time after its trigger.
const AFTER: Micros = 2 * MICROS_PER_SECOND;
/// Signals can come faster than incidents are written. Beyond so many, they are ignored.
const MAX_PENDING: usize = 8;
/// A run is renewed once it is this old, or has introduced this many stacks, threads and the like.
const MAX_RUN_AGE: Micros = 3600 * MICROS_PER_SECOND;
const MAX_RUN_ENTRIES: usize = 200_000;

pub struct Settings {
    pub keep: Duration,
    pub triggers: Vec<Trigger>,
    pub folder: Folder,
    pub reporting: Reporting,
    /// This file is replaced now and then by what is kept.
    pub save: Option<PathBuf>,
    pub push: Option<push::Settings>,
    /// Gives the user a line.
    pub tell: fn(&str),
}

struct Pushing {
    pusher: Pusher,
    interval: Micros,
    stretch: Option<Stretch>,
}

impl Pushing {
    fn send_stretch(&mut self, now: Micros) {
        if let Some(mut stretch) = self.stretch.take() {
            let start = stretch.start;
            self.pusher.add(&push::Interval {
                profile: stretch.profile(),
                start_unix_ms: clock::unix_ms_at(start * MICROSECOND),
                length: now - start,
            });
        }
    }

    fn begin_stretch(&mut self, now: Micros, tables: &Tables) {
        self.send_stretch(now);
        self.stretch = Some(Stretch::begin(now, LEAD, tables, Default::default()));
    }
}

pub struct FlightRecorder {
    keep: Micros,
    triggers: Vec<Trigger>,
    /// Those of the present run, its start and its clock.
    tables: Tables,
    run_start: Micros,
    now: Micros,
    ring: Ring,
    gauges: Gauges,
    stalls: Option<StallWatch>,
    /// The threads of each deadlock that has fired. The next run finds it again.
    deadlocks: FxHashSet<Vec<Tid>>,
    /// The incidents that wait for the time after their triggers.
    pending: Vec<Firing>,
    reporting: Arc<Reporting>,
    writer: Writer,
    next_save: Option<(PathBuf, Micros)>,
    pushing: Option<Pushing>,
    tell: fn(&str),
}

fn micros(time: Duration) -> Micros {
    time.as_micros() as Micros
}

impl FlightRecorder {
    /// Signals must be blocked by now, because this starts threads.
    pub fn start(settings: Settings) -> Result<FlightRecorder> {
        let Settings { triggers, tell, .. } = settings;
        let keep = micros(settings.keep);
        let reporting = Arc::new(settings.reporting);
        let start_pushing = |push: push::Settings| {
            let interval = micros(push.interval);
            Pusher::start(push, tell).map(|pusher| Pushing {
                pusher,
                interval,
                stretch: None,
            })
        };

        Ok(FlightRecorder {
            keep,
            tables: Tables::default(),
            run_start: 0,
            now: 0,
            ring: Ring::new(keep + AFTER),
            gauges: Gauges::new(&triggers),
            stalls: StallWatch::new(&triggers, &reporting),
            triggers,
            deadlocks: FxHashSet::default(),
            pending: Vec::new(),
            writer: Writer::start(settings.folder, Arc::clone(&reporting), tell)?,
            reporting,
            next_save: settings.save.map(|path| (path, 0)),
            pushing: settings.push.map(start_pushing).transpose()?,
            tell,
        })
    }

    /// Whether any run has begun.
    pub fn has_records(&self) -> bool {
        self.run_start > 0
    }

    /// Whether the present run holds so much that another should take its place.
    pub fn is_run_worn(&self) -> bool {
        self.now >= self.run_start + MAX_RUN_AGE || self.tables.entries() > MAX_RUN_ENTRIES
    }

    /// How the process of the latest run has ended, if it has.
    pub fn ending(&self) -> Option<Ending> {
        self.tables.ending
    }

    /// The processes of the latest run that have not ended.
    pub fn live_pids(&self) -> FxHashSet<Tid> {
        let live = self
            .tables
            .threads
            .iter()
            .filter(|thread| !thread.has_exited);
        live.map(|thread| thread.pid).collect()
    }

    /// All the time that is kept.
    pub fn past(&mut self) -> Past {
        self.past_before(self.now)
    }

    fn past_before(&mut self, moment: Micros) -> Past {
        let from = moment.saturating_sub(self.keep);
        self.ring.past(from, &self.tables.run)
    }

    /// Fires on the user's request.
    pub fn fire_for_signal(&mut self) {
        if !self.has_records() {
            (self.tell)("there is nothing to save yet");
        } else if self.pending.len() < MAX_PENDING {
            self.fire(Cause::Signal);
        }
    }

    fn fire(&mut self, cause: Cause) {
        let firing = Firing::new(cause, self.now, &self.tables, &self.reporting);
        self.pending.push(firing);
    }

    /// Hands on the incidents whose time is over. It has to be called now and then, since no records
    /// come while there is no target.
    pub fn pass_time(&mut self) {
        let now = clock::now() / MICROSECOND;
        let is_over =
            |firing: &Firing| self.now >= firing.at + AFTER || now >= firing.at + 2 * AFTER;
        let over = self.pending.iter().take_while(|it| is_over(it)).count();
        self.hand_on(over);

        if let Some((path, _)) = self.next_save.clone().filter(|(_, due)| self.now > *due) {
            let past = self.past();
            self.writer.save(past, path.clone());
            self.next_save = Some((path, self.now + self.keep / 2));
        }
    }

    fn hand_on(&mut self, count: usize) {
        for firing in Vec::from_iter(self.pending.drain(..count)) {
            let past = self.past_before(firing.at);
            self.writer.add(firing, past);
        }
    }

    /// Writes the incidents that are still pending, and pushes the last interval. The ring stays.
    pub fn land(&mut self) {
        self.hand_on(self.pending.len());
        self.writer.finish();
        if let Some(mut pushing) = self.pushing.take() {
            pushing.send_stretch(self.now);
            pushing.pusher.finish();
        }
    }

    fn add(&mut self, record: &Record) {
        if let Record::Run(run) = record {
            let is_same_target = run.pid == self.tables.run.pid;
            self.tables = Tables::default();
            self.tables.add(record);
            self.begin_run(is_same_target);
            return;
        }

        self.tables.add(record);
        if let Record::Tick { elapsed, .. } = record {
            self.now += elapsed;
        }

        let (now, tables) = (self.now, &self.tables);
        self.ring.add(record, now, tables);
        if let Some(stretch) = self.pushing.as_mut().and_then(|it| it.stretch.as_mut()) {
            stretch.add(record, tables);
        }
        if let Some(stalls) = &mut self.stalls {
            stalls.add(record, tables);
        }
        self.gauges.add(record, now, tables);
        self.fire_for_event(record);
    }

    fn begin_run(&mut self, is_same_target: bool) {
        if !is_same_target {
            self.ring = Ring::new(self.keep + AFTER);
            self.gauges = Gauges::new(&self.triggers);
            self.stalls = StallWatch::new(&self.triggers, &self.reporting);
            self.deadlocks.clear();
        }

        let (now, tables) = (self.now, &self.tables);
        self.ring.begin_segment(now, tables);
        if let Some(stalls) = &mut self.stalls {
            stalls.begin_run(now, tables);
        }
        if let Some(pushing) = &mut self.pushing {
            match &mut pushing.stretch {
                Some(stretch) if is_same_target => stretch.resume(now, tables),
                _ => pushing.begin_stretch(now, tables),
            }
        }
    }

    fn fire_for_event(&mut self, record: &Record) {
        match record {
            Record::Deadlock(cycle) | Record::LikelyDeadlock(cycle)
                if self.triggers.contains(&Trigger::Deadlock) =>
            {
                let tid_of = |stuck: &Stuck| self.tables.threads[stuck.thread].tid;
                let mut tids: Vec<Tid> = cycle.iter().map(tid_of).collect();
                tids.sort_unstable();
                if self.deadlocks.insert(tids) {
                    self.fire(Cause::Deadlock);
                }
            }
            Record::Ended(ending) if self.triggers.contains(&Trigger::Exit) => {
                self.fire(Cause::Exit(*ending));
            }
            // The next process must not be taken for the one that the incidents are about.
            Record::End if self.tables.ending.is_some() => self.hand_on(self.pending.len()),
            _ => {}
        }
    }

    fn end_batch(&mut self) {
        let (now, tables) = (self.now, &self.tables);
        if let Some(pushing) = &mut self.pushing
            && (pushing.stretch.as_ref()).is_none_or(|it| now >= it.start + pushing.interval)
        {
            pushing.begin_stretch(now, tables);
        }

        let stall = self.stalls.as_mut().and_then(|it| it.check(now, tables));
        for cause in self.gauges.check(now).into_iter().chain(stall) {
            self.fire(cause);
        }
        self.pass_time();
    }
}

impl Sink for Arc<Mutex<FlightRecorder>> {
    fn begin(&mut self, at: Nanos) {
        let mut recorder = lock(self);
        recorder.now = recorder.now.max(at / MICROSECOND);
        recorder.run_start = recorder.now;
    }

    fn add(&mut self, records: &[Record]) {
        let mut recorder = lock(self);
        records.iter().for_each(|record| recorder.add(record));
        recorder.end_batch();
    }

    /// A process that has ended may have no successor for a long time.
    fn finish(self: Box<Self>, _: &mut Finished) {
        let recorder = &mut *lock(&self);
        if let (true, Some(pushing)) = (recorder.tables.ending.is_some(), &mut recorder.pushing) {
            pushing.send_stretch(recorder.now);
        }
    }
}
