//! The sums of one probe, the reports that it sends, and what a reader of its hits has to do.

use super::stacks::{StackKey, Stacks};
use crate::model::Nanos;
use crate::model::probe::{About, Coverage, Tally};
use crate::module::AddressSpace;
use crate::perf::Hit;
use crate::perf::traps::Traps;
use crate::sys::Tid;
use crate::unwind::Stack;
use rustc_hash::FxHashMap;

pub enum Report {
    /// It comes first.
    Began(About),
    /// Gives the next [`StackKey`] its meaning.
    Stack(Stack),
    Hits(Key, Tally),
    Slow(Slow),
    /// What has been covered since the last such report.
    Covered(Coverage),
    /// What the user should know of the figures.
    Remark(String),
    /// All descriptors that are open, as counts, each with what one of them is open on.
    Unclosed(Vec<(Key, u32, Option<String>)>),
    Ended,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Key {
    pub tid: Tid,
    pub stack: StackKey,
    /// See [`crate::model::probe::Hits::label`].
    pub label: &'static str,
}

pub struct Slow {
    pub key: Key,
    pub start: Nanos,
    pub length: Nanos,
    /// The thread did nothing else until the call was over. With a goroutine it may have.
    pub has_thread_to_itself: bool,
}

/// Makes sense of the hits of one kind of probe.
pub trait Reader {
    fn read(&mut self, hit: Hit, ledger: &mut Ledger);

    /// Hits have been missed, so what has begun may have ended unseen.
    fn note_hole(&mut self) {}

    fn end_batch(&mut self, _traps: &mut dyn Traps, _ledger: &mut Ledger) {}

    /// Adds the reports that are not sums.
    fn report(&mut self, _ledger: &mut Ledger, _is_last: bool) {}
}

type Tallies = FxHashMap<Key, Tally>;

pub struct Ledger {
    pub space: AddressSpace,
    pub stacks: Stacks,
    pub reports: Vec<Report>,
    /// What has been covered since the last report.
    pub coverage: Coverage,
    remarks: Vec<String>,
    batch: Tallies,
    unsent: Tallies,
    /// The latest hits, from which those of a pause are estimated.
    burst: Tallies,
}

impl Ledger {
    pub fn new(space: AddressSpace) -> Ledger {
        Ledger {
            space,
            stacks: Stacks::default(),
            reports: Vec::new(),
            coverage: Coverage::default(),
            remarks: Vec::new(),
            batch: Tallies::default(),
            unsent: Tallies::default(),
            burst: Tallies::default(),
        }
    }

    pub fn tally(&mut self, key: Key) -> &mut Tally {
        self.batch.entry(key).or_default()
    }

    /// Counts a hit in its stack. Returns its key, and whether the stack is inferred.
    pub fn count(&mut self, hit: &Hit, label: &'static str) -> (Key, bool) {
        let (stack, is_inferred) = self.stacks.find(&hit.sample, &mut self.space);
        let tid = hit.tid;
        let key = Key { tid, stack, label };

        let tally = self.tally(key);
        tally.count += 1;
        tally.inferred += u64::from(is_inferred);
        (key, is_inferred)
    }

    pub fn remark(&mut self, text: impl Into<String>) {
        let text = text.into();
        if !self.remarks.contains(&text) {
            self.remarks.push(text.clone());
            self.reports.push(Report::Remark(text));
        }
    }

    /// Makes the figures inexact, for this reason.
    pub fn may_have_missed(&mut self, why: impl Into<String>) {
        self.coverage.is_partial = true;
        self.remark(why);
    }

    pub fn end_batch(&mut self) {
        for (key, tally) in self.batch.drain() {
            self.burst.entry(key).or_default().merge(&tally);
            self.unsent.entry(key).or_default().merge(&tally);
        }
    }

    pub fn begin_burst(&mut self) {
        self.burst.clear();
    }

    /// Adds so many times each thread's hits of the burst, as estimates.
    pub fn extrapolate(&mut self, factor_of: impl Fn(Tid) -> f64) {
        for (&key, seen) in &self.burst {
            // Rounding at random keeps the sum of many small estimates right.
            let scale = |amount: u64| (amount as f64 * factor_of(key.tid) + fastrand::f64()) as u64;
            let count = scale(seen.count);
            let errors = seen.errors.iter();
            let errors = errors.map(|(name, &it)| (name.clone(), it * count / seen.count.max(1)));
            self.unsent.entry(key).or_default().merge(&Tally {
                count,
                estimated: count,
                time: scale(seen.time),
                errors: errors.collect(),
                ..Tally::default()
            });
        }
    }

    /// The stacks come before all that refers to them.
    pub fn take_reports(&mut self) -> Vec<Report> {
        let covered = Report::Covered(std::mem::take(&mut self.coverage));
        self.reports.push(covered);
        let stacks = self.stacks.new.drain(..).map(Report::Stack);
        let hits = self.unsent.drain().map(|(key, it)| Report::Hits(key, it));
        stacks.chain(hits).chain(self.reports.drain(..)).collect()
    }
}
