//! Stalls: the times when a thread that is normally busy was blocked, or stayed in one call, for far
//! longer than is usual for it. docs/findings.md states the rules.

use super::activity::{Activities, Activity};
use super::clues::Clue;
use super::places::Place;
use super::rows::{chance_at_random, chance_in_step};
use super::sums::ranked;
use crate::model::record::{Capture, State};
use crate::model::{CellId, Micros, StackId, ThreadId};
use crate::profile::{Cell, LEAST_PAUSE, Pause, PlacePauses, Profile};
use rustc_hash::{FxHashMap, FxHashSet};
use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::Range;

/// Pauses of half this length are known, which tells whether it is usual.
pub const LEAST_STALL: Micros = 2 * LEAST_PAUSE;
/// Only so many of the longest are listed, and only so many pauses are judged.
const MAX_STALLS: usize = 1000;
const MAX_JUDGED: usize = 20_000;
/// Pauses of a length are usual if they take one part in so many of the thread's other time.
const USUAL_FROM: u64 = 5;
/// It must be this unlikely that a run has a stay's samples in one call by chance.
const MAX_CHANCE: f64 = 1e-3;
/// A stay is named after the innermost call that has this share of it.
const INNER_PERCENT: u64 = 90;
/// Blame is recorded up to this long after the waiting.
const BLAME_DELAY: Micros = 400_000;

#[derive(Clone)]
pub struct Stall {
    /// The state of a thread that stayed in one call is "running".
    pub cell: Cell,
    pub time: Range<Micros>,
    /// It had not ended when the profile did.
    pub is_ongoing: bool,
    /// The thread that held the awaited lock for most of that time, and where.
    pub holder: Option<(ThreadId, StackId)>,
}

impl Stall {
    pub fn length(&self) -> Micros {
        self.time.end - self.time.start
    }

    /// Where the thread was. The samples of a stay have only their function in common.
    pub fn place(&self, profile: &Profile, activities: &Activities) -> Place {
        match self.cell.state {
            State::RUNNING => Place::of_function(&profile.code, self.cell.stack).without_entry(),
            _ => activities.place(profile, self.cell.stack),
        }
    }

    pub fn overlaps(&self, time: &Range<Micros>) -> bool {
        self.time.start < time.end && time.start < self.time.end
    }
}

/// The stalls in these cells that reach into the profile's time, the longest first.
pub fn stalls(profile: &Profile, cells: &[CellId], activities: &Activities) -> Vec<Stall> {
    let mut judge = Judge::new(profile, activities);
    let mut by_thread: BTreeMap<ThreadId, Vec<Stall>> = BTreeMap::new();

    for (place, pause) in candidates(profile, cells, activities) {
        let cell = Cell {
            stack: pause.stack,
            ..place
        };
        let stall = Stall {
            cell,
            time: pause.time.clone(),
            is_ongoing: pause.time.end == profile.end_of_run(),
            holder: None,
        };

        let taken = by_thread.entry(cell.thread).or_default();
        if let Some(outer) = taken.iter_mut().find(|it| it.overlaps(&stall.time)) {
            let is_most_of_it = stall.length() >= outer.length() / 100 * INNER_PERCENT;
            if outer.cell.state == State::RUNNING && is_most_of_it {
                outer.cell.stack = cell.stack;
            }
        } else if stall.overlaps(&profile.time()) && judge.is_stall(place, pause) {
            taken.push(stall);
        }
    }

    let mut stalls: Vec<Stall> = by_thread.into_values().flatten().collect();
    stalls.sort_by_key(|stall| Reverse(stall.length()));
    stalls.truncate(MAX_STALLS);
    for stall in &mut stalls {
        stall.holder = holder(profile, stall);
    }
    stalls
}

/// The long pauses that are not idleness. Waits come first, since they are exact and a stay may have
/// one within it.
fn candidates<'a>(
    profile: &Profile,
    cells: &[CellId],
    activities: &'a Activities,
) -> Vec<(Cell, &'a Pause)> {
    let chosen = (cells.len() < profile.cells.len()).then(|| calls_in(profile, cells));

    let mut candidates = Vec::new();
    for (&place, pauses) in &activities.pauses {
        if activities.of(profile, place) == Activity::Idle {
            continue;
        }

        // Nobody knows the length of a pause that began before the run.
        let is_candidate = |pause: &&Pause| {
            let is_chosen = |chosen: &FxHashSet<_>| chosen.contains(&(place.thread, pause.stack));
            pause.length() >= LEAST_STALL
                && pause.time.start > 0
                && chosen.as_ref().is_none_or(is_chosen)
        };
        let longest = pauses.longest.iter().filter(is_candidate);
        candidates.extend(longest.map(|pause| (place, pause)));
    }

    candidates.sort_unstable_by_key(|(place, pause)| {
        let is_stay = place.state == State::RUNNING;
        (
            is_stay,
            Reverse(pause.length()),
            pause.time.start,
            place.thread,
            place.stack,
        )
    });
    candidates.truncate(MAX_JUDGED);
    candidates
}

/// The stacks of these cells and all their callers, each with its thread.
fn calls_in(profile: &Profile, cells: &[CellId]) -> FxHashSet<(ThreadId, StackId)> {
    let mut calls = FxHashSet::default();
    for cell in cells.iter().map(|&id| profile.cells[id]) {
        for stack in profile.code.stack_and_callers(cell.stack) {
            if !calls.insert((cell.thread, stack)) {
                break;
            }
        }
    }
    calls
}

/// Compares a pause with the rest of its thread's life.
struct Judge<'a> {
    profile: &'a Profile,
    activities: &'a Activities,
    /// The pauses of each thread in each place, with what it did there.
    pauses: FxHashMap<ThreadId, Vec<(&'a PlacePauses, Activity)>>,
    /// For the threads that have been asked about, the time within each call, and in all. Waits for
    /// a CPU are left out, since no sample falls in them.
    times_in_calls: FxHashMap<ThreadId, (BTreeMap<StackId, Micros>, Micros)>,
}

impl<'a> Judge<'a> {
    fn new(profile: &'a Profile, activities: &'a Activities) -> Judge<'a> {
        let mut pauses: FxHashMap<ThreadId, Vec<_>> = FxHashMap::default();
        for (&place, of_place) in &activities.pauses {
            let activity = activities.of(profile, place);
            pauses
                .entry(place.thread)
                .or_default()
                .push((of_place, activity));
        }
        Judge {
            profile,
            activities,
            pauses,
            times_in_calls: FxHashMap::default(),
        }
    }

    fn is_stall(&mut self, place: Cell, pause: &Pause) -> bool {
        let is_stay = place.state == State::RUNNING;
        if !is_stay && self.activities.clue(place.stack) == Some(Clue::InTask) {
            return true;
        }

        let length = pause.length();
        let other_time = self.activities.lives[place.thread].saturating_sub(length);
        let (mut idle, mut not_idle): (Micros, Micros) = (0, 0);
        for &(pauses, activity) in &self.pauses[&place.thread] {
            let sum = match activity {
                Activity::Idle => &mut idle,
                // A loop around one call is a long stay too, and must not make waits seem usual.
                Activity::Running if !is_stay => continue,
                _ => &mut not_idle,
            };
            *sum = sum.saturating_add(pauses.time_in_those_from(length / 2));
        }

        let is_normally_busy = idle < other_time / 2;
        let is_unusual = not_idle.saturating_sub(length) < other_time / USUAL_FROM;
        if !is_normally_busy || !is_unusual {
            return false;
        }

        // A program that runs once has long phases, and each is a stay.
        if is_stay {
            other_time >= 2 * length && self.is_telling_stay(place, pause)
        } else {
            other_time >= length / 4
        }
    }

    /// A call that has most of a thread's time gets many samples in a row by chance.
    fn is_telling_stay(&mut self, place: Cell, stay: &Pause) -> bool {
        let profile = self.profile;
        if !Place::of(&profile.code, stay.stack).call.is_own {
            return false;
        }

        // A stay includes its waits for a CPU, and the times in calls do not.
        let samples_per_micro = profile.run.rate_hz / 1e6;
        let running_share = f64::from(stay.samples) / samples_per_micro / stay.length() as f64;
        let such_stays = self.activities.pauses[&place].time_in_those_from(stay.length() / 2);
        let in_such_stays = such_stays as f64 * running_share.min(1.0);
        let otherwise = |time: Micros| (time as f64 - in_such_stays).max(0.0);

        let in_long_waits = self.time_in_long_waits(place.thread);
        let known = self.times_in_calls.entry(place.thread);
        let (in_calls, all) = known.or_insert_with(|| times_in_calls(profile, place.thread));
        let in_call = in_calls.get(&place.stack).copied().unwrap_or(0);

        let [hits, tries] = [in_call, all.saturating_sub(in_long_waits)]
            .map(|it| otherwise(it) * samples_per_micro);
        let mut chance = chance_at_random(stay.samples, hits, tries);
        // Each stop has a random time of its own.
        if profile.quality.capture != Some(Capture::Ptrace) {
            let share = hits / tries.max(hits).max(1.0);
            chance = chance.max(chance_in_step(stay.samples, share));
        }
        *all as f64 * samples_per_micro * chance < MAX_CHANCE
    }

    /// Such a wait within the work breaks only one row of samples, whatever its length.
    fn time_in_long_waits(&self, thread: ThreadId) -> Micros {
        let pauses = self.pauses[&thread].iter();
        pauses
            .filter(|(_, activity)| !matches!(activity, Activity::Idle | Activity::Running))
            .map(|(waits, _)| waits.time_in_those_from(LEAST_PAUSE))
            .fold(0, Micros::saturating_add)
    }
}

fn times_in_calls(profile: &Profile, thread: ThreadId) -> (BTreeMap<StackId, Micros>, Micros) {
    let mut pending: BTreeMap<StackId, Micros> = BTreeMap::new();
    let mut all: Micros = 0;
    for (id, cell) in profile.cells.entries() {
        if cell.thread == thread && cell.state != State::QUEUED {
            let time = profile.time_in_run(id).min(Micros::MAX - all);
            *pending.entry(cell.stack).or_default() += time;
            all += time;
        }
    }

    // A caller's id is lower than its callees', so its sum is complete when it is the last.
    let mut in_calls = BTreeMap::new();
    while let Some((stack, time)) = pending.pop_last() {
        in_calls.insert(stack, time);
        if let Some(caller) = profile.code.stacks[stack].caller() {
            *pending.entry(caller).or_default() += time;
        }
    }
    (in_calls, all)
}

fn holder(profile: &Profile, stall: &Stall) -> Option<(ThreadId, StackId)> {
    let charges = profile.heaviest_charges(stall.cell.state.object()?).iter();
    let time = stall.time.start..stall.time.end + BLAME_DELAY;
    let charges = charges.filter(|charge| time.contains(&charge.at));

    let key = |cell: Cell| (cell.thread, Place::of(&profile.code, cell.stack).key());
    let sums = ranked(
        charges
            .clone()
            .map(|charge| (key(charge.cell), charge.length)),
    );
    let &(most_blamed, blame) = sums.first()?;
    let heaviest = charges
        .map(|charge| charge.cell)
        .find(|&cell| key(cell) == most_blamed)?;

    let is_known = !profile.code.is_remark(heaviest.stack);
    (is_known && blame >= stall.length() / 2).then_some((heaviest.thread, heaviest.stack))
}
