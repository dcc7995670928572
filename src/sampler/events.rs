//! Records for what the counter thread reports.

use super::stacks::Stacks;
use crate::counter::event::Granted;
use crate::counter::{COUNTERS, Count, SOFTWARE, Sample};
use crate::profile::{Id, METRICS, Metric, Record, State};
use crate::symbol::Symbolizer;
use crate::sys::Tid;
use crate::target::Process;
use rustc_hash::{FxHashMap, FxHashSet};
use std::collections::VecDeque;

/// How many of a thread's samples wait to stand in for its stack under `--no-stop`.
const STAND_INS: usize = 16;

/// What a run samples on.
#[derive(Clone, Default)]
pub struct Sampled {
    /// Each is a metric.
    pub events: Vec<Granted>,
    /// The clock whose samples give the stacks of running threads, where those may not be stopped.
    pub stand_in: Option<Granted>,
}

impl Sampled {
    pub fn all(&self) -> Vec<Granted> {
        self.events.iter().chain(&self.stand_in).cloned().collect()
    }

    /// The records that introduce the counters and the metrics.
    pub fn introduce(&self) -> impl Iterator<Item = Record> {
        let counters = COUNTERS
            .iter()
            .enumerate()
            .map(|(index, name)| Record::Counter { name: (*name).into(), universal: index < SOFTWARE });
        let metric = |Granted { event, .. }: &Granted| Metric {
            name: event.name.clone(),
            unit: if event.is_clock() { "microseconds" } else { "count" }.into(),
        };
        let user_only = self.all().iter().any(|granted| !granted.with_kernel);
        let note = user_only.then(|| {
            Record::Note("events are sampled in user space only; the kernel's share takes CAP_PERFMON".into())
        });
        counters.chain(self.events.iter().map(metric).map(Record::Metric)).chain(note)
    }
}

pub struct Events {
    sampled: Sampled,
    stand_ins: FxHashMap<Tid, VecDeque<Id>>,
    /// The counters that have been recorded for each thread. Their zeros need not be again.
    counted: FxHashSet<(Option<Id>, usize)>,
}

impl Events {
    pub fn new(sampled: Sampled) -> Events {
        Events { sampled, stand_ins: FxHashMap::default(), counted: FxHashSet::default() }
    }

    /// `None` for the stand-in clock.
    pub fn metric(&self, event: usize) -> Option<Id> {
        (event < self.sampled.events.len()).then_some((METRICS.len() + event) as Id)
    }

    pub fn add_counts(&mut self, thread: Option<Id>, counts: Vec<Count>, records: &mut Vec<Record>) {
        let is_news = |count: &Count| {
            self.counted.insert((thread.filter(|_| count.counter >= SOFTWARE), count.counter)) || count.value > 0
        };
        records.extend(
            counts
                .into_iter()
                .filter(is_news)
                .map(|Count { counter, value, is_scaled }| Record::Count(counter as Id, thread, value, is_scaled)),
        );
    }

    pub fn add_sample(
        &mut self,
        event: usize,
        sample: &Sample,
        (thread, process): (Id, &Process),
        stacks: &mut Stacks,
        symbols: &mut Symbolizer,
        records: &mut Vec<Record>,
    ) {
        let stack = stacks.of(&sample.stack, process, symbols, records);
        let Some(metric) = self.metric(event) else {
            let queue = self.stand_ins.entry(sample.tid).or_default();
            queue.drain(..(queue.len() + 1).saturating_sub(STAND_INS));
            return queue.push_back(stack);
        };
        let value = if self.sampled.events[event].event.is_clock() { sample.weight / 1000 } else { sample.weight };
        let stack = stacks.in_kernel(stack, &sample.kernel, records);
        records.push(Record::Sample(metric, thread, stack, State::RUNNING, value));
    }

    /// Where a running thread has lately been. Each sample is used once, and the last until there is another.
    pub fn stand_in(&mut self, tid: Tid) -> Option<Id> {
        let queue = self.stand_ins.get_mut(&tid)?;
        if queue.len() > 1 { queue.pop_front() } else { queue.front().copied() }
    }

    pub fn forget(&mut self, tid: Tid) {
        self.stand_ins.remove(&tid);
    }
}
