//! Adding threads' time to a profile: episodes that go on with the clock, and stretches that are
//! over.

use super::{Profile, Span, Thread};
use std::ops::Range;

impl Profile {
    pub(super) fn enter(&mut self, index: usize, at: u64, cell: Option<usize>) {
        self.accrue(index, at);
        let thread = &mut self.threads[index];
        if let Some((recent, cell)) = self
            .recent
            .as_mut()
            .zip(thread.current)
            .filter(|_| thread.since < self.window.end)
        {
            let end = thread.accrued_to.min(self.window.end);
            recent.add(cell, None, end - thread.since, end);
        }
        thread.since = at.max(thread.accrued_to);
        let object_of = |cell: Option<usize>| self.cells[cell?].state.object();
        if let Some(left) = object_of(thread.current) {
            self.waiters[left as usize].now -= 1;
        }
        if let Some(entered) = object_of(cell) {
            self.waiters[entered as usize].now += 1;
            self.grown.push(entered);
        }
        (thread.current, thread.last, thread.accrued_to) =
            (cell, cell.or(thread.last), at.max(thread.accrued_to));
        let start = thread.accrued_to.max(self.window.start);
        thread.span = self.timeline.as_mut().zip(cell).map(|(timeline, cell)| {
            timeline.push(Span {
                cell,
                time: start..start,
                sample: None,
            });
            timeline.len() - 1
        });
    }

    pub(super) fn accrue(&mut self, index: usize, until: u64) {
        let Thread {
            current: Some(cell),
            accrued_to,
            span,
            ..
        } = self.threads[index]
        else {
            return;
        };
        let time = self.clip(accrued_to..until);
        self.threads[index].accrued_to = until.max(accrued_to);
        if !time.is_empty() {
            self.add(
                self.metrics_of(self.cells[cell].state),
                cell,
                time.end - time.start,
            );
            if let Some((timeline, span)) = self.timeline.as_mut().zip(span) {
                timeline[span].time.end = time.end;
            }
        }
    }

    /// Ends a thread's episode at a past time. What a reader of the live profile has accrued beyond
    /// it is taken back.
    pub(super) fn leave(&mut self, index: usize, at: u64) {
        let Thread {
            current: Some(cell),
            since,
            accrued_to,
            span,
            ..
        } = self.threads[index]
        else {
            return;
        };
        let at = at.max(since);

        let excess = self.clip(at..accrued_to);
        if !excess.is_empty() {
            let length = (excess.end - excess.start).min(self.value(super::WALL, cell));
            self.total = self.total.saturating_sub(length);
            for &metric in self.metrics_of(self.cells[cell].state) {
                let value = &mut self.values[metric as usize][cell];
                *value = value.saturating_sub(length);
            }
            if let Some((timeline, span)) = self.timeline.as_mut().zip(span) {
                timeline[span].time.end = excess.start;
            }
        }

        self.threads[index].accrued_to = accrued_to.min(at);
        self.enter(index, at, None);
    }

    pub(super) fn spend(&mut self, cell: usize, time: Range<u64>) {
        let thread = &mut self.threads[self.cells[cell].thread as usize];
        if thread.current.is_none() {
            thread.last = Some(cell);
        }

        let time = self.clip(time);
        if time.is_empty() {
            return;
        }

        let length = time.end - time.start;
        self.add(self.metrics_of(self.cells[cell].state), cell, length);
        if let Some(recent) = &mut self.recent {
            recent.add(cell, None, length, time.end);
        }
        if let Some(timeline) = &mut self.timeline {
            timeline.push(Span {
                cell,
                time,
                sample: None,
            });
        }
    }
}
