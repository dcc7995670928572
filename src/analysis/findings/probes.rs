//! What probes show: a function of which a few calls are far slower than the rest, and a variable that
//! several threads write.

use super::{Finder, Finding, FindingKind};
use crate::analysis::probes::{self, ProbeRow};
use crate::analysis::sums::ranked;
use crate::model::probe::Tally;
use crate::model::{MILLISECOND, Nanos};
use crate::symbol::name::shorten;
use crate::text::{self, fine_time, thousands};

/// A call is slow if it takes so many times the median, and at least this long.
const SLOW_FACTOR: u64 = 10;
const LEAST_SLOW: Nanos = MILLISECOND;
/// There have to be so many slow calls, at least one among so many, with one part in so many of the
/// function's time. On a busy machine, any function has rarer ones in which its thread lost its CPU.
const LEAST_SLOW_CALLS: u64 = 2;
const RAREST: u64 = 500;
const LEAST_SHARE: u64 = 10;
const MAX_WRITERS_NAMED: usize = 2;

/// The slow calls of a function that have most of their time.
struct Tail {
    /// Of all calls.
    median: Nanos,
    /// The shortest call that is part of it, and its median one.
    least: Nanos,
    typical: Nanos,
    one_in: u64,
}

impl Tail {
    fn of(tally: &Tally) -> Option<Tail> {
        let buckets_from = |least: Nanos| {
            let buckets = tally.latencies.buckets();
            let buckets = buckets.map(|(lengths, count)| (lengths.start, count));
            buckets.filter(move |&(length, _)| length >= least)
        };
        let calls_from = |least| buckets_from(least).fold(0, |sum, (_, it)| it.saturating_add(sum));
        let time_of = |(length, count): (Nanos, u64)| length as f64 * count as f64;
        let time_from = |least| buckets_from(least).map(time_of).sum::<f64>();

        let (calls, median) = (calls_from(0), tally.quantile(0.5)?);
        let slow = median.saturating_mul(SLOW_FACTOR).max(LEAST_SLOW);
        let least_calls = LEAST_SLOW_CALLS.max(calls / RAREST);
        if calls_from(slow) < least_calls || time_from(slow) < time_from(0) / LEAST_SHARE as f64 {
            return None;
        }

        // Calls that have only lost their CPU for a moment are slow too, and must not count as the long ones.
        let half_of_slow_time = time_from(slow) / 2.0;
        let is_in_tail = |&length: &Nanos| {
            time_from(length) >= half_of_slow_time && calls_from(length) >= least_calls
        };
        let lengths = buckets_from(slow).map(|(length, _)| length);
        let least = slow.max(lengths.take_while(is_in_tail).last()? / 2);

        let share = calls_from(least) as f64 / calls as f64;
        Some(Tail {
            median,
            least,
            typical: tally.quantile(1.0 - share / 2.0)?,
            one_in: share.recip().round() as u64,
        })
    }
}

impl Finder<'_> {
    pub(super) fn find_among_probes(&mut self) {
        for row in probes::rows(self.profile, self.case.cells) {
            let findings = [self.slow_tail(&row), self.plain_writers(&row)];
            self.findings.extend(findings.into_iter().flatten());
        }
    }

    fn slow_tail(&self, row: &ProbeRow) -> Option<Finding> {
        let tail = Tail::of(&row.total)?;
        let text = format!(
            "1 call of {} in {} takes about {}, and the median {}",
            shorten(&row.name),
            thousands(tail.one_in),
            fine_time(tail.typical),
            fine_time(tail.median)
        );
        let Some(slowest) = row.slowest.first() else {
            return Some(Finding::new(FindingKind::Tail, text));
        };

        // The very slowest call may be the one that has also lost its CPU, so all of them have a say.
        let doings = || {
            let calls = row.slowest.iter().filter(|it| it.length >= tail.least);
            calls.flat_map(|call| call.meanwhile.iter().map(move |doing| (call, doing)))
        };
        let describe = |doing| probes::describe_doing(self.profile, doing);
        let causes = ranked(doings().map(|(_, doing)| (describe(doing), doing.length)));
        let Some((cause, _)) = causes.first() else {
            return Some(Finding::new(FindingKind::Tail, text).at(slowest.thread, slowest.stack));
        };

        let (call, doing) = doings().find(|(_, doing)| describe(doing) == *cause)?;
        let text = format!("{text}; the slowest were above all {cause}");
        Some(Finding::new(FindingKind::Tail, text).at(call.thread, doing.stack))
    }

    fn plain_writers(&self, row: &ProbeRow) -> Option<Finding> {
        let writers = row.plain_writers();
        let site_of = |&thread: &_| {
            row.sites
                .iter()
                .find(|it| it.thread == Some(thread) && it.is_plain())
        };
        let first = site_of(writers.first().filter(|_| writers.len() > 1)?)?;

        let describe = |thread| {
            let place = self.describe_place(site_of(thread)?.stack);
            Some(format!("{} in {place}", self.thread_title(*thread)))
        };
        let text = format!(
            "{} threads write {} with plain stores, which is a race unless a lock or the like orders \
             them: {}",
            writers.len(),
            row.name,
            text::some_of(
                writers.iter().filter_map(describe).collect(),
                MAX_WRITERS_NAMED
            )
        );
        Some(Finding::new(FindingKind::Writers, text).at(writers[0], first.stack))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::MICROSECOND;

    /// How rare the tail is and its milliseconds, for so many calls of so many microseconds.
    fn tail(calls: &[(usize, u64)]) -> Option<(u64, u64)> {
        let mut tally = Tally::default();
        for &(count, micros) in calls {
            for length in std::iter::repeat_n(micros * MICROSECOND, count) {
                tally.add_time(length);
                tally.latencies.add(length);
            }
        }
        let rounded = |length: Nanos| (length as f64 / MILLISECOND as f64).round() as u64;
        Tail::of(&tally).map(|it| (it.one_in, rounded(it.typical)))
    }

    #[test]
    fn a_tail_is_as_rare_as_the_calls_that_take_about_its_time() {
        let expected = Some((100, 30));
        assert_eq!(tail(&[(990, 300), (10, 30_000)]), expected);
        assert_eq!(tail(&[(970, 300), (20, 4000), (10, 30_000)]), expected);
        assert_eq!(tail(&[(990, 300), (9, 30_000), (1, 2_000_000)]), expected);
        assert_eq!(tail(&[(999, 300), (1, 2_000_000)]), None);
    }
}
