//! The orders that a view's main pane can be sorted in.

use crate::ui::data::summary::Summary;
use crate::ui::state::{Row, View};
use rstack_tools::analysis::diff::Rates;
use rstack_tools::analysis::threads::IoWaits;
use rstack_tools::model::MetricId;
use rstack_tools::model::metric::{CPU, LOCK_WAIT, RUN_QUEUE, WALL};
use std::cmp::Reverse;

/// Threads are sorted by activity in this many steps. Finer ones would make rows swap places all
/// the time.
const ACTIVITY_STEPS: u128 = 20;

#[derive(Clone, Copy, PartialEq)]
pub enum SortKey {
    // These sort threads.
    Activity,
    CpuShare,
    QueueShare,
    LockShare,
    Lwp,
    ThreadName,
    /// The counter with this name, in capitals.
    Counter(&'static str),
    // These sort functions.
    Own,
    Total,
    OwnChange,
    TotalChange,
    FunctionName,
    // These sort locks.
    Waited,
    PeakWaiters,
    Taken,
    Held,
    LongestHold,
    LockName,
    // These sort allocation sites.
    Growth,
    InUse,
    Blocks,
    Allocated,
    Mapped,
}

impl SortKey {
    /// The keys of a view, in the order in which `s` steps through them. The first is the default.
    pub fn of_view(view: View, summary: &Summary) -> &'static [SortKey] {
        use SortKey::*;
        match view {
            View::Threads => &[Activity, CpuShare, QueueShare, LockShare, Lwp, ThreadName],
            View::Functions if summary.changes.is_some() => &[OwnChange, TotalChange, FunctionName],
            View::Functions => &[Own, Total, FunctionName],
            View::Locks if summary.profile.lock_check.is_some() => {
                &[Waited, PeakWaiters, Taken, Held, LongestHold, LockName]
            }
            View::Locks => &[Waited, PeakWaiters, LockName],
            View::Heap => &[Growth, InUse, Blocks, Allocated, Mapped],
            View::Counters => &[
                Counter("TASK-CLOCK"),
                Counter("CONTEXT-SWITCHES"),
                Counter("CPU-MIGRATIONS"),
                Counter("PAGE-FAULTS"),
                Lwp,
            ],
            View::Tree
            | View::Flame
            | View::Source
            | View::Time
            | View::Tasks
            | View::Calls
            | View::Stacks => &[],
        }
    }

    /// A column with exactly this title is marked as sorted, and a click on it sorts by this key.
    pub fn title(self) -> &'static str {
        match self {
            SortKey::Activity => "activity",
            SortKey::CpuShare => "CPU%",
            SortKey::QueueShare => "QUEUE%",
            SortKey::LockShare => "LOCK%",
            SortKey::Lwp => "LWP",
            SortKey::ThreadName => "NAME",
            SortKey::Counter(name) => name,
            SortKey::Own => "SELF",
            SortKey::Total => "TOTAL",
            SortKey::OwnChange => "ΔSELF/s",
            SortKey::TotalChange => "ΔTOTAL/s",
            SortKey::FunctionName => "FUNCTION",
            SortKey::Waited => "WAITED",
            SortKey::PeakWaiters => "PEAK",
            SortKey::Taken => "TAKEN",
            SortKey::Held => "HELD",
            SortKey::LongestHold => "LONGEST",
            SortKey::LockName => "LOCK",
            SortKey::Growth => "GROWTH",
            SortKey::InUse => "IN USE",
            SortKey::Blocks => "BLOCKS",
            SortKey::Allocated => "ALLOCATED",
            SortKey::Mapped => "MMAP",
        }
    }

    /// Sorts the rows of this key's view. Rows that tie keep the summary's order.
    pub fn sort(self, rows: &mut [Row], summary: &Summary) {
        let profile = &*summary.profile;
        let thread = |row: &Row| &profile.threads[row.thread()];
        let site = |row: &Row| &summary.sites[row.index];

        match self {
            // The summary has these orders already.
            SortKey::Own | SortKey::Waited | SortKey::Growth => {}

            SortKey::Activity => rows.sort_by_cached_key(|row| {
                (thread(row).has_exited, Reverse(activity(summary, row)))
            }),
            SortKey::CpuShare => sort_by_share(rows, summary, CPU),
            SortKey::QueueShare => sort_by_share(rows, summary, RUN_QUEUE),
            SortKey::LockShare => sort_by_share(rows, summary, LOCK_WAIT),
            SortKey::Lwp => rows.sort_by_key(|row| thread(row).tid),
            SortKey::ThreadName => rows.sort_by_key(|row| &thread(row).name),
            SortKey::Counter(name) => sort_by_counter(rows, summary, name),

            SortKey::Total => rows.sort_by_key(|row| Reverse(summary.flat.rows[row.index].total)),
            SortKey::OwnChange | SortKey::TotalChange => sort_by_change(rows, summary, self),
            SortKey::FunctionName => rows.sort_by_key(|row| function_name(summary, row)),

            SortKey::PeakWaiters => {
                rows.sort_by_key(|row| Reverse(summary.locks[row.index].peak_waiters))
            }
            SortKey::Taken | SortKey::Held | SortKey::LongestHold => rows.sort_by_key(|row| {
                Reverse(summary.locks[row.index].counts.map(|counts| match self {
                    SortKey::Taken => counts.acquisitions,
                    SortKey::Held => counts.held,
                    _ => counts.longest,
                }))
            }),
            SortKey::LockName => {
                rows.sort_by_cached_key(|row| profile.waits.objects[row.object()].title())
            }

            SortKey::InUse => rows.sort_by_cached_key(|row| Reverse(site(row).live.bytes)),
            SortKey::Blocks => rows.sort_by_cached_key(|row| Reverse(site(row).live.objects)),
            SortKey::Allocated => rows.sort_by_cached_key(|row| Reverse(site(row).allocated.bytes)),
            SortKey::Mapped => rows.sort_by_cached_key(|row| Reverse(site(row).mapped)),
        }
    }
}

/// For how many of [`ACTIVITY_STEPS`] parts of the time a thread was active, rounded up.
fn activity(summary: &Summary, row: &Row) -> u128 {
    let totals = &summary.threads[row.index].totals;
    let active = u128::from(totals.active_time(IoWaits::Active));
    let time = summary.profile.time();
    (ACTIVITY_STEPS * active).div_ceil(u128::from(time.end - time.start).max(1))
}

/// Sorts threads by the thousandths of their time that went to a metric.
fn sort_by_share(rows: &mut [Row], summary: &Summary, metric: MetricId) {
    rows.sort_by_key(|row| {
        let values = &summary.threads[row.index].totals.values;
        Reverse(1000 * u128::from(values[metric]) / u128::from(values[WALL].max(1)))
    });
}

fn sort_by_counter(rows: &mut [Row], summary: &Summary, name: &str) {
    let mut counters = summary.profile.counters.iter();
    if let Some(counter) = counters.find(|counter| counter.name.eq_ignore_ascii_case(name)) {
        rows.sort_by_cached_key(|row| Reverse(counter.of_thread(row.thread())));
    }
}

/// Sorts functions by the size of one change, up or down. The other change breaks ties.
fn sort_by_change(rows: &mut [Row], summary: &Summary, key: SortKey) {
    let Some(changes) = &summary.changes else {
        return;
    };
    let size = |rates: Rates| rates.growth().abs() as u64;
    rows.sort_by_key(|row| {
        let own = size(changes[row.index].own);
        let total = size(changes[row.index].total);
        match key {
            SortKey::OwnChange => Reverse((own, total)),
            _ => Reverse((total, own)),
        }
    });
}

fn function_name<'a>(summary: &'a Summary, row: &Row) -> &'a str {
    match &summary.changes {
        Some(changes) => &changes[row.index].name,
        None => summary.names.of(summary.flat.rows[row.index].label),
    }
}
