//! Reading an interpreter's frames along with a thread's stack.

use super::Capturer;
use super::tracked::Tracked;
use crate::arch::syscall::Syscall;
use crate::capture::Snapshot;
use crate::runtime::{Moment, ScriptFrames, Scripts};
use crate::stop::calls;
use crate::sys::Tid;
use crate::unwind::Stack;

impl Capturer {
    /// Whether an interpreter runs in a thread. A sample that is unwound some time after it was taken
    /// cannot have that interpreter's frames, so such a thread needs a [`crate::capture::Source::Probe`].
    pub fn runs_script(&mut self, pid: Tid, tid: Tid) -> bool {
        let process = self.processes.get_mut(&pid);
        process.is_some_and(|process| process.scripts.has_thread(tid))
    }

    /// The name that an interpreter had for a thread at its last capture.
    pub fn script_name(&self, tid: Tid) -> Option<String> {
        self.threads.get(&tid)?.script_name.clone()
    }

    pub(super) fn scripts_of(&mut self, thread: &Tracked) -> Option<&mut Scripts> {
        Some(&mut self.processes.get_mut(&thread.process.pid())?.scripts)
    }

    /// If so, another capture will have that interpreter's frames.
    pub(super) fn shows_new_interpreter(&mut self, thread: &Tracked, stack: &Stack) -> bool {
        let process = self.processes.get_mut(&thread.process.pid());
        process.is_some_and(|it| it.scripts.notice(&stack.frames, &mut it.space))
    }

    pub(super) fn read_script(&mut self, thread: &Tracked, moment: Moment) -> Option<ScriptFrames> {
        self.scripts_of(thread)?.read(thread.tid, moment)
    }

    /// `returning` is the call that the stop has found the thread in, and its result.
    pub(super) fn read_stopped_script(
        &mut self,
        thread: &Tracked,
        returning: Option<(Syscall, i64)>,
    ) -> Option<ScriptFrames> {
        let waiting = returning.filter(|&(_, result)| calls::was_waiting(result));
        self.read_script(thread, Moment::AtRest(waiting.map(|(call, _)| call)))
    }

    /// See [`Scripts::weave_with_sample`].
    pub(super) fn weave_with_sample(
        &mut self,
        thread: &Tracked,
        script: ScriptFrames,
        stack: &mut Stack,
        copy: &Snapshot,
    ) -> bool {
        let words = |addresses| copy.values_within(addresses);
        self.scripts_of(thread)
            .is_some_and(|scripts| scripts.weave_with_sample(script, stack, words))
    }

    /// A thread that is ending has no name any more, and keeps its last one.
    pub(super) fn name_in_script(&mut self, thread: &mut Tracked) -> Option<String> {
        let name = self.scripts_of(thread)?.thread_name(thread.tid);
        thread.script_name = name.or(thread.script_name.take());
        thread.script_name.clone()
    }
}
