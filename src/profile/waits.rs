//! The objects that a profile's threads wait for, how many wait for each, and the deadlocks.

use super::SharedTable;
use crate::model::metric::{CPU, LOCK_WAIT, OFF_CPU, RUN_QUEUE, WALL};
use crate::model::record::{State, Stuck};
use crate::model::wait::{Kind, Object};
use crate::model::{MetricId, ObjectId, Table};

#[derive(Clone, Copy, Default)]
struct Waiters {
    now: u32,
    peak: u32,
}

#[derive(Clone)]
pub struct Deadlock {
    pub cycle: Vec<Stuck>,
    /// Some holder in it is known only by its guard.
    pub is_likely: bool,
}

#[derive(Clone, Default)]
pub struct Waits {
    pub objects: SharedTable<ObjectId, Object>,
    pub deadlocks: Vec<Deadlock>,
    waiters: Table<ObjectId, Waiters>,
    /// The objects that have gained a waiter since the peaks were last updated.
    grown: Vec<ObjectId>,
}

impl Waits {
    /// What a thread in this state waits for, unless it runs or waits for a CPU.
    pub fn object_of(&self, state: State) -> Option<&Object> {
        Some(&self.objects[state.object()?])
    }

    /// As [`State::object`], but the lock itself for a thread that spins for a known one.
    pub fn awaited_in(&self, state: State) -> Option<ObjectId> {
        let object = state.object()?;
        Some(self.objects[object].lock.unwrap_or(object))
    }

    /// The threads of all deadlocks.
    pub fn stuck(&self) -> impl Iterator<Item = &Stuck> {
        self.deadlocks.iter().flat_map(|deadlock| &deadlock.cycle)
    }

    /// The state in words.
    pub fn describe(&self, state: State) -> String {
        match self.object_of(state) {
            Some(object) => object.phrase(),
            None if state == State::RUNNING => "running".into(),
            None => "waiting for a CPU".into(),
        }
    }

    /// The name of a state in JSON.
    pub fn code_of(&self, state: State) -> &'static str {
        match self.object_of(state) {
            Some(object) => object.kind.code(),
            None if state == State::RUNNING => "running",
            None => "runnable",
        }
    }

    /// The metrics that time in a state counts towards.
    pub fn metrics_of(&self, state: State) -> &'static [MetricId] {
        match self.object_of(state) {
            Some(object) if object.kind == Kind::Spin => &[WALL, CPU, LOCK_WAIT],
            Some(object) if object.kind == Kind::Yield => &[WALL, OFF_CPU, RUN_QUEUE, LOCK_WAIT],
            Some(object) if object.kind.is_lock() => &[WALL, OFF_CPU, LOCK_WAIT],
            Some(_) => &[WALL, OFF_CPU],
            None if state == State::RUNNING => &[WALL, CPU],
            None => &[WALL, OFF_CPU, RUN_QUEUE],
        }
    }

    /// The most threads that were seen to wait for an object at once.
    pub fn peak_waiters(&self, object: ObjectId) -> u32 {
        self.waiters[object].peak
    }

    pub(super) fn add_object(&mut self, object: Object) {
        self.objects.push(object);
        self.waiters.push(Waiters::default());
    }

    /// Counts a thread that has entered a state.
    pub(super) fn enter(&mut self, state: State) {
        if let Some(object) = state.object() {
            self.waiters[object].now += 1;
            self.grown.push(object);
        }
    }

    pub(super) fn leave(&mut self, state: State) {
        if let Some(object) = state.object() {
            self.waiters[object].now -= 1;
        }
    }

    pub(super) fn raise_peak(&mut self, object: ObjectId, count: u32) {
        let waiters = &mut self.waiters[object];
        waiters.peak = waiters.peak.max(count);
    }

    /// Peaks are updated only at a tick. Between ticks, one thread's arrival may be recorded
    /// before another's earlier departure, and the count is then too high.
    pub(super) fn update_peaks(&mut self) {
        for object in self.grown.drain(..) {
            let waiters = &mut self.waiters[object];
            waiters.peak = waiters.peak.max(waiters.now);
        }
    }

    /// Keeps the list of pending objects bounded, at a tick that does not count.
    pub(super) fn postpone_peaks(&mut self) {
        self.grown.sort_unstable();
        self.grown.dedup();
    }
}
