//! The counters of one thread.
//!
//! The software ones come from `/proc`, which needs no permission or descriptor and counts from the
//! thread's birth. Their events only add what a thread did between our last reading and its exit.

use super::counter::{Count, Counter, value_of};
use super::event::Granted;
use crate::sys::Tid;
use crate::sys::perf::{PerfEvent, Reading};
use crate::target::Process;
use crate::target::thread::{Schedule, sched_value};

/// A thread switches often if it has done so this many times, after runs this brief on average.
const MANY_SWITCHES: u64 = 200;
const BRIEF_RUN_NS: u64 = 1_000_000;

/// A counter whose event this machine gives us.
pub struct GrantedCounter {
    pub counter: Counter,
    pub granted: Granted,
}

/// The software counters of a thread since its birth. One is `None` if this kernel lacks it.
#[derive(Clone, Copy)]
pub struct ProcCounts {
    running_ns: Option<u64>,
    switches: Option<u64>,
    migrations: Option<u64>,
    faults: Option<u64>,
}

impl ProcCounts {
    const AT_BIRTH: ProcCounts = ProcCounts {
        running_ns: Some(0),
        switches: Some(0),
        migrations: Some(0),
        faults: Some(0),
    };

    /// `None` once the thread is gone.
    pub fn read(process: &Process, tid: Tid) -> Option<ProcCounts> {
        let read_file = |name| {
            process.read_thread_file(tid, name).inspect_err(|error| {
                log::trace!("cannot read the {name} of thread {tid}: {error}");
            })
        };

        let faults = process.stat(tid)?.faults;
        let schedstat = read_file("schedstat").ok();
        let schedule = schedstat.and_then(|text| Schedule::parse(&text));
        let sched = read_file("sched").unwrap_or_default();

        Some(ProcCounts {
            running_ns: schedule.map(|schedule| schedule.running_ns),
            switches: sched_value(&sched, "nr_switches").or_else(|| status_switches(process, tid)),
            migrations: sched_value(&sched, "se.nr_migrations"),
            faults: Some(faults),
        })
    }

    /// Moves on to a later reading, and returns by how much each counter has grown.
    fn advance(&mut self, now: ProcCounts) -> Vec<Count> {
        let mut counts = Vec::new();
        let mut advance = |counter, last: &mut Option<u64>, now: Option<u64>| {
            if let Some(now) = now
                && let Some(before) = last.replace(now)
            {
                counts.push(Count::exact(counter, now.saturating_sub(before)));
            }
        };

        advance(Counter::TaskClock, &mut self.running_ns, now.running_ns);
        advance(Counter::ContextSwitches, &mut self.switches, now.switches);
        advance(Counter::CpuMigrations, &mut self.migrations, now.migrations);
        advance(Counter::PageFaults, &mut self.faults, now.faults);
        counts
    }
}

fn status_switches(process: &Process, tid: Tid) -> Option<u64> {
    let status = process.status(tid)?;
    let voluntary = status.number::<u64>("voluntary_ctxt_switches")?;
    let involuntary = status.number::<u64>("nonvoluntary_ctxt_switches")?;
    Some(voluntary + involuntary)
}

struct OpenCounter {
    counter: Counter,
    /// One for each kind of core.
    events: Vec<PerfEvent>,
    last: Reading,
}

/// What a thread has used since the last reading.
pub struct Usage {
    pub counts: Vec<Count>,
    /// The thread is still there.
    pub is_alive: bool,
}

/// A thread's open counters, and their last readings.
pub struct Tally {
    last: ProcCounts,
    opened: Vec<OpenCounter>,
}

impl Tally {
    /// Counts from `baseline`, or without one from the thread's birth.
    pub fn new(baseline: Option<ProcCounts>) -> Tally {
        Tally {
            last: baseline.unwrap_or(ProcCounts::AT_BIRTH),
            opened: Vec::new(),
        }
    }

    /// Opens the events of those counters that are worth it. Returns whether all could be opened.
    pub fn open(&mut self, tid: Tid, counters: &[GrantedCounter]) -> bool {
        let skips_software = switches_often(self.last.switches, self.last.running_ns);
        let mut has_all = true;

        for GrantedCounter { counter, granted } in counters {
            if skips_software && !counter.is_hardware() {
                continue;
            }
            match granted.open(tid, |_| ()) {
                Ok(events) => self.opened.push(OpenCounter {
                    counter: *counter,
                    events,
                    last: Reading::default(),
                }),
                Err(error) => {
                    log::debug!("cannot count {} on thread {tid}: {error}", counter.name());
                    has_all = false;
                }
            }
        }
        has_all
    }

    /// How many descriptors it holds.
    pub fn files(&self) -> usize {
        self.opened.iter().map(|opened| opened.events.len()).sum()
    }

    /// Reads the counters. It closes the software events if they turn out to cost too much.
    pub fn read(&mut self, process: &Process, tid: Tid) -> Usage {
        let now = ProcCounts::read(process, tid);
        let mut counts = now.map_or_else(Vec::new, |now| self.last.advance(now));

        // An event is read even if `/proc` has the count, so that it can take over at the exit.
        for opened in &mut self.opened {
            let reading = combined(opened.events.iter().filter_map(PerfEvent::read));
            let Some((value, is_scaled)) = growth(opened.last, reading) else {
                continue;
            };
            opened.last = reading;

            if value_of(opened.counter, &counts).is_none() {
                counts.push(Count {
                    counter: opened.counter,
                    value,
                    is_scaled,
                });
            }
        }

        let switches = value_of(Counter::ContextSwitches, &counts);
        if switches_often(switches, value_of(Counter::TaskClock, &counts)) {
            self.opened.retain(|opened| opened.counter.is_hardware());
        }
        Usage {
            counts,
            is_alive: now.is_some(),
        }
    }
}

/// Whether the software events would cost a thread too much. They add microseconds to each of its
/// switches, and give only its last moments.
fn switches_often(switches: Option<u64>, running_ns: Option<u64>) -> bool {
    let switches = switches.unwrap_or(0);
    switches >= MANY_SWITCHES && running_ns.unwrap_or(0) / switches < BRIEF_RUN_NS
}

/// The readings of one event on all PMUs, as one. On a hybrid CPU each is enabled all the time, and
/// runs while the thread is on its kind of core.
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
    let value = now.value.saturating_sub(before.value);
    let enabled = now.enabled.saturating_sub(before.enabled);
    let running = now.running.saturating_sub(before.running);
    if running == 0 {
        return None;
    }

    let is_scaled = running < enabled - enabled / 1000;
    let value = if is_scaled {
        (value as f64 * enabled as f64 / running as f64) as u64
    } else {
        value
    };
    Some((value, is_scaled))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each pair is a PMU's value and the time for which it ran, out of 1000.
    fn from_zero(readings: &[(u64, u64)]) -> Option<(u64, bool)> {
        let readings = readings.iter().map(|&(value, running)| Reading {
            value,
            enabled: 1000,
            running,
        });
        growth(Reading::default(), combined(readings))
    }

    #[test]
    fn a_shared_counter_is_scaled_and_an_absent_one_is_not_zero() {
        assert_eq!(from_zero(&[(50, 1000)]), Some((50, false)));
        assert_eq!(from_zero(&[(50, 250)]), Some((200, true)));
        assert_eq!(from_zero(&[(0, 0)]), None);
        assert_eq!(from_zero(&[(50, 250), (90, 750)]), Some((140, false)));
    }
}
