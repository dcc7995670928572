//! The counters of a profile: by thread, in total, and over the last few minutes.

use crate::model::{MICROS_PER_SECOND as SECOND, Micros, Table, ThreadId};
use rustc_hash::FxHashMap;
use std::collections::VecDeque;
use std::ops::Range;

/// How many seconds of history are kept.
const HISTORY: usize = 300;
/// A reading stands for the time since the last one, within these bounds.
const SHORTEST_READING: Micros = SECOND / 2;
const LONGEST_READING: Micros = 2 * SECOND;

#[derive(Clone, Default)]
pub struct Counter {
    /// The name that `perf stat` gives it.
    pub name: String,
    /// Why the counter could not be opened.
    pub missing: Option<String>,
    /// Every thread has the counter, so a thread without counts has counted nothing.
    pub is_universal: bool,
    /// Some counts are estimates, because the counter had to share the hardware.
    pub is_scaled: bool,
    /// The key `None` stands for threads that were never read.
    by_thread: FxHashMap<Option<ThreadId>, u64>,
    /// The count in each second, up to the one numbered `last_second`.
    history: VecDeque<u64>,
    last_second: u64,
    /// The time that the latest reading stands for.
    reading: Range<Micros>,
}

impl Counter {
    pub(super) fn new(name: String, is_universal: bool) -> Counter {
        Counter {
            name,
            is_universal,
            ..Counter::default()
        }
    }

    /// Returns `None` if the counter did not count in this thread.
    pub fn of_thread(&self, thread: ThreadId) -> Option<u64> {
        self.by_thread
            .get(&Some(thread))
            .copied()
            .or(self.implied_zero())
    }

    /// The sum over the admitted threads. Counts of unknown threads are included only if all
    /// threads are admitted.
    pub fn total(&self, admitted: &Table<ThreadId, bool>) -> Option<u64> {
        let admits_all = admitted.iter().all(|&is_admitted| is_admitted);
        let admits = |thread: Option<ThreadId>| match thread {
            Some(thread) => admitted.get(thread) == Some(&true),
            None => admits_all,
        };

        let counts = self.by_thread.iter().filter(|&(&thread, _)| admits(thread));
        let sum = counts.map(|(_, &count)| count).reduce(u64::saturating_add);
        sum.or(self.implied_zero())
    }

    /// The count in each whole second, oldest first.
    pub fn history(&self) -> impl DoubleEndedIterator<Item = u64> + ExactSizeIterator {
        let whole_seconds = self.history.len().saturating_sub(1);
        self.history.iter().copied().take(whole_seconds)
    }

    /// What the lack of a count means: zero if the counter works and every thread has it.
    fn implied_zero(&self) -> Option<u64> {
        (self.is_universal && !self.by_thread.is_empty()).then_some(0)
    }

    pub(super) fn add(
        &mut self,
        thread: Option<ThreadId>,
        amount: u64,
        is_scaled: bool,
        now: Micros,
    ) {
        let sum = self.by_thread.entry(thread).or_insert(0);
        *sum = sum.saturating_add(amount);
        self.is_scaled |= is_scaled;

        if now > self.reading.end {
            let length = (now - self.reading.end).clamp(SHORTEST_READING, LONGEST_READING);
            self.reading = now.saturating_sub(length)..now;
        }
        self.extend_history(now / SECOND);
        if thread.is_some() {
            self.spread_over_reading(amount);
        }
    }

    /// Readings do not fall on whole seconds, so each is shared among the seconds that it covers.
    fn spread_over_reading(&mut self, amount: u64) {
        let Range { start, end } = self.reading;
        let length = (end - start).max(1);

        let seconds = (start / SECOND..=self.last_second).rev();
        for (second, count) in seconds.zip(self.history.iter_mut().rev()) {
            let from = start.max(second * SECOND);
            let until = end.min((second + 1) * SECOND);
            let share = amount as f64 * until.saturating_sub(from) as f64 / length as f64;
            *count = count.saturating_add(share.round() as u64);
        }
    }

    /// A counter that does not grow has no readings, and its history goes on with zeros.
    pub(super) fn pass_time(&mut self, now: Micros) {
        self.extend_history(now.saturating_sub(LONGEST_READING) / SECOND);
    }

    fn extend_history(&mut self, second: u64) {
        let passed = second.saturating_sub(self.last_second).min(HISTORY as u64) as usize;
        self.last_second = self.last_second.max(second);
        self.history.resize(self.history.len().max(1) + passed, 0);

        let excess = self.history.len().saturating_sub(HISTORY);
        self.history.drain(..excess);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_steady_rate_has_a_level_history_that_falls_to_zero_after_it() {
        let mut counter = Counter::default();
        let readings_ms = [0, 490, 1010, 1510, 1995, 2500, 2999, 3510, 4020];
        for pair in readings_ms.windows(2) {
            counter.add(Some(ThreadId(0)), pair[1] - pair[0], false, 1000 * pair[1]);
        }
        assert_eq!(counter.history().len(), 4);
        assert!(counter.history().all(|count| count.abs_diff(1000) < 20));

        counter.pass_time(9 * SECOND);
        assert_eq!(counter.history().skip(5).collect::<Vec<_>>(), [0, 0]);
    }
}
