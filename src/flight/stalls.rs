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
use crate::sys::{Tid, clock};
use crate::text;
use std::collections::VecDeque;

/// A new profile is begun this often, or after so many times the least stall if that is longer.
const TURN: Micros = 30 * MICROS_PER_SECOND;
const TURN_IN_STALLS: u64 = 4;
/// The analysis may take one part in so many of a CPU, and is done at most this often.
const CPU_SHARE: u64 = 300;
const INTERVAL: Micros = MICROS_PER_SECOND / 5;

/// A wait that was part of a firing, and has not ended.
struct Lasting {
    tid: Tid,
    object: Object,
}

pub struct StallWatch {
    least: Micros,
    filter: Filter,
    empty: Profile,
    /// The older comes first.
    stretches: VecDeque<Stretch>,
    /// The stalls that began before this moment have had their firing.
    fired_until: Micros,
    lasting: Vec<Lasting>,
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
            lasting: Vec::new(),
            checked_at: 0,
            budget: Budget::default(),
        })
    }

    /// A new run finds each old wait anew, and an older profile would take it for a new one.
    pub fn begin_run(&mut self, now: Micros, tables: &Tables) {
        self.stretches.clear();
        self.begin_stretch(now, tables);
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
            let tid = profile.threads[stall.cell.thread].tid;
            let object = profile.waits.object_of(stall.cell.state);

            // Threads go on piling up behind what has stalled the first of them.
            let is_behind = |lasting: &Lasting| object == Some(&lasting.object);
            let is_told = start + stall.time.start <= self.fired_until;
            if !is_told && !self.lasting.iter().any(is_behind) && first.is_none() {
                first = Some(describe(stall, start, profile, &activities));
                self.fired_until = start + stall.time.end;
            }

            let is_known = self.lasting.iter().any(|lasting| lasting.tid == tid);
            match object.cloned() {
                Some(object) if stall.is_ongoing && !is_known => {
                    self.lasting.push(Lasting { tid, object });
                }
                _ => {}
            }
            if !stall.is_ongoing && (is_told || is_known) {
                self.fired_until = self.fired_until.max(start + stall.time.end);
            }
        }

        self.lasting
            .retain(|lasting| goes_on(lasting, self.least, profile));
        first
    }
}

/// A new run has not seen the wait for as long as the old one had.
fn goes_on(lasting: &Lasting, least: Micros, profile: &Profile) -> bool {
    let is_new_run = profile.end_of_run() < least + MICROS_PER_SECOND;
    is_new_run
        || profile.threads.iter().any(|thread| {
            let awaited = |cell| profile.waits.object_of(profile.cells[cell].state);
            thread.tid == lasting.tid
                && thread.current.and_then(awaited) == Some(&lasting.object)
                && profile.end_of_run() - thread.since >= least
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
