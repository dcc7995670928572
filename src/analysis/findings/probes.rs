//! What probes show: a function of which a few calls are far slower than the rest, and a variable that
//! several threads write.

use super::{Finder, Finding, FindingKind};
use crate::analysis::probes::{self, ProbeRow};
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

impl Finder<'_> {
    pub(super) fn find_among_probes(&mut self) {
        for row in probes::rows(self.profile, self.case.cells) {
            let findings = [self.slow_tail(&row), self.plain_writers(&row)];
            self.findings.extend(findings.into_iter().flatten());
        }
    }

    fn slow_tail(&self, row: &ProbeRow) -> Option<Finding> {
        let (latencies, median) = (&row.total.latencies, row.total.quantile(0.5)?);
        let least = median.saturating_mul(SLOW_FACTOR).max(LEAST_SLOW);
        let time_from = |least: Nanos| {
            let buckets = latencies
                .buckets()
                .filter(|(lengths, _)| lengths.start >= least);
            buckets.fold((0, 0.0), |(calls, time), (lengths, count)| {
                (
                    count.saturating_add(calls),
                    time + lengths.start as f64 * count as f64,
                )
            })
        };
        let ((calls, all_time), (slow_calls, slow_time)) = (time_from(0), time_from(least));
        if slow_calls < LEAST_SLOW_CALLS.max(calls / RAREST)
            || slow_time < all_time / LEAST_SHARE as f64
        {
            return None;
        }

        let typical = row
            .total
            .quantile(1.0 - 0.5 * slow_calls as f64 / calls as f64)?;
        let mut text = format!(
            "1 call of {} in {} takes about {}, and the median {}",
            shorten(&row.name),
            thousands((calls as f64 / slow_calls as f64).round() as u64),
            fine_time(typical),
            fine_time(median)
        );
        let Some(slowest) = row.slowest.first() else {
            return Some(Finding::new(FindingKind::Tail, text));
        };
        let doing = slowest.meanwhile.first();
        if let Some(doing) = doing {
            text += &format!(
                "; the slowest was {}",
                probes::describe_doing(self.profile, doing)
            );
        }
        let stack = doing.map_or(slowest.stack, |it| it.stack);
        Some(Finding::new(FindingKind::Tail, text).at(slowest.thread, stack))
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
