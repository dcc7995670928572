//! The triggers on figures that rise and fall. Each fires once, and again only after its figure has
//! been well below the limit for a while.

use super::incident::Cause;
use super::trigger::{Gauge, Trigger};
use crate::model::record::{Record, State};
use crate::model::wait::Kind;
use crate::model::{MICROS_PER_SECOND, Micros};
use crate::recording::Tables;
use std::collections::VecDeque;
use std::ops::Range;

/// A condition clears when its figure has been below this share of the limit for so long.
const CLEAR_PERCENT: u64 = 90;
const CLEAR_TIME: Micros = 2 * MICROS_PER_SECOND;
/// The use of the CPU is averaged over this long.
const CPU_WINDOW: Micros = 2 * MICROS_PER_SECOND;
/// Running time is recorded up to this long after it has passed.
const CPU_DELAY: Micros = MICROS_PER_SECOND / 2;

struct Alarm {
    gauge: Gauge,
    limit: u64,
    value: Option<u64>,
    /// If it has fired and not cleared, when the figure was last near the limit.
    high_at: Option<Micros>,
}

impl Alarm {
    fn check(&mut self, now: Micros) -> Option<Cause> {
        let value = self.value?;
        match self.high_at {
            None if value >= self.limit => {
                self.high_at = Some(now);
                let (gauge, limit) = (self.gauge, self.limit);
                return Some(Cause::Level {
                    gauge,
                    limit,
                    value,
                });
            }
            Some(_) if value * 100 >= self.limit * CLEAR_PERCENT => self.high_at = Some(now),
            Some(high_at) if now >= high_at + CLEAR_TIME => self.high_at = None,
            _ => {}
        }
        None
    }
}

pub struct Gauges {
    alarms: Vec<Alarm>,
    /// The latest times on a CPU, in the order of their records.
    running: VecDeque<Range<Micros>>,
}

impl Gauges {
    pub fn new(triggers: &[Trigger]) -> Gauges {
        let alarm_of = |trigger: &Trigger| match *trigger {
            Trigger::Level(gauge, limit) => Some(Alarm {
                gauge,
                limit,
                value: None,
                high_at: None,
            }),
            _ => None,
        };
        Gauges {
            alarms: triggers.iter().filter_map(alarm_of).collect(),
            running: VecDeque::new(),
        }
    }

    pub fn add(&mut self, record: &Record, now: Micros, tables: &Tables) {
        let is_on_cpu = |state: State| match state.object() {
            Some(object) => tables.objects[object].kind == Kind::Spin,
            None => state == State::RUNNING,
        };

        match *record {
            Record::Resident(bytes) => self.set(Gauge::Resident, bytes),
            Record::Descriptors(ref open) => self.set(Gauge::Descriptors, open.count),
            Record::Tick {
                taken: 1.., due, ..
            } => self.set(Gauge::Threads, due.into()),
            Record::Spent {
                ago, length, state, ..
            } if is_on_cpu(state) => {
                let end = now.saturating_sub(ago);
                self.running.push_back(end.saturating_sub(length)..end);
            }
            _ => {}
        }
    }

    fn set(&mut self, gauge: Gauge, value: u64) {
        for alarm in self.alarms.iter_mut().filter(|it| it.gauge == gauge) {
            alarm.value = Some(value);
        }
    }

    /// The triggers that fire now.
    pub fn check(&mut self, now: Micros) -> Vec<Cause> {
        let end = now.saturating_sub(CPU_DELAY);
        let start = end.saturating_sub(CPU_WINDOW);
        self.running.retain(|time| time.end > start);

        let within = |time: &Range<Micros>| time.end.min(end).saturating_sub(time.start.max(start));
        let used: Micros = self.running.iter().map(within).sum();
        self.set(Gauge::Cpu, used * 100 / CPU_WINDOW);

        let alarms = self.alarms.iter_mut();
        let mut causes = Vec::from_iter(alarms.filter_map(|alarm| alarm.check(now)));

        // Early in a run, the part of the window that lies before it counts as idle only for firing.
        for cause in &mut causes {
            if let Cause::Level {
                gauge: Gauge::Cpu,
                value,
                ..
            } = cause
            {
                *value = used * 100 / (end - start).max(1);
            }
        }
        causes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_figure_that_wavers_around_its_limit_fires_once() {
        let mut gauges = Gauges::new(&[Trigger::Level(Gauge::Resident, 100)]);
        let values = [50, 100, 99, 101, 91, 120, 89, 105, 89, 89, 99, 100, 100];

        let mut fired = Vec::new();
        for (second, value) in (0..).zip(values) {
            let now = second * MICROS_PER_SECOND;
            gauges.add(&Record::Resident(value), now, &Tables::default());
            fired.extend(gauges.check(now).iter().map(|_| second));
        }
        assert_eq!(fired, [1, 11]);
    }

    #[test]
    fn an_early_firing_has_the_use_of_the_cpu_since_the_start() {
        let mut gauges = Gauges::new(&[Trigger::Level(Gauge::Cpu, 10)]);
        gauges.running.push_back(0..300_000);

        let causes = gauges.check(CPU_DELAY + 400_000);
        assert!(matches!(causes[..], [Cause::Level { value: 75, .. }]));
    }
}
