//! The records of the metric `wake-blame`.

use super::account::Settlement;
use super::emitter::Emitter;
use super::threads::Threads;
use super::wakers::Cause;
use crate::model::record::Record;
use crate::model::{MetricId, StackId};
use crate::sys::Tid;
use crate::target::Process;
use rustc_hash::FxHashMap;

/// The remark at the root of a stack that stands in for one from the time of the wait.
const NOT_DURING_WAIT: &str = "[waker, sampled outside the wait]";
const ANOTHER_PROCESS: &str = "[another process]";
/// The names of other processes are forgotten at this number.
const MAX_OUTSIDERS: usize = 1024;

pub struct WakeBlameRecords {
    metric: MetricId,
    /// The remark for each process that we do not follow, by pid.
    outsiders: FxHashMap<Tid, StackId>,
}

impl WakeBlameRecords {
    pub fn new(metric: MetricId) -> WakeBlameRecords {
        WakeBlameRecords {
            metric,
            outsiders: FxHashMap::default(),
        }
    }

    /// Records the blocked time whose causes have become known.
    pub fn add(&mut self, settlement: Settlement, threads: &mut Threads, emitter: &mut Emitter) {
        let Some(wakers) = &mut emitter.wakers else {
            return;
        };
        for ((culprit, state), value) in wakers.settle(settlement) {
            if value > 0 {
                let record = Record::Sample {
                    metric: self.metric,
                    thread: threads.row_for(culprit.pid, culprit.tid, emitter),
                    stack: self.stack_of(culprit.cause, emitter),
                    state,
                    value,
                };
                emitter.push(record);
            }
        }
    }

    fn stack_of(&mut self, cause: Cause, emitter: &mut Emitter) -> StackId {
        match cause {
            Cause::Code(stack) => stack,
            Cause::Unsampled(Some(stack)) => emitter.marked_id(NOT_DURING_WAIT, stack),
            Cause::Unsampled(None) => emitter.remark_id("[waker, not sampled]"),
            Cause::Timer => emitter.remark_id("[timer]"),
            Cause::Network => emitter.remark_id("[network]"),
            Cause::Disk => emitter.remark_id("[disk]"),
            Cause::Interrupt => emitter.remark_id("[interrupt]"),
            Cause::Unknown => emitter.remark_id("[waker unknown]"),
            Cause::Outsider(pid) => {
                if self.outsiders.len() >= MAX_OUTSIDERS {
                    self.outsiders.clear();
                }
                let name = || emitter.remark_id(&describe_outsider(pid));
                *self.outsiders.entry(pid).or_insert_with(name)
            }
        }
    }
}

/// The process may have exited since.
fn describe_outsider(pid: Tid) -> String {
    match Process::open(pid)
        .ok()
        .and_then(|process| process.stat(pid))
    {
        Some(stat) if stat.is_kernel_thread() => "[kernel thread]".into(),
        Some(stat) => format!("[process {}]", stat.name),
        None => ANOTHER_PROCESS.into(),
    }
}
