//! Reading a blocked thread where it sleeps, from `/proc` and its memory. It is not woken, unless
//! its stack needs a register that only a stop tells and its call comes through a stop unchanged.

use super::Capturer;
use super::tracked::{Found, Tracked};
use crate::arch::Registers;
use crate::arch::syscall::Syscall;
use crate::capture::reader::Unwound;
use crate::capture::{Capture, Evidence, Outcome, Snapshot, Source, Verdict};
use crate::runtime::{Moment, ScriptFrames};
use crate::stop::{calls, cuts};
use crate::sys;
use crate::target::thread::{self, Position, Stat};
use crate::unwind::{End, Options, Stack};

/// How many runs a thread that we have stopped takes to get back into its call.
const RESTART_RUNS: u64 = 2;

/// What was read of a sleep while it lasted, apart from the stack.
struct Sleep {
    stat: Stat,
    evidence: Evidence,
    script: Option<ScriptFrames>,
    kernel_functions: Vec<String>,
}

impl Capturer {
    pub(super) fn read_blocked(
        &mut self,
        thread: &mut Tracked,
        call: Option<Syscall>,
        sp: u64,
        pc: u64,
    ) -> Option<Outcome> {
        // The copy comes first, since many sleeps last only microseconds.
        let position = Position::Blocked { call, sp, pc };
        let snapshot = self.copy(thread, Registers::of_blocked(pc, sp, call.as_ref()))?;
        let mut script = self.read_script(thread, Moment::AtRest(call));
        let woke_during_copy = self.settings.keep_brief_sleeps && !thread.has_stayed(position);

        let Some(stat) = thread.read_live_stat() else {
            return Some(Outcome::Gone);
        };
        // A thread that we asked to stop is about to, unless it sleeps where nothing wakes it.
        if self.stops.is_asked(thread.tid) && stat.state != 'D' {
            thread.await_stop(Found::Blocked);
            self.reader.recycle(snapshot);
            return Some(Outcome::Pending);
        }

        // A thread that has been woken since is still in its sleep, until it is given a CPU.
        let state = if stat.state == 'R' { 'S' } else { stat.state };
        let sleep = Sleep {
            stat,
            evidence: Evidence {
                runtime_wait: script.as_mut().and_then(|script| script.wait.take()),
                ..Evidence::gather(&thread.process, state, call, sp)
            },
            script,
            kernel_functions: self.kernel_functions(thread),
        };
        if !self.settings.keep_brief_sleeps && !thread.has_stayed(position) {
            self.reader.recycle(snapshot);
            return None;
        }

        let interruptible_call = if state == 'S' { call.as_ref() } else { None };
        thread
            .backoff
            .saw_blocked(&thread.process, interruptible_call, thread.look.schedule);

        if woke_during_copy {
            self.capture_ended_sleep(thread, snapshot, sleep)
        } else {
            self.capture_lasting_sleep(thread, snapshot, sleep)
        }
    }

    /// Captures a sleep that was over before its copy was.
    fn capture_ended_sleep(
        &mut self,
        thread: &mut Tracked,
        mut snapshot: Snapshot,
        mut sleep: Sleep,
    ) -> Option<Outcome> {
        let unwound = self.unwind_asleep(thread, &mut snapshot, &sleep.stat)?;
        let mut stack = unwound.into_stack();
        match sleep.script.take() {
            // Many lines of a script sleep in the same machine frames, so none can be recognised.
            Some(script) => {
                let is_whole = stack.end == End::Root;
                if !is_whole || !self.weave_with_sample(thread, script, &mut stack, &snapshot) {
                    stack = Stack::missing(End::Moved);
                }
            }
            None => stack = thread.sleeps.recognise(stack, &snapshot.registers),
        }

        let mut capture = self.finish(thread, Unwound::Final(stack), snapshot, None)?;
        // The words and the bytes may be from after the sleep.
        capture.watched.clear();
        capture.snapshot = None;
        Some(sleep.complete(capture, thread))
    }

    fn capture_lasting_sleep(
        &mut self,
        thread: &mut Tracked,
        mut snapshot: Snapshot,
        mut sleep: Sleep,
    ) -> Option<Outcome> {
        let mut unwound = self.unwind_asleep(thread, &mut snapshot, &sleep.stat)?;

        let wants_all_registers = self.settings.all_registers && !sleep.stat.is_kernel_worker();
        let wants_stop = wants_all_registers || unwound.lacks_register();
        if wants_stop && self.may_stop_asleep(thread, &sleep.evidence) {
            self.reader.recycle(snapshot);
            thread.sleeps.kernel_functions = sleep.kernel_functions;
            // After a refusal, the next try searches the stack instead.
            return self.stop(thread, Found::Blocked).ok()?;
        }

        if unwound.lacks_register() {
            let options = Options {
                search: true,
                ..Options::default()
            };
            unwound = self.unwind(thread, &snapshot, options)?;
        }

        let capture = self.finish(thread, unwound, snapshot, sleep.script.take())?;
        if self.settings.keep_brief_sleeps && thread.progress.captures > 0 {
            thread.sleeps.add(&capture.stack);
        }
        Some(sleep.complete(capture, thread))
    }

    /// Empty unless the kernel's frames are wanted.
    fn kernel_functions(&self, thread: &Tracked) -> Vec<String> {
        if !self.settings.kernel {
            return Vec::new();
        }

        match thread.process.read_thread_file(thread.tid, "stack") {
            Ok(text) => thread::parse_kernel_stack(&text),
            Err(error) => {
                log::trace!(
                    "cannot read the kernel stack of thread {}: {error}",
                    thread.tid
                );
                Vec::new()
            }
        }
    }

    /// Where `/proc` tells too few registers, those of an earlier stop serve if they still lead to
    /// the same stack. `None` if the process is no longer followed.
    fn unwind_asleep(
        &mut self,
        thread: &mut Tracked,
        snapshot: &mut Snapshot,
        stat: &Stat,
    ) -> Option<Unwound> {
        if stat.is_kernel_worker() {
            return Some(Unwound::Final(Stack::missing(End::KernelWorker)));
        }

        let unwound = self.unwind(thread, snapshot, Options::default())?;
        if !unwound.lacks_register() {
            return Some(unwound);
        }
        let Some(earlier) = thread.sleeps.registers_of_stop_at(&snapshot.registers) else {
            return Some(unwound);
        };

        let from_proc = std::mem::replace(&mut snapshot.registers, earlier);
        let with_earlier = self.unwind(thread, snapshot, Options::default())?;
        snapshot.registers = from_proc;

        match &with_earlier {
            Unwound::Final(stack) if thread.sleeps.was_stopped_in(stack) => Some(with_earlier),
            _ => Some(unwound),
        }
    }

    fn may_stop_asleep(&self, thread: &Tracked, evidence: &Evidence) -> bool {
        let is_refused = self.refusals.contains_key(&thread.process.pid());
        if self.settings.no_stop || is_refused || self.stops.is_asked(thread.tid) {
            return false;
        }

        match (evidence.state, &evidence.call) {
            ('S', Some(call)) => thread.backoff.may_stop_asleep(&thread.process, call),
            // Job control has stopped it already.
            ('T', _) => true,
            _ => false,
        }
    }

    /// Reads a thread whose `syscall` file cannot be read. That takes more than `CAP_SYS_PTRACE`
    /// for another user's process, and some kernels have no such file.
    pub(super) fn read_without_position(
        &mut self,
        thread: &mut Tracked,
        sources: &[Source],
    ) -> Option<Outcome> {
        let Some(stat) = thread.read_live_stat() else {
            return Some(Outcome::Gone);
        };
        if stat.state == 'R' || self.stops.is_asked(thread.tid) {
            return self.read_running(thread, sources);
        }

        // Our own stop has made the thread run, and must not lead to another one.
        let schedule = thread.look.schedule;
        let runs = schedule.map_or(0, |schedule| schedule.runs);
        thread.progress.valid_while = schedule;
        if let Some(before) = thread.sleeps.runs_before_restart.take()
            && runs <= before + RESTART_RUNS
        {
            return Some(Outcome::Unchanged);
        }

        if self.may_stop_unknown_call(thread)
            && let Ok(outcome) = self.stop(thread, Found::Blocked)
        {
            thread.sleeps.runs_before_restart = Some(runs);
            thread.progress.valid_while = None;
            return outcome;
        }

        let why = if sys::kernel::has_proc_syscall() {
            End::NotPermitted
        } else {
            End::NotInProc
        };
        Some(Outcome::Captured(Box::new(Capture {
            verdict: Verdict::Blocked,
            blocked: Some(Evidence::gather(&thread.process, stat.state, None, 0)),
            name: Some(stat.name),
            schedule,
            ..Capture::new(thread.tid, Stack::missing(why))
        })))
    }

    /// Judges a sleep by the kernel function that it is in, which `wchan` names.
    fn may_stop_unknown_call(&self, thread: &Tracked) -> bool {
        let tid = thread.tid;
        let wchan = thread
            .process
            .read_thread_file(tid, "wchan")
            .unwrap_or_else(|error| {
                log::trace!("cannot read the wchan of thread {tid}: {error}");
                Vec::new()
            });

        !self.settings.no_stop
            && !cuts::was_cut(tid)
            && calls::sleep_survives_stop(&String::from_utf8_lossy(&wchan))
    }
}

impl Sleep {
    /// Adds the sleep to the capture of its stack, which then holds until the thread runs.
    fn complete(self, mut capture: Box<Capture>, thread: &mut Tracked) -> Outcome {
        thread.progress.valid_while = match capture.stack.end {
            End::CodeChanged | End::NotPermitted => None,
            _ => thread.look.schedule,
        };

        capture.stack.add_kernel_functions(&self.kernel_functions);
        capture.verdict = Verdict::Blocked;
        capture.name = Some(self.stat.name);
        capture.blocked = Some(self.evidence);
        Outcome::Captured(capture)
    }
}
