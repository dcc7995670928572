//! Records for what the counter thread reports.

use crate::counters::event::Granted;
use crate::counters::{COUNTERS, Count, SOFTWARE};
use crate::model::metric::Unit;
use crate::model::record::{Record, State};
use crate::model::{CounterId, Id, MetricId, StackId, ThreadId};
use rustc_hash::FxHashSet;

/// The events that a run samples on. Each is a metric.
#[derive(Clone, Default)]
pub struct Sampled {
    pub events: Vec<Granted>,
}

impl Sampled {
    /// The records that introduce the counters and the metrics.
    pub fn introduce(&self) -> impl Iterator<Item = Record> {
        let counters = COUNTERS
            .iter()
            .enumerate()
            .map(|(index, name)| Record::Counter {
                name: (*name).into(),
                universal: index < SOFTWARE,
            });
        let metric = |Granted { event, .. }: &Granted| Record::Metric {
            name: event.name.clone(),
            unit: if event.is_clock() {
                Unit::Microseconds
            } else {
                Unit::Count
            },
        };
        let user_only = self.events.iter().any(|granted| !granted.with_kernel);
        let note = user_only.then(|| {
            Record::Note(
                "events are sampled in user space only; the kernel's share takes CAP_PERFMON"
                    .into(),
            )
        });
        counters.chain(self.events.iter().map(metric)).chain(note)
    }
}

pub struct Events {
    sampled: Sampled,
    /// The metric of each sampled event.
    metrics: Vec<MetricId>,
    /// The counters that have been recorded for each thread. Their zeros need not be again.
    counted: FxHashSet<(Option<ThreadId>, usize)>,
}

impl Events {
    pub fn new(sampled: Sampled, metrics: Vec<MetricId>) -> Events {
        Events {
            sampled,
            metrics,
            counted: FxHashSet::default(),
        }
    }

    pub fn metric(&self, event: usize) -> MetricId {
        self.metrics[event]
    }

    pub fn add_counts(
        &mut self,
        thread: Option<ThreadId>,
        counts: Vec<Count>,
        records: &mut Vec<Record>,
    ) {
        let is_news = |count: &Count| {
            self.counted
                .insert((thread.filter(|_| count.counter >= SOFTWARE), count.counter))
                || count.value > 0
        };
        records.extend(counts.into_iter().filter(is_news).map(
            |Count {
                 counter,
                 value,
                 is_scaled,
             }| Record::Count {
                counter: CounterId::from_index(counter),
                thread,
                amount: value,
                is_scaled,
            },
        ));
    }

    pub fn sample(&self, event: usize, thread: ThreadId, stack: StackId, weight: u64) -> Record {
        let value = if self.sampled.events[event].event.is_clock() {
            weight / 1000
        } else {
            weight
        };
        Record::Sample {
            metric: self.metric(event),
            thread,
            stack,
            state: State::RUNNING,
            value,
        }
    }
}
