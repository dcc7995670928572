//! What the probes of a run have counted and timed.

use super::{Cell, Invalid, MAX_TOTAL, Profile, Sample, check};
use crate::model::probe::{
    About, Coverage, Hits, ProbeKind, ProbeMetric, SlowCall, Tally, Unclosed,
};
use crate::model::record::State;
use crate::model::{CellId, MICROSECOND, ProbeId, StackId, Table, ThreadId};
use rustc_hash::FxHashMap;

const MAX_PROBES: usize = 1024;
const MAX_REMARKS: usize = 16;
const MAX_SLOW_CALLS: usize = 64;

#[derive(Clone, Default)]
pub struct Probes {
    pub all: Table<ProbeId, Probe>,
    /// The latest list, with the cell of each entry.
    pub unclosed: Vec<(CellId, Unclosed)>,
}

#[derive(Clone)]
pub struct Probe {
    pub about: About,
    /// The sums of each cell, after their [`Hits::label`].
    pub tallies: FxHashMap<CellId, (String, Tally)>,
    /// The longest comes first. Each has the cell in which it was counted.
    pub slowest: Vec<(CellId, SlowCall)>,
    pub coverage: Coverage,
    pub remarks: Vec<String>,
    pub has_ended: bool,
    /// All hits, which is kept below [`MAX_TOTAL`].
    count: u64,
}

impl Probes {
    fn get_mut(&mut self, probe: ProbeId) -> Result<&mut Probe, Invalid> {
        self.all.get_mut(probe).ok_or(Invalid)
    }

    pub(super) fn add_remark(&mut self, probe: ProbeId, text: String) -> Result<(), Invalid> {
        let remarks = &mut self.get_mut(probe)?.remarks;
        if remarks.len() < MAX_REMARKS && !remarks.contains(&text) {
            remarks.push(text);
        }
        Ok(())
    }

    pub(super) fn end(&mut self, probe: ProbeId) -> Result<(), Invalid> {
        self.get_mut(probe)?.has_ended = true;
        Ok(())
    }
}

impl Profile {
    pub(super) fn add_probe(&mut self, about: About) -> Result<(), Invalid> {
        check(self.probes.all.len() < MAX_PROBES)?;
        for metric in ProbeMetric::ALL {
            if metric.kind() == about.kind && self.metrics.of_probes(metric).is_none() {
                self.add_metric(metric.into())?;
            }
        }

        self.probes.all.push(Probe {
            about,
            tallies: FxHashMap::default(),
            slowest: Vec::new(),
            coverage: Coverage::default(),
            remarks: Vec::new(),
            has_ended: false,
            count: 0,
        });
        Ok(())
    }

    fn running_cell(&mut self, thread: ThreadId, stack: StackId) -> Result<CellId, Invalid> {
        let state = State::RUNNING;
        self.cell_id(Cell {
            thread,
            stack,
            state,
        })
    }

    pub(super) fn add_hits(&mut self, hits: Hits) -> Result<(), Invalid> {
        let cell = self.running_cell(hits.thread, hits.stack)?;
        let probe = self.probes.get_mut(hits.probe)?;
        if !self.clock.is_in_window() {
            return Ok(());
        }

        probe.count = probe.count.saturating_add(hits.tally.count);
        check(probe.count < MAX_TOTAL)?;
        let kind = probe.about.kind;
        let first = || (hits.label, Tally::default());
        let (_, sums) = probe.tallies.entry(cell).or_insert_with(first);
        let earlier_time = sums.time;
        sums.merge(&hits.tally);

        let mut values = vec![(kind.count_metric(), hits.tally.count)];
        if kind == ProbeKind::Syscalls {
            // Most calls take less than the metric's unit, so the sum is rounded and not its parts.
            let time = sums.time / MICROSECOND - earlier_time / MICROSECOND;
            values.push((ProbeMetric::SyscallTime, time));
            values.push((ProbeMetric::SyscallErrors, hits.tally.error_count()));
        }
        for (which, value) in values.into_iter().filter(|&(_, value)| value > 0) {
            let metric = self.metrics.of_probes(which).ok_or(Invalid)?;
            self.values.add(&[metric], cell, value);
            let sample = Sample { metric, value };
            self.history.add_sample(cell, sample, self.clock.now);
        }
        Ok(())
    }

    pub(super) fn add_slow_call(&mut self, call: SlowCall) -> Result<(), Invalid> {
        let cell = self.running_cell(call.thread, call.stack)?;
        for doing in &call.meanwhile {
            let object = doing.state.object();
            check(self.code.stacks.has(doing.stack))?;
            check(object.is_none_or(|it| self.waits.objects.has(it)))?;
        }

        let slowest = &mut self.probes.get_mut(call.probe)?.slowest;
        if self.clock.counts(call.start) {
            let rank = slowest.partition_point(|(_, it)| it.length >= call.length);
            slowest.insert(rank, (cell, call));
            slowest.truncate(MAX_SLOW_CALLS);
        }
        Ok(())
    }

    pub(super) fn add_coverage(&mut self, probe: ProbeId, more: Coverage) -> Result<(), Invalid> {
        let more = self.clock.if_in_window(more);
        let sums = &mut self.probes.get_mut(probe)?.coverage;
        sums.armed = sums.armed.saturating_add(more.armed);
        sums.paused = sums.paused.saturating_add(more.paused);
        sums.is_partial |= more.is_partial;
        sums.lost = sums.lost.saturating_add(more.lost);
        Ok(())
    }

    pub(super) fn set_unclosed(&mut self, list: Vec<Unclosed>) -> Result<(), Invalid> {
        let with_cell = |it: Unclosed| Ok((self.running_cell(it.thread, it.stack)?, it));
        let list = list.into_iter().map(with_cell).collect::<Result<_, _>>()?;
        if self.clock.is_in_window() {
            self.probes.unclosed = list;
        }
        Ok(())
    }
}
