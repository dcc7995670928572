//! Finding deadlocks, and proving them.
//!
//! Waits that were seen at different moments can form a cycle that never existed. So a suspect is
//! reported only if its locks still name the same holders at a moment through which none of its
//! threads ran.

use super::wait::{Holder, Kind, OwnerField, Wait, file};
use crate::sys::Tid;
use crate::target::Process;
use crate::target::thread::Position;
use rustc_hash::{FxHashMap, FxHashSet};
use std::time::Duration;

pub struct Waiter<'a> {
    pub process: &'a Process,
    pub tid: Tid,
    pub wait: &'a Wait,
}

/// Threads that can never go on, each waiting for the next. A lock whose holder is gone makes one
/// of each waiter.
pub type Deadlock = Vec<Tid>;

pub fn find(waiters: &[Waiter]) -> Vec<Deadlock> {
    let by_tid: FxHashMap<Tid, &Waiter> = waiters
        .iter()
        .filter(|waiter| !waiter.wait.timed)
        .map(|waiter| (waiter.tid, waiter))
        .collect();
    // Any thread of a process can release its file lock, so all of them must be stuck.
    let releasers = |waiter: &Waiter| match waiter.wait.holder {
        Holder::Thread(tid) | Holder::Foreign { tid, pid: Some(_) } => Some(vec![tid]),
        Holder::Process(pid) => Some(
            waiters
                .iter()
                .find(|other| other.process.pid() == pid)?
                .process
                .live_threads(),
        ),
        Holder::Gone(_) if waiter.wait.object.kind != Kind::Join => Some(Vec::new()),
        Holder::Refused => Some(Vec::new()),
        _ => None,
    };
    let edges: FxHashMap<Tid, Vec<Tid>> = by_tid
        .iter()
        .filter_map(|(&tid, waiter)| Some((tid, releasers(waiter)?)))
        .collect();
    // A thread is stuck for good if all that it leads to is waiting too.
    let all_behind = |start: Tid| {
        let (mut seen, mut work) = (FxHashSet::from_iter([start]), vec![start]);
        while let Some(tid) = work.pop() {
            work.extend(edges.get(&tid)?.iter().filter(|&&next| seen.insert(next)));
        }
        Some(seen)
    };
    let next = |tid: &Tid| {
        let releasers = edges.get(tid)?;
        let on_file_lock = releasers.iter().find(|tid| {
            by_tid
                .get(tid)
                .is_some_and(|waiter| waiter.wait.object.kind == Kind::FileLock)
        });
        on_file_lock.or(releasers.first()).copied()
    };
    let mut visited = FxHashSet::default();
    let mut deadlocks = Vec::new();
    for start in waiters
        .iter()
        .map(|waiter| waiter.tid)
        .filter(|tid| edges.contains_key(tid))
    {
        let path: Vec<Tid> = std::iter::successors(Some(start), next)
            .take_while(|&tid| visited.insert(tid))
            .collect();
        let Some(last) = path.last() else { continue };
        let mut suspect = match next(last) {
            Some(again) => path
                .iter()
                .copied()
                .skip_while(|&tid| tid != again)
                .collect(),
            None if edges.contains_key(last) => vec![*last],
            None => Vec::new(),
        };
        let lowest = (0..suspect.len())
            .min_by_key(|&index| suspect[index])
            .unwrap_or(0);
        suspect.rotate_left(lowest);
        let involved = suspect.first().and_then(|&first| all_behind(first));
        if involved.is_some_and(|involved| {
            is_proven(
                &involved.iter().map(|tid| by_tid[tid]).collect::<Vec<_>>(),
                &involved,
            )
        }) {
            deadlocks.push(suspect);
        }
    }
    deadlocks.sort();
    deadlocks
}

/// A thread that we had to stop goes back into its wait a moment later, so a proof that fails is
/// tried again.
fn is_proven(waiters: &[&Waiter], involved: &FxHashSet<Tid>) -> bool {
    const TRIES: u32 = 8;
    // A core is of one moment.
    if waiters.iter().all(|waiter| !waiter.process.can_run()) {
        return waiters
            .iter()
            .all(|waiter| waiter.has_same_holder(involved));
    }
    for attempt in 0..TRIES {
        let switches = |waiter: &&Waiter| {
            let status = waiter.process.status(waiter.tid)?;
            Some((
                status.number::<u64>("voluntary_ctxt_switches")?,
                status.number::<u64>("nonvoluntary_ctxt_switches")?,
            ))
        };
        let before: Option<Vec<_>> = waiters.iter().map(switches).collect();
        let were_waiting = waiters.iter().all(|waiter| waiter.is_still_waiting());
        if before.is_none()
            || !waiters
                .iter()
                .all(|waiter| waiter.has_same_holder(involved))
        {
            return false;
        }
        // Asleep before and after, with no switch in between, is asleep throughout.
        if were_waiting
            && waiters.iter().all(|waiter| waiter.is_still_waiting())
            && before == waiters.iter().map(switches).collect()
        {
            return true;
        }
        std::thread::sleep(Duration::from_micros(100 << attempt));
    }
    false
}

impl Waiter<'_> {
    fn is_still_waiting(&self) -> bool {
        let position = self
            .process
            .read_thread_file(self.tid, "syscall")
            .ok()
            .and_then(|text| Position::parse(&text));
        matches!((position, self.wait.call), (Some(Position::Blocked { call: Some(now), sp, .. }), Some(then))
            if sp == self.wait.sp && now.number == then.number && now.args[..2] == then.args[..2])
    }

    fn has_same_holder(&self, involved: &FxHashSet<Tid>) -> bool {
        let recorded = || {
            OwnerField::owner(u32::from_le_bytes(
                self.process.read_array(self.wait.owner_field?.0)?,
            ))
        };
        match self.wait.holder {
            Holder::Thread(tid) => recorded().is_some() && recorded() == self.process.own_tid(tid),
            // It was gone before this read, and so cannot have been about to unlock.
            Holder::Foreign { tid, .. } | Holder::Gone(tid) => recorded() == Some(tid),
            Holder::Process(pid) => {
                let is_all_involved = Process::open(pid).is_ok_and(|holder| {
                    holder
                        .live_threads()
                        .iter()
                        .all(|tid| involved.contains(tid))
                });
                is_all_involved
                    && self
                        .wait
                        .fd
                        .and_then(|fd| file::lock_holder(self.process, fd))
                        == Some(pid)
            }
            holder => holder == Holder::Refused,
        }
    }
}
