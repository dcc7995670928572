//! The threads of a profile, and how their time is added to it.
//!
//! Time comes in two forms. An episode is open-ended: the thread stays in one cell as the clock
//! goes on, and its time is accrued only when the episode ends or the profile is read. Spent time
//! is already over, and is added at once.

use super::Profile;
use crate::model::metric::WALL;
use crate::model::record::Program;
use crate::model::{CellId, Micros, ThreadId};
use crate::sys::Tid;
use std::ops::Range;
use std::sync::Arc;

#[derive(Clone, Default)]
pub struct Thread {
    pub pid: Tid,
    pub tid: Tid,
    pub name: String,
    /// Only a run of many processes has this.
    pub program: Option<Arc<Program>>,
    /// For how long we have kept the thread stopped.
    pub stopped_us: Micros,
    /// When the profile first heard of it.
    pub known_since: Micros,
    pub has_exited: bool,
    /// The cell of the episode that the thread is in.
    pub current: Option<CellId>,
    /// The last cell that any of its time went to.
    pub last: Option<CellId>,
    /// When its episode began.
    pub since: Micros,
    /// When the thread was last found to have used a CPU.
    pub ran_at: Micros,
    /// Up to when the time of its episodes has been added.
    pub(super) accrued_to: Micros,
    /// The index of its episode in the timeline.
    span: Option<usize>,
}

impl Thread {
    pub(super) fn new(pid: Tid, tid: Tid, name: String, known_since: Micros) -> Thread {
        Thread {
            pid,
            tid,
            name,
            known_since,
            ..Thread::default()
        }
    }

    /// `LWP 4312 "worker"`. It is not yet safe to print.
    pub fn title(&self) -> String {
        format!("LWP {} \"{}\"", self.tid, self.name)
    }
}

impl Profile {
    /// Brings the values up to the clock. A thread that stays where it is costs nothing until this
    /// is called.
    pub fn settle(&mut self) {
        for thread in self.threads.ids() {
            self.accrue(thread, self.clock.now);
        }
    }

    /// Ends a thread's episode, if it is in one, and begins one in `next`, if that is given. What
    /// has been accrued stays, so the switch happens no earlier than that.
    pub(super) fn switch_episode(&mut self, id: ThreadId, at: Micros, next: Option<CellId>) {
        self.accrue(id, at);
        let thread = &mut self.threads[id];
        let window = &self.clock.window;

        if let Some(cell) = thread.current {
            self.waits.leave(self.cells[cell].state);
            let time = thread.since..thread.accrued_to;
            self.pauses.add_episode(cell, self.cells[cell], time);
            if thread.since < window.end {
                let end = thread.accrued_to.min(window.end);
                self.history.add_recent_time(cell, thread.since..end);
            }
        }

        thread.accrued_to = at.max(thread.accrued_to);
        thread.since = thread.accrued_to;
        thread.current = next;
        thread.span = None;

        if let Some(cell) = next {
            self.waits.enter(self.cells[cell].state);
            thread.last = next;
            let start = thread.since.max(window.start);
            thread.span = self.history.add_span(cell, start..start);
        }
    }

    /// Ends a thread's episode at a past time. What a reader of the live profile has accrued beyond
    /// that time is taken back.
    pub(super) fn leave_episode(&mut self, id: ThreadId, at: Micros) {
        let thread = &mut self.threads[id];
        let Some(cell) = thread.current else {
            return;
        };
        let at = at.max(thread.since);

        let excess = self.clock.clip(at..thread.accrued_to);
        if !excess.is_empty() {
            let length = (excess.end - excess.start).min(self.values.get(WALL, cell));
            let metrics = self.waits.metrics_of(self.cells[cell].state);
            self.values.subtract(metrics, cell, length);
            self.history.set_span_end(thread.span, excess.start);
        }

        thread.accrued_to = thread.accrued_to.min(at);
        self.switch_episode(id, at, None);
    }

    /// Adds time that is over.
    pub(super) fn spend(&mut self, cell: CellId, time: Range<Micros>) {
        let thread = &mut self.threads[self.cells[cell].thread];
        if thread.current.is_none() {
            thread.last = Some(cell);
        }

        self.pauses.add_time(cell, time.end - time.start);
        let time = self.clock.clip(time);
        if !time.is_empty() {
            self.add_time(cell, time.end - time.start);
            self.history.add_recent_time(cell, time.clone());
            self.history.add_span(cell, time);
        }
    }

    /// Adds the time of a thread's episode, up to `until`.
    fn accrue(&mut self, id: ThreadId, until: Micros) {
        let thread = &mut self.threads[id];
        let Some(cell) = thread.current else {
            return;
        };

        let time = self.clock.clip(thread.accrued_to..until);
        thread.accrued_to = until.max(thread.accrued_to);
        if !time.is_empty() {
            self.history.set_span_end(thread.span, time.end);
            self.add_time(cell, time.end - time.start);
        }
    }

    /// Adds time to each metric that the cell's state counts towards.
    pub(super) fn add_time(&mut self, cell: CellId, length: Micros) {
        let metrics = self.waits.metrics_of(self.cells[cell].state);
        self.values.add(metrics, cell, length);
    }
}
