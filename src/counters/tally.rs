//! The counters of one thread.
//!
//! The software ones come from `/proc`, which needs no permission or descriptor and counts from the
//! thread's birth. Their events only add what a thread did between our last reading and its exit.

use super::event::Granted;
use crate::sys::Tid;
use crate::sys::perf::{PerfEvent, Reading};
use crate::target::Process;
use crate::target::thread::Schedule;

/// The first [`SOFTWARE`] are software counters. `task-clock` is in nanoseconds.
pub const COUNTERS: [&str; 10] = [
    "task-clock",
    "context-switches",
    "cpu-migrations",
    "page-faults",
    "cycles",
    "instructions",
    "cache-references",
    "cache-misses",
    "branches",
    "branch-misses",
];
pub const SOFTWARE: usize = 4;
const TASK_CLOCK: usize = 0;
const CONTEXT_SWITCHES: usize = 1;

const MANY_SWITCHES: u64 = 200;
const BRIEF_RUN_NS: u64 = 1_000_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Count {
    pub counter: usize,
    pub value: u64,
    /// It had a hardware counter for only part of the time, and is scaled up.
    pub is_scaled: bool,
}

pub type Software = [Option<u64>; SOFTWARE];

/// `None` once the thread is gone.
pub fn from_proc(process: &Process, tid: Tid) -> Option<Software> {
    let faults = process.stat(tid)?.faults;
    let schedule = process
        .read_thread_file(tid, "schedstat")
        .ok()
        .and_then(|text| Schedule::parse(&text));
    let details =
        String::from_utf8_lossy(&process.read_thread_file(tid, "sched").unwrap_or_default())
            .into_owned();
    // The first line has the thread's name, which may be anything.
    let detail = |key| {
        details.lines().rev().find_map(|line| {
            line.strip_prefix(key)?
                .trim_start()
                .strip_prefix(':')?
                .trim()
                .parse()
                .ok()
        })
    };
    let switches = detail("nr_switches").or_else(|| {
        let status = process.status(tid)?;
        Some(
            status.number::<u64>("voluntary_ctxt_switches")?
                + status.number::<u64>("nonvoluntary_ctxt_switches")?,
        )
    });
    Some([
        schedule.map(|schedule| schedule.running_ns),
        switches,
        detail("se.nr_migrations"),
        Some(faults),
    ])
}

struct Opened {
    counter: usize,
    /// One for each kind of core.
    events: Vec<PerfEvent>,
    last: Reading,
}

pub struct Tally {
    last: Software,
    opened: Vec<Opened>,
}

impl Tally {
    /// Counts from `baseline`, or without one from the thread's birth.
    pub fn new(baseline: Option<Software>) -> Tally {
        Tally {
            last: baseline.unwrap_or([Some(0); SOFTWARE]),
            opened: Vec::new(),
        }
    }

    /// `granted` is by counter. Returns whether all of them could be opened.
    pub fn open(&mut self, tid: Tid, granted: &[Option<Granted>]) -> bool {
        let [running_ns, switches, ..] = self.last.map(|count| count.unwrap_or(0));
        let wanted = granted
            .iter()
            .enumerate()
            .skip(if switches_often(switches, running_ns) {
                SOFTWARE
            } else {
                0
            });

        let open = |(counter, granted): (usize, &Option<Granted>)| {
            Some(Opened {
                counter,
                events: granted.as_ref()?.open(tid, |_| ()).ok()?,
                last: Reading::default(),
            })
        };
        self.opened = wanted.clone().filter_map(open).collect();
        self.opened.len() == wanted.filter(|(_, granted)| granted.is_some()).count()
    }

    pub fn files(&self) -> usize {
        self.opened.iter().map(|opened| opened.events.len()).sum()
    }

    /// What has been counted since the last reading, and whether the thread is still there.
    pub fn read(&mut self, process: &Process, tid: Tid) -> (Vec<Count>, bool) {
        let now = from_proc(process, tid);
        let mut counts: Vec<Count> = Vec::new();
        for (counter, (last, now)) in self
            .last
            .iter_mut()
            .zip(now.into_iter().flatten())
            .enumerate()
        {
            counts.extend(now.zip(*last).map(|(now, last)| Count {
                counter,
                value: now.saturating_sub(last),
                is_scaled: false,
            }));
            *last = now.or(*last);
        }
        for Opened {
            counter,
            events,
            last,
        } in &mut self.opened
        {
            let reading = combined(events.iter().filter_map(PerfEvent::read));
            let Some((value, is_scaled)) = growth(*last, reading) else {
                continue;
            };
            *last = reading;
            if !counts.iter().any(|count| count.counter == *counter) {
                counts.push(Count {
                    counter: *counter,
                    value,
                    is_scaled,
                });
            }
        }

        let grown = |counter| {
            counts
                .iter()
                .find(|count| count.counter == counter)
                .map_or(0, |count| count.value)
        };
        if switches_often(grown(CONTEXT_SWITCHES), grown(TASK_CLOCK)) {
            self.opened.retain(|opened| opened.counter >= SOFTWARE);
        }
        (counts, now.is_some())
    }
}

/// Whether the software events would cost a thread too much. They add microseconds to each of its
/// switches, and give only its last moments.
fn switches_often(switches: u64, running_ns: u64) -> bool {
    switches >= MANY_SWITCHES && running_ns / switches < BRIEF_RUN_NS
}

/// On a hybrid CPU each unit is wanted all the time, and runs while the thread is on its kind of
/// core.
fn combined(readings: impl Iterator<Item = Reading>) -> Reading {
    readings.fold(Reading::default(), |sum, one| Reading {
        value: sum.value + one.value,
        enabled: sum.enabled.max(one.enabled),
        running: sum.running + one.running,
    })
}

/// The count between two readings, and whether it is scaled. `None` if the event had no counter in
/// between.
fn growth(before: Reading, now: Reading) -> Option<(u64, bool)> {
    let [value, enabled, running] = [
        (now.value, before.value),
        (now.enabled, before.enabled),
        (now.running, before.running),
    ]
    .map(|(now, before)| now.saturating_sub(before));
    let is_scaled = running < enabled - enabled / 1000;
    (running > 0).then(|| {
        (
            if is_scaled {
                (value as f64 * enabled as f64 / running as f64) as u64
            } else {
                value
            },
            is_scaled,
        )
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shared_counter_is_scaled_and_an_absent_one_is_not_zero() {
        let from_zero = |readings: &[(u64, u64)]| {
            growth(
                Reading::default(),
                combined(readings.iter().map(|&(value, running)| Reading {
                    value,
                    enabled: 1000,
                    running,
                })),
            )
        };
        assert_eq!(from_zero(&[(50, 1000)]), Some((50, false)));
        assert_eq!(from_zero(&[(50, 250)]), Some((200, true)));
        assert_eq!(from_zero(&[(0, 0)]), None);
        assert_eq!(from_zero(&[(50, 250), (90, 750)]), Some((140, false)));
    }
}
