//! Choosing a span of time, which becomes the window of every view.

use super::data::Subject;
use super::data::window::Window;
use super::state::{State, View};
use rstack_tools::analysis::stalls::Stall;
use rstack_tools::model::Micros;
use std::ops::Range;

impl State {
    /// The window, or all that is known of the whole run. It goes by the latest key, whose figures
    /// may not have come yet.
    fn shown_time(&self) -> Range<Micros> {
        match self.scope.window {
            Window::Whole => self.summary().known.clone(),
            Window::Last(_) => self.summary().recent.clone(),
            Window::Span { start, end } => start..end,
        }
    }

    pub fn selected_stall(&self) -> Option<&Stall> {
        let row = self
            .main_row()
            .filter(|_| self.position.view == View::Time)?;
        self.summary().diagnosis.stalls.get(row.index)
    }

    /// Halves the span, around a moment or else the selected stall.
    pub fn zoom_in(&mut self, moment: Option<Micros>) {
        let shown = self.shown_time();
        let middle = |time: &Range<Micros>| time.start.midpoint(time.end);
        let stall = self.selected_stall().map(|stall| middle(&stall.time));

        let centre = moment.or(stall).unwrap_or(middle(&shown));
        let length = (shown.end - shown.start) / 2;
        self.scope.window = Window::around(centre, length, &self.summary().known);
    }

    pub fn zoom_out(&mut self) {
        let shown = self.shown_time();
        let centre = shown.start.midpoint(shown.end);
        let length = 2 * (shown.end - shown.start) + 1;
        self.scope.window = Window::around(centre, length, &self.summary().known);
    }

    pub fn pan(&mut self, step: isize) {
        self.scope.window = Window::panned(&self.shown_time(), step, &self.summary().known);
    }

    /// Drills into what the selected stall's thread did in just that time.
    pub fn open_stall(&mut self) {
        let Some(stall) = self.selected_stall().cloned() else {
            return;
        };
        if stall.time.start < self.summary().known.start {
            return self.open_stacks(Subject::Stack(stall.cell.stack));
        }

        self.open_stacks(Subject::Thread(stall.cell.thread));
        let Range { start, end } = stall.time;
        let previous = std::mem::replace(&mut self.scope.window, Window::Span { start, end });
        if let Some(visit) = self.history.last_mut() {
            visit.window = Some(previous);
        }
    }
}
