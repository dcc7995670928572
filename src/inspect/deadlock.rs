//! Finding deadlocks, and proving them.
//!
//! Waits that were seen at different moments can form a cycle that never existed. So a suspect is
//! reported only if its locks still name the same holders at a moment through which none of its
//! threads ran.

use super::wait::{Holder, Kind, OwnerField, Wait, file};
use crate::arch::Registers;
use crate::sys::Tid;
use crate::target::Process;
use crate::target::thread::Position;
use log::trace;
use rustc_hash::{FxHashMap, FxHashSet};
use std::time::Duration;

/// A thread that we had to stop goes back into its wait a moment later, so a proof that fails is
/// tried again. The pause doubles each time.
const PROOF_ATTEMPTS: u32 = 8;
const FIRST_PAUSE: Duration = Duration::from_micros(100);

/// A blocked thread.
pub(super) struct Waiter<'a> {
    pub process: &'a Process,
    pub tid: Tid,
    pub wait: &'a Wait,
}

/// Threads that can never go on, each waiting for the next. A lock whose holder is gone makes one
/// of each waiter.
pub type Deadlock = Vec<Tid>;

/// The proven deadlocks, in order. Each starts with its lowest id.
pub(super) fn find(waiters: &[Waiter]) -> Vec<Deadlock> {
    let graph = WaitGraph::new(waiters);
    let mut visited = FxHashSet::default();
    let mut deadlocks = Vec::new();

    for waiter in waiters {
        let Some(suspect) = graph.suspect_from(waiter.tid, &mut visited) else {
            continue;
        };
        let Some(involved) = graph.reachable_if_all_wait(suspect[0]) else {
            continue;
        };

        let stuck: Vec<&Waiter> = involved.iter().map(|tid| graph.waiters[tid]).collect();
        if is_proven(&stuck, &involved) {
            deadlocks.push(suspect);
        } else {
            trace!("threads {suspect:?} seemed deadlocked, but a second read does not prove it");
        }
    }

    deadlocks.sort();
    deadlocks
}

/// Who waits for whom. Waits with a timeout are left out.
struct WaitGraph<'a> {
    waiters: FxHashMap<Tid, &'a Waiter<'a>>,
    /// For each waiter, the threads that can end its wait, if those are known.
    releasers: FxHashMap<Tid, Vec<Tid>>,
}

impl<'a> WaitGraph<'a> {
    fn new(all: &'a [Waiter<'a>]) -> WaitGraph<'a> {
        let untimed = all.iter().filter(|waiter| !waiter.wait.timed);
        let waiters: FxHashMap<_, _> = untimed.map(|waiter| (waiter.tid, waiter)).collect();
        let releasers = waiters
            .iter()
            .filter_map(|(&tid, waiter)| Some((tid, waiter.releasers(all)?)))
            .collect();
        WaitGraph { waiters, releasers }
    }

    /// The thread that `tid` waits for. Of the threads of a process that holds a file lock, one
    /// that waits for a file lock itself is preferred.
    fn next(&self, tid: Tid) -> Option<Tid> {
        let waits_for_file_lock = |tid: &Tid| {
            let waiter = self.waiters.get(tid);
            waiter.is_some_and(|waiter| waiter.wait.object.kind == Kind::FileLock)
        };
        let releasers = self.releasers.get(&tid)?;
        let preferred = releasers.iter().copied().find(waits_for_file_lock);
        preferred.or(releasers.first().copied())
    }

    /// Follows the waits from `start`, to a cycle or to a thread that nobody can release. `None` if
    /// they lead to neither, or to a thread that an earlier call has visited.
    fn suspect_from(&self, start: Tid, visited: &mut FxHashSet<Tid>) -> Option<Deadlock> {
        if !self.releasers.contains_key(&start) {
            return None;
        }

        let mut path = Vec::new();
        let mut next = Some(start);
        while let Some(tid) = next
            && visited.insert(tid)
        {
            path.push(tid);
            next = self.next(tid);
        }
        let last = *path.last()?;

        let Some(met_again) = next else {
            return self.releasers.contains_key(&last).then(|| vec![last]);
        };
        let cycle_start = path.iter().position(|&tid| tid == met_again)?;
        let mut cycle = path.split_off(cycle_start);
        let lowest = (0..cycle.len()).min_by_key(|&index| cycle[index])?;
        cycle.rotate_left(lowest);
        Some(cycle)
    }

    /// All the threads that `start` leads to, itself included. `None` if one of them may go on,
    /// since a thread is stuck for good only if they all wait.
    fn reachable_if_all_wait(&self, start: Tid) -> Option<FxHashSet<Tid>> {
        let mut seen = FxHashSet::from_iter([start]);
        let mut to_visit = vec![start];
        while let Some(tid) = to_visit.pop() {
            for &releaser in self.releasers.get(&tid)? {
                if seen.insert(releaser) {
                    to_visit.push(releaser);
                }
            }
        }
        Some(seen)
    }
}

/// Whether the locks name the same holders again, while all the waiters sleep.
fn is_proven(waiters: &[&Waiter], involved: &FxHashSet<Tid>) -> bool {
    holds_while_asleep(waiters, || {
        waiters.iter().all(|one| one.has_same_holder(involved))
    })
}

/// Whether a test passes at a moment through which all the waiters sleep.
pub(super) fn holds_while_asleep(waiters: &[&Waiter], mut test: impl FnMut() -> bool) -> bool {
    let are_waiting = || waiters.iter().all(|one| one.position().is_some());
    let switch_counts = || -> Option<Vec<_>> { waiters.iter().map(|one| one.switches()).collect() };

    // A core is of one moment.
    if waiters.iter().all(|waiter| !waiter.process.can_run()) {
        return test();
    }

    for attempt in 0..PROOF_ATTEMPTS {
        let counts_before = switch_counts();
        let were_waiting = are_waiting();
        if counts_before.is_none() || (were_waiting && !test()) {
            return false;
        }

        // A thread that is asleep before and after, with no switch in between, slept throughout.
        if were_waiting && are_waiting() && counts_before == switch_counts() {
            return true;
        }
        std::thread::sleep(FIRST_PAUSE * (1 << attempt));
    }
    false
}

/// How often a thread has left a CPU.
#[derive(PartialEq, Eq)]
struct SwitchCounts {
    voluntary: u64,
    involuntary: u64,
}

impl Waiter<'_> {
    /// The threads that can end the wait. The list is empty if nobody can, and `None` if they are
    /// not known.
    fn releasers(&self, all: &[Waiter]) -> Option<Vec<Tid>> {
        match self.wait.holder {
            Holder::Thread(tid) | Holder::Foreign { tid, pid: Some(_) } => Some(vec![tid]),
            // Any thread of a process can release its file lock, so all of them must be stuck.
            Holder::Process(pid) => {
                let holder = all.iter().find(|other| other.process.pid() == pid)?;
                Some(holder.process.live_threads())
            }
            Holder::Gone(_) if self.wait.object.kind != Kind::Join => Some(Vec::new()),
            Holder::Refused => Some(Vec::new()),
            _ => None,
        }
    }

    fn switches(&self) -> Option<SwitchCounts> {
        let status = self.process.status(self.tid)?;
        Some(SwitchCounts {
            voluntary: status.number("voluntary_ctxt_switches")?,
            involuntary: status.number("nonvoluntary_ctxt_switches")?,
        })
    }

    /// What `read` finds with the thread's registers, if the thread stays in its wait meanwhile.
    pub(super) fn while_asleep<T>(&self, read: impl FnOnce(Registers) -> T) -> Option<T> {
        let counts_before = self.switches()?;
        let found = read(self.position()?);
        self.position()?;
        (self.switches()? == counts_before).then_some(found)
    }

    /// Its registers, if the thread is in the same call, on the same object, at the same depth of
    /// its stack.
    fn position(&self) -> Option<Registers> {
        let position = match self.process.read_thread_file(self.tid, "syscall") {
            Ok(text) => Position::parse(&text),
            Err(error) => {
                trace!("cannot read the call of thread {}: {error}", self.tid);
                return None;
            }
        };
        let Position::Blocked { call, sp, pc } = position? else {
            return None;
        };

        let (now, then) = call.zip(self.wait.call)?;
        let is_same =
            sp == self.wait.sp && now.number == then.number && now.args[..2] == then.args[..2];
        is_same.then(|| Registers::of_blocked(pc, sp, Some(&now)))
    }

    pub(super) fn has_same_holder(&self, involved: &FxHashSet<Tid>) -> bool {
        match self.wait.holder {
            Holder::Thread(_) if self.wait.owner_token.is_some() => {
                self.read_owner_field() == self.wait.owner_token
            }
            Holder::Thread(tid) => {
                self.read_owner().is_some() && self.read_owner() == self.process.own_tid(tid)
            }
            // The holder was gone before this read, and so cannot have been about to unlock.
            Holder::Foreign { tid, .. } | Holder::Gone(tid) => self.read_owner() == Some(tid),
            Holder::Process(pid) => {
                is_wholly_involved(pid, involved) && self.read_file_lock_holder() == Some(pid)
            }
            holder => holder == Holder::Refused,
        }
    }

    /// The id that the lock records now.
    fn read_owner(&self) -> Option<Tid> {
        OwnerField::owner(self.read_owner_field()?)
    }

    fn read_owner_field(&self) -> Option<u32> {
        let OwnerField(address) = self.wait.owner_field?;
        self.process.read_array(address).map(u32::from_le_bytes)
    }

    fn read_file_lock_holder(&self) -> Option<Tid> {
        file::lock_holder(self.process, self.wait.fd?)
    }
}

/// Whether every thread that the process has now is among the `involved`.
fn is_wholly_involved(pid: Tid, involved: &FxHashSet<Tid>) -> bool {
    match Process::open(pid) {
        Ok(process) => involved.is_superset(&process.live_threads().into_iter().collect()),
        Err(error) => {
            trace!("cannot list the threads that hold a file lock: {error}");
            false
        }
    }
}
