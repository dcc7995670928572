//! The ids that threads write into locks. In a pid namespace these are not the ids that we see.

use super::MAX_CACHED;
use crate::sys::Tid;
use crate::target::Process;
use rustc_hash::FxHashMap;

/// Translates for one process between a thread's *own* id, which it has in its pid namespace, and
/// its *outer* id, which it has in ours.
#[derive(Default)]
pub struct ThreadIds {
    own_by_outer: FxHashMap<Tid, Tid>,
    outer_by_own: FxHashMap<Tid, Tid>,
}

impl ThreadIds {
    pub fn own_id(&mut self, process: &Process, tid: Tid) -> Option<Tid> {
        if !process.in_pid_namespace() {
            return Some(tid);
        }
        if self.own_by_outer.len() > MAX_CACHED {
            *self = ThreadIds::default();
        }
        if let Some(&own_id) = self.own_by_outer.get(&tid) {
            return Some(own_id);
        }

        let own_id = process.own_tid(tid)?;
        self.own_by_outer.insert(tid, own_id);
        self.outer_by_own.insert(own_id, tid);
        Some(own_id)
    }

    /// The outer id of the thread that has this own id, if that thread is alive.
    pub fn live_thread(&mut self, process: &Process, own_id: Tid) -> Option<Tid> {
        let tid = self.outer_id(process, own_id)?;
        is_alive(process, tid).then_some(tid)
    }

    fn outer_id(&mut self, process: &Process, own_id: Tid) -> Option<Tid> {
        if !process.in_pid_namespace() {
            return Some(own_id);
        }
        if let Some(&tid) = self.outer_by_own.get(&own_id) {
            return Some(tid);
        }

        let mut threads = process.threads().into_iter();
        threads.find(|&tid| self.own_id(process, tid) == Some(own_id))
    }
}

fn is_alive(process: &Process, tid: Tid) -> bool {
    // A main thread that has exited keeps its directory in `/proc`, and a core has no directories.
    if tid == process.pid() || !process.can_run() {
        process.stat(tid).is_some_and(|stat| !stat.is_exiting())
    } else {
        process.open_thread_file(tid, "").is_ok()
    }
}
