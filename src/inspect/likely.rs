//! From the guards of threads to the likely holders of locks, and to the cycles that those close.

use super::ThreadWait;
use super::wait::{Access, Guard, Holder, Kind, Likely, Object, Wait};
use crate::sys::Tid;
use rustc_hash::{FxHashMap, FxHashSet};

/// The guards of the threads of one process, by the address of their lock.
#[derive(Default)]
pub struct Claims(FxHashMap<u64, Vec<(Tid, Guard)>>);

impl Claims {
    pub fn add(&mut self, tid: Tid, guards: &[Guard]) {
        for &guard in guards {
            self.0.entry(guard.lock).or_default().push((tid, guard));
        }
    }

    /// Who is likely to hold a lock that records no holder. Claims that cannot all be true at once
    /// name nobody.
    pub fn on(&self, lock: &Object) -> Option<Likely> {
        let mut holders = self.0.get(&lock.address?)?.clone();
        holders.retain(|(_, guard)| guard.holds(lock));
        holders.sort_by_key(|&(tid, _)| tid);

        let are_readers = lock.kind == Kind::Rwlock && holders.iter().all(|(_, it)| it.is_shared);
        let is_possible = holders.len() == 1 || (are_readers && !holders.is_empty());
        is_possible.then_some(Likely {
            holders,
            are_readers,
        })
    }

    /// Gives a wait its likely holders, if it needs some.
    pub fn explain(&self, wait: &mut Wait) {
        wait.likely = wait.unowned_lock().and_then(|_| self.on(&wait.object));
    }
}

/// Whether a thread that wants to read has to let a waiting writer go first.
pub(super) fn is_queued_behind(reader: &Wait, writer: &Wait) -> bool {
    let is_read = |wait: &Wait| wait.likely.as_ref().is_some_and(|it| it.are_readers);
    (reader.access, writer.access) == (Some(Access::Read), Some(Access::Write))
        && reader.object.address == writer.object.address
        && is_read(reader)
}

/// Who waits for whom. A writer waits for all of the readers, so one of them in a cycle is enough.
struct Graph<'a> {
    /// Waits with a timeout are left out.
    waiters: FxHashMap<Tid, &'a ThreadWait<'a>>,
    /// One writer for each rwlock that has any waiting, by pid and address.
    writers: FxHashMap<(Tid, Option<u64>), Tid>,
}

/// The cycles in which a holder is only likely, in order. Each starts with its lowest id, and no two
/// have a thread in common.
pub(super) fn cycles<'a>(waits: &'a [ThreadWait<'a>]) -> Vec<Vec<&'a ThreadWait<'a>>> {
    if waits.iter().all(|it| it.wait.likely.is_none()) {
        return Vec::new();
    }

    let untimed = waits.iter().filter(|it| !it.wait.timed);
    let writers = untimed
        .clone()
        .filter(|it| it.wait.access == Some(Access::Write));
    let graph = Graph {
        waiters: untimed.clone().map(|it| (it.tid, it)).collect(),
        writers: writers
            .map(|it| ((it.pid, it.wait.object.address), it.tid))
            .collect(),
    };

    let mut visited = FxHashSet::default();
    let found = untimed.filter_map(|start| graph.cycle_from(start, &mut visited));
    let mut cycles: Vec<_> = found
        .filter(|cycle| cycle.iter().any(|member| member.wait.likely.is_some()))
        .collect();
    cycles.sort_by_key(|cycle| cycle[0].tid);
    cycles
}

impl<'a> Graph<'a> {
    /// The waiters without which this one cannot go on.
    fn awaited_by(&self, waiter: &ThreadWait) -> Vec<&'a ThreadWait<'a>> {
        let wait = waiter.wait;
        let tids: Vec<Tid> = match (&wait.likely, wait.holder) {
            (Some(likely), _) if likely.are_readers && wait.access == Some(Access::Read) => {
                let writer = self.writers.get(&(waiter.pid, wait.object.address));
                writer.into_iter().copied().collect()
            }
            (None, Holder::Thread(tid) | Holder::Foreign { tid, pid: Some(_) }) => vec![tid],
            _ => wait.likely_owners().collect(),
        };
        let waiters = tids.iter().filter_map(|tid| self.waiters.get(tid));
        waiters.copied().collect()
    }

    /// Searches depth first, among the threads that no earlier search has visited.
    fn cycle_from(
        &self,
        start: &'a ThreadWait<'a>,
        visited: &mut FxHashSet<Tid>,
    ) -> Option<Vec<&'a ThreadWait<'a>>> {
        if !visited.insert(start.tid) {
            return None;
        }

        let mut path = vec![(start, self.awaited_by(start))];
        while let Some((_, untried)) = path.last_mut() {
            let Some(next) = untried.pop() else {
                path.pop();
                continue;
            };

            if visited.insert(next.tid) {
                path.push((next, self.awaited_by(next)));
            } else if let Some(first) = path.iter().position(|(it, _)| it.tid == next.tid) {
                let mut cycle: Vec<_> = path.drain(first..).map(|(member, _)| member).collect();
                let lowest = (0..cycle.len()).min_by_key(|&index| cycle[index].tid)?;
                cycle.rotate_left(lowest);
                return Some(cycle);
            }
        }
        None
    }
}
