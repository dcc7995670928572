//! The counters of a profile: by thread, in total, and over the last few minutes.

use super::Id;
use crate::text;
use rustc_hash::FxHashMap;
use std::collections::VecDeque;
use std::ops::Range;

/// How many seconds of history are kept.
const HISTORY: usize = 300;
const SECOND: u64 = 1_000_000;
/// The time for which a reading stands: that since the last one, within these bounds.
const SHORTEST_READING: u64 = SECOND / 2;
const LONGEST_READING: u64 = 2 * SECOND;

#[derive(Clone, Default)]
pub struct Counter {
    pub name: String,
    /// Why it could not be had.
    pub missing: Option<String>,
    /// Every thread has it, so one without counts has counted nothing.
    pub is_universal: bool,
    pub is_scaled: bool,
    /// `None` stands for threads that were never read.
    by_thread: FxHashMap<Option<Id>, u64>,
    /// The count in each second, up to the one numbered `last_second`.
    history: VecDeque<u64>,
    last_second: u64,
    /// The time that the latest reading stands for.
    reading: Range<u64>,
}

impl Counter {
    pub(super) fn new(name: String, is_universal: bool) -> Counter {
        Counter {
            name,
            is_universal,
            ..Counter::default()
        }
    }

    pub(super) fn add(&mut self, thread: Option<Id>, value: u64, is_scaled: bool, clock: u64) {
        let sum = self.by_thread.entry(thread).or_insert(0);
        (*sum, self.is_scaled) = (sum.saturating_add(value), self.is_scaled || is_scaled);
        if clock > self.reading.end {
            self.reading = clock
                .saturating_sub((clock - self.reading.end).clamp(SHORTEST_READING, LONGEST_READING))
                ..clock;
        }
        self.extend_history(clock / SECOND);
        // Readings do not fall on whole seconds, so each is shared among the seconds that it
        // covers.
        let Range { start, end } = self.reading;
        let seconds = (start / SECOND..=self.last_second)
            .rev()
            .zip(self.history.iter_mut().rev());
        for (second, count) in seconds.filter(|_| thread.is_some()) {
            let covered = end
                .min((second + 1) * SECOND)
                .saturating_sub(start.max(second * SECOND));
            *count = count.saturating_add(
                (value as f64 * covered as f64 / (end - start).max(1) as f64).round() as u64,
            );
        }
    }

    /// A counter that does not grow has no readings, and its history goes on with zeros.
    pub(super) fn pass_time(&mut self, clock: u64) {
        self.extend_history(clock.saturating_sub(LONGEST_READING) / SECOND);
    }

    fn extend_history(&mut self, second: u64) {
        let passed = second.saturating_sub(self.last_second).min(HISTORY as u64) as usize;
        self.last_second = self.last_second.max(second);
        self.history.resize(self.history.len().max(1) + passed, 0);
        self.history
            .drain(..self.history.len().saturating_sub(HISTORY));
    }

    /// `None` if it did not count.
    pub fn of_thread(&self, thread: Id) -> Option<u64> {
        self.by_thread
            .get(&Some(thread))
            .copied()
            .or((self.is_universal && !self.by_thread.is_empty()).then_some(0))
    }

    /// Of the threads that are `admitted`, by id.
    pub fn total(&self, admitted: &[bool]) -> Option<u64> {
        let are_all = admitted.iter().all(|&is_admitted| is_admitted);
        let counts = self.by_thread.iter().filter(|(thread, _)| {
            thread.map_or(are_all, |id| admitted.get(id as usize) == Some(&true))
        });
        counts
            .map(|(_, &count)| count)
            .reduce(u64::saturating_add)
            .or((self.is_universal && !self.by_thread.is_empty()).then_some(0))
    }

    /// Whole seconds only, oldest first.
    pub fn history(&self) -> impl DoubleEndedIterator<Item = u64> + ExactSizeIterator {
        self.history
            .iter()
            .copied()
            .take(self.history.len().saturating_sub(1))
    }

    pub fn amount(&self, value: Option<u64>) -> String {
        match value {
            None => "not counted".into(),
            Some(nanoseconds) if self.name == "task-clock" => text::time(nanoseconds as f64 / 1e3),
            Some(count) => text::thousands(count),
        }
    }
}

/// What a counter's value means beside the others, as `perf stat` puts it. `value_of` gives their
/// values by name.
pub fn remark(name: &str, seconds: f64, value_of: impl Fn(&str) -> Option<u64>) -> Option<String> {
    let value = value_of(name)? as f64;
    let over = |other| Some(value / value_of(other).filter(|&other| other > 0)? as f64);
    Some(match name {
        "task-clock" if seconds > 0.0 => format!("{:.2} CPUs used", value / 1e9 / seconds),
        "cycles" => format!("{:.2} GHz", over("task-clock")?),
        "instructions" => format!("{:.2} per cycle (IPC)", over("cycles")?),
        "cache-misses" => format!(
            "{:.1}% of cache references",
            100.0 * over("cache-references")?
        ),
        "branch-misses" => format!("{:.1}% of branches", 100.0 * over("branches")?),
        _ if seconds > 0.0 => format!("{} per second", text::thousands((value / seconds) as u64)),
        _ => return None,
    })
}

/// A line for each counter: its value, its name, and what it means or why it is missing.
pub fn rows(profile: &super::Profile, admitted: &[bool]) -> Vec<(String, String, String)> {
    let value_of = |name: &str| {
        profile
            .counters
            .iter()
            .find(|counter| counter.name == name)?
            .total(admitted)
    };
    let row = |(index, counter): (usize, &Counter)| {
        // One reason is given once.
        let is_repeat = index > 0 && profile.counters[index - 1].missing == counter.missing;
        let meaning = remark(&counter.name, profile.seconds(), value_of)
            .or(counter.missing.clone().filter(|_| !is_repeat))
            .unwrap_or_default();
        let meaning = meaning
            + if counter.is_scaled {
                " (scaled: it shared a counter)"
            } else {
                ""
            };
        (
            counter.amount(counter.total(admitted)),
            text::printable(&counter.name).into_owned(),
            text::printable(&meaning).into_owned(),
        )
    };
    profile.counters.iter().enumerate().map(row).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_steady_rate_has_a_level_history_that_falls_to_zero_after_it() {
        let mut counter = Counter::default();
        for (before, now) in [0, 490, 1010, 1510, 1995, 2500, 2999, 3510, 4020]
            .map(|ms| 1000 * ms)
            .windows(2)
            .map(|pair| (pair[0], pair[1]))
        {
            counter.add(Some(0), (now - before) / 1000, false, now);
        }
        assert!(
            counter.history().len() == 4
                && counter.history().all(|count| count.abs_diff(1000) < 20)
        );
        counter.pass_time(9 * SECOND);
        assert_eq!(counter.history().skip(5).collect::<Vec<_>>(), [0, 0]);
    }

    #[test]
    fn ratios_need_both_counts() {
        let value_of = |name: &str| {
            [("instructions", 300), ("cycles", 200), ("cache-misses", 5)]
                .into_iter()
                .find(|(known, _)| *known == name)
                .map(|(_, value)| value)
        };
        assert_eq!(
            remark("instructions", 1.0, value_of).as_deref(),
            Some("1.50 per cycle (IPC)")
        );
        assert_eq!(remark("cache-misses", 1.0, value_of), None);
    }
}
