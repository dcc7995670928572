//! A value over the whole run, in bounded room.

use crate::model::Micros;

/// When there are this many points, every other one is dropped, and they are taken half as often.
const MAX_POINTS: usize = 1024;

#[derive(Clone, Copy)]
pub struct Point {
    pub at: Micros,
    pub value: u64,
}

#[derive(Clone, Default)]
pub struct Series {
    /// The oldest point comes first, and the last is always the latest that was added.
    pub points: Vec<Point>,
    spacing: Micros,
}

impl Series {
    pub(super) fn add(&mut self, at: Micros, value: u64) {
        // A point that came too soon was kept only for as long as it was the latest.
        if let [.., before, last] = self.points[..]
            && last.at - before.at < self.spacing
        {
            self.points.pop();
        }

        if self.points.len() >= MAX_POINTS {
            self.spacing = (at - self.points[0].at) / MAX_POINTS as u64 * 2;
            self.points = self.points.iter().copied().step_by(2).collect();
        }
        self.points.push(Point { at, value });
    }

    pub fn latest(&self) -> Option<u64> {
        self.points.last().map(|point| point.value)
    }
}
