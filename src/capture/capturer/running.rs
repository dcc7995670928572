//! Reading a thread that can run: choosing a source, and taking a perf sample.

use super::tracked::{Found, PendingSample, Tracked};
use super::{Attempt, Capturer, MAX_COPIES};
use crate::capture::{Capture, Outcome, Snapshot, Source};
use crate::model::{MILLISECOND, Nanos};
use crate::perf::{Access, Probe, RawSample};
use crate::sys;
use crate::unwind::{End, Stack};

/// Each probe takes a descriptor and locked memory. Further threads wait their turn.
const MAX_PROBES: usize = 32;
/// A thread that has used this much CPU time without a sample does not leave the kernel.
const KERNEL_PATIENCE: Nanos = 100 * MILLISECOND;

impl Capturer {
    pub(super) fn read_running(
        &mut self,
        thread: &mut Tracked,
        sources: &[Source],
    ) -> Option<Outcome> {
        thread.look.was_runnable = true;
        if self.stops.is_asked(thread.tid) {
            thread.await_stop(Found::Runnable);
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

        Some(Outcome::Captured(Box::new(Capture {
            schedule: thread.look.schedule,
            ..Capture::new(thread.tid, Stack::missing(why_not))
        })))
    }

    /// Asks for a sample, or goes on waiting for the one that was asked for.
    fn probe(&mut self, thread: &mut Tracked, access: Access) -> Attempt {
        let schedule = thread.look.schedule;
        if let Some(pending) = &thread.probe {
            if let (Some(now), Some(then)) = (schedule, pending.schedule)
                && now.running_ns.saturating_sub(then.running_ns) > KERNEL_PATIENCE
            {
                return Err(End::InKernel);
            }
            return Ok(Some(Outcome::Pending));
        }
        if self.open_probes >= MAX_PROBES {
            return Ok(Some(Outcome::Pending));
        }

        match Probe::at_once(thread.tid, access) {
            Ok(probe) => {
                thread.probe = Some(PendingSample { probe, schedule });
                self.open_probes += 1;
                Ok(None)
            }
            Err(error) if sys::is_gone(&error) => Ok(Some(Outcome::Gone)),
            Err(error) => {
                log::trace!("cannot open a probe on thread {}: {error}", thread.tid);
                // The probes of other threads will give back the memory or descriptor that it
                // lacks.
                if self.open_probes > 0 {
                    Ok(Some(Outcome::Pending))
                } else {
                    Err(End::NoStop)
                }
            }
        }
    }

    pub(super) fn drop_probe(&mut self, thread: &mut Tracked) {
        if thread.probe.take().is_some() {
            self.open_probes -= 1;
        }
    }

    pub(super) fn read_probed(
        &mut self,
        thread: &mut Tracked,
        sample: RawSample,
    ) -> Option<Outcome> {
        self.drop_probe(thread);

        let space = &mut self.processes.get_mut(&thread.process.pid())?.space;
        self.late.begin();
        let stack = thread
            .joins
            .unwind(&sample, thread.tid, &mut self.late, space);

        thread.progress.copies += 1;
        let may_improve = thread.joins.is_doubtful() || stack.end == End::CodeChanged;
        if may_improve && thread.progress.copies < MAX_COPIES {
            return None;
        }

        let mut capture = Box::new(Capture {
            at: sample.at,
            schedule: thread.look.schedule,
            is_sampled: true,
            ..Capture::new(thread.tid, stack)
        });
        if self.settings.keep_snapshots {
            capture.snapshot = Snapshot::of_sample(sample);
        }
        Some(Outcome::Captured(capture))
    }
}
