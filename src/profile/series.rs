//! A value over the whole run, in bounded room.

/// When there are this many points, every other one is dropped, and they are taken half as often.
const MAX_POINTS: usize = 1024;

#[derive(Clone, Default)]
pub struct Series {
    /// Times and values, oldest first. The last is always the latest.
    pub points: Vec<(u64, u64)>,
    spacing: u64,
}

impl Series {
    pub fn add(&mut self, at: u64, value: u64) {
        if matches!(self.points[..], [.., before, last] if last.0 - before.0 < self.spacing) {
            self.points.pop();
        }
        if self.points.len() >= MAX_POINTS {
            self.spacing = (at - self.points[0].0) / MAX_POINTS as u64 * 2;
            self.points = self.points.iter().copied().step_by(2).collect();
        }
        self.points.push((at, value));
    }

    pub fn latest(&self) -> Option<u64> {
        self.points.last().map(|&(_, value)| value)
    }
}
