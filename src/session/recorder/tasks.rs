//! Recording the listings of tasks: how many are in each place, and the time that they wait for locks.

use super::emitter::Emitter;
use super::threads::Threads;
use crate::model::metric::LOCK_BLAME;
use crate::model::record::{Record, State, TaskGroup, TaskWaits, Tasks};
use crate::model::task::Runtime;
use crate::model::{MICROSECOND, MILLISECOND, Micros, Nanos, ThreadId};
use crate::session::task_groups::{Doing, Group, Listed};
use crate::sys::Tid;
use crate::unwind::{End, Stack};
use rustc_hash::FxHashMap;

/// The groups are recorded at most this often, and at most so many of them.
const CENSUS_INTERVAL: Nanos = 500 * MILLISECOND;
const MAX_GROUPS: usize = 200;

/// What has been recorded of one process.
#[derive(Default)]
struct Recorded {
    listed_at: Option<Nanos>,
    census_at: Option<Nanos>,
    has_had_tasks: bool,
    /// The row that has the waits of each runtime's tasks.
    rows: FxHashMap<Runtime, ThreadId>,
}

#[derive(Default)]
pub struct TaskRecords(FxHashMap<Tid, Recorded>);

impl TaskRecords {
    pub fn add(&mut self, listed: Listed, threads: &mut Threads, emitter: &mut Emitter) {
        let Listed { pid, at, .. } = listed;
        if !emitter.inspector.follows(pid) {
            return;
        }
        let recorded = self.0.entry(pid).or_default();

        // A listing stands for the time since the one before it. The first of the run's own process
        // stands for the run so far.
        let since_resumed = emitter.clock().since_resumed();
        let length = match recorded.listed_at.replace(at) {
            Some(before) => ((at - before) / MICROSECOND).min(since_resumed),
            None if pid == emitter.root.pid() => since_resumed.min(CENSUS_INTERVAL / MICROSECOND),
            None => 0,
        };
        for group in listed
            .groups
            .iter()
            .filter(|it| it.awaits_lock() && length > 0)
        {
            let known = recorded.rows.entry(group.runtime);
            let row =
                *known.or_insert_with(|| threads.rows.add_for_tasks(pid, group.runtime, emitter));
            add_lock_time(pid, row, group, length, emitter);
        }

        recorded.has_had_tasks |= !listed.groups.is_empty();
        let is_due = recorded
            .census_at
            .is_none_or(|last| at >= last + CENSUS_INTERVAL);
        if is_due && (recorded.has_had_tasks || !listed.shortfalls.is_empty()) {
            recorded.census_at = Some(at);
            add_census(listed, emitter);
        }
    }

    /// The last tasks of the run's own process stay, since they tell how it ended.
    pub fn forget_process(&mut self, pid: Tid, emitter: &mut Emitter) {
        let had_census = self.0.remove(&pid).is_some_and(|it| it.census_at.is_some());
        if had_census && pid != emitter.root.pid() {
            emitter.push(Record::Tasks(Tasks {
                pid,
                ..Tasks::default()
            }));
        }
    }
}

impl Group {
    fn awaits_lock(&self) -> bool {
        matches!(&self.doing, Doing::Waiting(object) if object.kind.is_lock())
    }

    fn state(&self, pid: Tid, emitter: &mut Emitter) -> State {
        match &self.doing {
            Doing::Running => State::RUNNING,
            Doing::Runnable => State::QUEUED,
            Doing::Waiting(object) => State::waiting_for(emitter.object_id(pid, object)),
        }
    }
}

fn add_lock_time(pid: Tid, thread: ThreadId, group: &Group, length: Micros, emitter: &mut Emitter) {
    let state = group.state(pid, emitter);
    let stack = emitter.stack_id(pid, &group.stack.stack);
    emitter.push(Record::TaskWaits(TaskWaits {
        runtime: group.runtime,
        thread,
        stack,
        state,
        length,
        count: group.count,
    }));

    let stack = emitter.remark_id(super::holders::UNKNOWN_HOLDER);
    emitter.push(Record::Sample {
        metric: LOCK_BLAME,
        thread,
        stack,
        state,
        value: length * u64::from(group.count),
    });
}

fn add_census(listed: Listed, emitter: &mut Emitter) {
    let pid = listed.pid;
    let record = |group: &Group| {
        let creator = group.stack.creator.clone().map(|frame| Stack {
            frames: vec![frame],
            end: End::Root,
        });
        TaskGroup {
            runtime: group.runtime,
            stack: emitter.stack_id(pid, &group.stack.stack),
            state: group.state(pid, emitter),
            count: group.count,
            reason: group.reason.as_deref().map(str::to_owned),
            creator: creator.map(|stack| emitter.stack_id(pid, &stack)),
            is_system: group.stack.is_system,
        }
    };

    let tasks = Tasks {
        pid,
        count: listed
            .groups
            .iter()
            .map(|group| u64::from(group.count))
            .sum(),
        groups: listed.groups.iter().take(MAX_GROUPS).map(record).collect(),
        shortfalls: listed.shortfalls,
    };
    emitter.push(Record::Tasks(tasks));
}
