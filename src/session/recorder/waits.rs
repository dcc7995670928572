//! The beginning and the end of a sleep that a look has found, for all the parts that it concerns.

use super::Recorder;
use super::account::SleepSite;
use super::deadlocks::OngoingWait;
use super::stays::Sighting;
use crate::analysis::clues::ForeignLock;
use crate::capture::Snapshot;
use crate::inspect::Inspector;
use crate::inspect::guards::Suspect;
use crate::inspect::wait::{Guard, Holder, Kind, Object, Wait};
use crate::model::Nanos;
use crate::model::record::State;
use crate::session::observation::Blocked;
use crate::sys::Tid;
use crate::unwind::Stack;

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
        let guards = self.guards_in(pid, &blocked.stack, snapshot, Some(&wait.object));
        self.holders
            .sleepers
            .begin_wait(pid, tid, stack, &wait, guards);
        self.holders
            .add_stack(pid, tid, stack, std::mem::take(&mut blocked.watched));

        let emitter = &mut self.emitter;
        if let Some(lock) = emitter.stacks.signs(stack).lock {
            count_as_lock(&mut wait, lock);
        }
        let object = emitter.object_id(pid, &wait.object);
        if wait.nameless_lock().is_some() {
            let registers = blocked.registers();
            let waiter = Suspect {
                frames: blocked.stack.native(),
                registers,
                snapshot,
                is_at_rest: false,
                can_be_stopped: false,
                awaited: Some(&wait.object),
            };
            wait.object.name = emitter.name_lock(pid, object, &waiter);
        }
        let site = SleepSite {
            stack,
            state: State::waiting_for(object),
        };
        if let Some(wakers) = &mut emitter.wakers {
            wakers.add_look(pid, tid, blocked.found_after, Some((site, &wait)));
        }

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

    /// The guards in a copy of a stack. `None` without a copy, or if nobody needs to know.
    pub(super) fn guards_in(
        &mut self,
        pid: Tid,
        stack: &Stack,
        snapshot: Option<&Snapshot>,
        awaited: Option<&Object>,
    ) -> Option<Vec<Guard>> {
        let snapshot = snapshot.filter(|_| self.emitter.blame.needs_guards(pid))?;
        let suspect = Suspect {
            frames: stack.native(),
            registers: snapshot.registers,
            snapshot: Some(snapshot),
            is_at_rest: false,
            can_be_stopped: false,
            awaited,
        };
        Some(self.emitter.inspector.find_guards(pid, &suspect).held)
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
