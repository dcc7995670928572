//! The rows that threads have in the profile. A *row* is what the profile knows as a thread: a
//! [`ThreadId`], with a name and the time that is recorded for it.
//!
//! A thread that is born during the run has its time to itself only once it has reached a certain
//! age. The others share one row, where the samples of the few that were hit speak for the many
//! that were not. That age rises as threads come and go, so the profile does not grow with them.

use super::emitter::{Emitter, SHARED_TID};
use crate::model::record::Record;
use crate::model::task::Runtime;
use crate::model::{MILLISECOND, Nanos, ThreadId};
use crate::sys::Tid;
use rustc_hash::{FxHashMap, FxHashSet};

const SHARED_NAME: &str = "[short-lived threads]";
/// A new thread needs `FIRST_AGE` at first to get a row. That age is multiplied by four each time
/// that `ROWS_FOR_A_STEP` more rows have outlived their threads, at most `MAX_STEPS` times.
const FIRST_AGE: Nanos = 20 * MILLISECOND;
const ROWS_FOR_A_STEP: u32 = 128;
const MAX_STEPS: u32 = 16;
/// How many ids of threads without a row are remembered after their exit, for counts that come
/// late.
const REMEMBERED_EXITS: usize = 4096;

/// Hands out rows, and keeps those that no live thread has.
#[derive(Default)]
pub struct Rows {
    count: u32,
    shared: Option<ThreadId>,
    /// The rows of threads that have exited, or that the ticker has yet to report.
    parked: FxHashMap<Tid, ThreadId>,
    exited: FxHashSet<ThreadId>,
    /// How many rows of new threads have outlived them. Those of unreported threads count too.
    outlived: u32,
    /// Threads that have exited without a row: the latest, and those before.
    latest_rowless: FxHashSet<Tid>,
    earlier_rowless: FxHashSet<Tid>,
}

impl Rows {
    /// The age at which a new thread gets its time to itself.
    pub fn least_age(&self) -> Nanos {
        let steps = (self.outlived / ROWS_FOR_A_STEP).min(MAX_STEPS);
        FIRST_AGE << (2 * steps)
    }

    /// Whether so many threads have come and gone that a young one gets no row for any purpose.
    pub fn are_scarce(&self) -> bool {
        self.outlived >= ROWS_FOR_A_STEP
    }

    pub fn add(&mut self, pid: Tid, tid: Tid, name: String, emitter: &mut Emitter) -> ThreadId {
        emitter.push(Record::Thread { pid, tid, name });
        let row = ThreadId(self.count);
        self.count += 1;
        row
    }

    /// Adds a row for a thread that the ticker has not reported, and perhaps never will.
    pub fn add_unreported(&mut self, pid: Tid, tid: Tid, emitter: &mut Emitter) -> ThreadId {
        let name = emitter.read_thread_name(pid, tid);
        let row = self.add(pid, tid, name, emitter);
        self.park(tid, row);
        self.outlived += 1;
        row
    }

    pub fn has_shared(&self) -> bool {
        self.shared.is_some()
    }

    /// The row of the short-lived threads, which is added when it is first needed.
    pub fn shared(&mut self, emitter: &mut Emitter) -> ThreadId {
        if let Some(row) = self.shared {
            return row;
        }

        let row = self.add(emitter.root.pid(), SHARED_TID, SHARED_NAME.into(), emitter);
        emitter.push(Record::Exit(row));
        self.shared = Some(row);
        row
    }

    /// Adds the row that has the lock waits of a runtime's tasks. Like the shared one, it is no live
    /// thread's.
    pub fn add_for_tasks(&mut self, pid: Tid, runtime: Runtime, emitter: &mut Emitter) -> ThreadId {
        let row = self.add(pid, SHARED_TID, format!("[{}s]", runtime.noun()), emitter);
        emitter.push(Record::Exit(row));
        row
    }

    /// Keeps the row of a thread that is not followed.
    pub fn park(&mut self, tid: Tid, row: ThreadId) {
        self.parked.insert(tid, row);
    }

    pub fn parked(&self, tid: Tid) -> Option<ThreadId> {
        self.parked.get(&tid).copied()
    }

    /// The row that has been kept for a thread. It gets none from an exited thread with its id.
    pub fn claim(&mut self, tid: Tid) -> Option<ThreadId> {
        let row = self.parked.remove(&tid);
        row.filter(|row| !self.exited.contains(row))
    }

    /// Records the exit of a thread. Its row is kept for counts that come late.
    pub fn exit(&mut self, tid: Tid, row: ThreadId, emitter: &mut Emitter) {
        emitter.push(Record::Exit(row));
        self.park(tid, row);
        self.exited.insert(row);
    }

    /// Notes that a thread which was born during the run has left a row behind.
    pub fn count_outlived(&mut self) {
        self.outlived += 1;
    }

    pub fn exit_without_row(&mut self, tid: Tid) {
        if self.latest_rowless.len() >= REMEMBERED_EXITS {
            std::mem::swap(&mut self.latest_rowless, &mut self.earlier_rowless);
            self.latest_rowless.clear();
        }
        self.latest_rowless.insert(tid);
    }

    pub fn has_exited_without_row(&self, tid: Tid) -> bool {
        self.latest_rowless.contains(&tid) || self.earlier_rowless.contains(&tid)
    }
}
