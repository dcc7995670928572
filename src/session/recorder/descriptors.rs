//! Counting the descriptors of the followed processes and, once they rise, finding out what the new
//! ones are and who opens them.

use super::emitter::Emitter;
use crate::analysis::sums::ranked;
use crate::model::record::{Descriptors, Record};
use crate::model::{MILLISECOND, Nanos, StackId};
use crate::sys::Tid;
use crate::target::{Process, descriptors};
use log::trace;
use rustc_hash::{FxHashMap, FxHashSet};
use std::sync::Arc;

/// The descriptors are looked into once there are so many more than at first. Their openings are
/// traced if they have also risen in so many censuses in a row.
const LEAST_RISE: u64 = 8;
const RISES_IN_A_ROW: u32 = 2;
/// How many of the new descriptors are asked for their kind.
const SAMPLED: usize = 32;
/// A stack is named if at least so many of the descriptors that it opened are open after this time.
const LEAST_KEPT: u64 = 3;
const KEPT_FOR: Nanos = 300 * MILLISECOND;

#[derive(Default)]
pub struct DescriptorCensus {
    /// The descriptors that each process had at its first census.
    baselines: FxHashMap<Tid, FxHashSet<i32>>,
    last_count: Option<u64>,
    rises: u32,
    has_asked_for_openings: bool,
    /// The latest opening of each descriptor, by pid and number.
    openings: FxHashMap<(Tid, i32), Opening>,
    opener: Option<StackId>,
}

struct Opening {
    stack: StackId,
    at: Nanos,
}

impl DescriptorCensus {
    /// Whether the ticker should now trace the openings of descriptors. That is done once in a run.
    pub fn asks_for_openings(&mut self) -> bool {
        let is_due = self.rises >= RISES_IN_A_ROW && !self.has_asked_for_openings;
        self.has_asked_for_openings |= is_due;
        is_due
    }

    pub fn add_opening(&mut self, pid: Tid, fd: i32, stack: StackId, at: Nanos) {
        self.openings.insert((pid, fd), Opening { stack, at });
    }

    pub fn take(&mut self, processes: &[Arc<Process>], emitter: &mut Emitter) {
        let mut baselines = std::mem::take(&mut self.baselines);
        let mut all = Descriptors::default();
        // The process whose descriptors have risen most, and by how many.
        let mut riser: Option<(&Process, u64)> = None;

        for process in processes {
            let pid = process.pid();
            let count = match descriptors::count(process) {
                Ok(count @ 1..) => count,
                other => {
                    trace!("the descriptors of process {pid} are not counted: {other:?}");
                    continue;
                }
            };
            all.count += count;
            let spare = process
                .descriptor_limit()
                .map(|it| it.saturating_sub(count));
            all.spare = all.spare.into_iter().chain(spare).min();

            let baseline = baselines.remove(&pid).unwrap_or_else(|| listed(process));
            let rise = count.saturating_sub(baseline.len() as u64);
            if rise >= riser.map_or(LEAST_RISE, |(_, most)| most) {
                riser = Some((process, rise));
            }
            self.baselines.insert(pid, baseline);
        }
        if all.count == 0 {
            return;
        }

        let last_count = self.last_count.replace(all.count);
        let has_risen = last_count.is_some_and(|last| all.count > last);
        self.rises = if has_risen { self.rises + 1 } else { 0 };
        match riser {
            Some((process, _)) => {
                (all.kind, all.example) = self.look_into(process, emitter).unzip()
            }
            None => self.rises = self.rises.min(RISES_IN_A_ROW - 1),
        }
        emitter.push(Record::Descriptors(all));
    }

    /// Returns the commonest kind of the new descriptors with the link of one, and records who opens
    /// those.
    fn look_into(&mut self, process: &Process, emitter: &mut Emitter) -> Option<(String, String)> {
        let baseline = self.baselines.get(&process.pid())?;
        let mut new = Vec::from_iter(listed(process).difference(baseline).copied());
        new.sort_unstable();

        let sample = new.iter().step_by(new.len().div_ceil(SAMPLED).max(1));
        let sample: Vec<_> = sample
            .filter_map(|&fd| kind_and_link(process, fd))
            .collect();
        let &(commonest, _) = ranked(sample.iter().map(|(kind, _)| (kind, 1))).first()?;
        let (kind, link) = sample.iter().rfind(|(kind, _)| kind == commonest)?.clone();

        if self.opener.is_none() {
            self.opener = self.find_opener(process, &kind, emitter.now());
            emitter.records.extend(self.opener.map(Record::Opener));
        }
        Some((kind, link))
    }

    fn find_opener(&self, process: &Process, kind: &str, now: Nanos) -> Option<StackId> {
        let kept = self.openings.iter().filter(|&(&(pid, fd), opening)| {
            pid == process.pid()
                && opening.at + KEPT_FOR <= now
                && kind_and_link(process, fd).is_some_and(|(its_kind, _)| its_kind == kind)
        });
        let &(stack, count) = ranked(kept.map(|(_, opening)| (opening.stack, 1))).first()?;
        (count >= LEAST_KEPT).then_some(stack)
    }
}

fn listed(process: &Process) -> FxHashSet<i32> {
    let list = descriptors::list(process).unwrap_or_else(|error| {
        trace!("cannot list the descriptors of {}: {error}", process.pid());
        Vec::new()
    });
    list.into_iter().collect()
}

/// `None` if the descriptor is closed.
fn kind_and_link(process: &Process, fd: i32) -> Option<(String, String)> {
    let link = descriptors::link(process, fd)?;
    Some((descriptors::kind(process, fd, &link), link))
}
