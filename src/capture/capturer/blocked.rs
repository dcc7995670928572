//! Reading a blocked thread where it sleeps, from `/proc` and its memory. It is not woken.

use super::running::Request;
use super::{Capturer, Tracked};
use crate::arch::Registers;
use crate::arch::syscall::Syscall;
use crate::capture::Evidence;
use crate::capture::{Capture, Outcome, Snapshot, Source, Verdict};
use crate::stop::{calls, cuts};
use crate::target::thread::{self, Position, Schedule, Stat};
use crate::unwind::{End, Stack};
use std::sync::Arc;

/// How many of the stacks in which a thread has slept are kept, and how deep they may be.
const MAX_KNOWN_STACKS: usize = 8;
const MAX_KNOWN_FRAMES: usize = 256;

/// Where a thread has slept before.
#[derive(Default)]
pub(super) struct KnownSleeps {
    /// The latest is the last.
    stacks: Vec<Stack>,
    /// The registers that a stop told of a sleep, and the addresses of the stack that they led to.
    pub stopped_in: Option<(Registers, Vec<u64>)>,
    /// The kernel's frames from just before we asked it to stop.
    pub kernel: Vec<String>,
    /// We stopped it asleep at this schedule without knowing its call, so its next run or two only
    /// restart the call.
    restarting: Option<Option<Schedule>>,
}

impl KnownSleeps {
    fn add(&mut self, stack: &Stack) {
        if stack.end != End::Root || stack.frames.len() > MAX_KNOWN_FRAMES {
            return;
        }

        self.stacks
            .retain(|known| !known.addresses().eq(stack.addresses()));
        if self.stacks.len() == MAX_KNOWN_STACKS {
            self.stacks.remove(0);
        }
        self.stacks.push(stack.clone());
    }

    /// The stack of a sleep that was over before its copy was. Only the position is certain, since
    /// the thread may have written over the rest. Mostly it has not, and the copy still unwinds to
    /// a stack that is known.
    fn recognise(&self, mut unwound: Stack, pc: u64, sp: u64) -> Stack {
        let is_here = |known: &&Stack| {
            known
                .frames
                .first()
                .is_some_and(|top| (top.address, top.sp) == (pc, sp))
        };
        let mut here = self.stacks.iter().filter(is_here);

        if here
            .clone()
            .any(|known| known.addresses().eq(unwound.addresses()))
        {
            return unwound;
        }
        match here.next_back() {
            Some(known) => known.clone(),
            None if unwound.end == End::Root => {
                unwound
                    .frames
                    .iter_mut()
                    .skip(1)
                    .take(1)
                    .for_each(|caller| caller.guessed = true);
                unwound
            }
            None => Stack::missing(End::Moved),
        }
    }
}

impl Capturer {
    pub(super) fn read_blocked(
        &mut self,
        thread: &mut Tracked,
        call: Option<Syscall>,
        sp: u64,
        pc: u64,
    ) -> Option<Outcome> {
        let (tid, process) = (thread.tid, Arc::clone(&thread.process));
        let position = Position::Blocked { call, sp, pc };

        // The copy comes first, since many sleeps last only microseconds.
        let registers = Registers::of_blocked(pc, sp, call.as_ref());
        let mut snapshot = self.reader.copy(
            tid,
            registers,
            &thread.reach,
            self.subjects.get(&process.pid())?,
        );
        let has_moved = self.settings.keep_verdict && !thread.has_stayed(position);

        let Some(stat) = process.stat(tid).filter(|stat| !stat.is_exiting()) else {
            return Some(Outcome::Gone);
        };
        // A thread that we asked to stop is about to, unless it sleeps where nothing wakes it.
        if self.stops.is_asked(tid) && stat.state != 'D' {
            thread.request.get_or_insert(Request {
                schedule: thread.schedule,
                was_blocked: true,
            });
            self.reader.recycle(snapshot);
            return Some(Outcome::Pending);
        }

        // Having been woken since does not move it, until it is given a CPU.
        let evidence = Evidence::gather(
            &process,
            if stat.state == 'R' { 'S' } else { stat.state },
            call,
            sp,
        );
        let kernel = self.kernel_functions(thread);
        if !self.settings.keep_verdict && !thread.has_stayed(position) {
            self.reader.recycle(snapshot);
            return None;
        }
        thread.backoff.saw_blocked(
            &process,
            call.as_ref().filter(|_| evidence.state == 'S'),
            thread.schedule,
        );

        let stack = if has_moved {
            let unwound = self.unwind_asleep(thread, &mut snapshot, &stat)?;
            Ok(thread
                .sleeps
                .recognise(unwound.unwrap_or_else(|partial| partial), pc, sp))
        } else {
            let wants_all = self.settings.all_registers && !stat.is_kernel_worker();
            let unwound = self.unwind_asleep(thread, &mut snapshot, &stat)?;
            let lacks_register = unwound
                .as_ref()
                .is_ok_and(|stack| stack.end == End::NeedsRegister);

            if (wants_all || lacks_register) && self.may_stop_asleep(thread, &evidence) {
                self.reader.recycle(snapshot);
                thread.sleeps.kernel = kernel;
                // After a refusal the next try searches instead.
                return self.stop(thread, true).ok()?;
            }
            if lacks_register {
                self.unwind(thread, &snapshot, true)?
            } else {
                unwound
            }
        };

        let mut capture = self.finish(thread, stack, snapshot)?;
        if has_moved {
            capture.watched.clear();
        } else if self.settings.keep_verdict && thread.captures > 0 {
            thread.sleeps.add(&capture.stack);
        }
        thread.resting = thread
            .schedule
            .filter(|_| capture.stack.end != End::CodeChanged);

        capture.stack.add_kernel_functions(&kernel);
        capture.verdict = Verdict::Blocked;
        capture.name = Some(stat.name);
        capture.blocked = Some(evidence);
        Some(Outcome::Captured(capture))
    }

    fn kernel_functions(&self, thread: &Tracked) -> Vec<String> {
        let text = self
            .settings
            .kernel
            .then(|| thread.process.read_thread_file(thread.tid, "stack").ok())
            .flatten();
        text.map(|text| thread::parse_kernel_stack(&text))
            .unwrap_or_default()
    }

    /// `None` if the process is no longer followed. The rest is as for
    /// [`crate::capture::reader::Reader::unwind`].
    pub(super) fn unwind(
        &mut self,
        thread: &mut Tracked,
        snapshot: &Snapshot,
        search: bool,
    ) -> Option<Result<Stack, Stack>> {
        let space = &mut self.subjects.get_mut(&thread.process.pid())?.space;
        Some(
            self.reader
                .unwind(snapshot, search, &mut thread.reach, space),
        )
    }

    /// Where `/proc` tells too few registers, those of an earlier stop serve if they still lead to
    /// the same stack.
    fn unwind_asleep(
        &mut self,
        thread: &mut Tracked,
        snapshot: &mut Snapshot,
        stat: &Stat,
    ) -> Option<Result<Stack, Stack>> {
        if stat.is_kernel_worker() {
            return Some(Ok(Stack::missing(End::KernelWorker)));
        }

        let (told, unwound) = (snapshot.registers, self.unwind(thread, snapshot, false)?);
        let is_here = |known: &Registers| (known.pc(), known.sp()) == (told.pc(), told.sp());
        let earlier = match &thread.sleeps.stopped_in {
            Some((known, _)) if is_here(known) => *known,
            _ => return Some(unwound),
        };
        if !unwound
            .as_ref()
            .is_ok_and(|stack| stack.end == End::NeedsRegister)
        {
            return Some(unwound);
        }

        snapshot.registers = earlier;
        let recalled = self.unwind(thread, snapshot, false)?.ok();
        snapshot.registers = told;
        let (_, addresses) = thread.sleeps.stopped_in.as_ref()?;
        Some(
            recalled
                .filter(|stack| stack.addresses().eq(addresses.iter().copied()))
                .map_or(unwound, Ok),
        )
    }

    fn may_stop_asleep(&self, thread: &Tracked, evidence: &Evidence) -> bool {
        let is_harmless = || match evidence.state {
            'S' => evidence
                .call
                .is_some_and(|call| thread.backoff.may_stop_asleep(&thread.process, &call)),
            state => state == 'T',
        };
        let is_refused = self.refusals.contains_key(&thread.process.pid());
        !self.settings.no_stop && !is_refused && !self.stops.is_asked(thread.tid) && is_harmless()
    }

    /// For when `syscall` cannot be read, which takes more than `CAP_SYS_PTRACE` for another user's
    /// process, and for a kernel that has no such file.
    pub(super) fn read_blind(
        &mut self,
        thread: &mut Tracked,
        sources: &[Source],
    ) -> Option<Outcome> {
        let (tid, process) = (thread.tid, Arc::clone(&thread.process));
        let Some(stat) = process.stat(tid).filter(|stat| !stat.is_exiting()) else {
            return Some(Outcome::Gone);
        };
        if stat.state == 'R' || self.stops.is_asked(tid) {
            return self.read_running(thread, sources);
        }

        thread.resting = thread.schedule;
        let runs = |schedule: Option<Schedule>| schedule.map_or(0, |schedule| schedule.runs);
        if thread
            .sleeps
            .restarting
            .take()
            .is_some_and(|then| runs(thread.schedule) <= runs(then) + 2)
        {
            return Some(Outcome::Unchanged);
        }

        let wchan = process.read_thread_file(tid, "wchan").unwrap_or_default();
        if !self.settings.no_stop
            && !cuts::has_suffered(tid)
            && calls::sleep_survives_stop(&String::from_utf8_lossy(&wchan))
            && let Ok(outcome) = self.stop(thread, true)
        {
            thread.sleeps.restarting = Some(thread.schedule);
            thread.resting = None;
            return outcome;
        }

        let end = if crate::sys::kernel::shows_positions() {
            End::NotPermitted
        } else {
            End::NotInProc
        };
        Some(Outcome::Captured(Box::new(Capture {
            verdict: Verdict::Blocked,
            blocked: Some(Evidence::gather(&process, stat.state, None, 0)),
            name: Some(stat.name),
            schedule: thread.schedule,
            ..Capture::new(tid, Stack::missing(end))
        })))
    }
}

impl Tracked {
    /// Whether the thread has not been on a CPU since this look began.
    fn has_stayed(&mut self, position: Position) -> bool {
        match self.schedule {
            Some(_) => self.files.schedule(&self.process, self.tid) == self.schedule,
            None => self.files.position(&self.process, self.tid).ok() == Some(position),
        }
    }
}
