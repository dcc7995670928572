//! What the time of each cell was spent on, and above all whether a wait was idleness or work.
//!
//! The same call can be either: a loop's `sleep` between rounds, or a `sleep` within a request. So
//! we go by depth, counted in the user's own calls. A thread *rests* at the least depth at which it
//! waits habitually, and a deeper wait is part of its work.

use super::clues::Clue;
use super::places::Place;
use crate::model::record::State;
use crate::model::wait::Kind;
use crate::model::{FunctionId, Micros, StackId, Table, ThreadId};
use crate::profile::{Cell, Code, PlacePauses, Profile};
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;

/// Waits are a habit if they take one part in so many of a thread's time, without their longest few.
const HABIT_FROM: u64 = 20;
const EXCEPTIONS: usize = 2;
/// A queue is usually waited on through a wrapper or two, so it counts as so much less deep.
const QUEUE_WRAPPERS: u32 = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Activity {
    Running,
    Runnable,
    Lock,
    Io,
    Idle,
    /// Any other wait that is part of the work.
    Other,
}

impl Activity {
    pub const COUNT: usize = 6;
}

/// What a kind of wait is for.
#[derive(PartialEq)]
enum Purpose {
    /// It is always part of the work.
    Work(Activity),
    /// It is always a wait for something to do.
    Rest,
    /// It is mostly one, as on a queue.
    Queue,
    /// It is this activity, or else a rest.
    Either(Activity),
}

impl Purpose {
    fn of(kind: Kind) -> Purpose {
        match kind {
            _ if kind.is_lock() => Purpose::Work(Activity::Lock),
            _ if kind.is_io_in_progress() => Purpose::Work(Activity::Io),
            Kind::Stopped => Purpose::Work(Activity::Other),
            Kind::Epoll | Kind::Accept | Kind::Signal | Kind::Join => Purpose::Rest,
            Kind::Read => Purpose::Either(Activity::Io),
            Kind::Sleep | Kind::Child | Kind::Syscall => Purpose::Either(Activity::Other),
            _ => Purpose::Queue,
        }
    }
}

#[derive(Clone, Copy, Default)]
struct StackFacts {
    own_calls: u32,
    /// With the frame that has given it.
    clue: Option<(Clue, StackId)>,
}

/// A thread's waits at one depth.
#[derive(Default)]
struct Level {
    time: Micros,
    pauses: Vec<Micros>,
}

impl Level {
    fn is_habit(&mut self, life: Micros) -> bool {
        self.pauses.sort_unstable();
        let exceptional: Micros = self.pauses.iter().rev().take(EXCEPTIONS).sum();
        self.time >= life / 2 || self.time.saturating_sub(exceptional) >= life / HABIT_FROM
    }
}

/// The judgements rest on the whole run, whatever the profile's window.
pub struct Activities {
    stacks: Table<StackId, StackFacts>,
    /// `None` for a thread that has no habit of waiting.
    rest_depths: Table<ThreadId, Option<u32>>,
    /// The time that has been accounted for each thread.
    pub(super) lives: Table<ThreadId, Micros>,
    pub(super) pauses: FxHashMap<Cell, PlacePauses>,
}

impl Activities {
    pub fn new(profile: &Profile) -> Activities {
        let mut activities = Activities {
            stacks: stack_facts(&profile.code),
            rest_depths: profile.threads.ids().map(|_| None).collect(),
            lives: profile.threads.ids().map(|_| 0).collect(),
            pauses: profile.pauses(),
        };

        let mut levels: BTreeMap<(ThreadId, u32), Level> = BTreeMap::new();
        for (id, cell) in profile.cells.entries() {
            let time = profile.time_in_run(id);
            let life = &mut activities.lives[cell.thread];
            *life = life.saturating_add(time);

            if let Some(depth) = activities.depth_if_restful(profile, *cell) {
                let level = levels.entry((cell.thread, depth)).or_default();
                let longest = activities.pauses.get(cell).map(|place| &place.longest);
                let longest = longest.into_iter().flatten().take(EXCEPTIONS);
                level.pauses.extend(longest.map(|pause| pause.length()));
                level.time = level.time.saturating_add(time);
            }
        }

        for ((thread, depth), mut level) in levels {
            if level.is_habit(activities.lives[thread]) {
                activities.rest_depths[thread].get_or_insert(depth);
            }
        }
        activities
    }

    pub fn of(&self, profile: &Profile, cell: Cell) -> Activity {
        let Some(object) = profile.waits.object_of(cell.state) else {
            return match cell.state {
                State::RUNNING => Activity::Running,
                _ => Activity::Runnable,
            };
        };

        let purpose = Purpose::of(object.kind);
        let as_work = match purpose {
            Purpose::Work(activity) => return activity,
            Purpose::Either(activity) => activity,
            _ if object.kind == Kind::Poll => Activity::Io,
            _ => Activity::Other,
        };
        let is_idle = match (self.clue(cell.stack), self.rest_depths[cell.thread]) {
            (Some(Clue::Lock(_)), _) => return Activity::Lock,
            (Some(Clue::InTask), _) => false,
            _ if purpose == Purpose::Rest => true,
            (_, Some(rest)) => self.depth(cell.stack, &purpose) <= rest,
            (_, None) => purpose == Purpose::Queue,
        };
        if is_idle { Activity::Idle } else { as_work }
    }

    pub fn clue(&self, stack: StackId) -> Option<Clue> {
        Some(self.stacks[stack].clue?.0)
    }

    /// The part of a stack that says where a thread is. What a lock does within is left out.
    pub(super) fn telling_part(&self, stack: StackId) -> StackId {
        match self.stacks[stack].clue {
            Some((Clue::Lock(_), asker)) => asker,
            _ => stack,
        }
    }

    /// Where a thread with this stack is, without the library's function that it has called.
    pub fn place(&self, profile: &Profile, stack: StackId) -> Place {
        Place::of(&profile.code, self.telling_part(stack)).without_entry()
    }

    /// What a thread in this cell is doing, in words. It is not yet safe to print.
    pub fn describe(&self, profile: &Profile, cell: Cell) -> String {
        let Some(object) = profile.waits.object_of(cell.state) else {
            return profile.waits.describe(cell.state);
        };
        match self.clue(cell.stack) {
            Some(Clue::Lock(lock)) if !object.kind.is_lock() => {
                format!("waiting for {}", lock.title())
            }
            Some(Clue::InTask) => format!("{} within an async task", object.short_phrase()),
            _ => object.short_phrase(),
        }
    }

    fn depth(&self, stack: StackId, purpose: &Purpose) -> u32 {
        let own_calls = self.stacks[stack].own_calls;
        match purpose {
            Purpose::Rest | Purpose::Queue => own_calls.saturating_sub(QUEUE_WRAPPERS),
            Purpose::Work(_) | Purpose::Either(_) => own_calls,
        }
    }

    /// The depth of a wait that may be a rest. One without a stack has none.
    fn depth_if_restful(&self, profile: &Profile, cell: Cell) -> Option<u32> {
        let purpose = Purpose::of(profile.waits.object_of(cell.state)?.kind);
        let is_work = matches!(purpose, Purpose::Work(_))
            || matches!(self.clue(cell.stack), Some(Clue::Lock(_) | Clue::InTask));
        let has_stack = !profile.code.is_remark(cell.stack);
        (has_stack && !is_work).then(|| self.depth(cell.stack, &purpose))
    }
}

fn stack_facts(code: &Code) -> Table<StackId, StackFacts> {
    let functions = code.functions.iter();
    let clues: Table<FunctionId, Option<Clue>> = functions
        .map(|function| Clue::of_function(&function.name, code.file(function.file)))
        .collect();

    // A caller comes before its callees, so its facts are already there.
    let mut stacks: Table<StackId, StackFacts> = Table::default();
    for (id, stack) in code.stacks.entries() {
        let mut facts = stack
            .caller()
            .map(|caller| stacks[caller])
            .unwrap_or_default();
        for line in code.locations[stack.location].lines.iter().rev() {
            facts.own_calls = facts.own_calls.saturating_add(line.is_own.into());
            if let Some(inner) = clues[line.function]
                && facts.clue.is_none_or(|(outer, _)| outer.yields_to(inner))
            {
                facts.clue = Some((inner, id));
            }
        }
        stacks.push(facts);
    }
    stacks
}
