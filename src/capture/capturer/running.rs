//! Reading a thread that can run: from a perf sample, or by a stop.

use super::{Capturer, MAX_COPIES, Tracked};
use crate::Refusal;
use crate::arch::syscall::Syscall;
use crate::capture::Evidence;
use crate::capture::{Capture, Outcome, Snapshot, Source, Verdict};
use crate::model::{MILLISECOND, Nanos};
use crate::perf::{Access, Probe, RawSample};
use crate::stop::{Advice, Stopped, calls};
use crate::sys;
use crate::target::thread::Schedule;
use crate::target::why_not_stoppable;
use crate::unwind::{End, Stack};
use std::sync::Arc;

/// Each probe takes a descriptor and locked memory. Further threads wait their turn.
const MAX_PROBES: usize = 32;
/// A thread that has used this much CPU time without a sample does not leave the kernel.
const KERNEL_PATIENCE: Nanos = 100 * MILLISECOND;

/// A stop that has been asked for.
#[derive(Clone, Copy)]
pub(super) struct Request {
    /// The schedule at the look that led to it.
    pub schedule: Option<Schedule>,
    pub was_blocked: bool,
}

/// What a stop yielded. It is unwound once the thread runs again.
pub(super) struct Served {
    pub snapshot: Snapshot,
    pub returning: Option<(Syscall, i64)>,
    pub verdict: Verdict,
    /// The schedule while it was stopped.
    pub schedule: Option<Schedule>,
    pub at: Nanos,
}

/// `Ok` is as for a try of [`Capturer::look`]. `Err` says why this source gives no stack.
type Attempt = Result<Option<Outcome>, End>;

impl Capturer {
    pub(super) fn read_running(
        &mut self,
        thread: &mut Tracked,
        sources: &[Source],
    ) -> Option<Outcome> {
        thread.was_runnable = true;
        if self.stops.is_asked(thread.tid) {
            thread.request.get_or_insert(Request {
                schedule: thread.schedule,
                was_blocked: false,
            });
            return Some(Outcome::Pending);
        }

        let mut why_not = End::NoStop;
        for source in sources {
            let attempt = match *source {
                Source::Caller => Ok(Some(Outcome::Runnable)),
                _ if thread.is_kernel_worker() => Err(End::KernelWorker),
                Source::Probe(access) => self.probe(thread, access),
                Source::Stop => self.stop_running(thread),
            };
            match attempt {
                Ok(outcome) => return outcome,
                Err(end) => why_not = end,
            }
            // A thread that stays in the kernel is just the one whose call a stop would cut.
            if why_not == End::InKernel {
                break;
            }
        }

        let capture = Capture {
            schedule: thread.schedule,
            ..Capture::new(thread.tid, Stack::missing(why_not))
        };
        Some(Outcome::Captured(Box::new(capture)))
    }

    fn probe(&mut self, thread: &mut Tracked, access: Access) -> Attempt {
        if let Some((_, armed_at)) = &thread.probe {
            let used = thread.schedule.zip(*armed_at).map_or(0, |(now, then)| {
                now.running_ns.saturating_sub(then.running_ns)
            });
            return if used > KERNEL_PATIENCE {
                Err(End::InKernel)
            } else {
                Ok(Some(Outcome::Pending))
            };
        }
        if self.probes >= MAX_PROBES {
            return Ok(Some(Outcome::Pending));
        }

        match Probe::at_once(thread.tid, access) {
            Ok(probe) => {
                thread.probe = Some((probe, thread.schedule));
                self.probes += 1;
                Ok(None)
            }
            Err(error) if sys::is_gone(&error) => Ok(Some(Outcome::Gone)),
            // The others will give back what it lacks.
            Err(_) if self.probes > 0 => Ok(Some(Outcome::Pending)),
            Err(_) => Err(End::NoStop),
        }
    }

    pub(super) fn drop_probe(&mut self, thread: &mut Tracked) {
        self.probes -= usize::from(thread.probe.take().is_some());
    }

    pub(super) fn read_probed(
        &mut self,
        thread: &mut Tracked,
        sample: RawSample,
    ) -> Option<Outcome> {
        self.drop_probe(thread);
        let space = &mut self.subjects.get_mut(&thread.process.pid())?.space;
        self.late.begin();
        let stack = thread
            .joins
            .unwind(&sample, thread.tid, &mut self.late, space);

        thread.copies += 1;
        if (thread.joins.is_doubtful() || stack.end == End::CodeChanged)
            && thread.copies < MAX_COPIES
        {
            return None;
        }

        Some(Outcome::Captured(Box::new(Capture {
            at: sample.at,
            schedule: thread.schedule,
            is_sampled: true,
            snapshot: self
                .settings
                .keep_snapshots
                .then(|| Snapshot::of_sample(sample))
                .flatten(),
            ..Capture::new(thread.tid, stack)
        })))
    }

    fn stop_running(&mut self, thread: &mut Tracked) -> Attempt {
        match thread.backoff.advise(&thread.process, thread.schedule) {
            Advice::Wait => Ok(Some(Outcome::Pending)),
            Advice::Refrain => Err(End::InTransfer),
            Advice::Stop => self.stop(thread, false),
        }
    }

    pub(super) fn stop(&mut self, thread: &mut Tracked, was_blocked: bool) -> Attempt {
        thread.request = Some(Request {
            schedule: thread.schedule,
            was_blocked,
        });
        match self.stops.ask(&thread.process, thread.tid) {
            Ok(Some(stopped)) => {
                self.serve(thread, stopped);
                Ok(None)
            }
            Ok(None) => Ok(Some(Outcome::Pending)),
            Err(error) if sys::is_gone(&error) => Ok(Some(Outcome::Gone)),
            Err(_) => self.explain_refusal(thread),
        }
    }

    fn explain_refusal(&mut self, thread: &mut Tracked) -> Attempt {
        let Some(refusal) = why_not_stoppable(&thread.process, thread.tid) else {
            return Ok(Some(Outcome::Pending));
        };

        // A tracer that left a moment ago looks like any other refusal, so that one has to come
        // twice.
        let is_traced = matches!(refusal, Refusal::Traced { .. });
        if !is_traced && std::mem::replace(&mut thread.copies, MAX_COPIES) != MAX_COPIES {
            return Ok(None);
        }

        if self
            .refusals
            .insert(thread.process.pid(), refusal.clone())
            .as_ref()
            != Some(&refusal)
        {
            self.new_refusals.push((thread.process.pid(), refusal));
        }
        Err(if is_traced {
            End::Traced
        } else {
            End::NotPermitted
        })
    }

    /// Returns whether any stop had arrived.
    pub(super) fn serve_arrivals(&mut self) -> bool {
        let mut any = false;
        while let Some(stopped) = self.stops.next() {
            any = true;
            if let Some(mut thread) = self.threads.remove(&stopped.tid) {
                self.serve(&mut thread, stopped);
                self.threads.insert(thread.tid, thread);
            }
        }
        any
    }

    /// All that happens while a thread is stopped.
    fn serve(&mut self, thread: &mut Tracked, stopped: Stopped) {
        let subject = self.subjects.get(&thread.process.pid());
        let (Some(request), Some(registers), Some(subject)) =
            (thread.request, stopped.registers, subject)
        else {
            thread.stopped += stopped.release();
            return;
        };

        let mut snapshot = self
            .reader
            .copy(thread.tid, registers, &thread.reach, subject);
        snapshot.other_registers = self
            .settings
            .all_registers
            .then(|| stopped.other_registers().map(Box::new))
            .flatten();
        let schedule = thread.files.schedule(&thread.process, thread.tid);
        let (returning, mut at) = (stopped.returning, sys::clock::now());

        if self.holding {
            thread.held = Some(stopped);
        } else {
            let held = stopped.release();
            thread.stopped += held;
            at = at.saturating_sub(held.as_nanos() as Nanos);
        }

        thread.stopped_at = Some(registers);
        let verdict = request.verdict(schedule, returning, at);
        thread.served = Some(Served {
            snapshot,
            returning,
            verdict,
            schedule,
            at,
        });
    }

    pub(super) fn read_served(&mut self, thread: &mut Tracked, served: Served) -> Option<Outcome> {
        let Served {
            snapshot,
            returning,
            verdict,
            schedule,
            at,
        } = served;
        let (process, registers) = (Arc::clone(&thread.process), snapshot.registers);
        thread
            .backoff
            .saw_stop(&process, returning, thread.schedule);

        let stack = self.unwind(thread, &snapshot, false)?;
        let Some(mut capture) = self.finish(thread, stack, snapshot) else {
            if let Some(stopped) = thread.held.take() {
                self.serve(thread, stopped);
            }
            return None;
        };
        capture.at = at;
        capture.verdict = verdict;

        let call = returning
            .filter(|&(_, result)| calls::was_waiting(result))
            .map(|(call, _)| call);
        // A thread that job control had stopped goes back to that stop once we let go.
        let is_suspended = thread.files.was_blocked()
            && process
                .stat(thread.tid)
                .is_some_and(|stat| stat.state == 'T');
        if call.is_some() || is_suspended {
            let state = if is_suspended { 'T' } else { 'S' };
            capture.blocked = Some(Evidence::gather(&process, state, call, registers.sp()));
            thread.sleeps.stopped_in = Some((registers, capture.stack.addresses().collect()));
            capture
                .stack
                .add_kernel_functions(&std::mem::take(&mut thread.sleeps.kernel));
        } else {
            thread.sleeps.kernel.clear();
            // Another stop before it has run would find the same, and could keep it from ever
            // getting anywhere.
            thread.resting = schedule;
        }
        Some(Outcome::Captured(capture))
    }
}

impl Request {
    /// What the thread was doing when it was asked to stop, from its schedule at the stop and the
    /// time of that.
    fn verdict(
        self,
        schedule: Option<Schedule>,
        returning: Option<(Syscall, i64)>,
        at: Nanos,
    ) -> Verdict {
        match self.schedule.zip(schedule) {
            _ if self.was_blocked => Verdict::Blocked,
            None => Verdict::Runnable,
            Some((asked, stopped)) if asked.runs == stopped.runs => Verdict::Running,
            _ if returning.is_some_and(|(call, result)| calls::has_slept(&call, result)) => {
                Verdict::Woken
            }
            Some((asked, stopped)) => Verdict::Queued {
                since: at.saturating_sub(stopped.queued_ns.saturating_sub(asked.queued_ns)),
            },
        }
    }
}

impl Tracked {
    /// A worker has no stack to sample, and its stop would never arrive.
    fn is_kernel_worker(&mut self) -> bool {
        let ask = || {
            self.process
                .stat(self.tid)
                .is_some_and(|stat| stat.is_kernel_worker())
        };
        *self.is_kernel_worker.get_or_insert_with(ask)
    }
}
