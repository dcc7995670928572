//! The length of one wait for a CPU, where the scheduler's totals have only the sum of several.

use crate::model::Nanos;

/// Each wait moves the usual length by one part in this many of its distance.
const INERTIA: u64 = 8;

/// The waits for a CPU that one reading of the totals has added.
#[derive(Clone, Copy, Default)]
pub struct Waits {
    pub count: u64,
    pub total: Nanos,
}

/// How long one kind of wait lasts, going by the readings in which it was the only one.
#[derive(Default)]
pub struct UsualWait(Option<Nanos>);

impl UsualWait {
    /// The length of the first of `waits`, which is of this kind. Their mean would often be too much,
    /// since a thread that is woken gets a CPU sooner than one that was preempted.
    pub fn first_of(&mut self, waits: Waits) -> Nanos {
        let mean = waits.total / waits.count.max(1);
        if waits.count > 1 {
            return self.0.map_or(mean, |usual| usual.min(mean));
        }

        if waits.count == 1 {
            let usual = self.0.unwrap_or(mean);
            self.0 = Some(usual - usual / INERTIA + mean / INERTIA);
        }
        mean
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wait_that_is_brief_alone_is_not_given_the_mean_of_longer_ones() {
        let mut usual = UsualWait::default();
        let mut first_of = |count, total| usual.first_of(Waits { count, total });

        assert_eq!(first_of(2, 800), 400);
        assert_eq!(first_of(1, 16), 16);
        assert_eq!(first_of(2, 800), 16);
        assert_eq!(first_of(2, 10), 5);
        assert_eq!(first_of(1, 800), 800);
    }
}
