//! The beginning and the end of a sleep that a look has found, and what a sample tells of locks, for
//! all the parts that they concern.

use super::Recorder;
use super::account::SleepSite;
use super::deadlocks::OngoingWait;
use super::sleepers::Holding;
use super::stays::Sighting;
use crate::analysis::clues::ForeignLock;
use crate::arch::Registers;
use crate::capture::Snapshot;
use crate::inspect::Inspector;
use crate::inspect::guards::Suspect;
use crate::inspect::wait::{Guard, Holder, Kind, Object, Wait};
use crate::model::record::State;
use crate::model::{Nanos, StackId};
use crate::session::observation::{Blocked, Sample};
use crate::sys::Tid;
use crate::unwind::Stack;
use std::mem::take;

impl Recorder {
    /// Explains the wait of a blocked thread. `None` if it or its process is not followed.
    pub(super) fn begin_wait(
        &mut self,
        pid: Tid,
        tid: Tid,
        mut blocked: Blocked,
        at: Nanos,
    ) -> Option<SleepSite> {
        let emitter = &mut self.emitter;
        let frames = blocked.stack.native();
        let mut wait = emitter
            .inspector
            .explain_wait(pid, &blocked.evidence, frames)?;
        if let Some(warning) = Inspector::missing_stack_warning(blocked.stack.end) {
            emitter.note(warning.into());
        }

        let stack = emitter.stack_id(pid, &blocked.stack);
        let snapshot = blocked.snapshot.as_deref();
        let awaited = wait.object.clone();
        let waiter = suspect(
            &blocked.stack,
            blocked.registers(),
            snapshot,
            Some(&awaited),
        );
        let guards = self.guards_of(pid, &waiter);
        self.holders
            .sleepers
            .begin_wait(pid, tid, stack, &wait, guards);
        self.holders
            .add_stack(pid, tid, stack, take(&mut blocked.watched));

        let emitter = &mut self.emitter;
        if let Some(lock) = emitter.stacks.signs(stack).lock {
            count_as_lock(&mut wait, lock);
        }
        let object = emitter.object_id(pid, &wait.object);
        if wait.nameless_lock().is_some() {
            wait.object.name = emitter.name_lock(pid, object, &waiter);
        }
        let site = SleepSite {
            stack,
            state: State::waiting_for(object),
        };
        if let Some(wakers) = &mut emitter.wakers {
            wakers.add_look(pid, tid, blocked.found_after, Some((site, &wait)));
        }

        self.probes.add_sighting(tid, at, stack, site.state);
        let seen = Sighting {
            stack,
            at,
            is_running: false,
        };
        self.threads
            .add_sighting(tid, seen, self.spacing.running, emitter);

        let thread = self.threads.get_mut(tid)?;
        if !blocked.stopped.is_zero() {
            let length = blocked.stopped.as_nanos() as Nanos;
            thread.account.add_stop_in_sleep(stack, length);
        }
        if wait.object.kind.is_lock() {
            emitter.blame.add_waiter(object, pid, tid, &wait);
            thread.lock = Some(object);
        }

        let ongoing = OngoingWait {
            pid,
            wait,
            stack,
            since: at,
        };
        self.deadlocks.begin_wait(tid, ongoing);
        Some(site)
    }

    pub(super) fn end_wait(&mut self, pid: Tid, tid: Tid) {
        if let Some(thread) = self.threads.get_mut(tid)
            && let Some(lock) = thread.lock.take()
        {
            self.emitter.blame.remove_waiter(lock);
        }
        self.deadlocks.end_wait(tid);
        self.holders.sleepers.end_wait(pid, tid);
    }

    /// Takes from a sample which locks its thread holds, and which it spins for.
    pub(super) fn look_for_locks(
        &mut self,
        pid: Tid,
        tid: Tid,
        stack: StackId,
        sample: &mut Sample,
    ) {
        let snapshot = sample.snapshot.as_deref();
        let suspect = snapshot.map(|it| suspect(&sample.stack, it.registers, snapshot, None));
        if self.emitter.stacks.signs(stack).is_spinning {
            self.emitter.add_spinner(pid, stack, suspect.as_ref());
        }

        // Only a sample with words is from the moment of a tick, at which the waiters are counted.
        let at_tick = suspect.filter(|_| !sample.watched.is_empty());
        match at_tick.and_then(|suspect| self.guards_of(pid, &suspect)) {
            // A thread that we have stopped keeps its guards until a look finds that it has run.
            Some(guards) if !sample.stopped.is_zero() => {
                self.holders.sleepers.add_guards(pid, tid, stack, guards);
            }
            Some(guards) => self.holders.add_guards(tid, Holding { pid, stack, guards }),
            None => {}
        }
        self.holders
            .add_stack(pid, tid, stack, take(&mut sample.watched));
    }

    /// `None` without a copy of the stack, if nobody needs to know, or if there is no time for it.
    fn guards_of(&mut self, pid: Tid, suspect: &Suspect) -> Option<Vec<Guard>> {
        let is_wanted = suspect.snapshot.is_some() && self.emitter.blame.needs_guards(pid);
        let emitter = &mut self.emitter;
        let find = || emitter.inspector.find_guards(pid, suspect).held;
        is_wanted.then(|| emitter.following.spend(find))?
    }
}

/// A thread as the ticker has seen it. It may have run since.
fn suspect<'a>(
    stack: &'a Stack,
    registers: Registers,
    snapshot: Option<&'a Snapshot>,
    awaited: Option<&'a Object>,
) -> Suspect<'a> {
    Suspect {
        frames: stack.native(),
        registers,
        snapshot,
        is_at_rest: false,
        can_be_stopped: false,
        awaited,
    }
}

/// The semaphore or the latch of such a wait is the waiter's own, and does not tell one lock from
/// another. So all locks of a sort count as one.
fn count_as_lock(wait: &mut Wait, lock: ForeignLock) {
    if !wait.object.kind.is_lock() && !wait.object.kind.is_io_in_progress() {
        wait.object = Object {
            name: Some(lock.title().into()),
            ..Object::of_kind(Kind::Lock)
        };
        wait.holder = Holder::Unknown;
        wait.fd = None;
    }
}
