//! The counters that a run keeps, and the events on which it samples stacks.

use crate::counters::Counter;
use crate::counters::event::Granted;
use crate::model::metric::Unit;
use crate::model::record::Record;

const USER_SPACE_ONLY: &str =
    "events are sampled in user space only; the kernel's share takes CAP_PERFMON";

/// The events that a run samples on. Each is a metric.
#[derive(Clone, Default)]
pub struct SampledEvents {
    pub events: Vec<Granted>,
}

impl SampledEvents {
    /// Adds the records that introduce the counters and the metrics.
    pub(super) fn introduce(&self, records: &mut Vec<Record>) {
        for counter in Counter::ALL {
            records.push(Record::Counter {
                name: counter.name().into(),
                universal: !counter.is_hardware(),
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
