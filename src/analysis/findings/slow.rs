//! What makes a program slow: stalls, a lack of CPUs, and hot code.

use super::{Finder, Finding, FindingKind};
use crate::analysis::activity::Activity;
use crate::analysis::clues::Clue;
use crate::analysis::places::PlaceKey;
use crate::analysis::stalls::Stall;
use crate::analysis::{programs, spots};
use crate::model::metric::CPU;
use crate::model::record::State;
use crate::text::{percent, time};
use rustc_hash::FxHashSet;

/// How many causes of stalls are listed.
const MAX_STALL_CAUSES: usize = 3;
/// A lock is worth a word if so many threads wait for it on average.
pub(super) const MIN_LOCK_WAITERS: f64 = 0.1;
/// Threads are starved only if more than so many wait for a CPU on average.
const MIN_CPU_WAITERS: f64 = 0.25;
/// Code is hot if it has this share of the running time, and keeps so many CPUs busy.
const HOT_PERCENT: f64 = 75.0;
const HOT_CPUS: f64 = 0.3;
/// The place of the busiest process is named if it has this share of that process's time.
const NOTABLE_PERCENT: f64 = 20.0;

impl Finder<'_> {
    pub(super) fn find_slowness(&mut self) {
        self.find_stalls();
        let lock = self.contended_lock().or_else(|| self.contended_place());
        let hot = match self.profile.run.is_of_many {
            true => self.hot_program(),
            false => self.hot_code(),
        };
        let findings = [lock, self.starvation(), hot];
        self.findings.extend(findings.into_iter().flatten());
    }

    /// One finding for the stalls of each cause.
    fn find_stalls(&mut self) {
        let is_told_already = |stall: &&Stall| {
            let thread = stall.cell.thread;
            let is_overdue = || self.overdue_wait(&self.profile.threads[thread]).is_some();
            stall.is_ongoing && (self.is_deadlocked(thread) || is_overdue())
        };

        let mut by_cause: Vec<(PlaceKey, Vec<&Stall>)> = Vec::new();
        for stall in self.stalls.iter().filter(|stall| !is_told_already(stall)) {
            let cause = match stall.holder {
                Some((_, stack)) => self.place(stack).key(),
                None => stall.place(self.profile, self.activities).key(),
            };
            match by_cause.iter().position(|(known, _)| *known == cause) {
                Some(index) => by_cause[index].1.push(stall),
                None if by_cause.len() < MAX_STALL_CAUSES => by_cause.push((cause, vec![stall])),
                None => {}
            }
        }

        for (_, stalls) in &by_cause {
            self.findings.push(self.stall(stalls));
        }
        let is_told = |cause| by_cause.iter().any(|(known, _)| *known == cause);
        self.findings.extend(self.blocking_task(is_told));
    }

    /// An async task that blocks often stalls the others, however briefly it does each time.
    fn blocking_task(&self, is_told: impl Fn(PlaceKey) -> bool) -> Option<Finding> {
        let spot = self.spots.iter().find(|spot| {
            matches!(spot.activity, Activity::Io | Activity::Other)
                && self.activities.clue(spot.cell.stack) == Some(Clue::InTask)
        })?;
        let threads = self.mean_threads(spot.time);
        if threads < MIN_LOCK_WAITERS || is_told(spot.place.key()) {
            return None;
        }

        let place = spot.place.describe(self.profile);
        let wait = self.describe_wait(spot.cell);
        let text = format!("{threads:.1} threads are blocked in {place}, {wait}");
        Some(Finding::new(FindingKind::Stall, text).at(spot.cell.thread, spot.cell.stack))
    }

    /// The stalls have one cause, and the longest comes first.
    pub(super) fn stall(&self, stalls: &[&Stall]) -> Finding {
        let longest = stalls[0];
        let cell = longest.cell;
        let place = longest
            .place(self.profile, self.activities)
            .describe(self.profile);
        let wait = self.describe_wait(cell);
        let cause = match longest.holder {
            Some((_, stack)) => format!("{wait}, {}", self.describe_holder(stack)),
            None if cell.state == State::RUNNING => format!("running in {place}"),
            None => format!("in {place}, {wait}"),
        };

        let length = time(longest.length() as f64);
        let so_far = if longest.is_ongoing { " so far" } else { "" };
        let start = longest.time.start as f64 / 1e6;
        let at_once = stalls.iter().filter(|other| other.overlaps(&longest.time));
        let threads = FxHashSet::from_iter(at_once.clone().map(|stall| stall.cell.thread));
        let who = self.threads_title(cell.thread, threads.len());

        let mut text = format!("{length}{so_far} {cause}: {who} at {start:.1} s");
        if longest.holder.is_some() {
            text += &format!(", in {place}");
        }
        if let others @ 1.. = stalls.len() - at_once.count() {
            text += &format!(", and {others} more like it");
        }
        let to_blame = longest.holder.map_or(cell.stack, |(_, stack)| stack);
        Finding::new(FindingKind::Stall, text).at(cell.thread, to_blame)
    }

    fn starvation(&self) -> Option<Finding> {
        let running = self.profile.sum(CPU, self.case.cells);
        let spots = self
            .spots
            .iter()
            .filter(|spot| spot.activity == Activity::Runnable);
        let queued: u64 = spots.map(|spot| spot.time).sum();
        let least_queued = MIN_CPU_WAITERS * 1e6 * self.profile.seconds().max(1.0);
        if queued <= running / 2 || queued as f64 <= least_queued {
            return None;
        }

        let share = percent(queued, queued + running);
        let length = time(queued as f64);
        let text =
            format!("threads that could run wait for a CPU {share:.0}% of the time ({length})");
        Some(Finding::new(FindingKind::Starved, text))
    }

    /// The busiest of many processes, and where most of its time goes if one place stands out.
    fn hot_program(&self) -> Option<Finding> {
        let processes = programs::processes(self.profile, self.case.cells);
        let shares = programs::with_ended_together(&processes);
        let busiest = shares.first()?;
        let cpus = self.mean_threads(busiest.cpu);
        if cpus < HOT_CPUS {
            return None;
        }

        let share = percent(busiest.cpu, self.profile.sum(CPU, self.case.cells));
        let pid = busiest.pid().map(|pid| format!(" (pid {pid})"));
        let who = busiest.name() + &pid.unwrap_or_default();
        let mut text = format!("{who} has {share:.0}% of the CPU time ({cpus:.1} CPUs)");

        let spots = spots::spots(self.profile, &busiest.cells, self.activities);
        let spot = spots.first()?;
        let in_place = percent(spot.time, busiest.cpu);
        if in_place >= NOTABLE_PERCENT {
            let place = spot.place.describe(self.profile);
            text += &format!(", {in_place:.0}% of that in {place}");
        }
        Some(Finding::new(FindingKind::Hot, text).at(spot.cell.thread, spot.cell.stack))
    }

    fn hot_code(&self) -> Option<Finding> {
        let mut spots = self.spots.iter();
        let spot = spots.find(|spot| spot.activity == Activity::Running)?;
        let share = percent(spot.time, self.profile.sum(CPU, self.case.cells));
        let cpus = self.mean_threads(spot.time);

        let is_code = !self.profile.code.is_remark(spot.cell.stack);
        if share < HOT_PERCENT || cpus < HOT_CPUS || !is_code {
            return None;
        }
        let place = spot.place.describe(self.profile);
        let text = format!("{share:.0}% of the CPU time ({cpus:.1} CPUs) is in {place}");
        Some(Finding::new(FindingKind::Hot, text).at(spot.cell.thread, spot.cell.stack))
    }
}
