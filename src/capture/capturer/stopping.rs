//! Reading a thread by a stop. The thread is held only for the copy, which is unwound afterwards.
//!
//! To *serve* a stop is to copy the stopped thread's registers and stack, and then to let the
//! thread go unless [`Capturer::hold`] is in force.

use super::sleeps::StoppedSleep;
use super::tracked::{Found, Request, Served, StopPhase, Tracked};
use super::{Attempt, Capturer, MAX_COPIES};
use crate::Refusal;
use crate::arch::syscall::Syscall;
use crate::capture::{Evidence, Outcome, Verdict};
use crate::model::Nanos;
use crate::runtime::Moment;
use crate::stop::{Advice, Stopped, calls};
use crate::sys;
use crate::target::thread::Schedule;
use crate::target::why_not_stoppable;
use crate::unwind::{End, Options};
use std::time::{Duration, Instant};

impl Capturer {
    /// Stops a thread that can run, unless it shows signs of calls that a stop would cut.
    pub(super) fn stop_running(&mut self, thread: &mut Tracked) -> Attempt {
        match thread.backoff.advise(&thread.process, thread.look.schedule) {
            Advice::Wait => Ok(Some(Outcome::Pending)),
            Advice::Refrain => Err(End::InTransfer),
            Advice::Stop => {
                // What this reads of the script's code need not be read during the stop.
                self.read_script(thread, Moment::Running);
                self.stop(thread, Found::Runnable)
            }
        }
    }

    /// Asks a thread to stop. If it does so at once, it is served, and the next try reads the copy.
    pub(super) fn stop(&mut self, thread: &mut Tracked, found: Found) -> Attempt {
        thread.request_stop(found);
        match self.stops.ask(&thread.process, thread.tid) {
            Ok(Some(stopped)) => {
                self.serve(thread, stopped);
                Ok(None)
            }
            Ok(None) => Ok(Some(Outcome::Pending)),
            Err(error) if sys::is_gone(&error) => Ok(Some(Outcome::Gone)),
            Err(error) => {
                log::trace!("cannot stop thread {}: {error}", thread.tid);
                self.explain_refusal(thread)
            }
        }
    }

    fn explain_refusal(&mut self, thread: &mut Tracked) -> Attempt {
        let Some(refusal) = why_not_stoppable(&thread.process, thread.tid) else {
            return Ok(Some(Outcome::Pending));
        };

        // A tracer that left a moment ago looks like any other refusal, so such a one has to come
        // twice. The first uses up the capture's copies, and that is how the second is known.
        let is_traced = matches!(refusal, Refusal::Traced { .. });
        if !is_traced && thread.progress.copies != MAX_COPIES {
            thread.progress.copies = MAX_COPIES;
            return Ok(None);
        }

        let pid = thread.process.pid();
        if self.refusals.get(&pid) != Some(&refusal) {
            log::debug!("cannot stop the threads of {pid}: {refusal}");
            self.refusals.insert(pid, refusal.clone());
            self.new_refusals.push((pid, refusal));
        }
        Err(if is_traced {
            End::Traced
        } else {
            End::NotPermitted
        })
    }

    /// Serves the threads that have stopped since they were asked to. Returns whether there were
    /// any.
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
        let (Some(request), Some(registers)) = (thread.stop.phase.request(), stopped.registers)
        else {
            thread.stop.unreported += stopped.release();
            return;
        };
        let noticed = Instant::now();
        let Some(mut snapshot) = self.copy(thread, registers) else {
            thread.stop.unreported += stopped.release();
            return;
        };

        if self.settings.all_registers {
            snapshot.other_registers = stopped.other_registers().map(Box::new);
        }
        let schedule = thread.read_schedule();
        let returning = stopped.returning;
        let script = self.read_stopped_script(thread, returning);
        let mut at = sys::clock::now();
        let mut queued_for_stop = Duration::ZERO;

        if self.is_holding {
            thread.stop.held = Some(stopped);
        } else {
            // The thread may take our CPU as we let go, so the clock is read before that.
            let since_noticed = noticed.elapsed();
            let held_for = stopped.release();
            thread.stop.unreported += held_for;
            let before_noticed = held_for.saturating_sub(since_noticed);
            queued_for_stop = queued_since(request, schedule).min(before_noticed);

            // One that has waited for a CPU throughout that time has stopped only at its end.
            let stopped_for = if queued_for_stop == before_noticed {
                since_noticed
            } else {
                held_for
            };
            at = at.saturating_sub(stopped_for.as_nanos() as Nanos);
        }

        let served = Served {
            snapshot,
            script,
            returning,
            verdict: verdict(request, schedule, returning, at),
            schedule,
            at,
            queued_for_stop,
        };
        thread.stop.last_registers = Some(registers);
        thread.stop.phase = StopPhase::Served(request, served);
    }

    pub(super) fn read_served(
        &mut self,
        thread: &mut Tracked,
        mut served: Served,
    ) -> Option<Outcome> {
        let runtime_wait = served.script.as_mut().and_then(|script| script.wait.take());
        let registers = served.snapshot.registers;
        thread
            .backoff
            .saw_stop(&thread.process, served.returning, thread.look.schedule);

        let unwound = self.unwind(thread, &served.snapshot, Options::default())?;
        let Some(mut capture) = self.finish(thread, unwound, served.snapshot, served.script) else {
            // A thread that is still held needs no new stop for the next copy.
            if let Some(stopped) = thread.stop.held.take() {
                self.serve(thread, stopped);
            }
            return None;
        };
        capture.at = served.at;
        capture.verdict = served.verdict;
        capture.queued_for_stop = served.queued_for_stop;
        capture.wait_after_stop = served.schedule.and_then(|it| only_wait_since(it, thread));

        let kernel_functions = std::mem::take(&mut thread.sleeps.kernel_functions);
        capture.blocked = evidence_of_wait(thread, served.returning, registers.sp());
        if let Some(evidence) = &mut capture.blocked {
            evidence.runtime_wait = runtime_wait;
            thread.sleeps.last_stopped = Some(StoppedSleep {
                registers,
                addresses: capture.stack.addresses().collect(),
            });
            capture.stack.add_kernel_functions(&kernel_functions);
        } else {
            // Another stop before the thread has run would find the same, and could keep it from
            // ever getting anywhere.
            thread.progress.valid_while = served.schedule;
        }
        Some(Outcome::Captured(capture))
    }
}

/// What a thread that we have stopped was blocked in, if it was.
fn evidence_of_wait(
    thread: &Tracked,
    returning: Option<(Syscall, i64)>,
    sp: u64,
) -> Option<Evidence> {
    let call = match returning {
        Some((call, result)) if calls::was_waiting(result) => Some(call),
        _ => None,
    };

    // A thread that job control had stopped goes back to that stop once we let go.
    let is_suspended = thread.files.was_blocked()
        && thread
            .process
            .stat(thread.tid)
            .is_some_and(|stat| stat.state == 'T');
    if call.is_none() && !is_suspended {
        return None;
    }

    let state = if is_suspended { 'T' } else { 'S' };
    Some(Evidence::gather(&thread.process, state, call, sp))
}

/// The waiting for a CPU that the scheduler has booked between a request and the stop.
fn queued_since(request: Request, stopped: Option<Schedule>) -> Duration {
    let both = request.schedule.zip(stopped);
    let grown = both.map(|(asked, stopped)| stopped.queued_ns.saturating_sub(asked.queued_ns));
    Duration::from_nanos(grown.unwrap_or(0))
}

/// `None` unless the thread has been given a CPU exactly once since it had this schedule.
fn only_wait_since(before: Schedule, thread: &mut Tracked) -> Option<Nanos> {
    let now = thread.read_schedule()?;
    (now.runs == before.runs + 1).then(|| now.queued_ns.saturating_sub(before.queued_ns))
}

/// What a thread was doing when it was asked to stop, from its schedule at the stop and the time of
/// that.
fn verdict(
    request: Request,
    schedule: Option<Schedule>,
    returning: Option<(Syscall, i64)>,
    at: Nanos,
) -> Verdict {
    if request.found == Found::Blocked {
        return Verdict::Blocked;
    }
    let (Some(asked), Some(stopped)) = (request.schedule, schedule) else {
        return Verdict::Runnable;
    };

    // A thread has to be on a CPU to stop. If it was given none in between, it had one already.
    if asked.runs == stopped.runs {
        return Verdict::Running;
    }
    if returning.is_some_and(|(call, result)| calls::has_slept(&call, result)) {
        return Verdict::Woken;
    }

    let queued_for = stopped.queued_ns.saturating_sub(asked.queued_ns);
    Verdict::Queued {
        since: at.saturating_sub(queued_for),
    }
}
