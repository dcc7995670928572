//! The trigger on stalls. It asks the same analysis as a report does.
//!
//! That analysis compares a pause with the rest of its thread's life, so it needs a profile with
//! some past. Two profiles take turns, and the older one is asked.

use super::incident::{Cause, Reporting, Stalled};
use super::stretch::Stretch;
use super::trigger::Trigger;
use crate::analysis::activity::Activities;
use crate::analysis::select::Filter;
use crate::analysis::stalls::{self, Stall};
use crate::budget::{Budget, CpuTimer};
use crate::model::record::Record;
use crate::model::wait::Object;
use crate::model::{MICROS_PER_SECOND, Micros};
use crate::profile::Profile;
use crate::recording::Tables;
use crate::sys::clock;
use crate::text;
use rustc_hash::FxHashSet;
use std::collections::VecDeque;

/// A new profile is begun this often, or after so many times the least stall if that is longer.
const TURN: Micros = 30 * MICROS_PER_SECOND;
const TURN_IN_STALLS: u64 = 4;
/// The analysis may take one part in so many of a CPU, and is done at most this often.
const CPU_SHARE: u64 = 300;
const INTERVAL: Micros = MICROS_PER_SECOND / 5;
/// One lock that is held for too long soon has threads stuck on others. So a stall that begins during a
/// wait for a lock is the same incident, unless that wait has lasted for this long.
const REACH_OF_LOCK: Micros = 60 * MICROS_PER_SECOND;

pub struct StallWatch {
    least: Micros,
    filter: Filter,
    empty: Profile,
    /// The older comes first.
    stretches: VecDeque<Stretch>,
    /// The stalls that began before this moment have had their firing.
    fired_until: Micros,
    /// What those that go on are waiting for. More threads that pile up there fire nothing.
    jams: FxHashSet<Object>,
    checked_at: Micros,
    budget: Budget,
}

impl StallWatch {
    /// `None` if no trigger is on stalls. Of several, the lowest limit counts.
    pub fn new(triggers: &[Trigger], reporting: &Reporting) -> Option<StallWatch> {
        let limits = triggers.iter().filter_map(|trigger| match trigger {
            Trigger::Stall(least) => Some(*least),
            _ => None,
        });
        Some(StallWatch {
            least: limits.min()?,
            filter: reporting.choices.filter.clone(),
            empty: reporting.empty_profile(),
            stretches: VecDeque::new(),
            fired_until: 0,
            jams: FxHashSet::default(),
            checked_at: 0,
            budget: Budget::default(),
        })
    }

    pub fn begin_run(&mut self, now: Micros, tables: &Tables) {
        for stretch in &mut self.stretches {
            stretch.resume(now, tables);
        }
        if self.stretches.is_empty() {
            self.begin_stretch(now, tables);
        }
    }

    fn begin_stretch(&mut self, now: Micros, tables: &Tables) {
        if self.stretches.len() == 2 {
            self.stretches.pop_front();
        }
        let stretch = Stretch::begin(now, 0, tables, self.empty.clone());
        self.stretches.push_back(stretch);
    }

    pub fn add(&mut self, record: &Record, tables: &Tables) {
        for stretch in &mut self.stretches {
            stretch.add(record, tables);
        }
    }

    pub fn check(&mut self, now: Micros, tables: &Tables) -> Option<Cause> {
        let is_due = now >= self.checked_at + INTERVAL && self.budget.allows(clock::now());
        if !is_due && tables.ending.is_none() {
            return None;
        }

        let timer = CpuTimer::start();
        let stalled = self.find_new_stall();
        self.checked_at = now;
        self.budget.charge(timer, CPU_SHARE);

        let turn = TURN.max(TURN_IN_STALLS * self.least);
        if now >= self.stretches.back()?.start + turn {
            self.begin_stretch(now, tables);
        }
        stalled.map(Cause::Stall)
    }

    fn find_new_stall(&mut self) -> Option<Stalled> {
        let stretch = self.stretches.front_mut()?;
        let start = stretch.start;
        let profile = stretch.profile();
        let activities = Activities::new(profile);
        let mut stalls = stalls::stalls(profile, &self.filter.cells(profile), &activities);
        stalls.retain(|stall| stall.length() >= self.least);
        stalls.sort_by_key(|stall| stall.time.start);

        let mut first = None;
        for stall in &stalls {
            let object = profile.waits.object_of(stall.cell.state);
            let is_new = start + stall.time.start > self.fired_until
                && object.is_none_or(|object| !self.jams.contains(object));
            match (is_new, &first) {
                (true, None) => first = Some(describe(stall, start, profile, &activities)),
                // It fires at the next check.
                (true, Some(_)) => break,
                (false, _) => {}
            }

            let is_lock = object.is_some_and(|it| it.kind.is_lock());
            let reach = if is_lock { REACH_OF_LOCK } else { super::AFTER };
            let end = stall.time.end.min(stall.time.start + reach);
            self.fired_until = self.fired_until.max(start + end);

            let jam = object.filter(|it| stall.is_ongoing && it.identity().is_some());
            self.jams.extend(jam.cloned());
        }

        self.jams
            .retain(|object| is_jammed(object, self.least, profile));
        first
    }
}

/// Whether some thread has been waiting for the object for so long.
fn is_jammed(object: &Object, least: Micros, profile: &Profile) -> bool {
    let awaited = |cell| profile.waits.object_of(profile.cells[cell].state);
    profile.threads.iter().any(|thread| {
        let length = profile.end_of_run() - thread.since;
        thread.current.and_then(awaited) == Some(object) && length >= least
    })
}

fn describe(stall: &Stall, start: Micros, profile: &Profile, activities: &Activities) -> Stalled {
    let thread = &profile.threads[stall.cell.thread];
    let length = text::time(stall.length() as f64);
    let doing = activities.describe(profile, stall.cell);
    let place = stall.place(profile, activities).describe(profile);
    Stalled {
        tid: thread.tid,
        time: start + stall.time.start..start + stall.time.end,
        text: format!(
            "at least {length} {doing}: LWP {} \"{}\", in {place}",
            thread.tid, thread.name
        ),
    }
}
