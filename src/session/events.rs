//! The counters that a run keeps, and the events on which it samples stacks.

use crate::counters::event::Granted;
use crate::counters::{COUNTERS, SOFTWARE};
use crate::model::metric::Unit;
use crate::model::record::Record;

const USER_SPACE_ONLY: &str =
    "events are sampled in user space only; the kernel's share takes CAP_PERFMON";

/// The events that a run samples on. Each is a metric.
#[derive(Clone, Default)]
pub struct Sampled {
    pub events: Vec<Granted>,
}

impl Sampled {
    /// Adds the records that introduce the counters and the metrics.
    pub(super) fn introduce(&self, records: &mut Vec<Record>) {
        for (counter, &name) in COUNTERS.iter().enumerate() {
            records.push(Record::Counter {
                name: name.into(),
                universal: !is_hardware(counter),
            });
        }

        for Granted { event, .. } in &self.events {
            let unit = if event.is_clock() {
                Unit::Microseconds
            } else {
                Unit::Count
            };
            let name = event.name.clone();
            records.push(Record::Metric { name, unit });
        }

        if self.events.iter().any(|granted| !granted.with_kernel) {
            records.push(Record::Note(USER_SPACE_ONLY.into()));
        }
    }
}

/// Whether the counter at this position of [`COUNTERS`] is one of the CPU, which a thread may lack.
pub fn is_hardware(counter: usize) -> bool {
    counter >= SOFTWARE
}
