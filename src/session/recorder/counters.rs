//! Records for what the counter thread reports.

use super::emitter::Emitter;
use super::threads::Threads;
use crate::counters::{Count, Counter, CounterReport};
use crate::model::record::{Record, State};
use crate::model::{CounterId, Id, MICROSECOND, MetricId, ThreadId};
use crate::session::events::SampledEvents;
use rustc_hash::FxHashSet;

/// A counter that has had a record. Its zeros need none from then on.
#[derive(PartialEq, Eq, Hash)]
struct KnownCounter {
    counter: Counter,
    /// `None` for a software counter, which all threads have if one has.
    thread: Option<ThreadId>,
}

pub struct CounterRecords {
    sampled: SampledEvents,
    /// The metric of each sampled event.
    metrics: Vec<MetricId>,
    known: FxHashSet<KnownCounter>,
}

impl CounterRecords {
    pub fn new(sampled: SampledEvents, metrics: Vec<MetricId>) -> CounterRecords {
        CounterRecords {
            sampled,
            metrics,
            known: FxHashSet::default(),
        }
    }

    pub fn add(&mut self, report: CounterReport, threads: &mut Threads, emitter: &mut Emitter) {
        match report {
            CounterReport::Counts { pid, tid, counts } => {
                let row = tid.map(|tid| threads.row_for(pid, tid, emitter));
                for count in counts {
                    self.add_count(row, count, emitter);
                }
                if tid.is_none() {
                    emitter.drop_process_if_gone(pid);
                }
            }
            CounterReport::Sample { pid, event, sample } => {
                let thread = threads.row_for(pid, sample.tid, emitter);
                let stack = emitter.stack_id(pid, &sample.stack);
                emitter.push(Record::Sample {
                    metric: self.metrics[event],
                    thread,
                    stack,
                    state: State::RUNNING,
                    value: self.in_unit_of_metric(event, sample.weight),
                });
            }
            CounterReport::Lost { event, samples } => {
                let metric = self.metrics[event];
                emitter.push(Record::Lost { metric, samples });
            }
            CounterReport::Missing { counter, why } => {
                let counter = CounterId::from_index(counter.index());
                emitter.push(Record::Missing { counter, why });
            }
            CounterReport::Note(note) => emitter.note(note),
        }
    }

    fn add_count(&mut self, thread: Option<ThreadId>, count: Count, emitter: &mut Emitter) {
        let counter = count.counter;
        let is_first = self.known.insert(KnownCounter {
            counter,
            thread: if counter.is_hardware() { thread } else { None },
        });

        if is_first || count.value > 0 {
            emitter.push(Record::Count {
                counter: CounterId::from_index(counter.index()),
                thread,
                amount: count.value,
                is_scaled: count.is_scaled,
            });
        }
    }

    /// A clock's samples weigh nanoseconds, and its metric is in microseconds.
    fn in_unit_of_metric(&self, event: usize, weight: u64) -> u64 {
        if self.sampled.events[event].event.is_clock() {
            weight / MICROSECOND
        } else {
            weight
        }
    }
}
